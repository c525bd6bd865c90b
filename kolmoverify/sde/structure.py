"""Noise classes, and what is known about the coefficients of one equation."""

import math

from kolmoverify.sde.timing import Timing

NOISE_CLASSES = ("additive", "scalar", "diagonal", "commutative", "general")
CALCULI = ("ito", "stratonovich")


def containing(noise_class: str) -> frozenset[str]:
    """The class and all that include it."""
    if noise_class == "general":
        return frozenset({"general"})
    return frozenset({noise_class, "commutative", "general"})


def narrowest(classes: frozenset[str]) -> str:
    return next(name for name in NOISE_CLASSES if name in classes)


class Structure:
    """What is known up to the time `horizon`. This class assumes nothing; `prepare` finds more.

    A term may be left out only for what is certain: proved by a trace, or stated by the user.
    """

    noise_dim = 0
    horizon = math.inf
    time_rounding = 0.0
    """By how much the end of a step may miss the date on which it is meant to fall."""
    reads_time = True
    diffusion_reads_time = True
    certain = frozenset({"general"})
    """The noise classes that the equation is certain to belong to."""
    additive = False
    """It is certain that the diffusion does not read x."""
    entrywise = False
    """It is certain that each coordinate has one noise, perhaps correlated with the others, whose
    size reads that coordinate alone."""
    lipschitz = False
    """It is certain that the diffusion has no jump, root or pole in x."""
    hides_slopes = False
    """The diffusion detaches x or takes it out of torch, so autograd cannot be trusted."""

    @property
    def classes(self) -> frozenset[str]:
        """The noise classes that are certain, or that held wherever they were probed."""
        return self.certain

    @property
    def seems_entrywise(self) -> bool:
        return self.entrywise

    @property
    def differentiable(self) -> bool:
        """False if autograd was seen to miss a slope of the diffusion."""
        return True

    @property
    def timing(self) -> Timing:
        return Timing()

    @property
    def quick_dates(self) -> tuple[float, ...]:
        """The dates from fewer samples, for a job that promises no accuracy."""
        return self.dates

    @property
    def may_jump(self) -> bool:
        """False if the coefficients have no dates."""
        return False

    @property
    def dates(self) -> tuple[float, ...]:
        """The times that must lie on every grid, stated or found."""
        return self.timing.dates

    @property
    def least_steps(self) -> int:
        """The fewest equal steps that resolve how the coefficients vary in t."""
        return self.timing.least_steps

    @property
    def narrowest(self) -> str:
        return narrowest(self.classes)
