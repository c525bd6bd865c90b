"""Choose the levels from a few points' labels at step counts that double."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from kolmoverify.learning.labels import Labels, NotFinite, Stream
from kolmoverify.learning.sizing import REFIT_POINTS, Means
from kolmoverify.learning.tallies import LEAST_SAMPLES, Tally
from kolmoverify.multilevel import Level, remainder

POINTS, LEAST_POINTS = 64, 8
SHARE_PER_LEVEL, MOST_PER_LEVEL = 0.003, 2e8  # of the work
# In such shares: the payoff beside its change, and the payoff where it is all that is probed.
BESIDE_A_CHANGE, ON_ITS_OWN = 0.5, 4.0
DRAWS_PER_TALLY = 2**12
LEAST_STEPS = 32  # on fewer, a few levels can agree by accident
LEAST_TAIL_STEPS = 16  # fewer Euler steps cannot reach the tails of a product
LARGEST_CORRECTION = 0.25  # of the spread of u: the corrections only refit the last layer
FITTED_NUMBERS = 30  # about how many of its numbers the noise gets into
FINEST_SHARE = 0.03  # of the work, for the fewest samples on the finest level
BIAS_SHARE, LEAST_BIAS = 0.5, 1e-4  # of the noise that the budget leaves, and of the spread of u
HIGHEST_ORDER = 2.0  # that is relied on
# Where Euler's levels all cost alike, refining by 4 takes about 0.6 of the work of refining by 2.
DOUBLINGS = 2


@dataclass(frozen=True)
class Probe:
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


class Prober:
    def __init__(self, labels: Labels, means: Means) -> None:
        self._labels, self._means, self._first_draw = labels, means, 0
        first = labels.sampling.first_steps
        each = LEAST_SAMPLES * labels.work(labels.level(2 * first, first))
        count = means.affordable(SHARE_PER_LEVEL, each, LEAST_POINTS, POINTS)
        self.points = labels.box.sample(count, labels.seed).to(labels.device)

    def probe(self, steps: int, shares: float = ON_ITS_OWN) -> Probe:
        """Without the change."""
        tally = self._tally(self._labels.level(steps), shares)
        return Probe(steps, tally.mean[0], float(tally.variance.mean()))

    def climb(self, steps: int, most: int, is_late: Callable[[], bool]) -> list[Probe]:
        """The stable step counts, from these on. An unstable one discards all below it."""
        probes: list[Probe] = []
        while True:
            is_last = steps >= most or is_late()
            try:
                probes.append(self._with_change(self.probe(steps, BESIDE_A_CHANGE)))
            except NotFinite:
                if is_last:
                    raise
                probes.clear()
            settled = len(probes) > 1 and probes[-1].is_settled and probes[-2].is_settled
            if is_last or (settled and steps >= LEAST_STEPS):
                return probes
            steps *= 2

    def noise_left(self, probe: Probe) -> float:
        """About the error that label noise leaves, if all the work goes into this level."""
        samples = self._means.work / self._labels.work(self._labels.level(probe.steps))
        return math.sqrt(FITTED_NUMBERS * probe.variance / samples)

    def from_the_best_first(self, probes: list[Probe], *, gradients: bool) -> list[Probe]:
        """From the first level with which a multilevel estimate takes the least work."""
        labels = self._labels
        first_work = labels.gradient_work if gradients else labels.work

        def effort(first: int) -> float:
            own = probes[first].variance * first_work(labels.level(probes[first].steps))
            changes = [
                probe.change_variance * labels.work(labels.level(2 * probe.steps, probe.steps))
                for probe in probes[first:]
            ]
            return sum(map(math.sqrt, [own, *changes]))

        settled = [i for i in range(len(probes)) if all(each.is_settled for each in probes[i:])]
        return probes[min(settled or [len(probes) - 1], key=effort) :]

    def levels(self, probes: list[Probe], most: int) -> tuple[int, ...]:
        """From the first probe's steps to enough for a bias well below the noise."""
        labels, first = self._labels, probes[0]
        allowed = max(BIAS_SHARE * self.noise_left(first), LEAST_BIAS * first.spread)
        resolved = [probe for probe in probes if probe.change > 2 * probe.change_noise]
        known = resolved[-1] if resolved else min(probes, key=lambda p: p.change_noise * p.steps)
        order, finest = min(labels.weak_order, HIGHEST_ORDER), first.steps
        bias = max(known.change, known.change_noise) * (1 + remainder(order, 2))
        while bias * (known.steps / finest) ** order > allowed and 2 * finest <= most:
            work = LEAST_SAMPLES * REFIT_POINTS * labels.work(labels.level(2 * finest, finest))
            if work > FINEST_SHARE * self._means.work:
                break
            finest *= 2
        drops = range(0, (finest // first.steps).bit_length(), DOUBLINGS)
        return tuple(sorted({first.steps, *(finest >> drop for drop in drops)}))

    def _tally(self, level: Level, shares: float) -> Tally:
        self._first_draw += DRAWS_PER_TALLY
        tally = Tally(self._labels, self.points, [level], Stream.PILOT, self._first_draw)
        means = self._means
        tally.add(0, shares * min(SHARE_PER_LEVEL * means.work, MOST_PER_LEVEL * means.speed))
        return tally

    def _with_change(self, probe: Probe) -> Probe:
        tally = self._tally(self._labels.level(2 * probe.steps, probe.steps), shares=1.0)
        square = (tally.mean**2 - tally.noise).mean().clamp(min=0)
        # A squared normal has twice its variance squared as its own variance.
        square_noise = (2 * tally.noise.square().mean() / len(self.points)).sqrt()
        return replace(
            probe,
            change_variance=float(tally.variance.mean()),
            change=float(square.sqrt()),
            change_noise=float(square_noise.sqrt()),
        )
