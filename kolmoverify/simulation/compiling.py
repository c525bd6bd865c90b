"""Decide when compiling a step repays its cost, and keep the kernels.

The decisions rest on a cost model instead of a clock, so the same call always takes the same route.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import private_torch
from kolmoverify.fusion import LANES, MAX_NODES, DeviceKernel, Kernel, Step, Unsupported, fuse

Examples: TypeAlias = Callable[[float, int], tuple[Step, Sequence[Tensor], Sequence[Tensor]]]
"""(h, paths) -> the step on flat lists, with a carry and inputs for that many paths."""

SECONDS_PER_CALL, CALLS_PER_BACKWARD, NODES_PER_BACKWARD = 8e-6, 10, 4
SECONDS_PER_ENTRY, SECONDS_PER_PRODUCT, SECONDS_PER_SOLVED = 5e-10, 5e-11, 4e-8
COMPILE_SECONDS, WRITE_SECONDS_PER_ENTRY, MOST_WRITE_SECONDS = 0.05, 1e-3, 0.15
TRACE_SECONDS_PER_NODE = 3e-5
# Estimates from the memory bandwidth of a data-centre card and torch's usual compile times.
DEVICE_SECONDS_PER_ENTRY, CAPTURE_SECONDS, TORCH_COMPILE_SECONDS = 1e-11, 2.0, 15.0

logger = logging.getLogger("kolmoverify")


class Workload(TorchFunctionMode):
    """Watches one step on LANES paths. For each path it counts the `entries` computed, the
    `products` inside matrix products, and the entries of matrices that are `solved` and of the
    `widest` tensor."""

    calls, entries, products, solved, widest = 1, 0, 0, 0, 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.autograd.grad:
            self.calls += CALLS_PER_BACKWARD
            self.entries += NODES_PER_BACKWARD * result[0].numel() // LANES
        elif func is torch.linalg.solve_ex:
            self.solved += args[0].numel() // LANES
        elif isinstance(result, Tensor):
            self.calls += 1
            size = result.numel() // LANES
            if result.shape[:1] == (LANES,) and not private_torch.is_view(result):
                self.entries, self.widest = self.entries + size, max(self.widest, size)
            if getattr(func, "__name__", "") in ("matmul", "mm", "bmm", "linear"):
                self.products += size * args[0].shape[-1]
        return result


class Compiler:
    """`wanted` is True, False, or None to compile once the work so far repays it."""

    def __init__(self, name: str, t0: float, examples: Examples, wanted: bool | None) -> None:
        self._name, self._t0, self._examples, self._wanted = name, t0, examples, wanted
        self.kernels: dict[Any, Any] = {}
        self._eager_seconds: dict[int, float] = defaultdict(float)  # by the width of the kernel

    def _repays(self, seconds: float, price: float) -> bool:
        return seconds > price if self._wanted is None else self._wanted

    def _give_up(self, reason: Exception) -> None:
        logger.info("%s is not compiled: %s", self._name, reason)
        self._wanted = False


class CpuCompiler(Compiler):
    """One kernel serves every width, and every step size unless the step reads h as a number."""

    def kernel(self, h: float, width: int) -> Kernel | None:
        return self.kernels.get(None) or self.kernels.get(h)

    def plan(self, load: Workload, h: float, steps: int, paths: int, width: int) -> None:
        per_path = SECONDS_PER_ENTRY * load.entries + SECONDS_PER_PRODUCT * load.products
        per_path += SECONDS_PER_SOLVED * load.solved
        self._eager_seconds[LANES] += steps * (SECONDS_PER_CALL * load.calls + per_path * paths)
        nodes = load.entries + load.products
        price = COMPILE_SECONDS + TRACE_SECONDS_PER_NODE * nodes
        price += min(WRITE_SECONDS_PER_ENTRY * load.entries, MOST_WRITE_SECONDS)
        if self.kernel(h, width) is None and self._repays(self._eager_seconds[LANES], price):
            try:
                if load.products > MAX_NODES / 2:
                    raise Unsupported("its matrix products are too large")
                step, carry, inputs = self._examples(h, LANES)
                kernel = fuse(step, self._t0, h, carry, inputs)
                self.kernels[kernel.frozen_h] = kernel
            except Unsupported as reason:
                self._give_up(reason)


class DeviceCompiler(Compiler):
    """Each width of block has a kernel of its own: first a CUDA graph, and later a fused one."""

    def kernel(self, h: float, width: int) -> DeviceKernel | None:
        return self.kernels.get(width)

    def plan(self, load: Workload, h: float, steps: int, paths: int, width: int) -> None:
        launching = SECONDS_PER_CALL * load.calls
        computing = DEVICE_SECONDS_PER_ENTRY * load.entries * width
        self._eager_seconds[width] += steps * -(-paths // width) * max(launching, computing)
        spent, known = self._eager_seconds[width], self.kernel(h, width)
        # Once the launches are gone, fusing saves only the rest.
        fused = self._repays(spent * min(1.0, 0.2 + computing / launching), TORCH_COMPILE_SECONDS)
        replayed = launching > computing and self._repays(spent, CAPTURE_SECONDS)
        if (fused and not (known and known.fused)) or (replayed and not known):
            try:
                step, carry, inputs = self._examples(h, width)
                self.kernels[width] = DeviceKernel(step, self._t0, h, carry, inputs, fused=fused)
            except Unsupported as reason:
                self._give_up(reason)
