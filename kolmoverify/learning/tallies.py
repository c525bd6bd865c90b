"""Multilevel means of the labels at a fixed set of points, refined round by round."""

import torch
from torch import Tensor

from kolmoverify.learning.labels import MOST_ENTRIES, Labels, Level, NotFinite, Stream

ROUND_WORK = 8e6


class Tally:
    """`mean` and `m2` (squared deviations) have the axes (level, point), and `count` the level."""

    def __init__(
        self,
        labels: Labels,
        points: Tensor,
        levels: list[Level],
        stream: Stream,
        first_draw: int = 0,
    ) -> None:
        self.labels, self.points, self.levels, self.stream = labels, points, levels, stream
        self.mean = points.new_zeros(len(levels), len(points))
        self.m2, self.count = torch.zeros_like(self.mean), points.new_zeros(len(levels))
        self.draws, self._first_draw = torch.zeros((), dtype=torch.int64), first_draw

    @property
    def state(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "m2": self.m2, "count": self.count, "draws": self.draws}

    @property
    def is_complete(self) -> bool:
        return bool((self.count > 0).all())

    @property
    def variance(self) -> Tensor:
        """Of one sample."""
        return self.m2 / (self.count[:, None] - 1)

    @property
    def noise(self) -> Tensor:
        """The variance of each entry of `mean`."""
        return self.variance / self.count[:, None]

    @property
    def work(self) -> float:
        return float(self.count @ self._costs) * len(self.points)

    @property
    def _costs(self) -> Tensor:
        return self.count.new_tensor([self.labels.work(level) for level in self.levels])

    def refine(self, work: float = ROUND_WORK) -> None:
        """One round, on the level where it takes the most variance away for its cost."""
        gains = torch.where(
            self.count > 0, self.noise.mean(1) / (self.count * self._costs), torch.inf
        )
        self.add(int(gains.argmax()), work)

    def add(self, number: int, work: float) -> None:
        level = self.levels[number]
        wanted = max(2, int(work / (self.labels.work(level) * len(self.points))))
        rounds = -(-wanted * self.points.numel() // MOST_ENTRIES)
        for _ in range(min(rounds, wanted // 2)):
            samples = max(2, wanted // rounds)
            draw = self._first_draw + int(self.draws)
            about = f"draw {draw} of {samples} samples on {level}"
            with self.labels.ranks.failing_together(NotFinite, about):
                values = self.labels.values(self.points, level, samples, self.stream, draw)
                self.labels.require_finite(values, self.points, level)
            parts = self.labels.ranks.gather(
                torch.stack(torch.var_mean(values, 1, correction=0)).cpu(), about
            )
            for part in parts[:1] if self.stream == Stream.PILOT else parts:
                variance, mean = part.to(self.mean.device)
                gap, before = mean - self.mean[number], self.count[number].item()
                self.mean[number] += gap * (samples / (before + samples))
                self.m2[number] += samples * (variance + gap**2 * (before / (before + samples)))
                self.count[number] += samples
            self.draws += 1
