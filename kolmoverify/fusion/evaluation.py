"""Apply the rule of one torch operation to arrays of scalar expressions."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.fusion import linear, operations
from kolmoverify.fusion.graph import BOOL, KINDS, Graph, Unsupported, Value

LARGEST_TABLE = 1024  # that is looked up by a computed index, which compares with each place


def kind_of(dtype: torch.dtype) -> str:
    if dtype not in KINDS:
        raise Unsupported(f"it computes in {dtype}")
    return KINDS[dtype]


def array_of(values: Iterable[Value], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(values, object).reshape(shape)


def cast(values: np.ndarray, kind: str) -> np.ndarray:
    if values.size == 0 or values.flat[0].kind == kind:
        return values
    return array_of((value.cast(kind) for value in values.flat), values.shape)


class Call:
    """One operation that has run. `read` gives the expressions of its arguments before that."""

    def __init__(
        self, graph: Graph, read: Callable[[Tensor], np.ndarray], func: Any, args: Any, kwargs: Any
    ) -> None:
        self._graph, self._read, self._func = graph, read, func
        self._args, self._kwargs = args, kwargs

    def entries(self, name: str, result: Tensor) -> np.ndarray:
        """The expressions of the result, in any shape of its size."""
        if name in operations.POINTWISE and self._kwargs.keys() <= operations.OPTIONS:
            return self._pointwise(name, result)
        if name == "_to_copy":
            return self._read(self._args[0])
        if name in operations.PRODUCTS and not self._kwargs and result.is_floating_point():
            *added, left, right = map(self._read, self._args)
            return np.asarray(sum(added, linear.matmul(left, right)), object)
        if name in operations.ALONG_AXES:
            return self._along_axes(name, result)
        if name in ("bucketize", "searchsorted") and not self._kwargs.get("sorter"):
            return self._buckets(name)
        if name in operations.REARRANGING:
            indices = trees.tensors(self._args[1:])
            if any(linear.reads_of(self._read(index).flat) for index in indices):
                return self._looked_up(name, indices)
            return self._rearranged(kind_of(result.dtype))
        raise Unsupported(f"it uses {name}")

    def _pointwise(self, name: str, result: Tensor) -> np.ndarray:
        dtype, kind = self._working_type(result), kind_of(result.dtype)
        if name in operations.ON_REALS and not dtype.is_floating_point:
            raise Unsupported(f"it uses {name} on {dtype}")
        truths = operations.TRUTH_VALUES.get(name, ())
        if name == "pow" and not isinstance(self._args[1], Tensor):
            name = "pow_by_number"
        columns = [
            self._column(argument, BOOL if position in truths else kind_of(dtype), result.shape)
            for position, argument in enumerate((*self._args, *self._kwargs.values()))
        ]
        rule, graph, numbers, entries = operations.POINTWISE[name], self._graph, None, []
        for operands in zip(*columns, strict=False):
            reads = 0
            for operand in operands:
                reads |= getattr(operand, "reads", 0)
            if reads:
                entries.append(graph.stand_in(reads, kind) or rule(*operands).cast(kind))
            else:  # torch has just computed this constant
                numbers = numbers or result.flatten().tolist()
                entries.append(graph.constant(numbers[len(entries)], kind))
        return array_of(entries, result.shape)

    def _working_type(self, result: Tensor) -> torch.dtype:
        """That of the result, but in a comparison or in place."""
        first, *others = self._args
        if result.dtype != torch.bool and result is not first:
            return result.dtype
        has_partner = others and others[0] is not None
        return torch.result_type(first, others[0]) if has_partner else first.dtype

    def _column(self, argument: Any, kind: str, shape: torch.Size) -> Iterable[Any]:
        """The argument as each entry of the result sees it."""
        if isinstance(argument, Tensor):
            values = cast(self._read(argument), kind)
            return (values if values.shape == shape else np.broadcast_to(values, shape)).flat
        is_number = isinstance(argument, int | float)
        return itertools.repeat(self._graph.constant(argument, kind) if is_number else argument)

    def _along_axes(self, name: str, result: Tensor) -> np.ndarray:
        tensor, axes = self._args[0], operations.axes_of(name, self._args)
        kind = kind_of(result.dtype)
        values = self._read(tensor) if name.startswith("arg") else cast(self._read(tensor), kind)
        last = range(-len(axes), 0)
        values = np.moveaxis(values, axes, last)
        kept = values.shape[: values.ndim - len(axes)]
        order = [[*self._args, 2][1]] if name == "linalg_vector_norm" else []
        keeps_size, entries = result.numel() == tensor.numel(), []
        for row in values.reshape(int(np.prod(kept)), -1).tolist():
            if stand_in := self._graph.stand_in(linear.reads_of(row), kind):
                entries += [stand_in] * (len(row) if keeps_size else 1)
            else:
                entries += operations.ALONG_AXES[name](row, *order)
        if keeps_size:
            return np.moveaxis(array_of(entries, values.shape), last, axes)
        return array_of(entries, kept)

    def _buckets(self, name: str) -> np.ndarray:
        x, boundaries = self._args if name == "bucketize" else reversed(self._args)
        kind = kind_of(torch.result_type(boundaries, x))
        edges = cast(self._read(boundaries), kind)
        is_constant = edges.ndim == 1 and not linear.reads_of(edges)
        if not (is_constant and len(edges) <= LARGEST_TABLE and (boundaries.diff() >= 0).all()):
            raise Unsupported(f"it uses {name} on other than a short, constant, sorted list")
        right = self._kwargs.get("right", False) or self._kwargs.get("side") == "right"
        values = cast(self._read(x), kind)
        found = (operations.bucket(value, edges.tolist(), right=right) for value in values.flat)
        return array_of(found, values.shape)

    def _looked_up(self, name: str, indices: list[Tensor]) -> np.ndarray:
        """Indexing along one axis by computed whole numbers."""
        table, places = self._read(self._args[0]), self._read(indices[0])
        if len(indices) > 1 or indices[0].dtype == torch.bool:
            raise Unsupported("it indexes by a mask, or by several computed indices")
        axis = (len(self._args[1]) - 1 if name == "index" else self._args[1]) % table.ndim
        if table.shape[axis] > LARGEST_TABLE:
            raise Unsupported("it looks up a long table")
        choices = np.moveaxis(table, axis, -1)
        if name == "gather":
            choices = np.expand_dims(choices, axis)[tuple(map(slice, places.shape))]
        else:
            choices = np.expand_dims(choices, tuple(range(axis, axis + places.ndim)))
            places = places.reshape(places.shape + (1,) * (table.ndim - axis - 1))
        shape = np.broadcast_shapes(places.shape, choices.shape[:-1])
        rows = np.broadcast_to(choices, (*shape, table.shape[axis])).reshape(-1, table.shape[axis])
        found = map(operations.look_up, np.broadcast_to(places, shape).flat, rows.tolist())
        return array_of(found, shape)

    def _rearranged(self, kind: str) -> np.ndarray:
        entries = [self._graph.constant(0, kind)]

        def numbered(tensor: Tensor) -> Tensor:
            first = len(entries)
            entries.extend(cast(self._read(tensor), kind).flat)
            return torch.arange(first, len(entries), device="cpu").view(tensor.shape)

        options = trees.map_tensors(Tensor.cpu, self._args[1:])
        moved = self._func(trees.map_tensors(numbered, self._args[0]), *options, **self._kwargs)
        return array_of(entries, (-1,))[moved.numpy().ravel()]
