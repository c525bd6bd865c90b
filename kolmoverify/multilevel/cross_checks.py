"""Compare a ladder's finest levels with samples that share none of their blind spots."""

import math
from collections.abc import Callable

from kolmoverify.evidence import Moments
from kolmoverify.multilevel.ladder import SAMPLES_PER_KURTOSIS, Ladder, Rung
from kolmoverify.multilevel.levels import Level
from kolmoverify.multilevel.limits import (
    ROUNDING_STREAM,
    STAGGERED_STREAM,
    Limits,
    NotReached,
    Spent,
    pilot_paths,
)
from kolmoverify.multilevel.sampler import LevelSampler

LEAST_PATHS = 256
PLAINLY_LARGER = 6.0  # standard errors, since the mean is looked at after every round
LEAST_GROWTH, MOST_GROWTH = 1.25, 16  # of the sample, per round


class CrossChecks:
    """Their paths count as `spent` beside the ladder's."""

    def __init__(self, ladder: Ladder, limits: Limits, spent: Spent) -> None:
        self._ladder, self._limits, self._spent = ladder, limits, spent

    def staggered_gap(self, rung: Rung, noise: float) -> Moments:
        """What the payoff changes by if this rung's steps are moved, to within `noise`."""
        level = Level.staggered(rung.level.fine)
        staggered = Rung(level, rung.steps, STAGGERED_STREAM + rung.stream)

        def with_more(paths: int) -> Moments:
            self._ladder.sample(staggered, paths)
            return staggered.difference

        return self._measured(with_more, level.cost, noise)

    def rounding(self, rung: Rung, exact: LevelSampler, noise: float) -> Moments:
        """The payoff on this rung, less that of the `exact` sampler on the same noise."""
        ladder, level, change = self._ladder, rung.level.alone, Moments()
        stream = ROUNDING_STREAM + rung.stream

        def with_more(count: int) -> Moments:
            nonlocal change
            paths = range(change.count, change.count + count)
            rounded, unrounded = (
                sampler.terms(level, paths, stream, tilt=ladder.tilt, centre=ladder.centre)
                for sampler in (ladder.sampler, exact)
            )
            change += Moments.of(rounded - unrounded)
            return change

        return self._measured(with_more, 2 * level.cost, noise)

    def _measured(self, with_more: Callable[[int], Moments], cost: int, noise: float) -> Moments:
        """Add paths of this cost until their mean is known to within `noise`, or plainly larger."""
        payoff, paths = self._ladder.rungs[-1].fine, LEAST_PATHS
        if payoff.m2 > 0:  # enough for the outcomes that carry the payoff's variance
            paths = max(paths, math.ceil(SAMPLES_PER_KURTOSIS * payoff.kurtosis))
        paths = min(paths, pilot_paths(cost))
        while True:
            self._spent.add(paths, paths * cost)
            sample = with_more(paths)
            is_plainly_larger = abs(sample.mean) - PLAINLY_LARGER * sample.standard_error > noise
            if is_plainly_larger or not sample.standard_error > noise:
                return sample
            growth = min(max((sample.standard_error / noise) ** 2, LEAST_GROWTH), MOST_GROWTH)
            paths = math.ceil((growth - 1) * sample.count)
            total = self._ladder.cost + self._spent.cost + paths * cost
            if total > self._limits.max_cost:
                raise NotReached(self._limits.too_costly(total))
