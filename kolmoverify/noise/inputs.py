"""The random inputs of one step, as a scheme sees them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

Increments: TypeAlias = Mapping[str, Tensor]
"""dW, H and A by name. Every other input is held as the increment of a Brownian motion of its
own, so that it joins like dW and couples across step sizes."""

_OUTER_THIRD = NormalDist().inv_cdf(5 / 6)


def _two_point(hidden: Tensor, h: Tensor) -> Tensor:
    return hidden.sign() * h.sqrt()


def _three_point(hidden: Tensor, h: Tensor) -> Tensor:
    return hidden.sign() * (hidden.abs() > _OUTER_THIRD * h.sqrt()) * (3 * h).sqrt()


def _two_point_area(hidden: Tensor, h: Tensor) -> Tensor:
    upper = hidden.sign().triu(1) * h
    return upper - upper.mT


def _as_held(held: Tensor, h: Tensor) -> Tensor:
    return held


@dataclass(frozen=True)
class Input:
    """All that is known of one random input. To add an input, add its record to `INPUTS`."""

    stream: int
    """Its part of the generator's counter. Seeds depend on it, so it never changes."""
    variance: float = 1.0
    """Of the normals that are drawn for it, on a step of size 1."""
    power: int = 1
    """That variance grows like h^power."""
    is_square: bool = False
    """It is an antisymmetric m x m matrix, and not a vector of m numbers."""
    law: str = "normal"
    """Of its own part, for quadrature: "normal", "logistic", "sign" or "three"."""
    as_seen: Callable[[Tensor, Tensor], Tensor] = _as_held
    """From what is held, and h, to what a scheme sees."""

    def shape(self, noise_dim: int) -> tuple[int, ...]:
        return (noise_dim, noise_dim) if self.is_square else (noise_dim,)

    def deviation(self, h: Any) -> Any:
        """Of the normals that are drawn for it, for a step size or an array of them."""
        return np.sqrt(self.variance * h**self.power)

    def mirrored(self, value: Tensor) -> Tensor:
        """On the reflected path. An area is a product of two increments, so it keeps its sign."""
        return value if self.is_square else -value


INPUTS = {
    "dW": Input(stream=0),
    "H": Input(stream=1, variance=1 / 12),
    "A": Input(stream=2, variance=1 / 72, power=2, is_square=True, law="logistic"),
    "Z": Input(stream=3, as_seen=lambda held, h: held / h.sqrt()),
    "two_point": Input(stream=4, law="sign", as_seen=_two_point),
    "three_point": Input(stream=5, law="three", as_seen=_three_point),
    "V": Input(stream=6, is_square=True, law="sign", as_seen=_two_point_area),
}
NEEDS = tuple(name for name in INPUTS if name != "dW")
# Further Legendre coefficients of the path. Only the area is built from them.
LEGENDRE = {
    "c2": Input(stream=7, variance=1 / 5),
    "c3": Input(stream=8, variance=1 / 28),
    "c4": Input(stream=9, variance=1 / 9),
}
SOURCES = INPUTS | LEGENDRE


def shape_of(name: str, noise_dim: int) -> tuple[int, ...]:
    return SOURCES[name].shape(noise_dim)


class Noise:
    """The randomness of a step of size h. All but dW must be named in the scheme's `needs`.

    With X(r) = W(r) - W(t) on the step:

    - `dW`, (paths, m): X at the end of the step.
    - `H`, (paths, m): the space-time area, so that the integral of X dr is h (dW / 2 + H).
    - `A`, (paths, m, m): the Lévy area, so that the Itô integral of X_i dW_j is
      (dW_i dW_j - h delta_ij) / 2 + A_ij.

    The rest are independent of the path and of each other:

    - `Z`, (paths, m): standard normals.
    - `two_point`, (paths, m): +-sqrt(h).
    - `three_point`, (paths, m): +-sqrt(3h) with probability 1/6 each, and otherwise 0.
    - `V`, (paths, m, m): antisymmetric, +-h off the diagonal.
    """

    dW: Tensor
    H: Tensor
    A: Tensor
    Z: Tensor
    two_point: Tensor
    three_point: Tensor
    V: Tensor

    def __init__(self, **inputs: Any) -> None:
        vars(self).update(inputs)

    @classmethod
    def of(cls, increments: Increments, h: Tensor) -> "Noise":
        return cls(**{name: INPUTS[name].as_seen(held, h) for name, held in increments.items()})

    def __getattr__(self, name: str) -> Tensor:
        if name in NEEDS:
            raise AttributeError(f"noise.{name} was not asked for: add needs=({name!r},).")
        raise AttributeError(f"noise has no {name!r}. It offers dW, {', '.join(NEEDS)}.")
