"""Gradients of simulated paths, in their start and in the tensors that the coefficients use.

The forward pass stores nothing. The backward pass takes a block of paths at a time: it runs them
again and keeps about sqrt(steps) checkpoints, and then goes back through one segment at a time
with autograd. The noise is drawn again from the seed.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import trees
from kolmoverify.noise import GROUP, BrownianPaths, Normals
from kolmoverify.simulation.block import Block
from kolmoverify.simulation.course import Course
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.routing import choose_route
from kolmoverify.simulation.stepper import Carry, Stepper
from kolmoverify.simulation.sweep import pieces, starting_rows
from kolmoverify.simulation.timetable import Points

GRAPH_ENTRIES = 2**24  # that autograd holds for one segment of one block


class OutsideTensors(TorchFunctionMode):
    """Collects the tensors with gradients that code reads, and did not make itself."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, Tensor] = {}
        self._made: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in trees.tensors((args, kwargs)):
            if tensor.requires_grad and id(tensor) not in self._made:
                self.found[id(tensor)] = tensor
        result = func(*args, **(kwargs or {}))
        self._made.update({id(t): t for t in trees.tensors(result) if id(t) not in self.found})
        return result


class _StandIns(TorchFunctionMode):
    """Cuts tensors off from their history, or one that is made from another would count twice."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.map_tensors(lambda t: self.leaves.get(id(t), t), (args, kwargs or {}))
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Replay:
    """A simulation, so that it can be run again. `tracked` is `stepper` with autograd's graph.

    Its result has x at the grid's `points`, (paths, points, d).
    """

    stepper: Stepper
    tracked: Stepper
    grid: Grid
    points: Points
    paths: range
    seed: int

    def backward(self, x0: Tensor, tensors: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
        """The gradients in x0 and the tensors, of the result times the weights."""
        segment = GROUP * math.ceil(math.sqrt(len(self.grid)) / GROUP)
        per_path = segment * max(1, self.tracked.workload(self.grid.longest).entries)
        totals = [torch.zeros_like(tensor) for tensor in (x0, *tensors)]
        for paths in pieces(self.paths, max(1, GRAPH_ENTRIES // per_path)):
            rows = slice(paths.start - self.paths.start, paths.stop - self.paths.start)
            in_x0, *others = self._of_block(paths, x0, tensors, weights[rows], segment)
            if len(x0) == 1:
                totals[0] += in_x0.sum(0)
            else:
                totals[0][rows] = in_x0
            for total, gradient in zip(totals[1:], others, strict=True):
                total += gradient
        return totals

    def _of_block(
        self, paths: range, x0: Tensor, tensors: Sequence[Tensor], weights: Tensor, segment: int
    ) -> list[Tensor]:
        """The gradient in each path's start, and then those in the tensors."""
        start = starting_rows(x0, paths.start - self.paths.start, len(paths), len(paths))
        later_points, on_start, on_later = self._by_point(weights)
        course = Course([self.tracked], [self.grid], [later_points])
        route = choose_route(course, self._brownian(course, x0), len(self.paths))
        leaves, without_history = _without_history(tensors)
        totals = [torch.zeros_like(tensor) for tensor in tensors]
        adjoints: list[Tensor] = []
        for number, checkpoint in reversed(
            list(enumerate(self._checkpoints(paths, start, segment)))
        ):
            table = course.timetable(range(len(self.grid))[number * segment :][:segment])
            with torch.enable_grad(), without_history:
                if number == 0:  # the first state may depend on x0 and on the tensors
                    sources = [start.detach().requires_grad_()]
                    carry = self.tracked.start(sources[0])
                else:
                    carry = trees.map_tensors(_as_variable, checkpoint)
                    sources = _real_tensors(carry)
                block = Block(route, paths, carry.x, [carry], segment)
                kept = block.follow(table).values()
                # What the segment hands on, and the results in it, each with its weight.
                weighted = list(zip(_real_tensors(block.carries[0]), adjoints, strict=False))
                weighted += [(states, on_later[done:][: len(states)]) for done, states in kept]
                total = sum(
                    ((value * weight).sum() for value, weight in weighted), 0 * carry.x.sum()
                )
            found = torch.autograd.grad(total, [*sources, *leaves], materialize_grads=True)
            adjoints = list(found[: len(sources)])
            for so_far, gradient in zip(totals, found[len(sources) :], strict=True):
                so_far += gradient
        return [adjoints[0] + on_start, *totals]

    def _by_point(self, weights: Tensor) -> tuple[Points, Tensor, Tensor]:
        """The distinct points after the start, the weights on the start, and those on each."""
        points, places = np.unique([0, *self.points], return_inverse=True)
        summed = weights.new_zeros(len(points), len(weights), weights.shape[2])
        summed.index_add_(
            0, torch.from_numpy(places[1:]).to(weights.device), weights.transpose(0, 1)
        )
        return tuple(points[1:].tolist()), summed[0], summed[1:]

    def _checkpoints(self, paths: range, start: Tensor, segment: int) -> list[Carry]:
        """The carry before each segment, by the quickest route."""
        course = Course([self.stepper], [self.grid], [()])
        route = choose_route(course, self._brownian(course, start), len(self.paths))
        x = starting_rows(start, 0, len(paths), route.width(len(paths)))
        block = Block(route, paths, x, [self.stepper.start(x)], segment)

        def checkpoint() -> Carry:
            return trees.map_tensors(
                lambda t: t[: len(paths)] if t.shape[:1] == x.shape[:1] else t, block.carries[0]
            )

        return [checkpoint(), *(checkpoint() for _ in block.stretches())][:-1]

    def _brownian(self, course: Course, like: Tensor) -> BrownianPaths:
        return BrownianPaths(Normals(self.seed, like.dtype, course.runtime), course.noise_dim)


def _without_history(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Any]:
    """Leaves for these tensors, and the context in which code reads those instead."""
    if all(tensor.is_leaf for tensor in tensors):
        return tensors, contextlib.nullcontext()  # which is twice as quick
    stand_ins = _StandIns(tensors)
    return list(stand_ins.leaves.values()), stand_ins


def _as_variable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())


def _real_tensors(carry: Carry) -> list[Tensor]:
    return [tensor for tensor in trees.tensors(carry) if tensor.is_floating_point()]


class _Simulated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replay: Replay, result: list[Tensor], x0: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.replay, ctx.tensors = replay, tensors
        ctx.save_for_backward(x0, *tensors)  # so that torch notices if one is changed in place
        return result[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.replay.backward(ctx.saved_tensors[0].detach(), ctx.tensors, weights)


def with_gradients(simulation: Callable[[], Tensor], replay: Replay, x0: Tensor) -> Tensor:
    """Run the simulation, and attach its result to x0 and to every tensor that it read."""
    with torch.no_grad(), OutsideTensors() as outside:
        result = simulation()
    return _Simulated.apply(replay, [result], x0, *outside.found.values())
