"""Trace a torch function of tensors with one row per path into a routine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify.fusion.evaluation import kind_of
from kolmoverify.fusion.graph import DOUBLE, Graph, Unsupported, Value
from kolmoverify.fusion.program import Routine, Store
from kolmoverify.fusion.tracing import Tracer

MAX_NODES = 250_000  # over both traced paths; tracing more takes seconds and gains little
TRACED_PATHS = 2

Update = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
"""(parameters, buffers) -> new values for the first few buffers."""


def trace(
    update: Update,
    parameters: Sequence[float],
    examples: Sequence[Tensor],
    *,
    frozen: Sequence[int] = (),
    finite: Sequence[int] = (),
    roots: Any = None,
) -> Routine:
    """Raises `Unsupported`, with the reason, if the function cannot be compiled.

    Parameters reach it as zero-dimensional float64 tensors. Those whose numbers are in `frozen`
    keep the given values. The buffers whose numbers are in `finite` never hold inf or NaN, so their
    products with 0 are left out. It must not change any Python state that `roots` leads to.
    """
    if examples[0].is_meta:
        raise Unsupported("its tensors have no memory, by which the tracer would tell them apart")
    graph = Graph(MAX_NODES)
    tracer = Tracer(graph)
    buffers = [example[:TRACED_PATHS].detach().clone() for example in examples]
    numbers = [buffers[0].new_full((), value, dtype=torch.float64) for value in parameters]
    for place, number in enumerate(numbers):
        if place not in frozen:
            tracer.write(number, graph.parameter(place, DOUBLE))
    before = []
    for place, buffer in enumerate(buffers):
        symbols = _inputs(graph, place, buffer)
        for symbol in symbols.flat:
            symbol.is_finite = place in finite
        tracer.write(buffer, symbols)
        before.append(symbols.ravel())
    try:
        with tracer.recording(roots):
            results = update(numbers, buffers)
    except Unsupported:
        raise
    except Exception as error:
        # Whatever stops the trace, the eager function decides whether it is the user's error.
        raise Unsupported(str(error)) from error
    for result, buffer in zip(results, buffers, strict=False):
        if (result.shape, result.dtype) != (buffer.shape, buffer.dtype):
            raise Unsupported("its state changes shape")

    entries = [tracer.read(result).reshape(TRACED_PATHS, result[0].numel()) for result in results]
    own, neighbours = ([v for rows in entries for v in rows[path]] for path in range(TRACED_PATHS))
    if "neighbour" in graph.sources_of(own) or "input" in graph.sources_of(neighbours):
        raise Unsupported("one path depends on another")
    stored = {
        (buffer, row): value
        for buffer, rows in enumerate(entries)
        for row, value in enumerate(rows[0])
        if value is not before[buffer][row]
    }
    return routine_of(graph, stored, len(buffers), len(numbers))


def routine_of(
    graph: Graph, stored: Mapping[tuple[int, int], Value], buffers: int, parameters: int
) -> Routine:
    """The routine that writes these values, which are keyed by (buffer, row)."""
    nodes, positions = graph.needed_for(list(stored.values()))
    stores = (Store(*place, node) for place, node in zip(stored, positions, strict=True))
    return Routine(nodes, tuple(stores), buffers, parameters)


def _inputs(graph: Graph, buffer: int, example: Tensor) -> np.ndarray:
    """The second path's entries are marked, so that a result which mixes paths shows."""
    kind = kind_of(example.dtype)
    if not example.is_floating_point():
        raise Unsupported(f"it carries {example.dtype}")
    symbols = [
        graph.add(operation, kind, detail=(buffer, row))
        for operation in ("input", "neighbour")
        for row in range(example[0].numel())
    ]
    return np.array(symbols, object).reshape(example.shape)
