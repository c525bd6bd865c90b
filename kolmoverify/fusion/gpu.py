"""Write a program for an NVIDIA GPU, where each thread owns a path and keeps it in registers."""

import functools
from collections.abc import Sequence

from kolmoverify.fusion.functions import FunctionWriter
from kolmoverify.fusion.graph import TooLarge
from kolmoverify.fusion.program import Program, Routine
from kolmoverify.fusion.statements import ProgramWriter

THREADS_PER_BLOCK = 128
# Cells stay in registers only if every loop over them is written out. Past this they cannot all.
MOST_UNROLLED = 32
MOST_NODES = 8000  # the driver takes seconds to assemble more
NEWEST_TARGET = 80  # newer cards run its PTX too, and every driver for them knows it
TRIPLE = "nvptx64-nvidia-cuda"

_OWN_PATH = f"""
  %thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %block = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %block_start = mul i32 %block, {THREADS_PER_BLOCK}
  %number = add i32 %block_start, %thread
  %first_path = zext i32 %number to i64
  %count = add i64 1, 0
  %is_wanted = icmp slt i64 %first_path, %paths
  br i1 %is_wanted, label %work, label %done
work:"""


class _GpuWriter(ProgramWriter):
    def __init__(self, program: Program, routines: Sequence[Routine]) -> None:
        super().__init__(program, tile=1, unrolled=MOST_UNROLLED)
        self._routines = routines

    def routine(self, number: int) -> str:
        return f"@routine{self._routines.index(self._routines[number])}"

    def in_memory(self, address: str) -> str:
        return f"ptr addrspace(1) {self.code.emit(f'inttoptr i64 {address} to ptr addrspace(1)')}"

    def source(self) -> str:
        code = self.code
        for routine in set(self._routines):
            writer = FunctionWriter(routine, lanes=1, tile=1)
            name = f"routine{self._routines.index(routine)}"
            code.definitions.add(writer.function(name, "internal", "alwaysinline"))
            code.definitions |= writer.code.definitions
        for register in ("tid", "ctaid"):
            code.definitions.add(f"declare i32 @llvm.nvvm.read.ptx.sreg.{register}.x()")
        for area in self.program.areas:
            code.do(f"%area{area.area} = alloca [{area.rows} x {area.kind}]")
        code.do(_OWN_PATH)
        self.write(self.program.body)
        code.enter("done")
        code.do("ret void")
        words = ["i64 %paths", *(f"i64 %argument{n}" for n in range(self.program.arguments))]
        kernel = code.function(f"ptx_kernel void @run({', '.join(words)})")
        return "\n".join([*sorted(code.definitions), kernel])


def gpu_source(program: Program, routines: Sequence[Routine]) -> str:
    """An LLVM module whose kernel `run` takes the count of paths, and then the arguments."""
    if sum(len(routine.nodes) for routine in set(routines)) > MOST_NODES:
        raise TooLarge
    return _GpuWriter(program, routines).source()


@functools.lru_cache(maxsize=128)
def ptx(source: str, capability: int) -> str:
    """For a card of that compute capability, such as 90."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TRIPLE)
    machine = target.create_target_machine(cpu=f"sm_{min(capability, NEWEST_TARGET)}", opt=3)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = TRIPLE, str(machine.target_data)
    module.verify()
    # These passes inline the routines, and turn the cells into registers.
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)
