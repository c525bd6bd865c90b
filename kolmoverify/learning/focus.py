"""A law of points on the box that dwells on its narrow features, with weights that undo that."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

FOCUSED_SHARE = 0.5  # of the points, so that no weight is above 2
FLAT = 1e3  # the width along an input on which a feature does not depend
SURROUNDINGS = (4, 16)  # times a feature's widths


@dataclass(frozen=True)
class Focus:
    """One normal law per feature, cut off at the box. All is in fractions of the box's ranges.

    `centres` and `widths` have the shape (features, inputs).
    """

    centres: Tensor
    widths: Tensor

    @classmethod
    def none(cls, inputs: int) -> "Focus":
        empty = torch.zeros(0, inputs, dtype=torch.float64, device="cpu")
        return cls(empty, empty)

    def __len__(self) -> int:
        return len(self.centres)

    def __add__(self, other: "Focus") -> "Focus":
        centres = torch.cat([self.centres, other.centres])
        return Focus(centres, torch.cat([self.widths, other.widths]))

    def with_surroundings(self) -> "Focus":
        """With wider laws about the same centres, which reach a feature that has moved."""
        widths = [(factor * self.widths).clamp(max=FLAT) for factor in (1, *SURROUNDINGS)]
        return Focus(self.centres.repeat(len(widths), 1), torch.cat(widths))

    def to(self, device: torch.device | str) -> "Focus":
        return Focus(self.centres.to(device), self.widths.to(device))

    def near_features(self, uniform: Tensor) -> Tensor:
        """Map uniform points (..., count, inputs) to the features, a run of them to each. Every
        n-th point of a Sobol sequence would not be evenly spread."""
        feature = self._owners(uniform.shape[-2]).to(uniform.device)
        below, inside = (part[feature] for part in self._chances)
        normal = ndtri(below + uniform * inside)
        return (self.centres[feature] + self.widths[feature] * normal).clamp(0, 1)

    def density(self, fractions: Tensor, count: int) -> Tensor:
        """How many of `count` points from `near_features` fall here, per unit of volume."""
        total = fractions.new_zeros(fractions.shape[:-1])
        counts = self._owners(count).bincount(minlength=len(self)).tolist()
        scales = (math.sqrt(2 * math.pi) * self.widths * self._chances[1]).log().sum(1)
        for feature, (centre, width) in enumerate(zip(self.centres, self.widths, strict=True)):
            exponent = -((fractions - centre) / width).square().sum(-1) / 2 - scales[feature]
            total += counts[feature] * exponent.exp()
        return total

    def mixed(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Move some of the uniform points (..., count, inputs) to the features.

        Returns all the points, and weights with which a mean over them is the mean over the box.
        """
        if not len(self):
            return uniform, uniform.new_ones(uniform.shape[:-1])
        count = uniform.shape[-2]
        moved = int(FOCUSED_SHARE * count)
        staying, moving = uniform.split([count - moved, moved], dim=-2)
        fractions = torch.cat([staying, self.near_features(moving)], dim=-2)
        return fractions, count / (count - moved + self.density(fractions, moved))

    def _owners(self, count: int) -> Tensor:
        return torch.arange(count, device="cpu") * len(self) // count

    @property
    def _chances(self) -> tuple[Tensor, Tensor]:
        """That an uncut normal falls below the box, and inside it."""
        below = ndtr(-self.centres / self.widths)
        return below, ndtr((1 - self.centres) / self.widths) - below
