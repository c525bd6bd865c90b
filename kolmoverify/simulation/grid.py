"""The times at which a scheme steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A time is a grid point if it is within both of these of it.
ROUNDINGS, SHARE_OF_A_STEP = 4, 1e-3
FLOAT64_EPS, FLOAT32_EPS = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)

Dates = Sequence[float] | np.ndarray


@dataclass(frozen=True, eq=False)
class Grid:
    """Steps from t0 to T, in pieces. Piece i has `counts[i]` steps of `sizes[i]` from `starts[i]`.

    Point k is the end of step k - 1, so point 0 is t0 and point len(grid) is T. Positions on the
    grid are measured as the time elapsed since t0, which keeps its digits when t0 is large.

    >>> Grid.uniform(0.0, 1.0, 2, dates=[0.75]).times().tolist()
    [0.0, 0.5, 0.75]
    >>> Grid.between(0.0, 1.0, 2, dates=[0.75]).refined(2).sizes_of().tolist()
    [0.1875, 0.1875, 0.1875, 0.1875, 0.125, 0.125]
    """

    t0: float
    T: float
    starts: np.ndarray
    sizes: np.ndarray
    counts: np.ndarray

    @classmethod
    def uniform(
        cls, t0: float, T: float, steps: int, dates: Dates = (), eps: float = FLOAT64_EPS
    ) -> "Grid":
        """Equal steps, with the dates added. `eps` is the rounding of the dates' dtype."""
        h = (T - t0) / steps
        if len(dates) == 0:
            return cls(t0, T, np.array([t0]), np.array([h]), np.array([steps]))
        slack = _slack(t0, T, h, eps)
        inner = _distinct(dates, t0, T, slack)
        places = (inner - t0) / h
        on_a_point = np.abs(places - places.round()) * h <= slack
        places = np.where(on_a_point, places.round(), places)
        # A piece starts at each date, and at the points on both sides of it.
        edges = np.unique(np.concatenate([[0, steps], np.floor(places), places, np.ceil(places)]))
        starts, dated = t0 + edges * h, np.searchsorted(edges, places)
        # A step that starts on a date must see what holds from that date on.
        starts[dated] = np.where(on_a_point, np.maximum(starts[dated], inner), inner)
        is_whole = (edges[:-1] % 1 == 0) & (edges[1:] % 1 == 0)
        counts = np.where(is_whole, np.diff(edges), 1).astype(np.int64)
        return cls(t0, T, starts[:-1], np.where(is_whole, h, np.diff(edges) * h), counts)

    @classmethod
    def between(cls, t0: float, T: float, steps: int, dates: Dates = ()) -> "Grid":
        """Each span between dates is cut into equal steps of at most (T - t0) / steps."""
        h = (T - t0) / steps
        starts = np.concatenate([[t0], _distinct(dates, t0, T, _slack(t0, T, h, FLOAT64_EPS))])
        spans = np.diff(starts, append=T)
        counts = np.ceil(spans / h - SHARE_OF_A_STEP).clip(min=1).astype(np.int64)
        return cls(t0, T, starts, spans / counts, counts)

    def refined(self, factor: int) -> "Grid":
        """With every step split into `factor` equal ones."""
        return Grid(self.t0, self.T, self.starts, self.sizes / factor, self.counts * factor)

    def __len__(self) -> int:
        return int(self._first_points[-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Grid({len(self):,} steps from {self.t0:g} to {self.T:g})"

    @property
    def is_uniform(self) -> bool:
        return bool((self.sizes == self.sizes[0]).all())

    @property
    def longest(self) -> float:
        """The size of the longest step."""
        return float(self.sizes.max())

    def times(self, steps: np.ndarray | None = None) -> np.ndarray:
        """When these steps start. By default, all of them."""
        steps = np.arange(len(self)) if steps is None else steps
        piece = self._piece_of(steps)
        return self.starts[piece] + (steps - self._first_points[piece]) * self.sizes[piece]

    def sizes_of(self, steps: np.ndarray | None = None) -> np.ndarray:
        return self.sizes[self._piece_of(np.arange(len(self)) if steps is None else steps)]

    def elapsed(self, points: np.ndarray) -> np.ndarray:
        """The time from t0 to these points."""
        piece = self._piece_of(points)
        return self._offsets[piece] + (points - self._first_points[piece]) * self.sizes[piece]

    def nearest(self, elapsed: np.ndarray) -> np.ndarray:
        """The points that are nearest to these times since t0."""
        piece = np.searchsorted(self._offsets[1:], elapsed, side="right")
        within = np.rint((elapsed - self._offsets[piece]) / self.sizes[piece])
        return self._first_points[piece] + within.clip(0, self.counts[piece]).astype(np.int64)

    def step_at(self, elapsed: np.ndarray) -> np.ndarray:
        """The steps in which these times since t0 lie."""
        piece = np.searchsorted(self._offsets[1:], elapsed, side="right")
        within = ((elapsed - self._offsets[piece]) / self.sizes[piece]).astype(np.int64)
        return self._first_points[piece] + np.minimum(within, self.counts[piece] - 1)

    def holds(self, times: np.ndarray, eps: float = FLOAT64_EPS) -> np.ndarray:
        """Whether each of these times is a point. `eps` is the rounding of their dtype."""
        gaps = np.abs(self.elapsed(self.nearest(times - self.t0)) - (times - self.t0))
        return gaps <= _slack(self.t0, self.T, self.longest, eps)

    def refines(self, coarse: "Grid") -> bool:
        """Whether every point of `coarse` is a point of this grid."""
        if len(self.counts) == len(coarse.counts) == 1:
            return len(self) % len(coarse) == 0
        # Both grids are regular between their pieces' edges, so the points beside those decide.
        edges = np.concatenate([coarse._first_points, coarse.nearest(self._offsets)])
        points = np.add.outer(edges, [-1, 0, 1]).ravel().clip(0, len(coarse))
        elapsed = coarse.elapsed(points)
        gaps = np.abs(self.elapsed(self.nearest(elapsed)) - elapsed)
        # A point that is no fine point misses by at least a fine step over the coarse count.
        rounding = _slack(self.t0, self.T, self.longest, FLOAT32_EPS)
        return bool((gaps <= min(rounding, self.longest / len(coarse) / 2)).all())

    def _piece_of(self, steps: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_points[1:-1], steps, side="right")

    @cached_property
    def _first_points(self) -> np.ndarray:
        """Of each piece, and then the last point."""
        return np.concatenate([[0], self.counts.cumsum()])

    @cached_property
    def _offsets(self) -> np.ndarray:
        """The time from t0 to the start of each piece."""
        return self.starts - self.t0

    @cached_property
    def _key(self) -> tuple[bytes, ...]:
        return self.starts.tobytes(), self.sizes.tobytes(), self.counts.tobytes()


def _slack(t0: float, T: float, h: float, eps: float) -> float:
    return min(ROUNDINGS * eps * max(abs(t0), abs(T)), SHARE_OF_A_STEP * h)


def _distinct(dates: Dates, t0: float, T: float, slack: float) -> np.ndarray:
    """The dates inside the span, in order. Of two that differ by rounding, the later stays."""
    ordered = np.unique(np.asarray(dates, np.float64))
    inside = ordered[(ordered > t0 + slack) & (ordered < T - slack)]
    return inside[np.diff(inside, append=np.inf) > slack]
