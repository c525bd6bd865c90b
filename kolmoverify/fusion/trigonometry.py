"""Sine and cosine as plain arithmetic."""

import math
from fractions import Fraction

import torch

from kolmoverify.fusion.elementary import (
    ROUNDER,
    at_least,
    at_most,
    economised,
    in_double,
    less_multiple,
    polynomial,
)
from kolmoverify.fusion.graph import Value

_PI = (math.pi, 1.2246467991473532e-16)
_SINE = economised([Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(1, 13)], 2.48, 8)


def _shifted_sine(x: Value, shift: float) -> Value:
    """sin(x + shift * pi)."""
    rounded = x.fma(1 / math.pi, shift) + ROUNDER if shift else x.fma(1 / math.pi, ROUNDER)
    r = less_multiple(x, rounded - ROUNDER - shift, _PI)
    # Only near 2^52, where neighbouring floats are a radian apart, can r leave this range.
    r = at_most(at_least(r, -1.574), 1.574)
    sine = (r * r * r).fma(polynomial(_SINE, r * r), r)
    return (sine.view(torch.int64) ^ rounded.view(torch.int64) << 63).view(torch.float64)


sin = in_double(lambda x: _shifted_sine(x, 0.0))
cos = in_double(lambda x: _shifted_sine(x, 0.5))
