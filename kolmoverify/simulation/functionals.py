"""Payoffs that depend on the whole path, kept up to date step by step."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.sde import SDE
from kolmoverify.simulation.fixings import Fixings, checked_dates

# -zeta(1/2) / sqrt(2 pi): how far, in standard deviations of a step, the extreme of a Brownian
# path lies beyond its extreme on the grid. Asmussen, Glynn and Pitman, Ann. Appl. Probab., 1995.
GRID_OVERSHOOT = 0.5825971579390108


@dataclass(frozen=True)
class PathFunctional:
    """A payoff of the path that needs only a running memory.

    Args:
        start: x -> memory, a tensor or a tuple of tensors with paths as the first axis.
        update: (sde, t, x, h, x_next, memory) -> memory, after each step.
        value: (x, memory) -> (paths,), at the end. It may also name `t`, the end time.
        dates: the times at which `update` acts. A step ends on each of them, on every grid. By
            default they are found by scanning `update` in t.
    """

    start: Callable[[Tensor], Any]
    update: Callable[[SDE, Tensor, Tensor, Tensor, Tensor, Any], Any]
    value: Callable[..., Tensor]
    dates: Any = None

    def __post_init__(self) -> None:
        arguments.function("start", self.start, "x")
        arguments.function("update", self.update, "(sde, t, x, h, x_next, memory)")
        arguments.function("value", self.value, "(x, memory)")
        if self.dates is not None:
            object.__setattr__(self, "dates", checked_dates(self.dates, may_be_empty=True))


@dataclass(frozen=True)
class Observed:
    """A payoff of the states on some dates. See `observed`."""

    dates: tuple[float, ...]
    value: Callable[..., Tensor]


PathPayoff: TypeAlias = PathFunctional | Observed


def takes_time(payoff: Callable[..., Any], leading: int = 1) -> bool:
    """Whether the payoff names `t`, without a default, after its `leading` arguments."""
    try:
        parameters = inspect.signature(getattr(payoff, "forward", payoff)).parameters
    except ValueError:  # as for torch's own functions, which take no time
        return False
    return "t" in list(parameters)[leading:] and parameters["t"].default is inspect.Parameter.empty


def given_time(payoff: Callable[..., Any], leading: int = 1) -> Callable[..., Any]:
    """The payoff as a function of its `leading` arguments and of `t`, whether it names t or not."""
    return payoff if takes_time(payoff, leading) else lambda *states, t: payoff(*states)


def observed(dates: Any, payoff: Callable[..., Tensor]) -> Observed:
    """payoff(states), for the states on these dates, of shape (paths, len(dates), d).

    >>> forward_start = observed([0.5, 1.0], lambda x: (x[:, 1, 0] - x[:, 0, 0]).relu())
    """
    timed = given_time(arguments.function("payoff", payoff, "the states on the dates"))
    return Observed(checked_dates(dates), lambda x, states, t: timed(states, t=t))


def asian(payoff: Callable[..., Tensor], *, dates: Any = None) -> PathFunctional:
    """payoff(mean), for the mean of the state (paths, d) on the `dates`.

    Without dates it is the mean over all time, by the trapezoidal rule.
    """
    timed = given_time(arguments.function("payoff", payoff, "the mean state"))
    if dates is not None:
        return _on_dates(
            Fixings(dates),
            start=torch.zeros_like,
            fix=lambda total, x, count: total + count * x,
            value=lambda x, total, count, t: timed(total / count, t=t),
        )

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, memory: Any) -> Any:
        integral, elapsed = memory
        return integral + (x + x_next) * (h / 2), elapsed + h

    return PathFunctional(
        lambda x: (torch.zeros_like(x), torch.zeros_like(x[:, :1])),
        update,
        lambda x, memory, t: timed(memory[0] / memory[1], t=t),
        dates=(),
    )


def lookback(payoff: Callable[..., Tensor], *, dates: Any = None) -> PathFunctional:
    """payoff(x, lowest, highest), each (paths, d), with the extremes taken on the `dates`.

    Without dates they are taken in continuous time: the extremes on the grid are moved out by the
    expected overshoot, which removes their bias of order sqrt(h).
    """
    timed = given_time(arguments.function("payoff", payoff, "(x, lowest, highest)"), leading=3)

    def fix(extremes: Any, x: Tensor, count: Tensor) -> Any:
        lowest, highest = extremes
        return (
            torch.where(count > 0, torch.minimum(lowest, x), lowest),
            torch.where(count > 0, torch.maximum(highest, x), highest),
        )

    if dates is not None:
        return _on_dates(
            Fixings(dates),
            start=lambda x: (torch.full_like(x, math.inf), torch.full_like(x, -math.inf)),
            fix=fix,
            value=lambda x, extremes, count, t: timed(x, *extremes, t=t),
        )

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, memory: Any) -> Any:
        overshoot = GRID_OVERSHOOT * (sde.variance_rate(t, x) * h).sqrt()
        lowest = torch.minimum(memory[0], torch.minimum(x, x_next) - overshoot)
        return lowest, torch.maximum(memory[1], torch.maximum(x, x_next) + overshoot)

    return PathFunctional(
        lambda x: (x, x), update, lambda x, memory, t: timed(x, *memory, t=t), dates=()
    )


def barrier(
    payoff: Callable[..., Tensor],
    *,
    lower: float | None = None,
    upper: float | None = None,
    coordinate: int = 0,
    dates: Any = None,
) -> PathFunctional:
    """payoff(x) on the paths whose `coordinate` never touches a barrier, and 0 on the others.

    The barriers are watched on the `dates`. Without dates they are watched in continuous time: each
    path is weighted by the chance that a Brownian bridge between its grid points stays inside.
    """
    timed = given_time(arguments.function("payoff", payoff, "x"))
    i = arguments.count("coordinate", coordinate, least=0)
    low = -math.inf if lower is None else arguments.finite("lower", lower)
    high = math.inf if upper is None else arguments.finite("upper", upper)
    sides = [(sign, level) for sign, level in ((1.0, low), (-1.0, high)) if math.isfinite(level)]
    if not sides or low >= high:
        raise InputError(f"lower={lower!r}, upper={upper!r}: pass one, or both with lower < upper.")

    def start(x: Tensor) -> Tensor:
        arguments.count("coordinate", i, least=0, most=x.shape[1] - 1)
        return torch.ones_like(x[:, i])

    def fix(alive: Tensor, x: Tensor, count: Tensor) -> Tensor:
        is_out = (x[:, i] <= low) | (x[:, i] >= high)
        return torch.where(is_out & (count[:, 0] > 0), 0.0, alive)

    if dates is not None:
        return _on_dates(
            Fixings(dates), start, fix, value=lambda x, alive, count, t: timed(x, t=t) * alive
        )

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, alive: Tensor) -> Tensor:
        variance = sde.variance_rate(t, x)[:, i] * h
        for sign, level in sides:
            gaps = (sign * (x[:, i] - level)).relu() * (sign * (x_next[:, i] - level)).relu()
            alive = alive * torch.where(gaps == 0, 0.0, 1 - torch.exp(-2 * gaps / variance))
        return alive

    return PathFunctional(start, update, lambda x, alive, t: timed(x, t=t) * alive, dates=())


def _on_dates(
    fixings: Fixings,
    start: Callable[[Tensor], Any],
    fix: Callable[[Any, Tensor, Tensor], Any],
    value: Callable[[Tensor, Any, int, Tensor], Tensor],
) -> PathFunctional:
    """A payoff that acts on dates only. `fix(memory, x, count)` takes in the state at a grid point
    that stands for `count` dates, (paths, 1), and `value(x, memory, dates in all, t)` ends it.

    A step fixes the state that it starts from, for all dates before its middle that are still open.
    So no time is compared with a date, and a date may be t0.
    """
    in_all = len(fixings.dates)

    def update(sde: SDE, t: Tensor, x: Tensor, h: Tensor, x_next: Tensor, held: Any) -> Any:
        memory, fixed = held
        due = torch.zeros_like(fixed) + fixings.count_before(t + h / 2).to(x.dtype)
        return fix(memory, x, due - fixed), due

    def at_the_end(x: Tensor, held: Any, t: Tensor) -> Tensor:
        memory, fixed = held
        return value(x, fix(memory, x, in_all - fixed), in_all, t)

    return PathFunctional(
        lambda x: (start(x), torch.zeros_like(x[:, :1])), update, at_the_end, fixings.dates
    )
