"""What a round of the search of the tails met, and what that says of the payoff's law."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.multilevel.sampler import Samples
from kolmoverify.multilevel.tilts import Tilt

UNSEEN = 3  # an outcome that N paths never met has a chance below 3 / N, with 95% confidence
TAIL_CHANCE = 2e-3  # a pilot of 2,048 paths misses an outcome this likely once in 60 runs
# Changes between two grids are rare for any barrier, and a tilt costs ten times a plain path. So
# down to this chance they are left to enough plain paths.
CHANGE_CHANCE = 1e-4
TAIL_SHARE = 1 / 3  # of the variance. A normal law has 2% there, and a call on GBM 7%
SIZE_BAND = 4.0  # outcomes within this factor of each other count as one size
WEIGHED_BY = 4  # effective paths, that it takes to say how likely a size is
UNDERSTATED = 1e3  # how far below the truth fewer of them can come out
MOST_WATCHED = 32  # coordinates
APART = 1e4  # a ratio of sizes
# A scaled path's modes lie about 1 along the way to its outcome, so their mean takes a few hits per
# mode to stand out.
LEAST_HITS, HITS_PER_MODE = 30, 2
COMMON_QUANTILE = 0.98
# The distance to an outcome falls by about as much again on all finer grids as from the coarse
# grid to the fine one, and by up to half more. That fall is taken as 2 at most, or if unknown.
EXTRAPOLATION, MOST_CLOSER = 1.5, 2.0
MISJUDGED = 30.0  # a tilt that is fitted to a chance this far off is about 0.6 deviations off
MISJUDGED_UNTILTED = 4.0  # beyond it, the outcome may need a tilt after all
LEAST_PART = 0.1
UNSTABLE_RATIO = 30.0  # between the states on two grids; a true tail moves both alike
# The weights of paths about 5 and 9 standard deviations out.
FAR_WEIGHT, FARTHEST_WEIGHT = math.exp(-12.5), math.exp(-40.5)
STILL_GROWING = 0.1  # what the farthest paths add to the mean, over what the far ones do


class Unweighed(NamedTuple):
    """Outcomes up to this `size`, and the `most` that they seem to add to the mean. With
    `is_faint`, they stand apart from all smaller ones, and too few were met to show where."""

    size: float
    most: float
    is_faint: bool


def effective_count(weights: Tensor) -> float:
    """How many equal weights would average as well as these."""
    if not len(weights) or weights.max() <= 0:
        return 0.0
    relative = weights / weights.max()
    return float(relative.sum() ** 2 / relative.square().sum())


@dataclass(frozen=True)
class Outcomes:
    """Each tensor has a row per path, on the CPU. `fine` and `coarse` are the payoffs less their
    centre, and 0 where the scheme was unstable. `chances` are the weights over the number of paths,
    so they add up to probabilities. `rises` says which coordinates moved further up than usual."""

    fine: Tensor
    coarse: Tensor
    weights: Tensor
    chances: Tensor
    modes: Tensor
    rises: Tensor
    component: Tensor
    scale: Tensor
    is_plain: Tensor

    @classmethod
    def of(
        cls, blocks: Iterable[Samples], tilt: Tilt, centre: float | None
    ) -> tuple["Outcomes", float]:
        """Also returns the centre. Unless it is given, it is the median of the plain paths."""
        columns = zip(*map(_columns, blocks), strict=True)
        fine, coarse, weights, modes, moves, component = (torch.cat(each).cpu() for each in columns)
        is_plain = tilt.is_plain[component]
        if centre is None:
            centre = float(fine[is_plain].nanmedian().nan_to_num(0.0))
        fine, coarse = ((each - centre).nan_to_num(0.0) for each in (fine, coarse))
        chances, scale = weights / len(weights), tilt.scales[component]
        rises = moves > moves.nanmedian(0).values
        return cls(fine, coarse, weights, chances, modes, rises, component, scale, is_plain), centre

    def __getitem__(self, rows: Tensor) -> "Outcomes":
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)})

    def __add__(self, other: "Outcomes") -> "Outcomes":
        names = [f.name for f in fields(self)]
        return Outcomes(*(torch.cat([getattr(self, n), getattr(other, n)]) for n in names))

    @property
    def agreed(self) -> Tensor:
        """The part of each outcome that both grids give."""
        least = torch.minimum(self.fine.abs(), self.coarse.abs())
        return torch.where(self.fine * self.coarse > 0, least.copysign(self.fine), 0.0)

    def needs_a_tilt(self, tolerance: float) -> bool:
        """Whether paths too rare for a pilot carry the payoff's variance, or its change's."""
        if not self.fine[self.is_plain].any():
            tolerance = 0.0  # or plain paths would report a value with no error at all
        # These grids may understate the payoff's tail without being too coarse to fit a tilt on.
        if self._tail_matters(self.fine.abs(), tolerance / MISJUDGED):
            return True
        return self._tail_matters((self.fine - self.coarse).abs(), tolerance, CHANGE_CHANCE)

    def has_rare_changes(self, tolerance: float) -> bool:
        """Whether a pilot could miss the paths that carry the variance of the payoff's change."""
        return self._tail_matters((self.fine - self.coarse).abs(), tolerance)

    def _tail_matters(self, sizes: Tensor, tolerance: float, chance: float = TAIL_CHANCE) -> bool:
        tail, squares = self.tail_chances(sizes, chance), sizes**2
        return bool(
            tail @ sizes > tolerance and tail @ squares > TAIL_SHARE * (self.chances @ squares)
        )

    def tail_chances(self, sizes: Tensor, chance: float = TAIL_CHANCE) -> Tensor:
        """The chances of the largest sizes, up to `chance` in all, and 0 for the others."""
        order = sizes.argsort(descending=True, stable=True)
        ordered = self.chances[order]
        room = (chance - (ordered.cumsum(0) - ordered)).relu()
        return torch.empty_like(ordered).index_copy_(0, order, torch.minimum(ordered, room))

    def is_unbounded(self, tolerance: float) -> bool:
        """Whether the payoff grows as fast as its outcomes get rare, as far out as paths went."""
        parts = self.chances * self.fine.abs()
        farthest = float(parts[self.weights < FARTHEST_WEIGHT].sum())
        far = float(parts[(self.weights >= FARTHEST_WEIGHT) & (self.weights < FAR_WEIGHT)].sum())
        return farthest > tolerance or farthest > STILL_GROWING * far > 0

    def unweighed(self, discovered: "Outcomes", tolerance: float) -> Iterator[Unweighed]:
        """The sizes of outcome that these or the scaled paths met, and whose chance these weighted
        paths do not give."""
        telling = LEAST_HITS + HITS_PER_MODE * self.modes.shape[1]
        for sign, top in self._bands(discovered, tolerance):
            parts = self._parts(sign * self.fine, top)
            if effective_count(parts) < WEIGHED_BY:
                found = sign * discovered.agreed
                is_met = found > top / SIZE_BAND
                most = max(top * discovered.chance_of(is_met), UNDERSTATED * float(parts.sum()))
                stands_apart = not (found[~is_met] > top / APART).any()
                yield Unweighed(top, most, stands_apart and int(is_met.sum()) < telling)

    def is_too_coarse(self, discovered: "Outcomes", tolerance: float, is_tilted: bool) -> bool:
        """Whether an outcome that matters would have a far other chance on finer grids than these.

        Few Euler steps put the upper tail of a product too far out, and the lower one too near. The
        distance to the upper one, in standard deviations, is extrapolated from the two grids.
        """
        borne = MISJUDGED if is_tilted else MISJUDGED_UNTILTED
        for sign, top in self._bands(discovered, tolerance):
            fine, coarse = (
                float(self._parts(sign * f, top).sum()) for f in (self.fine, self.coarse)
            )
            if not 0 < fine < top * TAIL_CHANCE:
                continue
            if coarse > MISJUDGED * fine > MISJUDGED * tolerance:
                return True
            if coarse < fine:
                distance = _distance(fine / top)
                closer = _distance(coarse / top) - distance if coarse else MOST_CLOSER
                limit = max(0.0, distance - EXTRAPOLATION * min(closer, MOST_CLOSER))
                if top * math.exp(-(limit**2) / 2) > max(tolerance, borne * fine):
                    return True
        return False

    def levelled_sizes(self, tolerance: float) -> Tensor:
        """The outcomes' sizes, raised where they are rare so that no band which may matter adds far
        less to the mean than the largest part does. A tilt that is fitted to these serves them all,
        though their chances change on finer grids."""
        values = self.fine if self.fine[self.chances > 0].any() else self.coarse
        sizes, floor = values.abs(), LEAST_PART * float(self.chances @ values.abs())
        for sign, top in self._bands(self, tolerance):
            in_band = (sign * values > top / SIZE_BAND) & (sign * values <= top)
            part = float(self.chances[in_band] @ sizes[in_band])
            if tolerance / MISJUDGED < part < floor:
                sizes[in_band] *= floor / part
        return sizes

    def _bands(self, discovered: "Outcomes", tolerance: float) -> Iterator[tuple[float, float]]:
        """The sign and the largest size of each group of outcomes that are about as large. Those
        that are common, or smaller than the tolerance, are left out."""
        for sign in (1.0, -1.0):
            sizes = sign * torch.cat([discovered.agreed, self.fine[self.weights > 0]])
            common = float((sign * self.fine[self.is_plain]).quantile(COMMON_QUANTILE))
            while len(sizes := sizes[sizes > max(tolerance, common)]):
                top = float(sizes.max())
                yield sign, top
                sizes = sizes[sizes <= top / SIZE_BAND]

    def _parts(self, sizes: Tensor, top: float) -> Tensor:
        """What each path with an outcome of about this size adds to the mean."""
        in_band = (sizes > top / SIZE_BAND) & (sizes <= top * SIZE_BAND)
        return self.chances[in_band] * sizes[in_band]

    def chance_of(self, is_met: Tensor) -> float:
        """A bound on the plain chance of an event, from how often these scaled paths met it.

        Of all events with a convex complement, a half-space gains least from scaling. Landau and
        Shepp, "On the supremum of a Gaussian process", Sankhya A, 1970.
        """
        if is_met[self.scale < 1].any():
            return 1.0  # it lies inwards, so the bound does not hold
        normal, bound = NormalDist(), 1.0
        for scale in self.scale[self.scale > 1].unique().tolist():
            met = is_met[self.scale == scale]
            frequency = (int(met.sum()) + UNSEEN) / len(met)
            if frequency < 0.5:
                bound = min(bound, math.erfc(-scale * normal.inv_cdf(frequency) / 2**0.5) / 2)
        return bound


def _distance(chance: float) -> float:
    """About how many standard deviations out an outcome of this chance lies."""
    return math.sqrt(-2 * math.log(max(chance, sys.float_info.min)))


def _columns(samples: Samples) -> tuple[Tensor, ...]:
    """The payoffs are NaN where a grid was unstable."""
    assert samples.weights is not None
    assert samples.modes is not None
    assert samples.component is not None
    fine = samples.fine.detach().double()
    coarse = fine if samples.coarse is None else samples.coarse.detach().double()
    if fine.ndim == 2:
        fine, coarse = fine[:, 0], coarse[:, 0]
    reach = torch.stack([end.detach().abs().amax(1) for end in samples.ends])
    usual = reach[0].nanmedian()
    is_stable = reach.amax(0) <= UNSTABLE_RATIO * (reach.amin(0) + usual)
    is_sound = is_stable & fine.isfinite() & coarse.isfinite()
    fine, coarse = (each.masked_fill(~is_sound, math.nan) for each in (fine, coarse))
    moves = (samples.ends[0] - samples.start[: len(fine)]).detach()[:, :MOST_WATCHED]
    return fine, coarse, samples.weights, samples.modes, moves, samples.component
