"""One program for a whole sweep: the noise, the joins and every compiled track, in one time loop.

    for each batch of steps:        # the fewest that use up whole groups of four normals
        for each of its steps:
            draw the groups that it is the first to need
            take that step on the finest grid

To take a step on a grid is to advance its tracks, to join its increments onto the unfinished step
of each grid that is made from it, and to take that step too if it is now whole.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.fusion import DOUBLE, KINDS, Routine, trace
from kolmoverify.fusion.program import (
    Call,
    Cells,
    Copy,
    Load,
    Program,
    Repeat,
    Save,
    Scalar,
    Statement,
    When,
    counter,
)
from kolmoverify.fusion.routines import TRACED_PATHS
from kolmoverify.noise import GROUP, area, join, shape_of, sources_for
from kolmoverify.noise.kernel import SCRATCH, draw_group, normals_routines
from kolmoverify.simulation.timetable import NO_SLOT

BATCH, PHASE, NEW_GROUP = map(counter, range(3))


class GridOutline(NamedTuple):
    """The inputs that eager tracks on this grid read are `emitted` from the kernel."""

    parent: int | None
    needs: tuple[str, ...]
    emitted: tuple[str, ...]


class TrackOutline(NamedTuple):
    """A compiled track. `carry` has the rows and the kind of each tensor that it carries."""

    grid: int
    inputs: tuple[str, ...]
    carry: tuple[tuple[int, str], ...]
    keeps_states: bool


class Outline(NamedTuple):
    """All that a sweep's program depends on. Its routine number i is the step of track i.

    If the paths run laps, each has `totals` numbers, and the next routine updates those.
    """

    dtype: torch.dtype
    noise_dim: int
    grids: tuple[GridOutline, ...]
    tracks: tuple[TrackOutline, ...]
    totals: int = 0


class SweepProgram(NamedTuple):
    """`helpers` are the routines that follow the tracks' steps. `arguments` name the words of a
    launch, and `columns` those of a row of the timetable."""

    program: Program
    helpers: tuple[Routine, ...]
    arguments: tuple[Hashable, ...]
    columns: tuple[Hashable, ...]


@functools.lru_cache(maxsize=256)
def program_for(outline: Outline) -> SweepProgram:
    return _Builder(outline).build()


class _Builder:
    def __init__(self, outline: Outline) -> None:
        self.outline, self.kind = outline, KINDS[outline.dtype]
        self.sources = sources_for(outline.grids[0].needs, outline.noise_dim)
        self.batch_steps = GROUP // math.gcd(GROUP, *map(self._width, self.sources))
        self.areas: list[Cells] = []
        self.helpers: list[Routine] = []
        self.arguments: list[Hashable] = []
        self.columns: list[Hashable] = []
        self.scratch = [self._area(rows, kind) for rows, kind in SCRATCH]
        self.carries = [[self._area(*leaf) for leaf in track.carry] for track in outline.tracks]
        self.totals = self._area(outline.totals, DOUBLE)
        self.unfinished = {
            number: {name: self._area(self._width(name), self.kind) for name in grid.needs}
            for number, grid in enumerate(outline.grids)
            if grid.parent is not None
        }

    def build(self) -> SweepProgram:
        normals = {
            n: self._area(self.batch_steps * self._width(n), self.kind) for n in self.sources
        }
        draws = [self._draw(name, cells) for name, cells in normals.items()]
        drawn = {
            name: cells.part(PHASE * self._width(name), self._width(name))
            for name, cells in normals.items()
        }
        step, steps = BATCH * self.batch_steps + PHASE, self._argument("steps")
        each_step = When(step < steps, (*draws, *self._finest_step(drawn, step)))
        batches = (steps + (self.batch_steps - 1)) // self.batch_steps
        loop = Repeat(BATCH, batches, (Repeat(PHASE, self.batch_steps, (each_step,)),))
        body = (*self._transfers(Load, "from"), loop, *self._transfers(Save, "to"))
        program = Program(body, tuple(self.areas), len(self.arguments))
        return SweepProgram(
            program, tuple(self.helpers), tuple(self.arguments), tuple(self.columns)
        )

    def _draw(self, source: str, cells: Cells) -> When:
        """Normals of one source, each scaled for the size of its own step."""
        groups, width = cells.rows // GROUP, self._width(source)
        drawn, needed = ((steps * width + (GROUP - 1)) // GROUP for steps in (PHASE, PHASE + 1))
        group = drawn + NEW_GROUP
        first_group = self._argument(("first group", source)) + BATCH * groups
        names = ("first path", "high word", ("stream", source), "low key", "high key")
        steps = [BATCH * self.batch_steps + (group * GROUP + row) // width for row in range(GROUP)]
        calls = draw_group(
            [self._helper(routine) for routine in normals_routines(self.outline.dtype)],
            self.scratch,
            cells.part(group * GROUP, GROUP),
            address=(first_group + group, *map(self._argument, names)),
            scales=[self._entry(("deviation", source), step) for step in steps],
        )
        return When(drawn < needed, (Repeat(NEW_GROUP, needed - drawn, calls),))

    def _finest_step(self, drawn: dict[str, Cells], step: Scalar) -> Iterator[Statement]:
        if "A" in self.outline.grids[0].needs:
            cells = self._area(self._width("A"), self.kind)
            routine = _area_routine(self.outline.noise_dim, self.outline.dtype)
            parts = [drawn[name] for name in sources_for(["A"], self.outline.noise_dim)]
            yield Call(self._helper(routine), (cells, *parts))
            drawn = drawn | {"A": cells}
        yield from self._step(0, drawn, step)
        if self.totals.rows:
            buffers = (self.totals, *(cells for carry in self.carries for cells in carry))
            lap_end = (Call(len(self.outline.tracks), buffers), *self._carries(Load, "from"))
            yield When(self._entry(("ends a lap", 0), step) > 0, lap_end)

    def _step(self, grid: int, increments: dict[str, Cells], step: Scalar) -> Iterator[Statement]:
        for number, track in enumerate(self.outline.tracks):
            if track.grid == grid:
                buffers = (*self.carries[number], *(increments[name] for name in track.inputs))
                clock = self._entry(("t", grid), step), self._entry(("h", grid), step)
                yield Call(number, buffers, clock)
                if track.keeps_states:
                    slot = self._entry(("kept slot", number), step)
                    keep = Save(self.carries[number][0], self._argument(("kept", number)), slot)
                    yield When(slot > NO_SLOT, (keep,))
        for name in self.outline.grids[grid].emitted:
            slot = self._entry(("slot", grid), step)
            yield Save(increments[name], self._argument(("emitted", grid, name)), slot)
        for coarser, outline in enumerate(self.outline.grids):
            if outline.parent == grid:
                yield self._join(coarser, increments, step)
                is_whole = self._entry(("slot", coarser), step) > NO_SLOT
                yield When(is_whole, tuple(self._step(coarser, self.unfinished[coarser], step)))

    def _join(self, grid: int, fine: dict[str, Cells], step: Scalar) -> When:
        held, share = self.unfinished[grid], self._entry(("share", grid), step)
        routine = _join_routine(tuple(held), self.outline.noise_dim, self.outline.dtype)
        call = Call(self._helper(routine), (*held.values(), *(fine[n] for n in held)), (share,))
        # The bits of a share are those of a positive whole number, unless it is 0.
        return When(share > 0, (call,), tuple(Copy(fine[name], held[name]) for name in held))

    def _transfers(self, transfer: type[Load | Save], direction: str) -> Iterator[Statement]:
        """Of all that lasts from one launch to the next."""
        yield from self._carries(transfer, direction)
        yield transfer(self.totals, self._argument(f"totals {direction}"))
        for grid, held in self.unfinished.items():
            for name, cells in held.items():
                address = self._argument((f"unfinished {direction}", grid, name))
                yield When(address > 0, (transfer(cells, address),))

    def _carries(self, transfer: type[Load | Save], direction: str) -> Iterator[Statement]:
        for track, carry in enumerate(self.carries):
            for leaf, cells in enumerate(carry):
                yield transfer(cells, self._argument((direction, track, leaf)))

    def _width(self, name: str) -> int:
        return math.prod(shape_of(name, self.outline.noise_dim))

    def _area(self, rows: int, kind: str) -> Cells:
        self.areas.append(Cells(len(self.areas), kind, rows))
        return self.areas[-1]

    def _helper(self, routine: Routine) -> int:
        given = len(self.outline.tracks) + (1 if self.totals.rows else 0)
        return given + _number_of(routine, self.helpers)

    def _argument(self, name: Hashable) -> Scalar:
        return Scalar.argument(_number_of(name, self.arguments))

    def _entry(self, column: Hashable, step: Scalar) -> Scalar:
        row = step * self._argument("columns")
        return self._argument("timetable").entry(row + _number_of(column, self.columns))


def _number_of(item: Hashable, items: list) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def _examples(names: Sequence[str], noise_dim: int, dtype: torch.dtype) -> list[Tensor]:
    shapes = [(TRACED_PATHS, *shape_of(name, noise_dim)) for name in names]
    return [torch.ones(shape, dtype=dtype, device="cpu") for shape in shapes]


@functools.lru_cache(maxsize=64)
def _area_routine(noise_dim: int, dtype: torch.dtype) -> Routine:
    """Its buffers are the area, and then the normals that it is made from."""
    sources = sources_for(["A"], noise_dim)

    def update(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
        return [area(dict(zip(sources, buffers[1:], strict=True)))]

    return trace(update, (), _examples(["A", *sources], noise_dim, dtype))


@functools.lru_cache(maxsize=64)
def _join_routine(names: tuple[str, ...], noise_dim: int, dtype: torch.dtype) -> Routine:
    """Its buffers are the unfinished step's inputs, and then those of the next finer step."""

    def update(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
        held = dict(zip(names, buffers[: len(names)], strict=True))
        fine = dict(zip(names, buffers[len(names) :], strict=True))
        joined = join(held, fine, share=parameters[0])
        return [joined[name] for name in names]

    return trace(update, (0.5,), _examples(names * 2, noise_dim, dtype))
