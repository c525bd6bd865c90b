"""Choose the levels, the scale and the kind of labels from a short run."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kolmoverify.learning.gradient_check import why_gradients_fail
from kolmoverify.learning.labels import Labels, Level, NotFinite, Stream
from kolmoverify.learning.tallies import Tally

POINTS = 64
SHARE_PER_LEVEL, MOST_PER_LEVEL = 0.003, 2e8  # of the work
LEAST_STEPS, MOST_PILOT_STEPS, MOST_STEPS = 32, 2**12, 2**14
MOST_GRADIENT_STEPS = 64
LARGEST_CORRECTION = 0.25  # of the spread of u: the corrections only refit the last layer
FITTED_NUMBERS = 30  # about how many of its numbers the noise gets into
FINEST_SHARE = 0.03  # of the work, for the fewest samples on the finest level
REFIT_POINTS = 4096
# Where Euler's levels all cost alike, refining by 4 takes about 0.6 of the work of refining by 2.
DOUBLINGS = 2


@dataclass(frozen=True)
class Plan:
    """`steps` are those of the levels. u has about this `centre` and `spread`, and a sample on the
    first level this `variance`. `no_gradients` says why gradient labels are not used, or is ""."""

    steps: tuple[int, ...]
    centre: float
    spread: float
    variance: float
    no_gradients: str

    @property
    def levels(self) -> list[Level]:
        return levels_of(self.steps)


def levels_of(steps: Sequence[int]) -> list[Level]:
    return [Level(fine, coarse) for coarse, fine in itertools.pairwise((0, *steps))]


@dataclass(frozen=True)
class _Rung:
    """The payoff at a step count, and its change on doubling that count."""

    steps: int
    means: Tensor
    variance: float
    change_variance: float
    change: float  # root mean square over the points, without the noise
    change_noise: float


def make_plan(labels: Labels, work: float, steps: Sequence[int] | None = None) -> Plan:
    """`steps` fixes the levels."""
    points = labels.box.sample(POINTS, labels.seed).to(labels.device)
    per_level = min(SHARE_PER_LEVEL * work, MOST_PER_LEVEL)
    if steps or labels.is_exact:
        steps = steps or (1,)
        tally = Tally(labels, points, [Level(steps[0])], Stream.PILOT, first_draw=1)
        tally.add(0, 4 * per_level)
        means, variance = tally.mean[0], float(tally.variance.mean())
        gradients = _why_no_gradients(labels, steps[0], work)
    else:
        rungs = _climb(labels, points, per_level)
        gradients = _why_no_gradients(labels, rungs[0].steps, work)
        first = _coarsest(labels, rungs, gradients=not gradients)
        if not gradients and first is not rungs[0]:  # more steps can meet a jump that one cannot
            gradients = _why_no_gradients(labels, first.steps, work)
        means, variance = first.means, first.variance
        finest = _finest(labels, rungs, first, work)
        drops = range(0, (finest // first.steps).bit_length(), DOUBLINGS)
        steps = sorted({first.steps, *(finest >> drop for drop in drops)})
    spread = float(means.std()) or abs(float(means[0])) or 1.0
    return Plan(tuple(steps), float(means.mean()), spread, variance, gradients)


def _why_no_gradients(labels: Labels, steps: int, work: float) -> str:
    if len(labels.box.names) == 1:
        return "with one input, more paths are cheaper"
    if steps > MOST_GRADIENT_STEPS:
        return f"they cost too much with {steps} steps"
    return why_gradients_fail(labels, steps, 0.02 * work)


def _climb(labels: Labels, points: Tensor, per_level: float) -> list[_Rung]:
    """The stable step counts, from the fewest. An unstable one discards all below it."""
    rungs: list[_Rung] = []
    for power in range(MOST_PILOT_STEPS.bit_length()):
        steps = 2**power
        tally = Tally(
            labels, points, [Level(steps), Level(2 * steps, steps)], Stream.PILOT, (power + 1) << 16
        )
        try:
            tally.add(0, per_level / 2)
            tally.add(1, per_level)
        except NotFinite:
            if steps == MOST_PILOT_STEPS:
                raise
            rungs.clear()
            continue
        squares = tally.mean[1] ** 2 - tally.noise[1]
        noise = float(tally.noise[1].square().mean().mul(2 / POINTS).sqrt().sqrt())
        variance, change_variance = tally.variance.mean(1).tolist()
        change = float(squares.mean().clamp(min=0).sqrt())
        rungs.append(_Rung(steps, tally.mean[0], variance, change_variance, change, noise))
        if steps >= LEAST_STEPS and len(rungs) > 1 and all(map(_is_settled, rungs[-2:])):
            break
    return rungs


def _is_settled(rung: _Rung) -> bool:
    size = float(rung.means.std())
    if size == rung.variance == 0:  # perhaps too few steps to reach a rare payoff
        return rung.steps >= LEAST_STEPS // 2
    small = rung.change <= LARGEST_CORRECTION / 2 * size + 2 * rung.change_noise
    return small and rung.change_variance <= rung.variance + size**2


def _coarsest(labels: Labels, rungs: list[_Rung], *, gradients: bool) -> _Rung:
    def effort(first: int) -> float:
        base = rungs[first].variance * labels.work(Level(rungs[first].steps), gradients=gradients)
        changes = [
            r.change_variance * labels.work(Level(2 * r.steps, r.steps)) for r in rungs[first:]
        ]
        return sum(map(math.sqrt, [base, *changes]))

    settled = [i for i in range(len(rungs)) if all(map(_is_settled, rungs[i:]))]
    return rungs[min(settled or [len(rungs) - 1], key=effort)]


def _finest(labels: Labels, rungs: list[_Rung], first: _Rung, work: float) -> int:
    """Enough steps for a bias well below the noise that this much work leaves."""
    noise = math.sqrt(FITTED_NUMBERS * first.variance * labels.work(Level(first.steps)) / work)
    allowed = max(noise / 2, 1e-4 * float(first.means.std()))
    resolved = [rung for rung in rungs[rungs.index(first) :] if rung.change > 2 * rung.change_noise]
    known = (
        resolved[-1]
        if resolved
        else min(rungs[rungs.index(first) :], key=lambda r: r.change_noise * r.steps)
    )
    order, steps = min(labels.weak_order, 2.0), first.steps
    bias = max(known.change, known.change_noise) / (1 - 2**-order)
    while bias * (known.steps / steps) ** order > allowed and steps < MOST_STEPS:
        if 2 * REFIT_POINTS * labels.work(Level(2 * steps, steps)) > FINEST_SHARE * work:
            break
        steps *= 2
    return steps
