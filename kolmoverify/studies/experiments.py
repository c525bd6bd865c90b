"""What can be checked of the published experiments without training at full size."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.stats import ttest_ind_from_stats
from torch import Tensor

from kolmoverify.evidence import Basis, Finding, Judgement
from kolmoverify.learning import Thesis, metrics
from kolmoverify.learning.labels import step_pairs
from kolmoverify.problems import Kolmogorov, pdes
from kolmoverify.studies import toy
from kolmoverify.studies.comparing import bounded, equals, settled
from kolmoverify.studies.study import Study, claim, control, erratum, not_run, note, slides, thesis

STUDY = Study("experiments", "The published experiments")
EXAMPLES = Basis.EXAMPLES


def _error_of_one_step(recipe: Thesis) -> float:
    """The mean squared error of one step's labels, averaged as for a single point."""
    variances = [
        toy.level_variance(fine, coarse) if coarse else toy.label_variance(fine)
        for fine, coarse in step_pairs(recipe.steps)
    ]
    bias = toy.mean((toy.solution(recipe.steps[-1]) - toy.solution()) ** 2)
    return bias + sum(
        toy.mean(v) / batch for v, batch in zip(variances, recipe.batches, strict=True)
    )


@STUDY.claim(thesis("equations 5.1-5.7 and the appendix"), "the toy problem")
def equal_budgets(seed: int) -> Iterator[Finding]:
    multilevel = Thesis()
    described, programmed, coarse = (
        Thesis((steps,), (batch,)) for steps, batch in ((1024, 768), (1024, 256), (64, 12288))
    )
    yield claim(
        "As the text describes them, both methods draw 786,432 normals per step",
        equals(described.normals_per_step, multilevel.normals_per_step),
    )
    yield erratum(
        "The appendix's programs give both methods the same number of normals per step",
        equals(programmed.normals_per_step, multilevel.normals_per_step),
        instead="Their standard method has a batch of 256, where the text's 768 is right.",
    )
    yield claim(
        "At that budget, multilevel labels are more accurate than those of 1,024 steps",
        bounded(_error_of_one_step(multilevel), _error_of_one_step(described)),
    )
    yield control(
        "they beat every single level, such as 64 steps",
        bounded(_error_of_one_step(multilevel), _error_of_one_step(coarse)),
    )


@STUDY.claim(thesis("Table 5.1"))
def toy_training(seed: int) -> Iterator[Finding]:
    means, deviations = np.array([12.874, 12.508]), np.array([2.902, 1.717])

    def starts_at(value: float) -> Judgement:
        return bounded(np.abs(means - value), 2 * deviations)

    yield claim(
        "The errors before training are the mean of u^2, within two of their deviations",
        starts_at(toy.mean(toy.solution() ** 2)),
    )
    yield control("they are the mean of the payoff squared", starts_at(toy.mean(toy.PAYOFF**2)))
    yield not_run(
        "After 900 steps the multilevel MSE is 0.006, and the standard one 0.042",
        "kolmoverify train toy --recipe thesis --steps 900, and again with --recipe "
        "thesis-single-level",
    )


def _fitted(problem: Kolmogorov, seed: int) -> tuple[Tensor, dict[str, dict[str, float]]]:
    """u at random points, and the errors of least-squares models on other points."""
    x = problem.box.at(
        torch.rand(8192, problem.sde.dim, generator=torch.Generator().manual_seed(seed))
    )
    assert problem.oracle is not None
    u, z, ones = problem.oracle(x), x - 100, torch.ones_like(x[:, :1])
    models = {
        "constant": ones,
        "affine": torch.cat([ones, z], 1),
        "three numbers": torch.cat([ones, z.sum(1, True), (z * z).sum(1, True)], 1),
    }
    scores = {}
    for name, design in models.items():
        weights = torch.linalg.lstsq(design[::2], u[::2, None]).solution
        scores[name] = metrics((design[1::2] @ weights)[:, 0], u[1::2])
    return u, scores


@STUDY.claim(thesis("Tables 5.2 and 5.3"))
def rainbow_training(seed: int) -> Iterator[Finding]:
    u, scores = _fitted(pdes.rainbow(), seed)
    implied = [10.044 / 1.0122, 9.570 / 0.9672]  # MSE over MSRE, while the network is still near 0
    # The thesis has 100 test points, so its mean of u^2 is known to about 1.4%.
    yield claim(
        "The errors before training imply the mean of u^2 of our rainbow model",
        equals(implied, u.square().mean(), 0.04),
        EXAMPLES,
    )
    yield control(
        "they imply that of the model with 10 assets",
        equals(implied, _fitted(pdes.rainbow(10), seed)[0].square().mean(), 0.04),
        EXAMPLES,
    )
    yield claim(
        "A model with three numbers reaches the published MSE of 0.007 +- 0.001",
        bounded(scores["three numbers"]["mse"], 0.009),
        EXAMPLES,
    )
    yield control("an affine model does", bounded(scores["affine"]["mse"], 0.009), EXAMPLES)

    def is_significant(multilevel: tuple[float, float], standard: tuple[float, float]) -> Judgement:
        p = ttest_ind_from_stats(*multilevel, 5, *standard, 5, equal_var=False).pvalue
        return settled(p < 0.05, f"Welch's test on the printed entries gives p = {p:.2g}.")

    yield claim(
        "After 4,000 steps, multilevel is ahead at the 5% level",
        is_significant((0.012, 0.002), (0.043, 0.015)),
    )
    yield control(
        "so it is at the end, after equal times", is_significant((0.007, 0.001), (0.009, 0.002))
    )
    yield not_run(
        "After 8,000 steps the multilevel MSE is 0.007",
        "kolmoverify train rainbow --recipe thesis --steps 8000 --device cuda",
    )


def _offset_error(target: float, steps: int = 100_000, rate: float = 1e-3) -> float:
    """The relative error of a lone number that Adam moves from 0 towards the target."""
    value = mean = square = 0.0
    for step in range(1, steps + 1):
        gradient = value - target
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        value -= rate * mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)) ** 0.5 + 1e-8)
    return abs(value / target - 1)


@STUDY.claim(slides("the numerical table, from Beck et al."))
def black_scholes_training(seed: int) -> Iterator[Finding]:
    u, scores = _fitted(pdes.black_scholes_100(), seed)
    mark = 1.15 * 0.000949
    yield claim(
        "An affine fit comes within 15% of the network's final relative error",
        bounded(scores["affine"]["mean_relative"], mark),
        EXAMPLES,
    )
    yield control("a constant does", bounded(scores["constant"]["mean_relative"], mark), EXAMPLES)
    statement = (
        "The error of 0.3715 after 100,000 steps is that of the output's offset, still on its way"
    )
    yield claim(statement, equals(_offset_error(float(u.mean())), 0.371515, 0.002), EXAMPLES)
    yield control(
        "it would be the same for a solution near 66, as of the put on the minimum",
        equals(_offset_error(66.2), 0.371515, 0.002),
        EXAMPLES,
    )
    reason = (
        "The slides call it a ReLU network. The authors' public code uses tanh and batch "
        "normalisation, and its payoff is unbounded, unlike those of the theorems."
    )
    yield note("The table's network is mislabelled", reason, EXAMPLES)
    yield not_run(
        "A network reaches a relative error of 0.00095",
        "kolmoverify train black-scholes-100 --seconds 45",
    )


if __name__ == "__main__":
    STUDY.main()
