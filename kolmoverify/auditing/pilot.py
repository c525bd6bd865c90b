"""What the truth alone shows of a problem: its stiffness, its scale and where its paths go."""

import functools

import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.roughness import Roughness
from kolmoverify.simulation import Block, Sweep, Track

PATHS, STOPS = 64, 8
FEWEST_STEPS, MOST_STIFF_STEPS = 8, 512
FINER = 8  # the steps that a coarse path is compared with are this many times smaller
AT_REST = 1e-13  # a coordinate that moves by less than this share of itself is only rounded


def ladder(first: int, levels: int) -> list[int]:
    return [first * 2**level for level in range(levels)]


class Pilot:
    """`first` is the fewest steps worth trying, and `scale` is each coordinate's mean move from
    the start to the end."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.first, ends = self._past_stiffness()
        self.centre = ends.median(0).values
        scale = (ends - bench.setup.x0).abs().mean(0)
        self.scale = torch.where(scale > AT_REST * self.centre.abs(), scale, 1 + self.centre.abs())

    @functools.cached_property
    def stops(self) -> Tensor:
        """Where paths are at equal steps of which the last ends at T: (STOPS, PATHS, d)."""
        stride = self.first
        stretches = (each[0] for each in self._block([STOPS * stride], record=True).stretches())
        stops = [states[-(done + 1) % stride :: stride].clone() for done, states in stretches]
        return torch.cat(stops)

    @functools.cached_property
    def roughness(self) -> Roughness:
        return Roughness(self._bench.setup, self.stops)

    def probes(self, x: Tensor) -> Tensor:
        """Test functions for the law, smooth and bounded since heavy tails break error bars:
        (paths, d) -> (functions, paths)."""
        z = ((x - self.centre) / self.scale).T
        pairs = [(z + z.roll(1, 0)).cos()] if len(z) > 1 else []
        return torch.cat([z.sin(), z.cos(), *pairs])

    def _past_stiffness(self) -> tuple[int, Tensor]:
        """Errors fall at no rate until the steps resolve both the stiffness and the time."""
        setup, steps = self._bench.setup, FEWEST_STEPS
        # A slope is read from 4 times the first count on, which then resolves the time twice over.
        while 2 * steps < setup.sde.structure.least_steps:
            steps *= 2
        while True:
            fine, coarse = self._block([FINER * steps, steps]).finish()
            move = (fine - setup.x0).norm(dim=1).median()
            agree = (fine - coarse).norm(dim=1).median() <= move / 2
            if (agree and fine.isfinite().all()) or steps >= MOST_STIFF_STEPS:
                return steps, fine.nan_to_num(0.0, 0.0, 0.0)
            steps *= 2

    def _block(self, counts: list[int], *, record: bool = False) -> Block:
        setup, tracks = self._bench.setup, [Track(self._bench.truth, steps) for steps in counts]
        return next(Sweep(tracks, setup.x0, setup.T, seed=0).blocks(range(PATHS), record=record))
