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
    if _needs_transforms():
        value, backward = _pullback(function, x)
        return value, _pullback(backward, value)[1]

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


def differences(function: Map, x: Tensor) -> tuple[Tensor, Map]:
    """`linearize` by central differences, right to about two thirds of the digits.

    The direction must be of the size by which x moves, since it sets the step where x is zero.
    """
    value = function(x)

    def derivative(direction: Tensor) -> Tensor:
        reach = (x / direction).abs().nan_to_num(torch.inf, torch.inf).amin(1, keepdim=True)
        step = torch.finfo(x.dtype).eps ** (1 / 3) * (1 + reach.nan_to_num(posinf=0.0)).detach()
        change = function(x + step * direction) - function(x - step * direction)
        return change / (2 * step).view(-1, *[1] * (value.ndim - 1))

    return value, derivative


def jacobian(function: Map, x: Tensor) -> tuple[Tensor, Tensor]:
    """function(x) of shape (paths, n), and its derivatives (paths, n, d), as constants."""
    if _needs_transforms():
        value, backward = _pullback(function, x)
        units = torch.eye(value.shape[1], dtype=value.dtype, device=value.device)
        return value, torch.stack([backward(unit.expand_as(value)) for unit in units], 1).detach()
    with torch.enable_grad():
        point = x.detach().requires_grad_()
        value = function(point)
        rows = [_gradient(entry.sum(), point, create_graph=False) for entry in value.unbind(1)]
    return (value if x.requires_grad else value.detach()), torch.stack(rows, dim=1)


def _needs_transforms() -> bool:
    """Plain autograd fails inside a transform, and records nothing in inference mode."""
    return private_torch.may_be_transformed() or torch.is_inference_mode_enabled()


def _pullback(function: Map, x: Tensor) -> tuple[Tensor, Map]:
    """function(x), and the map from weights on it to the gradient of their sum."""
    keeps_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(keeps_graph):
        value, backward = torch.func.vjp(function, x)[:2]

    def pulled(weights: Tensor) -> Tensor:
        keeps_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(keeps_graph):
            return backward(weights)[0]

    return value, pulled


def _gradient(total: Tensor, variable: Tensor, *, create_graph: bool) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(variable)
    return torch.autograd.grad(
        total, variable, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]
