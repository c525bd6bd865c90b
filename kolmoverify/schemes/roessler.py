"""Rößler's Runge-Kutta schemes of strong order 3/2.

Rößler, "Runge-Kutta methods for the strong approximation of solutions of stochastic differential
equations", SIAM J. Numer. Anal. 48, 2010.
"""

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import scheme
from kolmoverify.sde import SDE


def _drift_part(sde: SDE, t: Tensor, x: Tensor, h: Tensor, move: Tensor, shake: Tensor) -> Tensor:
    """Both schemes share these two stages. `move` is a h, and `shake` is b I_(1,0) / h."""
    stage = x + 3 / 4 * move + 3 / 2 * shake
    return move / 3 + 2 / 3 * sde.drift(t + 3 / 4 * h, stage) * h


@scheme(strong=1.5, weak=2.0, noise="additive", needs=("H",))
def sra1(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    I_10 = noise.dW / 2 + noise.H  # over h
    drift = _drift_part(sde, t, x, h, sde.drift(t, x) * h, sde.diffuse(t + h, x, I_10))
    return x + drift + sde.diffuse(t + h, x, noise.dW - I_10) + sde.diffuse(t, x, I_10)


@scheme(
    strong=1.5,
    weak={"additive": 2.0, "commutative": 1.5},
    noise=("additive", "scalar", "diagonal"),
    needs=("H",),
)
def sriw1(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    dW, root, ones = noise.dW, h.sqrt(), torch.ones_like(noise.dW)
    # Each integral is divided by the power of h that leaves it of the size of dW.
    I_11, I_10, I_111 = (dW**2 - h) / (2 * root), dW / 2 + noise.H, (dW**3 - 3 * h * dW) / (6 * h)
    move = sde.drift(t, x) * h
    b1 = sde.diffuse(t, x, ones) * root
    stage2 = (t + h / 4, x + move / 4 + b1 / 2)
    stage3 = (t + h, x + move - b1)
    b2, b3 = sde.diffuse(*stage2, ones) * root, sde.diffuse(*stage3, ones) * root
    stage4 = (t + h / 4, x + move / 4 - 5 * b1 + 3 * b2 + b3 / 2)
    return (
        x
        + _drift_part(sde, t, x, h, move, sde.diffuse(t, x, I_10))
        + sde.diffuse(t, x, -dW - I_11 + 2 * I_10 - 2 * I_111)
        + sde.diffuse(*stage2, (4 * dW + 4 * I_11 - 4 * I_10 + 5 * I_111) / 3)
        + sde.diffuse(*stage3, (2 * dW - I_11 - 2 * I_10 - 2 * I_111) / 3)
        + sde.diffuse(*stage4, I_111)
    )
