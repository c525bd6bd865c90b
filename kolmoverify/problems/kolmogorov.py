"""A Kolmogorov equation on a box: u(T, x) is the mean payoff of the paths that start at x."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.sde import SDE, require_sde
from kolmoverify.simulation.functionals import takes_time

MAX_INPUTS = 10_000


@functools.lru_cache(maxsize=4)
def _sobol_engine(inputs: int, seed: int) -> torch.quasirandom.SobolEngine:
    """Scrambling takes 50 microseconds for each input."""
    return torch.quasirandom.SobolEngine(inputs, scramble=True, seed=seed)


@dataclass(frozen=True, eq=False)
class Box:
    """The named inputs of u and their ranges, in float64. With `has_time` the first is the time."""

    names: tuple[str, ...]
    low: Tensor
    high: Tensor
    has_time: bool = False

    def at(self, fractions: Tensor) -> Tensor:
        """The points at these fractions of each range."""
        low, high = self.low.to(fractions.device), self.high.to(fractions.device)
        return (fractions.double() * (high - low)).add_(low)

    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Uniform points on the CPU, spread evenly."""
        return self.at(self.fractions(count, seed))

    def fractions(self, count: int, seed: int = 0) -> Tensor:
        """The same points in the unit cube: a scrambled Sobol sequence, moved off the faces."""
        with torch.device("cpu"):
            engine = copy.deepcopy(_sobol_engine(len(self.names), seed))
            return engine.draw(count, dtype=torch.float64) + 2.0 ** -(engine.MAXBIT + 1)

    def lift(self, points: Tensor) -> Tensor:
        """With sqrt(t) for t: near t = 0, u changes like that."""
        return torch.cat([points[:, :1].sqrt(), points[:, 1:]], 1) if self.has_time else points

    @property
    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        """Of the lifted box."""
        low, high = self.lift(torch.stack([self.low, self.high]))
        return (low + high) / 2, (high - low) / 2


@dataclass(frozen=True, eq=False)
class Kolmogorov:
    """u(T, x) = E payoff(X_T) for X_0 = x, to be learned for x between `low` and `high`.

    Args:
        payoff: x -> (paths,). If it also names `t`, it gets the end time: with shape (paths,) for
            a range of T, and otherwise zero-dimensional.
        low, high: numbers, or one for each coordinate.
        T: a time, or a range (first, last) that makes the time an input.
        parameters: ranges of further inputs, by name. The drift, the diffusion and the payoff get
            those that they name as arguments: the first two with shape (paths, 1), and the payoff
            with shape (paths,). With a range for T, t also has shape (paths, 1).
        exact: a scheme that samples X_T exactly in one step, if there is one.
        oracle: the true u, (n, inputs) -> (n,), if it is known. It only scores the result.

    The inputs of u are ordered as (t, x, parameters).
    """

    sde: SDE
    payoff: Callable[..., Tensor] = field(repr=False)
    low: Any
    high: Any
    T: Any
    parameters: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    exact: Any = field(default=None, repr=False)
    oracle: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)
    name: str = "your problem"
    box: Box = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_sde(self.sde)
        arguments.function("payoff", self.payoff, "x")
        if self.oracle is not None:
            arguments.function("oracle", self.oracle, "the inputs")
        if not isinstance(self.parameters, Mapping):
            raise InputError(f"parameters={self.parameters!r}: pass {{name: (low, high)}}.")
        d = arguments.count("dim", self.sde.dim, most=MAX_INPUTS)
        ends = [
            arguments.finite_tensor(name, getattr(self, name)).cpu() for name in ("low", "high")
        ]
        if any(end.shape not in ((), (d,)) for end in ends):
            shapes = " and ".join(str(tuple(end.shape)) for end in ends)
            raise InputError(f"low and high have shapes {shapes}: pass numbers, or shape ({d},).")
        names = ["x"] if d == 1 else [f"x{i + 1}" for i in range(d)]
        ranges = dict(zip(names, torch.stack([end.expand(d) for end in ends], 1), strict=True))
        time = arguments.finite_tensor("T", self.T)
        if time.ndim:
            ranges = {"t": time} | ranges
        if not time.numel() or time.min() < 0 or time.max() <= 0:
            raise InputError(f"T={self.T!r}: pass a time above 0, or a range from 0 or later.")
        readers = (self.sde.given_drift, self.sde.given_diffusion, self.payoff)
        for name, span in self.parameters.items():
            if str(name).lower() in {"t", "u", *(taken.lower() for taken in ranges)}:
                raise InputError(f"parameters has {name!r}, which names another column: rename it.")
            if not any(name in self.read_by(reader) for reader in readers):
                raise InputError(
                    f"parameters has {name!r}, but nothing takes an argument of that name: add it "
                    "to the drift, the diffusion or the payoff."
                )
            ranges[name] = arguments.finite_tensor(f"parameters[{name!r}]", span)
        for name, span in ranges.items():
            if span.shape != (2,) or span[0] >= span[1]:
                raise InputError(f"the range of {name} is {span.tolist()}: pass low < high.")
        low, high = torch.stack(list(ranges.values())).T.contiguous()
        object.__setattr__(self, "box", Box(tuple(ranges), low, high, bool(time.ndim)))

    @property
    def payoff_takes_time(self) -> bool:
        return takes_time(self.payoff)

    def read_by(self, function: Callable[..., Any]) -> list[str]:
        """The parameters that a function takes."""
        if not self.parameters:
            return []
        taken = inspect.signature(getattr(function, "forward", function)).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        return [name for name in self.parameters if takes_all or name in taken]
