"""Elementary functions as plain arithmetic, since calls into the C library do not vectorise.

Each reduces its argument, then sums a Taylor series that is cut below float64 rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence

from kolmoverify.fusion.graph import DOUBLE, Operand, Value

# Each constant is split into float64 parts, so that the reduction loses nothing.
_PI = (math.pi, 1.2246467991473532e-16, -2.9947698097183397e-33)
_LN_2 = (math.log(2), 2.3190468138462996e-17)
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]
_EXPM1 = [1 / math.factorial(k) for k in range(2, 14)]
_ATANH = [2 / (2 * k + 1) for k in range(1, 11)]


def _in_double(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return functools.wraps(function)(lambda x: function(x.cast(DOUBLE)).cast(x.kind))


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _less_multiple(x: Value, multiple: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = multiple.fma(-part, x)
    return x


def at_least(x: Value, bound: Operand) -> Value:
    """Keeps a NaN in x, as `torch.clamp` does."""
    return (x < bound).select(bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    return (x > bound).select(bound, x)


def _shifted_sine(x: Value, shift: float) -> Value:
    """sin(x + shift * pi)."""
    turns = x.fma(1 / math.pi, shift).call("rint")
    r = _less_multiple(x, turns - shift, _PI)
    # Only past 2^52, where neighbouring floats are a radian apart, can r leave this range.
    square = at_most(r * r, 4.0)
    sine = (r * square).fma(_polynomial(_SINE, square), r)
    half = turns * 0.5
    return (abs(r) > 2.0).select(0.0, (half > half.call("floor")).select(-sine, sine))


sin = _in_double(lambda x: _shifted_sine(x, 0.0))
cos = _in_double(lambda x: _shifted_sine(x, 0.5))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """k and p with exp(x) = 2^k (1 + p)."""
    k = (x * (1 / math.log(2))).call("rint")
    r = _less_multiple(x, k, _LN_2)
    return k, (r * r).fma(_polynomial(_EXPM1, r), r)


@_in_double
def exp(x: Value) -> Value:
    k, p = _exp_parts(at_most(at_least(x, -750.0), 710.0))
    half = (k * 0.5).call("floor")  # two factors reach the subnormals and infinity
    return (1.0 + p) * half.apply("power_of_two") * (k - half).apply("power_of_two")


@_in_double
def tanh(x: Value) -> Value:
    k, p = _exp_parts(at_most(abs(x), 20.0) * 2.0)
    scale = k.apply("power_of_two")
    expm1 = scale.fma(p, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).call("copysign", x)


@_in_double
def log(x: Value) -> Value:
    subnormal = x < 2.0**-1022
    normal = subnormal.select(x * 2.0**64, x)
    mantissa, exponent = normal.apply("mantissa"), normal.apply("exponent")
    high = mantissa > math.sqrt(2)
    mantissa = high.select(mantissa * 0.5, mantissa)
    exponent = high.select(exponent + 1.0, exponent) - subnormal.cast(DOUBLE) * 64.0
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = (s * s * s).fma(_polynomial(_ATANH, s * s), s * 2.0)
    regular = exponent.fma(_LN_2[0], exponent.fma(_LN_2[1], series))
    special = x.compare("oeq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) * (x < math.inf)).select(regular, special)


def power(x: Value, exponent: Value) -> Value:
    n = exponent.number
    if n is None or n % 0.5 or abs(n) > 8:
        return x.call("pow", exponent)
    result = x.call("sqrt") if n % 1 else x.like(1.0)
    for _ in range(int(abs(n))):
        result = result * x
    return 1.0 / result if n < 0 else result
