"""The equation dX = a(t, X) dt + b(t, X) dW and its calculus."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from kolmoverify import arguments, memory
from kolmoverify.errors import InputError
from kolmoverify.sde.derivatives import Map, differences, linearize
from kolmoverify.sde.structure import CALCULI, NOISE_CLASSES, Structure

Time: TypeAlias = Any
"""A float or a zero-dimensional tensor. The stepping loop always passes a tensor."""
Coefficient: TypeAlias = Callable[[Time, Tensor], Tensor]

MAX_DIM = 10**6
LEAST_PANELLED, PANELS = 160, 4  # noises, from which a product is worth cutting up
FEW_NOISES = 4  # up to which a derivative along each costs no more than a checked shortcut


class SDE:
    """A stochastic differential equation in `dim` dimensions.

    Args:
        drift: (t, x) -> (paths, d), where x is (paths, d).
        diffusion: (t, x) -> (paths, d) for one Brownian motion per coordinate, or (paths, d, m).
        dim: d.
        correlation: the m x m correlation matrix of the Brownian motions.
        noise: the noise class. By default it is found from a trace of the diffusion.
        calculus: "ito" or "stratonovich", the sense in which `drift` is meant.
        dates: times at which a coefficient jumps. They are added to every grid.

    >>> gbm = SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)
    >>> gbm.diffusion(0.0, torch.ones(5, 1)).shape
    torch.Size([5, 1, 1])
    """

    def __init__(
        self,
        drift: Coefficient,
        diffusion: Coefficient,
        dim: int,
        *,
        correlation: Any = None,
        noise: str | None = None,
        calculus: str = "ito",
        dates: Any = (),
    ) -> None:
        self.given_drift: Coefficient = arguments.function("drift", drift, "(t, x)")
        self.given_diffusion: Coefficient = arguments.function("diffusion", diffusion, "(t, x)")
        self.given_calculus = self.calculus = arguments.choice("calculus", calculus, CALCULI)
        self.dim = arguments.count("dim", dim, most=MAX_DIM)
        self.mixing = None if correlation is None else correlation_factor(correlation)
        self._mixing_is_triangular = self.mixing is not None and not self.mixing.triu(1).any()
        self.stated_noise = noise and arguments.choice("noise", noise, NOISE_CLASSES)
        self.stated_dates = tuple(arguments.finite_tensor("dates", dates).flatten().tolist())
        self.structure = Structure()
        self._step: tuple[Tensor, Tensor] | None = None

    def __repr__(self) -> str:
        return f"SDE(dim={self.dim}, calculus={self.calculus!r})"

    def has_coefficients_of(self, other: "SDE") -> bool:
        same_drift = self.given_drift == other.given_drift
        return same_drift and self.given_diffusion == other.given_diffusion

    def with_coefficients(self, drift: Coefficient, diffusion: Coefficient) -> "SDE":
        """Another member of the same family, with the same structure."""
        view = copy.copy(self)
        view.given_drift, view.given_diffusion = drift, diffusion
        return view

    def with_structure(self, structure: Structure, like: Tensor) -> "SDE":
        """The same equation, set up for states with the dtype and device of `like`."""
        view = copy.copy(self)
        view.structure = structure
        view.mixing = None if self.mixing is None else self.mixing.to(like)
        return view

    def in_calculus(self, calculus: str) -> "SDE":
        """The same process, with `drift` giving its drift in that calculus."""
        view = copy.copy(self)
        view.calculus = calculus
        return view

    def during_step(self, t: Tensor, h: Tensor) -> "SDE":
        """The same equation, but at t + h its coefficients are still those from before that time.

        A step that ends on a date must not see the values that hold from the date on.
        """
        if not self.structure.may_jump:
            return self
        view = copy.copy(self)
        view._step = (t, h)
        return view

    def _within_step(self, t: Time) -> Time:
        if self._step is None or t is self._step[0]:
            return t
        end, rounding = self._step[0] + self._step[1], self.structure.time_rounding
        return torch.where((end - t).abs() <= rounding, end - rounding, t)

    def _given(self, t: Time, x: Tensor) -> Tensor:
        """The diffusion in the form that the user wrote."""
        return self.given_diffusion(self._within_step(t), x)

    def drift(self, t: Time, x: Tensor) -> Tensor:
        """a(t, x), of shape (paths, d)."""
        drift = self.given_drift(self._within_step(t), x)
        if self.calculus == self.given_calculus:
            return drift
        correction = self.ito_correction(t, x)
        return drift + correction if self.calculus == "ito" else drift - correction

    def diffusion(self, t: Time, x: Tensor) -> Tensor:
        """b(t, x), of shape (paths, d, m), with any correlation included."""
        return self._matrix(self._given(t, x))

    def diffuse(self, t: Time, x: Tensor, v: Tensor) -> Tensor:
        """b(t, x) v for v of shape (paths, m), without building b where that is needless."""
        return self._times(self._given(t, x), v)

    def variance_rate(self, t: Time, x: Tensor) -> Tensor:
        """The diagonal of b b^T, of shape (paths, d)."""
        given = self._given(t, x)
        return given**2 if given.ndim == 2 else (self._matrix(given) ** 2).sum(-1)

    def variance_along(self, t: Time, x: Tensor, direction: Tensor) -> Tensor:
        """The variance rate of the state's product with a direction (paths, d), as (paths,)."""
        given = self._given(t, x)
        loads = given * direction if given.ndim == 2 else (direction[:, None] @ given)[:, 0]
        return (loads if self.mixing is None else loads @ self.mixing.to(x)).square().sum(1)

    def diffuse_twice(self, t: Time, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """The derivative of b v along b u: the sum of (Db_k) b_j u_j v_k."""
        if self.structure.additive:
            return torch.zeros_like(x)
        given, derivative = self._linearized(t, x)
        return self._times(derivative(self._times(given, u)), v)

    def iterate(self, t: Time, x: Tensor, I: Tensor) -> Tensor:
        """The sum of (Db_k) b_j I_jk, for I of shape (paths, m, m)."""
        if self.structure.additive:
            return torch.zeros_like(x)
        given, derivative = self._linearized(t, x)
        columns = self._matrix(given).unbind(-1)
        terms = [self._times(derivative(b_j), I[:, j]) for j, b_j in enumerate(columns)]
        return sum(terms[1:], terms[0])

    def ito_correction(self, t: Time, x: Tensor) -> Tensor:
        """Half the sum of (Db_j) b_j: the Itô drift less the Stratonovich drift."""
        if self.structure.additive:
            return torch.zeros_like(x)
        if self.structure.entrywise or (self.dim > FEW_NOISES and self.structure.seems_entrywise):
            given, derivative = self._linearized(t, x)
            slope = derivative(given)
            if self.structure.entrywise or _is_diagonal(derivative, given, slope):
                return slope / 2
        m = self.structure.noise_dim or self.diffusion(t, x).shape[-1]
        half = torch.eye(m, dtype=x.dtype, device=x.device) / 2
        return self.iterate(t, x, half.expand(len(x), m, m))

    def _linearized(self, t: Time, x: Tensor) -> tuple[Tensor, Map]:
        if not self.structure.differentiable:
            raise InputError(
                "this needs the derivative of the diffusion, and autograd cannot follow it: write "
                "the diffusion in torch operations, or use a derivative-free scheme."
            )
        # Autograd was right where it was probed, but may miss a hidden slope elsewhere.
        method = differences if self.structure.hides_slopes else linearize
        given, derivative = method(lambda y: self._given(t, y), x)
        if self.structure.lipschitz:
            return given, derivative

        def along(direction: Tensor) -> Tensor:
            # Where sqrt(max(x, 0)) is flat, the chain rule gives 0 / 0 instead of 0.
            slope = derivative(direction)
            return torch.where((given == 0) & slope.isnan(), 0.0, slope)

        return given, along

    def _matrix(self, given: Tensor) -> Tensor:
        if given.ndim == 2:
            what, size = f"the diffusion as a matrix, at dim={self.dim:,},", given.nbytes * self.dim
            memory.require(what, 3 * size, given.device, "choose a scheme that only calls diffuse")
        if self.mixing is None:
            return given if given.ndim == 3 else torch.diag_embed(given)
        mixing = self.mixing.to(given)
        return given @ mixing if given.ndim == 3 else given[:, :, None] * mixing

    def _times(self, given: Tensor, v: Tensor) -> Tensor:
        if self.mixing is not None:
            v = self._correlated(v)
        if given.ndim == 2:
            return given * v
        if given.shape[-1] == 1:
            return given[:, :, 0] * v
        if given.stride(0) == 0 and not given.requires_grad:  # one matrix, expanded over paths
            return v @ given[0].T
        return (given @ v[:, :, None])[:, :, 0]

    def _correlated(self, v: Tensor) -> Tensor:
        assert self.mixing is not None
        mixing, m = self.mixing.to(v), len(self.mixing)
        if m < LEAST_PANELLED or not self._mixing_is_triangular:
            return v @ mixing.T
        # Panels of rows leave out most of the zeros above the diagonal.
        edges = itertools.pairwise(m * panel // PANELS for panel in range(PANELS + 1))
        return torch.cat([v[:, :stop] @ mixing[start:stop, :stop].T for start, stop in edges], 1)


def _is_diagonal(derivative: Map, direction: Tensor, slope: Tensor) -> bool:
    """Whether the derivative, which takes `direction` to `slope`, is diagonal on these paths.

    Only then does it commute with a scaling of each coordinate by a factor of its own.
    """
    factors = torch.linspace(1, 2, slope.shape[1], dtype=slope.dtype, device=slope.device)
    defect = (derivative(direction * factors) - slope * factors).abs()
    return not (defect > torch.finfo(slope.dtype).eps ** 0.5 * slope.abs()).any()


def require_sde(sde: Any) -> None:
    if not isinstance(sde, SDE):
        raise InputError(f"sde={sde!r}: pass a kv.SDE(drift, diffusion, dim).")


def correlation_factor(correlation: Any) -> Tensor:
    """A matrix L with L L^T equal to the correlation, which may be singular."""
    matrix = arguments.finite_tensor("correlation", correlation).cpu()
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise InputError(
            f"correlation has shape {tuple(matrix.shape)}: pass a square matrix, with one row per "
            "Brownian motion, such as [[1, rho], [rho, 1]]."
        )
    rounding = 1e-6  # of a matrix that was made in float32
    if (matrix - matrix.T).abs().max() > rounding:
        i, j = divmod(int((matrix - matrix.T).abs().argmax()), len(matrix))
        raise InputError(
            f"correlation is not symmetric: entry ({i}, {j}) is {matrix[i, j]:g} and entry "
            f"({j}, {i}) is {matrix[j, i]:g}. Pass the correlation itself, not a factor of it."
        )
    if (matrix.diagonal() - 1).abs().max() > rounding:
        raise InputError(
            f"correlation has the diagonal {matrix.diagonal().tolist()}: it must be all ones. "
            "Put the volatilities of a covariance matrix into the diffusion."
        )
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not failed:
        return factor
    values, vectors = torch.linalg.eigh(matrix)
    if values[0] < -rounding:
        raise InputError(
            f"correlation is not positive semi-definite: its least eigenvalue is {values[0]:.3g}. "
            "No Brownian motions have these correlations, so change the entries."
        )
    factor = vectors * values.clamp(min=0).sqrt()
    return factor / factor.norm(dim=1, keepdim=True)
