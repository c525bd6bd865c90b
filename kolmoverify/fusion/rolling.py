"""Write a large routine as a few fragments of code and a long list of their uses.

A step in many dimensions repeats the same expressions on other rows and constants. Each kind is
compiled once, and a record for each use says what it reads and where its result goes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kolmoverify.fusion.functions import FunctionWriter, first_uses
from kolmoverify.fusion.graph import DOUBLE, FLOAT, Node, TooLarge
from kolmoverify.fusion.program import LANES, Routine

FRAGMENT_NODES = 24
SLOT_BYTES = 8 * LANES
MOST_SLOTS = 3072  # results held at once: they are on the stack, and some threads have 512 kB


class Fragment(NamedTuple):
    """The last node goes to a row of `buffer`, or to a slot if that is None."""

    nodes: tuple[Node, ...]
    buffer: int | None = None


def _roots(routine: Routine) -> list[int]:
    """The nodes whose values are kept in slots, in an order that keeps few at once."""
    nodes = routine.nodes
    roots = {store.node for store in routine.stores}

    def keep_the_shared() -> None:
        owners: dict[int, int] = {}
        for position in reversed(range(len(nodes))):
            owner = position if position in roots else owners[position]
            for operand in nodes[position].operands:
                if owners.setdefault(operand, owner) != owner and nodes[operand].operands:
                    roots.add(operand)

    keep_the_shared()
    sizes: dict[int, int] = {}
    for position, node in enumerate(nodes):
        below = sum([sizes.pop(operand, 0) for operand in node.operands])
        size = below + 1 if node.operands else 0
        if size >= FRAGMENT_NODES:
            roots.add(position)
        if position not in roots:
            sizes[position] = size
    keep_the_shared()

    first_use = first_uses(routine)
    return sorted(roots, key=lambda position: (first_use[position], position))


def _cut(nodes: tuple[Node, ...], root: int, roots: set[int]) -> tuple[Fragment, list[int]]:
    """The expression of a root, and the nodes that fill its blanks."""
    local: dict[int, int] = {}
    body: list[Node] = []
    blanks: list[int] = []

    def visit(position: int) -> int:
        if position not in local:
            operation, kind, operands, detail = nodes[position]
            if position in roots and position != root:
                node = Node("slot", kind)
            elif operation == "input":
                node = Node("row", kind, (), detail[0])
            elif operation == "constant" and kind in (DOUBLE, FLOAT):
                node = Node("number", kind)
            else:
                node = Node(operation, kind, tuple([visit(each) for each in operands]), detail)
            if node.operation in ("slot", "row", "number"):
                blanks.append(position)
            local[position] = len(body)
            body.append(node)
        return local[position]

    visit(root)
    return Fragment(tuple(body)), blanks


def _uses(routine: Routine) -> Iterator[tuple[Fragment, list[int]]]:
    """Each fragment in turn, with a word for each of its blanks and one for its result."""
    nodes, order = routine.nodes, _roots(routine)
    roots = set(order)
    cuts = [_cut(nodes, root, roots) for root in order]
    last_read = {blank: number for number, (_, blanks) in enumerate(cuts) for blank in blanks}
    last_read |= {position: len(cuts) for _, _, position in routine.stores}
    slots: dict[int, int] = {}
    free = list(reversed(range(MOST_SLOTS)))
    for number, (root, (fragment, blanks)) in enumerate(zip(order, cuts, strict=True)):
        words = []
        for blank in blanks:
            if blank in slots:
                words.append(slots[blank] * SLOT_BYTES)
                if last_read[blank] == number:
                    free.append(slots[blank])
            else:
                operation, _, _, detail = nodes[blank]
                words.append(detail[1] if operation == "input" else int(detail, 16))
        if not free:
            raise TooLarge
        slots[root] = free.pop()
        yield fragment, [*words, slots[root] * SLOT_BYTES]
    # The state is updated in place, so nothing is stored until all has been read.
    for buffer, row, position in routine.stores:
        read = Node("slot", nodes[position].kind)
        yield Fragment((read,), buffer), [slots[position] * SLOT_BYTES, row]


class RolledWriter(FunctionWriter):
    """The function reads `records`: each is the number of a fragment, followed by its words.

    `size` counts the nodes that are written out.
    """

    def __init__(self, routine: Routine, tile: int) -> None:
        super().__init__(routine, LANES, tile)
        self.fragments: dict[Fragment, int] = {}
        words: list[int] = []
        for fragment, filled in _uses(routine):
            words += [self.fragments.setdefault(fragment, len(self.fragments)), *filled]
        self.records = np.array([*words, len(self.fragments)], np.uint64)
        self.size = sum(len(fragment.nodes) for fragment in self.fragments)
        self._words_read = 0

    def write_body(self) -> None:
        with self.each_vector():
            self._write_reader()

    def _write_reader(self) -> None:
        code, numbers = self.code, range(len(self.fragments))
        code.at_entry.append(f"%slots = alloca [{MOST_SLOTS * SLOT_BYTES} x i8], align 64")
        arrivals = "".join(f", [%after{n}, %fragment{n}_done]" for n in numbers)
        cases = " ".join(f"i64 {n}, label %fragment{n}" for n in numbers)
        code.do(f"%first = inttoptr i64 {self.records.ctypes.data} to ptr")
        code.enter("first_record")
        code.enter("fetch")
        code.do(
            f"%record = phi ptr [%first, %first_record]{arrivals}",
            "%which = load i64, ptr %record",
            f"switch i64 %which, label %no_more [{cases}]",
        )
        for fragment, number in self.fragments.items():
            code.do(f"fragment{number}:")
            self._write_fragment(fragment)
            code.enter(f"fragment{number}_done")
            code.do(
                f"%after{number} = getelementptr i64, ptr %record, i64 {self._words_read + 1}",
                "br label %fetch",
            )
        code.do("no_more:")

    def _write_fragment(self, fragment: Fragment) -> None:
        nodes, self._words_read = fragment.nodes, 0
        names: list[str] = []
        for node in nodes:
            if node.operation in ("slot", "row"):
                names.append(self.load(self._place(node.detail, node.kind), node.kind))
            elif node.operation == "number":
                names.append(self._number(node.kind))
            else:
                operands = [names[i] for i in node.operands], [nodes[i].kind for i in node.operands]
                names.append(self.vectors.compute(node, *operands))
        self.store(names[-1], self._place(fragment.buffer, nodes[-1].kind), nodes[-1].kind)

    def _next_word(self) -> str:
        self._words_read += 1
        place = self.code.emit(f"getelementptr i64, ptr %record, i64 {self._words_read}")
        return self.code.emit(f"load i64, ptr {place}")

    def _place(self, buffer: int | None, kind: str) -> str:
        if buffer is None:
            return self.code.emit(f"getelementptr i8, ptr %slots, i64 {self._next_word()}")
        return self.pointer(buffer, self._next_word(), kind)

    def _number(self, kind: str) -> str:
        number = self.code.emit(f"bitcast i64 {self._next_word()} to double")
        if kind == FLOAT:
            number = self.code.emit(f"fptrunc double {number} to float")
        return self.vectors.broadcast(number, kind)
