"""Inverse trigonometric functions and the error function, as plain arithmetic."""

import functools
import math
from fractions import Fraction

import numpy as np

from kolmoverify.fusion.elementary import at_most, economised, exp_of_sum, in_double, polynomial
from kolmoverify.fusion.graph import Value

_TAN_EIGHTH_TURN = math.sqrt(2) - 1  # tan(pi / 8)
_ERFC_CENTRE, _ERFC_DEGREE = 3.75, 23
_ERFC_VANISHED = 28.0


@functools.cache
def _atan_series() -> list[float]:
    """Of atan(z) / z in z^2, up to tan(pi / 8)."""
    return economised([Fraction((-1) ** k, 2 * k + 1) for k in range(22)], 0.172, 12)


@functools.cache
def _erf_series() -> list[float]:
    """Of erf(x) / x in x^2, up to 1."""
    series = [Fraction((-1) ** k, math.factorial(k) * (2 * k + 1)) for k in range(19)]
    return [2 / math.sqrt(math.pi) * each for each in economised(series, 1.0, 12)]


@functools.cache
def _erfc_series() -> list[float]:
    """(1 + 2 x) exp(x^2) erfc(x) is nearly level in u = (x - c) / (x + c), for all x >= 0.

    Shepherd and Laframboise, Math. Comp. 36, 1981.
    """
    from scipy.special import erfcx  # slow to load, and few steps need it

    def level(u: np.ndarray) -> np.ndarray:
        x = _ERFC_CENTRE * (1 + u) / (1 - u)
        return (1 + 2 * x) * erfcx(x)

    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(16 * _ERFC_DEGREE)  # many, so that their rounding averages out
    return chebyshev.cheb2poly(chebyshev.chebfit(nodes, level(nodes), _ERFC_DEGREE)).tolist()


def _angle(y: Value, x: Value) -> Value:
    """Of a point in the first quadrant."""
    is_steep = y > x
    short, long = is_steep.select(x, y), is_steep.select(y, x)
    # 0 / 0 and inf / inf have the angles that C gives them.
    slope = short.equals(long).select(long.equals(0.0).select(x.like(0.0), 1.0), short / long)
    is_turned = slope > _TAN_EIGHTH_TURN
    z = is_turned.select((slope - 1.0) / (slope + 1.0), slope)
    angle = z.fma(polynomial(_atan_series(), z * z), is_turned.select(x.like(math.pi / 4), 0.0))
    return is_steep.select(math.pi / 2 - angle, angle)


@in_double
def atan2(y: Value, x: Value) -> Value:
    angle = _angle(abs(y), abs(x))
    return x.signbit().select(math.pi - angle, angle).call("copysign", y)


@in_double
def atan(x: Value) -> Value:
    return _angle(abs(x), x.like(1.0)).call("copysign", x)


def _other_leg(x: Value) -> Value:
    return ((1.0 - x) * (1.0 + x)).call("sqrt")


@in_double
def asin(x: Value) -> Value:
    return _angle(abs(x), _other_leg(x)).call("copysign", x)


@in_double
def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)


def _tail(x: Value) -> Value:
    """erfc(|x|)."""
    x = at_most(abs(x), _ERFC_VANISHED)
    level = polynomial(_erfc_series(), (x - _ERFC_CENTRE) / (x + _ERFC_CENTRE))
    square = x * x
    return exp_of_sum(-square, (-x).fma(x, square)) * (level / x.fma(2.0, 1.0))


@in_double
def erfc(x: Value) -> Value:
    return (x < 0.0).select(2.0 - _tail(x), _tail(x))


@in_double
def erf(x: Value) -> Value:
    near_zero = x * polynomial(_erf_series(), x * x)
    return (abs(x) < 1.0).select(near_zero, (1.0 - _tail(x)).call("copysign", x))
