"""Write a routine as an LLVM function that runs it on a tile of paths.

Its arguments are a pointer for each buffer, 64 bits for each parameter, the number of the tile's
first path, and how many paths it holds. A row of a buffer has room for `tile` paths.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kolmoverify.fusion.expressions import Code, Expressions
from kolmoverify.fusion.graph import Node
from kolmoverify.fusion.program import Routine, Store


class FunctionWriter:
    """What is `shared` by all paths is computed once, before the loop over vectors of paths."""

    def __init__(self, routine: Routine, lanes: int, tile: int) -> None:
        self.routine, self.lanes, self.tile = routine, lanes, tile
        self.code = Code()
        self.scalars, self.vectors = Expressions(self.code, 1), Expressions(self.code, lanes)
        self.shared: dict[int, str] = {}
        self._by_path: dict[int, str] = {}
        self._before_the_loop: list[str] = []
        self._path = ""

    def function(self, name: str, linkage: str = "", attributes: str = "") -> str:
        self.write_body()
        self.code.lines = [*self._before_the_loop, *self.code.lines, "ret void"]
        arguments = [f"ptr %buffer{number}" for number in range(self.routine.buffers)]
        arguments += [f"i64 %parameter{number}" for number in range(self.routine.parameters)]
        arguments += ["i64 %first_path", "i64 %count"]
        return self.code.function(f"{linkage} void @{name}({', '.join(arguments)}) {attributes}")

    def write_body(self) -> None:
        self.write_shared()
        with self.each_vector():
            self.write_items(_schedule(self.routine))

    def write_shared(self) -> None:
        with self._outside_the_loop():
            for position, node in enumerate(self.routine.nodes):
                is_own = node.operation in ("input", "path", "loop")
                if not is_own and all(operand in self.shared for operand in node.operands):
                    names = [self.shared[operand] for operand in node.operands]
                    self.shared[position] = self.scalars.compute(node, names, self._kinds(node))

    @contextmanager
    def each_vector(self) -> Iterator[None]:
        """What is written inside runs for each vector of the tile's paths."""
        code, loop = self.code, self.code.new_name()
        code.enter(f"{loop}_in")
        code.enter(loop)
        self._path = code.emit(f"phi i64 [0, %{loop}_in], [%{loop}_next, %{loop}_back]")
        self._by_path = {}
        yield
        code.enter(f"{loop}_back")
        code.do(f"%{loop}_next = add i64 {self._path}, {self.lanes}")
        is_single = self.tile == self.lanes  # LLVM then sees that there is no loop
        more = "false" if is_single else code.emit(f"icmp slt i64 %{loop}_next, %count")
        code.do(f"br i1 {more}, label %{loop}, label %{loop}_out", f"{loop}_out:")

    def write_items(self, items: Iterable[int | Store]) -> None:
        nodes = self.routine.nodes
        readers = {node.detail: i for i, node in enumerate(nodes) if node.operation == "input"}
        for item in items:
            if isinstance(item, Store):
                # The state is updated in place, so a row is read before it is overwritten.
                if (reader := readers.get((item.buffer, item.row))) is not None:
                    self.vector(reader)
                kind = nodes[item.node].kind
                self.store(self.vector(item.node), self.pointer(item.buffer, item.row, kind), kind)
            elif item not in self.shared:
                self.vector(item)

    def vector(self, position: int) -> str:
        """The node's value on the current paths."""
        if position not in self._by_path:
            self._by_path[position] = self.write_node(position, self.routine.nodes[position])
        return self._by_path[position]

    def write_node(self, position: int, node: Node) -> str:
        if node.operation == "input":
            buffer, row = node.detail
            return self.load(self.pointer(buffer, row, node.kind), node.kind)
        if node.operation == "path":
            return self.vectors.path_numbers(self.code.emit(f"add i64 %first_path, {self._path}"))
        if position in self.shared and node.operation != "constant":
            with self._outside_the_loop():
                return self.vectors.broadcast(self.shared[position], node.kind)
        names = [self.vector(operand) for operand in node.operands]
        return self.vectors.compute(node, names, self._kinds(node))

    def pointer(self, buffer: int | str, row: int | str, kind: str) -> str:
        """To the current paths. The row is a number, or the name of a value."""
        vector = self.code.emit(f"getelementptr {kind}, ptr %buffer{buffer}, i64 {self._path}")
        return self.code.emit(f"getelementptr [{self.tile} x {kind}], ptr {vector}, i64 {row}")

    def load(self, pointer: str, kind: str) -> str:
        return self.code.emit(f"load {self.vectors.type_of(kind)}, ptr {pointer}, align 4")

    def store(self, name: str, pointer: str, kind: str) -> None:
        self.code.do(f"store {self.vectors.type_of(kind)} {name}, ptr {pointer}, align 4")

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        in_the_loop, self.code.lines = self.code.lines, self._before_the_loop
        yield
        self.code.lines = in_the_loop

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
