"""The moments of a level's term over very many short paths, summed inside the kernel."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.evidence import Moments
from kolmoverify.multilevel.levels import Level
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.simulation import Carry
from kolmoverify.simulation.laps import Laps

LEAST_SAMPLES = 2**19  # with fewer, compiling the payoff takes longer than it saves
STEPS_PER_PATH, LEAST_LAPS = 256, 8  # of the kernel, over all its laps
POWERS = 4


class Summed(NamedTuple):
    """`blown_up` is a lower bound on the samples that were not finite."""

    moments: Moments
    blown_up: int


class PowerSums:
    """Each path of the kernel holds a centre, and sums the powers of its terms less that centre."""

    def __init__(self, sampler: LevelSampler) -> None:
        self._sampler = sampler
        self._laps = {grids: Laps(self._update, 1 + POWERS) for grids in (1, 2)}

    def takes(self, level: Level, samples: int) -> int:
        """How many of so many samples it is to draw: none, or all but a few."""
        laps = STEPS_PER_PATH // len(level.fine)
        if samples < LEAST_SAMPLES or laps < LEAST_LAPS or not self._sampler.is_plain:
            return 0
        route = self._laps[len(level.grids)].route(self._sampler.sweep(level, 0), samples)
        return samples // laps * laps if route else 0

    def draw(self, level: Level, samples: range, stream: int, centre: float) -> Iterator[Summed]:
        """This rank's share. It uses the noise of the first few of these path numbers only."""
        if not samples:
            return
        setup, runner = self._sampler.setup, self._laps[len(level.grids)]
        laps = STEPS_PER_PATH // len(level.fine)
        route = runner.route(self._sampler.sweep(level, stream), len(samples))
        assert route is not None
        paths = setup.runtime.ranks.share(samples[: len(samples) // laps])
        first = setup.x0.new_tensor([centre, *[0.0] * POWERS], dtype=torch.float64)
        for totals in runner.totals(route, setup.x0, paths, laps, first):
            count, sums = laps * len(totals), totals[:, 1:].sum(0).tolist()
            blown_up = int((~totals[:, 1].isfinite()).sum())
            yield Summed(Moments.from_sums(count, centre, sums), blown_up)

    def _update(self, totals: Tensor, carries: Sequence[Carry]) -> Tensor:
        fine, *coarse = map(self._sampler.value, carries)
        term = fine - coarse[0] if coarse else fine
        deviation = term.double() - totals[:, 0]
        square = deviation * deviation
        powers = torch.stack([deviation, square, square * deviation, square * square], dim=1)
        return torch.cat([totals[:, :1], totals[:, 1:] + powers], dim=1)
