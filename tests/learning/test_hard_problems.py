"""Problems on which a small, fixed probe sees nothing. Each has an exact answer."""

import dataclasses
import math
from pathlib import Path

import pytest
import torch
from torch.special import ndtr

import kolmoverify as kv
from kolmoverify.learning.focus import FLAT, Focus
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.problems.geometric import lognormal
from kolmoverify.runtime import Runtime

GBM = kv.SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)


def first(x):
    return x[:, 0]


def noise_of(size, dim=1):
    return kv.SDE(lambda t, x: 0 * x, lambda t, x: size + 0 * x, dim)


def pushed(rate):
    return kv.SDE(lambda t, x, **named: rate(t, **named) + 0 * x, lambda t, x: 0.1 + 0 * x, dim=1)


def true_error(solution, exact, points=2**12):
    sample = solution.box.sample(points, seed=99)
    return float((solution(sample) - exact(sample)).square().mean().sqrt())


def is_covered(error, solution):
    """Twice the 95% bound, since these tests must pass on every seed."""
    return error <= 2 * solution.error.high < math.inf


def test_a_switch_lies_on_every_grid(seed):
    problem = kv.Kolmogorov(pushed(lambda t: (t >= 0.49).double()), first, 0.0, 1.0, 1.0)
    solution = kv.solve(problem, steps=30, seed=seed)
    error = true_error(solution, lambda x: first(x) + 0.51)
    assert error < 1e-3 and is_covered(error, solution)  # a grid that halves T is 0.01 off


@pytest.mark.parametrize("dates", [(), (0.3, 0.31)])
def test_each_path_of_a_family_meets_the_dates_and_ends_at_its_own_time(dates, seed):
    def rate(t):
        return 1 + (100 * ((t >= dates[0]) & (t < dates[1])).double() if dates else 0 * t)

    problem = kv.Kolmogorov(pushed(rate), lambda x, t: first(x) ** 2 + t, 0.0, 1.0, (0.0, 2.0))
    labels = Labels(problem, None, seed, Runtime.of())
    t = torch.tensor([0.0, 0.1, 0.303, 0.31, 0.7, 2.0], dtype=torch.float64)
    points, samples = torch.stack([t, 0 * t], dim=1), 2000
    # Euler's scheme is exact for coefficients that are constant between the dates.
    found = labels.values(points, labels.level(2), samples, Stream.ERROR, 0).mean(1)
    mean, variance = t + (100 * (t - 0.3).clamp(0, 0.01) if dates else 0), 0.01 * t
    deviation = variance * math.sqrt(2 / samples)  # of a squared normal; mirroring takes the rest
    assert ((found - (mean**2 + variance + t)).abs() <= 5 * deviation + 1e-9).all()


def test_a_date_that_is_a_parameter_is_counted(seed):
    """All grids of up to 64 equal steps agree on this range, and are wrong."""
    sde = pushed(lambda t, date: (t >= date).double())
    problem = kv.Kolmogorov(sde, first, 0.0, 0.01, 1.0, {"date": (0.49, 0.499)})
    solution = kv.solve(problem, steps=30, seed=seed)
    error = true_error(solution, lambda z: z[:, 0] + 1 - z[:, 1])
    assert error < 1e-3 and is_covered(error, solution)


def test_a_scheme_that_ignores_each_paths_time_is_refused():
    def exact(sde, t, x, h, noise):
        return x + noise.dW

    with pytest.raises(kv.InputError, match="moves a path whose T is 0"):
        kv.solve(kv.Kolmogorov(noise_of(1.0), first, 0, 1, (0, 1), exact=exact), steps=1)


@pytest.mark.filterwarnings("ignore::kolmoverify.NotReachedWarning")
def test_an_exact_sampler_is_refused_only_where_it_is_wrong(seed):
    def from_time_0(sde, t, x, h, noise):
        return x * torch.exp(0.1 * h**2 - 0.02 * h + 0.2 * noise.dW)

    sde = kv.SDE(lambda t, x: 0.2 * t * x, lambda t, x: 0.2 * x, dim=1)
    right = kv.Kolmogorov(sde, first, 1.0, 2.0, 1.0, exact=from_time_0)
    assert kv.solve(right, steps=2, seed=seed).record.scheme == "exact"
    with pytest.raises(kv.InputError, match="is not exact"):
        kv.solve(dataclasses.replace(right, exact=lognormal), steps=2, seed=seed)


def test_a_rare_large_outcome_is_in_the_value(seed):
    problem = kv.Kolmogorov(
        noise_of(1.0), lambda x: first(x) + 1e7 * (first(x) > 5.5), -0.1, 0.1, 1.0, exact="euler"
    )
    solution = kv.solve(problem, steps=30, seed=seed)
    error = true_error(solution, lambda x: first(x) + 1e7 * ndtr(first(x) - 5.5))
    assert error < 0.02 and is_covered(error, solution)  # the outcome adds about 0.2
    assert solution.record.details["rare outcomes"] == "weighted"
    assert 0 < solution.error.rarest < 1e-3


def test_a_mean_that_is_infinite_has_no_known_error(seed):
    problem = kv.Kolmogorov(
        noise_of(1.0), lambda x: (first(x) ** 2 / 2).exp(), -0.1, 0.1, 1.0, exact="euler"
    )
    with pytest.warns(kv.NotReachedWarning, match="may be infinite"):
        assert kv.solve(problem, steps=5, seed=seed).error.high == math.inf


def test_a_narrow_bump_is_in_the_value_and_in_the_error(seed, tmp_path):
    def bumped(x, variance):
        squares = (x - 0.3).square().sum(1)
        return first(x) + 100 * (0.01 / variance) ** 2.5 * torch.exp(-squares / (2 * variance))

    problem = kv.Kolmogorov(noise_of(0.05, 5), lambda x: bumped(x, 0.01), -1, 1, 1, exact="euler")
    solution = kv.solve(problem, steps=120, seed=seed)
    # Nearly all of the bump's square lies in this small box, and 1 point in 1,000 would.
    near = 0.3 + 0.4 * problem.box.sample(2**14, seed=99)
    inside = (solution(near) - bumped(near, 0.0125)).square().mean() * 0.4**5
    error = math.sqrt(inside + true_error(solution, lambda x: bumped(x, 0.0125)) ** 2)
    assert error < 0.06 and is_covered(error, solution)  # without the bump it is 0.18
    assert 0 < solution.error.narrowest < 1e-3
    solution.save(tmp_path / "model")
    assert torch.equal(kv.load(tmp_path / "model")(near), solution(near))


def test_a_bump_that_the_network_missed_is_in_the_error(seed):
    """The thesis' recipe looks for no features, so only the search for the error can find it."""

    def bumped(x, variance):
        return 300 * (1e-8 / variance) ** 0.5 * torch.exp(-((first(x) - 0.3) ** 2) / (2 * variance))

    problem = kv.Kolmogorov(noise_of(1e-4), lambda x: bumped(x, 1e-8), 0.0, 1.0, 1.0)
    with pytest.warns(kv.NotReachedWarning, match="no better than a constant"):
        solution = kv.solve(problem, steps=20, recipe=kv.Thesis((1,), (8,), (4,)), seed=seed)
    error = true_error(solution, lambda x: bumped(x, 2e-8), 2**17)
    assert solution.error.low / 2 <= error and is_covered(error, solution)
    assert solution.record.status == "no better than a constant"


def test_the_weights_of_a_focus_give_means_over_the_box(seed):
    centres = torch.tensor([[0.999, 0.5], [0.3, 0.2]], dtype=torch.float64)
    focus = Focus(centres, centres.new_tensor([[1e-3, FLAT], [0.01, 0.02]]))
    box = kv.Kolmogorov(noise_of(1.0, 2), first, 0.0, 1.0, 1.0).box
    points, weights = focus.mixed(box.fractions(2**14, seed))
    for values, mean in ((points.prod(1), 0.25), (points[:, 0] > 0.9995, 5e-4)):
        assert (weights * values).mean() == pytest.approx(mean, rel=0.02)
        assert values.double().mean() != pytest.approx(mean, rel=0.05)


def test_a_tamed_scheme_on_a_large_state_has_no_known_error(seed):
    with pytest.warns(kv.NotReachedWarning, match="much less than the drift"):
        solution = kv.solve(
            kv.Kolmogorov(GBM, first, 1e6, 2e6, 1.0), steps=5, scheme="tamed-euler", seed=seed
        )
    assert (solution.error.high, solution.record.status) == (math.inf, "error unknown")


def test_levels_that_do_not_fall_have_no_known_error(seed):
    def leaking(sde, t, x, h, noise):
        return x + sde.diffuse(t, x, noise.dW) + 1e-3 * h.sqrt()

    problem = kv.Kolmogorov(noise_of(1.0), first, 0.0, 1.0, 1.0)
    with pytest.warns(kv.NotReachedWarning, match="do not fall"):
        solution = kv.solve(problem, steps=10, scheme=leaking, levels=[16], seed=seed)
    assert solution.error.high == math.inf


@pytest.mark.parametrize("size", [1e170, 1e-170])
def test_the_size_of_the_payoff_does_not_matter(size, seed):
    plain = kv.Kolmogorov(GBM, lambda x: first(x) ** 2, 0.5, 1.0, 1.0)
    sized = dataclasses.replace(plain, payoff=lambda x: size * first(x) ** 2)
    solution = kv.solve(sized, steps=10, levels=[16], seed=seed)
    point = torch.tensor([[0.8]], dtype=torch.float64)
    assert solution(point).item() / size == pytest.approx(0.64 * math.exp(0.14), abs=0.02)
    assert 0 < solution.error.high / size < 0.05


@pytest.mark.parametrize(
    "kind", [4, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 36))]
)
def test_a_sample_of_the_honesty_study(kind, seed, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "studies")
    import honesty_training

    number = kind + 36 * seed
    assert honesty_training.run_case(number, steps=30).excess <= 2
