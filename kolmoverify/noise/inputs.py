"""The random inputs of one step, as a scheme sees them."""

from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import Any, TypeAlias

from torch import Tensor

Increments: TypeAlias = Mapping[str, Tensor]
"""dW, H and A by name. Every other input is held as the increment of a Brownian motion of its
own, so that it joins like dW and couples across step sizes."""

NEEDS = ("H", "A", "Z", "two_point", "three_point", "V")
SQUARE = ("A", "V")
_OUTER_THIRD = NormalDist().inv_cdf(5 / 6)


def _two_point(hidden: Tensor, h: Tensor) -> Tensor:
    return hidden.sign() * h.sqrt()


def _three_point(hidden: Tensor, h: Tensor) -> Tensor:
    return hidden.sign() * (hidden.abs() > _OUTER_THIRD * h.sqrt()) * (3 * h).sqrt()


def _two_point_area(hidden: Tensor, h: Tensor) -> Tensor:
    upper = hidden.sign().triu(1) * h
    return upper - upper.mT


_FROM_HIDDEN: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Z": lambda hidden, h: hidden / h.sqrt(),
    "two_point": _two_point,
    "three_point": _three_point,
    "V": _two_point_area,
}


def shape_of(name: str, noise_dim: int) -> tuple[int, ...]:
    return (noise_dim, noise_dim) if name in SQUARE else (noise_dim,)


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
        return cls(
            **{
                name: _FROM_HIDDEN[name](value, h) if name in _FROM_HIDDEN else value
                for name, value in increments.items()
            }
        )

    def __getattr__(self, name: str) -> Tensor:
        if name in NEEDS:
            raise AttributeError(f"noise.{name} was not asked for: add needs=({name!r},).")
        raise AttributeError(f"noise has no {name!r}. It offers dW, {', '.join(NEEDS)}.")
