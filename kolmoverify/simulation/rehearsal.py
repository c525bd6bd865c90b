"""Compare a kernel with the eager steps, at times and states from all along its job."""

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.fusion import LANES, Unsupported
from kolmoverify.simulation.block import Block, Route
from kolmoverify.simulation.course import Course
from kolmoverify.simulation.routes import CompiledRoute, EagerRoute
from kolmoverify.simulation.stepper import Carry
from kolmoverify.simulation.timetable import NO_SLOT, Clock, Keeping, Timetable

STOPS = (0.07, 0.53, 0.97)  # shares of the span, none of them a simple fraction
MOST_DATES = 3
LONGEST_LEAP = 10  # times 1 + |x|: a longer one comes from an unstable step, and is not taken
ROUNDINGS = 64


def rehearse(compiled: CompiledRoute, eager: EagerRoute) -> None:
    """Raises `Unsupported` if the routes differ. Between stops, the paths leap in one long step."""
    course, grid = compiled.course, compiled.course.finest
    dates = grid.starts[1:][:: -(-len(grid.starts) // MOST_DATES)]
    stops = np.union1d(grid.times((np.array(STOPS) * len(grid)).astype(int)), dates)
    carries = [stepper.example_carry for stepper in course.steppers]
    for before, t in zip([None, *stops], stops, strict=False):
        if before is not None:
            leap = brief_timetable(course, before, stretch=(t - before) / grid.longest)
            carries = list(map(_where_sound, carries_after(compiled, leap, carries), carries))
        table = brief_timetable(course, t)
        outcomes = (
            trees.leaves(carries_after(route, table, carries)) for route in (eager, compiled)
        )
        for start, expected, found in zip(trees.leaves(carries), *outcomes, strict=True):
            if not agree(start, expected, found):
                raise Unsupported(f"it gives other results when it is run again, at t = {t:g}")


def brief_timetable(course: Course, t: float, stretch: float = 1.0) -> Timetable:
    """The shortest timetable from time t in which every grid takes a step, and one is joined."""
    steps = min(2, len(course.nesting.grids))
    clocks = []
    for grid, parent in zip(*course.nesting, strict=True):
        h = np.full(steps, grid.longest * stretch)
        if parent is None:
            times = np.minimum(t + h * np.arange(steps), grid.T)
            clocks.append(Clock(times, h, np.zeros(steps), np.arange(steps)))
        else:
            share = np.array([0.0, 0.5 if parent == 0 else 0.0])
            clocks.append(Clock(np.full(steps, t), h, share, np.array([NO_SLOT, 0])))
    nothing = Keeping(0, 0, np.full(steps, NO_SLOT))
    return Timetable(range(steps), tuple(clocks), (nothing,) * len(course.steppers))


def carries_after(route: Route, table: Timetable, carries: list[Carry]) -> list[Carry]:
    copies = trees.map_tensors(Tensor.clone, carries)  # a step may change its state in place
    block = Block(route, range(LANES), carries[0].x, copies, len(table.steps))
    block.follow(table)
    return block.carries


def _where_sound(moved: Carry, before: Carry) -> Carry:
    is_sound = ((moved.x - before.x).abs() <= LONGEST_LEAP * (1 + before.x.abs())).all(1)
    pairs = zip(trees.leaves(moved), trees.leaves(before), strict=True)
    leaves = [new.where(is_sound.view(-1, *[1] * (new.ndim - 1)), old) for new, old in pairs]
    return trees.with_leaves(before, leaves)


def agree(start: Tensor, expected: Tensor, found: Tensor) -> bool:
    """To half the digits of the move, since a scheme may divide differences by a power of h."""
    eps = torch.finfo(expected.dtype).eps
    move = (expected - start).abs().nan_to_num(0.0, 0.0).amax(0)
    is_close = (expected - found).abs() <= eps**0.5 * move + ROUNDINGS * eps * expected.abs()
    is_same = (expected == found) | (expected.isnan() & found.isnan())
    return bool((is_same | (is_close & expected.isfinite())).all())
