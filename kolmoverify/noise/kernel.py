"""The functions of `philox.py` as routines, and a program that fills a table with its normals."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kolmoverify.fusion import DOUBLE, KINDS, LONG, Graph, Routine, kernel_for, padded, routine_of
from kolmoverify.fusion.graph import FLOAT, INT
from kolmoverify.fusion.program import (
    Call,
    Cells,
    Program,
    Repeat,
    Save,
    Scalar,
    Whole,
    bits_of,
    counter,
)
from kolmoverify.noise.philox import four_normals, radius, random_words
from kolmoverify.runtime import Runtime

GROUP = 4  # normals that one counter gives
NODES_PER_NORMAL = 50
PATHS_PER_WORD = 2**32
"""Paths that are drawn together share the high word of their numbers, which saves two rounds."""
_ADDRESS_WORDS = 6
SCRATCH = ((GROUP, INT), (GROUP // 2, FLOAT))
"""The rows and kinds of the cells that a draw passes through: its words, and their radii."""


@functools.cache
def normals_routines(dtype: torch.dtype) -> tuple[Routine, Routine, Routine]:
    """The words, the radii and the normals. A CPU overlaps the rounds of three short loops, and
    takes a third longer over one long one."""
    graph = Graph(max_nodes=1000)
    group, first, high, stream, *key = (graph.parameter(i, LONG) for i in range(_ADDRESS_WORDS))
    made = random_words(group, (first + graph.path, high), stream, (key[0], key[1]))
    words = [graph.add("input", INT, detail=(1, row)) for row in range(GROUP)]
    radii = [graph.add("input", FLOAT, detail=(2, row)) for row in range(GROUP // 2)]
    normals = [
        normal.to(dtype) * graph.parameter(row, DOUBLE).to(dtype)
        for row, normal in enumerate(four_normals(radii, words))
    ]

    def routine(results: list[Any], buffers: int, parameters: int) -> Routine:
        return routine_of(graph, {(0, i): v for i, v in enumerate(results)}, buffers, parameters)

    return (
        routine([word.to(torch.int32) for word in made], buffers=1, parameters=_ADDRESS_WORDS),
        routine([radius(word) for word in words[::2]], buffers=2, parameters=0),
        routine(normals, buffers=3, parameters=GROUP),
    )


def draw_group(
    routines: Sequence[int],
    scratch: Sequence[Cells],
    normals: Cells,
    address: Sequence[Whole],
    scales: Sequence[Whole],
) -> tuple[Call, ...]:
    """The calls of `normals_routines`, given their numbers, that write four scaled normals.

    The address is the group, the number of the launch's first path, its high word, the stream and
    the two words of the key.
    """
    words, radii = scratch
    return (
        Call(routines[0], (words,), tuple(address)),
        Call(routines[1], (radii, words)),
        Call(routines[2], (normals, words, radii), tuple(scales)),
    )


@functools.cache
def _table_program(dtype: torch.dtype) -> Program:
    arguments = [Scalar.argument(number) for number in range(3 + _ADDRESS_WORDS)]
    table, groups, scale, first_group, *address = arguments
    areas = [*SCRATCH, (GROUP, KINDS[dtype])]
    *scratch, normals = (Cells(number, kind, rows) for number, (rows, kind) in enumerate(areas))
    group = counter(0)
    calls = draw_group(range(3), scratch, normals, (first_group + group, *address), [scale] * GROUP)
    body = Repeat(group, groups, (*calls, Save(normals, table, group)))
    return Program((body,), (*scratch, normals), len(arguments))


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
    kernel = kernel_for(_table_program(dtype), normals_routines(dtype), runtime)
    table = torch.empty(len(groups), GROUP, padded(len(paths)), dtype=dtype, device=runtime.device)
    address = (groups.start, paths.start, paths.start // PATHS_PER_WORD, stream, *key)
    arguments = (table.data_ptr(), len(groups), bits_of(scale), *address)
    kernel(table.shape[-1], arguments, work=len(groups) * GROUP * NODES_PER_NORMAL)
    return table[..., : len(paths)]
