"""The mean-square stability region, on the test equation dX = lambda X dt + mu X dW."""

import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing import quadrature
from kolmoverify.evidence import Basis, Finding, Plot, Role, Series
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE, containing
from kolmoverify.simulation import Setup, scalar

DRIFTS = np.linspace(-6, 0, 121)[:-1]  # lambda h
NOISES = np.linspace(0, 4, 25)  # mu^2 h
SMALL = 2.0**-20  # taming and truncation act on large states only


def _test_equation(one_noise: bool) -> SDE:
    """Lambda is a coordinate and mu is read off the clock, so one equation serves all."""

    def drift(t: Tensor, x: Tensor) -> Tensor:
        return torch.stack([x[:, 1] * x[:, 0], torch.zeros_like(x[:, 1])], dim=1)

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        mu = ((t.detach() / 4).floor() * NOISES[1]).sqrt()
        entries = torch.stack([mu * x[:, 0], torch.zeros_like(x[:, 1])], dim=1)
        return entries[:, :, None] if one_noise else entries

    return SDE(drift, diffusion, 2)


def mean_square_stability(scheme: Scheme) -> Finding:
    name, statement = "stability", "Mean-square stability"
    if scheme.init is not None:
        reason = "Not computed: one step says nothing about a scheme that carries state."
        return Finding(name, statement, None, reason, Role.NOTE, Basis.EXACT)
    sde = _test_equation(one_noise=scheme.covers(containing("scalar")))
    noises = NOISES[:1] if scheme.classes == ("additive",) else NOISES
    setup = Setup.of(sde, [SMALL, -1.0], T=4 * len(noises) - 1)
    stepper = setup.stepper(scheme, compile=False)
    nodes, weights = quadrature.rule(stepper.inputs, 1, dense=False)
    m = setup.sde.structure.noise_dim
    drawn = {name: _first_noise_only(value, m) for name, value in nodes.increments(1.0).items()}
    inputs = {name: drawn[name].repeat_interleave(len(DRIFTS), 0) for name in stepper.inputs}
    x = torch.tensor([[SMALL, drift] for drift in DRIFTS]).repeat(len(nodes.values), 1)
    growth = []
    for number in range(len(noises)):
        moved = stepper.step(scalar(4 * number + 1), scalar(1.0), stepper.start(x), inputs).x
        growth.append(
            weights[-1] @ (moved.detach()[:, 0] / SMALL).view(-1, len(DRIFTS)).numpy() ** 2
        )
    stable = np.array(growth) <= 1 + 1e-9
    without_noise = DRIFTS[~stable[0]].max(initial=-np.inf) + DRIFTS[1] - DRIFTS[0]
    reach = (
        f"down to lambda h = {without_noise:.3g}"
        if np.isfinite(without_noise)
        else "for all lambda h tried"
    )
    reason = f"Without noise it is stable {reach}."
    if len(noises) == 1:
        return Finding(
            name,
            statement,
            None,
            f"{reason} Additive noise does not change that.",
            Role.NOTE,
            Basis.EXACT,
        )
    should = 2 * DRIFTS + noises[:, None] < 0
    share = float((stable & should).sum() / should.sum())
    reason += f" It is stable on {share:.0%} of the plotted region where the equation is."
    return Finding(
        name,
        statement,
        None,
        reason,
        Role.NOTE,
        Basis.EXACT,
        share,
        plots=(_plot(np.array(growth)),),
    )


def _first_noise_only(value: Tensor, m: int) -> Tensor:
    return torch.nn.functional.pad(value, (0, m - 1) * (value.ndim - 1))


def _plot(growth: np.ndarray) -> Plot:
    """The region is drawn up to where the growth factor first crosses 1."""
    heights = []
    for column in np.nan_to_num(growth.T, nan=1e9):
        first = int(np.argmax(column >= 1)) if (column >= 1).any() else len(column)
        crossing = slice(max(0, first - 1), first + 1)
        heights.append(np.interp(1.0, column[crossing], NOISES[crossing]))
    region = Series(
        "the scheme is stable",
        tuple(DRIFTS),
        tuple(heights),
        tuple(0 * DRIFTS),
        tuple(heights),
        style="region",
    )
    edge = Series(
        "the equation is stable to the left", (0, -NOISES[-1] / 2), (0, NOISES[-1]), style="guide"
    )
    return Plot("Mean-square stability on dX = λX dt + μX dW", "λh", "μ²h", (region, edge), log="")
