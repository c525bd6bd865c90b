"""Some paths of a sweep, on their way from the first time to the last."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from kolmoverify.noise import Normals
from kolmoverify.simulation.routes import CompiledRoute, EagerRoute, Underway
from kolmoverify.simulation.stepper import Carry
from kolmoverify.simulation.timetable import NO_SLOT, Timetable

Route = CompiledRoute | EagerRoute


class Stretch(NamedTuple):
    """states[k], of shape (paths, d), is the track's kept state number `done + k`, from 0. If all
    are kept, that is x after step `done + k + 1`."""

    done: int
    states: Tensor


class Block:
    """Run it with `stretches` or `finish`. `start` and the `carries` may have more rows than there
    are `paths`, since a kernel takes whole vectors of them."""

    def __init__(
        self, route: Route, paths: range, start: Tensor, carries: list[Carry], chunk_steps: int
    ) -> None:
        self.paths, self.start, self.share_done = paths, start, 0.0
        self._route, self._chunk_steps = route, chunk_steps
        self._underway = Underway(range(paths.start, paths.start + len(start)), carries)

    @property
    def carries(self) -> list[Carry]:
        return self._underway.carries

    @carries.setter
    def carries(self, carries: list[Carry]) -> None:
        self._underway.carries = carries

    @property
    def normals(self) -> Normals:
        """The table that its noise comes from, read in the quickest way that is known to work."""
        normals = self._route.brownian.normals
        return replace(normals, compiled=True) if self._route.compiled else normals

    @property
    def ends(self) -> list[Tensor]:
        return [carry.x[: len(self.paths)] for carry in self.carries]

    def stretches(self) -> Iterator[dict[int, Stretch]]:
        """For each chunk of time, the states that it keeps, by the number of the track."""
        steps = range(len(self._route.course.finest))
        for first in steps[:: self._chunk_steps]:
            chunk = steps[first : first + self._chunk_steps]
            stretches = self.follow(self._route.course.timetable(chunk))
            self.share_done = chunk.stop / len(steps)
            yield stretches

    def finish(self) -> list[Tensor]:
        """The end points of each track."""
        for _ in self.stretches():
            pass
        return self.ends

    def follow(self, table: Timetable) -> dict[int, Stretch]:
        course = self._route.course
        increments, kept = self._route.take(table, self._underway)
        for track, (stepper, grid) in enumerate(zip(course.steppers, course.grid_of, strict=True)):
            if track not in self._route.compiled and increments.get(grid):
                clock, is_kept = table.clocks[grid], table.keepings[track].slot != NO_SLOT
                steps = (column[clock.ends] for column in (clock.t, clock.h, is_kept))
                self.carries[track], kept[track] = stepper.advance(
                    self.carries[track], increments[grid], *steps
                )
        return {
            track: Stretch(table.keepings[track].earlier, states[:, : len(self.paths)])
            for track, states in kept.items()
            if len(states)
        }
