"""Directional derivatives of functions that treat each path on its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from kolmoverify import private_torch

Map = Callable[[Tensor], Tensor]


def linearize(function: Map, x: Tensor) -> tuple[Tensor, Map]:
    """function(x), and the map from a direction to the derivative along it.

    This transposes the backward pass. `torch.func.jvp` gives the same, but it takes a second to
    load and is several times slower per call.
    """
    if private_torch.may_be_transformed():
        value, backward = torch.func.vjp(function, x)[:2]
        forward = torch.func.vjp(backward, value)[1]
        return value, lambda direction: forward((direction,))[0]

    tracked = x.requires_grad
    with torch.enable_grad():
        point = x.view_as(x) if tracked else x.detach().requires_grad_()
        value = function(point)
        weights = torch.zeros_like(value, requires_grad=True)
        pulled = _gradient((value * weights).sum(), point, create_graph=True)

    def derivative(direction: Tensor) -> Tensor:
        with torch.enable_grad():
            return _gradient((pulled * direction).sum(), weights, create_graph=tracked)

    return (value if tracked else value.detach()), derivative


def _gradient(total: Tensor, variable: Tensor, *, create_graph: bool) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(variable)
    return torch.autograd.grad(
        total, variable, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def jacobian(function: Map, x: Tensor) -> tuple[Tensor, Tensor]:
    """function(x) of shape (paths, n), and its derivatives (paths, n, d), as constants."""
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        value = function(point)
        rows = [_gradient(entry.sum(), point, create_graph=False) for entry in value.unbind(1)]
    return (value if x.requires_grad else value.detach()), torch.stack(rows, dim=1)
