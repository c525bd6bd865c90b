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

from kolmoverify import private_torch, trees
from kolmoverify.fusion import operations
from kolmoverify.fusion.effects import PythonState
from kolmoverify.fusion.escapes import Escapes
from kolmoverify.fusion.evaluation import Call, array_of, cast, kind_of
from kolmoverify.fusion.graph import Graph, TooLarge, Unsupported

active_tracer: ContextVar["Tracer | None"] = ContextVar("active_tracer", default=None)

# These return the extreme and its place, which have a rule each.
_WITH_PLACES = {"max": ("max", "argmax"), "min": ("min", "argmin")}


def _address(tensor: Tensor) -> int:
    has_no_data = private_torch.is_zero_tensor(tensor) or tensor.is_meta
    return 0 if has_no_data else tensor.untyped_storage().data_ptr()


def _refuse_escape(tensors: list[Tensor], way: str) -> None:
    raise Unsupported(f"it reads a value through {way}")


class Tracer(private_torch.Recorder):
    def __init__(self, graph: Graph) -> None:
        if private_torch.MISSING:
            raise Unsupported(f"this torch lacks {private_torch.MISSING[0]}")
        super().__init__()
        self.graph = graph
        # The tensor is kept so that no other takes its address.
        self._shadows: dict[int, tuple[Tensor, np.ndarray]] = {}
        self._new_constants: set[int] = {0}

    @contextmanager
    def recording(self, *roots: Any) -> Iterator[None]:
        """A kernel repeats only arithmetic, so no Python state that `roots` lead to may change."""
        state, token = PythonState(roots), active_tracer.set(self)
        try:
            with Escapes(self.follows, _refuse_escape), self:
                yield
        finally:
            active_tracer.reset(token)
        if change := state.change():
            raise Unsupported(f"it changes {change} each time it runs")

    def follows(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._shadows

    def read(self, tensor: Tensor) -> np.ndarray:
        if (found := self._shadows.get(_address(tensor))) is None:
            return self._constants(tensor)
        owner, shadow = found
        if owner.dtype != tensor.dtype:
            raise Unsupported("it reinterprets bits")
        start = shadow[int(tensor.storage_offset()) :]
        if tensor.is_contiguous():
            return start[: tensor.numel()].reshape(tensor.shape)
        strides = [stride * shadow.itemsize for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(start, tensor.shape, strides)

    def write(self, tensor: Tensor, values: Any) -> None:
        if tensor.numel() == 0:
            return
        if not self.follows(tensor):
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            if size == tensor.numel():
                shadow = np.empty(size, object)
            else:
                shadow = self._constants(tensor.detach().as_strided((size,), (1,), 0))
            self._shadows[_address(tensor)] = (tensor, shadow)
        self.read(tensor)[...] = cast(np.asarray(values, object), kind_of(tensor.dtype))

    def _constants(self, tensor: Tensor) -> np.ndarray:
        if tensor.numel() > self.graph.max_nodes:
            raise TooLarge
        kind = kind_of(tensor.dtype)
        is_zero = private_torch.is_zero_tensor(tensor)
        numbers = [0] * tensor.numel() if is_zero else tensor.flatten().tolist()
        return array_of((self.graph.constant(number, kind) for number in numbers), tensor.shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = trees.tensors((args, kwargs))
        if torch.is_inference_mode_enabled() or any(map(Tensor.is_inference, given)):
            with self:  # autograd would have split a composite operation before it got here
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported("it draws its own random numbers")
        if "out" in kwargs:
            raise Unsupported("it writes to out=")
        in_place = name.endswith("_") and torch.Tag.inplace_view not in func.tags
        if in_place and not all(map(self._is_new, trees.tensors(args[0]))):
            raise Unsupported("it changes a tensor that outlives the step")
        # Derivatives that are known to be zero come as tensors without data, on the meta device.
        on_meta = "device" in kwargs and getattr(kwargs["device"], "type", None) == "meta"
        if name in operations.SHAPE_ONLY or on_meta or not any(map(self.follows, given)):
            result = func(*args, **kwargs)
            if name == "lift_fresh" or not (func.is_view or name.endswith("_")):
                self._new_constants.update(map(_address, trees.tensors(result)))
            return result
        return self._record(func, name, args, kwargs, in_place)

    def _is_new(self, tensor: Tensor) -> bool:
        return self.follows(tensor) or _address(tensor) in self._new_constants

    def _record(self, func: Any, name: str, args: Any, kwargs: Any, in_place: bool) -> Any:
        if in_place and not self.follows(args[0]):  # or its constants would be overwritten unread
            self.write(args[0], self.read(args[0]))
        result = func(*args, **kwargs)
        results = trees.tensors(result)
        if not results and not func.is_view:
            raise Unsupported(f"it reads a value through {name}")
        if not in_place and (func.is_view or all(map(self.follows, results))):
            return result
        name, call = name.removesuffix("_"), Call(self.graph, self.read, func, args, kwargs)
        for rule, tensor in zip(_WITH_PLACES.get(name, [name]), results, strict=False):
            self.write(tensor, call.entries(rule, tensor).reshape(tensor.shape))
        return result
