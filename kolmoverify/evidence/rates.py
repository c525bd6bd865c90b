"""Fit the slope of an error against the step size, and judge a claimed order by it."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from kolmoverify.evidence.findings import Series
from kolmoverify.evidence.groups import Jackknife
from kolmoverify.evidence.verdicts import Interval, Verdict

ORDER_SPACING = 0.5
"""The terms of an Itô-Taylor expansion differ by sqrt(h), and so do the orders."""
DEFICIT = ORDER_SPACING / 2
"""A slope that is short by more than this is nearer to the order below than to the claim."""
RESOLVED = 10.0
"""A level counts when its error is this many times its standard error and the reference's error.
Two neighbours that are each off by a tenth, independently, give a slope that is off by
sqrt(2) / (10 log 2) = 0.2, just below DEFICIT."""
LEAST_LEVELS = 4
"""Three levels give a slope with a check on it, and a fourth shows how that slope drifts."""
# Of the slope between two levels, from one pair to the next. For a sum of positive terms from
# sqrt(h) to h^2 it never rises, and falls by at most log(2) (2 - 1/2)^2 / 4 = 0.39. A fall of 1
# or a rise of DEFICIT therefore shows terms of opposite signs.
PLUNGE, RECOVERY = 1.0, DEFICIT
SAMPLING, REFERENCE, ROUNDING, BLOW_UP = "sampling", "reference", "rounding", "blow-up"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    estimate: float | None = None
    interval: Interval | None = None
    slack: float | None = None


@dataclass(frozen=True)
class Rate:
    """A slope over `levels`, with its 95% interval."""

    slope: float
    interval: Interval
    levels: range


@dataclass(frozen=True)
class ErrorCurve:
    """Errors at falling step sizes `h`. `floors` says for each why it is left out, or ""."""

    h: np.ndarray
    errors: Jackknife
    floors: tuple[str, ...]
    noise: np.ndarray

    @classmethod
    def of(
        cls,
        h: Any,
        errors: Jackknife,
        *,
        noise: Any = None,
        reference: Any = 0.0,
        rounding: Any = 0.0,
    ) -> "ErrorCurve":
        """`noise` is the sampling error, where it is not that of `errors` itself."""
        noise = errors.standard_error if noise is None else noise
        error = errors.value
        causes = {
            BLOW_UP: ~np.isfinite(error + noise),
            ROUNDING: error <= rounding,
            SAMPLING: error < RESOLVED * noise,
            REFERENCE: ~(error >= RESOLVED * reference),
        }
        floors = [next((c for c in causes if causes[c][i]), "") for i in range(len(error))]
        return cls(np.asarray(h, float), errors, tuple(floors), noise)

    @property
    def resolved(self) -> range:
        """The finest unbroken run of levels that are on no floor."""
        stop = max((i + 1 for i, floor in enumerate(self.floors) if not floor), default=0)
        start = max((i + 1 for i in range(stop) if self.floors[i]), default=0)
        return range(start, stop)

    def slope(self, levels: range) -> Jackknife:
        centred = np.log(self.h[levels]) - np.log(self.h[levels]).mean()
        return self.errors[levels].map(lambda e: np.log(e) @ centred / (centred @ centred))

    def fit(self, levels: range | None = None) -> Rate | None:
        """The least-squares slope, by default over the resolved levels if there are two."""
        levels = self.resolved if levels is None else levels
        if len(levels) < 2:
            return None
        slope = self.slope(levels)
        return Rate(float(slope.value), slope.interval(0.05), levels)

    @property
    def finest(self) -> range:
        """The levels that a verdict rests on. One more is kept back to show curvature."""
        return self.resolved[-4:] if len(self.resolved) > 4 else self.resolved[-3:]

    @property
    def is_exact(self) -> bool:
        return set(self.floors[-3:]) == {ROUNDING}

    @property
    def blows_up(self) -> bool:
        """At steps below all that are resolved."""
        return BLOW_UP in self.floors[self.resolved.stop :]

    @property
    def is_noisy(self) -> bool:
        """Whether more paths would help a verdict more than smaller steps."""
        if len(self.resolved) < LEAST_LEVELS:
            return SAMPLING in self.floors
        slope, limit = self._slope_and_limit()
        # To stand clear of the midpoint between two orders, a slope needs half the way to it.
        return self._has_outliers or slope.radius() > DEFICIT / 2 or limit.radius() > DEFICIT

    def is_below(self, order: float) -> bool:
        """Whether the finest levels fall short of the order, whatever smaller steps may show."""
        return len(self.finest) > 2 and self.slope(self.finest).interval().high < order - DEFICIT

    def judge(self, order: float, spacing: float = ORDER_SPACING) -> Judgement:
        """Whether the slope is at least `order` as h falls, given that orders differ by `spacing`.

        The slope may still be drifting. If the next term is smaller by sqrt(h), the slowest
        that occurs, the drift between two windows of levels gives its limit. Both the slope and
        that limit must be past the midpoint to the order below, or both short by 1/4.
        """
        if self.is_exact:
            return Judgement(Verdict.HOLDS, "The error is exactly zero, up to rounding.")
        fit = self.fit(self.finest)
        measured = (fit.slope, fit.interval) if fit else (None, None)
        if obstacle := self._obstacle():
            return Judgement(Verdict.INCONCLUSIVE, obstacle, *measured)
        fine, (slope, limit) = self.finest, self._slope_and_limit(order)
        least = min(slope.value, limit.value, self.slope(fine[-2:]).value)
        most = max(slope.interval().high, limit.interval().high)
        seen = f"Slope {slope.value:.2f} down to h = {self.h[fine[-1]]:.2g}"
        if most < order - DEFICIT and self._may_change_sign(range(self._earlier.start, fine.stop)):
            reason = f"{seen}, but the error may change sign: it takes smaller steps to decide."
            return Judgement(Verdict.INCONCLUSIVE, reason, *measured)
        if most < order - DEFICIT:
            return Judgement(Verdict.REFUTED, f"{seen}, not rising towards {order:g}.", *measured)
        lower = order - spacing
        past_midpoint = least > order - spacing / 2
        # The order below, drifting by a tenth of the spacing, must be outside the noise too.
        excludes_lower = least - slope.radius() > lower + spacing / 10
        reaches_claim = most > order - spacing / 4  # or an order in between would fit better
        if past_midpoint and excludes_lower and reaches_claim:
            reason = f"{seen}, which excludes order {lower:g}."
            return Judgement(Verdict.HOLDS, reason, *measured)
        remedy = "more paths" if self.is_noisy else "smaller steps"
        reason = f"{seen}, heading for {limit.value:.2f}: it takes {remedy} to decide."
        return Judgement(Verdict.INCONCLUSIVE, reason, *measured)

    @property
    def _earlier(self) -> range:
        """The window of the finest levels, moved by up to two towards larger steps."""
        fine = self.finest
        shift = min(2, len(self.resolved) - len(fine))
        return range(fine.start - shift, fine.stop - shift)

    def _slope_and_limit(self, order: float = np.inf) -> tuple[Jackknife, Jackknife]:
        """A gap that shrinks by a factor r between two windows has 1 / (r - 1) of that change
        still to come."""
        slope, earlier = self.slope(self.finest), self.slope(self._earlier)
        ratio = self.h[self._earlier[-1]] / self.h[self.finest[-1]]
        # A slope above the claim comes from a term that is smaller by h, and fades faster.
        shrinking = ratio if slope.value > order else np.sqrt(ratio)
        return slope, Jackknife(slope.rows + (slope.rows - earlier.rows) / (shrinking - 1))

    @property
    def _has_outliers(self) -> bool:
        resolved, error = self.resolved, self.errors.value
        return bool((error[resolved.stop :] > error[resolved[-1]]).any())

    def _may_change_sign(self, levels: range) -> bool:
        """Past a change of sign the slope plunges and then recovers, and the drift between two
        windows of levels points the wrong way."""
        slopes = [self.slope(range(i, i + 2)).rows for i in levels[:-1]]
        changes = [(before - after, PLUNGE) for before, after in itertools.pairwise(slopes)]
        changes += [(slopes[-1] - earlier, RECOVERY) for earlier in slopes[:-1]]
        return any(Jackknife(change).interval(0.05).low > most for change, most in changes)

    def _obstacle(self) -> str:
        resolved = self.resolved
        if self.blows_up:
            return "Paths blow up at the smallest steps."
        if len(resolved) < LEAST_LEVELS:
            floors = sorted({floor for floor in self.floors if floor})
            remedies = {SAMPLING: "more paths", REFERENCE: "a finer reference"}
            remedy = " and ".join(remedies[f] for f in floors if f in remedies) or "more step sizes"
            return (
                f"Only {len(resolved)} step sizes are resolved, and {LEAST_LEVELS} are needed: "
                f"it takes {remedy} to decide."
            )
        if self._has_outliers:
            return "A few paths have large errors at the smallest steps: it takes more to decide."
        return ""

    def series(self, label: str) -> Series:
        error, radius = self.errors.value, self.errors.radius(0.05)
        return Series(label, tuple(self.h), error, error - radius, error + radius, self.floors)

    def guide(self, order: float) -> Series:
        """A line of that slope, a little below the finest resolved level."""
        at = self.resolved[-1] if self.resolved else 0
        through = (self.h[at], self.errors.value[at] / 1.5)
        return Series.guide(f"slope {order:g}", self.h, through, order)
