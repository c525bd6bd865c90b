"""Notice where values leave torch without passing the dispatcher, unseen by a trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import trees

_READS = frozenset(
    {"item", "tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_"}
    | {"__bool__", "__int__", "__index__", "__float__", "__complex__", "is_nonzero"}
    | {"__repr__", "__format__", "__deepcopy__", "__reduce_ex__"}
)
# These copy the numbers out of tensors that they are given inside a list.
_BUILDS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXES = frozenset({"__getitem__", "__setitem__"})


class Escapes(TorchFunctionMode):
    """Calls `notice` with the tensors that a trace `follows` whose values Python gets to see, and
    with the way out."""

    def __init__(
        self, follows: Callable[[Tensor], bool], notice: Callable[[list[Tensor], str], None]
    ) -> None:
        super().__init__()
        self._follows, self._notice = follows, notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _READS:
            self._leave(args, name)
        elif name in _BUILDS:
            self._leave_lists((*args, *kwargs.values()))
        elif name in _INDEXES and isinstance(args[1], tuple | list):
            self._leave_lists(args[1] if isinstance(args[1], tuple) else args[1:2])
        elif name == "__getitem__" and self._is_followed_number(args[1]):
            return func(args[0], args[1][None])[0]  # or torch would read the index as an int
        return func(*args, **kwargs)

    def _is_followed_number(self, index: Any) -> bool:
        is_number = isinstance(index, Tensor) and index.ndim == 0 and index.dtype != torch.bool
        return is_number and self._follows(index)

    def _leave_lists(self, parts: Sequence[Any]) -> None:
        if lists := [part for part in parts if isinstance(part, tuple | list)]:
            self._leave(lists, "a list of tensors")

    def _leave(self, tree: Any, way: str) -> None:
        if followed := [tensor for tensor in trees.tensors(tree) if self._follows(tensor)]:
            self._notice(followed, way)
