"""The two ways to take a block of paths through a timetable: by one kernel, or step by step.

Each route moves the tracks that it has compiled, and gives the increments that the others need.
"""

import copy
import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.fusion import KINDS, Routine, kernel_for, padded
from kolmoverify.noise import (
    GROUP,
    NODES_PER_NORMAL,
    PATHS_PER_WORD,
    SOURCES,
    BrownianPaths,
    Increments,
    join_steps,
    shape_of,
)
from kolmoverify.simulation.course import Course
from kolmoverify.simulation.programs import GridOutline, Outline, TrackOutline, program_for
from kolmoverify.simulation.stepper import Carry
from kolmoverify.simulation.timetable import Timetable


@dataclass
class Underway:
    """A block's paths, their carry on each track, and each coarser grid's unfinished step.
    Paths that run laps also have `totals`."""

    paths: range
    carries: list[Carry]
    unfinished: dict[int, Increments] = field(default_factory=dict)
    totals: Tensor | None = None


class Taken(NamedTuple):
    """By grid, the `increments` of its steps that ended. By compiled track, the states `kept`.
    All have the leading axes (steps, paths)."""

    increments: dict[int, Increments]
    kept: dict[int, Tensor]


class EagerRoute:
    def __init__(self, course: Course, brownian: BrownianPaths) -> None:
        self.course, self.brownian = course, brownian
        self.compiled: list[int] = []

    def width(self, paths: int) -> int:
        """The rows that a block of this many paths needs."""
        return paths

    def take(self, table: Timetable, underway: Underway) -> Taken:
        course, clocks = self.course, table.clocks
        finest = self.brownian.increments(table.steps, clocks[0].h, underway.paths, course.needs[0])
        increments = {0: finest}
        for grid, parent in enumerate(course.nesting.parents):
            if parent is not None and increments.get(parent):
                fine = {name: increments[parent][name] for name in course.needs[grid]}
                arrives, clock = clocks[parent].ends, clocks[grid]
                underway.unfinished[grid], increments[grid] = join_steps(
                    underway.unfinished.get(grid, {}),
                    fine,
                    clock.share[arrives].tolist(),
                    clock.ends[arrives].tolist(),
                )
        return Taken(increments, {})


class CompiledRoute:
    """`routines` has the step of each track that is compiled. Raises `Unsupported` if the device
    cannot run them. `work` is about how many nodes one path evaluates per finest step."""

    def __init__(
        self, course: Course, brownian: BrownianPaths, routines: Mapping[int, Routine]
    ) -> None:
        self.course, self.brownian, self.compiled = course, brownian, list(routines)
        self.outline = outline_of(course, self.compiled, brownian.normals.dtype)
        self._steps = list(routines.values())
        self._load(self._steps)
        stepping = sum(len(r.nodes) * len(course.grid(track)) for track, r in routines.items())
        self.work = NODES_PER_NORMAL * course.normals_per_step + stepping / len(course.finest)

    def with_laps(self, update: Routine, totals: int) -> "CompiledRoute":
        """`update` has so many totals as its first buffer, and then every track's carry."""
        route = copy.copy(self)
        route.outline = self.outline._replace(totals=totals)
        route._load([*self._steps, update])
        return route

    def _load(self, routines: list[Routine]) -> None:
        self._program = program_for(self.outline)
        everything = [*routines, *self._program.helpers]
        self._kernel = kernel_for(self._program.program, everything, self.course.runtime)

    def width(self, paths: int) -> int:
        return padded(paths)

    def take(self, table: Timetable, underway: Underway) -> Taken:
        """Every array of the kernel has paths as its last axis."""
        course, paths = self.course, len(underway.paths)
        like = torch.empty(0, dtype=self.outline.dtype, device=course.runtime.device)
        arrays: dict[Hashable, Tensor] = {}

        def result(name: Hashable, *shape: int, like: Tensor = like) -> Tensor:
            arrays[name] = like.new_empty(*shape, paths)
            return arrays[name]

        taken = Taken({}, {})
        for number, track in enumerate(self.compiled):
            carry, leaves = underway.carries[track], []
            for leaf, tensor in enumerate(trees.leaves(carry)):
                arrays["from", number, leaf] = _paths_last(tensor)
                moved = result(("to", number, leaf), *tensor.shape[1:], like=tensor)
                leaves.append(moved.movedim(-1, 0))
            underway.carries[track] = trees.with_leaves(carry, leaves)
            if course.keep[track]:
                states = result(("kept", number), table.keepings[track].now, carry.x.shape[1])
                taken.kept[track] = states.mT
        for grid, outline in enumerate(self.outline.grids):
            ends = table.clocks[grid].ends
            shapes = {name: shape_of(name, course.noise_dim) for name in outline.needs}
            for name, held in underway.unfinished.pop(grid, {}).items():
                arrays["unfinished from", grid, name] = _paths_last(held)
            if not ends[-1]:
                underway.unfinished[grid] = {
                    name: result(("unfinished to", grid, name), *shape).movedim(-1, 0)
                    for name, shape in shapes.items()
                }
            if outline.emitted and ends.any():
                taken.increments[grid] = {
                    name: result(("emitted", grid, name), int(ends.sum()), *shapes[name]).movedim(
                        -1, 1
                    )
                    for name in outline.emitted
                }
        if underway.totals is not None:
            arrays["totals from"] = _paths_last(underway.totals)
            underway.totals = result("totals to", self.outline.totals, like=underway.totals).T
        columns = self._program.columns
        arrays["timetable"] = _as_array(table, columns, tuple(self.compiled), like.device)
        words = self._numbers(table.steps, underway.paths)
        words |= {name: array.data_ptr() for name, array in arrays.items()}
        # An array that this launch has no use for is at the address 0.
        arguments = [words.get(name, 0) for name in self._program.arguments]
        self._kernel(paths, arguments, self.work * len(table.steps))
        return taken

    def _numbers(self, steps: range, paths: range) -> dict[Hashable, int]:
        low_key, high_key = self.brownian.normals.key
        numbers: dict[Hashable, int] = {
            "steps": len(steps),
            "columns": len(self._program.columns),
            "first path": paths.start,
            "high word": paths.start // PATHS_PER_WORD,
            "low key": low_key,
            "high key": high_key,
        }
        assert steps.start % GROUP == 0, "a launch starts with a new group of normals"
        for source in self.course.sources:
            width = math.prod(shape_of(source, self.course.noise_dim))
            numbers["first group", source] = steps.start * width // GROUP
            numbers["stream", source] = self.brownian.stream_of(source)
        return numbers


def outline_of(course: Course, compiled: list[int], dtype: torch.dtype) -> Outline:
    eager = [track for track in range(len(course.steppers)) if track not in compiled]
    grids = []
    for number, (parent, needs) in enumerate(
        zip(course.nesting.parents, course.needs, strict=True)
    ):
        readers = [course.steppers[track] for track in eager if course.grid_of[track] == number]
        emitted = tuple(name for name in needs if any(name in each.inputs for each in readers))
        grids.append(GridOutline(parent, needs, emitted))
    tracks = []
    for track in compiled:
        stepper = course.steppers[track]
        leaves = trees.leaves(stepper.example_carry)
        carry = tuple((math.prod(leaf.shape[1:]), KINDS[leaf.dtype]) for leaf in leaves)
        tracks.append(
            TrackOutline(course.grid_of[track], stepper.inputs, carry, bool(course.keep[track]))
        )
    return Outline(dtype, course.noise_dim, tuple(grids), tuple(tracks))


def _paths_last(tensor: Tensor) -> Tensor:
    # With a further axis, since torch copies a transposed matrix in a way that is far slower.
    return tensor.detach().movedim(0, -1)[None].contiguous()


@functools.lru_cache(maxsize=32)
def _as_array(
    table: Timetable, columns: tuple[Any, ...], compiled: tuple[int, ...], device: torch.device
) -> Tensor:
    """A row of 64-bit words for each step. The last batch may read a few rows past the end."""
    array = np.zeros((len(table.steps) + GROUP, len(columns)), np.int64)
    for place, (name, of) in enumerate(columns):
        if name == "deviation":
            column = SOURCES[of].deviation(table.clocks[0].h)
        elif name == "ends a lap":
            column = ((np.arange(len(table.steps)) + 1) % table.lap_steps == 0).astype(np.int64)
        elif name == "kept slot":
            column = table.keepings[compiled[of]].slot
        else:
            column = getattr(table.clocks[of], name)
        array[: len(table.steps), place] = column.view(np.int64)
    return torch.from_numpy(array).to(device, non_blocking=True)
