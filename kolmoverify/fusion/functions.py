"""Write a routine as an LLVM function that runs it on a tile of paths.

Its arguments are a pointer for each buffer, 64 bits for each parameter, the number of the tile's
first path, and how many paths it holds. A row of a buffer has room for `tile` paths.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kolmoverify.fusion.expressions import Code, Expressions
from kolmoverify.fusion.graph import Node
from kolmoverify.fusion.program import Routine, Store


class FunctionWriter:
    """What is the same for all paths is computed once, before the loop over vectors of paths."""

    def __init__(self, routine: Routine, lanes: int, tile: int) -> None:
        self.routine, self.lanes, self.tile = routine, lanes, tile
        self.code = Code()
        self.scalars, self.vectors = Expressions(self.code, 1), Expressions(self.code, lanes)
        self.before_the_loop: list[str] = []

    def function(self, name: str, linkage: str = "", attributes: str = "") -> str:
        code, routine = self.code, self.routine
        code.do("%path = phi i64 [0, %set_out], [%next_path, %vector_done]")
        self.write_body()
        code.enter("vector_done")
        code.do(f"%next_path = add i64 %path, {self.lanes}")
        # With a tile of one vector, LLVM sees that there is no loop.
        more = "false" if self.tile == self.lanes else code.emit("icmp slt i64 %next_path, %count")
        code.do(f"br i1 {more}, label %each_vector, label %done", "done:", "ret void")
        opening = ["br label %set_out", "set_out:", "br label %each_vector", "each_vector:"]
        code.lines = [*self.before_the_loop, *opening, *code.lines]
        arguments = [f"ptr %buffer{number}" for number in range(routine.buffers)]
        arguments += [f"i64 %parameter{number}" for number in range(routine.parameters)]
        arguments += ["i64 %first_path", "i64 %count"]
        return code.function(f"{linkage} void @{name}({', '.join(arguments)}) {attributes}")

    def pointer(self, buffer: int, row: int | str, kind: str) -> str:
        if isinstance(row, str):
            row_start: int | str = self.code.emit(f"mul i64 {row}, {self.tile}")
        else:
            row_start = row * self.tile
        vector = self.code.emit(f"getelementptr {kind}, ptr %buffer{buffer}, i64 %path")
        return self.code.emit(f"getelementptr {kind}, ptr {vector}, i64 {row_start}")

    def load(self, pointer: str, kind: str) -> str:
        return self.code.emit(f"load {self.vectors.type_of(kind)}, ptr {pointer}, align 4")

    def store(self, name: str, pointer: str, kind: str) -> None:
        self.code.do(f"store {self.vectors.type_of(kind)} {name}, ptr {pointer}, align 4")

    def write_body(self) -> None:
        nodes = self.routine.nodes
        self._shared: dict[int, str] = {}
        self._by_path: dict[int, str] = {}
        with self._outside_the_loop():
            self._write_shared()
        readers = {node.detail: i for i, node in enumerate(nodes) if node.operation == "input"}
        for item in _schedule(self.routine):
            if isinstance(item, Store):
                # The state is updated in place, so a row is read before it is overwritten.
                if (reader := readers.get((item.buffer, item.row))) is not None:
                    self._vector(reader)
                kind = nodes[item.node].kind
                self.store(self._vector(item.node), self.pointer(item.buffer, item.row, kind), kind)
            elif item not in self._shared:
                self._vector(item)

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        in_the_loop, self.code.lines = self.code.lines, self.before_the_loop
        yield
        self.code.lines = in_the_loop

    def _write_shared(self) -> None:
        for position, node in enumerate(self.routine.nodes):
            is_own = node.operation in ("input", "path", "loop")
            if not is_own and all(operand in self._shared for operand in node.operands):
                names = [self._shared[operand] for operand in node.operands]
                self._shared[position] = self.scalars.compute(node, names, self._kinds(node))

    def _vector(self, position: int) -> str:
        """The node's value on the current paths. Its operands must have been written."""
        if position not in self._by_path:
            self._by_path[position] = self._write(position, self.routine.nodes[position])
        return self._by_path[position]

    def _write(self, position: int, node: Node) -> str:
        if node.operation == "input":
            return self.load(self.pointer(*node.detail, node.kind), node.kind)
        if node.operation == "path":
            return self.vectors.path_numbers(self.code.emit("add i64 %first_path, %path"))
        if position in self._shared and node.operation != "constant":
            with self._outside_the_loop():
                return self.vectors.broadcast(self._shared[position], node.kind)
        names = [self._vector(operand) for operand in node.operands]
        return self.vectors.compute(node, names, self._kinds(node))

    def _kinds(self, node: Node) -> list[str]:
        return [self.routine.nodes[operand].kind for operand in node.operands]


def first_uses(routine: Routine) -> list[int]:
    """For each node, the number of the first store that depends on it."""
    first_use = [len(routine.stores)] * len(routine.nodes)
    for number, store in enumerate(routine.stores):
        first_use[store.node] = min(number, first_use[store.node])
    for position in reversed(range(len(routine.nodes))):
        for operand in routine.nodes[position].operands:
            first_use[operand] = min(first_use[operand], first_use[position])
    return first_use


def _schedule(routine: Routine) -> list[int | Store]:
    """Nodes and stores, in an order that keeps few values at once: one output after another."""
    if routine.has_loops:  # the order of the nodes says what lies in a loop
        return [*range(len(routine.nodes)), *routine.stores]
    by_store: list[list[int | Store]] = [[] for _ in routine.stores]
    for position, number in enumerate(first_uses(routine)):
        by_store[number].append(position)
    return [item for nodes, s in zip(by_store, routine.stores, strict=True) for item in (*nodes, s)]
