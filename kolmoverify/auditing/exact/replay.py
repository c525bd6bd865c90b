"""Make a step that draws its own random numbers draw the same ones each time it is run."""

import contextlib
import inspect
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from kolmoverify.schemes import Scheme

GLOBAL_GENERATORS = (torch.default_generator, np.random, random)
DEPTH = 5  # references between a scheme and a generator of its own


def generators_of(scheme: Scheme) -> list[Any]:
    """The global ones, and those that the step's code refers to."""
    found, frontier = list(GLOBAL_GENERATORS), [scheme]
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    for _ in range(DEPTH):
        frontier = [*{id(each): each for item in frontier for each in _references(item)}.values()]
        found += [item for item in frontier if isinstance(item, kinds)]
    return found


def _references(item: Any) -> list[Any]:
    if isinstance(item, Scheme):
        return [item.step]
    if inspect.ismethod(item):
        return [item.__func__, *getattr(item.__self__, "__dict__", {}).values()]
    if inspect.isfunction(item):
        variables = inspect.getclosurevars(item)
        return [
            *variables.nonlocals.values(),
            *variables.globals.values(),
            *(item.__defaults__ or ()),
        ]
    return []


@contextlib.contextmanager
def rewinding(generators: list[Any]) -> Iterator[None]:
    """On leaving, each generator is back where it was."""
    states = [_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _restore(generator, state)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
