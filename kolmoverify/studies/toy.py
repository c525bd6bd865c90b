"""The thesis' toy problem in closed form, and polynomial least squares on it."""

from collections.abc import Callable

import numpy as np
from numpy.polynomial import Polynomial, legendre

from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.problems.pdes import TOY_PAYOFF, TOY_RATE, TOY_VOLATILITY

EDGE = 6.0
PAYOFF = Polynomial(TOY_PAYOFF)
_nodes, _weights = legendre.leggauss(14)  # exact up to degree 27
NODES, WEIGHTS = EDGE * _nodes, _weights / 2


def formulas(x0: float) -> GBMFormulas:
    return GBMFormulas(TOY_RATE, TOY_VOLATILITY, x0)


def over_the_box(quantity: Callable[[GBMFormulas], float], degree: int = 6) -> Polynomial:
    """A quantity that is a polynomial in the start, from its values at a few starts."""
    starts = EDGE * np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    return Polynomial.fit(starts, [quantity(formulas(float(x))) for x in starts], degree).convert()


def mean(polynomial: Polynomial) -> float:
    return float(WEIGHTS @ polynomial(NODES))


def solution(steps: int | None = None) -> Polynomial:
    """u, or the regression function of Euler's labels."""
    return over_the_box(lambda model: model.expectation(TOY_PAYOFF, steps), 3)


def label_variance(steps: int | None = None) -> Polynomial:
    return over_the_box(lambda model: model.variance(TOY_PAYOFF, steps))


def level_variance(steps: int, coarse: int) -> Polynomial:
    return over_the_box(lambda model: model.level_variance(TOY_PAYOFF, steps, steps // coarse))


def basis(x: np.ndarray, degree: int) -> np.ndarray:
    """Orthonormal on the box, so that distances between fits are those between coefficients."""
    return legendre.legvander(x / EDGE, degree) * np.sqrt(2 * np.arange(degree + 1) + 1)


def coefficients(polynomial: Polynomial, degree: int = 6) -> np.ndarray:
    return WEIGHTS * polynomial(NODES) @ basis(NODES, degree)


def fitting_map(x: np.ndarray, degree: int) -> np.ndarray:
    """For each design (..., m), the matrix that takes labels to the fit's coefficients."""
    design = basis(x, degree)
    return np.linalg.solve(design.mT @ design, design.mT)


def expected_error(
    x: np.ndarray, degree: int, target: Polynomial, variance: Polynomial
) -> np.ndarray:
    """The fit's squared distance from the target for each design, with the labels' noise
    integrated out."""
    fit, true = fitting_map(x, degree), coefficients(target)
    noise_free = np.einsum("...km,...m->...k", fit, target(x))
    bias = ((noise_free - true[: degree + 1]) ** 2).sum(-1) + (true[degree + 1 :] ** 2).sum()
    return bias + ((fit**2).sum(-2) * variance(x)).sum(-1)
