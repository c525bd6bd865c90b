"""Four standard normals from a counter and a key: Philox4x32-10, then Box-Muller.

The arithmetic is written once. It runs on torch tensors as it stands, and `kernel.py` compiles
the same functions. It uses only operations that IEEE 754 rounds exactly, so both give
the same bits.

Reference: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", SC 2011.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import torch

from kolmoverify.fusion import economised

# A tensor here and a symbol while the kernel is built. A word is 32 bits of a 64-bit integer.
Words: TypeAlias = Any
Reals: TypeAlias = Any

WORD = 0xFFFFFFFF
_SQRT_HALF_BITS = 0x3F3504F3
_ANGLE_UNIT = math.pi / 2 / 2**23
# Polynomials in the square of the reduced argument, with errors below float32 rounding.
_ATANH = [4.0, *economised([Fraction(4, 2 * k + 1) for k in range(1, 9)], 0.0295, 3)]
_SINE = economised([Fraction((-1) ** k, math.factorial(2 * k + 1)) for k in range(9)], 0.617, 4)
_COSINE = economised([Fraction((-1) ** k, math.factorial(2 * k)) for k in range(9)], 0.617, 4)


def philox(
    c0: Words, c1: Words, c2: Words, c3: Words, key0: Words, key1: Words
) -> tuple[Words, Words, Words, Words]:
    """Ten Philox rounds on the counter (c0, c1, c2, c3)."""
    for _ in range(10):
        product0 = (c0 & WORD) * 0xD2511F53
        product2 = (c2 & WORD) * 0xCD9E8D57
        c0, c1, c2, c3 = (
            product2 >> 32 ^ (c1 ^ key0),
            product2,
            product0 >> 32 ^ (c3 ^ key1),
            product0,
        )
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return c0 & WORD, c1 & WORD, c2 & WORD, c3 & WORD


def _cubic(c: list[float], x: Reals) -> Reals:
    return ((x * c[3] + c[2]) * x + c[1]) * x + c[0]


def _square_root(x: Reals) -> Reals:
    # torch's float32 root is not exactly rounded on every CPU; its float64 root, rounded, is.
    return x.double().sqrt().float() if isinstance(x, torch.Tensor) else x.call("sqrt")


def radius(word: Words) -> Reals:
    """sqrt(-2 ln u), where 2^31 u is the word's low 31 bits plus a half."""
    bits = ((word.to(torch.int32) & 0x7FFFFFFF).to(torch.float32) + 0.5).view(torch.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).view(torch.float32)  # in [sqrt(1/2), sqrt(2))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    whole = (31 - exponent).to(torch.float32) * math.log(4)
    return _square_root(whole - s * _cubic(_ATANH, s * s))


def direction(word: Words) -> tuple[Reals, Reals]:
    """One of 2^25 evenly spaced points on the unit circle."""
    word = word.to(torch.int32)
    angle = ((word << 9 >> 9).to(torch.float32) + 0.5) * _ANGLE_UNIT  # within pi/4 of zero
    cosine = _cubic(_COSINE, angle * angle).view(torch.int32)
    sine = (angle * _cubic(_SINE, angle * angle)).view(torch.int32)
    # Two more bits mirror that arc onto the other three quarters of the circle.
    cosine = cosine ^ (word & -0x80000000)
    swap = (cosine ^ sine) & (word << 1 >> 31)
    return (cosine ^ swap).view(torch.float32), (sine ^ swap).view(torch.float32)


def random_words(
    group: Words, path: tuple[Words, Words], stream: Words, seed: tuple[Words, Words]
) -> tuple[Words, Words, Words, Words]:
    """`path` and `seed` are each a low and a high word. The even results are for `radius`."""
    return philox(group, path[0], stream, path[1], *seed)


def four_normals(radii: Sequence[Reals], words: Sequence[Words]) -> list[Reals]:
    """From the radii of the even words, and the odd words."""
    return [r * x for r, word in zip(radii, words[1::2], strict=True) for x in direction(word)]
