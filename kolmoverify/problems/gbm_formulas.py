"""Exact errors and level variances of Euler and Milstein on geometric Brownian motion.

One step multiplies the state by a polynomial in the step's normal, so every mixed moment is a
Gaussian moment raised to the number of steps. The differences cancel badly, hence mpmath.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mpmath

mp = mpmath.mp.clone()
mp.dps = 150

Polynomial = list[Any]  # coefficients, from the constant up


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    result = [mp.zero] * (len(left) + len(right) - 1)
    for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
        result[i + j] += a * b
    return result


def _power(polynomial: Polynomial, exponent: int) -> Polynomial:
    return functools.reduce(_product, [polynomial] * exponent, [mp.one])


def _mean(polynomial: Polynomial, variance: Any, times_power: int = 0) -> Any:
    """E[p(W) W^times_power] for a centred normal W."""
    return mp.fsum(
        c * math.prod(range(1, n, 2)) * variance ** (n // 2)
        for n, c in enumerate(polynomial, start=times_power)
        if n % 2 == 0
    )


@dataclass(frozen=True)
class GBMFormulas:
    """For dX = rate X dt + volatility X dW. A payoff is a polynomial, from the constant up."""

    rate: float = 1.0
    volatility: float = 0.5
    x0: float = 1.0
    T: float = 1.0
    milstein: bool = False

    def _factor(self, h: Any, shift: Any = 0) -> Polynomial:
        """The factor of one step as a polynomial in dW - shift."""
        s = mp.mpf(self.volatility)
        half = s * s / 2 if self.milstein else mp.zero
        constant = 1 + self.rate * h + s * shift + half * (shift * shift - h)
        return [constant, s + 2 * half * shift, half][: 2 + self.milstein]

    def _moment(self, power: int, steps: int | None) -> Any:
        """E X_T^power, or with `steps` that of the scheme."""
        if steps is None:
            growth = power * (self.rate + (power - 1) * mp.mpf(self.volatility) ** 2 / 2)
            return mp.mpf(self.x0) ** power * mp.exp(growth * self.T)
        h = mp.mpf(self.T) / steps
        return mp.mpf(self.x0) ** power * _mean(_power(self._factor(h), power), h) ** steps

    def _expectation(self, payoff: Sequence[Any], steps: int | None) -> Any:
        return mp.fsum(c * self._moment(power, steps) for power, c in enumerate(payoff) if c)

    def expectation(self, payoff: Sequence[float], steps: int | None = None) -> float:
        return float(self._expectation(payoff, steps))

    def bias(self, payoff: Sequence[float], steps: int) -> float:
        return float(self._expectation(payoff, steps) - self._expectation(payoff, None))

    def variance(self, payoff: Sequence[float], steps: int | None = None) -> float:
        square = _power([mp.mpf(c) for c in payoff], 2)
        return float(self._expectation(square, steps) - self._expectation(payoff, steps) ** 2)

    def _with_exact(self, exact_power: int, power: int, steps: int) -> Any:
        """E[X_T^exact_power (scheme)^power]. The exact factor tilts the mean of each dW."""
        h = mp.mpf(self.T) / steps
        tilted = _power(self._factor(h, exact_power * self.volatility * h), power)
        return (
            self._moment(exact_power, None) * mp.mpf(self.x0) ** power * _mean(tilted, h) ** steps
        )

    def strong_error(self, steps: int, p: int = 2) -> float:
        """The Lp distance at time T, for even p."""
        terms = [
            (-1) ** k * math.comb(p, k) * self._with_exact(p - k, k, steps) for k in range(p + 1)
        ]
        return float(mp.root(abs(mp.fsum(terms)), p))

    def label_error(self, payoff: Sequence[float], steps: int) -> float:
        """The mean squared distance between the payoffs of the solution and of the scheme."""
        mixed = functools.partial(self._with_exact, steps=steps)
        return float(self._square_distance(payoff, None, steps, mixed))

    def _with_coarse(self, fine_power: int, coarse_power: int, steps: int, ratio: int) -> Any:
        """E[fine^i coarse^j], where one coarse step spans `ratio` fine ones."""
        h = mp.mpf(self.T) / steps
        coarse = _power(self._factor(ratio * h), coarse_power)
        fine = _power(self._factor(h), fine_power)
        # The moments of a sum of independent increments multiply as exponential series.
        series = [_mean(fine, h, k) / math.factorial(k) for k in range(len(coarse))]
        summed = _power(series, ratio)
        one_step = mp.fsum(c * math.factorial(n) * summed[n] for n, c in enumerate(coarse))
        return mp.mpf(self.x0) ** (fine_power + coarse_power) * one_step ** (steps // ratio)

    def level_variance(self, payoff: Sequence[float], steps: int, ratio: int = 2) -> float:
        """The variance of payoff(fine) - payoff(coarse) on one Brownian path."""
        mixed = functools.partial(self._with_coarse, steps=steps, ratio=ratio)
        mean = self._expectation(payoff, steps) - self._expectation(payoff, steps // ratio)
        return float(self._square_distance(payoff, steps, steps // ratio, mixed) - mean**2)

    def _square_distance(
        self,
        payoff: Sequence[float],
        first: int | None,
        second: int,
        mixed: Callable[[int, int], Any],
    ) -> Any:
        terms = [(power, mp.mpf(c)) for power, c in enumerate(payoff) if c]
        return mp.fsum(
            a * b * (self._moment(i + j, first) + self._moment(i + j, second) - 2 * mixed(i, j))
            for (i, a), (j, b) in itertools.product(terms, repeat=2)
        )
