"""Turn the graph of one step into machine code that runs it over many paths and steps."""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from kolmoverify.fusion.graph import BOOL, DOUBLE, Node

LANES = 16
"""Blocks of paths are padded to a multiple of this."""
_WIDE_UP_TO = 600  # nodes: wide vectors hide latency, but past this they spill and compile slowly

# (table, t0, h, first path, path after the last)
Entry = ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.c_double, ctypes.c_double, ctypes.c_int64, ctypes.c_int64
)


class Program(NamedTuple):
    """`stores` holds (buffer, row, node). Buffers have the axes (step, row, path)."""

    nodes: tuple[Node, ...]
    stores: tuple[tuple[int, int, int], ...]
    buffers: int


# The table holds the first step, the step count and the length of a row. Then, for each buffer,
# its address and the bytes from one step to the next.
_LOOPS = """
{declarations}
define void @run(i64 %address, double %t0, double %h, i64 %start, i64 %stop) {{
entry:
  %table = inttoptr i64 %address to ptr
{read_table}
  br label %each_step
each_step:
  %step = phi i64 [0, %entry], [%next_step, %step_done]
  %next_step = add i64 %step, 1
  %index = add i64 %table0, %step
  %count = sitofp i64 %index to double
  %elapsed = fmul double %count, %h
  %t = fadd double %t0, %elapsed
{per_step}
  br label %each_vector
each_vector:
  %path = phi i64 [%start, %each_step], [%next_path, %each_vector]
{per_vector}
  %next_path = add i64 %path, {lanes}
  %more_paths = icmp slt i64 %next_path, %stop
  br i1 %more_paths, label %each_vector, label %step_done
step_done:
  %more_steps = icmp slt i64 %next_step, %table1
  br i1 %more_steps, label %each_step, label %done
done:
  ret void
}}
"""
_TWO_TO_52_BITS = 0x4330000000000000
_ONE_BITS = 0x3FF0000000000000


class _Writer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.lanes = LANES if len(program.nodes) <= _WIDE_UP_TO else LANES // 2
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

    def constant(self, kind: str, number: float) -> str:
        if kind == BOOL:
            return f"splat (i1 {int(bool(number))})"
        return f"splat ({kind} 0x{struct.pack('>d', number).hex()})"

    def pointer(self, step: str, buffer: int, row: int, kind: str) -> str:
        skipped = self.emit(f"mul i64 {step}, %table{4 + 2 * buffer}")
        address = self.emit(f"add i64 %table{3 + 2 * buffer}, {skipped}")
        base = self.emit(f"inttoptr i64 {address} to ptr")
        entry = self.emit(f"add i64 {self.emit(f'mul i64 %table2, {row}')}, %path")
        return self.emit(f"getelementptr {kind}, ptr {base}, i64 {entry}")

    def on_bits(self, x: str, *instructions: tuple[str, int]) -> str:
        integers, doubles = self.vector("i64"), self.vector(DOUBLE)
        x = self.emit(f"bitcast {doubles} {x} to {integers}")
        for operation, number in instructions:
            x = self.emit(f"{operation} {integers} {x}, splat (i64 {number})")
        return self.emit(f"bitcast {integers} {x} to {doubles}")

    def compute(self, node: Node) -> str:
        kind, vector = node.kind, self.vector(node.kind)
        names = [self.names[position] for position in node.operands]
        types = [self.vector(self.program.nodes[position].kind) for position in node.operands]
        typed = [f"{type_} {name}" for type_, name in zip(types, names, strict=True)]
        match node.operation:
            case "constant":
                return self.constant(kind, float.fromhex(node.detail))
            case "scalar":
                first = self.emit(f"insertelement {vector} poison, double %{node.detail}, i32 0")
                everywhere = f"{self.vector('i32')} zeroinitializer"
                return self.emit(f"shufflevector {vector} {first}, {vector} poison, {everywhere}")
            case "input":
                buffer, row = node.detail
                pointer = self.pointer("%step", buffer, row, kind)
                return self.emit(f"load {vector}, ptr {pointer}, align 4")
            case "compare":
                return self.emit(f"fcmp {node.detail} {typed[0]}, {names[1]}")
            case "select":
                return self.emit(f"select {', '.join(typed)}")
            case "fpext" | "fptrunc":
                return self.emit(f"{node.operation} {typed[0]} to {vector}")
            case "intrinsic":
                function = f"@llvm.{node.detail}.v{self.lanes}f{64 if kind == DOUBLE else 32}"
                self.declarations.add(f"declare {vector} {function}({', '.join(types)})")
                return self.emit(f"call {vector} {function}({', '.join(typed)})")
            case "power_of_two":  # adding 2^52 leaves a whole number in the lowest bits
                biased = self.emit(f"fadd {typed[0]}, {self.constant(kind, 2.0**52 + 1023)}")
                return self.on_bits(biased, ("shl", 52))
            case "exponent":
                biased = self.on_bits(names[0], ("lshr", 52), ("or", _TWO_TO_52_BITS))
                return self.emit(f"fsub {vector} {biased}, {self.constant(kind, 2.0**52 + 1023)}")
            case "mantissa":
                return self.on_bits(names[0], ("and", 2**52 - 1), ("or", _ONE_BITS))
        return self.emit(f"{node.operation} {vector} {', '.join(names)}")

    def source(self) -> str:
        for node in self.program.nodes:
            varies = node.operation == "input" or any(self.varies[i] for i in node.operands)
            self.lines = self.per_vector if varies else self.per_step
            self.names.append(self.compute(node))
            self.varies.append(varies)
        self.lines = self.per_vector
        for buffer, row, position in self.program.stores:
            kind = self.program.nodes[position].kind
            pointer = self.pointer("%next_step", buffer, row, kind)
            value = f"{self.vector(kind)} {self.names[position]}"
            self.lines.append(f"  store {value}, ptr {pointer}, align 4")
        read_table = [
            f"  %at{i} = getelementptr i64, ptr %table, i64 {i}\n  %table{i} = load i64, ptr %at{i}"
            for i in range(3 + 2 * self.program.buffers)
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
