"""Compile a step written in torch: for a CPU into one vectorised loop, with Numba's LLVM, and for
a GPU with `torch.compile` and CUDA graphs.

On a CPU, `torch.compile` takes seconds per step, needs a C++ compiler, and leaves a state of a few
coordinates unvectorised. Ours takes a fraction of a second, so audits and MLMC can afford it too.
"""

from kolmoverify.fusion.device import CompiledForDevice, DeviceKernel
from kolmoverify.fusion.elementary import economised
from kolmoverify.fusion.escapes import Escapes
from kolmoverify.fusion.graph import DOUBLE, LONG, Graph, Unsupported
from kolmoverify.fusion.kernel import MAX_NODES, Kernel, Step, fuse
from kolmoverify.fusion.launching import Feed, Launcher, padded, threads_repay
from kolmoverify.fusion.operations import REARRANGING, SHAPE_ONLY
from kolmoverify.fusion.primitives import solve_linear, until_settled
from kolmoverify.fusion.source import LANES, Program

__all__ = [
    "DOUBLE",
    "LANES",
    "LONG",
    "MAX_NODES",
    "REARRANGING",
    "SHAPE_ONLY",
    "CompiledForDevice",
    "DeviceKernel",
    "Escapes",
    "Feed",
    "Graph",
    "Kernel",
    "Launcher",
    "Program",
    "Step",
    "Unsupported",
    "economised",
    "fuse",
    "padded",
    "solve_linear",
    "threads_repay",
    "until_settled",
]
