"""Compile torch code that treats each path on its own, for a CPU or a GPU.

`torch.compile` takes seconds per step, needs a C++ compiler, and leaves a state of a few
coordinates unvectorised. This takes a fraction of a second, so audits and MLMC can afford it too.
docs/architecture.md explains how it works.
"""

from kolmoverify.fusion.elementary import economised
from kolmoverify.fusion.escapes import Escapes
from kolmoverify.fusion.graph import DOUBLE, KINDS, LONG, Graph, TooLarge, Unsupported
from kolmoverify.fusion.machines import Kernel, back_end, kernel_for, padded
from kolmoverify.fusion.operations import ALONG_AXES, PRODUCTS, REARRANGING, SHAPE_ONLY, axes_of
from kolmoverify.fusion.primitives import solve_linear, until_settled
from kolmoverify.fusion.program import LANES, Routine
from kolmoverify.fusion.routines import routine_of, trace

__all__ = [
    "ALONG_AXES",
    "DOUBLE",
    "KINDS",
    "LANES",
    "LONG",
    "PRODUCTS",
    "REARRANGING",
    "SHAPE_ONLY",
    "Escapes",
    "Graph",
    "Kernel",
    "Routine",
    "TooLarge",
    "Unsupported",
    "axes_of",
    "back_end",
    "economised",
    "kernel_for",
    "padded",
    "routine_of",
    "solve_linear",
    "trace",
    "until_settled",
]
