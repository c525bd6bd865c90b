"""Pathwise gradients that are carried forward with the path, so that they compile with its step."""

from dataclasses import replace

import torch
from torch import Tensor

from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, jacobian


def with_tangents(scheme: Scheme) -> Scheme:
    """A scheme without state gets one: the derivative of z in its start, (paths, n, n).

    By the chain rule, each step multiplies it by that step's Jacobian. The Jacobian is taken in
    reverse mode, in which sqrt(relu(v)) has the slope 0 below zero and not NaN.
    """

    def init(sde: SDE, t: Tensor, z: Tensor) -> Tensor:
        identity = torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
        return identity.repeat(len(z), 1, 1)

    def step(
        sde: SDE, t: Tensor, z: Tensor, h: Tensor, noise: Noise, tangents: Tensor
    ) -> tuple[Tensor, Tensor]:
        moved, slopes = jacobian(lambda start: scheme(sde, t, start, h, noise), z)
        return moved, slopes @ tangents

    return replace(scheme, step=step, init=init)
