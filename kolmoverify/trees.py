"""Nested tuples, lists and dicts, such as the state of a scheme. Anything else is a leaf."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with the function applied to each leaf."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        result.update({key: mapped(function, branch) for key, branch in tree.items()})
        return result
    if isinstance(tree, (tuple, list)):
        branches = [mapped(function, branch) for branch in tree]
        is_named_tuple = hasattr(tree, "_fields")
        return type(tree)(*branches) if is_named_tuple else type(tree)(branches)
    return function(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return mapped(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    """A tree of the same form with other leaves.

    >>> with_leaves({"a": (1, 2), "b": 3}, "xyz")
    {'a': ('x', 'y'), 'b': 'z'}
    """
    remaining = iter(new)
    return mapped(lambda old: next(remaining), tree)
