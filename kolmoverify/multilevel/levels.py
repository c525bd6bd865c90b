"""The grids of a multilevel estimate, and the pairs of them that share a path."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kolmoverify.simulation import Grid

STAGGER = 3  # a staggered grid is moved by a third of a step: a half would be the next level's


class Level(NamedTuple):
    """The payoff on the `fine` grid, less that on the `coarse` one along the same path, if any."""

    fine: Grid
    coarse: Grid | None = None

    @classmethod
    def staggered(cls, grid: Grid) -> "Level":
        """Its coarse grid has the steps of `grid`, moved so that the two share only the dates.

        A feature that all refinements of one grid step over, or all land on, shows in its mean.
        """
        part, ones = grid.sizes / STAGGER, np.ones_like(grid.counts)
        last = grid.starts + part + (grid.counts - 1) * grid.sizes
        starts = np.stack([grid.starts, grid.starts + part, last], 1).ravel()
        sizes = np.stack([part, grid.sizes, grid.sizes - part], 1).ravel()
        counts = np.stack([ones, grid.counts - 1, ones], 1).ravel()
        has_steps = counts > 0
        moved = Grid(grid.t0, grid.T, starts[has_steps], sizes[has_steps], counts[has_steps])
        return cls(grid.refined(STAGGER), moved)

    @property
    def grids(self) -> list[Grid]:
        return [self.fine] if self.coarse is None else [self.fine, self.coarse]

    @property
    def cost(self) -> int:
        """The steps of one path."""
        return sum(len(grid) for grid in self.grids)

    @property
    def alone(self) -> "Level":
        """Without the coarse grid."""
        return Level(self.fine)


class Grids:
    """Nested grids that all hold the dates. `grids[n]` splits each step of the first into n.

    >>> grids = Grids(0.0, 1.0, dates=[0.1])
    >>> grids.first.times().tolist(), len(grids[4])
    ([0.0, 0.1, 0.55], 12)
    """

    def __init__(
        self, t0: float, T: float, dates: Sequence[float] = (), first_steps: int = 1
    ) -> None:
        # A step for each span keeps the steps alike, wherever the dates lie.
        spans = len(Grid.between(t0, T, 1, dates))
        self._first_steps = max(first_steps, spans)
        self.first = Grid.between(t0, T, self._first_steps, dates)

    def __getitem__(self, splits: int) -> Grid:
        return self.first.refined(splits)

    def steps(self, splits: int) -> int:
        """No step of `grids[splits]` is longer than those of a uniform grid with this many."""
        return self._first_steps * splits

    def level(self, splits: int, coarse: int = 0) -> Level:
        return Level(self[splits], self[coarse] if coarse else None)
