"""Write a program's loops, branches and calls as LLVM code. Each machine adds its own entry."""

import operator
from collections.abc import Callable, Sequence

from kolmoverify.fusion.expressions import Code
from kolmoverify.fusion.program import (
    BYTES,
    Call,
    Cells,
    Copy,
    Program,
    Repeat,
    Save,
    Scalar,
    Statement,
    Transfer,
    When,
    Whole,
)

_COPY = "void @llvm.memcpy.p0.p0.i64"
# Done here where both sides are known, so that the rounds of a loop are known too.
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
}


class ProgramWriter:
    """Writes what a tile of `tile` paths does. Loops of at most `unrolled` rounds are written out.

    The entry must define %paths (of the launch), %first_path and %count (of the tile), and
    %argumentN, %areaN and `routine(N)` for each argument, area of cells and routine.
    """

    def __init__(self, program: Program, tile: int, unrolled: int) -> None:
        self.program, self.tile, self.unrolled = program, tile, unrolled
        self.code = Code()
        self.code.definitions.add(f"declare {_COPY}(ptr, ptr, i64, i1)")
        self._counters: dict[Scalar, str] = {}

    def routine(self, number: int) -> str:
        raise NotImplementedError

    def in_memory(self, address: str) -> str:
        """The typed pointer to an address in the device's memory."""
        return f"ptr {self.code.emit(f'inttoptr i64 {address} to ptr')}"

    def write(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            match statement:
                case Call():
                    self._call(statement)
                case Copy(source, target):
                    size = source.rows * self.tile * BYTES[source.kind]
                    self._copy(self._pointer(target), self._pointer(source), str(size))
                case Transfer():
                    self._transfer(statement)
                case Repeat():
                    self._repeat(statement)
                case When():
                    self._when(statement)

    def _scalar(self, value: Whole) -> str:
        if isinstance(value, int):
            return str(value)
        if value.operation == "argument":
            return f"%argument{value.operands[0]}"
        if value.operation == "counter":
            return self._counters[value]
        left, right = map(self._scalar, value.operands)
        if value.operation == "entry":
            address = self.code.emit(f"add i64 {left}, {self.code.emit(f'mul i64 {right}, 8')}")
            return self.code.emit(f"load i64, {self.in_memory(address)}")
        if left.isdigit() and right.isdigit() and value.operation in _ARITHMETIC:
            return str(_ARITHMETIC[value.operation](int(left), int(right)))
        return self.code.emit(f"{value.operation} i64 {left}, {right}")

    def _pointer(self, cells: Cells, row: Whole = 0) -> str:
        rows = self.code.emit(f"add i64 {self._scalar(cells.first)}, {self._scalar(row)}")
        row_type = f"[{self.tile} x {cells.kind}]"
        return "ptr " + self.code.emit(
            f"getelementptr {row_type}, ptr %area{cells.area}, i64 {rows}"
        )

    def _call(self, call: Call) -> None:
        arguments = [self._pointer(cells) for cells in call.buffers]
        arguments += [f"i64 {self._scalar(parameter)}" for parameter in call.parameters]
        arguments += ["i64 %first_path", "i64 %count"]
        self.code.do(f"call void {self.routine(call.routine)}({', '.join(arguments)})")

    def _copy(self, target: str, source: str, size: str) -> None:
        self.code.do(f"call {_COPY}({target}, {source}, i64 {size}, i1 false)")

    def _transfer(self, transfer: Transfer) -> None:
        cells, emit = transfer.cells, self.code.emit
        row, size = Scalar("counter", (-1,)), BYTES[cells.kind]

        def move_row() -> None:
            earlier_rows = self._scalar(row + Scalar("mul", (transfer.slot, cells.rows)))
            entry = emit(f"add i64 {emit(f'mul i64 {earlier_rows}, %paths')}, %first_path")
            offset = emit(f"mul i64 {entry}, {size}")
            far = self.in_memory(emit(f"add i64 {self._scalar(transfer.address)}, {offset}"))
            near = self._pointer(cells, row)
            target, source = (far, near) if isinstance(transfer, Save) else (near, far)
            if self.tile == 1:
                self.code.do(f"store {cells.kind} {emit(f'load {cells.kind}, {source}')}, {target}")
            else:
                self._copy(target, source, emit(f"mul i64 %count, {size}"))

        self._loop(row, cells.rows, move_row)

    def _repeat(self, repeat: Repeat) -> None:
        self._loop(repeat.counter, repeat.count, lambda: self.write(repeat.body))

    def _loop(self, counter: Scalar, count: Whole, write_body: Callable[[], None]) -> None:
        rounds = self._scalar(count)
        if rounds.isdigit() and int(rounds) <= self.unrolled:
            for number in range(int(rounds)):
                self._counters[counter] = str(number)
                write_body()
            return
        code, loop = self.code, self.code.new_name()
        code.enter(f"{loop}_in")
        code.enter(loop)
        self._counters[counter] = code.emit(
            f"phi i64 [0, %{loop}_in], [%{loop}_next, %{loop}_back]"
        )
        write_body()
        code.enter(f"{loop}_back")
        code.do(f"%{loop}_next = add i64 {self._counters[counter]}, 1")
        more = code.emit(f"icmp slt i64 %{loop}_next, {rounds}")
        code.do(f"br i1 {more}, label %{loop}, label %{loop}_out", f"{loop}_out:")

    def _when(self, when: When) -> None:
        code, label = self.code, self.code.new_name()
        code.do(f"br i1 {self._scalar(when.condition)}, label %{label}_yes, label %{label}_no")
        for branch, statements in (("yes", when.then), ("no", when.otherwise)):
            code.do(f"{label}_{branch}:")
            self.write(statements)
            code.do(f"br label %{label}")
        code.do(f"{label}:")
