"""A trained solution: a torch module from points in the box to values of u."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kolmoverify import arguments
from kolmoverify.errors import InputError, OutsideBoxWarning
from kolmoverify.learning import models
from kolmoverify.learning.error import Error
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.record import Training
from kolmoverify.problems.kolmogorov import Box

BYTES_AT_ONCE = 2**20  # of the widest layer's activations, so that they stay in cache
LEAST_ROWS = 256  # that share one reading of the weights
SHORT_TYPES = (torch.float32, torch.float16, torch.bfloat16, np.float32, np.float16)


class Solution(nn.Module):
    """Call it on points of shape (n, inputs), in the order of `box.names`.

    A tensor gives a tensor, with gradients in the points, and anything else a NumPy array. The
    networks run in float64, so that finite differences work, unless the points are in a shorter
    type. Scaling to and from them is always in float64, so any units are safe.
    """

    error: Error
    record: Training

    def __init__(
        self, box: Box, networks: Sequence[Perceptron], centre: float, spread: float
    ) -> None:
        super().__init__()
        self.box, self.centre, self.spread = box, centre, spread
        self.networks = nn.ModuleList(networks).requires_grad_(False)
        self._widest = max(max(network.widths) for network in networks)

    def forward(self, points: Any) -> Any:
        given = points if isinstance(points, Tensor) else arguments.finite_tensor("points", points)
        names = self.box.names
        if given.ndim != 2 or given.shape[1] != len(names):
            raise InputError(
                f"points has shape {tuple(given.shape)}: pass shape (n, {len(names)}), for "
                f"{arguments.listed(names)}."
            )
        # Under vmap there are no values to check.
        if torch.func.debug_unwrap(given, recurse=False) is given:
            self._check(given)
        is_short = getattr(points, "dtype", None) in SHORT_TYPES
        values = self.unchecked(given, torch.float32 if is_short else torch.float64).to(
            given.device
        )
        if not isinstance(points, Tensor):
            return values.numpy()
        return values.to(points.dtype) if points.is_floating_point() else values

    def unchecked(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        device = next(self.parameters()).device
        middle, radius = (part.to(device) for part in self.box.centre_and_radius)
        values = []
        for rows in points.split(max(LEAST_ROWS, BYTES_AT_ONCE // (self._widest * dtype.itemsize))):
            z = ((self.box.lift(rows.to(middle)) - middle) / radius).to(dtype)
            values.append(sum(network(z).double() for network in self.networks))
        return self.centre + self.spread * torch.cat(values)  # type: ignore[arg-type]

    def _check(self, points: Tensor) -> None:
        low, high = (end.to(points.device) for end in (self.box.low, self.box.high))
        # The box's own edges, rounded to float32, are inside it.
        slack = 1e-7 * torch.maximum(low.abs(), high.abs())
        outside = ~((points >= low - slack) & (points <= high + slack))
        if not outside.any():
            return
        arguments.finite_tensor("points", points)
        if self.box.has_time and (points[:, 0] < 0).any():
            raise InputError(
                f"points holds t={float(points[:, 0].min()):g}: u exists only for t >= 0."
            )
        row, column = outside.nonzero()[0].tolist()
        warnings.warn(
            f"{int(outside.any(1).sum()):,} of {len(points):,} points lie outside the box, where "
            f"the error is unknown. The first is point {row + 1}, with {self.box.names[column]} = "
            f"{float(points[row, column].detach()):g} outside [{low[column]:g}, {high[column]:g}].",
            OutsideBoxWarning,
            stacklevel=5,
        )

    def __repr__(self) -> str:
        record = self.record
        details = "".join(f"; {name}: {value}" for name, value in record.details.items())
        return (
            f"Solution of {record.problem}: {record.status} after {record.steps:,} steps and "
            f"{record.seconds:.1f} s.\nRMS error: {self.error}.\n"
            f"Labels: {record.scheme}; time steps: {', '.join(map(str, record.levels))}{details}."
        )

    def save(self, path: Any, *, overwrite: bool = False) -> None:
        """Write one safetensors file, which `kv.load` reads without the problem's code."""
        models.save(self.as_model(), path, overwrite=overwrite)

    def as_model(self) -> models.Model:
        networks: Any = self.networks
        return models.Model(self.box, networks, self.centre, self.spread, self.error, self.record)


def load(path: Any) -> Solution:
    """Read a model that `solution.save` or `kolmoverify train` wrote."""
    model = models.read(path)
    solution = Solution(model.box, model.networks, model.centre, model.spread)
    solution.error, solution.record = model.error, model.record
    return solution
