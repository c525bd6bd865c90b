"""Carry each path's own end time and parameters through the stepping loop, as coordinates that
stand still."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.multilevel import checked_payoff
from kolmoverify.noise import Noise
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, Timing
from kolmoverify.simulation import Setup
from kolmoverify.simulation.numpy_steps import on_tensors

# The members that are examined, as fractions of the parameters' ranges: one in general position,
# and one just inside each end. At an end itself, a parameter may be 0 and hide a term.
MEMBERS = (0.618, 1e-6, 1 - 1e-6)
SAME_DATE = 1e-9  # of the longest time
STEPS_PER_PULSE = 2


class Family:
    """A lifted state is (sqrt(T), x, parameters), without the parts that the problem fixes.

    All paths share one grid, up to the longest time `end`. A path with an earlier T runs at the
    grid's pace until the last date before T. It spreads what is left of its time over the next
    span between dates, and stands still after that. So each date is a grid point of every path.
    """

    def __init__(self, problem: Kolmogorov) -> None:
        self.problem, self.has_time = problem, problem.box.has_time
        self.end = float(problem.box.high[0] if self.has_time else problem.T)
        first = 1 if self.has_time else 0
        self.x = slice(first, first + problem.sde.dim)
        self._columns = {name: i for i, name in enumerate(problem.parameters, start=self.x.stop)}
        self._read_by_drift = problem.read_by(problem.sde.given_drift)
        self._read_by_diffusion = problem.read_by(problem.sde.given_diffusion)
        self._read_by_payoff = problem.read_by(problem.payoff)
        self._payoff_takes_time = problem.payoff_takes_time

    def members(self, starts: Tensor, runtime: Runtime) -> list[Setup]:
        """A few equations of the family, prepared for these lifted starts."""
        box, varies = self.problem.box, self._read_by_drift or self._read_by_diffusion
        setups = []
        for fraction in MEMBERS if varies else MEMBERS[:1]:
            point = box.lift(box.at(starts.new_full((1, len(box.names)), fraction)))
            sde = self._with_parameters(self.problem.sde, point)
            x0 = starts[:, self.x]
            setups.append(Setup.of(sde, x0, self.end, runtime=runtime, paths=len(x0)))
        return setups

    def timing(self, members: Sequence[Setup]) -> Timing:
        """A date that moves with a parameter cannot be a grid point for every path. Its extremes
        become dates, so that each level refines the span between them, however short that is."""
        structures = [member.sde.structure for member in members]
        least_steps = max(structure.least_steps for structure in structures)

        def moves(date: float) -> bool:
            return not all(
                any(abs(date - other) <= SAME_DATE * self.end for other in structure.dates)
                for structure in structures
            )

        pulses = [
            later - earlier
            for structure in structures
            for earlier, later in itertools.pairwise(filter(moves, structure.dates))
        ]
        if pulses:
            least_steps = max(least_steps, math.ceil(STEPS_PER_PULSE * self.end / min(pulses)))
        dates: list[float] = []
        # Of two findings of one date the later is kept, as it lies past the jump for both.
        for date in sorted((date for each in structures for date in each.dates), reverse=True):
            if not dates or dates[-1] - date > SAME_DATE * self.end:
                dates.append(date)
        return Timing(tuple(reversed(dates)), least_steps)

    def lifted(self, scheme: Scheme, dates: Sequence[float]) -> Scheme:
        """The scheme on lifted states, for grids that hold these dates."""
        scheme = on_tensors(scheme) if scheme.array == "numpy" else scheme
        if not (self.has_time or self._columns):
            return scheme
        inner = [date for date in dates if 0 < date < self.end]
        edges = torch.tensor([0.0, *inner, self.end], dtype=torch.float64, device="cpu")

        def member(sde: SDE, z: Tensor, within_step: Tensor) -> SDE:
            sde = self._with_parameters(sde, z)
            if not self.has_time:
                return sde
            if not inner:
                return _slowed(sde, 0.0, z[:, :1] / math.sqrt(self.end))
            times = edges.to(z)
            opens = torch.where(times <= within_step, times, 0.0).amax()
            closes = torch.where(times > within_step, times, self.end).amin()
            pace = ((z[:, :1] ** 2 - opens) / (closes - opens)).clamp(0, 1)
            return _slowed(sde, opens, pace.sqrt())

        def step(sde: SDE, t: Tensor, z: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
            result = scheme(member(sde, z, t + h / 2), t, z[:, self.x], h, noise, *state)
            x, *rest = result if state else (result,)
            moved = torch.cat([z[:, : self.x.start], x, z[:, self.x.stop :]], dim=1)
            return (moved, *rest) if state else moved

        def init(sde: SDE, t: Tensor, z: Tensor) -> Any:
            assert scheme.init is not None
            return scheme.init(member(sde, z, t), t, z[:, self.x])

        return replace(scheme, step=step, init=scheme.init and init)

    def payoff(self, z: Tensor) -> Tensor:
        x, named = z[:, self.x], {name: z[:, self._columns[name]] for name in self._read_by_payoff}
        if self._payoff_takes_time:
            named["t"] = z[:, 0] ** 2 if self.has_time else z.new_full((), self.end)
        with arguments.hint_at_constants():
            return checked_payoff(self.problem.payoff(x, **named), x).to(z.dtype)

    def _with_parameters(self, sde: SDE, z: Tensor) -> SDE:
        """The equation of the paths with the lifted states z, which may be one row for all."""

        def bound(function: Callable[..., Tensor], names: list[str]) -> Callable[..., Tensor]:
            def coefficient(t: Tensor, x: Tensor) -> Tensor:
                named = {name: z[:, self._columns[name], None].expand(len(x), 1) for name in names}
                if self.has_time:
                    t = torch.as_tensor(t).to(x).expand(len(x), 1)
                return function(t, x, **named)

            return coefficient if names or self.has_time else function

        given = self.problem.sde
        return sde.with_coefficients(
            bound(given.given_drift, self._read_by_drift),
            bound(given.given_diffusion, self._read_by_diffusion),
        )


def _slowed(sde: SDE, since: Tensor | float, root: Tensor) -> SDE:
    """From the time `since`, each path's clock runs at the pace root^2, (paths, 1). That
    multiplies its drift by root^2, and its diffusion by root."""
    pace = root**2

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return sde.given_drift(since + (t - since) * pace, x) * pace

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        given = sde.given_diffusion(since + (t - since) * pace, x)
        return given * (root if given.ndim == 2 else root[:, :, None])

    return sde.with_coefficients(drift, diffusion)
