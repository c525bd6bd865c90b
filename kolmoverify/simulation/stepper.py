"""One scheme on one equation: its step, checked once, and run eagerly or traced."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import arguments, trees
from kolmoverify.errors import InputError
from kolmoverify.fusion import LANES, Routine, Unsupported, trace
from kolmoverify.noise import NODES_PER_NORMAL, Increments, Noise, shape_of
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, spread_rows
from kolmoverify.simulation.compiling import Compiler, Workload
from kolmoverify.simulation.functionals import PathFunctional
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.numpy_steps import advance_on_arrays, on_tensors

NEWTON_ROUNDS = 3  # typical of an implicit step, for its cost
TYPICAL_BLOCK = 2**14  # paths, over which an eager step spreads the cost of its calls
_H = 1  # the place of h among the parameters of a step's routine


class Carry(NamedTuple):
    """All that passes from step to step: x, the scheme's state and the functional's memory."""

    x: Tensor
    state: Any = ()
    memory: Any = ()


class Stepper:
    """`sde` is a prepared equation, and x0 holds examples of starting points, (n, d).

    With `differentiable` it stays eager, and keeps autograd's graph from the start of each block.
    """

    def __init__(
        self,
        sde: SDE,
        scheme: Scheme,
        x0: Tensor,
        t0: float,
        runtime: Runtime,
        *,
        functional: PathFunctional | None = None,
        differentiable: bool = False,
    ) -> None:
        self.sde = sde.in_calculus(scheme.calculus)
        self.scheme = on_tensors(scheme) if scheme.array == "numpy" else scheme
        in_chunks = scheme.array == "numpy" and functional is None and not sde.structure.may_jump
        self._on_arrays = scheme if in_chunks else None
        self.inputs = ("dW", *scheme.needs)
        self.t0, self.runtime = t0, runtime
        self._functional = functional
        self._example = spread_rows(x0.detach(), LANES)
        self._differentiable = differentiable
        wanted = runtime.compile if scheme.array == "torch" and not differentiable else False
        self.compiler = Compiler(scheme.name, self._trace, runtime, wanted)
        self._workload: Workload | None = None

    @property
    def is_fused(self) -> bool:
        return bool(self.compiler.routines)

    @functools.cached_property
    def example_carry(self) -> Carry:
        """The first carry of LANES paths. It must not be changed in place."""
        return self.start(self._example.clone())

    def start(self, x: Tensor, t: float | None = None) -> Carry:
        state: Any = ()
        if self.scheme.init is not None:
            state = self.scheme.init(self.sde, scalar(self.t0 if t is None else t, x.device), x)
        return Carry(x, state, () if self._functional is None else self._functional.start(x))

    def step(self, t: Tensor, h: Tensor, carry: Carry, increments: Increments) -> Carry:
        x, state, memory = carry
        noise = Noise.of({name: increments[name] for name in self.inputs}, h)
        sde = self.sde.during_step(t, h)
        if self.scheme.init is None:
            moved = self.scheme(sde, t, x, h, noise)
        else:
            result = self.scheme(sde, t, x, h, noise, state)
            if not (isinstance(result, tuple) and len(result) == 2):
                raise InputError(f"{self.scheme.name} has init=, so it must return (x, state).")
            moved, state = result
        arguments.returned(self.scheme.name, moved, x.shape, "(paths, d)", x)
        if self._functional is not None:
            memory = self._functional.update(self.sde, t, x, h, moved, memory)
        return Carry(moved, state, memory)

    def workload(self, h: float) -> Workload:
        """The first call also checks the step."""
        if self._workload is None:
            self._workload = self._check(h)
        return self._workload

    def routine(self, grid: Grid, paths: int) -> Routine | None:
        """The compiled step, if the job so far and these further paths repay it."""
        return self.compiler.for_grid(self.workload(grid.longest), grid, paths)

    def cost(self, h: float) -> float:
        """Of one step of one path on this device, in units of a normal that a kernel draws."""
        m, load = self.sde.structure.noise_dim, self.workload(h)
        normals = sum(math.prod(shape_of(name, m)) for name in self.inputs)
        if routine := self.compiler.for_size(load, h):
            rounds = NEWTON_ROUNDS if routine.has_loops else 1
            return normals + rounds * len(routine.nodes) / NODES_PER_NORMAL
        prices = self.compiler.prices
        seconds = load.eager_seconds(prices, TYPICAL_BLOCK) / TYPICAL_BLOCK
        return normals + seconds / (prices.node * NODES_PER_NORMAL)

    def advance(
        self,
        carry: Carry,
        increments: Increments,
        times: np.ndarray,
        sizes: np.ndarray,
        is_kept: np.ndarray,
    ) -> tuple[Carry, Tensor]:
        """Take these steps eagerly. Also returns x after each that is kept, (kept, paths, d)."""
        device, inputs = carry.x.device, [increments[name] for name in self.inputs]
        clock = torch.from_numpy(np.stack([times, sizes])).to(device, non_blocking=True)
        if self._on_arrays:
            drawn = dict(zip(self.inputs, inputs, strict=True))
            x, state, states = advance_on_arrays(
                self._on_arrays, self.sde, clock, carry.x, carry.state, drawn, is_kept
            )
            return Carry(x, state), states
        inputs, kept = [tensor.contiguous() for tensor in inputs], []
        with contextlib.nullcontext() if carry.x.is_cpu else _CopiesDoNotWait():
            for keep, t, h, *values in zip(is_kept, *clock, *inputs, strict=True):
                carry = self.step(t, h, carry, dict(zip(self.inputs, values, strict=True)))
                if carry.x.requires_grad and not self._differentiable:
                    # Or a step that calls autograd would grow one graph over the whole path.
                    carry = trees.map_tensors(Tensor.detach, carry)
                if keep:
                    kept.append(carry.x)
        return carry, torch.stack(kept) if kept else carry.x[None][:0]

    def _example_increments(self, h: float) -> dict[str, Tensor]:
        random, m = np.random.default_rng(0), self.sde.structure.noise_dim
        normals = {
            name: random.normal(0, h**0.5, (LANES, *shape_of(name, m))) for name in self.inputs
        }
        return {name: torch.from_numpy(value).to(self._example) for name, value in normals.items()}

    def _check(self, h: float) -> Workload:
        """Take one step on copies."""
        device = self._example.device
        given = {"t": scalar(self.t0, device), "h": scalar(h, device), "x": self._example}
        given |= self._example_increments(h)
        copies = {name: value.clone() for name, value in given.items()}
        carry = self.start(copies["x"])
        self.sde.during_step(
            given["t"], given["h"]
        )  # its first call scans t, which no step repeats
        with Workload() as workload:
            self.step(copies["t"], copies["h"], carry, copies)
        for name, value in given.items():
            if not torch.equal(value, copies[name]):
                raise InputError(
                    f"{self.scheme.name} changed its input {name} in place, and other step sizes "
                    f"share it: write `{name} = {name} + ...` instead of `{name} += ...`."
                )
        return workload

    def _trace(self, h: float, freeze_h: bool) -> Routine:
        """Its parameters are t and h, and its buffers the carry's tensors and then the inputs."""
        first = self.example_carry
        leaves = trees.leaves(first)
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (LANES,) for leaf in leaves):
            raise Unsupported("its state is not made of tensors with one row per path")

        def update(clock: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
            increments = dict(zip(self.inputs, buffers[len(leaves) :], strict=True))
            moved = self.step(clock[0], clock[_H], trees.with_leaves(first, buffers), increments)
            if len(trees.leaves(moved)) != len(leaves):
                raise Unsupported("its state changes shape")
            return [leaf.detach() for leaf in trees.leaves(moved)]

        examples = [*leaves, *self._example_increments(h).values()]
        roots = (self.scheme, self.sde, self._functional)
        frozen, noise = [_H] if freeze_h else [], range(len(leaves), len(examples))
        return trace(update, (self.t0, h), examples, frozen=frozen, finite=noise, roots=roots)


def scalar(number: float, device: Any = "cpu") -> Tensor:
    return torch.full((), number, dtype=torch.float64, device=device)


class _CopiesDoNotWait(TorchFunctionMode):
    """`constant.to(x)` would wait for the device in every step. The driver has taken its copy of
    ordinary host memory when the call returns, so there is no need to."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_upload = func is Tensor.to and len(args) == 2 and args[0].is_cpu
        if is_upload and not args[0].is_pinned():
            kwargs = {"non_blocking": True} | kwargs
        return func(*args, **kwargs)
