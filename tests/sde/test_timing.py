import math

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify.sde import scan_time
from kolmoverify.simulation import Grid

HOUR, SECOND = 1 / 8760, 1 / (8760 * 3600)
STATES = torch.tensor([[1.0], [2.0], [0.5]], dtype=torch.float64)


def scan(rate, t0=0.0, T=1.0, **options):
    return scan_time(lambda t, x: rate(t) * x, STATES, t0, T, **options)


def after(t):
    return math.nextafter(t, math.inf)


def written_in_place(t):
    out = torch.zeros(1, dtype=torch.float64)
    out[0] = (t >= 0.7).double()
    return out


TABLE = torch.tensor([0.1, 0.5, 0.2, 0.4], dtype=torch.float64)
KNOTS = torch.tensor([0.2, 0.2 + SECOND, 0.9], dtype=torch.float64)
JUMPS = {
    "at least": (lambda t: t >= 0.97, [0.97]),
    "above": (lambda t: t > 0.3, [after(0.3)]),
    "a second": (lambda t: (t >= 0.4) & (t < 0.4 + SECOND), [0.4, 0.4 + SECOND]),
    "a branch": (lambda t: 2.0 if 0.4 <= t < 0.4 + SECOND else 1.0, [0.4, 0.4 + SECOND]),
    "a table": (lambda t: TABLE[torch.bucketize(t, KNOTS, right=True)], KNOTS.tolist()),
    "quarters": (lambda t: TABLE[(4 * t).long()], [0.25, 0.5, 0.75]),
    "an hour as a float": (lambda t: 1 + (0.61 <= float(t) < 0.61 + HOUR), [0.61, 0.61 + HOUR]),
    "on a trend": (lambda t: math.exp(3 * t) + 0.01 * (float(t) >= 0.123), [0.123]),
    "unseen at these states": (lambda t: 1 + 0 * (t >= 0.6), [0.6]),
    "an instant": (lambda t: t == 0.3, [0.3, after(0.3)]),
    "one of some instants": (lambda t: torch.isin(t, KNOTS[2:]), [0.9, after(0.9)]),
    "in place": (written_in_place, [0.7]),
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_dated_to_the_first_float_of_the_new_value(name):
    rate, dates = JUMPS[name]
    timing = scan(rate)
    assert timing.dates == tuple(dates)
    assert timing.least_steps <= 4
    assert timing.resolution < HOUR


def test_dates_are_found_across_zero_and_far_from_it():
    assert scan(lambda t: t >= 0, -1.0, 2.0).dates == (0.0,)
    assert scan(lambda t: t >= 1.7e9 + 7, 1.7e9, 1.7e9 + 100).dates == (1.7e9 + 7,)


@pytest.mark.parametrize(
    "rate",
    [
        torch.cos,
        torch.sqrt,
        lambda t: (-50 * t).exp(),
        lambda t: (t - 0.37).abs(),
        lambda t: 1 / (1 - t),
        lambda t: (3 * t.float()).sin(),
        lambda t: 0 * t,
    ],
)
def test_a_plain_function_needs_no_dates_and_few_steps(rate):
    timing = scan(rate)
    assert timing.dates == ()
    assert timing.least_steps <= 64


def bump(centre, width):
    return lambda t: (-(((t - centre) / width) ** 2)).exp() / (width * math.pi**0.5)


FEATURES = {
    "a daily cycle": (lambda t: 1 - (64 * math.pi * t).cos(), 1.0),
    "a cycle on a steep trend": (lambda t: 1000 * (t - 0.5) - (128 * math.pi * t).cos(), 0.0),
    "faster than the samples": (lambda t: 1 - (2**16 * math.pi * t).cos(), 1.0),
    "a bump of a week": (bump(0.41, 0.005), 1.0),
    "a bump of an hour": (bump(0.41, HOUR), 1.0),
    "a bump of a second": (bump(0.41, SECOND), 1.0),
    "a steep ramp": (lambda t: ((t - 0.97) * 1e4).sigmoid() / 0.03, 1.0),
    "a narrow tent": (lambda t: (1 - (t - 0.3).abs() / 1e-6).relu() / 1e-6, 1.0),
    "a window by its centre": (lambda t: ((t - 0.3).abs() < SECOND) / (2 * SECOND), 1.0),
    "a minute each day": (lambda t: ((365 * t) % 1 > 1 - 1 / 1440) * 1440.0, 1.0),
    "too many pulses to date": (lambda t: ((8192 * t) % 1 > 0.875) * 8.0, 1.0),
}


@pytest.mark.parametrize("name", FEATURES)
def test_the_grid_that_it_asks_for_integrates_the_feature(name):
    rate, integral = FEATURES[name]

    def by_midpoints(grid):
        sizes = grid.sizes_of()
        return float(rate(torch.from_numpy(grid.times() + sizes / 2)).double().numpy() @ sizes)

    timing = scan(rate)
    grid = Grid.between(0.0, 1.0, timing.least_steps, timing.dates)
    assert by_midpoints(grid) == pytest.approx(integral, abs=0.05)
    assert len(grid) < (2**20 if name.startswith(("faster", "too many")) else 1000)
    assert abs(by_midpoints(Grid.uniform(0.0, 1.0, 8)) - integral) > 0.5


def test_a_function_with_its_own_randomness_is_not_taken_for_a_fast_one():
    assert scan(lambda t: np.random.default_rng().normal()).least_steps == 1


def test_an_equation_has_its_stated_dates_and_those_of_both_coefficients():
    sde = kv.SDE(lambda t, x: x * (t >= 0.2), lambda t, x: x * (t >= 0.6), 2, dates=[0.5, 7.0])
    structure = kv.Problem(sde).setup().sde.structure
    assert structure.dates == structure.quick_dates == (0.2, 0.5, 0.6)


def test_coefficients_that_do_not_read_t_are_not_scanned(monkeypatch):
    monkeypatch.delattr("kolmoverify.sde.preparing.scan_time")
    structure = kv.problems.heston().setup().sde.structure
    assert (structure.reads_time, structure.dates, structure.least_steps) == (False, (), 1)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("scheme", ["euler", "heun", "implicit-euler", "sra1", "platen"])
def test_a_step_that_ends_on_a_date_does_not_see_beyond_it(scheme, compile):
    sde = kv.SDE(lambda t, x: 1000.0 * ((t >= 0.3) & (t < 0.301)) + 0 * x, lambda t, x: 0 * x, 1)
    end = kv.simulate(sde, scheme, x0=0.0, T=1.0, steps=10, paths=1, compile=compile)
    assert float(end) == pytest.approx(1.0, rel=1e-6)


def test_a_coordinate_that_tells_the_time_is_scanned_like_t():
    def drift(t, x):
        clock = x[:, 1]
        return torch.stack([((clock >= 1.6) & (clock < 1.606)).to(x), 2 + 0 * clock], 1)

    def diffusion(t, x):
        return 0 * x

    for steps in (3, 7, 10):
        end = kv.simulate(kv.SDE(drift, diffusion, 2), x0=[0.0, 1.0], T=1.0, steps=steps, paths=1)
        assert float(end[0, 0]) == pytest.approx(0.003, rel=1e-6)


@pytest.mark.parametrize("trend", [lambda t: t - 0.7, lambda t: 0.1 - (5000 * t).cos()])
def test_a_pulse_is_found_on_a_trend_that_it_takes_across_zero(trend):
    dates = np.array(scan(lambda t: (1 - (t - 0.3).abs() / 3e-6).relu() * 1e5 + trend(t)).dates)
    assert (np.abs(dates - 0.3) < 3e-6).sum() >= 4


def test_a_mixture_of_cycles_gets_no_dates():
    for fast in (37, 101, 250, 431):
        assert scan(lambda t, fast=fast: (fast * t).sin() + (29 * t).cos() + t * t).dates == ()
