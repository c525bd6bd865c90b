"""Division with a remainder, by a constant. Remainders are exact, as torch's are."""

import functools
import math
import struct
import sys

from kolmoverify.fusion.elementary import in_double
from kolmoverify.fusion.graph import DOUBLE, Graph, Node, Unsupported, Value

QUOTIENT_BITS = 50  # that one round of a division removes without error


def _constant(divisor: Value) -> float:
    if not divisor.number or not math.isfinite(divisor.number):
        raise Unsupported("it takes a remainder by something other than a finite constant")
    return divisor.number


def fmod(x: Value, y: Value) -> Value:
    """With the sign of x."""
    size = abs(_constant(y))
    return _real_fmod(x, y.like(size)) if x.is_real else x.apply("srem", size)


def remainder(x: Value, y: Value) -> Value:
    """With the sign of y."""
    rest = fmod(x, y)
    return _is_opposed(rest, y).select(rest + y, rest)


def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    whole = (x - rest) / y if x.is_real else divide_towards_zero(x, y)
    whole = _is_opposed(rest, y).select(whole - 1, whole)
    if not x.is_real:
        return whole
    below = whole.call("floor")  # the quotient may have been rounded off a whole number
    return (whole - below > 0.5).select(below + 1.0, below)


def divide_towards_zero(x: Value, y: Value) -> Value:
    if x.is_real:
        return (x / y).call("trunc")
    return -x if _constant(y) == -1 else x.apply("sdiv", y)


def _is_opposed(rest: Value, y: Value) -> Value:
    return rest < 0 if _constant(y) > 0 else rest > 0


@in_double
def _real_fmod(x: Value, y: Value) -> Value:
    size, divisor = abs(x), _constant(y)
    reduction = (f"modulo_{struct.pack('>d', divisor).hex()}", _reduction(divisor))
    size = x.graph.add("rarely", DOUBLE, size > divisor * 2**QUOTIENT_BITS, size, detail=reduction)
    return _less_multiples(size, divisor).call("copysign", x)


def _less_multiples(x: Value, divisor: float) -> Value:
    """For x >= 0. The quotient may be rounded up to a whole number, which leaves a rest below 0."""
    rest = (x / divisor).call("floor").fma(-divisor, x)
    return (rest < 0.0).select(rest + divisor, rest)


@functools.lru_cache(maxsize=64)
def _reduction(divisor: float) -> tuple[Node, ...]:
    """Long division of a huge number, by ever smaller multiples of the divisor."""
    graph = Graph(max_nodes=1000)
    x = graph.parameter(0, DOUBLE)
    room = sys.float_info.max_exp - math.frexp(divisor)[1]
    for bits in reversed(range(0, room + 1, QUOTIENT_BITS)):
        x = _less_multiples(x, math.ldexp(divisor, bits))
    return graph.needed_for([x])[0]
