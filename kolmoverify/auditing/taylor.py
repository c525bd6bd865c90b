"""The Itô-Taylor expansion of the true solution at a few points, and the moments that it implies.

With L^j f = (Df) b_j and L^0 f = f_t + (Df) a + sum_j D^2 f (b_j, b_j) / 2, the coefficient of
I_(j, ..., k) is L^j ... applied to b_k, where b_0 = a.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify.noise import Increments
from kolmoverify.sde import SDE, linearize
from kolmoverify.simulation import scalar


class NotSmooth(Exception):
    """The coefficients have no derivatives that can be trusted here."""


class Term(NamedTuple):
    """coefficient (points, d) times an integral of size h^(halves / 2), given at h = 1."""

    name: str
    halves: int
    coefficient: np.ndarray
    integral: np.ndarray


@dataclass(frozen=True)
class Expansion:
    """Arrays have the axes (point, coordinate, ...). The last noise index is 0 for the drift and
    j for b_j, so `fields` is (P, d, 1 + m) and `jacobian` is (P, d, 1 + m, d)."""

    fields: np.ndarray
    in_time: np.ndarray
    jacobian: np.ndarray
    hessian: np.ndarray

    @classmethod
    def at(cls, sde: SDE, t: float, x: Tensor, span: float) -> "Expansion":
        def fields(y: Tensor, time: float = t) -> Tensor:
            at = scalar(time)
            return torch.cat([sde.drift(at, y)[:, :, None], sde.diffusion(at, y)], dim=2)

        points, d = x.shape
        units = torch.eye(d, dtype=x.dtype)
        copies, first = (
            x.repeat_interleave(d * d, 0),
            units.repeat_interleave(d, 0).repeat(points, 1),
        )
        try:
            slopes, curve = linearize(lambda y: linearize(fields, y)[1](first), copies)
            curvatures = curve(units.repeat(points * d, 1))
        except RuntimeError as error:
            raise NotSmooth("autograd cannot follow the coefficients") from error
        shape = (points, d, d, d, -1)
        expansion = cls(
            fields(x).detach().numpy(),
            # By differences, since math.sin(t) and the like hide t from autograd.
            _difference(lambda step: fields(x, t + step), span / 1024),
            slopes.view(shape)[:, :, 0].permute(0, 2, 3, 1).numpy(),
            curvatures.view(shape).permute(0, 3, 4, 1, 2).numpy(),
        )
        direction = (x.abs() + (x == 0)) * (1 + torch.arange(d) / 7)
        found = np.einsum("pijk,pk->pij", expansion.jacobian, direction.numpy())
        expected = _difference(lambda step: fields(x + step * direction), 1e-4)
        finer = _difference(lambda step: fields(x, t + step), span / 2048)
        size = (
            np.abs(expansion.fields).max(0) + np.abs(expected).max(0) + np.abs(finer).max(0) * span
        )
        if not (
            np.abs(found - expected) + np.abs(finer - expansion.in_time) * span <= 1e-6 * size
        ).all():
            raise NotSmooth("the derivatives of the coefficients disagree with their differences")
        if not np.isfinite(expansion.hessian).all():
            raise NotSmooth("the coefficients have no second derivatives")
        return expansion

    @property
    def a(self) -> np.ndarray:
        return self.fields[..., 0]

    @property
    def b(self) -> np.ndarray:
        return self.fields[..., 1:]

    @property
    def along_noise(self) -> np.ndarray:
        """[..., j - 1, k] is L^j b_k, with b_0 = a."""
        return np.einsum("pikn,pnj->pijk", self.jacobian, self.b)

    @property
    def along_time(self) -> np.ndarray:
        """[..., k] is L^0 b_k."""
        second = np.einsum("piknr,pnj,prj->pik", self.hessian, self.b, self.b)
        return self.in_time + np.einsum("pikn,pn->pik", self.jacobian, self.a) + second / 2

    @property
    def double(self) -> np.ndarray:
        """[..., j, k] is the coefficient of I_(j+1, k+1)."""
        return self.along_noise[..., 1:]

    @property
    def triple(self) -> np.ndarray:
        curved = np.einsum("pilnr,pnj,prk->pijkl", self.hessian[:, :, 1:], self.b, self.b)
        return curved + np.einsum("piln,pnjk->pijkl", self.jacobian[:, :, 1:], self.double)

    def terms(self, unit: Increments) -> Iterator[Term]:
        """Up to size h^(3/2), for the inputs of a step of size 1. The triple integrals are summed
        over the orders of their indices, which is exact only where the noise commutes."""
        W, H, A = (unit[name].numpy() for name in ("dW", "H", "A"))
        noises = range(W.shape[1])
        yield Term("h", 2, self.a, np.ones(len(W)))
        for j in noises:
            yield Term(f"dW_{j + 1}", 1, self.b[..., j], W[:, j])
            yield Term(f"I_({j + 1},0)", 3, self.along_noise[..., j, 0], W[:, j] / 2 + H[:, j])
            yield Term(f"I_(0,{j + 1})", 3, self.along_time[..., j + 1], W[:, j] / 2 - H[:, j])
        double, triple = self.double, self.triple
        for j, k in itertools.product(noises, repeat=2):
            integral = (W[:, j] * W[:, k] - (j == k)) / 2 + A[:, j, k]
            yield Term(f"I_({j + 1},{k + 1})", 2, double[..., j, k], integral)
        for j, k, n in itertools.combinations_with_replacement(noises, 3):
            hermite = (
                W[:, j] * W[:, k] * W[:, n]
                - (j == k) * W[:, n]
                - (j == n) * W[:, k]
                - (k == n) * W[:, j]
            )
            orders = len(set(itertools.permutations((j, k, n))))
            yield Term(
                f"I_({j + 1},{k + 1},{n + 1})", 3, triple[..., j, k, n], hermite * orders / 6
            )

    def moments(self, directions: np.ndarray) -> np.ndarray:
        """[k - 1, n - 1] is the coefficient of h^k in E (u . increment)^n, for k <= 2 and n <= 5.

        `directions` is (count, d), and the remaining axes are (point, direction).
        """

        def project(array: np.ndarray) -> np.ndarray:
            return np.einsum("ui,pi...->pu...", directions, array)

        a, b, double, in_time = map(project, (self.a, self.b, self.double, self.along_time))
        mixed = project(self.along_noise[..., 0]) + in_time[..., 1:]
        variance, zero = (b * b).sum(-1), np.zeros_like(a)
        second = a * a + (double * double).sum((-1, -2)) / 2 + (b * mixed).sum(-1)
        third = 3 * a * variance + 3 * np.einsum("puj,puk,pujk->pu", b, b, double)
        return np.array(
            [
                [a, variance, zero, zero, zero],
                [in_time[..., 0] / 2, second, third, 3 * variance**2, zero],
            ]
        )


def _difference(function: Callable[[float], Tensor], step: float) -> np.ndarray:
    """The derivative at 0, to fourth order."""
    near, far = function(step) - function(-step), function(2 * step) - function(-2 * step)
    return ((8 * near - far) / (12 * step)).detach().numpy()
