"""Carry each path's own end time and parameters through the stepping loop, as coordinates that
stand still. Time is rescaled, so that every path ends at 1."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.multilevel import checked_payoff
from kolmoverify.noise import INPUTS, Noise
from kolmoverify.problems import Kolmogorov
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE
from kolmoverify.simulation.numpy_steps import on_tensors


class Family:
    """A lifted state is (sqrt(T), x, parameters), without the parts that the problem fixes."""

    def __init__(self, problem: Kolmogorov) -> None:
        self.problem, self.has_time = problem, problem.box.has_time
        self.end = 1.0 if self.has_time else float(problem.T)
        self.x = slice(int(self.has_time), self.has_time + problem.sde.dim)
        self._columns = {name: i for i, name in enumerate(problem.parameters, start=self.x.stop)}
        sde = problem.sde
        self._reads = [
            problem.read_by(f) for f in (sde.given_drift, sde.given_diffusion, problem.payoff)
        ]

    def member(self, sde: SDE, state: Callable[[Tensor], Tensor]) -> SDE:
        """The equation of the paths whose lifted states `state(x)` gives."""

        def coefficient(
            function: Any, names: list[str], power: int, t: Tensor, x: Tensor
        ) -> Tensor:
            z = state(x)
            named = {name: z[:, self._columns[name], None] for name in names}
            if not self.has_time:
                return function(t, x, **named)
            value = function(t * z[:, :1] ** 2, x, **named)
            return value * (z[:, 0] ** power).view(-1, *[1] * (value.ndim - 1))

        given = self.problem.sde
        return sde.with_coefficients(
            functools.partial(coefficient, given.given_drift, self._reads[0], 2),
            functools.partial(coefficient, given.given_diffusion, self._reads[1], 1),
        )

    def lifted(self, scheme: Scheme) -> Scheme:
        scheme = on_tensors(scheme) if scheme.array == "numpy" else scheme
        if not (self.has_time or self._columns):
            return scheme

        def step(sde: SDE, t: Tensor, z: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
            result = scheme(self.member(sde, lambda x: z), t, z[:, self.x], h, noise, *state)
            x, *rest = result if state else (result,)
            moved = torch.cat([z[:, : self.x.start], x, z[:, self.x.stop :]], dim=1)
            return (moved, *rest) if state else moved

        def init(sde: SDE, t: Tensor, z: Tensor) -> Any:
            assert scheme.init is not None
            return scheme.init(self.member(sde, lambda x: z), t, z[:, self.x])

        return replace(scheme, step=step, init=scheme.init and init)

    def payoff(self, z: Tensor) -> Tensor:
        x, named = z[:, self.x], {name: z[:, self._columns[name]] for name in self._reads[2]}
        with arguments.hint_at_constants():
            return checked_payoff(self.problem.payoff(x, **named), x).to(z.dtype)


def mirrored(scheme: Scheme) -> Scheme:
    """The scheme on the reflected Brownian path. Areas are products of two signs, so they stay."""

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
        inputs = {name: INPUTS[name].mirrored(v) for name, v in vars(noise).items()}
        return scheme(sde, t, x, h, Noise(**inputs), *state)

    return replace(scheme, step=step)
