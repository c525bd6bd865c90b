"""Euler's scheme and its close relatives."""

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import scheme
from kolmoverify.sde import SDE

EULER_STRONG = {"additive": 1.0, "general": 0.5}


@scheme(strong=EULER_STRONG, weak=1.0)
def euler(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Maruyama, "Continuous Markov processes and stochastic equations", 1955."""
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)


@scheme(strong=EULER_STRONG, weak=1.0, name="tamed-euler")
def tamed_euler(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """The drift moves x by less than 1, so a superlinear drift cannot make it diverge.

    Hutzenthaler, Jentzen and Kloeden, Ann. Appl. Probab. 22, 2012.
    """
    move = sde.drift(t, x) * h
    return x + move / (1 + move.norm(dim=1, keepdim=True)) + sde.diffuse(t, x, noise.dW)


@scheme(strong={"commutative": 1.0, "general": 0.5}, weak=1.0, calculus="stratonovich")
def heun(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """The mean of Euler's move at both ends. Rümelin, SIAM J. Numer. Anal. 19, 1982."""
    first = sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
    second = sde.drift(t + h, x + first) * h + sde.diffuse(t + h, x + first, noise.dW)
    return x + (first + second) / 2


@scheme(strong=0.5, weak=1.0, sde=("cir", "heston"), name="full-truncation")
def full_truncation(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Euler for a square-root process in the last coordinate. The coefficients see its positive
    part, while the state itself may go below zero. The orders need 2 speed mean > 3 volatility^2.

    Lord, Koekkoek and van Dijk, Quant. Finance 10, 2010.
    """
    truncated = torch.cat([x[:, :-1], x[:, -1:].relu()], dim=1)
    return x + sde.drift(t, truncated) * h + sde.diffuse(t, truncated, noise.dW)
