"""Noise classes, and what is known about the diffusion of one equation."""

import math
from dataclasses import dataclass

NOISE_CLASSES = ("additive", "scalar", "diagonal", "commutative", "general")
CALCULI = ("ito", "stratonovich")


def containing(noise_class: str) -> frozenset[str]:
    """The class and all that include it."""
    if noise_class == "general":
        return frozenset({"general"})
    return frozenset({noise_class, "commutative", "general"})


@dataclass(frozen=True)
class Structure:
    """`classes` holds every noise class that the equation belongs to.

    `entrywise` means one noise per coordinate, perhaps correlated, whose size depends on that
    coordinate alone. All this was probed up to the time `horizon`. The defaults assume nothing.
    """

    noise_dim: int = 0
    classes: frozenset[str] = frozenset({"general"})
    entrywise: bool = False
    differentiable: bool = True
    horizon: float = math.inf
    dates: tuple[float, ...] = ()
    """The times at which a coefficient jumps, stated or found. They lie on every grid."""
    least_steps: int = 1
    """The fewest equal steps that resolve how the coefficients vary in t."""

    @property
    def narrowest(self) -> str:
        return next(name for name in NOISE_CLASSES if name in self.classes)
