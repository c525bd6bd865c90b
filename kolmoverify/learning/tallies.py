"""Multilevel means of the labels at a fixed set of points, refined round by round."""

import torch
from torch import Tensor

from kolmoverify.evidence import Moments
from kolmoverify.learning.labels import MOST_ENTRIES, Labels, NotFinite, Stream
from kolmoverify.multilevel import Level
from kolmoverify.ranks import ALONE

LEAST_SAMPLES = 2  # for a variance


class Tally:
    """`mean` and `m2` (squared deviations) have the axes (level, point), and `count` the level.

    `weights` add up to about 1, and make a sum over the points a mean over the box. All ranks add
    their samples, except in the pilot, which the first runs alone.
    """

    def __init__(
        self,
        labels: Labels,
        points: Tensor,
        levels: list[Level],
        stream: Stream,
        first_draw: int = 0,
    ) -> None:
        self.labels, self.points, self.levels, self.stream = labels, points, levels, stream
        self.weights = points.new_full((len(points),), 1 / len(points))
        self.mean = points.new_zeros(len(levels), len(points))
        self.m2 = torch.zeros_like(self.mean)
        self.count = torch.zeros(len(levels), dtype=torch.float64, device="cpu")
        self.draws, self._first_draw = torch.zeros((), dtype=torch.int64, device="cpu"), first_draw
        self._ranks = ALONE if stream == Stream.PILOT else labels.ranks

    @property
    def state(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "m2": self.m2, "count": self.count, "draws": self.draws}

    @property
    def is_complete(self) -> bool:
        return bool((self.count > 0).all())

    @property
    def variance(self) -> Tensor:
        """Of one sample."""
        return self.m2 / (self.count - 1).to(self.m2)[:, None]

    @property
    def noise(self) -> Tensor:
        """The variance of each entry of `mean`."""
        return self.variance / self.count.to(self.m2)[:, None]

    @property
    def work(self) -> float:
        return float(self.count @ self._costs) * len(self.points)

    @property
    def _costs(self) -> Tensor:
        return self.count.new_tensor([self.labels.work(level) for level in self.levels])

    def extend(self, level: Level) -> None:
        """Add a level, without samples yet."""
        self.levels = [*self.levels, level]
        self.mean, self.m2, self.count = (
            torch.cat([each, torch.zeros_like(each[:1])])
            for each in (self.mean, self.m2, self.count)
        )

    def refine(self, work: float) -> None:
        """One round: on a level without samples, or else where it takes the most variance away."""
        if self.is_complete:
            gains = (self.noise @ self.weights).cpu() / (self.count * self._costs)
            self.add(int(gains.argmax()), work)
        else:
            self.add(int(self.count.argmin()), work)

    def add(self, number: int, work: float) -> None:
        level = self.levels[number]
        wanted = max(LEAST_SAMPLES, int(work / (self.labels.work(level) * len(self.points))))
        most = max(LEAST_SAMPLES, MOST_ENTRIES // self.points.numel())
        draws = -(-wanted // most)
        for _ in range(draws):
            self._draw(number, max(LEAST_SAMPLES, wanted // draws))

    def _draw(self, number: int, samples: int) -> None:
        level, draw = self.levels[number], self._first_draw + int(self.draws)
        about = f"draw {draw} of {samples} samples on {level}"
        with self._ranks.failing_together(NotFinite, about):
            values = self.labels.values(self.points, level, samples, self.stream, draw)
            drawn = Moments.along(values)
            own = torch.stack([drawn.mean, drawn.m2]).cpu()
            if not own.square().isfinite().all():
                self.labels.require_finite(values, self.points, level)
                size = float(values.abs().max()) * self.labels.sampling.unit
                raise NotFinite(
                    f"a label with {len(level.fine)} steps is {size:.2g}, too far above the usual "
                    "ones to be averaged: cap the payoff, or choose a stabler scheme"
                )
        total = Moments(int(self.count[number]), self.mean[number], self.m2[number])
        for part in self._ranks.gather(own, about):
            total += Moments(samples, *part.to(self.mean.device))
        self.mean[number], self.m2[number], self.count[number] = total.mean, total.m2, total.count
        self.draws += 1
