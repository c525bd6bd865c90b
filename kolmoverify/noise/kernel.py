"""The functions of `philox.py`, compiled into one threaded, vectorised CPU kernel.

It is assembled like a fused step. Numba's own front end takes seconds to compile the same code,
and picks a narrower vector width.
"""

import functools

import torch

from kolmoverify.fusion import DOUBLE, LANES, LONG, Feed, Graph, Launcher, Program, padded
from kolmoverify.noise.philox import four_normals

TILE = 4096


@functools.cache
def _launcher(dtype: torch.dtype) -> Launcher:
    graph = Graph(max_nodes=1000)
    first_group, first_path, stream, key0, key1 = (graph.parameter(i, LONG) for i in range(5))
    scale = graph.parameter(5, DOUBLE).to(dtype)
    normals = four_normals(first_group + graph.step, first_path + graph.path, stream, (key0, key1))
    nodes, positions = graph.needed_for([normal.to(dtype) * scale for normal in normals])
    stores = tuple((0, row, position) for row, position in enumerate(positions))
    return Launcher(Program(nodes, stores, buffers=1, lanes=LANES))


def draw(
    key: tuple[int, int], stream: int, groups: range, paths: range, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    """Scaled normals of shape (groups, 4, paths)."""
    out = torch.empty(len(groups), 4, padded(len(paths)), dtype=dtype)
    _launcher(dtype)([out], (groups.start, paths.start, stream, *key, float(scale)), len(out), TILE)
    return out[..., : len(paths)]


def feed(
    key: tuple[int, int],
    stream: int,
    steps: range,
    paths: range,
    width: int,
    scale: float,
    dtype: torch.dtype,
) -> Feed:
    assert steps.start * width % 4 == 0
    parameters = (steps.start * width // 4, paths.start, stream, *key, float(scale))
    return Feed(_launcher(dtype), parameters, (len(steps), len(paths), width), dtype.itemsize)
