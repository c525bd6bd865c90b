"""Milstein's scheme: Euler plus the sum of (Db_k) b_j I_jk.

Milstein, "Approximate integration of stochastic differential equations", 1975.
"""

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import scheme
from kolmoverify.sde import SDE


def iterated_integrals(noise: Noise, h: Tensor) -> Tensor:
    """The Itô integrals I_jk of dW_j (inner) and dW_k, with shape (paths, m, m)."""
    dW = noise.dW
    identity = torch.eye(dW.shape[1], dtype=dW.dtype, device=dW.device)
    return (dW[:, :, None] * dW[:, None, :] - identity * h) / 2 + noise.A


@scheme(strong=1.0, weak=1.0, noise="commutative", calculus="stratonovich")
def milstein(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Where the noise commutes the areas cancel, and the Stratonovich drift holds the -h / 2."""
    dW = noise.dW
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, dW) + sde.diffuse_twice(t, x, dW, dW) / 2


@scheme(strong=1.0, weak=1.0, needs=("A",), name="milstein-area")
def milstein_area(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    I = iterated_integrals(noise, h)
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW) + sde.iterate(t, x, I)


@scheme(strong=1.0, weak=1.0, needs=("A",), name="milstein-derivative-free")
def milstein_derivative_free(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Kloeden and Platen, Numerical Solution of Stochastic Differential Equations, section 11.1."""
    I, root = iterated_integrals(noise, h), h.sqrt()
    moved = x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
    for b_j, I_j in zip(sde.diffusion(t, x).unbind(2), I.unbind(1), strict=True):
        moved = moved + (sde.diffuse(t, x + b_j * root, I_j) - sde.diffuse(t, x, I_j)) / root
    return moved
