"""Read a user's payoff off the end of a path."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.simulation import Carry, PathPayoff, given_time

Payoff: TypeAlias = Callable[..., Tensor] | PathPayoff
Reader: TypeAlias = Callable[[Carry], Tensor]


def reader(payoff: Payoff, T: float, unit: float = 1.0) -> Reader:
    """From the carry at time T to the payoff over the `unit`, in float64, (paths,)."""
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
        values = checked_payoff(result, x).detach().double()
        return values if unit == 1 else values / unit

    return read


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
