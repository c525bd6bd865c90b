"""Compile a step written in torch into one vectorised CPU loop, with Numba's LLVM.

`torch.compile` takes seconds per step, needs a C++ compiler, and leaves a state of a few
coordinates unvectorised. This takes a fraction of a second, so audits and MLMC can afford it too.
"""

from kolmoverify.fusion.assembly import LANES
from kolmoverify.fusion.graph import Unsupported
from kolmoverify.fusion.kernel import Kernel, fuse

__all__ = ["LANES", "Kernel", "Unsupported", "fuse"]
