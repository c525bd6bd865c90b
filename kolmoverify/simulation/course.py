"""What a sweep does, whichever paths it is given: its tracks, their grids and their noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kolmoverify.noise import INPUTS, shape_of, sources_for
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.stepper import Stepper
from kolmoverify.simulation.timetable import Points, Timetable, nest, timetable


class Track(NamedTuple):
    """A scheme on a grid. `steps` is a `Grid`, or a count of equal steps. x is kept at the points
    of the grid in `keep`, which rise from 1 or later."""

    stepper: Stepper
    steps: "int | Grid"
    keep: Points = ()


class Course:
    """`grid_of` gives for each track the number of its grid in `nesting`.

    `needs` has for each grid the inputs that it must hold, for its own tracks and the coarser ones.
    """

    def __init__(
        self, steppers: Sequence[Stepper], grids: Sequence[Grid], keep: Sequence[Points]
    ) -> None:
        self.steppers, self.keep, self.runtime = steppers, keep, steppers[0].runtime
        self.noise_dim = steppers[0].sde.structure.noise_dim
        self.nesting = nest(tuple(grids))
        self.finest = self.nesting.grids[0]
        self.grid_of = [self.nesting.grids.index(grid) for grid in grids]
        needs: list[set[str]] = [set() for _ in self.nesting.grids]
        for stepper, number in zip(steppers, self.grid_of, strict=True):
            needs[number].update(stepper.inputs)
        for number, parent in reversed(list(enumerate(self.nesting.parents))):
            if parent is not None:
                needs[parent] |= needs[number]
        self.needs = [tuple(name for name in INPUTS if name in names) for names in needs]
        self.sources = sources_for(self.needs[0], self.noise_dim)

    @property
    def normals_per_step(self) -> int:
        return sum(math.prod(shape_of(name, self.noise_dim)) for name in self.sources)

    def grid(self, track: int) -> Grid:
        return self.nesting.grids[self.grid_of[track]]

    def timetable(self, steps: range) -> Timetable:
        return timetable(self.nesting, tuple(zip(self.grid_of, self.keep, strict=True)), steps)
