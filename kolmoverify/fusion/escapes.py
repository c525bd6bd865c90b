"""Notice where values leave torch without passing the dispatcher, unseen by a trace."""

from collections.abc import Callable
from typing import Any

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
    """Calls `notice` with the tensors whose values Python gets to see, and with the way out."""

    def __init__(self, notice: Callable[[list[Tensor], str], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _READS:
            self._notice(trees.tensors(args), name)
        elif name in _BUILDS:
            lists = [part for part in (*args, *kwargs.values()) if not isinstance(part, Tensor)]
            self._notice(trees.tensors(lists), "a list of tensors")
        elif name in _INDEXES:
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            if lists := [part for part in parts if isinstance(part, list)]:
                self._notice(trees.tensors(lists), "a list of tensors")
        return func(*args, **kwargs)
