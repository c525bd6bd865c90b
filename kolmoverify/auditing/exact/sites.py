"""Where a step is read: times and states from all along a problem, each with its own units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kolmoverify.sde import SDE
from kolmoverify.simulation import Setup, scalar

WALK_STEPS = 8
FAR_OUT = 2.0  # times the noise, on the last path of a regular problem
# In units of time, and of one move. It is uneven, so that no fast wave passes for a slow one.
STENCIL = np.array([-3.0, -2.17, -0.89, 0.0, 1.23, 2.05, 3.0]) / 16
FASTEST = 3.0  # radians per unit, of any wave in the coefficients
MOST_SHRINKINGS = 12
REST = 1e-14  # of the state: a smaller move is only rounding in the coefficients


@dataclass(frozen=True, eq=False)
class Site:
    """A time and a few states (points, d). In a step of `time_unit`, each coordinate moves by at
    most its `space_unit`, and the coefficients vary smoothly."""

    t: float
    x: Tensor
    time_unit: float
    space_unit: np.ndarray

    def unit(self, halves: int, power: int = 1) -> np.ndarray:
        """By coordinate, of the coefficient of h^(halves / 2) in this power of the move."""
        return self.space_unit**power / self.time_unit ** (halves / 2)


def visits(
    setup: Setup, count: int, points: int, generator: np.random.Generator, *, is_regular: bool
) -> Iterator[tuple[float, Tensor]]:
    """A drawn time in each of `count` equal parts of the problem, with the states of some paths.

    Of more than two, the first and the last lie in the outer quarter of their parts.
    """
    sde, span = setup.sde, setup.T - setup.t0
    within_part = generator.uniform(0.05, 0.95, count)
    if count > 2:
        within_part[0] /= 4
        within_part[-1] = 1 - within_part[-1] / 4
    loudness = torch.ones(points, 1, dtype=torch.float64)
    if is_regular:
        loudness[-1] = FAR_OUT
    t, x = setup.t0, setup.x0.expand(points, -1)
    for stop in setup.t0 + span * (np.arange(count) + within_part) / count:
        steps = math.ceil(WALK_STEPS * (stop - t) / span)
        h = (stop - t) / steps
        for k in range(steps):
            normals = generator.standard_normal((points, sde.structure.noise_dim))
            dW = loudness * torch.from_numpy(normals) * h**0.5
            x = _walk(sde, scalar(t + k * h), x, h, dW, is_regular=is_regular)
        t = float(stop)
        yield t, x


def _walk(sde: SDE, t: Tensor, x: Tensor, h: float, dW: Tensor, *, is_regular: bool) -> Tensor:
    """A crude step that stays finite on stiff equations, and inside the equation's domain."""
    move, shake = sde.given_drift(t, x) * h, sde.diffuse(t, x, dW)
    change = sde.given_drift(t, x + move) * h - move
    stiffness = (change.norm(dim=1, keepdim=True) / move.norm(dim=1, keepdim=True)).nan_to_num(0.0)
    moved = (x + (move + shake) / (1 + stiffness)).detach()
    if is_regular:
        return moved.where(moved.isfinite(), x)
    # A scheme owes nothing outside the domain, which often ends at zero or where the noise does.
    moved = moved.where(moved * x >= 0, x)
    next_shake = sde.diffuse(t, moved, dW)
    is_outside = ~(next_shake + sde.given_drift(t, moved)).isfinite()
    is_outside |= (next_shake == 0) & (shake != 0)
    return x.where(is_outside.any(1, keepdim=True), moved)


def site_at(
    setup: Setup, dates: Sequence[float], t: float, x: Tensor, generator: np.random.Generator
) -> Site | None:
    """With the largest unit of time that suits and keeps clear of the dates, or None if the
    coefficients are rough here."""
    sde = setup.sde
    edges = np.array([setup.t0, *dates, setup.T])
    after = np.clip(np.searchsorted(edges, t), 1, len(edges) - 1)
    # Steps reach less than half a unit ahead, and the stencil less than a quarter back.
    room = min(2 * (edges[after] - t), 4 * (t - edges[after - 1]), setup.T - setup.t0)
    if room <= 0:
        return None
    # A power of two that t is nearly a multiple of, so that t + h is exact.
    time_unit = 2.0 ** math.floor(math.log2(room))
    for _ in range(MOST_SHRINKINGS):
        grain = time_unit / 2**10
        rounded = round(t / grain) * grain
        space_unit, excess = _variation(sde, rounded, x, time_unit, generator)
        if excess <= 1:
            return Site(rounded, x, time_unit, space_unit)
        time_unit /= 2.0 ** math.ceil(math.log2(min(excess, 16.0)))
    return None


def _variation(
    sde: SDE, t: float, x: Tensor, time_unit: float, generator: np.random.Generator
) -> tuple[np.ndarray, float]:
    """The moves in one unit of time, and about how many times too long that unit is."""
    points, d = x.shape
    at = scalar(t)
    drift, variance = sde.given_drift(at, x).detach(), sde.variance_rate(at, x).detach()
    moves = (drift.abs() * time_unit + (variance * time_unit).sqrt()).amax(0)
    dW = torch.from_numpy(generator.choice([-1.0, 1.0], sde.structure.noise_dim)) * time_unit**0.5
    direction = moves * torch.from_numpy(generator.choice([-1.0, 1.0], d))

    def fields(offset: float) -> Tensor:
        """Drift and noise, off in time alone and then in space too: (2, 2 points, d)."""
        at, y = scalar(t + offset * time_unit), torch.cat([x, x + offset * direction])
        shake = sde.diffuse(at, y, dW.expand(2 * points, -1))
        return torch.stack([sde.given_drift(at, y) * time_unit, shake]).detach()

    values = torch.stack([fields(offset) for offset in STENCIL]).numpy()
    if not np.isfinite(values).all():
        return moves.numpy(), math.inf
    # A coordinate at rest here still has a unit: what its neighbours make it move.
    unit = np.maximum(moves.numpy(), np.abs(values[:, 0]).max((0, 1)))
    unit = np.where(unit > 0, unit, np.abs(values[:, 1]).max((0, 1)))
    is_moving = unit > REST * x.abs().amax().item()
    unit = np.where(is_moving, unit, np.maximum(1.0, x.abs().amax(0).numpy()))

    polynomial = np.linalg.solve(
        np.vander(STENCIL, increasing=True), (values / unit).reshape(len(STENCIL), -1)
    )

    def rate(order: int) -> float:
        """The frequency of a wave of height 1 that has this derivative."""
        return float(math.factorial(order) * np.abs(polynomial[order]).max()) ** (1 / order)

    # The highest derivatives show a fast wave even if it is low.
    return unit, max(rate(1), rate(len(STENCIL) - 2), rate(len(STENCIL) - 1)) / FASTEST
