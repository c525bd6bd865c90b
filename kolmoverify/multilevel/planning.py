"""Choose the levels of the sum and their sample sizes, from what the ladder holds so far.

Half of the mean squared error goes to the bias and half to the variance, and samples are shared out
in proportion to sqrt(variance / cost). Giles, "Multilevel Monte Carlo path simulation", 2008.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kolmoverify.evidence import Moments
from kolmoverify.multilevel.ladder import SAMPLES_PER_KURTOSIS, Ladder, Rung
from kolmoverify.multilevel.outcomes import SIZE_BAND
from kolmoverify.multilevel.rates import bias_rate, fails_to_fall, remainder, stays_risen

BIAS_LEVELS = 3
LEAST_CONSTANT_PATHS = 2**22
PAYOFFS_PER_KURTOSIS = 50  # the first term is cheap, and its variance is then known to a seventh
STEPS_PER_PAYOFF = 1  # reading a payoff and summing it, inside the kernel, take about as long
RESOLVING_COST = 2**26  # per level, spent on learning a variance that hardly matters
# The most by which the payoff's variances on two grids differ on a stable level, and the same
# where rare paths carry them.
SPREAD_RATIO, RARE_SPREAD_RATIO = 4.0, 1e4
PLAINLY = 3.0  # standard errors
BIAS_GROWTH = 4  # of the samples per round, so that a mean that emerges ends the sampling early
SURPLUS = 1.02  # spares a round of sampling for each small revision of a variance
MATERIAL = 0.25  # of the allowed error
# A mean below this share of the allowed error stays below it even if it doubles on 20 more levels.
HARMLESS_GROWTH = 2.0**-20


class Term(NamedTuple):
    """Of the sum: the difference on a rung if it is `coupled`, and otherwise its fine payoff."""

    rung: int
    coupled: bool


Wanted = dict[Term, int]


class Planner:
    """The estimate sums the payoff on rung `coarsest` and the differences above it.

    The search of the tails sets `least_paths` for each term, and the `largest` size of a sample.
    """

    def __init__(self, ladder: Ladder, rmse: float, *, single_level: bool = False) -> None:
        self.ladder, self.rungs = ladder, ladder.rungs
        self.allowed, self.single_level = rmse / math.sqrt(2), single_level
        self.largest, self.least_paths = 0.0, 0
        self._planned: dict[Term, float] = {}
        self._planned_at = 0
        stepper = ladder.sampler.stepper
        self._claimed_rate = stepper.scheme.order("weak", stepper.sde.structure.classes) or 1.0

    @property
    def is_stable(self) -> bool:
        """Whether the finest levels are finite, and agree on the payoff's spread."""
        return self.are_stable(self.rungs[-BIAS_LEVELS:])

    def are_stable(self, rungs: list[Rung]) -> bool:
        if not all(rung.is_finite for rung in rungs):
            return False
        spreads = [sorted([rung.fine.variance, rung.coarse.variance]) for rung in rungs]
        is_rare = not all(_is_resolved(rung.fine) for rung in rungs)
        ratio = RARE_SPREAD_RATIO if is_rare else SPREAD_RATIO
        return all(low == 0 or high <= ratio * low + self.allowed**2 for low, high in spreads)

    @property
    def converges(self) -> bool:
        """Whether the differences fall, as far as they matter."""
        rungs = self.rungs[-BIAS_LEVELS:]
        finest, x0 = rungs[-1], self.ladder.sampler.setup.x0
        rounding = torch.finfo(x0.dtype).eps * finest.steps * abs(finest.fine.mean)
        if self.ladder.is_exact(finest):
            return True
        mean_matters = finest.mean_size.value > max(rounding, HARMLESS_GROWTH * self.allowed)
        if mean_matters and fails_to_fall([rung.mean_size for rung in rungs]):
            return False
        spread_matters = finest.difference.variance > max(rounding, MATERIAL * self.allowed) ** 2
        variances = [rung.variance_size for rung in self.ladder.differences]
        return not (spread_matters and stays_risen(variances))

    @property
    def coarsest(self) -> int:
        """The rung from which the sum is cheapest."""
        return min(self._variances).rung

    @property
    def terms(self) -> list[Moments]:
        return [self.sample(term) for term in self._variances]

    @property
    def value(self) -> float:
        return sum(term.mean for term in self.terms) if self.rungs[-1].is_finite else math.nan

    @property
    def variance(self) -> float:
        return sum(v / self.sample(term).count for term, v in self._variances.items())

    @property
    def bias(self) -> float:
        """The largest of the estimates from the finest levels, each with its own noise."""
        if not (self.is_stable and self.converges):
            return math.inf
        variances = self.ladder.difference_variances
        return max(
            factor * math.sqrt(sample.mean**2 + variances[number] / sample.count)
            for number, factor in self._bias_factors().items()
            for sample in [self.rungs[number].difference]
        )

    @property
    def has_endless_variance(self) -> bool:
        """Whether a few paths carry a term's variance after millions have run, with outcomes far
        above all that the search met. A bounded payoff cannot do that."""
        return any(
            not _is_resolved(sample)
            and self._is_material(sample)
            and sample.count * self.cost(term) >= RESOLVING_COST
            and sample.m4 > sample.m2 * (SIZE_BAND * self.largest) ** 2
            for term in self._variances
            for sample in [self.sample(term)]
        )

    def sample(self, term: Term) -> Moments:
        rung = self.rungs[term.rung]
        return rung.difference if term.coupled else rung.fine

    def cost(self, term: Term) -> int:
        level = self.rungs[term.rung].level
        return (level if term.coupled else level.alone).cost

    def cost_of(self, wanted: Wanted) -> int:
        return sum(paths * self.cost(term) for term, paths in wanted.items())

    def for_variances(self) -> Wanted:
        """Paths that it takes to know each variance, where rare paths carry it."""
        needed = {}
        for term in self._variances:
            sample = self.sample(term)
            if term.coupled:
                if sample.m2 > 0 and not self.ladder.is_exact(self.rungs[term.rung]):
                    needed[term] = SAMPLES_PER_KURTOSIS * sample.kurtosis
            elif sample.m2 > 0:
                needed[term] = _payoffs_needed(sample, self._finest_payoffs())
            elif self.ladder.paths_differ:
                needed[term] = LEAST_CONSTANT_PATHS
        if self.ladder.paths_differ and not any(rung.fine.m2 > 0 for rung in self.rungs):
            needed[Term(len(self.rungs) - 1, coupled=True)] = LEAST_CONSTANT_PATHS
        for term, paths in needed.items():
            sample = self.sample(term)
            if _is_resolved(sample) or not self._is_material(sample):
                needed[term] = min(paths, RESOLVING_COST / self.cost(term))
        return self._shortfall(needed)

    def for_bias(self) -> Wanted:
        """Paths that it takes to tell whether the bias is small, unless it is plainly not."""
        if not self.converges:
            return {}
        variances, needed = self.ladder.difference_variances, {}
        for number, factor in self._bias_factors().items():
            sample = self.rungs[number].difference
            if factor * (abs(sample.mean) - PLAINLY * sample.standard_error) > self.allowed:
                return {}
            # Its noise then takes half of the allowed bias.
            paths = variances[number] * (2 * factor / self.allowed) ** 2
            needed[Term(number, coupled=True)] = min(paths, BIAS_GROWTH * sample.count)
        return self._shortfall(needed)

    def for_target(self) -> Wanted:
        """Paths that it takes to meet the allowed variance, and every outcome that is known."""
        variances = self._variances
        scale = self._effort(variances) / self.allowed**2 if self.variance > self.allowed**2 else 0
        needed, least = {}, float(self.least_paths)
        for term, variance in reversed(variances.items()):
            needed[term] = max(least, scale * math.sqrt(variance / self._work(term)))
            # Coarse grids meet far outcomes less often. They are cheaper too, so none gets fewer
            # paths than a finer one.
            least = max(least, self.sample(term).count / SURPLUS**2)
        return self._shortfall(needed)

    def _is_material(self, sample: Moments) -> bool:
        return sample.standard_error > MATERIAL * self.allowed

    def _bias_factors(self) -> dict[int, float]:
        """For each of the finest rungs, the bias left after the last as a multiple of its mean."""
        rate = bias_rate(self.ladder.mean_decay, self._claimed_rate)
        left, finest = remainder(rate, self.ladder.refinement), self.rungs[-1].steps
        numbers = range(len(self.rungs))[-BIAS_LEVELS:]
        return {number: left * (self.rungs[number].steps / finest) ** rate for number in numbers}

    @property
    def _variances(self) -> dict[Term, float]:
        """Of one sample of each term. They are kept until the ladder has more samples."""
        if self._planned_at != self.ladder.cost:
            self._planned, self._planned_at = min(self._sums(), key=self._effort), self.ladder.cost
        return self._planned

    def _sums(self) -> Iterator[dict[Term, float]]:
        """The variances of the terms, for each rung that the sum may start from."""
        rungs, last = self.rungs, len(self.rungs) - 1
        blown_up = [number for number, rung in enumerate(rungs) if not rung.is_finite]
        first = last if self.single_level else min(max(blown_up, default=-1) + 1, last)
        # A level on which the payoff never varied says nothing of what it would cost.
        varying = [number for number in range(first, last + 1) if rungs[number].fine.m2 > 0]
        differences, finest = self.ladder.difference_variances, self._finest_payoffs()
        for coarsest in varying or [first]:
            payoffs = rungs[coarsest].fine
            # The cheapest rung is often one whose few large outcomes happened to stay away. So
            # until it has enough paths, it is taken to vary as much as the finest ones.
            is_known = payoffs.count >= _payoffs_needed(payoffs, finest)
            variance = payoffs.variance if is_known else max(payoffs.variance, finest.variance)
            above = {Term(n, coupled=True): differences[n] for n in range(coarsest + 1, last + 1)}
            yield {Term(coarsest, coupled=False): variance} | above

    def _finest_payoffs(self) -> Moments:
        return sum((rung.fine for rung in self.rungs[-BIAS_LEVELS:] if rung.is_finite), Moments())

    def _work(self, term: Term) -> float:
        """The time of one sample, in steps."""
        grids = 2 if term.coupled else 1
        return self.cost(term) + STEPS_PER_PAYOFF * grids

    def _effort(self, variances: dict[Term, float]) -> float:
        return sum(math.sqrt(v * self._work(term)) for term, v in variances.items())

    def _shortfall(self, needed: dict[Term, float]) -> Wanted:
        counts = {term: self.sample(term).count for term in needed}
        return {
            term: math.ceil(SURPLUS * paths) - counts[term]
            for term, paths in needed.items()
            if paths > counts[term]
        }


def _payoffs_needed(*samples: Moments) -> float:
    """To know the payoff's variance, going by the worst of these samples of it."""
    return PAYOFFS_PER_KURTOSIS * max((s.kurtosis for s in samples if s.m2 > 0), default=0.0)


def _is_resolved(sample: Moments) -> bool:
    """Whether enough paths carry its variance. A constant sample has none to carry."""
    return not sample.count < SAMPLES_PER_KURTOSIS * sample.kurtosis
