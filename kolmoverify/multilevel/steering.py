"""Schemes that run on a changed Brownian path: mirrored, or scaled and shifted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify.noise import INPUTS, Noise, wedge
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE
from kolmoverify.simulation.numpy_steps import on_tensors


class Steering(NamedTuple):
    """The state of a steered scheme. Each path's noise is multiplied by `scale`, (paths, 1), and
    gets the drift `rates` on each piece of time, (paths, pieces, m). `totals` sums what results
    over each piece, and `inner` is the state of the scheme itself."""

    scale: Tensor
    rates: Tensor
    totals: Tensor
    inner: Any


def mirrored(scheme: Scheme) -> Scheme:
    """The scheme on the reflected path."""
    scheme = _on_tensors(scheme)

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
        inputs = {name: INPUTS[name].mirrored(value) for name, value in vars(noise).items()}
        return scheme(sde, t, x, h, Noise(**inputs), *state)

    return replace(scheme, step=step)


def steered(scheme: Scheme, edges: Sequence[float]) -> Scheme:
    """The scheme on the path that its `Steering` makes, which at the start changes nothing.

    `edges` are the times between the pieces, with both ends. The areas are exact for steps that
    lie within one piece.
    """
    scheme = _on_tensors(scheme)
    times = torch.tensor(edges, dtype=torch.float64, device="cpu")
    opens, closes = times[:-1], times[1:]

    def init(sde: SDE, t: Tensor, x: Tensor) -> Steering:
        zeros = x.new_zeros(len(x), len(opens), sde.structure.noise_dim)
        inner = () if scheme.init is None else scheme.init(sde, t, x)
        return Steering(x.new_ones(len(x), 1), zeros, zeros.clone(), inner)

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, state: Steering) -> Any:
        overlaps = (torch.minimum(closes.to(t) - t, h) - (opens.to(t) - t).relu()).relu()
        shares = (overlaps / h).to(x)[:, None]
        shift = (state.rates * shares).sum(1) * h
        changed = _changed(noise, state.scale, shift)
        if scheme.init is None:
            moved, inner = scheme(sde, t, x, h, changed), state.inner
        else:
            moved, inner = scheme(sde, t, x, h, changed, state.inner)
        totals = torch.addcmul(state.totals, shares, changed.dW[:, None])
        return moved, Steering(state.scale, state.rates, totals, inner)

    needs = (*scheme.needs, "H") if "A" in scheme.needs else scheme.needs
    return replace(scheme, step=step, init=init, needs=tuple(dict.fromkeys(needs)))


def _changed(noise: Noise, scale: Tensor, shift: Tensor) -> Noise:
    """The inputs of the path scale * W + a straight line that rises by `shift` over the step."""
    inputs = {
        name: value * scale[:, :, None] ** 2 if INPUTS[name].is_square else value * scale
        for name, value in vars(noise).items()
    }
    inputs["dW"] = inputs["dW"] + shift
    if "A" in inputs:
        # A straight line leaves the bridge, and so H, as it is. The area holds wedge(H, dW).
        inputs["A"] = inputs["A"] + wedge(inputs["H"], shift)
    return Noise(**inputs)


def _on_tensors(scheme: Scheme) -> Scheme:
    return on_tensors(scheme) if scheme.array == "numpy" else scheme
