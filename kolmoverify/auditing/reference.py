"""The solver that stands in for the exact solution, at a much smaller step."""

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.schemes.milstein import iterated_integrals
from kolmoverify.sde import SDE

MANY_DIMENSIONS = 8
# A step of order 1 reads the diffusion twice for each noise, so it touches 2 d m^2 entries.
MOST_ENTRIES = 2**13


def _without_iterated_integrals(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """The trapezoidal rule for the drift. Of strong order 1 for additive noise, and else 1/2."""
    drift, shaken = sde.drift(t, x), x + sde.diffuse(t, x, noise.dW)
    return shaken + (drift + sde.drift(t + h, shaken + drift * h)) * (h / 2)


def _step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """Strong order 1 for any noise: the trapezoidal rule for the drift, and central differences
    for the iterated integrals. It shares neither derivatives nor stages with a built-in scheme."""
    drift, b = sde.drift(t, x), sde.diffusion(t, x)
    shaken = x + (b * noise.dW[:, None, :]).sum(2)
    moved = shaken + (drift + sde.drift(t + h, shaken + drift * h)) * (h / 2)
    root = h.sqrt()
    for b_j, I_j in zip(b.unbind(2), iterated_integrals(noise, h).unbind(1), strict=True):
        change = sde.diffuse(t, x + root * b_j, I_j) - sde.diffuse(t, x - root * b_j, I_j)
        moved = moved + change / (2 * root)
    return moved


@scheme(strong=1.0, weak=1.0, noise="commutative", name="reference")
def _without_areas(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    return _step(sde, t, x, h, Noise(dW=noise.dW, A=torch.zeros((), dtype=x.dtype)))


@scheme(strong=1.0, weak=1.0, noise="commutative", name="reference")
def _entrywise(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """The same where each coordinate's noise depends on it alone, at a cost of d and not d^2."""
    drift, shake, root = sde.drift(t, x), sde.diffuse(t, x, noise.dW), h.sqrt()
    moved = x + shake + (drift + sde.drift(t + h, x + shake + drift * h)) * (h / 2)
    b, dW = sde.given_diffusion(t, x), noise.dW if sde.mixing is None else noise.dW @ sde.mixing.T
    change = sde.given_diffusion(t, x + root * b) - sde.given_diffusion(t, x - root * b)
    return moved + change / (4 * root) * (dW * dW - h)


_with_areas = scheme(_step, strong=1.0, weak=1.0, needs=("A",), name="reference")
_additive = scheme(_without_iterated_integrals, strong=1.0, weak=1.0, name="reference")
_for_many_noises = _additive.claiming(strong=0.5)


def reference_for(sde: SDE) -> Scheme:
    if "additive" in sde.structure.classes:
        return _additive
    if sde.structure.entrywise and sde.dim > MANY_DIMENSIONS:
        return _entrywise
    if 2 * sde.dim * sde.structure.noise_dim**2 > MOST_ENTRIES:
        return _for_many_noises
    return _without_areas if "commutative" in sde.structure.classes else _with_areas
