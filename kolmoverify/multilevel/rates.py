"""How the level differences fall with the steps, and the bias that this leaves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FITTED_LEVELS = 4
HIGHER_ORDERS = 0.03  # they move each level by a few percent, however many samples it has
RESOLVED = 4.0  # standard errors, by which a size stands clear of its noise
CLEAR_GAP = 2.0  # standard errors, between two sizes
RISE, PLAIN_RISE = 1.5, 3.0  # a factor between variances, and standard errors beyond it
SLOWEST_RATE, UNKNOWN_RATE = 0.25, 0.5


class Size(NamedTuple):
    """How large a level's difference is, by its mean or by any other measure."""

    steps: int
    value: float
    standard_error: float

    @property
    def is_resolved(self) -> bool:
        return self.value > RESOLVED * self.standard_error


class Decay(NamedTuple):
    """The sizes fall like steps^-rate."""

    rate: float
    standard_error: float


def decay(sizes: Sequence[Size]) -> Decay | None:
    """Fitted to the finest of these independent levels, whose values are above 0."""
    if len(sizes) < 2:
        return None
    steps, values, errors = np.array(sizes[-FITTED_LEVELS:]).T
    weights = 1 / np.hypot(errors / values, HIGHER_ORDERS)
    (slope, _), covariance = np.polyfit(np.log(steps), np.log(values), 1, w=weights, cov="unscaled")
    return Decay(-float(slope), math.sqrt(covariance[0, 0]))


def bias_rate(fitted: Decay | None, claimed: float) -> float:
    """The rate to extrapolate with: the fitted one less a standard error, and no better than the
    scheme claims."""
    rate = UNKNOWN_RATE if fitted is None else fitted.rate - fitted.standard_error
    return min(max(rate, SLOWEST_RATE), claimed)


def remainder(rate: float, ratio: float) -> float:
    """The sum of the differences to come, over the last one, if each level has `ratio` times the
    steps of the one before. They form a geometric series."""
    return 1 / (ratio**rate - 1)


def fails_to_fall(sizes: Sequence[Size]) -> bool:
    """Whether the last size is plainly above what the slowest rate makes of an earlier one. No sum
    of the differences to come can be given then."""
    *earlier, last = sizes
    for size in earlier:
        fall = (size.steps / last.steps) ** SLOWEST_RATE
        noise = math.hypot(last.standard_error, fall * size.standard_error)
        if last.is_resolved and last.value - fall * size.value > CLEAR_GAP * noise:
            return True
    return False


def stays_risen(variances: Sequence[Size]) -> bool:
    """Whether the differences' variances have plainly grown, and the last is not yet well below
    their peak. Finer grids then meet something that coarser ones step over, such as a thin wall in
    the drift, and the means say nothing until it is resolved. Variances that were level all along,
    as for a scheme whose levels do not couple, are no such sign."""
    for number, peak in enumerate(variances):
        has_risen = any(
            peak.value - RISE * before.value
            > PLAIN_RISE * math.hypot(peak.standard_error, RISE * before.standard_error)
            for before in variances[:number]
        )
        if has_risen and variances[-1].value > peak.value / RISE:
            return True
    return False
