"""What the truth alone shows of a problem: its stiffness, its scale and whether it is regular."""

import functools

import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench, Convergence
from kolmoverify.auditing.roughness import Roughness
from kolmoverify.evidence import Verdict
from kolmoverify.simulation import Block, Sweep, Track

STEPS, PATHS, STOPS = 64, 64, 8
STIFF_LIMIT = 2**12
REGULARITY_PATHS = 2048
AT_REST = 1e-13  # a coordinate that moves by less than this share of itself is only rounded


def ladder(first: int, levels: int) -> list[int]:
    return [first * 2**level for level in range(levels)]


class Pilot:
    """`first` is the fewest steps worth trying, and `scale` how far each coordinate moves."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.first, ends = self._past_stiffness()
        self.centre = ends.median(0).values
        scale = (ends - bench.setup.x0).abs().mean(0)
        self.scale = torch.where(scale > AT_REST * self.centre.abs(), scale, 1 + self.centre.abs())

    @functools.cached_property
    def roughness(self) -> Roughness:
        stride, setup = self.first, self._bench.setup
        stretches = (each[0] for each in self._block([STOPS * stride], record=True).stretches())
        stops = [states[-(done + 1) % stride :: stride].clone() for done, states in stretches]
        return Roughness(setup.sde, setup.T, torch.cat(stops))

    def is_regular(self, seed: int, most: int) -> bool:
        """Whether the coefficients are continuous, and the reference solver has its order.

        Too few paths must not excuse a scheme, so they are multiplied by up to `most`.
        """
        if self.roughness.jumps:
            return False
        given = self._bench
        bench = Bench(given.problem, given.truth.scheme, given.setup.runtime)
        run = Convergence(bench, ladder(4 * self.first, 7), seed, truth=False, scale=self.scale)
        run.add(REGULARITY_PATHS)
        while True:
            verdict = run.strong("differences").judge(1.0).verdict
            if verdict is not Verdict.INCONCLUSIVE or run.paths >= REGULARITY_PATHS * most:
                return verdict is Verdict.HOLDS
            run.add(3 * run.paths)

    def _past_stiffness(self) -> tuple[int, Tensor]:
        """A stiff equation needs more steps than the default before errors fall at any rate."""
        steps = STEPS
        while True:
            fine, coarse = self._block([steps, steps // 8]).finish()
            move = (fine - self._bench.setup.x0).norm(dim=1).median()
            agree = (fine - coarse).norm(dim=1).median() <= move / 2
            if (agree and fine.isfinite().all()) or steps >= STIFF_LIMIT:
                return steps // 8, fine.nan_to_num(0.0, 0.0, 0.0)
            steps *= 2

    def _block(self, counts: list[int], *, record: bool = False) -> Block:
        setup, tracks = self._bench.setup, [Track(self._bench.truth, steps) for steps in counts]
        return next(Sweep(tracks, setup.x0, setup.T, seed=0).blocks(range(PATHS), record=record))
