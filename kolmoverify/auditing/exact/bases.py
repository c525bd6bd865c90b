"""Functions of a state, held by their values on a grid."""

import itertools
import math

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander


class Circle:
    """Trigonometric polynomials with this many harmonics."""

    def __init__(self, harmonics: int) -> None:
        self._waves = np.arange(1, harmonics + 1)
        size = 2 * harmonics + 1
        self.points = 2 * np.pi * np.arange(-harmonics, harmonics + 1) / size
        self.fit = np.linalg.inv(self.at(self.points))
        """From values at the points to coefficients."""

    def at(self, x: np.ndarray) -> np.ndarray:
        """The basis functions 1, cos kx and sin kx, along a new last axis."""
        angles = x[..., None] * self._waves
        return np.concatenate([np.ones((*x.shape, 1)), np.cos(angles), np.sin(angles)], axis=-1)

    @property
    def derivative(self) -> np.ndarray:
        """From the coefficients of a function to those of its derivative."""
        turn = np.kron([[0, 1], [-1, 0]], np.diag(self._waves))
        return np.pad(turn, (1, 0))


class Polynomials:
    """Of this total degree, in `count` variables that are roughly standard normal."""

    def __init__(self, count: int, degree: int) -> None:
        self._degree = degree
        powers = itertools.product(range(degree + 1), repeat=count)
        self._powers = [each for each in powers if sum(each) <= degree]
        self.points, weights = tensor_rule([hermegauss(degree + 1)] * count)
        self.fit = self.at(self.points).T * weights
        """From values at the points to coefficients. The basis is orthonormal under the rule."""

    def at(self, values: np.ndarray) -> np.ndarray:
        """From (..., count) to the products of Hermite polynomials, (..., basis)."""
        norms = np.sqrt([math.factorial(k) for k in range(self._degree + 1)])
        basis = np.ones((*values.shape[:-1], len(self._powers)))
        for variable, powers in enumerate(np.transpose(self._powers)):
            basis *= (hermevander(values[..., variable], self._degree) / norms)[..., powers]
        return basis


def tensor_rule(rules: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The product of rules in one variable: nodes (count, variables), and weights of sum 1."""
    nodes = np.array([*itertools.product(*(nodes for nodes, _ in rules))])
    weights = np.prod([*itertools.product(*(weights for _, weights in rules))], axis=1)
    return nodes, weights / weights.sum()
