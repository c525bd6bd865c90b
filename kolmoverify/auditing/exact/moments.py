"""The mean and the central moments of a step's move, against those of the true solution."""

import functools
import math
from dataclasses import replace

import numpy as np

from kolmoverify.auditing.exact.extrapolation import (
    CLEAR,
    Coefficient,
    PowerSeries,
    agreed,
    averaged,
    by_level,
    polynomial,
    spread,
)
from kolmoverify.auditing.exact.nodes import Rule
from kolmoverify.auditing.exact.runner import Runner
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.auditing.exact.taylor import Expansion, project
from kolmoverify.auditing.exact.windows import Window

LEVELS = {3: 8, 5: 7}  # by degree. Rounding swamps the higher terms sooner
MEAN_POWERS = range(1, 2)
INCREMENTS = ("dW", "three_point", "two_point")  # the inputs that may drive a step


def central_powers(degree: int) -> range:
    return range(2, degree + 1)


class MomentCheck:
    """By one rule of this `degree`, along each coordinate and each of the `mixes` of them."""

    def __init__(
        self,
        runner: Runner,
        site: Site,
        expansions: tuple[Expansion, Expansion],
        rule: Rule,
        degree: int,
        window: Window,
        mixes: np.ndarray,
    ) -> None:
        self._runner, self._site, self._expansions = runner, site, expansions
        self._rule, self._degree, self._window, self._mixes = rule, degree, window, mixes
        self._levels = range(window.first_level, window.first_level + LEVELS[degree])
        # What all nodes round alike does not average out.
        self._gain = max(1.0, np.linalg.norm(rule.weights, axis=1).max())
        self._measured = by_level(self._measure)
        self._terms = functools.cache(self._term)

    def defect(
        self, powers: range, halves: int, rounding: float, *, per_step: bool
    ) -> tuple[Coefficient, bool]:
        """The error of size h^(halves / 2), (powers, points, directions), and whether the rule's
        rows agree on it. It is what one warm step adds, or else the whole window's."""
        window, chosen = self._window, slice(powers.start - 1, powers.stop - 1)
        if per_step and window.warm:
            shares = np.array([-1.0, 1.0]) / (window.steps - window.warm)
        else:
            shares = np.array([float(end == window.steps) for end in window.ends])
        growth = [shares @ np.array(window.ends) ** (k / 2) for k in range(halves + 1)]
        terms = [self._terms(k)[0][chosen] * growth[k] for k in range(halves + 1)]

        @functools.cache
        def errors(levels: range) -> np.ndarray:
            """(levels, rows of weights, powers, points, directions)."""
            measured = np.einsum("e,le...->l...", shares, self._measured(levels)[:, :, :, chosen])
            return measured - polynomial(terms, levels)[:, None]

        def noise(roots: np.ndarray) -> np.ndarray | float:
            if powers == MEAN_POWERS:
                return self._gain * rounding
            # A central moment multiplies the rounding by the width of the move, at least.
            return 2 * self._gain * rounding * (self._width * roots + roots**2)

        def by_row(row: int) -> Coefficient:
            series = PowerSeries(lambda levels: errors(levels)[:, row], noise, self._levels)
            return series.coefficient(halves)

        if self._rule.is_random:
            # Each sample has small errors of lower order, which must be eliminated too.
            series = PowerSeries(errors, noise, self._levels)
            found, agree = averaged(series.coefficient(halves, leading=False)), True
        else:
            first, second = by_row(0), by_row(1)
            found = agreed(first, second)
            agree = found.error <= max(first.error, second.error)
        blur = self._terms(halves)[1] * abs(growth[halves])
        scale = np.abs(self._terms(halves)[0][chosen]).max((0, 1))
        return replace(found, error=found.error + blur, scale=scale * (scale > CLEAR * blur)), agree

    @functools.cached_property
    def _width(self) -> float:
        """The window's largest standard deviation, over sqrt(h)."""
        return math.sqrt(self._terms(2)[0][1].max() * self._window.steps)

    def _term(self, halves: int) -> tuple[np.ndarray, float]:
        """The true one, (powers, points, directions), with a bound on its own error."""
        zero = project(np.zeros(self._site.x.shape), self._mixes)

        def by(expansion: Expansion) -> np.ndarray:
            powers = range(1, self._degree + 1)
            parts = [expansion.moment_parts(power, halves, self._mixes) for power in powers]
            return np.array([sum(each.values(), zero) for each in parts])

        term = by(self._expansions[0])
        if halves < 4:  # no derivatives enter
            return term, 0.0
        return term, spread(term, by(self._expansions[1]))

    def _measure(self, root: float) -> np.ndarray:
        """(ends, rows of weights, powers, points, directions)."""
        rule, ends = self._rule, self._window.ends
        raw = 0.0
        with np.errstate(all="ignore"):
            for rows, moves in self._runner.chunks(self._site, rule.nodes, root, ends):
                raw = raw + _raw_moments(
                    project(moves, self._mixes), rule.weights[:, rows], self._degree
                )
            moments = _centralised(np.asarray(raw))
        for power, error in self._errors_on_the_noise.items():
            moments[power - 1] -= error * root**power
        return np.moveaxis(moments, 0, 2)

    @functools.cached_property
    def _errors_on_the_noise(self) -> dict[int, np.ndarray]:
        """The rule's errors on even powers of b dW, which are all that a small array gets wrong
        on additive noise. Taking them out leaves an exact rule as it is."""
        nodes, ends = self._rule.nodes, self._window.ends
        name = next((name for name in INCREMENTS if name in nodes.columns.names), None)
        if name is None or self._rule.is_random:
            return {}
        b = project(self._expansions[0].b, self._mixes)
        increments = nodes.values_of(name).cumsum(0)[[end - 1 for end in ends]]
        found = _raw_moments(np.tensordot(increments, b, 1), self._rule.weights, 4)
        variance = np.multiply.outer(ends, (b * b).sum(0))[:, None]
        errors = {2: found[1] - variance}
        if self._degree > 3 and name != "two_point":  # whose fourth moment is not the normal's
            errors[4] = found[3] - 3 * variance**2
        return errors


def _raw_moments(values: np.ndarray, weights: np.ndarray, highest: int) -> np.ndarray:
    """From (ends, nodes, points, directions) to (powers, ends, rows of weights, ...)."""
    flat = values.reshape(*values.shape[:2], -1)
    power, found = flat, [weights @ flat]
    for _ in range(1, highest):
        power = power * flat
        found.append(weights @ power)
    return np.reshape(found, (highest, len(values), len(weights), *values.shape[2:]))


def _centralised(raw: np.ndarray) -> np.ndarray:
    """The mean, and then the central moments."""
    mean, moments = raw[0], [np.ones_like(raw[0]), *raw]
    central = [
        sum(math.comb(n, k) * moments[k] * (-mean) ** (n - k) for k in range(n + 1))
        for n in range(2, len(raw) + 1)
    ]
    return np.array([mean, *central])
