"""Rules of high degree in a few inputs: sparse grids, with the discrete inputs enumerated."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.linalg import eigh_tridiagonal

from kolmoverify.auditing.exact.nodes import LOGISTIC, NORMAL, SIGN, THREE, Columns, Nodes, Rule

LEVELS = (4, 5)
"""Two sparse grids, exact up to degrees 7 and 9. They disagree where the step is no polynomial."""
SPACINGS, REACH = (0.039, 0.03), 8.5
"""Along the first input, a `dense` grid is refined to a midpoint rule, which sees a kink or a
clipped tail."""

# The Gauss rules of two and three nodes are these discrete laws themselves.
_OUTCOMES = {SIGN: 2, THREE: 3}


def rule_size(columns: Columns) -> int:
    """An upper bound on the nodes of `rule`, without building it."""
    counts = {law: int(np.count_nonzero(columns.laws == law)) for law in _OUTCOMES}
    continuous = len(columns) - sum(counts.values())
    sparse = math.comb(2 * continuous + LEVELS[-1] - 1, LEVELS[-1] - 1)
    sparse += sum(int(2 * REACH / spacing) for spacing in SPACINGS) if continuous else 0
    return sparse * math.prod(_OUTCOMES[law] ** count for law, count in counts.items())


@functools.lru_cache(maxsize=8)
def rule(columns: Columns, *, dense: bool) -> Rule:
    """With one row of weights per level."""
    values, weights = _rule(tuple(columns.laws), dense)
    return Rule(Nodes(columns, values), weights)


@functools.cache
def gauss(law: str, size: int) -> list[tuple[float, float]]:
    """(node, weight) pairs, from the recurrence of the law's orthogonal polynomials.

    A discrete law has its own outcomes, whatever the size.
    """
    size = _OUTCOMES.get(law, size)
    k = np.arange(1.0, size)
    squares = 3 * k**4 / (4 * k**2 - 1) if law == LOGISTIC else k
    nodes, vectors = eigh_tridiagonal(np.zeros(size), np.sqrt(squares))
    weights = vectors[0] ** 2
    return list(zip((nodes - nodes[::-1]) / 2, (weights + weights[::-1]) / 2, strict=True))


def _rule(laws: tuple[str, ...], dense: bool) -> tuple[np.ndarray, np.ndarray]:
    smooth = [i for i, law in enumerate(laws) if law not in _OUTCOMES]
    discrete = [i for i in range(len(laws)) if i not in smooth]
    grid: dict[tuple[float, ...], np.ndarray] = {(): np.ones(len(LEVELS))}
    if smooth:
        grid = _sparse_grids([laws[i] for i in smooth])
        if dense:
            _refine_first_axis(grid, len(smooth))
    cases = list(itertools.product(*(gauss(laws[i], _OUTCOMES[laws[i]]) for i in discrete)))
    values = np.empty((len(cases), len(grid), len(laws)))
    values[..., smooth] = list(grid)
    values[..., discrete] = np.array([[[node for node, _ in case]] for case in cases])
    chances = np.array([math.prod(weight for _, weight in case) for case in cases])
    weights = np.kron(chances, np.array(list(grid.values())).T)
    return values.reshape(-1, len(laws)), weights


def _sparse_grids(laws: Sequence[str]) -> dict[tuple[float, ...], np.ndarray]:
    """Smolyak's combination of Gauss rules: for each node, its weight at each level."""
    n = len(laws)
    grid: dict[tuple[float, ...], np.ndarray] = defaultdict(lambda: np.zeros(len(LEVELS)))
    for excess in range(LEVELS[-1]):
        gaps = [level - 1 - excess for level in LEVELS]
        factors = np.array([(-1) ** gap * math.comb(n - 1, gap) if gap >= 0 else 0 for gap in gaps])
        for refined in itertools.combinations_with_replacement(range(n), excess):
            rules = [gauss(law, 1 + refined.count(i)) for i, law in enumerate(laws)]
            for point in itertools.product(*rules):
                nodes, weights = zip(*point, strict=True)
                grid[nodes] += factors * math.prod(weights)
    return grid


def _refine_first_axis(grid: dict[tuple[float, ...], np.ndarray], n: int) -> None:
    for level, spacing, only in zip(LEVELS, SPACINGS, np.eye(len(LEVELS)), strict=True):
        dense = spacing * (np.arange(-int(REACH / spacing), int(REACH / spacing)) + 0.5)
        density = np.exp(-(dense**2) / 2)
        replaced = [(node, -weight) for node, weight in gauss(NORMAL, level)]
        for node, weight in [*zip(dense, density / density.sum(), strict=True), *replaced]:
            point = (node, *[0.0] * (n - 1))
            grid[point] = grid.get(point, 0.0) + only * weight
