"""A program that takes paths through time, in a form that names no machine.

A `Routine` is straight arithmetic on one path. A `Program` is the loops and branches around
calls of routines, and those are the same for all paths. A path's values live in `Cells`: on a GPU
these are its thread's registers, and on a CPU rows of a small table that stays in the cache.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from kolmoverify.fusion.graph import DOUBLE, FLOAT, INT, LONG, Node

LANES = 16
"""Blocks of paths are padded to a multiple of this."""
BYTES = {DOUBLE: 8, LONG: 8, FLOAT: 4, INT: 4}


class Store(NamedTuple):
    buffer: int
    row: int
    node: int


class Routine(NamedTuple):
    """Its "input" nodes read rows of its buffers, and its `stores` write them, after all reads."""

    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    buffers: int
    parameters: int

    @property
    def has_loops(self) -> bool:
        return any(node.operation == "loop" for node in self.nodes)


@dataclass(frozen=True)
class Scalar:
    """64 bits that are the same for all paths. Arithmetic takes them for a whole number."""

    operation: str
    operands: tuple["Scalar | int", ...]

    @classmethod
    def argument(cls, number: int) -> "Scalar":
        """One of the words that a launch is given."""
        return cls("argument", (number,))

    def entry(self, index: "Whole") -> "Scalar":
        """Of the table of 64-bit entries at this address."""
        return Scalar("entry", (self, index))

    def __add__(self, other: "Whole") -> "Scalar":
        return self if other == 0 else Scalar("add", (self, other))

    def __sub__(self, other: "Whole") -> "Scalar":
        return Scalar("sub", (self, other))

    def __mul__(self, other: "Whole") -> "Scalar":
        return self if other == 1 else Scalar("mul", (self, other))

    def __floordiv__(self, other: int) -> "Scalar":
        return self if other == 1 else Scalar("udiv", (self, other))

    def __lt__(self, other: "Whole") -> "Scalar":
        return Scalar("icmp slt", (self, other))

    def __gt__(self, other: "Whole") -> "Scalar":
        return Scalar("icmp sgt", (self, other))


Whole: TypeAlias = Scalar | int


@dataclass(frozen=True)
class Cells:
    """`rows` values of each path, from row `first` of the program's area number `area`."""

    area: int
    kind: str
    rows: int
    first: Whole = 0

    def part(self, first: Whole, rows: int) -> "Cells":
        return Cells(self.area, self.kind, rows, first)


@dataclass(frozen=True)
class Call:
    """Of the routine with this number. Programs that differ only in routines share their code."""

    routine: int
    buffers: tuple[Cells, ...]
    parameters: tuple[Whole, ...] = ()


@dataclass(frozen=True)
class Copy:
    source: Cells
    target: Cells


@dataclass(frozen=True)
class Transfer:
    """Between cells and entry `slot` of the array at `address`, with axes (slot, row, path)."""

    cells: Cells
    address: Scalar
    slot: Whole = 0


class Load(Transfer):
    pass


class Save(Transfer):
    pass


@dataclass(frozen=True)
class Repeat:
    """The body runs `count` times, and at least once, with `counter` rising from 0."""

    counter: Scalar
    count: Whole
    body: tuple["Statement", ...]


@dataclass(frozen=True)
class When:
    condition: Scalar
    then: tuple["Statement", ...]
    otherwise: tuple["Statement", ...] = ()


Statement: TypeAlias = Call | Copy | Transfer | Repeat | When


def bits_of(number: float) -> int:
    """The word that passes a float64 to a program."""
    return int(np.float64(number).view(np.int64))


def counter(depth: int) -> Scalar:
    """For a `Repeat` that lies inside `depth` others."""
    return Scalar("counter", (depth,))


@dataclass(frozen=True, eq=False)
class Program:
    """`areas` are all its cells, in order. A launch gives it `arguments` words."""

    body: tuple[Statement, ...]
    areas: tuple[Cells, ...]
    arguments: int
