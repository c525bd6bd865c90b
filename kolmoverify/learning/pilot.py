"""Make the plan of a run from a short one: its grids, its tilt, its levels and its labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from kolmoverify.learning import sizing
from kolmoverify.learning.budget import PILOT_SHARE, SLACK, Clock, measured_prices, speed_of
from kolmoverify.learning.gradient_check import why_gradients_fail
from kolmoverify.learning.labels import Labels, NotFinite, Stream
from kolmoverify.learning.plan import Check, Plan
from kolmoverify.learning.sizing import Means
from kolmoverify.learning.tallies import LEAST_SAMPLES, Tally
from kolmoverify.multilevel import Level, Tails, remainder, search_tails, steps_that_keep_the_drift
from kolmoverify.multilevel.outcomes import FARTHEST_WEIGHT
from kolmoverify.multilevel.tails import FIRST_PATHS

POINTS, LEAST_POINTS = 64, 8
SHARE_PER_LEVEL, MOST_PER_LEVEL = 0.003, 2e8  # of the work
LEAST_STEPS, MOST_PILOT_STEPS, MOST_STEPS = 32, 2**12, 2**14
TAIL_REFINEMENT, MOST_TAIL_STEPS = 4, 256
LEAST_TAIL_STEPS = 16  # fewer Euler steps cannot reach the tails of a product
LARGEST_CORRECTION = 0.25  # of the spread of u: the corrections only refit the last layer
FITTED_NUMBERS = 30  # about how many of its numbers the noise gets into
FINEST_SHARE = 0.03  # of the work, for the fewest samples on the finest level
TAILS_SHARE, MOST_TAILS_SHARE = 0.02, 0.1  # of the work, and of a time budget
LEAST_TAIL_PATHS, USUAL_TAIL_PATHS, MOST_TAIL_PATHS = 256, 2**14, 2**16
# What the bias and the outcomes that are left out may add. Each is a share of the noise that the
# budget leaves, and at least a share of the spread of u.
BIAS_SHARE, LEAST_BIAS = 0.5, 1e-4
NEGLECTED_SHARE, LEAST_NEGLECTED = 0.25, 1e-5
# Where Euler's levels all cost alike, refining by 4 takes about 0.6 of the work of refining by 2.
DOUBLINGS = 2
# A tilt steers each mode in every step, and weighs each path against each of its components.
STEP_WORK_PER_MODE, WORK_PER_MODE, WORK_PER_COMPONENT = 0.25, 10, 3
CLEAR_GAIN = 2.0  # over a tilt's price, as it also costs the gradient labels
HIGHEST_PRICE = (
    FITTED_NUMBERS / CLEAR_GAIN
)  # a larger gain is a tail that the noise would not cover
WIDEST_UNSCALED = 1e30  # variances are squared again, and must stay far within float64
ALIKE, DWARFED = 1e6, 10.0
MANY_POINTS, MANY_ENTRIES = 2**14, 2**18
DRAWS_PER_TALLY = 2**12
USUAL_SAMPLES = 5
CALLS_PER_ROUND = 4  # a round of the search of the tails takes as long as so many small calls
NOT_SEARCHED = Tails(
    largest=0.0,
    tilt=None,
    centre=0.0,
    unweighed=0.0,
    least_paths=0,
    unbounded=False,
    too_coarse=False,
    paths=0,
    plain_paths=0,
    gain=1.0,
)


@dataclass(frozen=True)
class _Probe:
    """The payoff at a step count, and its change on doubling that count."""

    steps: int
    means: Tensor
    variance: float
    change_variance: float = 0.0
    change: float = 0.0  # root mean square over the points, without the noise
    change_noise: float = 0.0

    @property
    def spread(self) -> float:
        return float(self.means.std())

    @property
    def is_settled(self) -> bool:
        """Whether finer levels only correct this one."""
        if self.spread == self.variance == 0:  # perhaps too few steps to reach a rare payoff
            return self.steps >= LEAST_TAIL_STEPS
        is_small = self.change <= LARGEST_CORRECTION / 2 * self.spread + 2 * self.change_noise
        return is_small and self.change_variance <= self.variance + self.spread**2


class Pilot:
    """`steps` fixes the levels, and `gradients` is False for a recipe that uses none.

    It sets the labels' `sampling` as it learns about them.
    """

    def __init__(
        self, labels: Labels, clock: Clock, steps: Sequence[int] | None, *, gradients: bool
    ) -> None:
        self.labels, self._clock, self._wants_gradients = labels, clock, gradients
        self._given = tuple(steps or ((1,) if labels.is_exact else ()))
        speed = speed_of(labels.device)
        self._means = Means(clock.budget.work(speed), clock.budget.ceiling(speed), speed)
        self._first_draw, self._doubt = 0, ""

        labels.sampling = replace(labels.modelled, unit=self._unit())
        labels.sampling, step_seconds = measured_prices(labels, clock, speed)
        # Counted from here, as compiling must not cost a short run its checks.
        self._deadline = min(clock.elapsed + PILOT_SHARE * clock.limit, clock.limit / 2) + SLACK
        self._most_steps = min(MOST_STEPS, sizing.most_steps(labels, self._means, step_seconds))
        self._most_first_steps = max(min(MOST_PILOT_STEPS, self._most_steps), *self._given, 1)
        self._least_steps = self._believed_from(
            labels.timing.least_steps,
            "the coefficients vary too fast in t for the {:,} steps that a first level can have in "
            "this run: pass levels= that resolve them",
        )
        first_steps = self._given[0] if self._given else labels.grids(self._least_steps).steps(1)
        labels.sampling = replace(labels.sampling, first_steps=first_steps)
        each = LEAST_SAMPLES * labels.work(labels.level(2 * first_steps, first_steps))
        count = self._means.affordable(SHARE_PER_LEVEL, each, LEAST_POINTS, POINTS)
        self._points = labels.box.sample(count, labels.seed).to(labels.device)

    def plan(self) -> Plan:
        labels = self.labels
        probes = self._climb(labels.sampling.first_steps)
        if not labels.is_exact:
            self._require_the_drift(probes[-1].steps)
        start = max(probes[0].steps, self._at_least(self._least_steps))
        tail_steps = self._tail_steps(start)
        tolerance = self._allowed(probes[-1], NEGLECTED_SHARE, LEAST_NEGLECTED)
        while (tails := self._search_the_tails(tail_steps, tolerance)).too_coarse:
            if self._given or TAIL_REFINEMENT * tail_steps > min(MOST_TAIL_STEPS, self._most_steps):
                break
            self._least_steps = tail_steps = TAIL_REFINEMENT * tail_steps
        if is_tilted := self._adopt_the_tilt(tails, start, tail_steps):
            start = tail_steps
        if is_tilted or (start > probes[0].steps and not self._given):
            probes = self._climb(start)

        no_gradients = self._why_no_gradients(probes[0].steps)
        first = self._coarsest(probes, gradients=not no_gradients)
        if (
            not no_gradients and first is not probes[0]
        ):  # more steps can meet a jump that one cannot
            no_gradients = self._why_no_gradients(first.steps)
        steps = self._given or self._levels(probes[probes.index(first) :])
        centre, spread = self._scale(first)
        fit = sizing.fit(labels, self._means, steps, centre, spread, no_gradients)
        return Plan(steps, labels.sampling, fit, self._check(steps, fit.widths, tails))

    @property
    def _is_late(self) -> bool:
        return self._clock.elapsed > self._deadline

    def _unit(self) -> float:
        """A power of two near the payoffs, if they are huge or tiny. One step cannot blow up."""
        labels = self.labels
        labels.sampling = labels.modelled
        count = POINTS if self._clock.budget.seconds is None else LEAST_POINTS
        points = labels.box.sample(count, labels.seed).to(labels.device)
        sizes = labels.values(points, labels.level(1), 1, Stream.PILOT, 0).abs().cpu()
        sizes = sizes[sizes.isfinite() & (sizes > 0)]
        if not len(sizes):
            return 1.0
        median = float(sizes.median())
        # The rim of a narrow feature is tiny too, but it spans many orders of magnitude.
        is_alike = len(sizes) >= LEAST_POINTS / 2 and sizes.max() < ALIKE * median
        is_tiny = median < 1 / WIDEST_UNSCALED and is_alike
        return 2.0 ** math.floor(math.log2(median)) if is_tiny or median > WIDEST_UNSCALED else 1.0

    def _scale(self, probe: _Probe) -> tuple[float, float]:
        """The centre and the spread of u. If it is flat but for a narrow feature, the pilot's few
        points see only that feature's rim, and many more are needed."""
        labels, centre = self.labels, float(probe.means.mean())
        level, usual = labels.level(probe.steps), math.hypot(probe.spread, probe.variance**0.5)
        wanted = min(MANY_POINTS, MANY_ENTRIES // labels.inputs)
        count = self._means.affordable(SHARE_PER_LEVEL, labels.work(level), LEAST_POINTS, wanted)
        points = labels.box.at(labels.uniform(count, Stream.PILOT)).to(labels.device)
        gaps = (labels.values(points, level, 1, Stream.PILOT, 1) - centre).nan_to_num(0.0, 0.0, 0.0)
        if (overall := float(gaps.square().mean().sqrt())) > DWARFED * usual:
            return centre, overall
        return centre, probe.spread or abs(centre) or 1.0

    def _believed_from(self, steps: int | None, doubt: str) -> int:
        """The steps that are needed, or 1 and a doubt if they are too many for a first level."""
        if steps is not None and steps <= self._most_first_steps:
            return steps
        self._doubt = doubt.format(self._most_first_steps)
        return 1

    def _at_least(self, steps: int) -> int:
        """The first count that has so many steps, among those that double."""
        first = self.labels.sampling.first_steps
        return first * 2 ** max(0, math.ceil(math.log2(steps / first)))

    def _climb(self, steps: int) -> list[_Probe]:
        """The stable step counts, from these on. An unstable one discards all below it."""
        if self._given:
            return [self._probe(self._given[0])]
        probes: list[_Probe] = []
        while True:
            is_last = steps >= self._most_first_steps or self._is_late
            try:
                probes.append(self._probe_and_change(steps))
            except NotFinite:
                if is_last:
                    raise
                probes.clear()
            settled = len(probes) > 1 and probes[-1].is_settled and probes[-2].is_settled
            if is_last or (settled and steps >= LEAST_STEPS):
                return probes
            steps *= 2

    def _tally(self, level: Level, shares: float) -> Tally:
        self._first_draw += DRAWS_PER_TALLY
        tally = Tally(self.labels, self._points, [level], Stream.PILOT, self._first_draw)
        means = self._means
        tally.add(0, shares * min(SHARE_PER_LEVEL * means.work, MOST_PER_LEVEL * means.speed))
        return tally

    def _probe(self, steps: int, shares: float = 4.0) -> _Probe:
        tally = self._tally(self.labels.level(steps), shares)
        return _Probe(steps, tally.mean[0], float(tally.variance.mean()))

    def _probe_and_change(self, steps: int) -> _Probe:
        probe, tally = self._probe(steps, 0.5), self._tally(self.labels.level(2 * steps, steps), 1)
        square = (tally.mean**2 - tally.noise).mean().clamp(min=0)
        # A squared normal has twice its variance squared as its own variance.
        square_noise = (2 * tally.noise.square().mean() / len(self._points)).sqrt()
        return replace(
            probe,
            change_variance=float(tally.variance.mean()),
            change=float(square.sqrt()),
            change_noise=float(square_noise.sqrt()),
        )

    def _require_the_drift(self, steps: int) -> None:
        """Levels of a scheme that holds the drift back agree with each other, and are all wrong."""
        labels = self.labels
        starts, stepper = labels.box.lift(self._points), labels.member.stepper(labels.scheme)
        for states in (starts, labels.ends(starts, labels.level(steps).fine)):
            grid = labels.level(self._at_least(self._least_steps)).fine
            needed = self._believed_from(
                steps_that_keep_the_drift(
                    stepper, states[:, labels.family.x], grid, self._most_first_steps
                ),
                f"scheme={labels.scheme.name!r} moves the paths by much less than the drift does, "
                "even with {:,} steps: choose a scheme that does not tame it",
            )
            self._least_steps = max(self._least_steps, needed)

    def _tail_steps(self, start: int) -> int:
        """A tilt serves the grids that refine the one on which it was found."""
        if self._given:
            return self._given[0]
        return max(start, self._at_least(min(LEAST_TAIL_STEPS, self._most_steps)))

    def _allowed(self, probe: _Probe, share_of_noise: float, share_of_spread: float) -> float:
        samples = self._means.work / self.labels.work(self.labels.level(probe.steps))
        noise = math.sqrt(FITTED_NUMBERS * probe.variance / samples)
        return max(share_of_noise * noise, share_of_spread * probe.spread, 1 / WIDEST_UNSCALED**2)

    def _search_the_tails(self, steps: int, tolerance: float) -> Tails:
        labels, means = self.labels, self._means
        # Two grids tell a true tail from an unstable path.
        level = labels.level(steps) if labels.is_exact else labels.level(2 * steps, steps)
        each = labels.work(level)
        wanted = int(min(MOST_TAIL_PATHS, max(USUAL_TAIL_PATHS, TAILS_SHARE * means.work / each)))
        paths = means.affordable(MOST_TAILS_SHARE, each, 0, wanted)
        if paths < LEAST_TAIL_PATHS or self._is_late:
            return NOT_SEARCHED
        began = self._clock.elapsed
        usual = labels.values(self._points, level.alone, USUAL_SAMPLES, Stream.TAILS, draw=1)
        # Each round doubles the paths, and takes a while however few they are.
        rounds = (self._deadline - began) / (CALLS_PER_ROUND * (self._clock.elapsed - began))
        paths = int(min(paths, FIRST_PATHS * 2 ** min(rounds, math.log2(MOST_TAIL_PATHS))))
        return search_tails(
            labels.sampler(compile=None),
            level,
            tolerance,
            Stream.TAILS,
            labels.box.lift(self._points),
            paths,
            usual.nan_to_num(0.0, 0.0, 0.0).median(1).values,
        )

    def _adopt_the_tilt(self, tails: Tails, plain_steps: int, steps: int) -> bool:
        """Only where it gains more than it costs. If it does not, the tail adds so little variance
        that what N plain paths miss of it, at most sqrt(variance / N), is below their noise."""
        labels, plain, tilt = self.labels, self.labels.sampling, tails.tilt
        if tilt is None:
            return False
        components, modes = tilt.means.shape
        plain_work = labels.work(labels.level(self._given[0] if self._given else plain_steps))
        labels.sampling = replace(
            plain,
            tilt=tilt,
            step_work=plain.step_work + STEP_WORK_PER_MODE * modes,
            end_work=plain.end_work + WORK_PER_MODE * modes + WORK_PER_COMPONENT * components,
        )
        price = min(HIGHEST_PRICE, labels.work(labels.level(steps)) / plain_work)
        if tails.gain < CLEAR_GAIN * price:
            labels.sampling = plain
        return labels.sampling is not plain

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
        return why_gradients_fail(labels, labels.level(steps), self._means, lambda: self._is_late)

    def _coarsest(self, probes: list[_Probe], *, gradients: bool) -> _Probe:
        """The first level with which a multilevel estimate takes the least work."""
        labels = self.labels

        def effort(first: int) -> float:
            work = labels.gradient_work if gradients else labels.work
            own = probes[first].variance * work(labels.level(probes[first].steps))
            changes = [
                probe.change_variance * labels.work(labels.level(2 * probe.steps, probe.steps))
                for probe in probes[first:]
            ]
            return sum(map(math.sqrt, [own, *changes]))

        settled = [i for i in range(len(probes)) if all(each.is_settled for each in probes[i:])]
        return probes[min(settled or [len(probes) - 1], key=effort)]

    def _levels(self, probes: list[_Probe]) -> tuple[int, ...]:
        """From the first probe's steps to enough for a bias well below the noise."""
        labels, first = self.labels, probes[0].steps
        if self._is_late:  # calls are slow, and each level would take several
            return (probes[-1].steps,)
        allowed = self._allowed(probes[0], BIAS_SHARE, LEAST_BIAS)
        resolved = [probe for probe in probes if probe.change > 2 * probe.change_noise]
        known = resolved[-1] if resolved else min(probes, key=lambda p: p.change_noise * p.steps)
        order, finest = min(labels.weak_order, 2.0), first
        bias = max(known.change, known.change_noise) * (1 + remainder(order, 2))
        while bias * (known.steps / finest) ** order > allowed and 2 * finest <= self._most_steps:
            fewest_samples = LEAST_SAMPLES * sizing.REFIT_POINTS
            work = fewest_samples * labels.work(labels.level(2 * finest, finest))
            if work > FINEST_SHARE * self._means.work:
                break
            finest *= 2
        drops = range(0, (finest // first).bit_length(), DOUBLINGS)
        return tuple(sorted({first, *(finest >> drop for drop in drops)}))

    def _check(self, steps: tuple[int, ...], widths: tuple[int, ...], tails: Tails) -> Check:
        least_steps = max(self._least_steps, min(LEAST_TAIL_STEPS, self._most_steps))
        sized = sizing.check(self.labels, self._means, steps, widths, least_steps)
        return replace(
            sized,
            most_steps=2 * max(self._most_steps, steps[-1]),
            plain_paths=tails.plain_paths,
            unweighed=tails.unweighed,
            farthest=tails.largest * FARTHEST_WEIGHT if tails.unbounded else 0.0,
            doubt=self._doubt,
        )
