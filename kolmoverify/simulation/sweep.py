"""The stepping loop: several schemes and step sizes on the same paths, streamed in blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.fusion import LANES
from kolmoverify.noise import BrownianPaths, Coarsener, Increments, Normals, shape_of
from kolmoverify.simulation.stepper import Carry, Stepper

# Entries of noise or state held at once. Memory depends on these and not on the job.
CHUNK_ENTRIES = {"cpu": 2**21, "cuda": 2**26}
# An eager step wants many paths per call; a fused one wants many steps.
EAGER_CHUNK_STEPS = 8
FUSED_CHUNK_STEPS = 64


class Track(NamedTuple):
    stepper: Stepper
    steps: int


class Stretch(NamedTuple):
    """states[k] is x after step `done + k + 1` of its track, with shape (paths, d)."""

    done: int
    states: Tensor


class Sweep:
    """Runs every track to time T on the same Brownian paths.

    x0 has one row for all paths, or one per path. Each step count must divide the largest.
    """

    def __init__(
        self, tracks: Sequence[Track], x0: Tensor, T: float, seed: int, stream: int = 0
    ) -> None:
        self.tracks, self.x0, self.seed, self.stream = tracks, x0, seed, stream
        self.span = T - tracks[0].stepper.t0
        self.finest = max(track.steps for track in tracks)
        self.noise_dim = tracks[0].stepper.sde.structure.noise_dim
        self.parents = _refinement_tree([track.steps for track in tracks])

    def needs(self, steps: int) -> set[str]:
        """The inputs that this grid must hold, for itself and the coarser ones."""
        return {n for track in self.tracks if track.steps <= steps for n in track.stepper.inputs}

    def blocks(self, paths: range) -> Iterator["Block"]:
        fused = [
            stepper.plan(self.span / steps, steps, len(paths)) for stepper, steps in self.tracks
        ]
        noise_width = sum(math.prod(shape_of(n, self.noise_dim)) for n in self.needs(self.finest))
        entries = CHUNK_ENTRIES[self.x0.device.type] // max(noise_width, self.x0.shape[1])
        least_steps = FUSED_CHUNK_STEPS if all(fused) else EAGER_CHUNK_STEPS
        size = max(1, entries // max(4, min(self.finest, least_steps)) // LANES) * LANES
        size = min(size, _padded(len(paths)))
        chunk_steps = 2 ** max(2, round(math.log2(max(1, entries // size))))
        normals = Normals(self.seed, self.x0.dtype, self.x0.device, paths_last=any(fused))
        brownian = BrownianPaths(normals, self.noise_dim, self.span / self.finest, self.stream)
        for offset in range(0, len(paths), size):
            block = paths[offset : offset + size]
            width = _padded(len(block)) if any(fused) else len(block)
            if len(self.x0) == 1:
                x = self.x0.expand(width, -1).clone()
            else:
                x = self.x0[(offset + torch.arange(width)).clamp(max=len(paths) - 1)]
            yield Block(self, brownian, block, x, chunk_steps)


class Block:
    """Some paths of a sweep. Run it with `stretches` or `finish`."""

    def __init__(
        self, sweep: Sweep, brownian: BrownianPaths, paths: range, x: Tensor, chunk_steps: int
    ) -> None:
        self.paths = paths
        self._sweep, self._brownian, self._chunk_steps = sweep, brownian, chunk_steps
        self._drawn = range(paths.start, paths.start + len(x))
        self.carries: list[Carry] = [track.stepper.start(x) for track in sweep.tracks]
        self.share_done = 0.0

    def stretches(self, *, record: bool = True) -> Iterator[dict[int, Stretch]]:
        """For each chunk of time, the steps that it completes, by the number of the track."""
        sweep = self._sweep
        done = [0] * len(sweep.tracks)
        for increments in self._increments():
            stretches = {}
            for number, (stepper, steps) in enumerate(sweep.tracks):
                if steps in increments:
                    self.carries[number], states = stepper.advance(
                        self.carries[number],
                        increments[steps],
                        sweep.span / steps,
                        done[number],
                        record=record,
                    )
                    done[number] += len(increments[steps]["dW"])
                    kept = states[:, : len(self.paths)]
                    stretches[number] = Stretch(done[number] - len(states), kept)
            yield stretches

    def finish(self) -> list[Tensor]:
        """The end points of each track."""
        for _ in self.stretches(record=False):
            pass
        return self.ends

    @property
    def ends(self) -> list[Tensor]:
        return [carry.x[: len(self.paths)] for carry in self.carries]

    def _increments(self) -> Iterator[dict[int, Increments]]:
        sweep, finest = self._sweep, self._sweep.finest
        coarseners = {steps: Coarsener(finer // steps) for steps, finer in sweep.parents.items()}
        needs = {steps: sweep.needs(steps) for steps in (finest, *sweep.parents)}
        for start in range(0, finest, self._chunk_steps):
            chunk = range(start, min(finest, start + self._chunk_steps))
            grids = {finest: self._brownian.increments(chunk, self._drawn, needs[finest] - {"dW"})}
            for steps, finer in sweep.parents.items():
                fine = {name: grids[finer][name] for name in needs[steps] if finer in grids}
                if fine and (coarse := coarseners[steps].push(fine)):
                    grids[steps] = coarse
            self.share_done = chunk.stop / finest
            yield grids


def _padded(paths: int) -> int:
    return -(-paths // LANES) * LANES


def _refinement_tree(counts: Sequence[int]) -> dict[int, int]:
    """For each grid but the finest, the grid that it is joined from, finest first.

    Grids in between keep every factor prime, so that long joins take few operations.
    """
    finest = max(counts)
    parents: dict[int, int] = {}
    for steps in sorted(set(counts), reverse=True):
        if finest % steps:
            raise InputError(
                f"steps={list(counts)}: {steps} does not divide {finest}. To share one Brownian "
                "path, each step count must divide the largest."
            )
        finer = min(count for count in (finest, *parents) if count % steps == 0)
        while finer > steps:
            ratio = finer // steps
            prime = next((p for p in range(2, math.isqrt(ratio) + 1) if ratio % p == 0), ratio)
            parents[finer // prime] = finer
            finer //= prime
    return parents
