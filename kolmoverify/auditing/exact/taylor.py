"""The Itô-Taylor expansion of the true solution at a site, and the moments that it implies.

With L^j f = (Df) b_j and L^0 f = f_t + (Df) a + sum_j D^2 f (b_j, b_j) / 2, the coefficient of
I_(j, ..., k) is L^j ... applied to b_k, where b_0 = a. Everything is in the site's units.

Derivatives are differences along single directions. So they work in any dimension and on
coefficients that autograd cannot follow, and they share no code with a scheme's own.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing.exact.sites import Site
from kolmoverify.noise import Increments
from kolmoverify.sde import SDE
from kolmoverify.simulation import scalar

OFFSETS = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
HIGHEST_WEAK = 2.0
MOST_ENTRIES = 10**7  # of all L^j b_k at one state
CHUNK = 2**20  # numbers that one call of a coefficient returns

Field = Callable[..., Tensor]
"""(t, x, *weights) -> (rows, d, ...)."""


def highest_orders(sde: SDE) -> dict[str, float]:
    """The strong and weak orders whose terms are known, and fit in memory."""
    classes, m = sde.structure.classes, sde.structure.noise_dim
    commutes = "commutative" in classes
    if "additive" in classes or "diagonal" in classes or sde.dim * m * m <= MOST_ENTRIES:
        return {"strong": 1.5 if commutes else 1.0, "weak": HIGHEST_WEAK}
    return {"strong": 1.0 if commutes else 0.5, "weak": 1.0}


def project(array: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """Appends these mixes (count, d) of the coordinates to the last axis."""
    return np.concatenate([array, array @ mixes.T], axis=-1)


class Expansion:
    """Arrays end in the axes (point, coordinate), and any noise indices come before those.

    `spacing` is that of the differences. Two expansions with different ones show their error.
    """

    def __init__(self, sde: SDE, site: Site, spacing: float) -> None:
        self._sde, self._site, self._spacing = sde.in_calculus("ito"), site, spacing
        self._is_additive = "additive" in sde.structure.classes
        self._is_diagonal = "diagonal" in sde.structure.classes
        self._commutes = "commutative" in sde.structure.classes
        self._m = sde.structure.noise_dim

    @functools.cached_property
    def a(self) -> np.ndarray:
        return self._at(self._drift)[0]

    @functools.cached_property
    def b(self) -> np.ndarray:
        """[j] is b_j."""
        return np.moveaxis(self._at(self._matrix)[0], -1, 0)

    @functools.cached_property
    def correction(self) -> np.ndarray:
        """Half the sum of L^j b_j: the Itô drift less the Stratonovich drift."""
        if self._is_additive:
            return np.zeros_like(self.a)
        if self._is_diagonal:
            return self._own_derivatives[0] / 2
        return self._along(self._shake, self.b, np.eye(self._m))[0].sum(0) / 2

    @functools.cached_property
    def drift_in_time(self) -> np.ndarray:
        return self._in_time(self._drift)

    def term(self, halves: int, path: Increments, duration: float) -> np.ndarray:
        """The part of size h^(halves / 2) of the solution's move, (nodes, points, d).

        `path` has dW, H and, unless the noise commutes, A, for a step of this `duration`. The
        triple integrals are summed over the orders of their indices, so they need it to commute.
        """
        W, H = path["dW"].numpy(), path["H"].numpy()
        shake = np.tensordot(W, self.b, 1)
        if halves <= 1:
            return shake if halves == 1 else np.zeros_like(shake)
        slope, curvature = self._along(self._shake, shake, W)
        if halves == 2:
            term = (self.a - self.correction) * duration + slope / 2
            if self._commutes:
                return term
            return term + np.tensordot(path["A"].numpy(), self._across_noises[0], 2)
        mixed = np.tensordot(W / 2 + H, self._drift_along_noise[0], 1)
        mixed += np.tensordot(W / 2 - H, self._noise_along_time, 1)
        # I_(j,k,l) is a Hermite polynomial: the cube of dW, less its three contractions.
        cube = curvature + self._along(self._shake, slope, W)[0]
        along_correction = np.broadcast_to(2 * self.correction, shake.shape)
        contraction = np.tensordot(W, self._noise_curvature, 1)
        contraction += self._along(self._shake, along_correction, W)[0]
        return (mixed - contraction / 2) * duration + cube / 6

    def moment_parts(self, power: int, halves: int, mixes: np.ndarray) -> dict[str, np.ndarray]:
        """The h^(halves / 2) term of the move's mean, if `power` is 1, or of a central moment.

        It is the sum of these parts, which are named for the integrals that they come from. They
        are (points, d + mixes), and known for halves up to 5.
        """
        b = project(self.b, mixes)
        if (power, halves) == (1, 2):
            return {"h": project(self.a, mixes)}
        if (power, halves) == (1, 4):
            return {"I_(0,0)": project(self._drift_along_time, mixes) / 2}
        if (power, halves) == (2, 2):
            return {"dW_j dW_j": (b * b).sum(0)}
        if (power, halves) == (2, 4):
            return {
                "I_(j,k) I_(j,k)": self._double_sums(mixes)[0] / 2,
                "dW_j I_(j,0)": (b * project(self._drift_along_noise[0], mixes)).sum(0),
                "dW_j I_(0,j)": (b * project(self._noise_along_time, mixes)).sum(0),
            }
        if (power, halves) == (3, 4):
            return {"dW_j dW_k I_(j,k)": 3 * self._double_sums(mixes)[1]}
        if (power, halves) == (4, 4):
            return {"dW_j dW_j dW_k dW_k": 3 * (b * b).sum(0) ** 2}
        return {}

    def noise_jacobian(self) -> np.ndarray:
        """[n, k] is the derivative of b_k in coordinate n."""
        points, d = self.a.shape
        axes = np.broadcast_to(np.eye(d)[:, None], (d, points, d))
        return np.moveaxis(self._along(self._matrix, axes)[0], -1, 1)

    def _double_sums(self, mixes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums over j and k of (L^j b_k)^2 and of b_j b_k L^j b_k, along each direction."""
        b = project(self.b, mixes)
        if self._is_additive:
            return np.zeros_like(b[0]), np.zeros_like(b[0])
        if self._is_diagonal:
            own = project(self._own_derivatives[0] * np.eye(self._m)[:, None], mixes)
            return (own * own).sum(0), (b * b * own).sum(0)
        double = project(self._across_noises[0], mixes)
        return (double * double).sum((0, 1)), np.einsum("jpu,kpu,jkpu->pu", b, b, double)

    @functools.cached_property
    def _own_derivatives(self) -> np.ndarray:
        """Of diagonal noise, each coordinate's along its own column. One direction gives all."""
        return self._along(self._shake, self.b.sum(0)[None], np.ones((1, self._m)))[:, 0]

    @functools.cached_property
    def _across_noises(self) -> np.ndarray:
        """[0, j, k] is L^j b_k, and [1, j, k] is D^2 b_k (b_j, b_j)."""
        return np.moveaxis(self._along(self._matrix, self.b), -1, 2)

    @functools.cached_property
    def _noise_curvature(self) -> np.ndarray:
        """[k] is the sum over j of D^2 b_k (b_j, b_j)."""
        if self._is_additive:
            return np.zeros_like(self.b)
        if self._is_diagonal:
            return self._own_derivatives[1] * np.eye(self._m)[:, None]
        return self._across_noises[1].sum(0)

    @functools.cached_property
    def _drift_along_noise(self) -> np.ndarray:
        """[0, j] is L^j a, and [1, j] is D^2 a (b_j, b_j)."""
        return self._along(self._drift, self.b)

    @functools.cached_property
    def _drift_along_time(self) -> np.ndarray:
        """L^0 a."""
        slope = self._along(self._drift, self.a[None])[0, 0]
        return self.drift_in_time + slope + self._drift_along_noise[1].sum(0) / 2

    @functools.cached_property
    def _noise_along_time(self) -> np.ndarray:
        """[k] is L^0 b_k."""
        first = self._in_time(self._matrix) + self._along(self._matrix, self.a[None])[0, 0]
        return np.moveaxis(first, -1, 0) + self._noise_curvature / 2

    def _drift(self, t: Tensor, x: Tensor) -> Tensor:
        return self._sde.drift(t, x) * self._site.time_unit

    def _shake(self, t: Tensor, x: Tensor, weights: Tensor) -> Tensor:
        return self._sde.diffuse(t, x, weights) * self._site.time_unit**0.5

    def _matrix(self, t: Tensor, x: Tensor) -> Tensor:
        return self._sde.diffusion(t, x) * self._site.time_unit**0.5

    def _at(
        self,
        field: Field,
        offsets: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        delay: float = 0.0,
    ) -> np.ndarray:
        """The field at each of the offsets (count, points, d), with one row of weights each."""
        site, (points, d) = self._site, self._site.x.shape
        x = site.x if offsets is None else site.x + torch.from_numpy(offsets * site.space_unit)
        rows = [] if weights is None else [torch.from_numpy(weights.repeat(points, 0))]
        values = field(scalar(site.t + delay * site.time_unit), x.reshape(-1, d), *rows).detach()
        unit = site.space_unit.reshape(d, *[1] * (values.ndim - 2))
        return (values.numpy() / unit).reshape(-1, points, *values.shape[1:])

    def _in_time(self, field: Field) -> np.ndarray:
        values = [self._at(field, delay=offset * self._spacing)[0] for offset in OFFSETS]
        return _derivatives(np.array(values), self._spacing)[0]

    def _along(
        self, field: Field, directions: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """The first and second derivative along each of the directions (count, points, d)."""
        per_call = max(1, CHUNK // (len(OFFSETS) * self.b.size))
        found = []
        for start in range(0, len(directions), per_call):
            chunk = slice(start, start + per_call)
            # Each direction is stretched to one move, so that a weak one loses no digits.
            length = np.abs(directions[chunk]).max(-1, keepdims=True)
            spacing = self._spacing / np.where(length > 0, length, 1.0)
            offsets = np.multiply.outer(OFFSETS, directions[chunk] * spacing)
            tiled = None if weights is None else np.tile(weights[chunk], (len(OFFSETS), 1))
            values = self._at(field, offsets.reshape(-1, *offsets.shape[2:]), tiled)
            values = values.reshape(len(OFFSETS), -1, *values.shape[1:])
            found.append(_derivatives(values, spacing[..., None] if values.ndim > 4 else spacing))
        return np.concatenate(found, axis=1)


def _derivatives(values: np.ndarray, spacing: float | np.ndarray) -> np.ndarray:
    """The first and the second, to fourth order, from the values at `OFFSETS`."""
    far_left, left, middle, right, far_right = values
    first = 8 * (right - left) - (far_right - far_left)
    second = 16 * (right + left - 2 * middle) - (far_right + far_left - 2 * middle)
    return np.stack([first / (12 * spacing), second / (12 * spacing**2)])
