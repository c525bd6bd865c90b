"""Pathwise gradients that are carried forward with the path, so that they compile with its step."""

from dataclasses import replace

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, jacobian


def with_tangents(scheme: Scheme, moving: slice) -> Scheme:
    """A scheme without state gets one: the derivative of z[:, moving] in the start, (paths, d, n).
    The other coordinates of z stand still.

    By the chain rule, each step multiplies it by that step's Jacobian. The Jacobian is taken in
    reverse mode, in which sqrt(relu(v)) has the slope 0 below zero and not NaN.
    """

    def init(sde: SDE, t: Tensor, z: Tensor) -> Tensor:
        identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        return identity[moving].expand(len(z), -1, -1)

    def step(
        sde: SDE, t: Tensor, z: Tensor, h: Tensor, noise: Noise, tangents: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, slopes = jacobian(lambda start: scheme(sde, t, start, h, noise)[:, moving], z)
        moved = torch.cat([z[:, : moving.start], x, z[:, moving.stop :]], dim=1)
        return moved, pulled_back(slopes, tangents, moving)

    return replace(scheme, step=step, init=init)


def pulled_back(slopes: Tensor, tangents: Tensor, moving: slice) -> Tensor:
    """From derivatives in the present z, (paths, k, n), to those in its start."""
    total = slopes.clone()
    total[:, :, moving] = 0
    for row, column in enumerate(range(moving.start, moving.stop)):
        total.addcmul_(slopes[:, :, column, None], tangents[:, None, row])
    return total
