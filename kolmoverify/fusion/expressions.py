"""Write the nodes of a graph as LLVM instructions, on vectors of paths or on a single path."""

from collections.abc import Sequence

from kolmoverify.fusion.graph import BOOL, DOUBLE, FLOAT, LONG, Node


class Code:
    """The text of one function's body, and the `definitions` that it needs beside it."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.at_entry: list[str] = []
        self.definitions: set[str] = set()
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def emit(self, instruction: str) -> str:
        """Returns the name of its result."""
        name = f"%{self.new_name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def do(self, *instructions: str) -> None:
        self.lines += instructions

    def enter(self, label: str) -> None:
        self.do(f"br label %{label}", f"{label}:")

    def function(self, signature: str) -> str:
        return "\n".join([f"define {signature} {{", "entry:", *self.at_entry, *self.lines, "}"])


class Expressions:
    """Writes into `code` with `lanes` paths in each instruction. One lane is a plain scalar."""

    def __init__(self, code: Code, lanes: int) -> None:
        self.code, self.lanes = code, lanes

    def type_of(self, kind: str) -> str:
        return kind if self.lanes == 1 else f"<{self.lanes} x {kind}>"

    def broadcast(self, scalar: str, kind: str) -> str:
        if self.lanes == 1:
            return scalar
        vector, everywhere = self.type_of(kind), f"{self.type_of('i32')} zeroinitializer"
        first = self.code.emit(f"insertelement {vector} poison, {kind} {scalar}, i32 0")
        return self.code.emit(f"shufflevector {vector} {first}, {vector} poison, {everywhere}")

    def path_numbers(self, first: str) -> str:
        if self.lanes == 1:
            return first
        lanes = ", ".join(f"i64 {lane}" for lane in range(self.lanes))
        return self.code.emit(f"add {self.type_of(LONG)} {self.broadcast(first, LONG)}, <{lanes}>")

    def compute(self, node: Node, names: Sequence[str], kinds: Sequence[str]) -> str:
        """`names` and `kinds` are those of the node's operands."""
        emit, result = self.code.emit, self.type_of(node.kind)
        types = [self.type_of(kind) for kind in kinds]
        typed = [f"{type_} {name}" for type_, name in zip(types, names, strict=True)]
        match node.operation:
            case "constant":
                return node.detail if self.lanes == 1 else f"splat ({node.kind} {node.detail})"
            case "parameter":
                number = emit(f"bitcast i64 %parameter{node.detail} to {node.kind}")
                return self.broadcast(number, node.kind)
            case "compare":
                family = "fcmp" if kinds[0] in (DOUBLE, FLOAT) else "icmp"
                return emit(f"{family} {node.detail} {typed[0]}, {names[1]}")
            case "select":
                return emit(f"select {', '.join(typed)}")
            case "convert":
                return emit(f"{node.detail} {typed[0]} to {result}")
            case "intrinsic":
                return self._intrinsic(node, types, typed)
            case "rarely":
                return self._rarely(node, *names)
            case "loop":
                return self._open_loop(types, names)
            case "carried":
                return f"%{names[0]}_{node.detail}"
            case "repeat":
                return self._close_loop(names[0], types[1:], names[1:], node.detail)
            case "after":
                return names[0]
        return emit(f"{node.operation} {result} {', '.join(names)}")

    def _intrinsic(self, node: Node, types: list[str], typed: list[str]) -> str:
        shape = "" if self.lanes == 1 else f"v{self.lanes}"
        bits = 64 if node.kind == DOUBLE else 32
        function = f"{self.type_of(node.kind)} @llvm.{node.detail}.{shape}f{bits}"
        self.code.definitions.add(f"declare {function}({', '.join(types)})")
        return self.code.emit(f"call {function}({', '.join(typed)})")

    def _any(self, condition: str) -> str:
        bits = self.code.emit(f"bitcast {self.type_of(BOOL)} {condition} to i{self.lanes}")
        return self.code.emit(f"icmp ne i{self.lanes} {bits}, 0")

    def _rarely(self, node: Node, condition: str, x: str) -> str:
        """A function of x where the condition holds, and else x. Its code lies out of the way."""
        code, vector, label = self.code, self.type_of(node.kind), self.code.new_name()
        function = _out_of_line(code, *node.detail)
        code.enter(f"{label}_usual")
        code.do(
            f"br i1 {self._any(condition)}, label %{label}_rare, label %{label}, !prof !0",
            f"{label}_rare:",
        )
        if self.lanes == 1:
            found = code.emit(f"call double {function}(double {x})")
        else:
            if not any("%lanes =" in line for line in code.at_entry):
                code.at_entry.append(f"%lanes = alloca {vector}")
            code.do(f"store {vector} {x}, ptr %lanes")
            code.do(f"call void {function}_each(ptr %lanes, i64 {self.lanes})")
            found = code.emit(f"load {vector}, ptr %lanes")
        mask = f"{self.type_of(BOOL)} {condition}"
        mended = code.emit(f"select {mask}, {vector} {found}, {vector} {x}")
        code.enter(label)
        return code.emit(f"phi {vector} [{x}, %{label}_usual], [{mended}, %{label}_rare]")

    def _open_loop(self, types: list[str], starts: Sequence[str]) -> str:
        loop = self.code.new_name()
        self.code.enter(f"{loop}_in")
        self.code.enter(loop)
        carried = [*zip(range(len(types)), types, starts, strict=True), ("round", LONG, "0")]
        for name, type_, start in carried:
            arrivals = f"[{start}, %{loop}_in], [%{loop}_next{name}, %{loop}_back]"
            self.code.do(f"%{loop}_{name} = phi {type_} {arrivals}")
        return loop

    def _close_loop(self, loop: str, types: list[str], names: Sequence[str], most: int) -> str:
        """The first value says which paths go on."""
        code = self.code
        code.enter(f"{loop}_back")
        for number, (type_, name) in enumerate(zip(types, names, strict=True)):
            code.do(f"%{loop}_next{number} = bitcast {type_} {name} to {type_}")
        code.do(f"%{loop}_nextround = add i64 %{loop}_round, 1")
        allowed = code.emit(f"icmp slt i64 %{loop}_nextround, {most}")
        again = code.emit(f"and i1 {self._any(names[0])}, {allowed}")
        code.do(f"br i1 {again}, label %{loop}, label %{loop}_out", f"{loop}_out:")
        return loop


_SELDOM = '!0 = !{!"branch_weights", i32 1, i32 1000000}'
_ON_EACH_LANE = """
define internal void {function}_each(ptr %lanes, i64 %count) cold {{
entry:
  br label %each
each:
  %lane = phi i64 [0, %entry], [%next, %each]
  %place = getelementptr double, ptr %lanes, i64 %lane
  %x = load double, ptr %place
  %y = call double {function}(double %x)
  store double %y, ptr %place
  %next = add i64 %lane, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %each, label %done
done:
  ret void
}}"""


def _out_of_line(caller: Code, name: str, nodes: Sequence[Node]) -> str:
    """Define a function of one float64. That is parameter 0, and the last node is the result."""
    function = f"@{name}"
    if _ON_EACH_LANE.format(function=function) in caller.definitions:
        return function
    code = Code()
    names: list[str] = []
    code.do("%parameter0 = bitcast double %x to i64")
    for node in nodes:
        operands = [names[i] for i in node.operands], [nodes[i].kind for i in node.operands]
        names.append(Expressions(code, 1).compute(node, *operands))
    code.do(f"ret double {names[-1]}")
    caller.definitions |= code.definitions | {
        code.function(f"internal double {function}(double %x) cold noinline"),
        _ON_EACH_LANE.format(function=function),
        _SELDOM,
    }
    return function
