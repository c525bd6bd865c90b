"""One multilevel run: sample what the planner asks for, and check what it takes for granted."""

import math
from collections.abc import Callable

from kolmoverify.multilevel.cross_checks import CrossChecks
from kolmoverify.multilevel.ladder import Ladder, Rung
from kolmoverify.multilevel.levels import Grids
from kolmoverify.multilevel.limits import (
    LEAST_PILOT_PATHS,
    SEARCH_STREAM,
    STATES_STREAM,
    Limits,
    NotReached,
    Refuted,
    Spent,
    pilot_paths,
)
from kolmoverify.multilevel.planning import BIAS_LEVELS, PLAINLY, Planner, Wanted
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.multilevel.stalling import steps_that_keep_the_drift
from kolmoverify.multilevel.tails import FIRST_PATHS, MOST_PATHS, Tails, search_tails

LEAST_FINEST_STEPS = 32  # on fewer, a few levels can agree by accident
MOST_UNSTABLE_STEPS = 2**16
GROWTH = 16  # a variance is measured again before its samples grow by more
LEAST_SEARCH_STEPS = 16  # fewer Euler steps cannot reach the tails of a product
SEARCH_REFINEMENT, MOST_SEARCH_STEPS = 4, 2**12
# A search that asks for more plain paths than this, on fewer steps than this, is done again.
SUSPECT_PATHS, MOST_SUSPECT_STEPS = 2**30, 2**9
NEGLECTED = 0.5  # of the rmse: what an outcome may add to the mean, and still be passed over
ROUNDING_SHARE = 0.5  # of the allowed bias
# Levels that a staggered grid contradicts are refined so often and so far, before the run gives up.
LEAST_CONTRADICTIONS, LEAST_CONTRADICTED_STEPS = 3, 2**9

Show = Callable[[float], None]


class Run:
    """`exact` is the same sampler in float64, if the job is in float32.

    `spent` counts the paths that are not in the ladder: of the checks, and of the pilot that came
    before a tilt. `obstacle` is why the target was not reached.
    """

    def __init__(
        self,
        sampler: LevelSampler,
        grids: Grids,
        limits: Limits,
        refinement: int = 2,
        exact: LevelSampler | None = None,
    ) -> None:
        self.sampler, self.limits, self._exact = sampler, limits, exact
        self.spent = Spent()
        self.obstacle: NotReached | None = None
        self._least_steps, self._rounding_bias = limits.least_steps, 0.0
        self._searched_plain_paths = self._contradictions = 0
        self._start(Ladder(sampler, grids, refinement))

    @property
    def cost(self) -> int:
        return self.ladder.cost + self.spent.cost

    @property
    def bias(self) -> float:
        # Until so many paths have run, an outcome that was found is in neither value nor error.
        lacks_an_outcome = any(each.count < self.planner.least_paths for each in self.planner.terms)
        if self.obstacle and (isinstance(self.obstacle, Refuted) or lacks_an_outcome):
            return math.inf
        return self.planner.bias + self._rounding_bias

    @property
    def plain_paths(self) -> float:
        """With the plain law, on grids that are fine enough to reach the tails."""
        paths = sum(rung.paths for rung in self.ladder.rungs if rung.steps >= LEAST_SEARCH_STEPS)
        return self._searched_plain_paths + paths * self.ladder.plain_share

    def finish(self, show: Show = lambda share: None) -> None:
        """Sample until the target is met, or there is an `obstacle`."""
        try:
            self._settle()
            self._require_the_drift()
            self._count_rare_outcomes()
            self._meet_the_target(show)
            self._require_a_varying_payoff()
        except NotReached as obstacle:
            self.obstacle = obstacle

    def _start(self, ladder: Ladder) -> None:
        self.ladder, self._checks = ladder, CrossChecks(ladder, self.limits, self.spent)
        self.planner = Planner(ladder, self.limits.rmse, single_level=self.limits.single_level)

    # The levels that may decide the bias.

    def _settle(self) -> None:
        """Add levels until the finest are stable, and fine enough to decide the bias."""
        rungs, max_steps = self.ladder.rungs, self.limits.max_steps
        while len(rungs) <= BIAS_LEVELS or rungs[-1].steps < min(LEAST_FINEST_STEPS, max_steps):
            self.ladder.extend(pilot_paths(self.ladder.next_steps))
        if self._least_steps > self._most_deciding_steps:
            raise Refuted(
                f"levels of fewer than {self._least_steps:,} steps miss a part of the equation or "
                f"the payoff, and the bias needs finer ones: raise max_steps={max_steps:,}"
            )
        while self._is_unresolved or not self.planner.is_stable:
            self._add_level()

    @property
    def _most_deciding_steps(self) -> int:
        """Of the coarsest of the levels that decide the bias."""
        return self.limits.max_steps // self.ladder.refinement ** (BIAS_LEVELS - 1)

    @property
    def _is_unresolved(self) -> bool:
        return self.ladder.rungs[-BIAS_LEVELS].steps < self._least_steps

    def _refine_to(self, steps: int) -> None:
        self._least_steps = max(self._least_steps, steps)
        self._settle()

    def _first_stable(self, least_steps: int) -> int:
        """The coarsest rung with so many steps, from which on all are stable."""
        rungs = self.ladder.rungs
        for number in range(1, len(rungs)):
            if rungs[number].steps >= least_steps and self.planner.are_stable(rungs[number:]):
                return number
        return len(rungs) - 1

    def _require_the_drift(self) -> None:
        sampler, rungs = self._exact or self.sampler, self.ladder.rungs
        level, most = rungs[self._first_stable(1)].level.alone, self._most_deciding_steps
        samples = next(sampler.blocks(level, range(LEAST_PILOT_PATHS), STATES_STREAM))
        self.spent.add(len(samples.paths), len(samples.paths) * level.cost)
        for states in (samples.start, samples.ends[0]):
            grid = rungs[-BIAS_LEVELS].level.fine
            steps = steps_that_keep_the_drift(sampler.stepper, states, grid, most)
            if steps is None:
                raise Refuted(
                    f"scheme={sampler.stepper.scheme.name!r} moves the paths by much less than the "
                    f"drift does, even at {most:,} steps: use a scheme that does not tame it, or "
                    "units in which the state is near 1"
                )
            self._refine_to(steps)

    def _add_level(self) -> None:
        steps, finest, limits = self.ladder.next_steps, self.ladder.rungs[-1], self.limits
        if not self.planner.is_stable and steps > min(limits.max_steps, MOST_UNSTABLE_STEPS):
            if not finest.blown_up:
                raise Refuted(
                    f"the levels still disagree at {finest.steps:,} steps: use a stabler scheme"
                )
            raise Refuted(
                f"{finest.blown_up:,} of {finest.paths:,} paths or payoffs are not finite even at "
                f"{finest.steps:,} steps: use a stabler scheme, and check the payoff's domain"
            )
        if steps > limits.max_steps:
            raise self._past(f"max_steps={limits.max_steps:,}")
        if self.cost + 2 * steps * LEAST_PILOT_PATHS > limits.max_cost:
            raise self._past(f"max_cost={limits.max_cost:g}")
        self.ladder.extend(pilot_paths(steps))

    def _past(self, limit: str) -> NotReached:
        """Why a level was needed that this limit forbids."""
        if self.planner.is_stable and not self.planner.converges:
            return Refuted(
                "the differences between the levels do not fall, up to "
                f"{self.ladder.rungs[-1].steps:,} steps: check that the scheme and the payoff have "
                f"a limit, or raise {limit}"
            )
        if self._is_unresolved:
            return Refuted(f"levels of under {self._least_steps:,} steps mislead: raise {limit}")
        return NotReached(
            f"the bias is still {self.limits.shown(self.bias)}: raise {limit}, or rmse"
        )

    # Outcomes that the pilots did not meet.

    def _count_rare_outcomes(self) -> None:
        number, tails = self._search_the_tails()
        if tails.tilt is not None:
            plain = self.ladder
            self.spent.add(sum(rung.paths for rung in plain.rungs), plain.cost)
            self._start(plain.tilted(tails.tilt, tails.centre, coarsest=number - 1))
            self._settle()
        self.ladder.paths_differ |= tails.largest > 0
        self.planner.largest = tails.largest / self.ladder.plain_share
        self.planner.least_paths = math.ceil(tails.least_paths / self.ladder.plain_share)

    def _search_the_tails(self) -> tuple[int, Tails]:
        """The first rung that is fine enough to judge them, and what was found there."""
        while True:
            number = self._first_stable(max(LEAST_SEARCH_STEPS, self._least_steps))
            rung = self.ladder.rungs[number]
            tails = self._tails_on(rung)
            if tails.unbounded:
                raise Refuted(
                    "the payoff grows as fast as its outcomes get rare, out to 9 standard "
                    "deviations of the noise, so its mean may be infinite: cap the payoff"
                )
            # A huge outcome that cannot be weighed may be the scheme's own, as when large noise
            # takes a coarse Euler step below zero.
            is_suspect = tails.least_paths > SUSPECT_PATHS and rung.steps < MOST_SUSPECT_STEPS
            if not (tails.too_coarse or is_suspect):
                return number, tails
            if rung.steps * SEARCH_REFINEMENT > MOST_SEARCH_STEPS:
                raise Refuted(
                    "the chance of a rare outcome still changes much from level to level at "
                    f"{rung.steps:,} steps: check that paths cannot explode, or use a scheme that "
                    "is more accurate in the tails"
                )
            self._refine_to(rung.steps * SEARCH_REFINEMENT)

    def _tails_on(self, rung: Rung) -> Tails:
        affordable = min(MOST_PATHS, (self.limits.max_cost - self.cost) / rung.level.cost)
        tails = search_tails(
            self.sampler,
            rung.level,
            tolerance=NEGLECTED * self.limits.rmse,
            stream=SEARCH_STREAM + rung.stream,
            most_paths=max(FIRST_PATHS, int(affordable)),
        )
        self.spent.add(tails.paths, tails.paths * rung.level.cost)
        self._searched_plain_paths += tails.plain_paths
        return tails

    def _require_a_varying_payoff(self) -> None:
        terms = self.planner.terms
        if self.ladder.paths_differ and not any(term.m2 > 0 for term in terms):
            raise NotReached(
                f"the payoff was the same on all {terms[0].count:,} paths, and on paths with far "
                "larger noise. A rarer outcome may have been missed: check the payoff"
            )

    # The samples of the sum.

    def _meet_the_target(self, show: Show) -> None:
        planner, rungs = self.planner, self.ladder.rungs
        rounded = confirmed = 0  # how many rungs there were at these checks
        while True:
            self._settle()
            if rounded < len(rungs):  # more steps round more often
                self._measure_rounding()
                rounded = len(rungs)
            for_target = planner.for_target()
            wanted, expected = self._wanted_first(for_target)
            if wanted:
                self._sample(wanted, expected, show)
            elif self.bias > planner.allowed:
                self._add_level()
            elif confirmed < len(rungs):
                confirmed = len(rungs)
                self._confirm()
            elif for_target:
                self._sample(for_target, expected, show)
            else:
                return

    def _wanted_first(self, for_target: Wanted) -> tuple[Wanted, float]:
        """The paths that it takes to know the variances, or else the bias. Also returns the least
        that the whole run will cost, and gives up at once if that is too much."""
        planner = self.planner
        if planner.has_endless_variance:
            raise Refuted(
                "a few of millions of paths carry the payoff's variance, so that or the mean may "
                "be infinite: cap the payoff"
            )
        for_variances = planner.for_variances()
        wanted = for_variances or planner.for_bias()
        certain = self.cost + planner.cost_of(wanted)
        expected = max(certain, self.cost + planner.cost_of(for_target))
        # A variance that is not yet known can make a target seem hopeless.
        least = certain if for_variances else expected
        if least > self.limits.max_cost:
            raise NotReached(self.limits.too_costly(expected))
        return wanted, expected

    def _sample(self, wanted: Wanted, expected: float, show: Show) -> None:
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

    def _confirm(self) -> None:
        """If a grid that is no refinement of the others disagrees, ask for a finer level."""
        (below, finest), allowed = self.ladder.rungs[-2:], self.planner.allowed
        gap = self._checks.staggered_gap(below, noise=allowed)
        # The staggered grid has the steps of the level below, and may have all of its bias.
        if abs(gap.mean) - PLAINLY * gap.standard_error <= allowed + abs(finest.difference.mean):
            return
        self._contradictions += 1
        persists = (
            self._contradictions >= LEAST_CONTRADICTIONS
            and finest.steps >= LEAST_CONTRADICTED_STEPS
        )
        if persists or self.ladder.next_steps > self.limits.max_steps:
            raise Refuted(
                f"moving a grid of {below.steps:,} steps changes the mean by "
                f"{self.limits.shown(gap.mean)}. If the payoff or the equation acts at certain "
                "times, list them in its dates="
            )
        self._refine_to(self.ladder.rungs[-BIAS_LEVELS].steps * self.ladder.refinement)

    def _measure_rounding(self) -> None:
        if self._exact is None:
            return
        finest, allowed = self.ladder.rungs[-1], ROUNDING_SHARE * self.planner.allowed
        change = self._checks.rounding(finest, self._exact, noise=allowed / PLAINLY)
        self._rounding_bias = math.hypot(change.mean, change.standard_error)
        if not self._rounding_bias <= allowed:
            raise NotReached(
                f"rounding to float32 moves the mean by {self.limits.shown(change.mean)} on "
                f"{finest.steps:,} steps: use dtype=torch.float64"
            )
