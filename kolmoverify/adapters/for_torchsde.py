"""torchsde's solvers, stepped directly, and its `BrownianInterval`."""

import functools
from typing import Any

import numpy as np
import torch
import torchsde
from torch import Tensor
from torchsde._core import base_sde, methods

from kolmoverify.auditing import Sampler, sampler
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.sde import SDE

NOISE_TYPES = ("diagonal", "scalar", "additive", "general")


class _Model:
    def __init__(self, sde: Any, noise_type: str, calculus: str) -> None:
        self._sde, self.noise_type, self.sde_type = sde, noise_type, calculus

    def f(self, t: Tensor, y: Tensor) -> Tensor:
        return self._sde.drift(t, y)

    def g(self, t: Tensor, y: Tensor) -> Tensor:
        b = self._sde.diffusion(t, y)
        return b.diagonal(0, 1, 2) if self.noise_type == "diagonal" else b


class _GivenNoise:
    levy_area_approximation = "foster"  # every solver accepts it, and the areas are ours anyway

    def __init__(self, noise: Any, m: int) -> None:
        self._noise, self.shape = noise, (1, m)

    def __call__(
        self, ta: Tensor, tb: Tensor, return_U: bool = False, return_A: bool = False
    ) -> Any:
        dW = self._noise.dW
        if return_U:
            return dW, (tb - ta) * (dW / 2 + self._noise.H)
        return (dW, self._noise.A) if return_A else dW


def _solver(method: str, calculus: str, name: str, **options: bool) -> Scheme:
    kind = methods.select(method, calculus)

    def build(sde: Any, noise_type: str, noise: Any = None, m: int = 1) -> Any:
        model = base_sde.ForwardSDE(_Model(sde, noise_type, calculus))
        fixed = {"dt": 1.0, "adaptive": False, "rtol": 0.0, "atol": 0.0, "dt_min": 0.0}
        return kind(sde=model, bm=_GivenNoise(noise, m), options=dict(options), **fixed)

    def for_equation(sde: SDE, noise: Any = None) -> Any:
        # The type that a user would declare: additive where it is, and otherwise the cheapest.
        classes = sde.structure.classes
        noise_type = (
            "additive" if "additive" in classes else next(n for n in NOISE_TYPES if n in classes)
        )
        return build(sde, noise_type, noise, sde.structure.noise_dim)

    def init(sde: SDE, t: Tensor, x: Tensor) -> Any:
        return for_equation(sde).init_extra_solver_state(t, x)

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
        with torch.no_grad():
            moved, extra = for_equation(sde, noise).step(t, t + h, x, state[0] if state else ())
        return (moved, extra) if state else moved

    types = tuple(noise_type for noise_type in NOISE_TYPES if noise_type in kind.noise_types)
    return scheme(
        step,
        strong={noise_type: build(None, noise_type).strong_order for noise_type in types},
        weak=kind.weak_order,
        noise="general" if "general" in types else types,
        calculus=calculus,
        needs={"srk": ("H",), "log_ode": ("A",)}.get(method, ()),
        init=init if method == "reversible_heun" else None,
        name=name,
    )


def _interval(areas: str, name: str) -> Sampler:
    provides = {"none": (), "space-time": ("H",)}.get(areas, ("H", "A"))

    def start(times: np.ndarray, paths: int, m: int, seed: int) -> Any:
        options = {"dtype": torch.float64, "entropy": seed, "levy_area_approximation": areas}
        motion = torchsde.BrownianInterval(times[0], times[-1], (paths, m), **options)

        def path(s: float, t: float) -> dict[str, Tensor]:
            if not provides:
                return {"dW": motion(s, t)}
            dW, U, *A = motion(s, t, return_U=True, return_A="A" in provides)
            return dict(zip(("dW", *provides), (dW, U / (t - s) - dW / 2, *A), strict=True))

        return path

    return sampler(start, provides=provides, name=name)


CATALOGUE = {
    "euler": functools.partial(_solver, "euler", "ito"),
    "milstein": functools.partial(_solver, "milstein", "ito"),
    "milstein-grad-free": functools.partial(_solver, "milstein", "ito", grad_free=True),
    "srk": functools.partial(_solver, "srk", "ito"),
    "milstein-stratonovich": functools.partial(_solver, "milstein", "stratonovich"),
    "milstein-stratonovich-grad-free": functools.partial(
        _solver, "milstein", "stratonovich", grad_free=True
    ),
    **{
        method: functools.partial(_solver, method, "stratonovich")
        for method in ("euler_heun", "heun", "midpoint", "log_ode", "reversible_heun")
    },
    **{
        f"BrownianInterval-{areas}": functools.partial(_interval, areas)
        for areas in ("none", "space-time", "davie", "foster")
    },
}
