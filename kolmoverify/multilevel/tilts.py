"""Laws of the noise under which rare outcomes are common, and the weights that undo them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Choice(NamedTuple):
    """For each path: its `component` of the mixture, and the `scale` and `rates` that steer it."""

    component: Tensor
    scale: Tensor
    rates: Tensor


@dataclass(frozen=True, eq=False)
class Tilt:
    """A mixture of normal laws for the coarse shape of the Brownian path.

    Time is cut into pieces at `edges`. The increments over the pieces are written in an orthonormal
    basis in time, which gives pieces * m independent standard normals: the modes. The basis is the
    `profile`, with a number for each piece, times cosines. With a flat profile the first m modes
    are the end point.

    With probability `shares[j]` the modes have the means `means[j]` and the standard deviations
    `spreads[j]`, at least 1. The path within the pieces keeps its law, so a weight depends on the
    modes alone, and is the same on every grid.

    A component whose entry in `scales` is not 1 multiplies all the noise by it. No weight undoes
    that in many dimensions, so its paths only serve to discover outcomes, and have weight 0.
    """

    edges: tuple[float, ...]
    profile: tuple[float, ...]
    shares: Tensor
    means: Tensor
    spreads: Tensor
    scales: Tensor

    @classmethod
    def mixing(cls, parts: Sequence[tuple[float, "Tilt"]]) -> "Tilt":
        """The mixture of these tilts, in proportion to their numbers."""
        shares = torch.cat([share * part.shares for share, part in parts])
        columns = [
            torch.cat([getattr(part, name) for _, part in parts])
            for name in ("means", "spreads", "scales")
        ]
        first = parts[0][1]
        return cls(first.edges, first.profile, shares / shares.sum(), *columns)

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Tilt":
        columns = [
            torch.tensor(header[name], dtype=torch.float64, device="cpu")
            for name in ("shares", "means", "spreads", "scales")
        ]
        return cls(tuple(header["edges"]), tuple(header["profile"]), *columns)

    def header(self) -> dict[str, Any]:
        return {
            "edges": list(self.edges),
            "profile": list(self.profile),
            "shares": self.shares.tolist(),
            "means": self.means.tolist(),
            "spreads": self.spreads.tolist(),
            "scales": self.scales.tolist(),
        }

    def with_shares(self, shares: Tensor) -> "Tilt":
        """Components without a share are left out."""
        kept = shares > 0
        return replace(
            self,
            shares=shares[kept] / shares.sum(),
            means=self.means[kept],
            spreads=self.spreads[kept],
            scales=self.scales[kept],
        )

    def merged(self) -> "Tilt":
        """The same law, with each component once."""
        rows = torch.cat([self.means, self.spreads, self.scales[:, None]], 1)
        rows, places = rows.unique(dim=0, return_inverse=True)
        shares = torch.zeros_like(rows[:, 0]).index_add_(0, places, self.shares)
        means, spreads = rows[:, :-1].chunk(2, 1)
        return Tilt(self.edges, self.profile, shares, means, spreads, rows[:, -1])

    @property
    def is_plain(self) -> Tensor:
        """For each component, whether it is the law of Brownian motion itself."""
        return (self.means == 0).all(1) & (self.spreads == 1).all(1) & (self.scales == 1)

    @property
    def plain_share(self) -> float:
        return float(self.shares[self.is_plain].sum())

    @property
    def normals_per_path(self) -> int:
        return 1 + self.means.shape[1]

    def choose(self, normals: Tensor) -> Choice:
        """From independent standard normals, (paths, normals_per_path)."""
        shares, means, spreads, scales, basis, roots = self._on(normals)
        uniform = torch.special.ndtr(normals[:, 0])
        component = torch.searchsorted(shares.cumsum(0)[:-1], uniform)
        # The path's own noise gives each mode a variance of 1, and a random shift adds the rest.
        shift = torch.addcmul(means[component], (spreads**2 - 1).sqrt()[component], normals[:, 1:])
        rates = basis @ shift.unflatten(1, (len(roots), -1)) / roots
        return Choice(component, scales[component, None], rates)

    def modes(self, totals: Tensor) -> Tensor:
        """From the increments over the pieces, (paths, pieces, m)."""
        *_, basis, roots = self._on(totals)
        return (basis.T @ (totals / roots)).flatten(1)

    def totals(self, modes: Tensor) -> Tensor:
        """The inverse of `modes`."""
        *_, basis, roots = self._on(modes)
        return roots * (basis @ modes.unflatten(1, (len(roots), -1)))

    def log_ratios(self, modes: Tensor) -> Tensor:
        """The logarithm of each component's density over the plain one, (paths, components)."""
        _, means, spreads, scales, _, _ = self._on(modes)
        precisions = spreads**-2
        constants = -(spreads.log() + precisions * means**2 / 2).sum(1)
        constants = constants.masked_fill(scales != 1, -math.inf)
        linear = torch.addmm(constants, modes, (precisions * means).T)
        return linear.addmm_(modes**2, (1 - precisions).T / 2)

    def weights(self, modes: Tensor, choice: Choice) -> Tensor:
        """The plain density over the mixture's. It is at most 1 / plain_share."""
        ratio = self.log_ratios(modes).exp_() @ self.shares.to(modes.device)
        return torch.where(choice.scale[:, 0] == 1, 1 / ratio, 0.0)

    def _on(self, like: Tensor) -> list[Tensor]:
        tensors = (self.shares, self.means, self.spreads, self.scales, *self._basis)
        return [tensor.to(like.device) for tensor in tensors]

    @cached_property
    def _basis(self) -> tuple[Tensor, Tensor]:
        """The modes as columns, and the square roots of the pieces' lengths as a column."""
        edges = np.array(self.edges) - self.edges[0]
        roots = np.sqrt(np.diff(edges))[:, None]
        # The cosines run over the number of the piece, so that short pieces stay distinct.
        phases = np.pi * (np.arange(len(roots)) + 0.5) / len(roots)
        cosines = np.cos(np.outer(phases, np.arange(len(roots))))
        basis, triangle = np.linalg.qr(roots * np.array(self.profile)[:, None] * cosines)
        return torch.from_numpy(basis * np.copysign(1, triangle.diagonal())), torch.from_numpy(
            roots
        )
