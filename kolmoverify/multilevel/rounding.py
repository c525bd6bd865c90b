"""Run a float32 job again in float64, to measure what its rounding does to the mean."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.multilevel.payoffs import Payoff
from kolmoverify.simulation import Observed, PathFunctional, Setup


def in_float64(setup: Setup, payoff: Payoff) -> tuple[Setup, Payoff]:
    """The same job, on the same noise, with float64 states."""
    sde, x0 = setup.sde, setup.x0.double()
    coefficients = (_widened(sde.given_drift), _widened(sde.given_diffusion))
    wide = sde.with_coefficients(*coefficients).with_structure(sde.structure, x0)
    if isinstance(payoff, PathFunctional):
        payoff = replace(payoff, start=_widened(payoff.start), update=_widened(payoff.update))
    if isinstance(payoff, PathFunctional | Observed):
        payoff = replace(payoff, value=_widened(payoff.value))
    else:
        payoff = _widened(payoff)
    return replace(setup, sde=wide, x0=x0), payoff


def _widened(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function on float64 tensors. One that refuses them, as a product with a float32 matrix
    does, gets them rounded: its result is then off by a rounding, but no step is lost."""
    takes_float64 = True

    @functools.wraps(function, assigned=(), updated=())
    def widened(*given: Any, **named: Any) -> Any:
        nonlocal takes_float64
        if takes_float64:
            try:
                return _as(torch.float64, function(*given, **named))
            except RuntimeError:
                takes_float64 = False
        return _as(torch.float64, function(*_as(torch.float32, given), **named))

    return widened


def _as(dtype: torch.dtype, tree: Any) -> Any:
    """t and h have no axes, and are float64 in every job."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.ndim and tensor.is_floating_point() else tensor

    return trees.map_tensors(convert, tree)
