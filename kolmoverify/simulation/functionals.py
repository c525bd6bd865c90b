"""Payoffs that depend on the whole path, kept up to date step by step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.sde import SDE

# -zeta(1/2) / sqrt(2 pi): how far, in standard deviations of a step, the extreme of a Brownian
# path lies beyond its extreme on the grid. Asmussen, Glynn and Pitman, Ann. Appl. Probab., 1995.
GRID_OVERSHOOT = 0.5825971579390108


@dataclass(frozen=True)
class PathFunctional:
    """A payoff of the path that needs only a running memory.

    Args:
        start: x -> memory, a tensor or a tuple of tensors with paths as the first axis.
        update: (sde, t, x, h, x_next, memory) -> memory, after each step.
        value: (x, memory) -> (paths,), at the end.
    """

    start: Callable[[Tensor], Any]
    update: Callable[[SDE, Tensor, Tensor, Tensor, Tensor, Any], Any]
    value: Callable[[Tensor, Any], Tensor]


def asian(payoff: Callable[[Tensor], Tensor]) -> PathFunctional:
    """payoff(mean), for the mean of the state over time (paths, d), by the trapezoidal rule."""
    arguments.function("payoff", payoff, "the mean state")

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, memory: Any) -> Any:
        integral, elapsed = memory
        return integral + (x + x_next) * (h / 2), elapsed + h

    return PathFunctional(
        lambda x: (torch.zeros_like(x), torch.zeros_like(x[:, :1])),
        update,
        lambda x, memory: payoff(memory[0] / memory[1]),
    )


def lookback(payoff: Callable[[Tensor, Tensor, Tensor], Tensor]) -> PathFunctional:
    """payoff(x, lowest, highest), each (paths, d), with the extremes taken in continuous time.

    The extremes on the grid are moved out by the expected overshoot, which removes their bias of
    order sqrt(h).
    """
    arguments.function("payoff", payoff, "(x, lowest, highest)")

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, memory: Any) -> Any:
        overshoot = GRID_OVERSHOOT * (sde.variance_rate(t, x) * h).sqrt()
        lowest = torch.minimum(memory[0], torch.minimum(x, x_next) - overshoot)
        return lowest, torch.maximum(memory[1], torch.maximum(x, x_next) + overshoot)

    return PathFunctional(lambda x: (x, x), update, lambda x, memory: payoff(x, *memory))


def barrier(
    payoff: Callable[[Tensor], Tensor],
    *,
    lower: float | None = None,
    upper: float | None = None,
    coordinate: int = 0,
) -> PathFunctional:
    """payoff(x) on the paths whose `coordinate` never touches a barrier, and 0 on the others.

    The barriers are watched in continuous time: each path is weighted by the chance that a
    Brownian bridge between its grid points stays inside.
    """
    arguments.function("payoff", payoff, "x")
    i = arguments.count("coordinate", coordinate, least=0)
    low = -math.inf if lower is None else arguments.finite("lower", lower)
    high = math.inf if upper is None else arguments.finite("upper", upper)
    sides = [(sign, level) for sign, level in ((1.0, low), (-1.0, high)) if math.isfinite(level)]
    if not sides or low >= high:
        raise InputError(f"lower={lower!r}, upper={upper!r}: pass one, or both with lower < upper.")

    def start(x: Tensor) -> Tensor:
        arguments.count("coordinate", i, least=0, most=x.shape[1] - 1)
        return torch.ones_like(x[:, i])

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, alive: Tensor) -> Tensor:
        variance = sde.variance_rate(t, x)[:, i] * h
        for sign, level in sides:
            gaps = (sign * (x[:, i] - level)).relu() * (sign * (x_next[:, i] - level)).relu()
            alive = alive * torch.where(gaps == 0, 0.0, 1 - torch.exp(-2 * gaps / variance))
        return alive

    return PathFunctional(start, update, lambda x, alive: payoff(x) * alive)
