"""The stepping loop: several schemes and step sizes on the same paths, streamed in blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.noise import (
    MAX_NORMALS_PER_PATH,
    BrownianPaths,
    Coarsener,
    Increments,
    Normals,
    join,
    shape_of,
)
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.layout import lay_out
from kolmoverify.simulation.stepper import Carry, Stepper

# glibc hands large freed blocks back to the system, and every chunk would fault its pages in again.
# Freeing one block of this size raises that threshold above our chunks.
torch.empty(31 * 2**20, dtype=torch.uint8)


class Track(NamedTuple):
    stepper: Stepper
    steps: Any
    """A count of equal steps, or a `Grid`."""


class Stretch(NamedTuple):
    """states[k] is x after step `done + k + 1` of its track, with shape (paths, d)."""

    done: int
    states: Tensor


class _Chunking(NamedTuple):
    brownian: BrownianPaths
    steps: int
    fed: bool
    record: bool


class Sweep:
    """Runs every track to time T on the same Brownian paths.

    x0 has one row for all paths, or one per path. Each step count must divide the largest.
    """

    def __init__(
        self, tracks: Sequence[Track], x0: Tensor, T: float, seed: int, stream: int = 0
    ) -> None:
        t0, self.runtime = tracks[0].stepper.t0, tracks[0].stepper.runtime
        self.grids = [n if isinstance(n, Grid) else Grid.uniform(t0, T, n) for _, n in tracks]
        self.is_even = all(len(grid.counts) == 1 for grid in self.grids)
        tracks = [Track(track.stepper, len(g)) for track, g in zip(tracks, self.grids, strict=True)]
        self.tracks, self.x0, self.seed, self.stream = tracks, x0, seed, stream
        self.span = T - tracks[0].stepper.t0
        self.finest = max(track.steps for track in tracks)
        self.noise_dim = tracks[0].stepper.sde.structure.noise_dim
        self.parents = _refinement_tree([track.steps for track in tracks]) if self.is_even else {}

    def needs(self, steps: int) -> set[str]:
        """The inputs that this grid must hold, for itself and the coarser ones."""
        return {n for track in self.tracks if track.steps <= steps for n in track.stepper.inputs}

    def name(self, paths: range) -> str:
        """Tells whether ranks are on the same job."""
        steps = [track.steps for track in self.tracks]
        return f"seed {self.seed}, stream {self.stream}, steps {steps}, paths {paths}"

    def blocks(
        self, paths: range, *, record: bool = False, shared: bool = False
    ) -> Iterator["Block"]:
        """With `record`, the blocks give x after every step and not only after each chunk. With
        `shared`, they hold only this rank's share of the paths."""
        ranks = self.runtime.ranks
        noise_width = sum(math.prod(shape_of(n, self.noise_dim)) for n in self.needs(self.finest))
        layout = lay_out(self, noise_width, len(paths), ranks.count if shared else 1, record)
        if noise_width * self.finest > MAX_NORMALS_PER_PATH:
            raise InputError(f"steps={self.finest:,} needs over 2^34 normals per path: take fewer.")
        normals = Normals(self.seed, self.x0.dtype, self.x0.device)
        brownian = BrownianPaths(normals, self.noise_dim, self.span / self.finest, self.stream)
        own = ranks.share(paths) if shared else paths
        for offset in range(0, len(own), layout.paths):
            block = own[offset : offset + layout.paths]
            width = -(-len(block) // layout.multiple) * layout.multiple
            if len(self.x0) == 1:
                x = self.x0.expand(width, -1).clone()
            else:
                x = self.x0[block.start - paths.start : block.stop - paths.start]
                if width > len(block):
                    x = torch.cat([x, x[-1:].expand(width - len(block), -1)])
            yield Block(self, block, x, _Chunking(brownian, layout.steps, layout.fed, record))


class Block:
    """Some paths of a sweep. Run it with `stretches` or `finish`."""

    def __init__(self, sweep: Sweep, paths: range, x: Tensor, chunking: _Chunking) -> None:
        self.paths, self.start, self._sweep, self._chunking = paths, x, sweep, chunking
        self._drawn = range(paths.start, paths.start + len(x))
        self.carries: list[Carry] = [track.stepper.start(x) for track in sweep.tracks]
        self.share_done = 0.0

    def stretches(self) -> Iterator[dict[int, Stretch]]:
        """For each chunk of time, the steps that it completes, by the number of the track."""
        sweep = self._sweep
        if not sweep.is_even:
            yield from self._uneven_stretches()
            return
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
                        record=self._chunking.record,
                    )
                    done[number] += len(increments[steps]["dW"])
                    kept = states[:, : len(self.paths)]
                    stretches[number] = Stretch(done[number] - len(states), kept)
            yield stretches

    def _uneven_stretches(self) -> Iterator[dict[int, Stretch]]:
        sweep, finest = self._sweep, max(self._sweep.grids, key=len)
        ends = [finest.nearest(g.elapsed(np.arange(1, len(g) + 1))).tolist() for g in sweep.grids]
        clocks = [(g.times().tolist(), g.sizes_of().tolist()) for g in sweep.grids]
        done, held = [0] * len(ends), [({}, 0.0)] * len(ends)  # type: ignore[var-annotated]
        normals, needs = self._chunking.brownian.normals, sweep.needs(sweep.finest) - {"dW"}
        for k, h in enumerate(finest.sizes_of().tolist()):
            brownian = BrownianPaths(normals, sweep.noise_dim, h, sweep.stream)
            fine, stretches = brownian.increments(range(k, k + 1), self._drawn, needs), {}
            for number, (stepper, _) in enumerate(sweep.tracks):
                part, time = held[number]
                held[number] = (join(part, fine, time / (time + h)) if time else fine, time + h)
                if ends[number][done[number]] == k + 1:
                    t, size = (clock[done[number]] for clock in clocks[number])
                    self.carries[number], states = stepper.advance(
                        self.carries[number], held[number][0], size, 0, record=False, t0=t
                    )
                    stretches[number] = Stretch(done[number], states[:, : len(self.paths)])
                    done[number], held[number] = done[number] + 1, ({}, 0.0)
            self.share_done = (k + 1) / len(finest)
            yield stretches

    def finish(self) -> list[Tensor]:
        """The end points of each track."""
        for _ in self.stretches():
            pass
        return self.ends

    @property
    def ends(self) -> list[Tensor]:
        return [carry.x[: len(self.paths)] for carry in self.carries]

    def _increments(self) -> Iterator[dict[int, Increments]]:
        sweep, finest = self._sweep, self._sweep.finest
        brownian, chunk_steps, fed, _ = self._chunking
        coarseners = {steps: Coarsener(finer // steps) for steps, finer in sweep.parents.items()}
        needs = {steps: sweep.needs(steps) for steps in (finest, *sweep.parents)}
        for start in range(0, finest, chunk_steps):
            chunk = range(start, min(finest, start + chunk_steps))
            grids: dict[int, Any] = {
                finest: {"dW": brownian.feed(chunk, self._drawn)}
                if fed
                else brownian.increments(chunk, self._drawn, needs[finest] - {"dW"})
            }
            for steps, finer in sweep.parents.items():
                fine = {name: grids[finer][name] for name in needs[steps] if finer in grids}
                if fine and (coarse := coarseners[steps].push(fine)):
                    grids[steps] = coarse
            self.share_done = chunk.stop / finest
            yield grids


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
