"""Run a torch function on real tensors, and record the scalar expression of every entry.

Each storage that depends on the inputs has a shadow: an array of expressions, one per entry.
Views and in-place writes therefore need no rules of their own. A tensor without a shadow is a
constant.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import private_torch, trees
from kolmoverify.fusion import operations
from kolmoverify.fusion.graph import BOOL, DOUBLE, KINDS, Graph, TooLarge, Unsupported, Value

_KINDS = {dtype: KINDS[dtype] for dtype in (torch.float64, torch.float32, torch.bool)}
active_tracer: ContextVar["Tracer | None"] = ContextVar("active_tracer", default=None)
_cast = np.frompyfunc(Value.cast, 2, 1)


def kind_of(dtype: torch.dtype) -> str:
    if dtype not in _KINDS:
        raise Unsupported(f"it computes in {dtype}")
    return _KINDS[dtype]


def _address(tensor: Tensor) -> int:
    has_no_data = private_torch.is_zero_tensor(tensor) or tensor.is_meta
    return 0 if has_no_data else tensor.untyped_storage().data_ptr()


class Tracer(private_torch.Recorder):
    def __init__(self, graph: Graph) -> None:
        if private_torch.MISSING:
            raise Unsupported(f"this torch lacks {private_torch.MISSING[0]}")
        super().__init__()
        self.graph = graph
        # The tensor is kept so that no other takes its address.
        self._shadows: dict[int, tuple[Tensor, np.ndarray]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = active_tracer.set(self)
        try:
            with _NoEscape(self), self:
                yield
        finally:
            active_tracer.reset(token)

    def traces(self, *values: Any) -> bool:
        leaves = trees.leaves(values)
        return any(isinstance(leaf, Tensor) and _address(leaf) in self._shadows for leaf in leaves)

    def read(self, tensor: Tensor) -> np.ndarray:
        if not self.traces(tensor):
            return self._constants(tensor)
        owner, shadow = self._shadows[_address(tensor)]
        if owner.dtype != tensor.dtype:
            raise Unsupported("it reinterprets bits")
        strides = [stride * shadow.itemsize for stride in tensor.stride()]
        start = shadow[int(tensor.storage_offset()) :]
        return np.lib.stride_tricks.as_strided(start, tensor.shape, strides)

    def write(self, tensor: Tensor, values: Any) -> None:
        if tensor.numel() == 0:
            return
        if not self.traces(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            whole = tensor.detach().as_strided((size,), (1,), 0)
            shadow = np.empty(size, object) if size == tensor.numel() else self._constants(whole)
            self._shadows[_address(tensor)] = (tensor, shadow)
        self.read(tensor)[...] = _cast(values, kind_of(tensor.dtype))

    def _constants(self, tensor: Tensor) -> np.ndarray:
        if tensor.numel() > self.graph.max_nodes:
            raise TooLarge
        kind = _KINDS.get(tensor.dtype, DOUBLE)
        is_zero = private_torch.is_zero_tensor(tensor)
        numbers = np.zeros(tensor.shape) if is_zero else np.array(tensor.tolist())
        return np.asarray(np.frompyfunc(self.graph.constant, 2, 1)(numbers, kind), object)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported("it draws its own random numbers")
        # Derivatives that are known to be zero come as tensors without data, on the meta device.
        on_meta = torch.device(kwargs.get("device") or "cpu").type == "meta"
        if name in operations.SHAPE_ONLY or on_meta or not self.traces(args, kwargs):
            return func(*args, **kwargs)
        in_place = name.endswith("_") and torch.Tag.inplace_view not in func.tags
        # An in-place operation would destroy the entries of a constant that it reads.
        before = (self.read(args[0]).copy(), *args[1:]) if in_place else args
        result = func(*args, **kwargs)
        if "out" in kwargs:
            raise Unsupported("it writes to out=")
        is_view = not in_place and self.traces(result)
        if not is_view:
            if not isinstance(result, Tensor):
                raise Unsupported(f"it reads a value through {name}")
            values = self._evaluate(func, name.removesuffix("_"), args, before, kwargs, result)
            self.write(result, np.asarray(values, object).reshape(result.shape))
        return result

    def _evaluate(
        self, func: Any, name: str, args: Any, before: Any, kwargs: Any, result: Tensor
    ) -> Any:
        kind = kind_of(result.dtype)
        if name in operations.POINTWISE and set(kwargs) <= {"alpha", "value"}:
            if kind == BOOL:  # a comparison works in the type of its operands
                pair = args[-2:] if len(args) > 1 else (args[0], args[0])
                kind = kind_of(torch.result_type(*pair))
            condition = operations.CONDITION_POSITION.get(name)
            operands = [
                self._operand(operand, BOOL if position == condition else kind)
                for position, operand in enumerate((*before, *kwargs.values()))
            ]
            values = np.frompyfunc(operations.POINTWISE[name], len(operands), 1)(*operands)
            return np.broadcast_to(values, result.shape)
        if name in ("_to_copy", "to"):
            return self.read(args[0])
        if name in ("mm", "bmm", "mv"):
            return operations.matmul(self.read(args[0]), self.read(args[1]))
        if name == "addmm" and not kwargs:
            return self.read(args[0]) + operations.matmul(self.read(args[1]), self.read(args[2]))
        if name in operations.REDUCTIONS:
            tensor, *options = args
            if name == "linalg_vector_norm" and options and options.pop(0) != 2:
                raise Unsupported("it takes a norm other than the Euclidean one")
            axes = options[0] if options else None
            return operations.reduce(name, self._operand(tensor, kind), axes)
        if name in operations.REARRANGING and before is args:
            return self._rearrange(func, args, kwargs, kind)
        raise Unsupported(f"it uses {name}")

    def _operand(self, operand: Any, kind: str) -> Any:
        if operand is None:
            return None
        if isinstance(operand, Tensor):
            return _cast(self.read(operand), kind)
        if isinstance(operand, np.ndarray):
            return _cast(operand, kind)
        return self.graph.constant(operand, kind)

    def _rearrange(self, func: Any, args: Any, kwargs: Any, kind: str) -> np.ndarray:
        entries = [self.graph.constant(0.0, kind)]
        if self.traces(args[1:], kwargs):
            raise Unsupported("it indexes by the state")

        def labels(tensor: Tensor) -> Tensor:
            first = len(entries)
            entries.extend(self.read(tensor).flat)
            return torch.arange(first, len(entries)).view(tensor.shape)

        moved = func(trees.map_tensors(labels, args[0]), *args[1:], **kwargs)
        return np.array(entries, object)[moved.numpy()]


class _NoEscape(TorchFunctionMode):
    """Stops the reads that bypass the dispatcher: they would freeze a value into the graph."""

    _READS = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "__deepcopy__"})
    _BUILDS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in self._READS and self._tracer.traces(args[0]):
            raise Unsupported(f"it reads a value through {name}")
        if name in self._BUILDS:
            lists = [part for part in (*args, *(kwargs or {}).values()) if type(part) is not Tensor]
            if self._tracer.traces(lists):
                raise Unsupported("it builds a tensor from a list of tensors")
        return func(*args, **(kwargs or {}))
