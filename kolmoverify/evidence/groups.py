"""Standard errors for any function of means that were taken on shared paths."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify.evidence.verdicts import RATE_PER_CHECK, Interval, quantile

GROUPS = 64
"""A standard error from this many groups is itself good to 1 / sqrt(2 * 63) = 9%."""


@dataclass(frozen=True)
class Jackknife:
    """Row 0 is a statistic of all paths. Each later row is the same without one group of paths.

    An exact quantity has row 0 alone.
    """

    rows: np.ndarray

    @classmethod
    def exact(cls, value: Any) -> "Jackknife":
        return cls(np.asarray(value, float)[None])

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Jackknife":
        """`function` must treat the first axis as a batch."""
        with np.errstate(all="ignore"):
            return Jackknife(function(self.rows))

    def __getitem__(self, index: Any) -> "Jackknife":
        return Jackknife(self.rows[:, index])

    @property
    def value(self) -> Any:
        return self.rows[0]

    @property
    def standard_error(self) -> Any:
        groups = len(self.rows) - 1
        with np.errstate(all="ignore"):
            return np.sqrt((groups - 1) * self.rows[1:].var(0)) if groups else 0 * self.value

    def radius(self, miss: float = RATE_PER_CHECK) -> Any:
        return quantile(miss, max(1, len(self.rows) - 2)) * self.standard_error

    def interval(self, miss: float = RATE_PER_CHECK) -> Interval:
        return Interval.around(self.value, self.radius(miss))


class GroupedMeans:
    """Streams per-path values into independent groups: path i belongs to group i mod GROUPS."""

    def __init__(self) -> None:
        self.sums: Any = 0.0
        self.counts: Any = 0.0

    @np.errstate(invalid="ignore")  # paths may blow up in both directions
    def add(self, values: Tensor, first_path: int) -> None:
        """`values` has paths as its last axis."""
        self.sums = self.sums + self._by_group(values, first_path)
        self.counts = self.counts + self._by_group(torch.ones(values.shape[-1]), first_path)

    @np.errstate(invalid="ignore")
    def merge(self, other: "GroupedMeans") -> None:
        self.sums, self.counts = self.sums + other.sums, self.counts + other.counts

    @staticmethod
    def _by_group(values: Tensor, first_path: int) -> np.ndarray:
        padding = (first_path % GROUPS, -(first_path + values.shape[-1]) % GROUPS)
        aligned = torch.nn.functional.pad(values, padding) if any(padding) else values
        sums = aligned.unflatten(-1, (-1, GROUPS)).sum(-2, dtype=torch.float64)
        return sums.cpu().numpy()

    @property
    def means(self) -> Jackknife:
        left_out = np.vstack([np.ones(GROUPS), 1 - np.eye(GROUPS)])
        with np.errstate(all="ignore"):
            return Jackknife(np.moveaxis(self.sums @ left_out.T / (left_out @ self.counts), -1, 0))
