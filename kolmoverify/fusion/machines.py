"""Choose the back end for a job's device."""

from collections.abc import Sequence
from typing import Protocol

from kolmoverify.fusion.cpu import CpuKernel
from kolmoverify.fusion.cuda import CudaKernel
from kolmoverify.fusion.graph import Unsupported
from kolmoverify.fusion.program import LANES, Program, Routine
from kolmoverify.runtime import Runtime


class Kernel(Protocol):
    """A program with its routines, ready to run on a device."""

    checks_every_kernel: bool
    """Whether each whole program must be compared with the eager route, and not only each step."""

    def __init__(self, program: Program, routines: Sequence[Routine], runtime: Runtime) -> None:
        """Raises `Unsupported`, with the reason, if the device cannot run the program."""

    def __call__(self, paths: int, arguments: Sequence[int], work: float) -> None:
        """Run the program on a `padded` count of paths, each evaluating about `work` nodes."""


BACK_ENDS: dict[str, type[Kernel]] = {"cpu": CpuKernel, "cuda": CudaKernel}


def back_end(runtime: Runtime) -> type[Kernel]:
    if runtime.device.type not in BACK_ENDS:
        raise Unsupported(f"there is no back end for {runtime.device.type}")
    return BACK_ENDS[runtime.device.type]


def kernel_for(program: Program, routines: Sequence[Routine], runtime: Runtime) -> Kernel:
    return back_end(runtime)(program, routines, runtime)


def padded(paths: int) -> int:
    return -(-paths // LANES) * LANES
