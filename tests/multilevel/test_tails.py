"""Outcomes that a pilot never meets."""

import math

import pytest
import torch
from scipy.stats import norm

import kolmoverify as kv
from tests.multilevel.helpers import GBM, assert_not_reached, assert_right, brownian, first


def test_a_far_digital(seed):
    truth = norm.sf((math.log(2) - 0.03) / 0.2)
    assert_right(GBM, lambda x: first(x) > 200, truth, 3e-5, seed, x0=100.0)


def test_a_small_fee_and_a_rare_large_loss(seed):
    def payoff(x):
        return 1 + 0.05 * first(x) - 1000 * (first(x) < -norm.isf(1e-4))

    run = assert_right(brownian(), payoff, 0.9, 5e-3, seed)
    assert run.tilted and "weighed" in repr(run)


def test_two_sides_of_a_direction_in_many_dimensions(seed):
    direction = torch.linspace(-1, 2, 20, dtype=torch.float64)
    direction /= direction.norm()

    def payoff(x):
        along = x @ direction
        return first(x) + (along > 5.5) / norm.sf(5.5) + 2 * (along < -4) / norm.sf(4)

    assert_right(brownian(20), payoff, 3.0, 0.15, seed)


def test_a_corner(seed):
    assert_right(brownian(3), lambda x: (x.amin(1) > 2.5) / norm.sf(2.5) ** 3, 1.0, 0.1, seed)


def test_a_slab_whose_direction_takes_many_hits_to_show(seed):
    def payoff(x):
        along = x.sum(1) / 5**0.5
        return first(x) + ((along > 5.6) & (along < 6.4)) / (norm.sf(5.6) - norm.sf(6.4))

    assert_right(brownian(5), payoff, 1.0, 0.15, seed)


def test_a_far_barrier(seed):
    chance = 2 * norm.sf(5)
    payoff = kv.barrier(lambda x: torch.ones_like(first(x)), upper=5.0)
    assert_right(brownian(), payoff, 1 - chance, chance / 10, seed)


def test_a_heavy_tail(seed):
    assert_right(brownian(), lambda x: (4 * first(x) - 8).exp(), 1.0, 0.02, seed)


def test_a_small_ball_is_met_by_smaller_noise_and_counted_by_plain_paths(seed):
    chance = (1 - 2 * norm.sf(0.15)) ** 4
    run = assert_right(brownian(4), lambda x: (x.abs().amax(1) < 0.15) / chance, 1.0, 0.2, seed)
    assert run.rarest < chance


def test_a_tail_that_few_euler_steps_do_not_reach_is_not_passed_over(seed):
    wide = kv.SDE(lambda t, x: 0 * x, lambda t, x: x, dim=1)

    def payoff(x):
        return first(x).clamp(max=2) + (first(x) > math.exp(5)) / norm.sf(5.5)

    run = assert_not_reached(wide, payoff, "max_cost", 0.1, seed, x0=1.0, max_cost=5e6)
    assert run.tilted


def test_a_plain_payoff_is_not_tilted_and_states_its_resolution(seed):
    run = assert_right(GBM, first, math.exp(0.05), 5e-3, seed, x0=1.0)
    assert not run.tilted
    assert 3 / run.samples < run.rarest < 1e-3


@pytest.mark.parametrize(
    "payoff", [lambda x: 1e-6 * (first(x) ** 2 / 2).exp(), lambda x: first(x) ** -2]
)
def test_an_infinite_mean_is_not_reached(payoff, seed):
    run = assert_not_reached(brownian(), payoff, "infinite|max_cost", 0.05, seed, max_cost=1e7)
    assert run.error == math.inf


def test_an_unstable_scheme_far_out_is_no_heavy_tail(seed):
    """By Itô's formula, the stationary law has E[x^4] = 1/2."""
    cubic = kv.SDE(lambda t, x: -(x**3), lambda t, x: 1 + 0 * x, dim=1)
    assert_right(cubic, lambda x: first(x) ** 4, 0.5, 0.03, seed, T=4.0)


@pytest.mark.parametrize("offset", range(3))
def test_an_ordinary_barrier_gets_no_tilt(offset, seed):
    model = kv.problems.gbm(0.05, 0.2)
    payoff = kv.barrier(lambda x: (x[:, 0] - 1).relu(), lower=0.85)
    job = {"x0": model.x0, "T": 1.0, "rmse": 5e-4, "scheme": "milstein"}
    result = kv.mlmc(model.sde, payoff, seed=seed + offset, **job)
    assert "reached" in str(result) and "weighed" not in str(result)
