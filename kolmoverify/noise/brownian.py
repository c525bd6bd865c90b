"""Increments and areas of Brownian paths."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kolmoverify.noise.inputs import INPUTS, LEGENDRE, SOURCES, Increments
from kolmoverify.noise.normals import Normals

_SOURCE_BITS = 4
MAX_STREAM = 2 ** (32 - _SOURCE_BITS) - 1


def wedge(u: Tensor, v: Tensor) -> Tensor:
    """u v^T - v u^T, over the last axis."""
    outer = u[..., :, None] * v[..., None, :]
    return outer - outer.mT


def sources_for(needs: Collection[str], noise_dim: int) -> tuple[str, ...]:
    """The normals that dW and the inputs in `needs` are made from."""
    wanted = {"dW", *needs}
    if "A" in wanted:
        wanted = wanted | {"H", *LEGENDRE} if noise_dim > 1 else wanted - {"A"}
    return tuple(name for name in SOURCES if name in wanted)


def area(drawn: Increments) -> Tensor:
    """The Lévy area, from the normals of `sources_for`.

    In the Legendre basis it is the sum of wedge(c_k, c_(k+1)), where c_0 = dW, c_1 = -H and c_k
    has variance h / (4 (2k + 1)) for odd k and h / (2k + 1) for even k. Four terms are exact here,
    and a normal has the variance h^2 / 36 of all the others.
    """
    dW = drawn["dW"]
    if dW.shape[-1] == 1:
        return torch.zeros_like(dW)[..., None]
    H, c2, c3, c4 = (drawn[name] for name in ("H", *LEGENDRE))
    half = drawn["A"].addcmul(H[..., :, None], (dW - c2)[..., None, :])
    half = half.addcmul_(c3[..., :, None], (c4 - c2)[..., None, :])
    return half - half.mT


@dataclass(frozen=True)
class BrownianPaths:
    """Independent m-dimensional paths. Different streams are independent."""

    normals: Normals
    noise_dim: int
    stream: int = 0

    def stream_of(self, source: str) -> int:
        return self.stream << _SOURCE_BITS | SOURCES[source].stream

    def increments(
        self, steps: range, h: float | np.ndarray, paths: range, needs: Collection[str] = ()
    ) -> Increments:
        """dW and the inputs in `needs`, each with leading axes (steps, paths).

        `h` is the size of all these steps, or of each. No input depends on which others are asked
        for.
        """
        drawn = {}
        for name in sources_for(needs, self.noise_dim):
            shape, deviation = SOURCES[name].shape(self.noise_dim), SOURCES[name].deviation(h)
            flat = self.normals.draw(
                self.stream_of(name), steps, paths, math.prod(shape), deviation
            )
            drawn[name] = flat.unflatten(-1, shape)
        if "A" in needs:
            drawn["A"] = area(drawn)
        return {name: value for name, value in drawn.items() if name in INPUTS}
