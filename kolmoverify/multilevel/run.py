"""One multilevel run: sample what the planner asks for, and check what it takes for granted."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from kolmoverify.evidence import Moments
from kolmoverify.multilevel.ladder import SAMPLES_PER_KURTOSIS, Ladder, Rung
from kolmoverify.multilevel.levels import Grids, Level
from kolmoverify.multilevel.planning import BIAS_LEVELS, PLAINLY, Planner, Wanted
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.multilevel.stalling import steps_that_keep_the_drift
from kolmoverify.multilevel.tails import FIRST_PATHS, MOST_PATHS, Tails, search_tails

PILOT_PATHS, LEAST_PILOT_PATHS, PILOT_COST = 2048, 128, 2**20
LEAST_FINEST_STEPS = 32  # on fewer, a few levels can agree by accident
LEAST_SEARCH_STEPS = 16  # fewer Euler steps cannot reach the tails of a product
SEARCH_REFINEMENT, MOST_SEARCH_STEPS = 4, 2**12
SUSPECT_PATHS, MOST_SUSPECT_STEPS = 2**30, 2**9
LEAST_CHECK_PATHS = 256
MOST_UNSTABLE_STEPS = 2**16
# Levels that a staggered grid contradicts are refined so often and so far, before the run gives up.
LEAST_CONTRADICTIONS, MOST_CONTRADICTED_STEPS = 3, 2**9
GROWTH = 16  # a variance is measured again before its samples grow by more
NEGLECTED = 0.5  # of the rmse: what an outcome may add to the mean, and still be passed over
# Rung l draws from stream l.
STATES_STREAM, ROUNDING_STREAM, FIRST_STAGGERED_STREAM, FIRST_SEARCH_STREAM = 64, 65, 128, 192


class NotReached(Exception):
    """The message says why, and what to do."""


@dataclass(frozen=True)
class Limits:
    """The levels that decide the bias have at least `least_steps`. The others are the user's.
    Samples and `rmse` are multiples of the `unit`."""

    rmse: float
    least_steps: int = 1
    max_steps: int = 2**20
    max_cost: float = math.inf
    single_level: bool = False
    unit: float = 1.0


class Run:
    """`exact` is the same sampler in float64, if the job is in float32."""

    def __init__(
        self,
        sampler: LevelSampler,
        grids: Grids,
        limits: Limits,
        refinement: int = 2,
        exact: LevelSampler | None = None,
    ) -> None:
        self.sampler, self.limits, self._exact = sampler, limits, exact
        self._start(Ladder(sampler, grids, refinement))
        self._least_steps = limits.least_steps
        self._confirmed: Rung | None = None
        self._rounded: Rung | None = None
        self._contradictions = 0
        self.rounding = 0.0
        """The bias that float32 adds."""
        self.is_refuted = False
        """A check showed that the levels say nothing of the error."""
        self.other_paths = self.other_cost = self._searched_plain_paths = 0
        """Of the checks, and of the pilot before a tilt."""

    @property
    def cost(self) -> int:
        return self.ladder.cost + self.other_cost

    @property
    def bias(self) -> float:
        return math.inf if self.is_refuted else self.planner.bias + self.rounding

    @property
    def plain_paths(self) -> float:
        """With the plain law, on grids that are fine enough to reach the tails."""
        ladder = self.ladder
        paths = sum(rung.paths for rung in ladder.rungs if rung.steps >= LEAST_SEARCH_STEPS)
        return self._searched_plain_paths + paths * (ladder.tilt.plain_share if ladder.tilt else 1)

    def finish(self, show: Callable[[float], None] = lambda share: None) -> str:
        """Sample until the target is met. Returns "" then, and otherwise why it is not."""
        try:
            self._settle()
            self._require_the_drift()
            self._search_the_tails()
            self._meet_the_target(show)
        except NotReached as obstacle:
            return str(obstacle)
        return ""

    def _start(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.planner = Planner(ladder, self.limits.rmse, single_level=self.limits.single_level)

    def _settle(self) -> None:
        """Add levels until the finest are stable, and fine enough to decide the bias."""
        rungs, max_steps = self.ladder.rungs, self.limits.max_steps
        while len(rungs) <= BIAS_LEVELS or rungs[-1].steps < min(LEAST_FINEST_STEPS, max_steps):
            self.ladder.extend(_pilot_paths(self.ladder.next_steps))
        needed = self._least_steps * self.ladder.refinement ** (BIAS_LEVELS - 1)
        if needed > max_steps:
            raise self._refuted(
                f"it takes {needed:,} steps per path to follow how the equation or the payoff "
                f"varies in t: raise max_steps={max_steps:,}"
            )
        while rungs[-BIAS_LEVELS].steps < self._least_steps or not self.planner.is_stable:
            self._add_level()

    def _first_stable(self, least_steps: int) -> int:
        """The coarsest rung with so many steps, from which on all are stable."""
        rungs = self.ladder.rungs
        for number in range(1, len(rungs)):
            if rungs[number].steps >= least_steps and self.planner.are_stable(rungs[number:]):
                return number
        return len(rungs) - 1

    def _require_the_drift(self) -> None:
        sampler, rungs = self._exact or self.sampler, self.ladder.rungs
        level = rungs[self._first_stable(1)].level.alone
        samples = next(sampler.blocks(level, range(LEAST_PILOT_PATHS), STATES_STREAM))
        self._count(len(samples.paths), level)
        most = self.limits.max_steps // self.ladder.refinement ** (BIAS_LEVELS - 1)
        for states in (samples.start, samples.ends[0]):
            grid = rungs[-BIAS_LEVELS].level.fine
            steps = steps_that_keep_the_drift(sampler.stepper, states, grid, most)
            if steps is None:
                raise self._refuted(
                    f"scheme={sampler.stepper.scheme.name!r} moves the paths by much less than the "
                    f"drift does, even at {most:,} steps: use a scheme that does not tame it, or "
                    "units in which the state is near 1"
                )
            self._least_steps = max(self._least_steps, steps)
            self._settle()

    def _search_the_tails(self) -> None:
        ladder = self.ladder
        if not ladder.paths_differ:
            return
        number = self._first_stable(max(LEAST_SEARCH_STEPS, self._least_steps))
        tails = self._tails_on(ladder.rungs[number])
        while _wants_finer_grids(tails, steps := ladder.rungs[number].steps):
            if steps * SEARCH_REFINEMENT > MOST_SEARCH_STEPS:
                raise self._refuted(
                    f"the chance of a rare outcome still changes much from level to level at "
                    f"{steps:,} steps: use a scheme that is more accurate in the tails"
                )
            self._least_steps = max(self._least_steps, steps * SEARCH_REFINEMENT)
            self._settle()
            number = self._first_stable(self._least_steps)
            tails = self._tails_on(ladder.rungs[number])
        if tails.unbounded:
            raise self._refuted(
                "the payoff grows as fast as its outcomes get rare, out to 9 standard deviations "
                "of the noise, so its mean may be infinite: cap the payoff"
            )
        if tails.tilt is not None:
            self.other_paths += sum(rung.paths for rung in ladder.rungs)
            self.other_cost += ladder.cost
            self._start(
                Ladder(
                    self.sampler,
                    ladder.grids,
                    ladder.refinement,
                    first_splits=ladder.splits(number - 1),
                    tilt=tails.tilt,
                    centre=tails.centre,
                )
            )
            self._settle()
        plain_share = 1.0 if tails.tilt is None else tails.tilt.plain_share
        self.planner.largest = tails.largest / plain_share
        self.planner.least_paths = math.ceil(tails.least_paths / plain_share)

    def _tails_on(self, rung: Rung) -> Tails:
        affordable = min(MOST_PATHS, (self.limits.max_cost - self.cost) / rung.level.cost)
        tails = search_tails(
            self.sampler,
            rung.level,
            tolerance=NEGLECTED * self.limits.rmse,
            stream=FIRST_SEARCH_STREAM + rung.stream,
            most_paths=max(FIRST_PATHS, int(affordable)),
        )
        self._count(tails.paths, rung.level)
        self._searched_plain_paths += tails.plain_paths
        return tails

    def _meet_the_target(self, show: Callable[[float], None]) -> None:
        planner, max_cost = self.planner, self.limits.max_cost
        while True:
            if not planner.is_stable:
                self._add_level()
                continue
            self._measure_rounding()
            if planner.has_endless_variance:
                raise self._refuted(
                    "a few of millions of paths carry the payoff's variance, so that or the mean "
                    "may be infinite: cap the payoff"
                )
            for_variances, for_target = planner.for_variances(), planner.for_target()
            wanted = for_variances or planner.for_bias()
            # More levels only add to this, so a hopeless target is given up at once.
            expected = self.cost + max(planner.cost_of(wanted), planner.cost_of(for_target))
            # A variance that is not yet known can make it seem hopeless.
            if (
                self.cost + planner.cost_of(for_variances) if for_variances else expected
            ) > max_cost:
                raise self._too_costly(expected)
            if wanted:
                self._sample(wanted, expected, show)
            elif self.bias > planner.allowed:
                self._add_level()
            elif self._confirmed is not self.ladder.rungs[-1]:
                self._confirm()
            elif for_target:
                self._sample(for_target, expected, show)
            else:
                break
        if self.ladder.paths_differ and not any(term.m2 > 0 for term in planner.terms):
            raise NotReached(
                f"the payoff was the same on all {planner.terms[0].count:,} paths, and on paths "
                "with five times the noise. A rarer outcome may have been missed: check the payoff"
            )

    def _sample(self, wanted: Wanted, expected: float, show: Callable[[float], None]) -> None:
        for term, paths in sorted(wanted.items()):
            rung = self.ladder.rungs[term.rung]
            most = GROWTH * rung.paths
            self.ladder.sample(
                rung,
                min(paths, most),
                coupled=term.coupled,
                report=lambda cost: show((self.cost + cost) / expected),
            )
            if paths > most and self.planner.least_paths > rung.paths:
                return  # the cheap terms go first, and may show that the rest is in vain

    def _add_level(self) -> None:
        steps, finest, limits = self.ladder.next_steps, self.ladder.rungs[-1], self.limits
        if not self.planner.is_stable and steps > min(limits.max_steps, MOST_UNSTABLE_STEPS):
            if not finest.blown_up:
                raise NotReached(
                    f"the levels still disagree at {finest.steps:,} steps: use a stabler scheme"
                )
            raise NotReached(
                f"{finest.blown_up:,} of {finest.paths:,} paths or payoffs are not finite even at "
                f"{finest.steps:,} steps: use a stabler scheme, and check the payoff's domain"
            )
        if steps > limits.max_steps:
            limit = f"max_steps={limits.max_steps:,}"
        elif self.cost + 2 * steps * LEAST_PILOT_PATHS > limits.max_cost:
            limit = f"max_cost={limits.max_cost:g}"
        else:
            self.ladder.extend(_pilot_paths(steps))
            return
        if self.planner.is_stable and not self.planner.converges:
            raise NotReached(
                f"the differences between the levels do not fall, up to {finest.steps:,} steps: "
                f"check that the scheme and the payoff have a limit, or raise {limit}"
            )
        if self.ladder.rungs[-BIAS_LEVELS].steps < self._least_steps:
            raise self._refuted(f"levels below {self._least_steps:,} steps mislead: raise {limit}")
        raise NotReached(f"the bias is still {self.bias * limits.unit:.2g}: raise {limit}, or rmse")

    def _confirm(self) -> None:
        """Check the finest level against a grid that is no refinement of the others."""
        ladder, (below, finest) = self.ladder, self.ladder.rungs[-2:]
        stream = FIRST_STAGGERED_STREAM + finest.stream
        rung = Rung(Level.staggered(below.level.fine), below.steps, stream)

        def more(paths: int) -> Moments:
            ladder.sample(rung, paths)
            self._count(paths, rung.level)
            return rung.difference

        gap = self._measured(more, rung.level, self.planner.allowed)
        # The staggered grid has the steps of the level below, and may have all of its bias.
        bias_below = self.planner.allowed + abs(finest.difference.mean)
        if abs(gap.mean) - PLAINLY * gap.standard_error <= bias_below:
            self._confirmed = finest
            return
        self._contradictions += 1
        is_settled = finest.steps >= MOST_CONTRADICTED_STEPS
        is_last = ladder.next_steps > self.limits.max_steps
        if is_last or (is_settled and self._contradictions >= LEAST_CONTRADICTIONS):
            raise self._refuted(
                f"moving a grid of {below.steps:,} steps changes the mean by "
                f"{abs(gap.mean) * self.limits.unit:.2g}. If the payoff or the equation acts at "
                "certain times, list them in its dates="
            )
        self.is_refuted = True  # in case no level can be added
        self._add_level()
        self.is_refuted = False

    def _measure_rounding(self) -> None:
        """Once for each finest level, since more steps round more often."""
        exact, ladder, finest = self._exact, self.ladder, self.ladder.rungs[-1]
        if exact is None or self._rounded is finest:
            return
        self._rounded, level, moments = finest, finest.level.alone, Moments()

        def more(count: int) -> Moments:
            nonlocal moments
            paths = range(moments.count, moments.count + count)
            rounded, unrounded = (
                sampler.terms(level, paths, ROUNDING_STREAM, tilt=ladder.tilt, centre=ladder.centre)
                for sampler in (self.sampler, exact)
            )
            self._count(2 * count, level)
            moments += Moments.of(rounded - unrounded)
            return moments

        allowed = self.planner.allowed
        change = self._measured(more, level, allowed / (2 * PLAINLY))
        self.rounding = math.hypot(change.mean, change.standard_error)
        if not self.rounding <= allowed / 2:
            raise NotReached(
                f"rounding to float32 moves the mean by {abs(change.mean) * self.limits.unit:.2g} "
                f"on {finest.steps:,} steps: use dtype=torch.float64"
            )

    def _measured(self, more: Callable[[int], Moments], level: Level, noise: float) -> Moments:
        """Draw `more` until their mean is known to within `noise`, or is plainly larger."""
        payoff, paths = self.ladder.rungs[-1].fine, LEAST_CHECK_PATHS
        if payoff.m2 > 0:  # enough for the outcomes that carry the payoff's variance
            paths = max(paths, math.ceil(SAMPLES_PER_KURTOSIS * payoff.kurtosis))
        sample = more(min(paths, _pilot_paths(level.cost)))
        while (
            sample.standard_error > noise > abs(sample.mean) - 2 * PLAINLY * sample.standard_error
        ):
            paths = math.ceil(min(sample.variance / noise**2, GROWTH * sample.count))
            paths = max(paths - sample.count, sample.count // 4)
            if self.cost + paths * level.cost > self.limits.max_cost:
                raise self._too_costly(self.cost + paths * level.cost)
            sample = more(paths)
        return sample

    def _count(self, paths: int, level: Level) -> None:
        self.other_paths += paths
        self.other_cost += paths * level.cost

    def _too_costly(self, cost: float) -> NotReached:
        # Until so many paths have run, an outcome that was found is in neither value nor error.
        self.is_refuted = self.planner.terms[-1].count < self.planner.least_paths
        return NotReached(
            f"it takes {cost:.0e} steps or more: raise max_cost={self.limits.max_cost:g}, or rmse"
        )

    def _refuted(self, reason: str) -> NotReached:
        self.is_refuted = True
        return NotReached(reason)


def _wants_finer_grids(tails: Tails, steps: int) -> bool:
    """A huge outcome that cannot be weighed may be the scheme's own, as when large noise takes a
    coarse Euler step below zero."""
    is_suspect = tails.least_paths > SUSPECT_PATHS and steps < MOST_SUSPECT_STEPS
    return (tails.too_coarse or is_suspect) and not tails.unbounded


def _pilot_paths(steps: int) -> int:
    return max(LEAST_PILOT_PATHS, min(PILOT_PATHS, PILOT_COST // steps))
