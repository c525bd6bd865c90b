"""What happens at each step of the finest of several nested grids.

The compiled and the eager route both follow the same timetable, so they cannot disagree on it.
"""

import bisect
import functools
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from kolmoverify.errors import InputError
from kolmoverify.simulation.grid import Grid

NO_SLOT = -1

Points: TypeAlias = range | tuple[int, ...]
"""Points of a grid, in rising order."""


class Nesting(NamedTuple):
    """Distinct grids, the finest first. Each later one is joined from the grid `parents[i]`."""

    grids: tuple[Grid, ...]
    parents: tuple[int | None, ...]


@functools.lru_cache(maxsize=64)
def nest(grids: tuple[Grid, ...]) -> Nesting:
    ordered = sorted(dict.fromkeys(grids), key=len, reverse=True)
    parents: list[int | None] = [None]
    for number, grid in enumerate(ordered[1:], start=1):
        finer = [i for i in range(number) if ordered[i].refines(grid)]
        if not finer:
            raise InputError(
                f"steps={[len(each) for each in grids]}: {len(grid)} does not divide "
                f"{len(ordered[0])}. To share one Brownian path, each step count must divide the "
                "largest."
            )
        parents.append(finer[-1])
    return Nesting(tuple(ordered), tuple(parents))


class Clock(NamedTuple):
    """One grid's part of a timetable. Each array has an entry for each of the finest steps."""

    t: np.ndarray
    h: np.ndarray
    """The start and the size of this grid's step that is under way."""
    share: np.ndarray
    """Of the time that is joined so far, what came before the parent's step that is under way."""
    slot: np.ndarray
    """Where one of its steps ends, how many others the timetable has ended; else NO_SLOT."""

    @property
    def ends(self) -> np.ndarray:
        return self.slot != NO_SLOT


class Keeping(NamedTuple):
    """A track's states that are kept: `earlier` of them before this timetable, and `now` in it,
    at the finest steps whose `slot` is not NO_SLOT."""

    earlier: int
    now: int
    slot: np.ndarray


@dataclass(frozen=True, eq=False)
class Timetable:
    """For these `steps` of the finest grid: a clock for each grid, and a keeping for each track.

    With `lap_steps`, the paths return to their start after each so many steps.
    """

    steps: range
    clocks: tuple[Clock, ...]
    keepings: tuple[Keeping, ...]
    lap_steps: int = 0


@functools.lru_cache(
    maxsize=32
)  # every block of a job, and every draw of a training, needs the same
def timetable(nesting: Nesting, kept: tuple[tuple[int, Points], ...], steps: range) -> Timetable:
    """`kept` has for each track the number of its grid, and the points at which x is kept."""
    is_last = steps.stop == len(nesting.grids[0])
    # For each grid, its step that is under way, with one more entry to see where that changes.
    under_way: list[np.ndarray] = []
    clocks: list[Clock] = []
    for grid, parent in zip(*nesting, strict=True):
        if parent is None:
            numbers, share = np.arange(steps.start, steps.stop + 1), np.zeros(len(steps))
        else:
            numbers, share = _following(grid, nesting.grids[parent], under_way[parent])
        ends = np.diff(numbers) > 0
        ends[-1] |= is_last
        under_way.append(numbers)
        clocks.append(
            Clock(grid.times(numbers[:-1]), grid.sizes_of(numbers[:-1]), share, _slots(ends))
        )
    keepings = [_keeping(points, under_way[i][:-1] + 1, clocks[i].ends) for i, points in kept]
    return Timetable(steps, tuple(clocks), tuple(keepings))


def _following(
    grid: Grid, parent: Grid, parents_steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The steps of a grid that hold these steps of its parent, and `Clock.share`."""
    start, size = parent.elapsed(parents_steps), parent.sizes_of(parents_steps)
    numbers = grid.step_at(start + size / 2)
    middle_before = start - parent.sizes_of(np.maximum(parents_steps - 1, 0)) / 2
    opens = (parents_steps == 0) | (grid.step_at(middle_before.clip(min=0)) != numbers)
    before = np.where(opens, 0.0, start - grid.elapsed(numbers))
    return numbers, (before / (before + size))[:-1]


def _keeping(points: Points, reached: np.ndarray, ends: np.ndarray) -> Keeping:
    earlier = bisect.bisect_left(points, reached[0])
    near = np.array(points[earlier : earlier + len(reached)])
    is_kept = ends & np.isin(reached, near) if len(near) else np.zeros_like(ends)
    return Keeping(earlier, int(is_kept.sum()), _slots(is_kept))


def _slots(is_taken: np.ndarray) -> np.ndarray:
    return np.where(is_taken, is_taken.cumsum() - 1, NO_SLOT)
