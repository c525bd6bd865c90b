"""Levels that agree with each other, and not with the equation."""

import math

import pytest
import torch

import kolmoverify as kv
from kolmoverify.multilevel import Size, fails_to_fall
from tests.multilevel.helpers import GBM, assert_not_reached, assert_right, brownian, first, pushed


@pytest.mark.parametrize(
    ("values", "fails"),
    [((4, 2, 1), False), ((1, 2, 4), True), ((1, 1, 1), True), ((0.01, 0.02, 0.03), False)],
)
def test_sizes_must_fall_unless_they_are_noise(values, fails):
    sizes = [Size(8 << level, value, 0.01) for level, value in enumerate(values)]
    assert fails_to_fall(sizes) == fails


def test_level_means_that_grow(seed):
    """Each level adds as much again, though far less than the rmse."""
    counting = kv.PathFunctional(
        torch.zeros_like,
        lambda sde, t, x, h, x_next, total: total + 1e-6,
        lambda x, total: first(x + total),
    )
    run = assert_not_reached(brownian(), counting, "do not fall", 0.05, seed, max_steps=128)
    assert run.error == math.inf


def test_a_thin_wall_that_the_steps_jump_over(seed):
    """No path of the equation crosses it, but a third of those with 32 steps do."""
    wall = kv.SDE(lambda t, x: 2e7 * x * (-(x**2) / 2e-6).exp(), lambda t, x: 1 + 0 * x, dim=1)
    options = {"x0": -0.5, "max_steps": 2**10}
    assert_not_reached(wall, lambda x: first(x) > 0, "do not fall", 0.02, seed, **options)


def test_taming_that_swallows_the_drift(seed):
    options = {"scheme": "tamed-euler", "max_steps": 2**14}
    assert_not_reached(GBM, first, "tame", 1e3, seed, x0=1e6, **options)
    assert_right(GBM, first, 1e3 * math.exp(0.05), 8.0, seed, x0=1e3, **options)


def test_an_implicit_step_on_a_stiff_equation_is_no_taming(seed):
    stiff = kv.SDE(lambda t, x: -1e7 * (x - 1), lambda t, x: 1 + 0 * x, dim=1)
    run = assert_right(stiff, first, 1.0, 1e-2, seed, scheme="implicit-euler")
    assert run.levels[-1].steps == 32


def test_a_scheme_that_absorbs_is_no_taming(seed):
    def absorbed(sde, t, x, h, noise):
        return (x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)) * (x > 0)

    assert_right(pushed(lambda t: -9), first, 0.0, 1e-2, seed, x0=1.0, scheme=absorbed)


def test_float32_that_cannot_hold_a_step(seed):
    sde = kv.SDE(lambda t, x: 1 + 0 * x, lambda t, x: 0.01 + 0 * x, dim=1)
    options = {"dtype": torch.float32, "max_cost": 1e8}
    assert_not_reached(sde, lambda x: first(x) - 1e6, "float32", 1e-3, seed, x0=1e6, **options)
    assert_right(sde, lambda x: first(x) - 10, 1.0, 1e-3, seed, x0=10.0, **options)


def test_float32_constants_survive_the_check_in_float64(seed):
    sde = kv.SDE(lambda t, x: x @ -torch.eye(2), lambda t, x: 0.1 + 0 * x, dim=2)
    payoff = kv.asian(lambda mean: mean @ torch.ones(2))
    assert_right(sde, payoff, 2 - 2 / math.e, 0.01, seed, x0=1.0, dtype=torch.float32)
