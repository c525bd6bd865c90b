"""On diagonal noise the areas cancel, and one evaluation of the diffusion serves all its columns.

These forms give the same paths as the general ones, at a cost of d and not d^2.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import Scheme
from kolmoverify.schemes.milstein import milstein, milstein_area, milstein_derivative_free
from kolmoverify.schemes.platen import platen
from kolmoverify.sde import SDE


def _derivative_free(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    dW, root, ones = noise.dW, h.sqrt(), torch.ones_like(x)
    b = sde.diffuse(t, x, ones)
    change = sde.diffuse(t, x + b * root, ones) - b
    return x + sde.drift(t, x) * h + b * dW + change * (dW**2 - h) / (2 * root)


def _platen(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    dW, root = noise.dW, h.sqrt()
    move, b = sde.drift(t, x) * h, sde.diffuse(t, x, torch.ones_like(x))
    moved = x + (move + sde.drift(t + h, x + move + b * dW) * h + b * dW) / 2
    for side in (1, -1):
        weights = (dW + side * (dW**2 - h) / root) / 4
        moved = moved + sde.diffuse(t + h, x + move + side * b * root, weights)
    return moved


_ON_DIAGONAL: dict[Scheme, Callable[..., Tensor]] = {
    milstein_derivative_free: _derivative_free,
    platen: _platen,
}


def quickest_form(scheme: Scheme, sde: SDE) -> Scheme:
    """Of this scheme, on this prepared equation."""
    classes = sde.structure.certain
    if scheme is milstein_area and "commutative" in classes:
        return replace(scheme, step=milstein.step, calculus=milstein.calculus, needs=())
    if scheme in _ON_DIAGONAL and "diagonal" in classes:
        return replace(scheme, step=_ON_DIAGONAL[scheme], needs=())
    return scheme
