import dataclasses
import math
import os
import signal

import numpy as np
import pytest
import torch
from torch.special import ndtr

import kolmoverify as kv
from kolmoverify.learning import metrics, solving, training
from kolmoverify.learning.budget import Budget, Clock
from kolmoverify.learning.gradient_check import why_gradients_fail
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.pilot import Pilot
from kolmoverify.learning.sizing import Means
from kolmoverify.learning.tallies import Tally
from kolmoverify.learning.thesis import ThesisRecipe
from kolmoverify.problems import BUILT_IN_PDES
from kolmoverify.runtime import Runtime

CPU = Runtime.of(compile=True)
BROWNIAN = kv.SDE(lambda t, x: 0 * x, lambda t, x: torch.ones_like(x), 2)


def brownian(payoff, oracle=None, sde=BROWNIAN):
    return kv.Kolmogorov(sde, payoff, -1.0, 1.0, 1.0, oracle=oracle)


def true_error(solution, problem):
    points = problem.box.sample(1024, seed=99)
    return metrics(solution(points), problem.oracle(points))["mse"] ** 0.5


@pytest.mark.parametrize("name", BUILT_IN_PDES)
def test_oracles_agree_with_simulation(name, seed):
    problem = BUILT_IN_PDES[name]()
    labels = Labels(problem, None, seed, CPU)
    tally = Tally(
        labels,
        problem.box.sample(8, seed),
        [labels.level(1 if labels.is_exact else 512)],
        Stream.ERROR,
    )
    tally.add(0, 1e8)

    def fits(values):
        return ((tally.mean[0] - values).abs() <= 5.5 * tally.noise[0].sqrt() + 1e-9).all()

    assert fits(problem.oracle(tally.points))
    assert not fits(1.15 * problem.oracle(tally.points))


@pytest.mark.parametrize(
    ("name", "x", "value"),
    [
        ("toy", 1.0, 1.95946951),
        ("rainbow", 98.0, 0.66307855),
        ("rainbow", 102.0, 4.18164506),
        ("black-scholes-100", 100.0, 155.92163149),
    ],
)
def test_oracles_give_independently_computed_values(name, x, value):
    problem = BUILT_IN_PDES[name]()
    point = torch.full((1, problem.sde.dim), x, dtype=torch.float64)
    assert problem.oracle(point).item() == pytest.approx(value, abs=1e-7)


def wavy(x):
    return x.sum(1).sin()


def wavy_mean(x):
    return wavy(x) / math.e


JUMPING_DRIFT = kv.SDE(lambda t, x: -x.sign(), BROWNIAN.given_diffusion, 2)
GRADIENTS = {
    "smooth": (brownian(wavy), ""),
    "kinks": (brownian(lambda x: (x.amax(1) - 0.2).relu() + x[:, 0].abs()), ""),
    "digital": (brownian(lambda x: x[:, 0] > 0), "autograd cannot"),
    "small jump": (brownian(lambda x: wavy(x) + 0.002 * (x[:, 0] > 1)), "jumps"),
    "jumping drift": (brownian(wavy, sde=JUMPING_DRIFT), "jumps"),
    "partly detached": (brownian(lambda x: wavy(x) + 0.05 * x[:, 0].detach()), "disagree"),
    "NumPy": (brownian(lambda x: np.sin(x.numpy()).sum(1)), "autograd cannot"),
}


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient_labels_are_used_only_where_they_are_right(case, seed):
    problem, words = GRADIENTS[case]
    labels = Labels(problem, None, seed, CPU)
    reason = why_gradients_fail(labels, labels.level(2), Means(5e10, math.inf, 1), lambda: False)
    assert words in reason if words else not reason


def scaled(inputs, values):
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: torch.full_like(x, inputs), 2)

    def lifted(function):
        return lambda x: values * (1000 + function(x / inputs - 1000))

    return kv.Kolmogorov(
        sde, lifted(wavy), 999 * inputs, 1001 * inputs, 1.0, oracle=lifted(wavy_mean)
    )


def time_dependent_family():
    sde = kv.SDE(lambda t, x, a: a * t + 0 * x, lambda t, x: torch.ones_like(x), 1)

    def oracle(z):
        return (z[:, 1] + z[:, 2] * z[:, 0] ** 2 / 2) ** 2 + z[:, 0]

    return kv.Kolmogorov(sde, lambda x: x[:, 0] ** 2, -1, 1, (0, 1), {"a": (0, 1)}, oracle=oracle)


LEARNED = {
    "a jump beside a slope": brownian(
        lambda x: x[:, 1] + 3.0 * (x[:, 0] > 0), lambda x: x[:, 1] + 3 * ndtr(x[:, 0])
    ),
    "NumPy payoff": brownian(lambda x: np.sin(x.numpy().sum(1)), wavy_mean),
    "tiny inputs, huge values": scaled(1e-8, 1e12),
    "huge inputs, tiny values": scaled(1e8, 1e-12),
    "time and a parameter": time_dependent_family(),
    "rainbow": BUILT_IN_PDES["rainbow"](5),
    "heston": BUILT_IN_PDES["heston"](),
}


SLOW = ("huge inputs, tiny values", "rainbow")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=pytest.mark.slow) if c in SLOW else c for c in LEARNED]
)
def test_it_learns_and_knows_its_error(case, seed):
    problem = LEARNED[case]
    solution = kv.solve(problem, steps=250, seed=seed)
    error, found = solution.error, true_error(solution, problem)
    assert found < error.affine / 3
    # Twice the 95% interval, since this must pass on every seed.
    assert error.low / 2 <= found <= 2 * error.high


def test_corrections_remove_the_bias_of_the_first_level(seed):
    toy = BUILT_IN_PDES["toy"]()
    coarse, several = (
        kv.solve(toy, steps=120, seed=seed, levels=each) for each in ([4], [4, 16, 64])
    )
    assert true_error(coarse, toy) in kv.evidence.Interval(coarse.error.low, coarse.error.high)
    assert (
        coarse.error.bias.low > 3 * coarse.error.regression.high
        or not coarse.error.regression.resolved
    )
    assert true_error(several, toy) < true_error(coarse, toy) / 4


def test_an_outcome_too_rare_to_see_leaves_the_error_unknown(seed):
    with pytest.warns(kv.NotReachedWarning, match="never varied"):
        solution = kv.solve(brownian(lambda x: 1e9 * (x[:, 0] > 80)), steps=5, seed=seed)
    assert (solution.error.high, solution.record.status) == (math.inf, "error unknown")


@pytest.fixture(scope="module")
def solution(seed):
    return kv.solve(brownian(wavy), steps=120, seed=seed)


def test_it_is_a_module_with_gradients(solution):
    x = torch.tensor([[0.1, 0.2], [-0.5, 0.3]], requires_grad=True)
    values = solution(x)
    expected = (x.detach().sum(1, keepdim=True).cos() / math.e).expand(2, 2)
    torch.testing.assert_close(torch.autograd.grad(values.sum(), x)[0], expected, atol=0.05, rtol=0)
    by_func = torch.func.vmap(torch.func.grad(lambda point: solution(point[None])[0]))(x.detach())
    torch.testing.assert_close(by_func, expected, atol=0.05, rtol=0)
    # The list is computed in float64, and the tensor as a float32 sum of terms near 1.
    np.testing.assert_allclose(solution(x.tolist()), values.detach(), atol=1e-5)


def test_float64_points_get_float64_answers(solution):
    point = torch.tensor([[0.3, 0.1]], dtype=torch.float64, requires_grad=True)
    slope = torch.autograd.grad(solution(point).sum(), point)[0][0, 0].item()

    def difference(dtype):
        low, high = solution(np.array([[0.3, 0.1], [0.3 + 1e-8, 0.1]], dtype))
        return (high - low) / 1e-8

    assert difference(np.float64) == pytest.approx(slope, rel=1e-5)
    assert difference(np.float32) != pytest.approx(slope, rel=0.1)


def test_bad_points_are_named(solution):
    with pytest.warns(kv.OutsideBoxWarning, match="point 2, with x2 = 3"):
        solution([[0, 0], [0, 3]])
    with pytest.raises(kv.InputError, match="nan"):
        solution(torch.tensor([[0, math.nan]]))
    with pytest.raises(kv.InputError, match=r"shape \(n, 2\)"):
        solution([0.0, 0.0])


def same(left, right):
    return left.error == right.error and all(
        map(torch.equal, left.parameters(), right.parameters())
    )


def test_a_model_survives_saving(solution, tmp_path):
    path = tmp_path / "model.safetensors"
    solution.save(path)
    loaded = kv.load(path)
    assert same(loaded, solution)
    assert (repr(loaded), loaded([[0.1, 0.2]])) == (repr(solution), solution([[0.1, 0.2]]))
    with pytest.raises(kv.InputError, match="overwrite=True"):
        solution.save(path)


SMALL_THESIS = kv.Thesis((2, 8), (64, 16), (16, 16), (8,), rate=1e-2, decay_steps=20)


@pytest.mark.parametrize(
    ("recipe", "at_step"), [("default", 19), ("default", 50), (SMALL_THESIS, 30)]
)
def test_an_interrupted_run_resumes_to_the_same_result(
    recipe, at_step, tmp_path, monkeypatch, seed
):
    problem, options = brownian(wavy), {"steps": 60, "seed": seed, "recipe": recipe}
    fit = training.Trainer._fit

    def interrupted(run, show):
        last = at_step - 1  # the step in progress is finished first
        fit(run, lambda share: run.position.step == last and os.kill(os.getpid(), signal.SIGINT))

    with monkeypatch.context() as patch:
        patch.setattr(training.Trainer, "_fit", interrupted)
        with pytest.warns(kv.NotReachedWarning, match="interrupted"):
            partial = kv.solve(problem, checkpoint=tmp_path / "run", **options)
    assert (partial.record.status, partial.record.steps) == ("interrupted", at_step)
    with pytest.raises(kv.InputError, match="another problem"):
        kv.solve(brownian(wavy_mean), checkpoint=tmp_path / "run", **options)
    unbroken = kv.solve(problem, **options)
    assert same(kv.solve(problem, checkpoint=tmp_path / "run", **options), unbroken)
    assert not same(partial, unbroken)


def test_a_target_is_met_or_reported(seed, monkeypatch):
    monkeypatch.setattr(solving, "FIRST_TRY_STEPS", 60)
    problem = brownian(wavy, wavy_mean)
    met = kv.solve(problem, error=0.01, seed=seed)
    assert (met.record.status, met.error.high <= 0.01) == ("finished", True)
    with pytest.warns(kv.NotReachedWarning, match="error=1e-07"):
        missed = kv.solve(problem, error=1e-7, steps=30, seed=seed)
    assert missed.record.status == "target not reached"


def test_a_late_nan_stops_training_and_keeps_the_last_good_state(seed, tmp_path, monkeypatch):
    broken = []
    step = kv.learning.default.DefaultRecipe.step

    def breaking(recipe, number, progress):
        broken.extend([True] * (number == 20))
        return step(recipe, number, progress)

    monkeypatch.setattr(kv.learning.default.DefaultRecipe, "step", breaking)
    problem = brownian(lambda x: wavy(x) * (math.nan if broken else 1))
    with pytest.raises(kv.TrainingError, match=r"labels .* not finite") as caught:
        kv.solve(problem, steps=200, seed=seed, checkpoint=tmp_path / "run")
    assert np.isfinite(caught.value.solution([[0.0, 0.0]])).all()
    assert (tmp_path / "run").exists()


def thesis_recipe(settings, seed):
    labels = Labels(BUILT_IN_PDES["toy"](), "euler", seed, CPU, antithetic=False)
    pilot = Pilot(labels, Clock(Budget(steps=1), 0.0), settings.steps, gradients=False)
    return ThesisRecipe(labels, settings, pilot.plan())


def test_the_thesis_recipe_has_its_published_sizes():
    toy, rainbow = kv.Thesis.for_inputs(1), kv.Thesis.for_inputs(20)
    assert toy.normals_per_step == toy.single_level().normals_per_step == 786_432
    assert rainbow.single_level().batches == (768,)
    recipe = thesis_recipe(toy, 0)
    sizes = [
        sum(p.numel() for p in network.parameters()) for network in recipe.networks(final=True)
    ]
    assert sizes == [1_576_961, 99_329, 99_329]


def test_folding_batch_normalisation_keeps_the_function(seed):
    problem = BUILT_IN_PDES["toy"]()
    recipe = thesis_recipe(SMALL_THESIS, seed)
    for number in range(30):
        recipe.step(number, 0.0)
    points = problem.box.sample(20)
    expected = sum(network.eval()(points.float())[:, 0] for network in recipe.levels).detach()
    folded = kv.Solution(problem.box, recipe.networks(final=True), 0.0, 1.0)
    torch.testing.assert_close(folded(points).float(), expected, rtol=1e-4, atol=1e-4)
    assert true_error(folded, problem) < problem.oracle(points).std()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low": 2.0}, "pass low < high"),
        ({"low": [0.0] * 3}, "shapes"),
        ({"T": -1.0}, "T=-1.0"),
        ({"T": (1.0, 0.5)}, "range of t"),
        ({"parameters": {"sigma": (0, 1)}}, "nothing takes"),
        ({"parameters": {"X1": (0, 1)}}, "another column"),
        ({"payoff": lambda x: x[:, 0] - x.mean()}, "mixes paths"),
        ({"payoff": lambda x: x}, "one number per path"),
        ({"payoff": lambda x: x[:, 0].log()}, "not finite"),
        ({"payoff": lambda x: (x[:, 0] + 1.5).log()}, "could not start"),
    ],
)
def test_a_bad_problem_is_named(changes, message):
    with pytest.raises(kv.InputError, match=message):
        kv.solve(dataclasses.replace(brownian(wavy), **changes), steps=5)
