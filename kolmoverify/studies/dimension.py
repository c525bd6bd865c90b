"""No curse of dimensionality: the constructions, the sample bound, and the real trainer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from kolmoverify import networks
from kolmoverify.evidence import Basis, Finding, Judgement, Plot, Series, Verdict
from kolmoverify.learning import solve
from kolmoverify.networks import Network, NetworkClass
from kolmoverify.networks.realisation import uniform
from kolmoverify.problems import pdes
from kolmoverify.sde import SDE
from kolmoverify.simulation import affine_flows, simulate
from kolmoverify.studies.comparing import bounded, equals, sample_mean, sampled_at_most
from kolmoverify.studies.study import Study, claim, control, note, slides

STUDY = Study("dimension", "Growth with the dimension")
DIMS = np.array([1, 2, 5, 10, 20, 50, 100])
EXAMPLES, SAMPLED = Basis.EXAMPLES, Basis.SAMPLING
TRAINED_DIMS, TRAINED_STEPS, TRAINED_ERROR = np.array([1, 3, 10, 30, 100]), 168, 0.02


def polynomial(x: Any, values: Any, degree: float) -> Judgement:
    """Whether the values grow no faster than x^degree over the last decade of x."""
    x, logs = np.asarray(x, float), np.log(np.asarray(values, float))
    late = x >= x[-1] / 10
    slope = float(np.polyfit(np.log(x[late]), logs[late], 1)[0])
    misfits = [
        np.std(logs - np.polyval(np.polyfit(axis, logs, 1), axis)) for axis in (np.log(x), x)
    ]
    reason = (
        f"It grows with exponent {slope:.2f}. The logarithm's misfit is {misfits[0]:.2g} for a "
        f"power law, and {misfits[1]:.2g} for an exponential."
    )
    return Judgement(Verdict.of(slope <= degree), reason, slope)


@STUDY.claim(slides("the capped put"))
def capped_put_is_a_network(seed: int) -> Iterator[Finding]:
    weights, x, cap = uniform(seed, 5), 4 * uniform(seed + 1, 1000, 5), 1.5
    basket = (x @ weights)[:, None]
    payoff = (cap - basket).clamp(0, cap)
    yield claim(
        "The capped put is a ReLU network with two neurons",
        equals(networks.capped_put(weights, cap)(x), payoff),
        EXAMPLES,
    )
    yield claim(
        "So is clipping", equals(networks.clipping(cap)(basket), basket.clamp(-cap, cap)), EXAMPLES
    )
    yield control("one neuron does it", equals((cap - basket).relu(), payoff), EXAMPLES)


@STUDY.claim(slides("affine coefficients"), "the drift and the diffusion are affine")
def flows_are_affine(seed: int) -> Iterator[Finding]:
    linear, (first, second) = uniform(seed, 2, 3, 3), 2 * uniform(seed + 1, 2, 3)

    def midpoints_meet(bend: float) -> Judgement:
        sde = SDE(
            lambda t, x: x @ linear[0] + 1 + bend * x.sin(), lambda t, x: x @ linear[1] - 0.5, 3
        )
        ends = [
            simulate(sde, x0=x, T=1.0, steps=16, paths=100, seed=seed)
            for x in (first, second, (first + second) / 2)
        ]
        return equals((ends[0] + ends[1]) / 2, ends[2])

    yield claim(
        "On each noise path, the end point is an affine function of the start",
        midpoints_meet(0.0),
        EXAMPLES,
    )
    yield control("it still is with sin(x) in the drift", midpoints_meet(1.0), EXAMPLES)


def _averaged_puts(d: int, width: int, count: int, seed: int) -> list[Network]:
    problem, payoff = (
        pdes.capped_put(d),
        networks.capped_put(torch.full((d,), 1 / d, dtype=torch.float64), 1.0),
    )
    # The flows only shift the start, so one run from 0 gives them all.
    shifts = simulate(problem.sde, x0=0.0, T=1.0, steps=1, paths=width * count, seed=seed)
    identities = torch.eye(d, dtype=torch.float64).expand(width, d, d)
    return [networks.average_over_flows(payoff, identities, part) for part in shifts.split(width)]


@STUDY.claim(
    slides("approximation theorem; the construction is derived here"),
    "affine coefficients, and the capped put with cap D",
)
def approximation_without_the_curse(seed: int) -> Iterator[Finding]:
    dims, widths, errors = (1, 10, 100), np.array([4, 16, 64]), []
    for d in dims:
        problem = pdes.capped_put(d)
        x = problem.box.sample(64, seed)
        assert problem.oracle is not None
        for width in widths:
            errors.append(
                [
                    float((g(x)[:, 0] - problem.oracle(x)).square().mean())
                    for g in _averaged_puts(d, int(width), 512, seed)
                ]
            )
    means, n = sample_mean(np.array(errors)), np.tile(widths, len(dims))
    series = [
        Series(f"d = {d}", widths, row)
        for d, row in zip(dims, means.value.reshape(len(dims), -1), strict=True)
    ]
    plot = Plot(
        "The network that averages n flows",
        "n",
        "mean squared error",
        (*series, Series("D² / 4n", widths, 1 / (4 * widths), style="guide")),
    )
    yield claim(
        "Averaging n flows gives a network with squared error D^2 / (4 n), in every dimension",
        sampled_at_most(means, 1 / (4 * n)),
        SAMPLED,
        plots=(plot,),
    )
    yield control("the error is D^2 / (16 n)", sampled_at_most(means, 1 / (16 * n)), SAMPLED)
    yield control("the error is D^2 / (4 n^1.5)", sampled_at_most(means, 1 / (4 * n**1.5)), SAMPLED)

    linear, x = uniform(seed, 3, 3), uniform(seed + 1, 20, 3)
    sde, payoff = (
        SDE(lambda t, x: x @ linear, lambda t, x: 0.5 * x + 0.2, 3),
        networks.capped_put([0.5, -1, 0.3], 1.0),
    )
    assembled = networks.average_over_flows(
        payoff, *affine_flows(sde, T=1.0, steps=8, count=16, seed=seed)
    )
    direct = [
        payoff(simulate(sde, x0=start, T=1.0, steps=8, paths=16, seed=seed)).mean(0) for start in x
    ]
    yield claim(
        "The assembled weights reproduce the average over the paths",
        equals(assembled(x), torch.stack(direct)),
        EXAMPLES,
    )


def _sufficient(d: int, eps: float) -> tuple[int, int]:
    """Parameters and samples for the capped put, with D = 1 and the unit cube."""
    n = math.ceil(1 / eps)
    family = NetworkClass((d, 2 * n, 1), R=3 * n * 1.5)  # 1.5 bounds the mean of D + |c . v|
    return family.size, networks.kolmogorov_samples(family, eps, 0.05, 1.0)


@STUDY.claim(
    slides("main theorem; the explicit form is derived here"),
    "as before, and a global minimiser of the empirical risk",
)
def learning_without_the_curse(seed: int) -> Iterator[Finding]:
    dims, accuracies = 2 ** np.arange(10), 2.0 ** np.arange(3, 20)
    sizes, samples = np.array([_sufficient(int(d), 0.01) for d in dims], float).T
    series = (
        Series("nodes of a tensor grid", dims[:7], 2.0 ** dims[:7], style="line"),
        Series("samples", dims, samples),
        Series("parameters", dims, sizes),
    )
    plot = Plot("What suffices for a squared error of 0.01", "dimension", "count", series)
    yield claim(
        "The network's size grows at most like d^2", polynomial(dims, sizes, 2), plots=(plot,)
    )
    yield claim("The sample size grows at most like d^2", polynomial(dims, samples, 2))
    yield control("so does a tensor grid", polynomial(dims, 2.0**dims, 2))
    by_accuracy = [float(_sufficient(10, 1 / inverse)[1]) for inverse in accuracies]
    yield claim("The sample size grows at most like eps^-4", polynomial(accuracies, by_accuracy, 4))
    yield control("it grows at most like eps^-2", polynomial(accuracies, by_accuracy, 2))

    errors, m = [], 2**13
    for d in DIMS.tolist():
        problem, (inner, _) = pdes.capped_put(d), _averaged_puts(d, 8, 1, seed)[0].layers
        x = (uniform(seed, 2 * m, d) + 1) / 2
        labels = problem.payoff(
            simulate(problem.sde, x0=x[:m], T=1.0, steps=1, paths=m, seed=seed + 1)
        )
        features = torch.nn.functional.pad((x @ inner[0].T + inner[1]).relu(), (0, 1), value=1.0)
        outer = torch.linalg.lstsq(features[:m], labels[:, None], driver="gelsd").solution
        assert problem.oracle is not None
        errors.append(
            float(
                ((features[m:] @ outer)[:, 0].clamp(-1, 1) - problem.oracle(x[m:])).square().mean()
            )
        )
    statement = (
        "Minimising over that network's outer layer, with the same samples for d = 1 to 100, "
        "stays within D^2 / (4 n)"
    )
    yield claim(statement, bounded(errors, 1 / 32), EXAMPLES)


@STUDY.claim(
    slides("main theorem"), "gradient training can illustrate the theorem, but cannot refute it"
)
def training_without_the_curse(seed: int) -> Iterator[Finding]:
    dims, steps = TRAINED_DIMS, []
    # On the unit cube u flattens as d grows. A box of side sqrt(d) keeps the task as hard.
    puts = [
        replace(pdes.capped_put(int(d)), low=(1 - d**0.5) / 2, high=(1 + d**0.5) / 2) for d in dims
    ]
    solutions = [solve(put, steps=TRAINED_STEPS, seed=seed) for put in puts]
    errors = [solution.record.history[-1]["mse"] ** 0.5 for solution in solutions]
    constants = [solution.error.constant for solution in solutions]
    sizes = [sum(weights.numel() for weights in solution.parameters()) for solution in solutions]
    for solution in solutions:
        # A step has the same number of points for every d.
        steps += [
            row["step"] for row in solution.record.history if row["mse"] ** 0.5 <= TRAINED_ERROR
        ][:1]
    growth = polynomial(dims, steps, 2) if len(steps) == len(dims) else None
    if growth is None or growth.verdict is not Verdict.HOLDS:
        growth = Judgement(Verdict.INCONCLUSIVE, "Training did not show it within its budget.")
    series = (Series("trained", dims, errors), Series("best constant", dims, constants))
    plot = Plot(
        f"The default trainer on the capped put, {TRAINED_STEPS} steps",
        "dimension",
        "RMS error",
        series,
    )
    statement = (
        f"For the capped put, the samples that train to an error of {TRAINED_ERROR} grow at most "
        "like d^2"
    )
    yield claim(
        statement,
        growth,
        EXAMPLES,
        plots=(plot,),
        details=(f"Steps for d = {dims.tolist()}: {steps}",),
    )
    yield control("so do the nodes of a tensor grid", polynomial(dims, 2.0**dims, 2))
    yield note("The trained networks' size", polynomial(dims, sizes, 2).reason, EXAMPLES)
    yield note(
        "The trained error, for a fixed number of steps",
        polynomial(dims, errors, 2).reason,
        EXAMPLES,
    )


if __name__ == "__main__":
    STUDY.main()
