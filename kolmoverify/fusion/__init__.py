"""Compile a step written in torch into one vectorised CPU loop, with Numba's LLVM.

`torch.compile` takes seconds per step, needs a C++ compiler, and leaves a state of a few
coordinates unvectorised. This takes a fraction of a second, so audits and MLMC can afford it too.
"""

from kolmoverify.fusion.assembly import LANES, Program
from kolmoverify.fusion.elementary import economised
from kolmoverify.fusion.graph import DOUBLE, LONG, Graph, Unsupported
from kolmoverify.fusion.kernel import Kernel, fuse
from kolmoverify.fusion.launching import Feed, Launcher, padded, threads_repay

__all__ = [
    "DOUBLE",
    "LANES",
    "LONG",
    "Feed",
    "Graph",
    "Kernel",
    "Launcher",
    "Program",
    "Unsupported",
    "economised",
    "fuse",
    "padded",
    "threads_repay",
]
