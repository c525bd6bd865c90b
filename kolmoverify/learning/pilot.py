"""Make the plan of a run from a short one: its grids, its tilt, its levels and its labels."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kolmoverify.learning import sizing
from kolmoverify.learning.budget import PILOT_SHARE, SLACK, Clock, measured_prices, speed_of
from kolmoverify.learning.gradient_check import why_gradients_fail
from kolmoverify.learning.labels import Labels
from kolmoverify.learning.plan import Check, Plan
from kolmoverify.learning.probes import LEAST_POINTS, LEAST_TAIL_STEPS, POINTS, Probe, Prober
from kolmoverify.learning.rare_outcomes import find_tails, tilted_if_it_pays
from kolmoverify.learning.scales import WIDEST_UNSCALED, centre_and_spread, unit_of
from kolmoverify.learning.sizing import Means
from kolmoverify.learning.soundness import require_an_exact_sampler
from kolmoverify.multilevel import Tails, steps_that_keep_the_drift
from kolmoverify.multilevel.outcomes import FARTHEST_WEIGHT

MOST_FIRST_STEPS, MOST_STEPS = 2**12, 2**14
TAIL_REFINEMENT, MOST_TAIL_STEPS = 4, 256
# What the outcomes that are left out may add: this share of the noise that the budget leaves, and
# at least this share of the spread of u.
NEGLECTED_SHARE, LEAST_NEGLECTED = 0.25, 1e-5
TOO_FAST = (
    "the coefficients vary too fast in t for a first level of {steps:,} steps: pass levels= that "
    "resolve them"
)
HELD_BACK = (
    "scheme={scheme!r} moves the paths by much less than the drift does, even with {steps:,} "
    "steps: choose a scheme that does not tame it"
)


class Pilot:
    """`steps` fixes the levels, and `gradients` is False for a recipe that uses none.

    It sets the labels' `sampling` as it learns about them.
    """

    def __init__(
        self, labels: Labels, clock: Clock, steps: Sequence[int] | None, *, gradients: bool
    ) -> None:
        self.labels, self._clock, self._wants_gradients = labels, clock, gradients
        self._given = tuple(steps or ((1,) if labels.is_exact else ()))
        labels.sampling = labels.modelled
        unit = unit_of(labels, POINTS if clock.budget.seconds is None else LEAST_POINTS)
        labels.sampling = replace(labels.modelled, unit=unit)
        speed, share = speed_of(labels.device), clock.called.core_share()
        budget = clock.budget
        self._means = Means(budget.work(speed, share), budget.ceiling(speed, share), speed)
        labels.sampling, call_work = measured_prices(labels, clock, speed, share)
        # Counted from here, as compiling must not cost a short run its checks.
        self._deadline = min(clock.elapsed + PILOT_SHARE * clock.limit, clock.limit / 2) + SLACK
        self._most_steps = min(MOST_STEPS, sizing.most_steps(labels, self._means, call_work))
        self._most_first_steps = max([min(MOST_FIRST_STEPS, self._most_steps), *self._given])

        self._least_steps, self._doubt = 1, ""
        self._require(labels.timing.least_steps, TOO_FAST)
        first_steps = self._given[0] if self._given else labels.grids(self._least_steps).steps(1)
        labels.sampling = replace(labels.sampling, first_steps=first_steps)
        self._prober = Prober(labels, self._means)

    def plan(self) -> Plan:
        probes, tails = self._sound_probes()
        no_gradients = self._why_no_gradients(probes[0].steps)
        kept = self._prober.from_the_best_first(probes, gradients=not no_gradients)
        if not no_gradients and len(kept) < len(probes):
            # More steps can meet a jump that fewer cannot.
            no_gradients = self._why_no_gradients(kept[0].steps)
        if self._given:
            steps = self._given
        elif self._is_late():  # calls are slow, and each level would take several
            steps = (kept[-1].steps,)
        else:
            steps = self._prober.levels(kept, self._most_steps)
        labels, means = self.labels, self._means
        centre, spread = centre_and_spread(labels, kept[0], means)
        fit = sizing.fit(labels, means, steps, centre, spread, no_gradients)
        return Plan(steps, labels.sampling, fit, self._check(steps, fit.widths, tails))

    def _sound_probes(self) -> tuple[list[Probe], Tails | None]:
        """On steps that are stable, keep the drift, and serve the tilt if the labels get one."""
        labels = self.labels
        probes = self._climb(labels.sampling.first_steps)
        if labels.is_exact:
            require_an_exact_sampler(labels, self._means)
        else:
            self._require_the_drift(probes[-1].steps)
        start = probes[0].steps
        if not self._given:
            start = max(start, self._at_least(self._least_steps))
        tails, tail_steps = self._tails(start, probes[-1])
        if tails is not None:
            labels.sampling = tilted_if_it_pays(labels, tails, start, tail_steps)
        if labels.sampling.tilt is not None:
            return self._climb(tail_steps), tails
        return probes if start == probes[0].steps else self._climb(start), tails

    def _seconds_left(self) -> float:
        return self._deadline - self._clock.elapsed

    def _is_late(self) -> bool:
        return self._seconds_left() < 0

    def _require(self, steps: int | None, doubt: str) -> None:
        """Believe no level with fewer steps. If a first level cannot have so many, believe none."""
        if steps is None or steps > self._most_first_steps:
            self._doubt = doubt.format(steps=self._most_first_steps, scheme=self.labels.scheme.name)
        else:
            self._least_steps = max(self._least_steps, steps)

    def _at_least(self, steps: int) -> int:
        """The first count that has so many steps, among those that double."""
        first = self.labels.sampling.first_steps
        return first * 2 ** max(0, math.ceil(math.log2(steps / first)))

    def _climb(self, steps: int) -> list[Probe]:
        if self._given:
            return [self._prober.probe(self._given[0])]
        return self._prober.climb(steps, self._most_first_steps, self._is_late)

    def _require_the_drift(self, stable_steps: int) -> None:
        """Levels of a scheme that holds the drift back agree with each other, and are all wrong."""
        labels = self.labels
        starts, stepper = labels.box.lift(self._prober.points), labels.member.stepper(labels.scheme)
        for states in (starts, labels.ends(starts, labels.level(stable_steps).fine)):
            x = states[:, labels.family.x]
            grid = labels.level(self._at_least(self._least_steps)).fine
            needed = steps_that_keep_the_drift(stepper, x, grid, self._most_first_steps)
            self._require(needed, HELD_BACK)

    def _tails(self, start: int, probe: Probe) -> tuple[Tails | None, int]:
        """Also returns the steps on which they were found. Their tilt serves no coarser grid."""
        noise, points = self._prober.noise_left(probe), self._prober.points
        tolerance = max(
            NEGLECTED_SHARE * noise, LEAST_NEGLECTED * probe.spread, WIDEST_UNSCALED**-2
        )

        def search(steps: int) -> Tails | None:
            return find_tails(
                self.labels, points, steps, tolerance, self._means, self._seconds_left
            )

        if self._given:
            return search(start), start
        most = min(MOST_TAIL_STEPS, self._most_steps)
        steps = max(start, self._at_least(min(LEAST_TAIL_STEPS, most)))
        tails = search(steps)
        while tails is not None and tails.too_coarse and TAIL_REFINEMENT * steps <= most:
            self._least_steps = TAIL_REFINEMENT * steps
            if (finer := search(self._least_steps)) is None:
                break
            tails, steps = finer, self._least_steps
        return tails, steps

    def _why_no_gradients(self, steps: int) -> str:
        labels = self.labels
        if not self._wants_gradients:
            return "the recipe uses none"
        if labels.inputs == 1:
            return "with one input, more paths are cheaper"
        if labels.family.has_time and labels.timing.dates:
            return "their variance is infinite just after a date"
        if labels.sampling.tilt is not None:
            return "a rare outcome may hide a jump"
        return why_gradients_fail(labels, labels.level(steps), self._means, self._is_late)

    def _check(self, steps: tuple[int, ...], widths: tuple[int, ...], tails: Tails | None) -> Check:
        least_steps = max(self._least_steps, min(LEAST_TAIL_STEPS, self._most_steps))
        check = sizing.check(self.labels, self._means, steps, widths, least_steps)
        check = replace(check, most_steps=2 * max(self._most_steps, steps[-1]), doubt=self._doubt)
        if tails is None:
            return check
        return replace(
            check,
            plain_paths=tails.plain_paths,
            unweighed=tails.unweighed,
            farthest=tails.largest * FARTHEST_WEIGHT if tails.unbounded else 0.0,
        )
