"""Equations of each noise class with no accidental structure.

Every coefficient is nonlinear, depends on time, and has a Jacobian that is not symmetric. All
are smooth with bounded derivatives, so the order theorems apply.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.problems.problem import Problem
from kolmoverify.sde import NOISE_CLASSES, SDE

Draw = Callable[..., Tensor]
"""(*shape) -> float64 numbers in [-1, 1]."""
Field = Callable[[Tensor, Tensor], Tensor]


def _waves(draw: Draw, coupling: Tensor, height: float) -> Field:
    """Entry k is c_k + s_k sin(x . coupling[:, k] + w_k t + phi_k)."""
    level, swing, speed, phase = draw(4, coupling.shape[1])

    def field(t: Tensor, x: Tensor) -> Tensor:
        angle = x @ coupling.to(x) + speed.to(x) * t + (3 * phase).to(x)
        return (height * level).to(x) + (height * swing).to(x) * angle.sin()

    return field


def _diffusion(noise: str, d: int, m: int, draw: Draw) -> Field:
    if noise == "diagonal":
        return _waves(draw, torch.diag(1.5 * draw(d)), 0.7)
    height = 0.7 / m**0.5
    if noise != "commutative":
        entries = _waves(
            draw, draw(d, d * m) * (0.0 if noise == "additive" else 1.5 / d**0.5), height
        )
        return lambda t, x: entries(t, x).view(-1, d, m)
    # Diagonal fields commute, and so do their mixtures after any change of coordinates.
    # Here y = (x_1, x_2 - shear_2 sin x_1, ...), up to a linear map.
    diagonal, mixture = _waves(draw, torch.diag(1.5 * draw(d)), height), draw(d, m)
    shear = 0.5 * draw(d) * (torch.arange(d) > 0)
    basis = torch.eye(d, dtype=torch.float64) + draw(d, d) / (2 * d)
    inverse = torch.linalg.inv(basis)

    def diffusion(t: Tensor, x: Tensor) -> Tensor:
        z = x @ inverse.T.to(x)
        columns = diagonal(t, z - shear.to(x) * z[:, :1].sin())[:, :, None] * mixture.to(x)
        sheared = columns + (shear.to(x) * z[:, :1].cos())[:, :, None] * columns[:, :1]
        return basis.to(x) @ sheared

    return diffusion


def generic_problem(noise: str, dim: int, noise_dim: int, draw: Draw | None = None) -> Problem:
    """A member of the class. Without `draw` its numbers are fixed, and none is near zero."""
    arguments.choice("noise", noise, NOISE_CLASSES)
    required = {"scalar": 1, "diagonal": dim}.get(noise, noise_dim)
    if noise_dim != required:
        raise InputError(f"noise_dim={noise_dim}: {noise} noise needs noise_dim={required}.")
    draw = draw or _fixed_numbers(NOISE_CLASSES.index(noise), dim, noise_dim)
    linear, waves = draw(dim, dim) / (2 * dim), _waves(draw, 1.5 * draw(dim, dim) / dim**0.5, 0.8)
    sde = SDE(
        lambda t, x: x @ linear.to(x) + waves(t, x), _diffusion(noise, dim, noise_dim, draw), dim
    )
    return Problem(sde, draw(dim), name=f"generic {noise}, d = {dim}, m = {noise_dim}")


def _fixed_numbers(*seed: int) -> Draw:
    generator = np.random.RandomState(seed)  # its stream never changes between NumPy releases

    def draw(*shape: int) -> Tensor:
        return torch.from_numpy(generator.uniform(0.4, 1, shape) * generator.choice([-1, 1], shape))

    return draw
