"""Notice whether a function changes Python state: a counter, a list, a random generator.

The state is all that can be reached from the function through closures, the globals that it names,
containers and attributes. The code of installed libraries is taken to keep none in its globals.
"""

import collections
import functools
import itertools
import operator
import random
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

MOST_OBJECTS, MOST_ITEMS = 20_000, 1000  # that are looked at: in all, and of one container

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PACKAGE = __name__.partition(".")[0]
_BOOKKEEPING = frozenset({"__builtins__", "__loader__", "__spec__"})  # of a module
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (tuple, list, set, frozenset, collections.deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


class PythonState:
    """What `roots` lead to now. This package's own objects are only passed through."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._random = _global_generators()
        self._watched: list[tuple[Any, list[Any], Any]] = []
        seen: set[int] = set()
        waiting = collections.deque((root, True) for root in roots)
        while waiting and len(seen) < MOST_OBJECTS:
            item, is_users = waiting.popleft()
            if isinstance(item, (*_ATOMS, Tensor)) or id(item) in seen:
                continue
            seen.add(id(item))
            if not isinstance(item, (*_CONTAINERS, dict, np.ndarray, functools.partial)):
                is_users = not _is_ours(item)
            parts = _parts(item)
            if is_users:
                self._watched.append((item, parts, _contents(item)))
            waiting.extend((part, is_users) for part in parts)

    def change(self) -> str | None:
        """What is no longer the same, in words."""
        if _global_generators() != self._random:
            return "a global random generator"
        for item, parts, contents in self._watched:
            now = _parts(item)
            is_same = len(now) == len(parts) and all(map(_is_same, now, parts))
            if not is_same or _contents(item) != contents:
                return f"the state of a {type(item).__name__}"
        return None


def _global_generators() -> tuple[Any, ...]:
    return random.getstate(), _hashable(np.random.get_state(legacy=False))


def _is_same(now: Any, before: Any) -> bool:
    is_atom = isinstance(now, _ATOMS) and type(now) is type(before)
    return now is before or (is_atom and now == before)


def _module_of(item: Any) -> str:
    if isinstance(item, types.ModuleType):
        return item.__name__
    has_own = isinstance(item, (type, types.FunctionType))
    return (item.__module__ if has_own else type(item).__module__) or ""


def _is_ours(item: Any) -> bool:
    return _module_of(item).partition(".")[0] == _PACKAGE


def _is_library(item: Any) -> bool:
    name = _module_of(item)
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = name in sys.builtin_module_names or path.startswith(_LIBRARIES)
    return is_installed or _is_ours(item)


def _parts(item: Any) -> list[Any]:
    """The objects that it holds."""
    if isinstance(item, dict):
        return list(itertools.islice(item.values(), MOST_ITEMS))
    if isinstance(item, _CONTAINERS):
        return list(itertools.islice(item, MOST_ITEMS))
    if isinstance(item, types.FunctionType):
        return [*_variables(item), item.__defaults__, item.__kwdefaults__, *vars(item).values()]
    if isinstance(item, (types.MethodType, types.BuiltinMethodType)):
        return [item.__self__, getattr(item, "__func__", None)]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, (type, types.ModuleType)):
        if _is_library(item):
            return []
        held = [value for name, value in vars(item).items() if name not in _BOOKKEEPING]
        return [*held, *getattr(item, "__bases__", ())]
    slots = [getattr(item, name, None) for name in vars(type(item)).get("__slots__", ())]
    return [type(item), *slots, *getattr(item, "__dict__", {}).values()]


def _variables(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            yield None
    if not _is_library(function):
        yield from map(function.__globals__.get, _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _contents(item: Any) -> Any:
    """What it holds that is no object."""
    if isinstance(item, np.ndarray):
        return zlib.crc32(item.tobytes())
    if isinstance(item, _GENERATORS):
        return _generator_state(item)
    if isinstance(item, (*_CONTAINERS, dict)):
        return len(item)
    if isinstance(item, Iterator) and not hasattr(item, "write"):
        # Most iterators do not show how far they are, so they count as changed.
        return operator.length_hint(item, 0) or object()
    return None


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return _hashable(generator.get_state(legacy=False))
    return _hashable(getattr(generator, "bit_generator", generator).state)


def _hashable(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_hashable, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
