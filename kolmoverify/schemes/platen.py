"""Platen's explicit scheme of weak order 2.

Kloeden and Platen, Numerical Solution of Stochastic Differential Equations, section 15.1.
"""

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import scheme
from kolmoverify.sde import SDE


@scheme(strong={"commutative": 1.0, "general": 0.5}, weak=2.0, needs=("V",))
def platen(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
    """With normal increments, so that its levels couple. V stands in for twice the Lévy area."""
    dW, root = noise.dW, h.sqrt()
    move, shake = sde.drift(t, x) * h, sde.diffuse(t, x, dW)
    moved = x + (move + sde.drift(t + h, x + move + shake) * h) / 2 + shake
    units = torch.eye(dW.shape[1], dtype=x.dtype, device=x.device)
    for r, (b_r, own) in enumerate(zip(sde.diffusion(t, x).unbind(2), units, strict=True)):
        twice_I = (dW[:, r, None] * dW + noise.V[:, r] - own * h) / root
        for side in (1, -1):
            # Noise r is read after the drift has acted, and the other noises before.
            weights, support = (dW + side * twice_I) / 4, x + side * b_r * root
            moved = moved + sde.diffuse(t + h, support + move, weights * own)
            moved = moved + sde.diffuse(t, support, weights * (1 - own))
        moved = moved - shake / 2
    return moved
