"""The mean-square stability region, on the test equation dX = lambda X dt + mu X dW."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing.exact import sparse_grids
from kolmoverify.auditing.exact.nodes import Columns, noise_at
from kolmoverify.evidence import Basis, Finding, Plot, Role, Series
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, containing
from kolmoverify.simulation import Setup, scalar

# Taming and truncation act on large states only, so X and the coordinate for lambda are small.
SMALL, LAMBDA_UNIT = 2.0**-20, 2.0**-40
STABLE = 1 + 1e-9  # the largest growth of E X^2 in a step, with room for rounding
FARTHEST = 1e8  # -lambda h. An explicit method of s stages is unstable beyond 2 s^2
SCANNED = -np.geomspace(1e-3, FARTHEST, 2048)
REFINED_POINTS = 512
SETTLED = 1e-3  # change of the growth factor over the last decade
LEAST_REACH, MARGIN = 6.0, 1.25  # of the plot, in -lambda h and past the boundary
COLUMNS, ROWS, HEIGHT = 120, 25, 2 / 3  # of the plot; its height is a share of its reach


class Growth:
    """The factor by which one step of size 1 multiplies E X^2.

    Lambda is a second coordinate, so that one call of the step serves all its values.
    """

    def __init__(self, scheme: Scheme) -> None:
        self._one_noise = scheme.covers(containing("scalar"))
        mu = 0.0 if scheme.classes == ("additive",) else 1.0
        sde = SDE(self._drift, functools.partial(self._diffusion, mu), 2)
        setup = Setup.of(sde, [SMALL, -LAMBDA_UNIT], T=1.0)
        self._stepper = setup.stepper(scheme, compile=False)
        rule = sparse_grids.rule(Columns.of(self._stepper.inputs, 1), dense=False)
        self._weights, m = rule.weights[-1], setup.sde.structure.noise_dim
        unit = rule.nodes.unit_steps[0]
        self._inputs = {name: _first_noise_only(unit[name], m) for name in self._stepper.inputs}

    def __call__(self, drifts: np.ndarray, noise: float = 0.0) -> np.ndarray:
        """For each lambda h, at mu^2 h = `noise`. It is inf where the step fails."""
        weights = self._weights if noise else np.ones(1)  # without noise, all nodes are alike
        inputs = {
            name: value[: len(weights)].repeat_interleave(len(drifts), 0)
            for name, value in self._inputs.items()
        }
        starts = np.column_stack([np.full(len(drifts), SMALL), drifts * LAMBDA_UNIT])
        x = torch.from_numpy(starts).repeat(len(weights), 1)
        diffusion = functools.partial(self._diffusion, noise**0.5)
        sde = self._stepper.sde.with_coefficients(self._drift, diffusion)
        moved = self._stepper.scheme(sde, scalar(0.0), x, scalar(1.0), noise_at(inputs, 1.0))
        squares = (moved.detach()[:, 0] / SMALL).square().view(len(weights), -1)
        return (torch.from_numpy(weights) @ squares).nan_to_num(math.inf, math.inf).numpy()

    def _drift(self, t: Tensor, x: Tensor) -> Tensor:
        return torch.stack([x[:, 1] / LAMBDA_UNIT * x[:, 0], torch.zeros_like(x[:, 1])], dim=1)

    def _diffusion(self, mu: float, t: Tensor, x: Tensor) -> Tensor:
        entries = torch.stack([mu * x[:, 0], torch.zeros_like(x[:, 1])], dim=1)
        return entries[:, :, None] if self._one_noise else entries


def mean_square_stability(scheme: Scheme) -> Finding:
    def note(reason: str, share: float | None = None, plots: tuple[Plot, ...] = ()) -> Finding:
        name, statement = "stability", "Mean-square stability"
        return Finding(name, statement, None, reason, Role.NOTE, Basis.EXACT, share, plots=plots)

    if scheme.init is not None:
        return note("Not computed: one step says nothing about a scheme that carries state.")
    growth = Growth(scheme)
    boundary = real_boundary(growth)
    reason = _without_noise(growth, boundary)
    if scheme.classes == ("additive",):
        return note(f"{reason} Additive noise does not change that.")
    reach = LEAST_REACH if boundary is None else max(LEAST_REACH, -MARGIN * boundary)
    drifts = np.linspace(-reach, 0, COLUMNS, endpoint=False)
    noises = np.linspace(0, HEIGHT * reach, ROWS)
    factors = np.array([growth(drifts, noise) for noise in noises])
    should_be_stable = 2 * drifts + noises[:, None] < 0
    share = float((factors <= STABLE)[should_be_stable].mean())
    reason += f" It is stable on {share:.0%} of the plotted region where the equation is."
    return note(reason, share, (_plot(drifts, noises, factors),))


def real_boundary(growth: Growth) -> float | None:
    """The lambda h below 0 where it first turns unstable without noise, if there is one."""
    unstable = np.flatnonzero(growth(SCANNED) > STABLE)
    if len(unstable) == 0:
        return None
    if unstable[0] == 0:
        return 0.0
    between = np.linspace(SCANNED[unstable[0] - 1], SCANNED[unstable[0]], REFINED_POINTS)
    return float(between[np.argmax(growth(between) > STABLE)])


def _without_noise(growth: Growth, boundary: float | None) -> str:
    if boundary is not None:
        return f"Without noise it is stable down to lambda h = {boundary:.4g}."
    before, last = np.sqrt(growth(np.array([-FARTHEST / 10, -FARTHEST])))
    tried = f"Without noise it is stable down to lambda h = {-FARTHEST:g}, the lowest tried"
    if abs(last - before) > SETTLED:
        return f"{tried}."
    return (
        f"{tried}. There a step's factor has settled at {last:.2f}, so the interval is unbounded."
    )


def _first_noise_only(value: Tensor, m: int) -> Tensor:
    return torch.nn.functional.pad(value, (0, m - 1) * (value.ndim - 1))


def _plot(drifts: np.ndarray, noises: np.ndarray, factors: np.ndarray) -> Plot:
    """The region is drawn up to where the growth factor first crosses 1."""
    heights = []
    for column in np.nan_to_num(factors.T):
        first = int(np.argmax(column >= 1)) if (column >= 1).any() else len(column)
        crossing = slice(max(0, first - 1), first + 1)
        heights.append(np.interp(1.0, column[crossing], noises[crossing]))
    region = Series(
        "the scheme is stable",
        tuple(drifts),
        tuple(heights),
        tuple(0 * drifts),
        tuple(heights),
        style="region",
    )
    edge = Series(
        "the equation is stable to the left", (0, -noises[-1] / 2), (0, noises[-1]), style="guide"
    )
    return Plot("Mean-square stability on dX = λX dt + μX dW", "λh", "μ²h", (region, edge), log="")
