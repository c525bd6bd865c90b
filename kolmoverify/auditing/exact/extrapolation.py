"""Read one coefficient of a power series in sqrt(h) from values at falling h."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

ORDERS = range(1, 6)
"""The further powers of sqrt(h) that are eliminated. An estimate needs one level more."""
RESOLUTION = 2e-4
"""A coefficient counts as zero once it is known to be below this, in units of one step's move."""
HARMLESS = 2e-6  # of the right term: constants in single precision err by less
CLEAR = 20.0  # error bounds between a defect and zero
STANDARD_ERRORS = 7.0  # Student's t with 31 degrees of freedom passes this with a chance of 1e-7
AMPLIFICATION = 4.0  # of the finest value's rounding, by Richardson's tableau
DEEPEST = 18  # halvings of sqrt(h)
SAME_SHARE = 0.1  # of a defect, by which a single level may miss it
USEFUL = 0.04  # levels whose rounding exceeds this much of a move are not read
DISTRUST = 50.0  # exact readings agree to rounding, so a real gap counts this many times over


class Status(Enum):
    ZERO = "zero"
    DEFECT = "defect"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Coefficient:
    """`error` bounds the error of every entry of `value`, apart from any `sampling` error.

    `scale` is the size of the right term, by entry of the last axis, where there is such a term.
    Otherwise it is 0. It keeps a weak noise from hiding behind a strong drift.
    """

    value: np.ndarray
    error: float
    sampling: np.ndarray | float = 0.0
    scale: np.ndarray | float = 0.0

    @property
    def size(self) -> float:
        return float(np.abs(self.value).max())

    @functools.cached_property
    def bound(self) -> float:
        """On the size of the true coefficient."""
        bound = (np.abs(self.value) + self.sampling).max() + self.error
        return float(bound) if math.isfinite(bound) else math.inf

    @property
    def is_wrong(self) -> np.ndarray:
        """For each entry, whether it is clearly not zero."""
        unit = np.where(self.scale > 0, np.minimum(self.scale, 1.0), 1.0)
        return np.abs(self.value) > CLEAR * self.error + self.sampling + HARMLESS * unit

    @functools.cached_property
    def status(self) -> Status:
        if self.is_wrong.any():
            return Status.DEFECT
        return Status.ZERO if self.bound <= RESOLUTION else Status.UNCLEAR


def roots_at(levels: range) -> np.ndarray:
    """sqrt(h) at each level."""
    return 2.0 ** -np.arange(levels.start, levels.stop)


def by_level(read: Callable[[float], np.ndarray]) -> Callable[[range], np.ndarray]:
    """Stacks a function of sqrt(h) over levels, and reads no level twice."""
    once = functools.cache(read)
    return functools.cache(lambda levels: np.array([once(float(r)) for r in roots_at(levels)]))


def polynomial(terms: Sequence[np.ndarray], levels: range) -> np.ndarray:
    """The sum of terms[k] sqrt(h)^k at each level."""
    powers = roots_at(levels)[:, None] ** np.arange(len(terms))
    return (powers @ np.reshape(terms, (len(terms), -1))).reshape(len(levels), *terms[0].shape)


@dataclass(frozen=True)
class PowerSeries:
    """`values` by level, and a bound on their `rounding` by sqrt(h).

    It is read at `levels`, and further down if that does not show zero.
    """

    values: Callable[[range], np.ndarray]
    rounding: Callable[[np.ndarray], np.ndarray | float]
    levels: range

    def coefficient(self, power: int, *, leading: bool = True) -> Coefficient:
        """Of sqrt(h)^power. If it is `leading`, the lower powers are taken to vanish."""
        eliminated = range(0) if leading else range(-power, 0)
        first, least = self.levels.start, max(len(self.levels), len(eliminated) + len(ORDERS) + 2)
        levels = range(first, first + least)
        found = self._extrapolate(levels, power, eliminated)
        if not leading or found.bound <= HARMLESS:
            return found
        if found.status is Status.DEFECT and self._persists(found, power):
            return found
        if found.status is not Status.ZERO:
            levels = range(first, max(levels[-1], self._deepest(power, USEFUL)) + 1)
            found = self._extrapolate(levels, power, eliminated)
        if found.status is Status.DEFECT:
            return found
        shorter = [self._extrapolate(levels, power, eliminated, each) for each in _fewer(power)]
        zeros = [each for each in shorter if each.status is Status.ZERO]
        return min([found, *zeros], key=lambda each: each.bound)

    def _deepest(self, power: int, precision: float) -> int:
        """The last level at which rounding leaves the coefficient this precision."""
        roots = roots_at(range(1, DEEPEST + 1))
        return int((AMPLIFICATION * self.rounding(roots) / roots**power <= precision).sum())

    def _persists(self, defect: Coefficient, power: int) -> bool:
        """Whether the deepest level that can show it does. That spares reading those between."""
        level = max(self.levels[-1], self._deepest(power, SAME_SHARE * defect.size / 2))
        deep = self.values(range(level, level + 1))[0] * 2.0 ** (level * power)
        return bool(np.abs(deep - defect.value).max() <= SAME_SHARE * defect.size)

    @np.errstate(all="ignore")
    def _extrapolate(
        self, levels: range, power: int, eliminated: range, orders: range = ORDERS
    ) -> Coefficient:
        """Richardson's tableau gives one estimate from each run of neighbouring levels."""
        roots, values = roots_at(levels), self.values(levels)
        limits = values.reshape(len(levels), -1) / roots[:, None] ** power
        noise = AMPLIFICATION * self.rounding(roots) / roots**power
        for order in eliminated:
            limits = _eliminate(limits, order)
        column = limits
        for order in orders:
            coarser, column = column[:-1], _eliminate(column, order)
        best, error = _best_estimate(column, _largest(column - coarser) / 4 + noise[-len(column) :])
        found = Coefficient(column[best].reshape(values.shape[1:]), error)
        if found.status is Status.DEFECT and not _is_settling(limits, noise[-len(limits) :]):
            return replace(found, error=found.size)
        return found


def _fewer(power: int) -> list[range]:
    """Eliminations that need fewer levels, and so stop before rounding swamps a high power. The
    last two suit a series in whole powers of h, as symmetric inputs mostly give.

    Their error bounds are less sure, so they may show a zero but never a defect.
    """
    next_even = 2 - power % 2
    return [ORDERS[:-1], ORDERS[:-2], range(next_even, 7, 2), range(next_even, 9, 2)]


def _best_estimate(column: np.ndarray, errors: np.ndarray) -> tuple[int, float]:
    """With the least error, and that error. A finer estimate may contradict a coarser one, as
    happens past a threshold in the step, and their gap then counts as the coarser one's error."""
    best, least = 0, math.inf
    if math.isinf(errors[-1]):  # NaN at the finest levels contradicts every estimate
        return best, least
    for i in np.argsort(errors):
        if errors[i] >= least:
            break
        gaps = _largest(column[i:] - column[i]) - 2 * errors[i:]
        error = max(errors[i], np.nanmax(gaps))
        if error < least:
            best, least = int(i), float(error)
    return best, least


def _eliminate(column: np.ndarray, order: int) -> np.ndarray:
    return column[1:] + (column[1:] - column[:-1]) / (2.0**order - 1)


def _is_settling(column: np.ndarray, noise: np.ndarray) -> bool:
    """Whether the last change that rounding leaves visible is smaller than the one before.

    A step that is tamed at every level looks as if it lacked the term, but its changes grow.
    """
    changes = _largest(np.diff(column, axis=0))
    visible = np.flatnonzero(changes[1:] > CLEAR * noise[2:])
    return len(visible) == 0 or bool(changes[visible[-1] + 1] < changes[visible[-1]])


def _largest(array: np.ndarray) -> np.ndarray:
    largest = np.abs(array).max(1)
    return np.where(np.isnan(largest), np.inf, largest)


def agreed(first: Coefficient, second: Coefficient) -> Coefficient:
    """The more precise of two readings of one coefficient, if they agree."""
    gap = float((np.abs(first.value - second.value) - first.sampling - second.sampling).max())
    if gap <= first.error + second.error:
        return min(first, second, key=lambda found: found.error)
    return replace(first, error=first.error + DISTRUST * gap if math.isfinite(gap) else math.inf)


def averaged(samples: Coefficient) -> Coefficient:
    """The mean over the first axis, which holds independent samples."""
    standard_error = samples.value.std(0, ddof=1) / math.sqrt(len(samples.value))
    return Coefficient(samples.value.mean(0), samples.error, STANDARD_ERRORS * standard_error)


def spread(first: np.ndarray, second: np.ndarray) -> float:
    """A bound on the error of two computations of one array."""
    gap = float(np.abs(first - second).max() + np.finfo(float).eps * np.abs(first).max())
    return gap if math.isfinite(gap) else math.inf
