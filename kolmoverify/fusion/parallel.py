"""Share a fused step's paths among threads."""

from typing import Any

import numba


@numba.njit(parallel=True, nogil=True, cache=True)
def run_tiles(entry: Any, table: int, t0: float, h: float, paths: int, tile: int) -> None:
    for i in numba.prange((paths + tile - 1) // tile):
        entry(table, t0, h, i * tile, min(paths, (i + 1) * tile))
