"""Find the numbers that a function of tensors is written with, by watching one call of it."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import trees


class Constants(TorchFunctionMode):
    """Within its block, `found` collects each number, array and tensor that goes into a torch
    operation, unless it is one of the `inputs` or came out of another operation."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        super().__init__()
        self.found: list[Any] = []
        self._inputs = inputs
        # The tensors are kept, so that no other takes the same id.
        self._seen = {id(each): each for each in inputs.values()}
        self._read: set[int] = set()

    def has_read(self, name: str) -> bool:
        return id(self._inputs[name]) in self._read

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for leaf in trees.leaves((args, kwargs)):
            if isinstance(leaf, numbers.Real | np.ndarray):
                self.found.append(leaf)
            elif isinstance(leaf, Tensor):
                self._read.add(id(leaf))
                if id(leaf) not in self._seen:
                    self._seen[id(leaf)] = leaf
                    self.found.append(leaf)
        result = func(*args, **(kwargs or {}))
        self._seen |= {id(tensor): tensor for tensor in trees.tensors(result)}
        return result
