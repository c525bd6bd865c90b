"""Turn a user's arguments into a checked equation, start and time span."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kolmoverify import arguments, schemes
from kolmoverify.errors import InputError
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, prepare, require_sde, rough_point
from kolmoverify.simulation.functionals import PathFunctional
from kolmoverify.simulation.stepper import Stepper

MAX_PATHS = 2**40


@dataclass(frozen=True)
class Setup:
    """A prepared equation, with x0 of shape (1, d) or (paths, d) on the job's device."""

    sde: SDE
    x0: Tensor
    t0: float
    T: float
    runtime: Runtime

    @classmethod
    def of(
        cls,
        sde: SDE,
        x0: Any,
        T: Any,
        t0: Any = 0.0,
        dtype: Any = "float64",
        runtime: Runtime | None = None,
        paths: int = 1,
    ) -> "Setup":
        require_sde(sde)
        runtime = runtime or Runtime.of()
        paths = arguments.count("paths", paths, most=MAX_PATHS)
        t0, T = arguments.finite("t0", t0), arguments.finite("T", T)
        if t0 >= T:
            raise InputError(f"T={T:g}: the end time must be above the start time t0={t0:g}.")
        x = arguments.finite_tensor("x0", x0, arguments.dtype(dtype)).to(runtime.device)
        arguments.require_full_precision(x)
        d = sde.dim
        if x.shape not in ((), (d,), (1, d), (paths, d)):
            each = f", or ({paths}, {d}) with a row per path" if paths > 1 else ""
            raise InputError(
                f"x0 has shape {tuple(x.shape)}, but dim={d}: pass a number, shape ({d},){each}."
            )
        x = x if x.ndim == 2 else x.expand(1, d)
        return cls(prepare(sde, x, t0, T), x, t0, T, runtime)

    def stepper(
        self, scheme: Scheme, functional: PathFunctional | None = None, compile: bool | None = None
    ) -> Stepper:
        """`compile` overrides the runtime's choice, unless it is None."""
        runtime = self.runtime if compile is None else self.runtime.compiling(compile)
        return Stepper(self.sde, scheme, self.x0, self.t0, runtime, functional=functional)

    def fitting(self, given: Any, model: SDE | None = None) -> Scheme:
        """The scheme, refused unless it is meant for this equation, or for its family `model`."""
        scheme, structure = schemes.resolve(given), self.sde.structure
        if not scheme.covers(structure.certain) and not scheme.covers(structure.classes):
            names = [
                name
                for name, each in schemes.BUILT_IN.items()
                if each.covers(structure.classes) and not each.sde
            ]
            raise InputError(
                f"scheme={scheme.name!r} is for {' or '.join(scheme.classes)} noise, but this "
                f"equation's is {self.sde.structure.narrowest}: choose from {', '.join(names)}."
            )
        tied = [getattr(each, "sde", each) for each in scheme.models if not isinstance(each, str)]
        if tied and not any(each.has_coefficients_of(model or self.sde) for each in tied):
            raise InputError(
                f"scheme={scheme.name!r} is tied to another equation: pass the one in its sde=."
            )
        self._require_valid_conversion(scheme)
        return scheme

    def _require_valid_conversion(self, scheme: Scheme) -> None:
        # Milstein's second-order term gives back what its Stratonovich drift has taken away.
        solves = "ito" if scheme.step is schemes.milstein.step else scheme.calculus
        given = self.sde.given_calculus
        if solves == given or not self.sde.structure.differentiable:
            return
        if (point := rough_point(self.sde, self.x0, self.t0)) is not None:
            raise InputError(
                f"scheme={scheme.name!r} would converge to another equation: it converts the drift "
                f"of calculus={given!r}, which needs a Lipschitz diffusion, and paths reach a "
                f"root or a jump of it near x=[{arguments.listed([f'{v:.3g}' for v in point])}]. "
                f"Choose {'euler' if given == 'ito' else 'heun'}, which converts nothing."
            )
