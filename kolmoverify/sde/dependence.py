"""Prove which entries of x, and whether t, each entry of a function's result reads.

The function runs once, and every tensor that it makes from t or x gets marks, entry by entry. That
costs a few NumPy calls per operation in any dimension, where a scalar graph would cost one per
entry. An entry without marks has the same value in every call.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import private_torch, trees
from kolmoverify.fusion import ALONG_AXES, PRODUCTS, REARRANGING, SHAPE_ONLY, Escapes, axes_of

# The marks of an entry. Each is 0 for a constant, so that marks are joined by their maximum.
# With the entries of x numbered row by row from 1 to n, LAST is the highest number that is read,
# and FIRST is n + 1 less the lowest. UNKNOWN says that an operation without a rule has read x.
FIRST, LAST, TIME, UNKNOWN = range(4)
MARKS = 4

_COPIES = {"_to_copy": 0, "clone": 0, "copy": 1}  # by the position of the source
_POINTWISE = frozenset({"fill", "masked_fill", "floor_divide", "softplus", "gelu", "bucketize"})
# Each entry of the result reads at most the entries along some axes.
_ALONG_AXES = frozenset({*ALONG_AXES, "std", "var", "median", "_log_softmax"})
_LIPSCHITZ = (
    frozenset({"add", "sub", "rsub", "mul", "neg", "sum", "mean", "prod", "copy", "_to_copy"})
    | {"abs", "relu", "clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where"}
    | {"sin", "cos", "atan", "exp", "sinh", "cosh", "tanh", "sigmoid", "erf", "softplus"}
    | PRODUCTS
    | REARRANGING
)
_SHAPE_READS = (Tensor.__len__, Tensor.size, Tensor.numel, torch.numel, Tensor.shape.__get__)  # type: ignore[attr-defined]
_DETACHES = (Tensor.detach, Tensor.detach_, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Dependence:
    """What a trace has shown of a function of (t, x). The defaults are what holds without one."""

    reads_time: bool = True
    """False only if it is proved not to."""
    branches_on_time: bool = False
    """Python has read t, so it may run other code at other times."""
    mixes_paths: bool = False
    """True only if it is proved to."""
    is_whole: bool = False
    """Every operation was followed, and no value left torch. Without that nothing below holds."""
    reads_shape: bool = True
    """Of a tensor, which may tell it the number of paths."""
    is_additive: bool = False
    is_entrywise: bool = False
    """Entry i reads x_i alone. Of a matrix, that is entry (i, i), and the others are zero."""
    is_lipschitz: bool = False
    """Locally in x: it has no jump, root or pole."""
    constant: np.ndarray | np.bool_ = np.False_
    """For each entry of one path's result, whether it reads neither t nor x."""
    hides_slopes: bool = False
    """Some of x reaches the result on a way that autograd cannot follow."""
    drops_imaginary_parts: bool = False


def dependence(function: Callable[[Tensor, Tensor], Tensor], t: Tensor, x: Tensor) -> Dependence:
    """Trace function(t, x), whose result has the paths as its first axis."""
    if private_torch.MISSING:
        return Dependence()
    # In inference mode the dispatcher would show composite operations, which have no rules.
    with torch.inference_mode(False), torch.enable_grad():
        t, x = t.clone(), x.clone(memory_format=torch.contiguous_format)
        marker = _Marker(t, x)
        try:
            with _Calls(marker), marker:
                result = function(t, x)
            marks = marker.marks(result)
        except Exception:  # the plain call decides whether it is the user's error
            return Dependence()
    found = marks.reshape(-1, MARKS).max(0).tolist()
    is_whole = not (marker.has_escape or found[UNKNOWN])
    is_entrywise = is_whole and _is_entrywise(marks, result, x)
    return Dependence(
        reads_time=bool(found[TIME] or marker.has_escape),
        branches_on_time=marker.time_escapes,
        mixes_paths=found[LAST] > 0 and not is_entrywise and _mixes_paths(marks, x),
        is_whole=is_whole,
        reads_shape=marker.reads_shape,
        is_additive=is_whole and not found[LAST],
        is_entrywise=is_entrywise,
        is_lipschitz=is_whole and marker.is_lipschitz,
        constant=np.False_ if marker.has_escape else ~marks[0].any(-1),
        hides_slopes=marker.hides_slopes,
        drops_imaginary_parts=marker.drops_imaginary_parts,
    )


def _reads_only(marks: np.ndarray, lowest: np.ndarray, highest: np.ndarray, n: int) -> bool:
    return bool((marks[..., LAST] <= highest).all() and (marks[..., FIRST] <= n + 1 - lowest).all())


def _mixes_paths(marks: np.ndarray, x: Tensor) -> bool:
    paths, d = x.shape
    before = d * np.arange(paths)[:, None]
    return not _reads_only(marks.reshape(paths, -1, MARKS), before + 1, before + d, x.numel())


def _is_entrywise(marks: np.ndarray, result: Tensor, x: Tensor) -> bool:
    d = x.shape[1]
    if result.shape == (*x.shape, d):
        may_be_nonzero = marks.any(-1) | (result != 0).numpy(force=True)
        if (may_be_nonzero & ~np.eye(d, dtype=bool)).any():
            return False
        marks = marks[:, range(d), range(d)]
    elif result.shape != x.shape:
        return False
    own = np.arange(1, x.numel() + 1).reshape(x.shape)
    return _reads_only(marks, own, own, x.numel())


class _Marker(private_torch.Recorder):
    """Marks belong to storages, so views and writes through them need no rules."""

    def __init__(self, t: Tensor, x: Tensor) -> None:
        super().__init__()
        self._stored: weakref.WeakKeyDictionary[Any, np.ndarray] = weakref.WeakKeyDictionary()
        self.has_escape = self.time_escapes = False
        self.is_lipschitz = True
        self.hides_slopes = self.reads_shape = self.drops_imaginary_parts = False
        self._writable(t)[..., TIME] = 1
        numbers, marks = np.arange(1, x.numel() + 1).reshape(x.shape), self._writable(x)
        marks[..., FIRST], marks[..., LAST] = x.numel() + 1 - numbers, numbers

    def follows(self, tensor: Any) -> bool:
        has_data = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        if not has_data or private_torch.is_zero_tensor(tensor):
            return False
        return tensor.untyped_storage() in self._stored

    def marks(self, tensor: Tensor) -> np.ndarray:
        """Of shape (*tensor.shape, MARKS)."""
        if self.follows(tensor):
            return self._writable(tensor)
        return np.broadcast_to(np.int32(0), (*tensor.shape, MARKS))

    def joined(self, tensors: list[Tensor]) -> np.ndarray:
        """The marks of all their entries together."""
        total = np.zeros(MARKS, np.int32)
        for tensor in filter(self.follows, tensors):
            total = np.maximum(total, self.marks(tensor).reshape(-1, MARKS).max(0, initial=0))
        return total

    def reads_state(self, tensors: list[Tensor]) -> bool:
        marks = self.joined(tensors)
        return bool(marks[LAST] or marks[UNKNOWN])

    def escape(self, tensors: list[Tensor], way: str) -> None:
        marks = self.joined(tensors)
        self.has_escape |= bool(marks.any())
        self.time_escapes |= bool(marks[TIME])
        # A truth value can steer a branch, but has no slope to hide.
        numbers = [tensor for tensor in tensors if tensor.is_floating_point()]
        self.hides_slopes |= self.reads_state(numbers)

    def _writable(self, tensor: Tensor) -> np.ndarray:
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        stored = self._stored.get(storage)
        if stored is None:
            stored = self._stored[storage] = np.zeros((size, MARKS), np.int32)
        if len(stored) != size:
            raise NotImplementedError("a storage is resized, or read as another type")
        entry, mark = stored.strides
        strides = [entry * stride for stride in tensor.stride()]
        offset = entry * int(tensor.storage_offset()) if tensor.numel() else 0
        return np.ndarray((*tensor.shape, MARKS), np.int32, stored, offset, (*strides, mark))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, func.overloadpacket.__name__
        name, given = full_name.removesuffix("_"), trees.tensors((args, kwargs))
        if name in _COPIES and args[_COPIES[name]].is_complex():
            target = kwargs.get("dtype") or args[0].dtype
            if not target.is_complex and args[_COPIES[name]].imag.any():
                self.drops_imaginary_parts = True
        if name in SHAPE_ONLY or not any(map(self.follows, given)):
            return func(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
            result = func(*args, **kwargs)
            if all(map(self.follows, trees.tensors(result))):
                return result
            marks, writes_in_place = None, False
        else:
            # Before the operation, which may overwrite the zeros that the rules look for.
            marks = None if "out" in kwargs else self._by_rule(func, name, args, kwargs)
            writes_in_place = name != full_name or "out" in kwargs
            result = func(*args, **kwargs)
            if self.is_lipschitz and not self._keeps_lipschitz(name, args, result):
                self.is_lipschitz = not self.reads_state(given)
        results = trees.tensors(result)
        if not results or self._shape_tells_values(func, name, args):
            self.escape(given, name)
        if marks is None:
            marks = np.zeros(MARKS, np.int32)
            marks[TIME], marks[UNKNOWN] = self.joined(given)[TIME], self.reads_state(given)
        for tensor in results:
            if self.follows(tensor) and not writes_in_place:
                continue  # the operation has returned its argument
            written = self._writable(tensor)
            written[...] = marks.reshape(written.shape) if marks.size == written.size else marks
        return result

    def _shape_tells_values(self, func: Any, name: str, args: Any) -> bool:
        if name == "index":
            return any(self.follows(part) and part.dtype == torch.bool for part in args[1])
        return torch.Tag.dynamic_output_shape in func.tags

    def _keeps_lipschitz(self, name: str, args: Any, result: Any) -> bool:
        if name == "div":
            return not self.reads_state(trees.tensors(args[1]))
        if name == "pow":
            return not isinstance(args[1], Tensor) and args[1] >= 1
        return name in _LIPSCHITZ and result.is_floating_point()

    def _by_rule(self, func: Any, name: str, args: Any, kwargs: Any) -> np.ndarray | None:
        if name in _COPIES:
            return self.marks(args[_COPIES[name]])
        if name == "bucketize" and self.follows(args[1]):
            return None
        if torch.Tag.pointwise in func.tags or name in _POINTWISE:
            return self._pointwise(name, args, kwargs)
        if name in PRODUCTS:
            product = self._product(*args[-2:])
            return np.maximum(self.marks(args[0]), product) if len(args) > 2 else product
        if name in _ALONG_AXES:
            return self.marks(args[0]).max(axes_of(name, args), keepdims=True, initial=0)
        if name in REARRANGING and not any(map(self.follows, trees.leaves((args[1:], kwargs)))):
            return self._rearranged(func, args, kwargs)
        return None

    def _pointwise(self, name: str, args: Any, kwargs: Any) -> np.ndarray:
        first, *others = map(self.marks, filter(self.follows, trees.tensors((args, kwargs))))
        for other in others:
            first = np.maximum(first, other)
        # Users write constants as 1 + 0 * x.
        for factor in {"mul": args[:2], "div": args[:1]}.get(name, ()):
            if not isinstance(factor, Tensor):
                first = first if factor else np.zeros_like(first)
            elif not (counts := self._counts(factor)).all():
                first = first * counts[..., None]
        return first

    def _counts(self, factor: Tensor) -> np.ndarray:
        """Where a factor is not zero for good. One that is to be differentiated always counts."""
        if factor.requires_grad or factor.layout != torch.strided:
            return np.ones(factor.shape, bool)
        nonzero = factor.numpy(force=True) != 0
        return nonzero if nonzero.all() else nonzero | self.marks(factor).any(-1)

    def _product(self, left: Tensor, right: Tensor) -> np.ndarray:
        rows, row_counts = self.marks(left), self._counts(left)
        columns, column_counts = self.marks(right), self._counts(right)
        if left.ndim == 1:
            rows, row_counts = rows[None], row_counts[None]
        if right.ndim == 1:
            columns, column_counts = columns[:, None], column_counts[:, None]
        from_right = _through(columns.swapaxes(-2, -3), row_counts.swapaxes(-1, -2))
        marks = np.maximum(_through(rows, column_counts), from_right.swapaxes(-2, -3))
        return marks[..., 0, :] if right.ndim == 1 else marks

    def _rearranged(self, func: Any, args: Any, kwargs: Any) -> np.ndarray:
        """The operation runs on the numbers of the entries. It fills gaps with number 0."""
        table = [np.zeros((1, MARKS), np.int32)]

        def numbered(tensor: Tensor) -> Tensor:
            first = sum(map(len, table))
            table.append(self.marks(tensor).reshape(-1, MARKS))
            return torch.arange(first, first + tensor.numel(), device="cpu").view(tensor.shape)

        options = trees.map_tensors(Tensor.cpu, args[1:])
        moved = func(trees.map_tensors(numbered, args[0]), *options, **kwargs)
        return np.concatenate(table)[moved.numpy()]


def _through(marks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What a factor (..., i, k, MARKS) passes on to its product with one of shape (..., k, j)."""
    shape = (*marks.shape[:-2], counts.shape[-1], MARKS)
    if counts.all() or not marks.any():
        return np.broadcast_to(marks.max(-2, keepdims=True, initial=0), shape)
    terms = np.broadcast_to(marks[..., None, :], (*marks.shape[:-1], *shape[-2:]))
    return terms.max(-3, where=counts[..., None, :, :, None], initial=0)


class _Calls(Escapes):
    """Also notices what cuts autograd's graph, and what reads a shape."""

    def __init__(self, marker: _Marker) -> None:
        super().__init__(marker.follows, marker.escape)
        self._marker = marker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._marker.reads_shape |= func in _SHAPE_READS
        if func in _DETACHES or not torch.is_grad_enabled():
            self._marker.hides_slopes |= self._marker.reads_state(trees.tensors(args))
        return super().__torch_function__(func, types, args, kwargs)
