"""Exponentials, logarithms and powers as plain arithmetic.

Calls into the C library would not vectorise, and a GPU has none. Each function reduces its
argument, then sums a polynomial whose error is below float64 rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from kolmoverify.fusion.graph import DOUBLE, Operand, Unsupported, Value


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
_SINH = [1 / math.factorial(2 * k + 1) for k in range(9)]
_ATANH = economised([Fraction(2, 2 * k + 1) for k in range(1, 13)], 0.0295, 7)
# Past these, exp(-x) is 0, exp(x) / 2 is infinite, and 1 is lost beside exp(x).
_VANISHED, _OVERFLOWN, _SWAMPS_ONE = 750.0, 711.0, 40.0
MOST_FACTORS = 8  # of a power that is multiplied out


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    @functools.wraps(function)
    def rounded_at_the_end(*values: Value) -> Value:
        return function(*[value.cast(DOUBLE) for value in values]).cast(values[0].kind)

    return rounded_at_the_end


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


def _scaled(x: Value, k: Value) -> Value:
    """x 2^k. Two factors reach the subnormals and infinity."""
    both = (k + (ROUNDER + 2 * 1023)).view(torch.int64)  # the sum of their biased exponents
    half = both >> 1
    return x * (half << 52).view(torch.float64) * (both - half << 52).view(torch.float64)


def _mantissa_and_exponent(x: Value) -> tuple[Value, Value]:
    bits = x.view(torch.int64)
    mantissa = (bits & (2**52 - 1) | 1023 << 52).view(torch.float64)
    return mantissa, (bits >> 52 | (1023 + 52) << 52).view(torch.float64) - (2.0**52 + 1023)


def _exp_parts(x: Value, lowest: float, highest: float, rest: Operand = 0.0) -> tuple[Value, Value]:
    """k and p with exp(x + rest) = 2^k (1 + p), after x is clamped. The rest is x's rounding."""
    x = x if lowest == 0 else at_least(x, lowest)
    x = at_most(x, highest)
    k = x.fma(1 / math.log(2), ROUNDER) - ROUNDER
    r = less_multiple(x, k, _LN_2) + rest
    return k, (r * r).fma(polynomial(_EXPM1, r), r)


def exp_of_sum(x: Value, rest: Operand) -> Value:
    """Of a float64 and what was lost in rounding it, which would be x ulps of the result."""
    if isinstance(rest, Value):
        rest = (abs(x) < _VANISHED).select(rest, 0.0)
    k, p = _exp_parts(x, -_VANISHED, _OVERFLOWN, rest)
    return _scaled(1.0 + p, k)


@in_double
def exp(x: Value) -> Value:
    return exp_of_sum(x, 0.0)


@in_double
def exp2(x: Value) -> Value:
    product = x * _LN_2[0]
    return exp_of_sum(product, x.fma(_LN_2[1], x.fma(_LN_2[0], -product)))


@in_double
def expm1(x: Value) -> Value:
    k, p = _exp_parts(x, -_SWAMPS_ONE, _OVERFLOWN)
    scale = _power_of_two(k)
    return (x > _SWAMPS_ONE).select(_scaled(1.0 + p, k), scale.fma(p, scale - 1.0))


@in_double
def tanh(x: Value) -> Value:
    k, p = _exp_parts(abs(x) * 2.0, 0.0, _SWAMPS_ONE)
    scale = _power_of_two(k)
    grown = scale.fma(p, scale - 1.0)
    return (grown / (grown + 2.0)).call("copysign", x)


def _half_exp(x: Value) -> Value:
    """exp(|x|) / 2, which is finite a little longer than exp(|x|)."""
    k, p = _exp_parts(abs(x), 0.0, _OVERFLOWN)
    return _scaled(1.0 + p, k - 1.0)


@in_double
def cosh(x: Value) -> Value:
    half = _half_exp(x)
    return half + 0.25 / half


@in_double
def sinh(x: Value) -> Value:
    half, near_zero = _half_exp(x), x * polynomial(_SINH, x * x)
    return (abs(x) < 1.0).select(near_zero, (half - 0.25 / half).call("copysign", x))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """k and l with log(x) = k log(2) + l, for a finite x above 0."""
    subnormal = x < 2.0**-1022
    mantissa, exponent = _mantissa_and_exponent(subnormal.select(x * 2.0**64, x))
    high = mantissa > math.sqrt(2)
    mantissa = high.select(mantissa * 0.5, mantissa)
    exponent = high.select(exponent + 1.0, exponent) - subnormal.select(x.like(64.0), 0.0)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return exponent, (s * s * s).fma(polynomial(_ATANH, s * s), s * 2.0)


def _logarithm(x: Value, regular: Value) -> Value:
    """`regular`, with the values of every logarithm where x is not finite and above 0."""
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(regular, special)


@in_double
def log(x: Value) -> Value:
    k, rest = _log_parts(x)
    return _logarithm(x, k.fma(_LN_2[0], k.fma(_LN_2[1], rest)))


@in_double
def log2(x: Value) -> Value:
    k, rest = _log_parts(x)
    return _logarithm(x, rest.fma(1 / math.log(2), k))


@in_double
def log10(x: Value) -> Value:
    return log(x) / math.log(10)


@in_double
def log1p(x: Value) -> Value:
    total = 1.0 + x
    lost = (x - (total - 1.0)) / total
    return lost.isfinite().select(log(total) + lost, log(total))


@in_double
def asinh(x: Value) -> Value:
    size = abs(x)
    excess = size + size * size / (1.0 + size.fma(size, 1.0).call("sqrt"))
    return _log1p_or_log_of_twice(size, excess).call("copysign", x)


@in_double
def acosh(x: Value) -> Value:
    excess = (x - 1.0) + (x - 1.0).call("sqrt") * (x + 1.0).call("sqrt")
    return _log1p_or_log_of_twice(x, excess)


def _log1p_or_log_of_twice(x: Value, excess: Value) -> Value:
    """log(1 + excess), where that tends to log(2 x) and the excess may overflow."""
    is_large = x > 2.0**53
    return log1p(is_large.select(x, excess)) + is_large.select(x.like(_LN_2[0]), 0.0)


@in_double
def atanh(x: Value) -> Value:
    size = abs(x)
    return (log1p(2.0 * size / (1.0 - size)) * 0.5).call("copysign", x)


def power_by_number(x: Value, exponent: Value) -> Value:
    """Torch has these formulas for a Python number, and they differ from pow at the extremes."""
    match exponent.number:
        case 0.5:
            return x.call("sqrt")
        case -0.5:
            return 1.0 / x.call("sqrt")
        case -2.0:
            return 1.0 / (x * x)
    return power(x, exponent)


def power(x: Value, exponent: Value) -> Value:
    n = exponent.number
    if not x.is_real and n not in range(MOST_FACTORS + 1):
        raise Unsupported("it takes a high or computed power of whole numbers")
    if n is None or not abs(n) <= MOST_FACTORS or n % 0.5:
        return _any_power(x, exponent)
    result = x.like(1.0)
    if n % 1:
        x = x.equals(-math.inf).select(math.inf, x.equals(0.0).select(0.0, x))
        result = x.call("sqrt") if n > 0 else 1.0 / x.call("sqrt")
    factor = x if n >= 0 else 1.0 / x  # inverted first, or x^-n would overflow too early
    for _ in range(int(abs(n))):
        result = result * factor
    return result


@in_double
def _any_power(x: Value, y: Value) -> Value:
    """With the special cases of C's pow. The error is up to about 1 + |y| / 4 ulps."""
    size = abs(x)
    k, rest = _log_parts(size)
    high = _logarithm(size, k.fma(_LN_2[0], rest))
    low = k.fma(_LN_2[1], k.fma(_LN_2[0], -high) + rest)
    product = y * high
    result = exp_of_sum(product, y.fma(low, y.fma(high, -product)))
    outside = (x < 0.0) & (x > -math.inf)
    if y.number is not None and y.number % 1 > 0:
        return outside.select(math.nan, result)
    is_whole = y.call("floor").equals(y)
    is_odd = is_whole & ~(y * 0.5).call("floor").equals(y * 0.5)
    result = is_odd.select(result.call("copysign", x), result)
    result = (outside & ~is_whole).select(math.nan, result)
    return (y.equals(0.0) | x.equals(1.0) | size.equals(1.0) & y.isinf()).select(1.0, result)
