"""Sine and cosine as plain arithmetic.

The argument is reduced to within pi/4 of a multiple of pi/2. Near a peak the result is then
1 - r^2 (...), which is exact at the peak and never above 1.
"""

import functools
import math
from fractions import Fraction

import torch

from kolmoverify.fusion.elementary import ROUNDER, economised, in_double, less_multiple, polynomial
from kolmoverify.fusion.graph import BOOL, DOUBLE, LONG, Graph, Node, Value

# Up to HUGE, two float64 parts of pi/2 leave an error of 1e-20 in the reduced argument.
HUGE = 2.0**40
_HALF_PI = (math.pi / 2, 6.123233995736766e-17)
_REACH = 0.618  # of the reduced argument's square, with room for a rounded quotient
_SINE = economised(
    [Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(1, 12)], _REACH, 6
)
_COSINE = economised([Fraction((-1) ** k, math.factorial(2 * k)) for k in range(1, 12)], _REACH, 7)

WORD_BITS, MANTISSA_BITS, EXPONENT_BIAS = 64, 52, 1023
_WORDS = 19  # of 1 / (2 pi): one of zeros, those that the largest exponent skips, and two more


def _whole(predicate: str, left: Value, right: int) -> Value:
    """Compares whole numbers, with all their bits."""
    return left.graph.add("compare", BOOL, left, left.like(right), detail=predicate)


def _quarter_turns(x: Value) -> tuple[Value, Value, Value]:
    """k, sin r and cos r for x = k pi/2 + r. Only the lowest bits of k are meant."""
    x = x.graph.add("rarely", DOUBLE, abs(x) > HUGE, x, detail=("within_one_turn", _reduction()))
    rounded = x.fma(2 / math.pi, ROUNDER)
    r = less_multiple(x, rounded - ROUNDER, _HALF_PI)
    square = r * r
    # Written as a product, so that the sine of -0 is -0.
    sine = r * square.fma(polynomial(_SINE, square), 1.0)
    return rounded.view(torch.int64), sine, square.fma(polynomial(_COSINE, square), 1.0)


def _turned(turns: Value, sine: Value, cosine: Value) -> Value:
    """sin(turns pi/2 + r). The lowest bit swaps sine and cosine, and the next flips the sign."""
    is_odd = _whole("slt", turns << 63, 0)
    size = is_odd.select(cosine, sine).view(torch.int64)
    return (size ^ ((turns << 62) & -(2**63))).view(torch.float64)


@in_double
def sin(x: Value) -> Value:
    return _turned(*_quarter_turns(x))


@in_double
def cos(x: Value) -> Value:
    turns, sine, cosine = _quarter_turns(x)
    return _turned(turns + 1, sine, cosine)


@functools.cache
def _reduction() -> tuple[Node, ...]:
    """A huge x less its nearest multiple of 2 pi, by the method of Payne and Hanek (1983).

    With x = m 2^e for a whole m, the bits of 1 / (2 pi) up to place e add only whole turns. The
    next 128 give the fraction of a turn, and whole numbers that wrap around keep just that.
    """
    graph = Graph(max_nodes=1000)
    x = graph.parameter(0, DOUBLE)
    bits = abs(x).view(torch.int64)
    m = bits & (2**MANTISSA_BITS - 1) | 2**MANTISSA_BITS
    skipped = (bits >> MANTISSA_BITS) + (WORD_BITS - EXPONENT_BIAS - MANTISSA_BITS)
    first, second, third = (_word_of_a_turn((skipped >> 6) + number) for number in range(3))
    shift = skipped & (WORD_BITS - 1)

    def window(high: Value, low: Value) -> Value:
        return high.apply("shl", shift) | (low >> 1).apply("lshr", shift ^ (WORD_BITS - 1))

    def upper_product(a: Value, b: Value) -> Value:
        """Bits 64 to 127 of a b, but for a carry."""
        a_high, a_low, b_high, b_low = a >> 32, a & 0xFFFFFFFF, b >> 32, b & 0xFFFFFFFF
        return a_high * b_high + (a_high * b_low >> 32) + (a_low * b_high >> 32)

    fraction = m * window(first, second) + upper_product(m, window(second, third))
    angle = fraction.cast(DOUBLE) * (2 * math.pi / 2**WORD_BITS)
    reduced = x.isinf().select(math.nan, (x < 0.0).select(-angle, angle))
    return graph.needed_for([reduced])[0]


def _word_of_a_turn(number: Value) -> Value:
    """Word `number` of the binary digits of 1 / (2 pi), where word 0 lies before the point."""
    word = number.graph.constant(0, LONG)
    for place, digits in enumerate(_digits_of_a_turn()):
        word = _whole("eq", number, place).select(digits, word)
    return word


@functools.cache
def _digits_of_a_turn() -> list[int]:
    """By Machin's formula, pi/4 = 4 atan(1/5) - atan(1/239), in whole numbers."""
    one = 2 ** (WORD_BITS * _WORDS)

    def inverse_tangent(n: int) -> int:
        powers = range(1, WORD_BITS * _WORDS, 2)
        return sum((-1) ** (power // 2) * (one // (power * n**power)) for power in powers)

    turn = 8 * (4 * inverse_tangent(5) - inverse_tangent(239))
    digits = (one * one // turn >> WORD_BITS).to_bytes(8 * _WORDS, "big")
    return [int.from_bytes(digits[8 * i : 8 * i + 8], "big", signed=True) for i in range(_WORDS)]
