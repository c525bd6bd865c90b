"""Features in time that halving the steps would miss."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import norm

import kolmoverify as kv
from kolmoverify.multilevel import Grids, Level, LevelSampler, reader
from kolmoverify.multilevel.payoff_dates import dates_of
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import Grid, Setup
from kolmoverify.simulation.fixings import Fixings
from tests.multilevel.helpers import GBM, assert_not_reached, assert_right, brownian, first, pushed

MONTHS = torch.arange(1, 13, dtype=torch.float64) / 12
UNEVEN = [0.137, 0.5, 0.9]


def test_one_day_of_high_volatility(seed):
    def diffusion(t, x):
        return torch.where((t >= 100 / 365) & (t < 101 / 365), 2.0, 0.2).to(x) * x

    truth = 2 * norm.cdf(math.sqrt(0.04 * 364 / 365 + 4 / 365) / 2) - 1
    sde = kv.SDE(lambda t, x: 0 * x, diffusion, dim=1)
    assert_right(sde, lambda x: (first(x) - 1).relu(), truth, 1e-3, seed, x0=1.0)


def test_a_late_switch(seed):
    assert_right(pushed(lambda t: (t >= 0.97).double()), first, 0.03, 1e-3, seed)


def test_a_daily_cycle(seed):
    assert_right(pushed(lambda t: 1 - (2 * math.pi * t).cos()), first, 32, 0.02, seed, T=32.0)


def test_a_cycle_that_a_coordinate_times_shows_on_the_staggered_grid(seed):
    def drift(t, x):
        return torch.stack([1 - (64 * math.pi * x[:, 1]).cos(), torch.ones_like(x[:, 1])], 1)

    sde = kv.SDE(drift, lambda t, x: torch.tensor([0.1, 0.0]).to(x) + 0 * x, dim=2)
    assert_right(sde, first, 1.0, 1e-2, seed)


def summing(is_fixing, count=12, **stated):
    def update(sde, t, x, h, x_next, total):
        return total + is_fixing(t, h) * x_next

    return kv.PathFunctional(
        torch.zeros_like, update, lambda x, total: (first(total) / count - 1).relu(), **stated
    )


def near(dates):
    times = torch.as_tensor(dates, dtype=torch.float64)
    return lambda t, h: ((t + h - times).abs() < 1e-9).any()


def outside_torch(dates):
    return lambda t, h: any(abs(float(t + h) - date) < 1e-9 for date in dates)


def test_a_monthly_asian_that_does_not_state_its_dates(seed):
    assert_right(GBM, summing(near(MONTHS)), 0.06472, 1e-3, seed, x0=1.0)


@pytest.mark.parametrize(
    ("is_fixing", "dates"),
    [
        (near(UNEVEN), UNEVEN),
        (lambda t, h: torch.isclose(t + h, MONTHS).any(), MONTHS[:-1]),
        (lambda t, h: (12 * (t + h) - (12 * (t + h)).round()).abs() < 1e-8, np.arange(1, 24) / 24),
        (lambda t, h: (t < 0.3) & (t + h >= 0.3), [0.3]),
        (lambda t, h: h * ((t >= 0.3) & (t < 0.30001)), [0.3, 0.30001]),
        (lambda t, h: 1.0 if abs(t + h - 0.3) < 1e-9 else 0.0, [0.3]),
        (lambda t, h: h * math.exp(-float(t)), []),
    ],
)
def test_the_scan_finds_when_an_update_acts(is_fixing, dates):
    found = dates_of(summing(is_fixing), Setup.of(GBM, 1.0, 1.0))
    assert not found.are_hidden
    assert found.dates == pytest.approx(list(map(float, dates)), abs=1e-10)


@pytest.mark.parametrize("dates", [[0.137], [0.137, 0.5], [0.137, 1.0]])
def test_a_test_of_t_outside_torch_is_noticed(dates):
    assert dates_of(summing(outside_torch(dates)), Setup.of(GBM, 1.0, 1.0)).are_hidden


def test_dates_that_no_scan_shows_must_be_stated(seed):
    hidden = outside_torch(UNEVEN)
    run = assert_not_reached(GBM, summing(hidden, 3), "dates=", 1e-2, seed, x0=2.0)
    assert run.error == math.inf
    truth = 2 * np.exp(0.05 * np.array(UNEVEN)).mean() - 1
    assert_right(GBM, summing(hidden, 3, dates=UNEVEN), truth, 1e-2, seed, x0=2.0)


def test_a_payoff_that_depends_on_the_grid_is_not_reached(seed):
    quarterly = summing(near(MONTHS), count=4, dates=[])
    assert_not_reached(GBM, quarterly, "dates=", 1e-2, seed, x0=2.0, max_steps=64)


@pytest.mark.parametrize("compile", [False, True])
def test_dated_payoffs_equal_their_definitions_path_by_path(compile, seed):
    dates = [0.0, 0.3, 0.1, 0.2, 0.2, 0.75, 1.0]
    setup = Setup.of(GBM, 1.0, 1.0, runtime=Runtime.of(compile=compile))

    def terms(payoff):
        sampler = LevelSampler(setup, BUILT_IN["euler"], reader(payoff, 1.0), seed, path=payoff)
        return sampler.terms(Grids(0.0, 1.0, dates).level(2, 1), range(100), 0)

    def alive(x):
        return ((x > 0.9) & (x < 1.2)).all(1)[:, 0]

    pairs = [
        (kv.asian(first, dates=dates), lambda x: x.mean(1)[:, 0]),
        (
            kv.lookback(lambda x, low, high: first(high - 2 * low), dates=dates),
            lambda x: first(x.amax(1) - 2 * x.amin(1)),
        ),
        (kv.barrier(first, lower=0.9, upper=1.2, dates=dates), lambda x: x[:, -1, 0] * alive(x)),
    ]
    for running, defined in pairs:
        torch.testing.assert_close(terms(running), terms(kv.observed(dates, defined)))


def test_observed_states_come_in_the_order_of_their_dates(seed):
    product = kv.observed([2.7, 2.2], lambda x: x[:, 0, 0] ** 2 + 10 * x[:, 1, 0] ** 2)
    assert_right(brownian(), product, 0.7 + 10 * 0.2, 0.05, seed, t0=2.0, T=3.0)


def test_business_days_are_counted_exactly():
    days = np.array([day for day in range(1, 365) if day % 7 < 5]) / 365
    fixings = Fixings(days)
    for t in (np.arange(-1, 367, 3) + 0.5) / 365:
        assert fixings.count_before(torch.tensor(t)) == (days < t).sum()


def test_a_staggered_grid_shares_only_the_dates():
    grid = Grid.between(1.0, 2.0, 8, [1.05, 1.6])
    level = Level.staggered(grid)
    assert level.fine.refines(level.coarse)
    assert level.coarse.times()[grid.holds(level.coarse.times())] == pytest.approx([1, 1.05, 1.6])


@pytest.mark.parametrize("wrap", [lambda f: f, kv.asian, lambda f: kv.barrier(f, lower=-9.0)])
def test_a_payoff_may_name_the_end_time(wrap, seed):
    assert_right(pushed(lambda t: 0), wrap(lambda x, t: t + first(x)), 2.5, 0.01, seed, T=2.5)


@pytest.mark.parametrize(
    ("dates", "message"),
    [([0.5, 1.5], "hold 1.5"), ([], "list of times"), ([math.nan], "finite"), ([[0.5]], "list")],
)
def test_bad_dates_are_named(dates, message):
    with pytest.raises(kv.InputError, match=message):
        kv.mlmc(GBM, kv.asian(first, dates=dates), x0=1.0, T=1.0, rmse=0.1)
