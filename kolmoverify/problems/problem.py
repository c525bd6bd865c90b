"""An equation with a start and a horizon: what a scheme is tried on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.runtime import Runtime
from kolmoverify.sde import SDE
from kolmoverify.simulation import Setup


@dataclass(frozen=True, eq=False)
class Problem:
    """An equation to audit a scheme on.

    Args:
        x0, t0, T: paths start from x0 at time t0, and end at time T.
        payoff: (paths, d) -> (paths,), whose weak error is reported too.
        exact: a scheme that solves this equation exactly at any step size, if there is one.
        regular: the coefficients are smooth and globally Lipschitz, as the order theorems
            assume. Only then do its whole paths decide an audit. By default it counts as regular
            if they have no jump in x, and the reference solver reaches its own order on it.
        expectation: the exact mean of the payoff, if it is known.
        formula: the equation as text, for reports.
    """

    sde: SDE
    x0: Any = 1.0
    T: float = 1.0
    payoff: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    exact: Any = field(default=None, repr=False)
    regular: bool | None = None
    expectation: float | None = None
    name: str = "your equation"
    t0: float = 0.0
    formula: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "t0", arguments.finite("t0", self.t0))
        if self.payoff is not None:
            arguments.function("payoff", self.payoff, "x")
        if self.regular not in (None, True, False):
            raise InputError(f"regular={self.regular!r}: pass True or False, or None to test it.")
        if self.expectation is not None:
            object.__setattr__(
                self, "expectation", arguments.finite("expectation", self.expectation)
            )
            if self.payoff is None:
                raise InputError(f"expectation={self.expectation!r} needs its payoff: pass both.")

    def setup(self, dtype: Any = "float64", runtime: Runtime | None = None) -> Setup:
        return Setup.of(self.sde, self.x0, self.T, self.t0, dtype=dtype, runtime=runtime)
