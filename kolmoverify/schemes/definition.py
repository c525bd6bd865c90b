"""A scheme: one step function, and what it claims."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.noise import NEEDS
from kolmoverify.sde import CALCULI, NOISE_CLASSES, SDE

Order: TypeAlias = float | Mapping[str, float] | None


@dataclass(frozen=True, eq=False)
class Scheme:
    """A step function with its declarations. Calling it takes one step. See `scheme`."""

    step: Callable[..., Any] = field(repr=False)
    name: str
    strong: Order = None
    weak: Order = None
    noise: str | tuple[str, ...] = "general"
    calculus: str = "ito"
    needs: tuple[str, ...] = ()
    init: Callable[..., Any] | None = field(default=None, repr=False)
    array: str = "torch"
    sde: Any = field(default=None, repr=False)
    positive: bool = False
    path_by_path: bool = False
    """Wraps a solver that takes one whole path at a time, so audits use few paths."""

    def __post_init__(self) -> None:
        for noise_class in self.classes:
            arguments.choice("noise", noise_class, NOISE_CLASSES)
        arguments.choice("calculus", self.calculus, CALCULI)
        arguments.choice("array", self.array, ("torch", "numpy"))
        for name in self.needs:
            arguments.choice("needs", name, NEEDS)
        for model in self.models:
            if not isinstance(getattr(model, "sde", model), SDE | str):
                raise InputError(f"sde={model!r}: pass a kv.SDE or a kv.Problem.")
        _check_order("strong", self.strong)
        _check_order("weak", self.weak)
        parameters = ["sde", "t", "x", "h", "noise"]
        if self.init is not None:
            _check_signature("init", self.init, parameters[:3])
            parameters.append("state")
        _check_signature(self.name, self.step, parameters)

    def __call__(self, *arguments: Any) -> Any:
        return self.step(*arguments)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.noise) if isinstance(self.noise, tuple | list) else (self.noise,)

    @property
    def models(self) -> tuple[Any, ...]:
        """What it is tied to. A name stands for a family, such as all CIR processes."""
        if self.sde is None:
            return ()
        return tuple(self.sde) if isinstance(self.sde, tuple | list) else (self.sde,)

    def covers(self, classes: Collection[str]) -> bool:
        """Whether it is meant for an equation in these noise classes."""
        return any(name in classes for name in self.classes)

    def order(self, kind: str, classes: Collection[str]) -> float | None:
        """The "strong" or "weak" order claimed for an equation in these noise classes."""
        claim = getattr(self, kind)
        if not isinstance(claim, Mapping):
            return claim
        return max((order for name, order in claim.items() if name in classes), default=None)

    def claiming(self, **declarations: Any) -> "Scheme":
        """A copy with the declarations that are not None replaced."""
        return replace(self, **{k: v for k, v in declarations.items() if v is not None})


def scheme(
    step: Callable[..., Any] | None = None,
    /,
    *,
    strong: Order = None,
    weak: Order = None,
    noise: str | tuple[str, ...] = "general",
    calculus: str = "ito",
    needs: Iterable[str] = (),
    init: Callable[..., Any] | None = None,
    array: str = "torch",
    sde: Any = None,
    positive: bool = False,
    name: str | None = None,
) -> Any:
    """Declare a function (sde, t, x, h, noise) -> next x as a scheme.

    Args:
        strong, weak: the claimed orders, in steps of 1/2. Each is a number, or a mapping from
            noise class to number. An order that is left out is measured but not judged.
        noise: the widest noise class that the scheme is meant for, or a tuple of classes.
        calculus: with "stratonovich", `sde.drift` is the Stratonovich drift of the same process.
        needs: the random inputs beyond `noise.dW`; see `Noise`.
        init: (sde, t, x) -> state. The step then takes `state` last and returns (x, state).
        array: with "numpy", the step is handed NumPy arrays, and t and h are floats.
        sde: the one `SDE` or `Problem` that the scheme is written for, or a tuple of them.
        positive: claims that states which start positive never go below zero.

    >>> @scheme(strong=0.5, weak=1.0)
    ... def euler(sde, t, x, h, noise):
    ...     return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
    >>> euler.order("strong", {"general"})
    0.5
    """
    inputs = (needs,) if isinstance(needs, str) else tuple(needs)

    def declare(step: Callable[..., Any]) -> Scheme:
        title = name or getattr(step, "__name__", "scheme")
        return Scheme(
            step, title, strong, weak, noise, calculus, inputs, init, array, sde, positive
        )

    return declare if step is None else declare(step)


def _check_order(name: str, claim: Order) -> None:
    if isinstance(claim, Mapping):
        for noise_class, order in claim.items():
            arguments.choice(f"a key of {name}", noise_class, NOISE_CLASSES)
            _check_order(f"{name}[{noise_class!r}]", order)
    elif claim is not None and arguments.positive(name, claim) % 0.5:
        raise InputError(
            f"{name}={claim!r}: claim a multiple of 0.5, or leave it out to have it measured."
        )


def _check_signature(name: str, function: Any, parameters: list[str]) -> None:
    expected = f"({', '.join(parameters)})"
    signature = inspect.signature(arguments.function(name, function, expected))
    try:
        signature.bind(*parameters)
    except TypeError:
        raise InputError(f"{name} takes {signature}: make it take {expected}.") from None
