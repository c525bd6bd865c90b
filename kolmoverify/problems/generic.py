"""Equations of each noise class with no accidental structure.

Every coefficient is nonlinear, depends on time, and has a Jacobian that is not symmetric. All
are smooth with bounded derivatives, so the order theorems apply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.problems.formulas import assignments, combination, names, products, shortened
from kolmoverify.problems.problem import Problem
from kolmoverify.sde import NOISE_CLASSES, SDE

Draw = Callable[..., Tensor]
"""(*shape) -> float64 numbers in [-1, 1]."""

# In the equation's own units. With these, the drift and the noise each move a path by about
# 1/2, and each coefficient changes by about its own size along the way.
DRIFT_HEIGHT, NOISE_HEIGHT, WAVE_NUMBER = 0.8, 0.7, 1.5
MOST_PRINTED_TERMS = 1000


@dataclass(frozen=True)
class Units:
    """The equation runs for `duration` from the time `t0`, with states of about `size`."""

    t0: float = 0.0
    duration: float = 1.0
    size: float = 1.0

    @property
    def drift(self) -> float:
        return self.size / self.duration

    @property
    def noise(self) -> float:
        return self.size / self.duration**0.5


class _Coefficient(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    formula: Callable[[], list[str]]


class _Waves:
    """Entry k is level_k + swing_k sin(x . coupling[:, k] + speed_k (t - t0) + phase_k).

    A `coupling` with one axis is a diagonal: entry k then reads coordinate k alone.
    """

    def __init__(self, draw: Draw, coupling: Tensor, height: float, units: Units) -> None:
        level, swing, speed, phase = draw(4, coupling.shape[-1])
        self._level, self._swing = shortened(height * level), shortened(height * swing)
        self._speed, self._phase = shortened(speed / units.duration), shortened(3 * phase)
        self._coupling, self._t0 = shortened(coupling), units.t0
        self._reads_x = bool(coupling.any())

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        numbers = [self._level, self._swing, self._speed, self._phase, self._coupling]
        if (x.dtype, x.device) != (self._level.dtype, self._level.device):
            numbers = [each.to(x) for each in numbers]
        level, swing, speed, phase, coupling = numbers
        angle = speed * (t - self._t0) + phase
        if not self._reads_x:
            return level.addcmul(swing, angle.sin()).expand(len(x), -1)
        angle = angle.addcmul(x, coupling) if coupling.ndim == 1 else angle + x @ coupling
        return level.addcmul(swing, angle.sin())

    def entries(self, x: Sequence[str]) -> list[str]:
        elapsed = f"(t - {self._t0:.15g})".replace("- -", "+ ") if self._t0 else "t"
        coupling = self._coupling if self._coupling.ndim == 2 else self._coupling.diag()
        numbers = torch.vstack([coupling, self._speed, self._phase])
        angles = products(numbers.T, [*x, elapsed, ""])
        rows = zip(self._level.tolist(), self._swing.tolist(), angles, strict=True)
        return [combination([(level, ""), (swing, f"sin({at})")]) for level, swing, at in rows]


def _drift(d: int, draw: Draw, units: Units) -> _Coefficient:
    linear = shortened(draw(d, d) / (2 * d * units.duration))
    coupling = WAVE_NUMBER * draw(d, d) / (d**0.5 * units.size)
    waves, x = _Waves(draw, coupling, DRIFT_HEIGHT * units.drift, units), names("x", d)

    def formula() -> list[str]:
        parts = zip(products(linear.T, x), waves.entries(x), strict=True)
        sums = [f"{line} + {wave}".replace("+ -", "- ") for line, wave in parts]
        return assignments(names("a", d), sums)

    return _Coefficient(lambda t, x: x @ linear.to(x) + waves(t, x), formula)


def _entrywise_diffusion(noise: str, d: int, draw: Draw, units: Units) -> _Coefficient:
    """One noise per coordinate. For general noise, its size reads the other coordinates too."""
    if noise == "general":
        coupling = draw(d, d) / d**0.5
    else:
        coupling = torch.zeros(d, dtype=torch.float64) if noise == "additive" else draw(d)
    waves = _Waves(draw, WAVE_NUMBER * coupling / units.size, NOISE_HEIGHT * units.noise, units)
    diagonal = [f"b{i + 1}_{i + 1}" for i in range(d)]
    return _Coefficient(waves, lambda: assignments(diagonal, waves.entries(names("x", d))))


def _as_matrix(entrywise: _Coefficient) -> _Coefficient:
    return _Coefficient(lambda t, x: entrywise.function(t, x).diag_embed(), entrywise.formula)


def _full_diffusion(noise: str, d: int, m: int, draw: Draw, units: Units) -> _Coefficient:
    wave_number = 0.0 if noise == "additive" else WAVE_NUMBER / (d**0.5 * units.size)
    waves = _Waves(draw, wave_number * draw(d, d * m), NOISE_HEIGHT * units.noise / m**0.5, units)
    return _Coefficient(
        lambda t, x: waves(t, x).view(-1, d, m),
        lambda: assignments(_entry_names(d, m), waves.entries(names("x", d))),
    )


def _commuting_diffusion(d: int, m: int, draw: Draw, units: Units) -> _Coefficient:
    """Diagonal fields commute, and so do their mixtures after any change of coordinates.

    Here they are diagonal in y = (z_1, z_2 - shear_2 sin z_1, ...), where x = basis z.
    """
    height = NOISE_HEIGHT / (m * units.duration) ** 0.5
    diagonal, mixture = _Waves(draw, WAVE_NUMBER * draw(d), height, units), shortened(draw(d, m))
    shear = shortened(draw(d) / 2)
    shear[0] = 0.0
    basis = shortened(units.size * (torch.eye(d, dtype=torch.float64) + draw(d, d) / (2 * d)))
    inverse = torch.linalg.inv(basis)

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        z = x @ inverse.T.to(x)
        columns = diagonal(t, z - shear.to(x) * z[:, :1].sin())[:, :, None] * mixture.to(x)
        sheared = columns + (shear.to(x) * z[:, :1].cos())[:, :, None] * columns[:, :1]
        return basis.to(x) @ sheared

    def formula() -> list[str]:
        z, y, c = (names(letter, d) for letter in "zyc")
        bent = [f"{z_i} - ({s:g})*sin(z1)" for z_i, s in zip(z, shear.tolist(), strict=True)]
        # Entry (i, j) is a combination of the diagonal fields c, and of c1 cos(z1) from the shear.
        direct = basis[:, None, :] * mixture.T
        from_shear = (basis @ shear)[:, None, None] * mixture[0, :, None]
        entries = products(torch.cat([direct, from_shear], 2).flatten(0, 1), [*c, "c1*cos(z1)"])
        return [
            *assignments(z, products(inverse, names("x", d))),
            *assignments(y, ["z1", *bent[1:]]),
            *assignments(c, diagonal.entries(y)),
            *assignments(_entry_names(d, m), entries),
        ]

    return _Coefficient(diffusion, formula)


def _entry_names(d: int, m: int) -> list[str]:
    return [name for row in names("b", d) for name in names(f"{row}_", m)]


def _correlation(m: int, draw: Draw) -> Tensor:
    """Of noises that share one factor, with loadings below 1 so that none is redundant."""
    loadings = 0.9 * draw(m)
    return shortened(loadings.outer(loadings)).fill_diagonal_(1.0)


def generic_problem(
    noise: str,
    dim: int,
    noise_dim: int,
    draw: Draw | None = None,
    *,
    entrywise: bool | None = None,
    correlated: bool = False,
    units: Units | None = None,
) -> Problem:
    """A member of the class. Without `draw` its numbers are fixed, and none is near zero.

    An `entrywise` diffusion has the shape (paths, d). By default only diagonal noise has that.
    """
    arguments.choice("noise", noise, NOISE_CLASSES)
    entrywise = noise == "diagonal" if entrywise is None else entrywise
    required = 1 if noise == "scalar" else dim if entrywise or noise == "diagonal" else noise_dim
    if noise_dim != required:
        raise InputError(f"noise_dim={noise_dim}: this {noise} noise needs noise_dim={required}.")
    # A RandomState's stream never changes between NumPy releases.
    draw = draw or drawing(np.random.RandomState((NOISE_CLASSES.index(noise), dim, noise_dim)))
    units = units or Units()

    drift = _drift(dim, draw, units)
    if entrywise:
        diffusion = _entrywise_diffusion(noise, dim, draw, units)
    elif noise == "diagonal":
        diffusion = _as_matrix(_entrywise_diffusion(noise, dim, draw, units))
    elif noise == "commutative":
        diffusion = _commuting_diffusion(dim, noise_dim, draw, units)
    else:
        diffusion = _full_diffusion(noise, dim, noise_dim, draw, units)
    x0 = shortened(units.size * draw(dim))
    correlation = _correlation(noise_dim, draw) if correlated else None

    formula = []
    if dim * dim * noise_dim <= MOST_PRINTED_TERMS:
        formula = [*drift.formula(), *diffusion.formula()]
        formula += [] if correlation is None else [f"correlation = {correlation.tolist()}"]
    return Problem(
        SDE(drift.function, diffusion.function, dim, correlation=correlation),
        x0,
        units.t0 + units.duration,
        t0=units.t0,
        name=f"generic {noise}, d = {dim}, m = {noise_dim}"
        + (", correlated" if correlated else ""),
        formula="\n".join(formula),
    )


def drawing(generator: np.random.RandomState) -> Draw:
    """Numbers of either sign that stay away from zero, so that no term is too small to test."""

    def draw(*shape: int) -> Tensor:
        return torch.from_numpy(generator.uniform(0.4, 1, shape) * generator.choice([-1, 1], shape))

    return draw
