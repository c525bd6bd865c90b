"""What the samples of a multilevel run say of each level."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kolmoverify.evidence import Moments
from kolmoverify.multilevel.levels import Grids, Level
from kolmoverify.multilevel.power_sums import PowerSums
from kolmoverify.multilevel.rates import Decay, Size, decay
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.multilevel.tilts import Tilt

SAMPLES_PER_KURTOSIS = 10  # a variance is then known to about a third
# The payoffs beside a difference only serve checks, so later paths save the passes over them.
CHECKED_PATHS = 2**16

Report = Callable[[int], None]


@dataclass
class Rung:
    """One level's sums: of the payoff on the `fine` and on the `coarse` grid, and of their
    `difference`. `fine` also counts the paths that ran without a coarse twin. The fine grid is as
    fine as `steps` equal ones. `ends_differ` says whether the grids ever ended further apart than
    their rounding."""

    level: Level
    steps: int
    stream: int
    paths: int = 0
    fine: Moments = Moments()  # noqa: RUF009 (immutable)
    coarse: Moments = Moments()  # noqa: RUF009
    difference: Moments = Moments()  # noqa: RUF009
    blown_up: int = 0
    cost: int = 0
    ends_differ: bool = False

    @property
    def is_finite(self) -> bool:
        return not self.blown_up and math.isfinite(self.fine.m4 + self.difference.m4)

    @property
    def mean_size(self) -> Size:
        return Size(self.steps, abs(self.difference.mean), self.difference.standard_error)

    @property
    def variance_size(self) -> Size:
        sample = self.difference
        relative = math.sqrt(sample.kurtosis / sample.count) if sample.m2 > 0 else 0.0
        return Size(self.steps, sample.variance, relative * sample.variance)

    def add(self, other: "Rung") -> None:
        self.paths += other.paths
        self.fine += other.fine
        self.coarse += other.coarse
        self.difference += other.difference
        self.blown_up += other.blown_up
        self.cost += other.cost
        self.ends_differ |= other.ends_differ


class Ladder:
    """Rung l is on `grids[first_splits * refinement^l]`, and draws from stream l of the seed.

    Under a `tilt`, payoffs are weighted about the `centre`.
    """

    def __init__(
        self,
        sampler: LevelSampler,
        grids: Grids,
        refinement: int = 2,
        *,
        first_splits: int = 1,
        tilt: Tilt | None = None,
        centre: float = 0.0,
    ) -> None:
        self.sampler, self.grids, self.refinement = sampler, grids, refinement
        self.first_splits, self.tilt, self.centre = first_splits, tilt, centre
        self.rungs: list[Rung] = []
        self.paths_differ = False
        self._power_sums = PowerSums(sampler)

    def tilted(self, tilt: Tilt, centre: float, coarsest: int) -> "Ladder":
        """A ladder without samples, whose first rung is on the grid of this one's `coarsest`."""
        first = self.splits(coarsest)
        return Ladder(
            self.sampler, self.grids, self.refinement, first_splits=first, tilt=tilt, centre=centre
        )

    @property
    def plain_share(self) -> float:
        return 1.0 if self.tilt is None else self.tilt.plain_share

    def splits(self, number: int) -> int:
        return self.first_splits * self.refinement**number

    @property
    def next_steps(self) -> int:
        return self.grids.steps(self.splits(len(self.rungs)))

    @property
    def cost(self) -> int:
        return sum(rung.cost for rung in self.rungs)

    @property
    def differences(self) -> list[Rung]:
        """The rungs whose difference is finite, and more than rounding."""
        return [rung for rung in self.rungs[1:] if rung.is_finite and not self.is_exact(rung)]

    @property
    def mean_decay(self) -> Decay | None:
        """alpha, from the levels whose mean stands clear of its noise."""
        return decay([rung.mean_size for rung in self.differences if rung.mean_size.is_resolved])

    @property
    def variance_decay(self) -> Decay | None:
        """beta."""
        return decay([rung.variance_size for rung in self.differences if rung.difference.m2 > 0])

    @property
    def difference_variances(self) -> list[float]:
        """For each rung. One with too few telling samples, as for a digital payoff, is not taken at
        its word: it keeps at least a part of the variance of the rung below."""
        variances, kurtosis_below = [math.nan], 0.0
        for rung in self.rungs[1:]:
            variance, sample = self.variance_of(rung), rung.difference
            least = variances[-1] / self.refinement**2
            is_trusted = sample.count >= SAMPLES_PER_KURTOSIS * max(sample.kurtosis, kurtosis_below)
            variances.append(least if not is_trusted and least > variance else variance)
            kurtosis_below = sample.kurtosis if rung.is_finite and sample.m2 > 0 else 0.0
        return variances

    def variance_of(self, rung: Rung) -> float:
        """Of its difference. If that never varied, the next path is taken to differ by as much as
        the outcomes that carry the payoff's variance."""
        if rung.difference.m2 != 0 or self.is_exact(rung):
            return rung.difference.variance
        payoffs = [each.fine for each in (rung, self.rungs[-1]) if each.fine.m2 > 0]
        return (
            max((payoff.m4 / payoff.m2 for payoff in payoffs), default=0.0) / rung.difference.count
        )

    def is_exact(self, rung: Rung) -> bool:
        """Whether its grids give the payoff the same states, as for Brownian motion."""
        return not (rung.ends_differ or self.sampler.has_memory)

    def extend(self, paths: int) -> None:
        number = len(self.rungs)
        level = self.grids.level(self.splits(number), self.splits(number - 1) if number else 0)
        self.rungs.append(Rung(level, self.next_steps, stream=number))
        self.sample(self.rungs[-1], paths)

    def sample(
        self, rung: Rung, paths: int, *, coupled: bool = True, report: Report = lambda cost: None
    ) -> None:
        """Add so many paths to the rung. `report` is given their cost so far."""
        level, ranks = rung.level if coupled else rung.level.alone, self.sampler.setup.runtime.ranks
        job = range(rung.paths, rung.paths + paths)
        still_checked = max(0, CHECKED_PATHS - rung.coarse.count)
        new = Rung(rung.level, rung.steps, rung.stream)
        in_bulk = 0 if self.tilt else self._power_sums.takes(level, paths - CHECKED_PATHS)
        one_by_one, bulk = job[: paths - in_bulk], job[paths - in_bulk :]
        for samples in self.sampler.blocks(
            level, one_by_one, rung.stream, tilt=self.tilt, shared=True
        ):
            term = samples.term(self.centre)
            moments = Moments.of(term)
            if samples.coarse is None:
                new.fine += moments
            else:
                new.difference += moments
                if checked := len(job[samples.paths.start - job.start : still_checked]):
                    new.fine += Moments.of(samples.weighted(samples.fine, self.centre)[:checked])
                    new.coarse += Moments.of(
                        samples.weighted(samples.coarse, self.centre)[:checked]
                    )
                    new.ends_differ = new.ends_differ or _differ(samples.ends, rung.steps)
            new.paths += len(term)
            new.cost += level.cost * len(term)
            if not self.paths_differ:
                self.paths_differ = bool((samples.ends[0] != samples.ends[0][0]).any())
            if not math.isfinite(moments.mean):
                new.blown_up += int((~term.isfinite()).sum())
                break
            report(ranks.count * new.cost)
        so_far = rung.fine if level.coarse is None else rung.difference
        for moments, blown_up in self._power_sums.draw(level, bulk, rung.stream, so_far.mean):
            if level.coarse is None:
                new.fine += moments
            else:
                new.difference += moments
            new.paths += moments.count
            new.cost += level.cost * moments.count
            new.blown_up += blown_up
            if new.blown_up:
                break
            report(ranks.count * new.cost)
        about = f"seed {self.sampler.seed}, stream {rung.stream}, {level.cost} steps, paths {job}"
        for part, differ in ranks.gather((new, self.paths_differ), about):
            rung.add(part)
            self.paths_differ |= differ


def _differ(ends: list[Tensor], steps: int) -> bool:
    """By more than a rounding in each step."""
    fine, coarse = ends
    rounding = steps * torch.finfo(fine.dtype).eps * fine.abs().amax(0)
    return not ((fine - coarse).abs() <= rounding).all()
