"""One scheme on one equation: its step, checked once, and run eagerly or fused."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify import arguments, trees
from kolmoverify.errors import InputError
from kolmoverify.fusion import LANES, Kernel, Step, Unsupported
from kolmoverify.noise import Increments, Noise, shape_of
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, spread_rows
from kolmoverify.simulation.compiling import CpuCompiler, DeviceCompiler, Workload
from kolmoverify.simulation.functionals import PathFunctional
from kolmoverify.simulation.numpy_steps import advance_on_arrays, on_tensors

NODES_PER_NORMAL = 75


class Carry(NamedTuple):
    """All that passes from step to step: x, the scheme's state and the functional's memory."""

    x: Tensor
    state: Any = ()
    memory: Any = ()


class Stepper:
    """`sde` is a prepared equation, and x0 holds examples of starting points, (n, d).

    `compile` is True, False, or None to compile once the work so far repays it. With
    `differentiable` it stays eager, and keeps autograd's graph from the start of each block.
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
        self._on_arrays = scheme if scheme.array == "numpy" and functional is None else None
        self.inputs = ("dW", *scheme.needs)
        self.t0, self.runtime = t0, runtime
        self._functional = functional
        self._example = spread_rows(x0, LANES)
        self._differentiable = differentiable
        wanted = runtime.compile if scheme.array == "torch" and not differentiable else False
        kind = CpuCompiler if x0.is_cpu else DeviceCompiler
        self._compiler: CpuCompiler | DeviceCompiler = kind(
            scheme.name, t0, self._flattened, wanted
        )
        self._workload: Workload | None = None

    @property
    def is_fused(self) -> bool:
        return bool(self._compiler.kernels)

    def start(self, x: Tensor, t: float | None = None) -> Carry:
        init, time = self.scheme.init, scalar(self.t0 if t is None else t)
        state = () if init is None else init(self.sde, time, x)
        return Carry(x, state, () if self._functional is None else self._functional.start(x))

    def step(self, t: Tensor, h: Tensor, carry: Carry, increments: Increments) -> Carry:
        x, state, memory = carry
        noise = Noise.of({name: increments[name] for name in self.inputs}, h)
        if self.scheme.init is None:
            moved = self.scheme(self.sde, t, x, h, noise)
        else:
            result = self.scheme(self.sde, t, x, h, noise, state)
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

    def plan(self, h: float, steps: int, paths: int, width: int = LANES) -> bool:
        """Compile the step if this much work repays that, and say whether it is compiled.

        On a GPU that holds for blocks of `width` paths only.
        """
        self._compiler.plan(self.workload(h), h, steps, paths, width)
        return self._compiler.kernel(h, width) is not None

    def cost(self, h: float) -> float:
        """Of one step of one path, in units of drawing one normal."""
        normals = sum(
            math.prod(shape_of(name, self.sde.structure.noise_dim)) for name in self.inputs
        )
        kernel = self._compiler.kernel(h, LANES) if self.plan(h, 0, 0) else None
        if isinstance(kernel, Kernel) and kernel.is_plain:
            return normals + kernel.launcher.size / NODES_PER_NORMAL
        return normals + self.workload(h).calls * self.sde.dim / 2

    def advance(
        self,
        carry: Carry,
        increments: Increments,
        h: float,
        first_step: int,
        *,
        record: bool,
        t0: float | None = None,
    ) -> tuple[Carry, Tensor]:
        """Take a chunk of steps. Also returns x after each if `record`, or else after the last."""
        inputs = [increments[name] for name in self.inputs]
        t0 = self.t0 if t0 is None else t0
        if (kernel := self._compiler.kernel(h, len(carry.x))) is not None:
            leaves = trees.leaves(carry)
            leaves, states = kernel.run(leaves, inputs, t0, h, first_step, record=record)
            return trees.with_leaves(carry, leaves), states
        numbers = torch.arange(first_step, first_step + len(inputs[0]), dtype=torch.float64)
        times, size, visited = t0 + numbers * h, scalar(h), []
        if self._on_arrays:
            noise = Noise.of(dict(zip(self.inputs, inputs, strict=True)), size)
            states, state = advance_on_arrays(
                self._on_arrays, self.sde, times, carry.x, h, noise, carry.state, record
            )
            return Carry(states[-1], state), states
        inputs = [tensor.contiguous() for tensor in inputs]
        for t, *drawn in zip(times, *inputs, strict=True):
            carry = self.step(t, size, carry, dict(zip(self.inputs, drawn, strict=True)))
            if carry.x.requires_grad and not self._differentiable:
                carry = _detached(carry)
            if record:
                visited.append(carry.x)
        return carry, torch.stack(visited).detach() if record else carry.x[None]

    def _example_increments(self, h: float) -> dict[str, Tensor]:
        generator, m = torch.Generator().manual_seed(0), self.sde.structure.noise_dim
        shapes = {name: (LANES, *shape_of(name, m)) for name in self.inputs}
        return {
            name: torch.randn(shape, generator=generator).to(self._example) * h**0.5
            for name, shape in shapes.items()
        }

    def _check(self, h: float) -> Workload:
        """Take one step on copies."""
        given = {"t": scalar(self.t0), "h": scalar(h), "x": self._example}
        given |= self._example_increments(h)
        copies = {name: value.clone() for name, value in given.items()}
        carry = self.start(copies["x"])
        with Workload() as workload:
            self.step(copies["t"], copies["h"], carry, copies)
        for name, value in given.items():
            if not torch.equal(value, copies[name]):
                raise InputError(
                    f"{self.scheme.name} changed its input {name} in place, and other step sizes "
                    f"share it: write `{name} = {name} + ...` instead of `{name} += ...`."
                )
        return workload

    def _flattened(self, h: float, paths: int) -> tuple[Step, list[Tensor], list[Tensor]]:
        first = self.start(spread_rows(self._example, paths))
        leaves = trees.leaves(first)
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (paths,) for leaf in leaves):
            raise Unsupported("its state is not made of tensors with one row per path")

        def flat_step(
            t: Tensor, h: Tensor, carry: Sequence[Tensor], drawn: Sequence[Tensor]
        ) -> list[Tensor]:
            increments = dict(zip(self.inputs, drawn, strict=True))
            moved = self.step(t, h, trees.with_leaves(first, carry), increments)
            return [leaf.detach() for leaf in trees.leaves(moved)]

        inputs = [spread_rows(value, paths) for value in self._example_increments(h).values()]
        return flat_step, leaves, inputs


def scalar(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64)


def _detached(carry: Carry) -> Carry:
    """Keeps a step that calls autograd from growing one graph over the whole path."""
    return trees.map_tensors(Tensor.detach, carry)
