"""The functions of `philox.py` as a routine, and a program that fills a table with its normals."""

import functools

import torch
from torch import Tensor

from kolmoverify.fusion import DOUBLE, KINDS, LONG, Graph, Routine, kernel_for, padded, routine_of
from kolmoverify.fusion.program import Call, Cells, Program, Repeat, Save, Scalar, bits_of, counter
from kolmoverify.noise.philox import four_normals
from kolmoverify.runtime import Runtime

GROUP = 4  # normals that one counter gives
NODES_PER_NORMAL = 50
PATHS_PER_WORD = 2**32
"""Paths that are drawn together share the high word of their numbers, which saves two rounds."""
_ADDRESS_WORDS = 6


@functools.cache
def normals_routine(dtype: torch.dtype) -> Routine:
    """Writes one group of normals. Its parameters are the group, the number of the launch's first
    path, its high word, the stream and the two key words, and then a scale for each normal."""
    graph = Graph(max_nodes=1000)
    group, first, high, stream, *key = (graph.parameter(i, LONG) for i in range(_ADDRESS_WORDS))
    normals = four_normals(group, (first + graph.path, high), stream, (key[0], key[1]))
    scales = [graph.parameter(_ADDRESS_WORDS + row, DOUBLE).to(dtype) for row in range(GROUP)]
    rows = {(0, row): normals[row].to(dtype) * scales[row] for row in range(GROUP)}
    return routine_of(graph, rows, buffers=1, parameters=_ADDRESS_WORDS + GROUP)


@functools.cache
def _table_program(dtype: torch.dtype) -> Program:
    arguments = [Scalar.argument(number) for number in range(3 + _ADDRESS_WORDS)]
    table, groups, scale, first_group, *address = arguments
    cells, group = Cells(0, KINDS[dtype], GROUP), counter(0)
    draw = Call(0, (cells,), (first_group + group, *address, *[scale] * GROUP))
    body = Repeat(group, groups, (draw, Save(cells, table, group)))
    return Program((body,), (cells,), len(arguments))


def draw(
    key: tuple[int, int],
    stream: int,
    groups: range,
    paths: range,
    scale: float,
    dtype: torch.dtype,
    runtime: Runtime,
) -> Tensor:
    """Scaled normals of shape (groups, 4, paths). The paths must share their high word."""
    kernel = kernel_for(_table_program(dtype), [normals_routine(dtype)], runtime)
    table = torch.empty(len(groups), GROUP, padded(len(paths)), dtype=dtype, device=runtime.device)
    address = (groups.start, paths.start, paths.start // PATHS_PER_WORD, stream, *key)
    arguments = (table.data_ptr(), len(groups), bits_of(scale), *address)
    kernel(table.shape[-1], arguments, work=len(groups) * GROUP * NODES_PER_NORMAL)
    return table[..., : len(paths)]
