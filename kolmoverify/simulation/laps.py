"""Add up a function of many short runs without leaving the kernel.

A path of a few steps costs less than writing its end to memory and reading it back. So each path
of the kernel runs the grid for many laps in a row. After a lap it updates its totals and returns to
the start, while its noise goes on, which also uses every normal of a group.
"""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.fusion import LANES, Routine, Unsupported, padded, trace
from kolmoverify.simulation.rehearsal import agree, brief_timetable, carries_after
from kolmoverify.simulation.routes import CompiledRoute, Underway
from kolmoverify.simulation.routing import block_sizes
from kolmoverify.simulation.stepper import Carry
from kolmoverify.simulation.sweep import Sweep, pieces, starting_rows
from kolmoverify.simulation.timetable import Clock, Timetable

Update = Callable[[Tensor, Sequence[Carry]], Tensor]
"""(totals, each track's carry at the end of a lap) -> the new totals, in float64 (paths, count)."""

logger = logging.getLogger("kolmoverify")


class Laps:
    """Serves sweeps from one start, which all have the same steppers on the same tracks."""

    def __init__(self, update: Update, count: int) -> None:
        self._update, self._count = update, count
        self._routine: Routine | None = None
        self._has_failed = False

    def route(self, sweep: Sweep, paths: int) -> CompiledRoute | None:
        """For this many paths in all. None unless every step and the update can be compiled."""
        plain = sweep.route(paths)
        is_whole = isinstance(plain, CompiledRoute) and len(plain.compiled) == len(sweep.tracks)
        if self._has_failed or not is_whole:
            return None
        assert isinstance(plain, CompiledRoute)
        try:
            routine = self._routine or self._trace(plain)
            route = plain.with_laps(routine, self._count)
            if self._routine is None:
                self._rehearse(plain, route)
        except Unsupported as reason:
            logger.info("The payoff is not compiled: %s", reason)
            self._has_failed = True
            return None
        self._routine = routine
        return route

    def totals(
        self, route: CompiledRoute, x0: Tensor, paths: range, laps: int, first: Tensor
    ) -> Iterator[Tensor]:
        """For each block of the paths, their totals after so many laps from the `first` totals."""
        course = route.course
        table = _repeated(course.timetable(range(len(course.finest))), laps)
        most_paths = block_sizes(route, x0, len(paths))[0] // self._count
        for block in pieces(paths, padded(most_paths)):
            x = starting_rows(x0, 0, len(block), padded(len(block)))
            carries = [stepper.start(x) for stepper in course.steppers]
            underway = Underway(range(block.start, block.start + len(x)), carries)
            underway.totals = first.expand(len(x), -1)
            route.take(table, underway)
            yield underway.totals[: len(block)]

    def _examples(self, route: CompiledRoute) -> tuple[Tensor, list[Carry]]:
        carries = [stepper.example_carry for stepper in route.course.steppers]
        return carries[0].x.new_zeros(LANES, self._count, dtype=torch.float64), carries

    def _trace(self, route: CompiledRoute) -> Routine:
        totals, carries = self._examples(route)

        def update(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
            return [self._update(buffers[0], trees.with_leaves(carries, buffers[1:]))]

        return trace(update, (), [totals, *trees.leaves(carries)], roots=self._update)

    def _rehearse(self, plain: CompiledRoute, route: CompiledRoute) -> None:
        """One lap of long steps, which spreads the ends as widely as those of real paths."""
        totals, carries = self._examples(route)
        grid = route.course.finest
        table = brief_timetable(
            route.course, grid.t0, stretch=(grid.T - grid.t0) / grid.longest / 2
        )
        underway = Underway(range(LANES), list(carries), totals=totals)
        route.take(_repeated(table, 1), underway)
        assert underway.totals is not None
        if not agree(
            totals, self._update(totals, carries_after(plain, table, carries)), underway.totals
        ):
            raise Unsupported("it gives other results when it is run again")


def _repeated(table: Timetable, laps: int) -> Timetable:
    steps = range(laps * len(table.steps))
    clocks = tuple(Clock(*(np.tile(column, laps) for column in clock)) for clock in table.clocks)
    return Timetable(steps, clocks, table.keepings, lap_steps=len(table.steps))
