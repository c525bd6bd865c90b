"""Run a program on this CPU. Threads claim paths, and take a tile of them at a time through all
the steps, several vector registers of paths in each instruction."""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from kolmoverify.fusion.functions import FunctionWriter
from kolmoverify.fusion.graph import TooLarge
from kolmoverify.fusion.program import BYTES, LANES, Program, Routine
from kolmoverify.fusion.rolling import RolledWriter
from kolmoverify.fusion.staging import StagedWriter, stages_of
from kolmoverify.fusion.statements import ProgramWriter
from kolmoverify.runtime import Runtime

# In nodes. Past the first, wide vectors spill and compile slowly. LLVM takes a second on the last.
WIDE_UP_TO, ROLL_FROM, MOST_WRITTEN = 600, 1500, 8000
# A wide tile spreads the cost of a call, and a narrow one keeps many rows in the cache.
TILES = {256: 36, 64: 256, 32: math.inf}  # each width, and the most rows of an area that it serves
CACHE_LINE = 64
# In nodes evaluated on one path: what waking a thread costs, and what a thread claims at once.
WORK_PER_THREAD, WORK_PER_CLAIM = 2**20, 2**19

# (words, cells, the next unclaimed path, paths per claim)
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class MachineCode(NamedTuple):
    """The code lives as long as its `owners` do."""

    address: int
    owners: Any


def compile_for_host(source: str) -> MachineCode:
    """The function `run` of an LLVM module."""
    import llvmlite.binding as llvm  # slow to load, and eager jobs never need it

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(source)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return MachineCode(engine.get_function_address("run"), engine)


@functools.lru_cache(maxsize=256)
def routine_code(routine: Routine, tile: int) -> MachineCode:
    size = len(routine.nodes)
    kind = StagedWriter if any(stages_of(routine)) else FunctionWriter
    writer = kind(routine, LANES if size <= WIDE_UP_TO else LANES // 2, tile)
    records = None
    if size >= ROLL_FROM and not routine.has_loops:
        rolled = RolledWriter(routine, tile)
        if 2 * rolled.size < size or size > MOST_WRITTEN:
            writer, size, records = rolled, rolled.size, rolled.records
    if size > MOST_WRITTEN:
        raise TooLarge
    function = writer.function("run")
    address, engine = compile_for_host("\n".join([*sorted(writer.code.definitions), function]))
    return MachineCode(address, (engine, records))


class _CpuWriter(ProgramWriter):
    """The words of a launch are the count of paths, the arguments, and the routines' addresses."""

    def routine(self, number: int) -> str:
        return self.in_memory(self._word(1 + self.program.arguments + number)).removeprefix("ptr ")

    def _word(self, number: int) -> str:
        place = self.code.emit(f"getelementptr i64, ptr %words, i64 {number}")
        return self.code.emit(f"load i64, ptr {place}")

    def source(self) -> str:
        code, offset = self.code, 0
        code.do("%paths = load i64, ptr %words")
        for number in range(self.program.arguments):
            code.do(f"%argument{number} = add i64 {self._word(1 + number)}, 0")
        for area in self.program.areas:
            code.do(f"%area{area.area} = getelementptr i8, ptr %cells, i64 {offset}")
            offset += area.rows * self.tile * BYTES[area.kind]
        code.do(_CLAIM_A_TILE.format(tile=self.tile))
        self.write(self.program.body)
        code.do(_NEXT_TILE)
        code.definitions.add("declare i64 @llvm.smin.i64(i64, i64)")
        function = code.function("void @run(ptr %words, ptr %cells, ptr %unclaimed, i64 %claim)")
        return "\n".join([*sorted(code.definitions), function])


_CLAIM_A_TILE = """
  br label %claim_more
claim_more:
  %claimed = atomicrmw add ptr %unclaimed, i64 %claim monotonic
  %wanted_end = add i64 %claimed, %claim
  %end = call i64 @llvm.smin.i64(i64 %wanted_end, i64 %paths)
  %any_left = icmp slt i64 %claimed, %paths
  br i1 %any_left, label %each_tile, label %done
each_tile:
  %first_path = phi i64 [%claimed, %claim_more], [%next_first, %tile_done]
  %left = sub i64 %end, %first_path
  %count = call i64 @llvm.smin.i64(i64 %left, i64 {tile})"""
_NEXT_TILE = """
  br label %tile_done
tile_done:
  %next_first = add i64 %first_path, %count
  %more_tiles = icmp slt i64 %next_first, %end
  br i1 %more_tiles, label %each_tile, label %claim_more
done:
  ret void"""


@functools.lru_cache(maxsize=256)
def _program_code(program: Program, tile: int) -> MachineCode:
    return compile_for_host(_CpuWriter(program, tile, unrolled=1).source())


@functools.cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """By process, since a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="kolmoverify")


class CpuKernel:
    """A program with its routines, as machine code. Raises `Unsupported` if it is too large."""

    checks_every_kernel = False

    def __init__(self, program: Program, routines: Sequence[Routine], runtime: Runtime) -> None:
        rows = max(area.rows for area in program.areas)
        self._tile = next(tile for tile, most_rows in TILES.items() if rows <= most_rows)
        self._threads = runtime.threads
        self._routines = [routine_code(routine, self._tile) for routine in routines]
        self._program = _program_code(program, self._tile)
        self._entry = _Entry(self._program.address)
        self._cell_bytes = self._tile * sum(a.rows * BYTES[a.kind] for a in program.areas)

    def __call__(self, paths: int, arguments: Sequence[int], work: float) -> None:
        """`paths` is a multiple of LANES, and `work` about how many nodes each evaluates."""
        words = np.array([paths, *arguments, *(code.address for code in self._routines)], np.int64)
        threads = int(max(1, min(self._threads, paths // LANES, paths * work / WORK_PER_THREAD)))
        vectors_per_thread = -(-paths // (LANES * threads))
        claim = min(
            self._tile * int(1 + WORK_PER_CLAIM / work / self._tile), LANES * vectors_per_thread
        )
        unclaimed = np.zeros(1, np.int64)

        def run() -> None:  # ctypes lets go of the interpreter's lock
            cells = np.empty(self._cell_bytes + CACHE_LINE, np.uint8)
            aligned = cells.ctypes.data + -cells.ctypes.data % CACHE_LINE
            self._entry(words.ctypes.data, aligned, unclaimed.ctypes.data, claim)

        # This thread works too, so a helper that gets no core holds nothing up.
        helpers = [_helpers(os.getpid()).submit(run) for _ in range(threads - 1)]
        try:
            run()
        finally:  # even on Ctrl-C, since the caller's buffers must outlive the helpers' writes
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
