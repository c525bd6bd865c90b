"""Four standard normals from a counter and a key: Philox4x32-10, then Box-Muller.

The arithmetic is written once. It runs on torch tensors as it stands, and `kernel.py` compiles
the same functions for scalars. It uses only operations that IEEE 754 rounds exactly, so both give
the same bits.

Reference: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", SC 2011.
"""

import math
from typing import Any, TypeAlias

import numpy as np
import torch

# A tensor here and a scalar inside the kernel. Words are 32-bit values held in 64-bit integers.
Words: TypeAlias = Any
Reals: TypeAlias = Any

WORD = 0xFFFFFFFF
TAIL_CUTOFF = math.sqrt(2 * 32 * math.log(2))
"""No normal is larger in magnitude (6.66): the smallest uniform is 2^-32."""

_HALF, _ONE, _TWO = np.float32(0.5), np.float32(1), np.float32(2)
_LN_4 = np.float32(math.log(4))
_SQRT_HALF_BITS = 0x3F3504F3
_ANGLE_UNIT = np.float32(math.pi / 2 / 2**23)
# Taylor coefficients, cut where the remainder is below float32 rounding on the reduced range.
_ATANH = tuple(np.float32(4 / k) for k in (1, 3, 5, 7, 9))
_SINE = tuple(np.float32((-1) ** k / math.factorial(2 * k + 1)) for k in range(5))
_COSINE = tuple(np.float32((-1) ** k / math.factorial(2 * k)) for k in range(5))


def to_int32(words: Words) -> Words:
    return words.to(torch.int32)


def to_float32(integers: Words) -> Reals:
    return integers.to(torch.float32)


def bits_of(reals: Reals) -> Words:
    return reals.view(torch.int32)


def from_bits(integers: Words) -> Reals:
    return integers.view(torch.float32)


def square_root(reals: Reals) -> Reals:
    # torch's float32 root is not exactly rounded on every CPU; its float64 root, rounded, is.
    return reals.double().sqrt().float()


def philox(
    c0: Words, c1: Words, c2: Words, c3: Words, key0: int, key1: int
) -> tuple[Words, Words, Words, Words]:
    """Ten Philox rounds on the counter (c0, c1, c2, c3)."""
    for _ in range(10):
        product0 = (c0 & WORD) * 0xD2511F53
        product2 = (c2 & WORD) * 0xCD9E8D57
        c0, c1, c2, c3 = (product2 >> 32) ^ c1 ^ key0, product2, (product0 >> 32) ^ c3 ^ key1, product0
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return c0 & WORD, c1 & WORD, c2 & WORD, c3 & WORD


def quartic(c: tuple[Any, ...], x: Reals) -> Reals:
    return (((x * c[4] + c[3]) * x + c[2]) * x + c[1]) * x + c[0]


def radius(word: Words) -> Reals:
    """sqrt(-2 ln u) for the uniform u made of the word's low 31 bits."""
    u = to_float32(to_int32(word & 0x7FFFFFFF)) + _HALF  # 2^31 times the uniform
    exponent = to_int32(bits_of(u) - _SQRT_HALF_BITS) >> 23
    mantissa = from_bits(bits_of(u) - (exponent << 23))  # in [sqrt(1/2), sqrt(2))
    s = (mantissa - _ONE) / (mantissa + _ONE)
    return square_root(to_float32(to_int32(31 - exponent)) * _LN_4 - s * quartic(_ATANH, s * s))


def direction(word: Words) -> tuple[Reals, Reals]:
    """One of 2^25 evenly spaced points on the unit circle."""
    word = to_int32(word)
    angle = (to_float32(to_int32(word << 9) >> 9) + _HALF) * _ANGLE_UNIT  # within pi/4 of zero
    cosine = bits_of(quartic(_COSINE, angle * angle))
    sine = bits_of(angle * quartic(_SINE, angle * angle))
    # Two more bits mirror that arc onto the other three quarters of the circle.
    cosine = cosine ^ (word & -0x80000000)
    swap = (cosine ^ sine) & (to_int32(word << 1) >> 31)
    return from_bits(cosine ^ swap), from_bits(sine ^ swap)


def box_muller(radius_word: Words, angle_word: Words) -> tuple[Reals, Reals]:
    length = radius(radius_word)
    x, y = direction(angle_word)
    return length * x, length * y
