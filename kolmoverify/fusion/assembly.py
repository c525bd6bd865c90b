"""Turn the graph of one step into machine code that runs it over many paths and steps."""

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from kolmoverify.fusion.graph import DOUBLE, LONG, Node

LANES = 16
"""Blocks of paths are padded to a multiple of this."""

# (address of the table, first path, path after the last)
Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Program(NamedTuple):
    """`stores` holds (buffer, row, node). Buffers have the axes (step, row, path).

    `lanes` paths go through each instruction. Vectors several registers wide hide latency.
    """

    nodes: tuple[Node, ...]
    stores: tuple[tuple[int, int, int], ...]
    buffers: int
    lanes: int


# The table holds 64-bit words: the step count; for each buffer its address, the bytes from one step
# to the next and the length of a row; then the parameters.
_LOOPS = """
{declarations}
define void @run(i64 %address, i64 %start, i64 %stop) {{
entry:
  %table = inttoptr i64 %address to ptr
{read_table}
  br label %each_step
each_step:
  %step = phi i64 [0, %entry], [%next_step, %step_done]
  %next_step = add i64 %step, 1
{per_step}
  br label %each_vector
each_vector:
  %path = phi i64 [%start, %each_step], [%next_path, %each_vector]
{per_vector}
  %next_path = add i64 %path, {lanes}
  %more_paths = icmp slt i64 %next_path, %stop
  br i1 %more_paths, label %each_vector, label %step_done
step_done:
  %more_steps = icmp slt i64 %next_step, %table0
  br i1 %more_steps, label %each_step, label %done
done:
  ret void
}}
"""


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.lanes = program.lanes
        self.words: set[int] = {0}
        self.declarations: set[str] = set()
        self.per_step: list[str] = []
        self.per_vector: list[str] = []
        self.lines = self.per_vector
        self.names: list[str] = []
        self.varies: list[bool] = []  # from path to path

    def vector(self, kind: str) -> str:
        return f"<{self.lanes} x {kind}>"

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.per_step) + len(self.per_vector)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def word(self, number: int) -> str:
        self.words.add(number)
        return f"%table{number}"

    def broadcast(self, word: str) -> str:
        vector = self.vector(LONG)
        first = self.emit(f"insertelement {vector} poison, i64 {word}, i32 0")
        everywhere = f"{self.vector('i32')} zeroinitializer"
        return self.emit(f"shufflevector {vector} {first}, {vector} poison, {everywhere}")

    def pointer(self, buffer: int, row: int, kind: str) -> str:
        skipped = self.emit(f"mul i64 %step, {self.word(2 + 3 * buffer)}")
        address = self.emit(f"add i64 {self.word(1 + 3 * buffer)}, {skipped}")
        base = self.emit(f"inttoptr i64 {address} to ptr")
        earlier_rows = self.emit(f"mul i64 {self.word(3 + 3 * buffer)}, {row}")
        entry = self.emit(f"add i64 {earlier_rows}, %path")
        return self.emit(f"getelementptr {kind}, ptr {base}, i64 {entry}")

    def compute(self, node: Node) -> str:
        kind, vector = node.kind, self.vector(node.kind)
        names = [self.names[position] for position in node.operands]
        types = [self.vector(self.program.nodes[position].kind) for position in node.operands]
        typed = [f"{type_} {name}" for type_, name in zip(types, names, strict=True)]
        match node.operation:
            case "constant":
                return f"splat ({kind} {node.detail})"
            case "parameter":
                words = self.broadcast(self.word(1 + 3 * self.program.buffers + node.detail))
                return self.emit(f"bitcast {self.vector(LONG)} {words} to {vector}")
            case "step":
                return self.broadcast("%step")
            case "path":
                lanes = ", ".join(f"i64 {lane}" for lane in range(self.lanes))
                return self.emit(f"add {vector} {self.broadcast('%path')}, <{lanes}>")
            case "input":
                buffer, row = node.detail
                pointer = self.pointer(buffer, row, kind)
                return self.emit(f"load {vector}, ptr {pointer}, align 4")
            case "compare":
                return self.emit(f"fcmp {node.detail} {typed[0]}, {names[1]}")
            case "select":
                return self.emit(f"select {', '.join(typed)}")
            case "convert":
                return self.emit(f"{node.detail} {typed[0]} to {vector}")
            case "intrinsic":
                function = f"@llvm.{node.detail}.v{self.lanes}f{64 if kind == DOUBLE else 32}"
                self.declarations.add(f"declare {vector} {function}({', '.join(types)})")
                return self.emit(f"call {vector} {function}({', '.join(typed)})")
        return self.emit(f"{node.operation} {vector} {', '.join(names)}")

    def source(self) -> str:
        for node in self.program.nodes:
            varies = node.operation in ("input", "path") or any(
                self.varies[i] for i in node.operands
            )
            self.lines = self.per_vector if varies else self.per_step
            self.names.append(self.compute(node))
            self.varies.append(varies)
        self.lines = self.per_vector
        for buffer, row, position in self.program.stores:
            kind = self.program.nodes[position].kind
            pointer = self.pointer(buffer, row, kind)
            value = f"{self.vector(kind)} {self.names[position]}"
            self.lines.append(f"  store {value}, ptr {pointer}, align 4")
        read_table = [
            f"  %at{i} = getelementptr i64, ptr %table, i64 {i}\n  %table{i} = load i64, ptr %at{i}"
            for i in sorted(self.words)
        ]
        return _LOOPS.format(
            declarations="\n".join(sorted(self.declarations)),
            read_table="\n".join(read_table),
            per_step="\n".join(self.per_step),
            per_vector="\n".join(self.per_vector),
            lanes=self.lanes,
        )


@functools.lru_cache(maxsize=256)
def assemble(program: Program) -> Any:
    """The program as a C function with the signature `Entry`, for this CPU."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(_Writer(program).source())
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    entry: Any = Entry(engine.get_function_address("run"))
    entry.owner = engine  # the code lives as long as the engine
    return entry
