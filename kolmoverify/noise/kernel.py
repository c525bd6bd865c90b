"""The functions of `philox.py`, compiled by Numba into one threaded, vectorised kernel."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload, register_jitable

from kolmoverify.noise import philox as shared
from kolmoverify.noise.philox import box_muller, philox

TILE = 512  # its words and normals stay in the first-level cache
# The loops vectorise only when every call is inlined and division raises nothing.
_INLINE = {"error_model": "numpy", "forceinline": True}


def _on_scalars(function: Callable[..., Any], scalar_form: Callable[..., Any]) -> None:
    overload(function, jit_options=_INLINE, strict=False)(lambda x: scalar_form)


_on_scalars(shared.to_int32, lambda x: np.int32(x))
_on_scalars(shared.to_float32, lambda x: np.float32(np.int32(x)))
_on_scalars(shared.bits_of, lambda x: np.float32(x).view(np.int32))
_on_scalars(shared.from_bits, lambda x: np.int32(x).view(np.float32))
_on_scalars(shared.square_root, lambda x: np.sqrt(x))
for _function in (philox, shared.quartic, shared.radius, shared.direction, box_muller):
    register_jitable(**_INLINE)(_function)


@register_jitable(error_model="numpy")
def _fill_words(
    words: np.ndarray, quad: int, first: int, stride: int, stream: int, key0: int, key1: int
) -> None:
    for i in range(words.shape[1]):
        index = first + i * stride
        words[0, i], words[1, i], words[2, i], words[3, i] = philox(
            quad, index, stream, index >> 32, key0, key1
        )


@register_jitable(error_model="numpy")
def _fill_pair(pair: np.ndarray, radius_words: np.ndarray, angle_words: np.ndarray) -> None:
    for i in range(len(radius_words)):
        pair[0, i], pair[1, i] = box_muller(radius_words[i], angle_words[i])


@register_jitable(error_model="numpy")
def _write_scaled(target: np.ndarray, normals: np.ndarray, scale: float) -> None:
    for i in range(len(target)):
        target[i] = normals[i] * scale


@register_jitable(error_model="numpy")
def _fill_tile(
    out: np.ndarray,
    tile: int,
    row: int,
    quad: int,
    first_quad: int,
    first: int,
    stream: int,
    key0: int,
    key1: int,
    scale: float,
) -> None:
    steps, rows, length = out.shape
    start, stop = tile * TILE, min(length, (tile + 1) * TILE)
    words = np.empty((4, stop - start), np.int32)
    pair = np.empty((2, stop - start), np.float32)
    _fill_words(words, first_quad + quad, first + start * rows + row, rows, stream, key0, key1)
    for word in range(min(4, steps - 4 * quad)):
        if word % 2 == 0:
            _fill_pair(pair, words[word], words[word + 1])
        _write_scaled(out[4 * quad + word, row, start:stop], pair[word % 2], scale)


@numba.njit(parallel=True, nogil=True, cache=True, error_model="numpy")
def fill(
    out: np.ndarray, first_quad: int, first: int, stream: int, key0: int, key1: int, scale: float
) -> None:
    """Set out[step, row, i] to scale times the normal with index first + i * rows + row.

    The three stages are separate loops so that each runs at its own full vector width.
    """
    steps, rows, length = out.shape
    tiles, quads = (length + TILE - 1) // TILE, (steps + 3) // 4
    for job in numba.prange(tiles * rows * quads):
        rest, quad = divmod(np.int64(job), quads)
        tile, row = divmod(rest, rows)
        _fill_tile(out, tile, row, quad, first_quad, first, stream, key0, key1, scale)
