"""The step against the Itô-Taylor expansion, on the same inputs."""

import functools
from dataclasses import replace

import numpy as np

from kolmoverify.auditing.exact.extrapolation import (
    CLEAR,
    Coefficient,
    PowerSeries,
    by_level,
    polynomial,
    spread,
)
from kolmoverify.auditing.exact.nodes import Nodes
from kolmoverify.auditing.exact.runner import Runner
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.auditing.exact.taylor import Expansion
from kolmoverify.noise import Increments, join

LEVELS = 8


class PathwiseCheck:
    """On these nodes. `expansions` are two that differ only by their own error.

    What is the same on all nodes is taken out, since the conditions on the mean judge that.
    """

    def __init__(
        self,
        runner: Runner,
        site: Site,
        expansions: tuple[Expansion, Expansion],
        nodes: Nodes,
        first_level: int,
    ) -> None:
        self.nodes, self._expansions = nodes, expansions
        self._levels = range(first_level, first_level + LEVELS)
        ends = (nodes.columns.steps,)
        self._moves = by_level(lambda root: runner.moves(site, nodes, root, ends)[0])
        self._terms = functools.cache(self._term)

    def required(self, halves: int) -> np.ndarray:
        """The true solution's term of size h^(halves / 2): (nodes, points, d)."""
        return self._terms(halves)[0]

    def defect(self, halves: int, rounding: float, rows: slice = slice(None)) -> Coefficient:
        """The step's term of that size less the required one, on these rows of the nodes."""
        terms = [self.required(k)[rows] for k in range(halves + 1)]

        def errors(levels: range) -> np.ndarray:
            return _centred(self._moves(levels)[:, rows] - polynomial(terms, levels))

        found = PowerSeries(errors, lambda roots: 2 * rounding, self._levels).coefficient(halves)
        blur, scale = self._terms(halves)[1], np.abs(_centred(terms[-1])).max((0, 1))
        return replace(found, error=found.error + blur, scale=scale * (scale > CLEAR * blur))

    def _term(self, halves: int) -> tuple[np.ndarray, float]:
        """With a bound on its own error."""
        first, second = self._expansions
        term = first.term(halves, self._path, self.nodes.columns.steps)
        if halves < 2:  # no derivatives enter
            return term, 0.0
        other = second.term(halves, self._path, self.nodes.columns.steps)
        return term, spread(term, other)

    @functools.cached_property
    def _path(self) -> Increments:
        """The steps' Brownian paths, joined into one."""
        steps = [
            {name: step[name] for name in ("dW", "H", "A") if name in step}
            for step in self.nodes.unit_steps
        ]
        path: Increments = steps[0]
        for done, step in enumerate(steps[1:], start=1):
            path = join(path, step, done / (done + 1))
        return path


def _centred(values: np.ndarray) -> np.ndarray:
    """Over the nodes, whose axis comes before those of points and coordinates."""
    return values - values.mean(-3, keepdims=True)
