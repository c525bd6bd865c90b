"""Elementary functions as plain arithmetic, since calls into the C library do not vectorise.

Each reduces its argument, then sums a polynomial whose error is below float64 rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from kolmoverify.fusion.graph import DOUBLE, Operand, Value


def economised(series: Sequence[Fraction], reach: float, terms: int) -> list[float]:
    """A power series on [0, reach], cut to `terms` coefficients with nearly the least error.

    Each dropped power is traded for the rest of the Chebyshev polynomial of its degree.
    """
    kept = list(series)
    for n in reversed(range(terms, len(series))):
        chebyshev = [
            Fraction(n * math.comb(n + k, 2 * k), n + k) * (-4 / Fraction(reach)) ** k
            for k in range(n + 1)
        ]
        kept = [kept[k] - kept[n] * chebyshev[k] / chebyshev[n] for k in range(n)]
    return [float(coefficient) for coefficient in kept]


# Each constant is split into float64 parts, so that the reduction loses nothing.
_LN_2 = (math.log(2), 2.3190468138462996e-17)
ROUNDER = 1.5 * 2**52  # adding it rounds to a whole number, which is left in the lowest bits
_EXPM1 = [1 / math.factorial(k) for k in range(2, 14)]
_ATANH = economised([Fraction(2, 2 * k + 1) for k in range(1, 13)], 0.0295, 7)


def in_double(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return functools.wraps(function)(lambda x: function(x.cast(DOUBLE)).cast(x.kind))


def polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """By Estrin's scheme: terms are paired, then pairs of them, so that few wait for each other."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def less_multiple(x: Value, multiple: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = multiple.fma(-part, x)
    return x


def at_least(x: Value, bound: Operand) -> Value:
    """Keeps a NaN in x, as `torch.clamp` does."""
    return (x < bound).select(bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    return (x > bound).select(bound, x)


def _power_of_two(k: Value) -> Value:
    return ((k + (ROUNDER + 1023)).view(torch.int64) << 52).view(torch.float64)


def _mantissa_and_exponent(x: Value) -> tuple[Value, Value]:
    bits = x.view(torch.int64)
    mantissa = (bits & (2**52 - 1) | 1023 << 52).view(torch.float64)
    return mantissa, (bits >> 52 | (1023 + 52) << 52).view(torch.float64) - (2.0**52 + 1023)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """k and p with exp(x) = 2^k (1 + p)."""
    k = (x * (1 / math.log(2))).call("rint")
    r = less_multiple(x, k, _LN_2)
    return k, (r * r).fma(polynomial(_EXPM1, r), r)


@in_double
def exp(x: Value) -> Value:
    k, p = _exp_parts(at_most(at_least(x, -750.0), 710.0))
    half = (k * 0.5).call("floor")  # two factors reach the subnormals and infinity
    return (1.0 + p) * _power_of_two(half) * _power_of_two(k - half)


@in_double
def tanh(x: Value) -> Value:
    k, p = _exp_parts(at_most(abs(x), 20.0) * 2.0)
    scale = _power_of_two(k)
    expm1 = scale.fma(p, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).call("copysign", x)


@in_double
def log(x: Value) -> Value:
    subnormal = x < 2.0**-1022
    mantissa, exponent = _mantissa_and_exponent(subnormal.select(x * 2.0**64, x))
    high = mantissa > math.sqrt(2)
    mantissa = high.select(mantissa * 0.5, mantissa)
    exponent = high.select(exponent + 1.0, exponent) - subnormal.cast(DOUBLE) * 64.0
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = (s * s * s).fma(polynomial(_ATANH, s * s), s * 2.0)
    regular = exponent.fma(_LN_2[0], exponent.fma(_LN_2[1], series))
    special = x.compare("oeq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(regular, special)


def power(x: Value, exponent: Value) -> Value:
    n = exponent.number
    if n is None or n % 0.5 or abs(n) > 8:
        return x.call("pow", exponent)
    result = x.call("sqrt") if n % 1 else x.like(1.0)
    for _ in range(int(abs(n))):
        result = result * x
    return 1.0 / result if n < 0 else result
