"""The classic test equations."""

import math

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.problems.problem import Problem
from kolmoverify.schemes import scheme
from kolmoverify.sde import SDE


def ornstein_uhlenbeck() -> Problem:
    """dX = -X dt + dW."""
    sde = SDE(lambda t, x: -x, lambda t, x: torch.ones_like(x), 1)
    return Problem(sde, name="Ornstein-Uhlenbeck", formula="a1 = -x1\nb1_1 = 1")


def forced_brownian_motion() -> Problem:
    """dX = cos(t) dt + dW."""

    @scheme
    def exact(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        return x + (torch.sin(t + h) - torch.sin(t)) + noise.dW

    sde = SDE(lambda t, x: torch.cos(t) * torch.ones_like(x), lambda t, x: torch.ones_like(x), 1)
    return Problem(sde, exact=exact, name="dX = cos(t) dt + dW", formula="a1 = cos(t)\nb1_1 = 1")


def two_brownian_motions() -> Problem:
    """dX = dW_1 + 2 dW_2."""

    @scheme
    def exact(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        return x + noise.dW[:, :1] + 2 * noise.dW[:, 1:]

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        return x.new_tensor([1.0, 2.0]).expand(len(x), 1, 2)

    sde = SDE(lambda t, x: torch.zeros_like(x), diffusion, 1)
    return Problem(sde, exact=exact, name="dX = dW_1 + 2 dW_2", formula="b1_1 = 1\nb1_2 = 2")


def hyperbolic_sine(
    rate: float = 1.0, volatility: float = 0.5, x0: float = 1.0, T: float = 1.0
) -> Problem:
    """X = sinh(asinh(x0) + rate t + volatility W): nonlinear, Lipschitz and exactly solved."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return rate * (1 + x**2).sqrt() + volatility**2 / 2 * x

    @scheme
    def exact(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        growth = torch.exp(rate * h + volatility * noise.dW)
        return (x * (growth + 1 / growth) + (1 + x**2).sqrt() * (growth - 1 / growth)) / 2

    sde = SDE(drift, lambda t, x: volatility * (1 + x**2).sqrt(), 1)
    return Problem(sde, x0, T, lambda x: x[:, 0], exact, name="hyperbolic sine")


def _quarter_turn(x: Tensor) -> Tensor:
    return torch.stack([-x[:, 1], x[:, 0]], dim=1)


def rotation() -> Problem:
    """dX = JX o dW, with J a quarter turn. The diffusion's Jacobian is antisymmetric."""

    @scheme
    def exact(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        return x * noise.dW.cos() + _quarter_turn(x) * noise.dW.sin()

    sde = SDE(lambda t, x: -x / 2, lambda t, x: _quarter_turn(x)[:, :, None], 2)
    formula = "a1 = -x1/2\na2 = -x2/2\nb1_1 = -x2\nb2_1 = x1"
    return Problem(sde, [1.0, 0.5], exact=exact, name="rotation", formula=formula)


def clark_cameron() -> Problem:
    """dX_1 = dW_1, dX_2 = X_1 dW_2: the simplest equation that needs the Lévy area."""

    @scheme(needs=("A",))
    def exact(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        dW = noise.dW
        second = (x[:, 0] + dW[:, 0] / 2) * dW[:, 1] + noise.A[:, 0, 1]
        return x + torch.stack([dW[:, 0], second], dim=1)

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        return torch.stack([torch.ones_like(x[:, 0]), x[:, 0]], dim=1)

    sde = SDE(lambda t, x: torch.zeros_like(x), diffusion, 2)
    formula = "b1_1 = 1\nb2_2 = x1"
    return Problem(sde, [0.5, 0.0], exact=exact, name="Clark-Cameron", formula=formula)


def cir(
    speed: float = 0.1, mean: float = 0.1, volatility: float = 0.5, x0: float = 0.1, T: float = 1.0
) -> Problem:
    """dX = speed (mean - X) dt + volatility sqrt(X) dW. By default it reaches zero often."""
    sde = SDE(lambda t, x: speed * (mean - x), lambda t, x: volatility * x.relu().sqrt(), 1)
    expectation = mean + (x0 - mean) * math.exp(-speed * T)
    return Problem(
        sde, x0, T, lambda x: x[:, 0], regular=False, expectation=expectation, name="CIR"
    )


def heston(
    speed: float = 2.0,
    mean: float = 0.09,
    volatility: float = 0.3,
    correlation: float = -0.7,
    rate: float = 0.05,
    x0: tuple[float, float] = (1.0, 0.09),
    T: float = 1.0,
) -> Problem:
    """A price, and its variance as a CIR process."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return torch.stack([rate * x[:, 0], speed * (mean - x[:, 1])], dim=1)

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        root = x[:, 1].relu().sqrt()
        return torch.stack([root * x[:, 0], volatility * root], dim=1)

    sde = SDE(drift, diffusion, 2, correlation=[[1, correlation], [correlation, 1]])
    return Problem(sde, x0, T, lambda x: (x[:, 0] - 1).relu(), regular=False, name="Heston")


def cubic_drift(x0: float = 5.0) -> Problem:
    """dX = -X^3 dt + dW. From far out, explicit schemes overshoot and diverge."""
    sde = SDE(lambda t, x: -(x**3), lambda t, x: torch.ones_like(x), 1)
    return Problem(sde, x0, regular=False, name="cubic drift")
