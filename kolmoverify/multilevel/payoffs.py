"""Read a user's payoff off the end of a path."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.simulation import Carry, PathPayoff, Setup, given_time

Payoff: TypeAlias = Callable[..., Tensor] | PathPayoff
Reader: TypeAlias = Callable[[Carry], Tensor]

MOST_SLACK = 1e-6  # of the time span


def reader(payoff: Payoff, T: float) -> Reader:
    """From the carry at time T to the payoff in float64, (paths,)."""
    if isinstance(payoff, PathPayoff):
        value = given_time(payoff.value, leading=2)
    else:
        of_x = given_time(arguments.function("payoff", payoff, "x"))

        def value(x: Tensor, memory: object, t: Tensor) -> Tensor:
            return of_x(x, t=t)

    def read(carry: Carry) -> Tensor:
        x = carry.x
        with arguments.hint_at_constants():
            result = value(x, carry.memory, t=x.new_full((), T))
        return checked_payoff(result, x).detach().double()

    return read


def dates_of(payoff: Payoff, setup: Setup) -> tuple[float, ...]:
    """The times at which the payoff acts."""
    dates = payoff.dates if isinstance(payoff, PathPayoff) else ()
    # Dates that were made in float32 can lie that far beyond an end.
    rounding = torch.finfo(torch.float32).eps * max(abs(setup.t0), abs(setup.T))
    slack = min(rounding, MOST_SLACK * (setup.T - setup.t0))
    for date in dates:
        if not setup.t0 - slack <= date <= setup.T + slack:
            raise InputError(
                f"the payoff's dates hold {date!r}: pass times from t0={setup.t0!r} to "
                f"T={setup.T!r}."
            )
    return dates


def checked_payoff(value: object, x: Tensor) -> Tensor:
    """The payoff's result as a tensor. NumPy arrays and booleans are welcome."""
    shape = tuple(getattr(value, "shape", ()))
    if shape != (len(x),):
        raise InputError(
            f"payoff returned a {type(value).__name__} of shape {shape} for x of shape "
            f"{tuple(x.shape)}: return one number per path, shape ({len(x)},), as x[:, 0] does."
        )
    tensor = torch.as_tensor(value, device=x.device)
    if tensor.is_complex():
        raise InputError(
            f"payoff returned {tensor.dtype}: return its real or its imaginary part, in a run each."
        )
    return tensor
