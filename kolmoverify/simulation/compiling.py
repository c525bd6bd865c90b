"""Decide when compiling a step repays its cost, and keep its routines.

The decisions rest on a cost model instead of a clock, so the same call always takes the same route.
"""

import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import private_torch
from kolmoverify.fusion import LANES, Routine, TooLarge, Unsupported
from kolmoverify.runtime import Runtime
from kolmoverify.simulation.grid import Grid

CALLS_PER_BACKWARD, ENTRIES_PER_BACKWARD = 10, 4
TRACE_SECONDS_PER_NODE, WRITE_SECONDS_PER_ENTRY, MOST_WRITE_SECONDS = 3e-5, 1e-3, 0.15
# A larger product is quicker in a library, which keeps the matrix in registers for several paths.
MOST_PRODUCTS = 2**14

logger = logging.getLogger("kolmoverify")


class Prices(NamedTuple):
    """In seconds: of a torch call, of each thing that `Workload` counts, of a normal from tensor
    operations, of one node in a kernel, and of the smallest kernel."""

    call: float
    entry: float
    product: float
    solved: float
    normal: float
    node: float
    compiling: float


CPU_PRICES = Prices(8e-6, 5e-10, 5e-11, 4e-8, 2e-8, 1e-11, 0.03)
# Estimates, from the memory bandwidth and arithmetic of a data-centre card.
GPU_PRICES = Prices(1e-5, 1e-11, 1e-13, 1e-9, 5e-10, 1e-13, 0.3)
CALLS_PER_DRAW = 200
JOBS_PER_PROCESS = 10  # about as many share the price of the one kernel for the noise


class Workload(TorchFunctionMode):
    """Watches one step on LANES paths. For each path it counts the `entries` computed, the
    `products` inside matrix products, and the entries of matrices that are `solved` and of the
    `widest` tensor."""

    calls, entries, products, solved, widest = 1, 0, 0, 0, 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.autograd.grad:
            self.calls += CALLS_PER_BACKWARD
            self.entries += ENTRIES_PER_BACKWARD * result[0].numel() // LANES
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

    def eager_seconds(self, prices: Prices, paths: int) -> float:
        """Of one step."""
        per_path = prices.entry * self.entries + prices.product * self.products
        return prices.call * self.calls + (per_path + prices.solved * self.solved) * paths

    def compile_seconds(self, prices: Prices) -> float:
        writing = min(WRITE_SECONDS_PER_ENTRY * self.entries, MOST_WRITE_SECONDS)
        return prices.compiling + writing + TRACE_SECONDS_PER_NODE * (self.entries + self.products)


class Compiler:
    """For one step in one job. It adds up what the job would spend eagerly, and compiles once that
    passes the price. `trace(h, frozen)` traces the step, for that h alone if it is frozen.

    One routine serves every step size, unless the step reads h as a Python number.
    """

    def __init__(
        self,
        name: str,
        trace: Callable[[float, bool], Routine],
        runtime: Runtime,
        wanted: bool | None,
    ) -> None:
        self._name, self._trace, self._wanted = name, trace, wanted
        self.prices = CPU_PRICES if runtime.device.type == "cpu" else GPU_PRICES
        self.routines: dict[float | None, Routine] = {}
        self.rehearsed: set[Hashable] = set()
        """The kernels with this step that have matched the eager route."""
        self._step_seconds = self._noise_seconds = 0.0
        self._noise_wanted = runtime.compile

    def for_grid(self, load: Workload, grid: Grid, paths: int) -> Routine | None:
        """The routine for a sweep of these paths, or None if it is to run eagerly."""
        self._step_seconds += len(grid) * load.eager_seconds(self.prices, paths)
        return self.for_size(load, grid.longest, only=grid.is_uniform)

    def for_size(self, load: Workload, h: float, *, only: bool = True) -> Routine | None:
        """For steps of size h, which are the `only` ones or else the longest."""
        if None in self.routines:
            return self.routines[None]
        repays = self._step_seconds > load.compile_seconds(self.prices)
        if h not in self.routines and (repays if self._wanted is None else self._wanted):
            try:
                self._add_routine(load, h, only)
            except Unsupported as reason:
                self.give_up(reason)
        return self.routines.get(None) or (self.routines.get(h) if only else None)

    def noise_repays(self, draws: int, normals: int) -> bool:
        """Whether eager steps should get their normals from a kernel, after these further ones."""
        self._noise_seconds += (
            draws * CALLS_PER_DRAW * self.prices.call + normals * self.prices.normal
        )
        if self._noise_wanted is None:
            return self._noise_seconds > self.prices.compiling / JOBS_PER_PROCESS
        return self._noise_wanted

    def give_up(self, reason: Exception) -> None:
        logger.info("%s is not compiled: %s", self._name, reason)
        self._wanted, self.routines = False, {}

    def give_up_noise(self, reason: Exception) -> None:
        logger.info("The noise is not compiled: %s", reason)
        self._noise_wanted = False

    def _add_routine(self, load: Workload, h: float, may_freeze: bool) -> None:
        if load.products > MOST_PRODUCTS:
            raise Unsupported("its matrix products are too large")
        try:
            self.routines[None] = self._trace(h, False)
        except TooLarge:
            raise
        except Unsupported:
            if not may_freeze:
                raise
            self.routines[h] = self._trace(h, True)
