"""The stepping loop: several schemes and step sizes on the same paths, streamed in blocks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.noise import MAX_NORMALS_PER_PATH, PATHS_PER_WORD, BrownianPaths, Normals
from kolmoverify.simulation.block import Block, Route
from kolmoverify.simulation.course import Course, Track
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.routing import block_sizes, choose_route


class Sweep:
    """Runs every track to time T on the same Brownian paths.

    x0 has one row for all paths, or one per path. Each track's grid must be part of the finest.
    """

    def __init__(
        self, tracks: Sequence[Track], x0: Tensor, T: float, seed: int, stream: int = 0
    ) -> None:
        self.tracks, self.x0, self.seed, self.stream = tracks, x0, seed, stream
        t0, self.runtime = tracks[0].stepper.t0, tracks[0].stepper.runtime
        self.grids = [
            track.steps if isinstance(track.steps, Grid) else Grid.uniform(t0, T, track.steps)
            for track in tracks
        ]
        self.span, self.finest = T - t0, max(map(len, self.grids))

    def name(self, paths: range) -> str:
        """Tells whether ranks are on the same job."""
        steps = [len(grid) for grid in self.grids]
        return f"seed {self.seed}, stream {self.stream}, steps {steps}, paths {paths}"

    def route(self, paths: int, *, record: bool = False) -> Route:
        """For a job of this many paths, over all ranks."""
        keep = [
            range(1, len(grid) + 1) if record else track.keep
            for track, grid in zip(self.tracks, self.grids, strict=True)
        ]
        course = Course([track.stepper for track in self.tracks], self.grids, keep)
        if course.normals_per_step * self.finest > MAX_NORMALS_PER_PATH:
            raise InputError(f"steps={self.finest:,} needs over 2^34 normals per path: take fewer.")
        normals = Normals(self.seed, self.x0.dtype, self.runtime)
        return choose_route(course, BrownianPaths(normals, course.noise_dim, self.stream), paths)

    def blocks(
        self, paths: range, *, record: bool = False, shared: bool = False
    ) -> Iterator[Block]:
        """With `record`, every track keeps x after each of its steps. With `shared`, the blocks
        hold only this rank's share of the paths."""
        route = self.route(len(paths), record=record)
        own = self.runtime.ranks.share(paths) if shared else paths
        most_paths, chunk_steps = block_sizes(route, self.x0, max(1, len(own)))
        for block in pieces(own, most_paths):
            x = starting_rows(
                self.x0, block.start - paths.start, len(block), route.width(len(block))
            )
            carries = [each.start(x) for each in route.course.steppers]
            yield Block(route, block, x, carries, chunk_steps)


def starting_rows(x0: Tensor, first: int, count: int, width: int) -> Tensor:
    """The rows of x0 for `count` paths, with the last repeated up to `width`."""
    if len(x0) == 1:
        return x0.expand(width, -1).clone()
    x = x0[first : first + count]
    return x if width == count else torch.cat([x, x[-1:].expand(width - count, -1)])


def pieces(paths: range, most: int) -> Iterator[range]:
    """Each lies within one value of the high word of the paths' numbers."""
    while paths:
        count = min(most, PATHS_PER_WORD - paths.start % PATHS_PER_WORD)
        yield paths[:count]
        paths = paths[count:]
