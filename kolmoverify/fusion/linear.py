"""Matrix products and linear solves, in which zeros cost next to nothing.

A zero cannot simply be left out: torch multiplies it too, and gets NaN from a partner that is not
finite. So the products that vanish are replaced by one sum, which is 0 or NaN, and whose parts
are shared between all the entries of the result.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from kolmoverify.fusion.graph import Value


def reads_of(values: Iterable[Value]) -> int:
    return functools.reduce(operator.or_, [value.reads for value in values], 0)


class _Vector:
    """A row or a column of a factor."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.values = list(values)
        self.reads = reads_of(self.values)
        self.live = {k for k, value in enumerate(self.values) if not value.vanishes}
        self._chains: dict[tuple[int, int], list[Value]] = {}
        self.is_finite = all(value.is_finite for value in self.values)

    def times_zero(self, start: int, stop: int) -> list[Value]:
        """At most two terms, whose sum is 0 times the entries from start up to stop.

        Each runs outwards from an anchor that many ranges have in common: an end of the vector, or
        else the roundest place within the range.
        """
        if self.is_finite:
            return []
        if start == 0 or stop == len(self.values):
            anchor = 0 if start == 0 else stop
        else:
            shift = ((start - 1) ^ stop).bit_length() - 1
            anchor = stop >> shift << shift
        lengths = {-1: anchor - start, 1: stop - anchor}
        return [self._chain(anchor, way, length) for way, length in lengths.items() if length]

    def _chain(self, anchor: int, way: int, length: int) -> Value:
        sums = self._chains.setdefault((anchor, way), [self.values[0].like(0)])
        first = anchor if way > 0 else anchor - 1
        while len(sums) <= length:
            sums.append(_plus_zero_times(sums[-1], self.values[first + way * (len(sums) - 1)]))
        return sums[length]


def _plus_zero_times(total: Value, value: Value) -> Value:
    if value.is_finite or value.vanishes:
        return total + value * 0
    return value.fma(0, total)


def _dot(row: _Vector, column: _Vector) -> Value:
    total = row.values[0].like(0)
    if stand_in := total.graph.stand_in(row.reads | column.reads, total.kind):
        return stand_in
    live, start = sorted(row.live & column.live), 0
    for stop in (*live, len(row.values)):
        if start < stop:
            total = sum(row.times_zero(start, stop) + column.times_zero(start, stop), total)
        start = stop + 1
    for k in live:
        total = row.values[k].fma(column.values[k], total)
    return total


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Of matrices or vectors, or of two stacks of matrices."""
    if left.ndim == 3:
        return np.stack([matmul(x, y) for x, y in zip(left, right, strict=True)])
    rows = [_Vector(row) for row in np.atleast_2d(left)]
    columns = [_Vector(column) for column in np.atleast_2d(right.T)]
    entries = (_dot(row, column) for row in rows for column in columns)
    return np.fromiter(entries, object).reshape(left.shape[:-1] + right.shape[1:])


def solve(matrix: np.ndarray, vector: np.ndarray) -> list[Value]:
    """Gaussian elimination with partial pivoting. All is NaN unless all is finite."""
    zero = vector[0].like(0.0)
    if stand_in := zero.graph.stand_in(reads_of([*matrix.flat, *vector]), zero.kind):
        return [stand_in] * len(vector)
    rows = [
        [zero if entry.vanishes else entry for entry in row] + [value]
        for row, value in zip(matrix, vector, strict=True)
    ]
    for k in range(len(rows)):
        _eliminate_below(rows, k)
    solution: list[Value] = []
    for k, row in reversed(list(enumerate(rows))):
        rest = row[-1]
        for entry, known in zip(row[k + 1 : -1], solution, strict=True):
            rest = rest if entry is zero else (-entry).fma(known, rest)
        solution.insert(0, rest / row[k])
    failure = functools.reduce(_plus_zero_times, dict.fromkeys([*matrix.flat, *solution]), zero)
    return [value + failure for value in solution]


def _eliminate_below(rows: Sequence[list[Value]], k: int) -> None:
    below = [row for row in rows[k + 1 :] if row[k].number != 0]
    pivot = rows[k]
    for row in below:
        swap = abs(row[k]) > abs(pivot[k])
        for j in range(k, len(row)):
            pivot[j], row[j] = swap.select(row[j], pivot[j]), swap.select(pivot[j], row[j])
    for row in below:
        factor = -row[k] / pivot[k]
        for j in range(k + 1, len(row)):
            if pivot[j].number != 0:
                row[j] = factor.fma(pivot[j], row[j])
