"""Scalar arithmetic recorded as a graph, with equal expressions shared."""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

DOUBLE, FLOAT, BOOL, LONG, INT = "double", "float", "i1", "i64", "i32"
KINDS = {
    torch.float64: DOUBLE,
    torch.float32: FLOAT,
    torch.bool: BOOL,
    torch.int64: LONG,
    torch.int32: INT,
}
_CONVERSIONS = {
    (FLOAT, DOUBLE): "fpext",
    (DOUBLE, FLOAT): "fptrunc",
    (LONG, INT): "trunc",
    (INT, LONG): "sext",
    (INT, FLOAT): "sitofp",
    (INT, DOUBLE): "sitofp",
    (LONG, FLOAT): "sitofp",
    (LONG, DOUBLE): "sitofp",
}
_BITS = {INT: 32, LONG: 64}
_ON_WHOLE_NUMBERS = {
    "oeq": "eq",
    "une": "ne",
    "olt": "slt",
    "ole": "sle",
    "ogt": "sgt",
    "oge": "sge",
}

# The flags of `Value.reads`. A trace follows two paths: its own, and a neighbour that is there only
# to show whether they mix.
VARIES, OWN, NEIGHBOUR = 1, 2, 4
_READS = {"constant": 0, "input": VARIES | OWN, "neighbour": VARIES | NEIGHBOUR}


class Unsupported(Exception):
    """The step cannot be fused, and runs eagerly."""


class TooLarge(Unsupported):
    def __init__(self) -> None:
        super().__init__("it is too large")


class Node(NamedTuple):
    """`operands` are positions of earlier nodes. `detail` is a constant as LLVM spells it, an
    input's (buffer, row), a parameter's number, or the name of a function."""

    operation: str
    kind: str
    operands: tuple[int, ...] = ()
    detail: Any = None


Operand: TypeAlias = "Value | float"


class Graph:
    def __init__(self, max_nodes: int) -> None:
        self.max_nodes = max_nodes
        self._nodes: list[Node] = []
        self._values: dict[tuple[Any, ...], Value] = {}
        self._constants: dict[tuple[float, str], Value] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, operation: str, kind: str, *operands: "Value", detail: Any = None) -> "Value":
        node = (operation, kind, tuple([operand.position for operand in operands]), detail)
        value = self._values.get(node)
        if value is None:
            if len(self._nodes) >= self.max_nodes:
                raise TooLarge
            reads = _READS.get(operation, VARIES)
            for operand in operands:
                reads |= operand.reads
            value = self._values[node] = Value(self, len(self._nodes), kind, reads)
            self._nodes.append(Node._make(node))
        return value

    def stand_in(self, reads: int, kind: str) -> "Value | None":
        """One value for all that reads the neighbour alone, whose arithmetic nobody needs."""
        return self.add("neighbour", kind) if reads & (OWN | NEIGHBOUR) == NEIGHBOUR else None

    def constant(self, number: float, kind: str) -> "Value":
        if not number:  # as keys, 0 and -0 are the same
            return self._constant(number, kind)
        if (number, kind) not in self._constants:
            self._constants[number, kind] = self._constant(number, kind)
        return self._constants[number, kind]

    def _constant(self, number: float, kind: str) -> "Value":
        if kind in (DOUBLE, FLOAT):
            number = ctypes.c_float(number).value if kind == FLOAT else float(number)
            spelling = f"0x{struct.pack('>d', number).hex()}"
        else:
            spelling = str(int(bool(number) if kind == BOOL else number))
        value = self.add("constant", kind, detail=spelling)
        value.number, value.is_finite = number, math.isfinite(number)
        return value.vanishing(number == 0)

    def parameter(self, number: int, kind: str) -> "Value":
        """A whole number or float64 that is the same for all paths, and is given at the launch."""
        return self.add("parameter", kind, detail=number)

    @property
    def step(self) -> "Value":
        """Counts the steps of a launch from 0."""
        return self.add("step", LONG)

    @property
    def path(self) -> "Value":
        """Counts the paths of a launch from 0."""
        return self.add("path", LONG)

    def needed_for(self, outputs: Sequence["Value"]) -> tuple[tuple[Node, ...], list[int]]:
        """The nodes that the outputs depend on, renumbered, and the outputs' new positions."""
        new = {old: position for position, old in enumerate(sorted(self._ancestors(outputs)))}
        nodes = [
            Node(operation, kind, tuple([new[old] for old in operands]), detail)
            for operation, kind, operands, detail in map(self._nodes.__getitem__, new)
        ]
        return tuple(nodes), [new[output.position] for output in outputs]

    def sources_of(self, outputs: Sequence["Value"]) -> set[str]:
        """The operations of the nodes that the outputs depend on."""
        return {self._nodes[position].operation for position in self._ancestors(outputs)}

    def _ancestors(self, outputs: Sequence["Value"]) -> set[int]:
        needed = {output.position for output in outputs}
        for position in reversed(range(len(self._nodes))):
            if position in needed:
                needed.update(self._nodes[position].operands)
        return needed


class Loop:
    """Nodes that are added between its creation and `repeat` are the body of a loop."""

    def __init__(self, start: Sequence["Value"]) -> None:
        self._graph = graph = start[0].graph
        first = [graph.constant(1, BOOL), *start]
        self._head = graph.add("loop", LONG, *first, detail=len(graph))
        self._active, *self.carried = (
            graph.add("carried", value.kind, self._head, detail=i) for i, value in enumerate(first)
        )

    def repeat(self, moved: Sequence["Value"], unsettled: "Value", most: int) -> list["Value"]:
        """Whether the path is still unsettled after the loop, and its last values."""
        # A settled path stands still, so that it does not depend on the others in its vector.
        kept = map(self._active.select, moved, self.carried)
        last = [self._active & unsettled, *kept]
        tail = self._graph.add("repeat", LONG, self._head, *last, detail=most)
        return [self._graph.add("after", value.kind, value, tail) for value in last]


class Value:
    """One scalar of one path. Its arithmetic is that of IEEE 754, but for the sign of a zero.

    0 * x is kept, since it is NaN where x is not finite. Such a value `vanishes`: it is 0 or NaN.
    Matrix products and linear solves use that to stay sparse.
    """

    __slots__ = ("graph", "is_finite", "kind", "number", "position", "reads", "vanishes")

    def __init__(self, graph: Graph, position: int, kind: str, reads: int) -> None:
        self.graph, self.position, self.kind, self.reads = graph, position, kind, reads
        self.number: float | None = None  # of a constant
        self.vanishes = False
        self.is_finite = False  # for certain, as a random input is

    @property
    def is_real(self) -> bool:
        return self.kind in (DOUBLE, FLOAT)

    def vanishing(self, condition: bool = True) -> "Value":
        self.vanishes |= condition
        return self

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.graph.constant(other, self.kind)

    def apply(self, operation: str, *others: Operand, detail: Any = None) -> "Value":
        return self.graph.add(operation, self.kind, self, *map(self.like, others), detail=detail)

    def call(self, intrinsic: str, *others: Operand) -> "Value":
        return self.apply("intrinsic", *others, detail=intrinsic)

    def compare(self, predicate: str, other: Operand) -> "Value":
        """`predicate` is one of LLVM's for real numbers, such as "olt"."""
        if self.kind == BOOL:
            return self.cast(LONG).compare(predicate, self.like(other).cast(LONG))
        predicate = predicate if self.is_real else _ON_WHOLE_NUMBERS[predicate]
        return self.graph.add("compare", BOOL, self, self.like(other), detail=predicate)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        if_true, if_false = typed.like(if_true), typed.like(if_false)
        if self.number is not None or if_true is if_false:
            return if_true if self.number else if_false
        chosen = self.graph.add("select", typed.kind, self, if_true, if_false)
        return chosen.vanishing(if_true.vanishes and if_false.vanishes)

    def cast(self, kind: str) -> "Value":
        if kind == self.kind:
            return self
        if kind == BOOL:
            return self.compare("une", 0.0)
        if self.kind == BOOL:
            return self.select(self.graph.constant(1, kind), 0)
        if self.is_real and kind in _BITS:
            # What does not fit is undefined in torch too. This is what it gives on x86.
            lowest = -(2 ** (_BITS[kind] - 1))
            whole = self.graph.add("convert", kind, self, detail="fptosi")
            return (abs(self) < -lowest).select(whole, lowest)
        if self.number is not None and kind not in _BITS:
            return self.graph.constant(self.number, kind)
        converted = self.graph.add("convert", kind, self, detail=_CONVERSIONS[self.kind, kind])
        return converted.vanishing(self.vanishes)

    def to(self, dtype: torch.dtype) -> "Value":
        return self.cast(KINDS[dtype])

    def view(self, dtype: torch.dtype) -> "Value":
        return self.graph.add("convert", KINDS[dtype], self, detail="bitcast")

    def _arithmetic(self, operation: str, other: Operand) -> "Value":
        return self.apply(f"f{operation}" if self.is_real else operation, other)

    def fma(self, factor: Operand, term: Operand) -> "Value":
        """self * factor + term, rounded once."""
        factor, term = self.like(factor), self.like(term)
        if not self.is_real or 1 in (self.number, factor.number) or term.number == 0:
            return self * factor + term
        vanishes = term.vanishes and (self.vanishes or factor.vanishes)
        return self.call("fma", factor, term).vanishing(vanishes)

    def __add__(self, other: Operand) -> "Value":
        other = self.like(other)
        if self.kind == BOOL:
            return self | other
        if 0 in (self.number, other.number):
            return other if self.number == 0 else self
        return self._arithmetic("add", other).vanishing(self.vanishes and other.vanishes)

    def __mul__(self, other: Operand) -> "Value":
        other = self.like(other)
        if self.kind == BOOL:
            return self & other
        if other._leaves(self):
            return self
        if self._leaves(other):
            return other
        return self._arithmetic("mul", other).vanishing(self.vanishes or other.vanishes)

    def _leaves(self, other: "Value") -> bool:
        """Whether the other is the same after a product with this."""
        return self.number == 1 or (other.vanishes and self.is_finite)

    def __sub__(self, other: Operand) -> "Value":
        other = self.like(other)
        if other.number == 0:
            return self
        return self._arithmetic("sub", other).vanishing(self.vanishes and other.vanishes)

    def __truediv__(self, other: Operand) -> "Value":
        return self.apply("fdiv", other).vanishing(self.vanishes)

    def __neg__(self) -> "Value":
        return self.apply("fneg").vanishing(self.vanishes) if self.is_real else 0 - self

    def __abs__(self) -> "Value":
        return self.call("fabs") if self.is_real else (self < 0).select(-self, self)

    def __and__(self, other: Operand) -> "Value":
        return self.apply("and", other)

    def __or__(self, other: Operand) -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> "Value":
        return self.apply("xor", other)

    def __invert__(self) -> "Value":
        return self ^ (1 if self.kind == BOOL else -1)

    def __lshift__(self, bits: int) -> "Value":
        return self.apply("shl", bits)

    def __rshift__(self, bits: int) -> "Value":
        """Fills 64-bit integers with zeros, since AVX2 cannot extend their sign."""
        return self.apply("lshr" if self.kind == LONG else "ashr", bits)

    def __lt__(self, other: Operand) -> "Value":
        return self.compare("olt", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.compare("ogt", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: Operand) -> "Value":
        return self.compare("oeq", other)

    def isnan(self) -> "Value":
        return self.compare("une", self)

    def isinf(self) -> "Value":
        return abs(self).equals(math.inf)

    def isfinite(self) -> "Value":
        return abs(self) < math.inf

    def signbit(self) -> "Value":
        return self.like(1.0).call("copysign", self) < 0.0
