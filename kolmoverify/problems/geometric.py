"""Geometric Brownian motions, which can be sampled exactly."""

from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.noise import Noise
from kolmoverify.problems.problem import Problem
from kolmoverify.schemes import scheme
from kolmoverify.sde import SDE

RAINBOW_RATE, RAINBOW_STRIKE, RAINBOW_T = 0.06, 100.0, 1 / 12
RAINBOW_OWN, RAINBOW_COMMON = 0.03, 0.01


@scheme
def lognormal(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Exact where each coordinate is a geometric Brownian motion with constant rates."""
    one = torch.ones_like(x)
    growth = sde.drift(t, one) - sde.variance_rate(t, one) / 2
    return x * torch.exp(growth * h + sde.diffuse(t, one, noise.dW))


def gbm(rate: float = 1.0, volatility: float = 0.5, x0: float = 1.0, T: float = 1.0) -> Problem:
    """dX = rate X dt + volatility X dW."""
    sde = SDE(lambda t, x: rate * x, lambda t, x: volatility * x, 1)
    formula = f"a1 = {rate}*x1\nb1_1 = {volatility}*x1"
    return Problem(sde, x0, T, lambda x: x[:, 0], lognormal, name="GBM", formula=formula)


def gbm_two_noises() -> Problem:
    sde = SDE(lambda t, x: x, lambda t, x: torch.stack([0.5 * x, 0.4 * x], dim=2), 1)
    formula = "a1 = x1\nb1_1 = 0.5*x1\nb1_2 = 0.4*x1"
    return Problem(sde, exact=lognormal, name="GBM with two noises", formula=formula)


def toy_payoff(x: Tensor) -> Tensor:
    return 1.77 * x[:, 0] - 0.015 * x[:, 0] ** 3


def rainbow_variances(dim: int) -> tuple[float, float]:
    """The variance rates of a log-price that are its own, and that all assets share."""
    return RAINBOW_OWN**2, RAINBOW_COMMON * (2 * RAINBOW_OWN + dim * RAINBOW_COMMON)


def rainbow(dim: int = 20, x0: Any = 100.0) -> Problem:
    """An undiscounted call on the best of `dim` assets (Berner's thesis, 2018, section 5.2).

    The thesis loads asset i on noise j with 0.01 + 0.03 delta_ij. This has the same law.
    """
    dim = arguments.count("dim", dim)
    own, shared = rainbow_variances(dim)
    volatility = (own + shared) ** 0.5
    correlation = (own * torch.eye(dim, dtype=torch.float64) + shared) / (own + shared)
    sde = SDE(
        lambda t, x: RAINBOW_RATE * x, lambda t, x: volatility * x, dim, correlation=correlation
    )

    def payoff(x: Tensor) -> Tensor:
        return (x.amax(1) - RAINBOW_STRIKE).relu()

    return Problem(sde, x0, RAINBOW_T, payoff, lognormal, name=f"rainbow, d = {dim}")
