"""Normal bumps on the narrow features of u, learned beside the network.

A network whose weights start near 1 takes very many steps to form a feature that is a thousandth of
the box wide. These bumps start on it, and each of their numbers is measured in the feature's own
units, so the same learning rate suits them.
"""

import torch
from torch import Tensor, nn

from kolmoverify.learning.network import Perceptron

# Each feature gets bumps of these relative widths, for shapes that are not quite normal. Only the
# first starts with the feature's height.
SCALES = (1.0, 0.5, 2.0)


class Bumps(nn.Module):
    """Room for so many features. Until they are placed, there are no bumps."""

    centres: Tensor
    steepness: Tensor
    heights: Tensor

    def __init__(self, features: int, inputs: int) -> None:
        super().__init__()
        zeros = torch.zeros(features, inputs, dtype=torch.float32, device="cpu")
        self.register_buffer("centres", zeros)
        self.register_buffer("steepness", torch.zeros_like(self.centres))
        self.register_buffer("heights", self.centres.new_zeros(features))
        # A row for each bump: its shifts, the logarithms of its steepening, and its height.
        self.learned = nn.Parameter(self.centres.new_zeros(features * len(SCALES), 2 * inputs + 1))

    @torch.no_grad()
    def place(self, centres: Tensor, steepness: Tensor, heights: Tensor) -> None:
        """`steepness` is 1 over the standard deviation, and 0 along a flat input."""
        count = len(centres)
        self.centres[:count], self.steepness[:count] = centres, steepness
        self.heights[:count] = heights
        self.learned[: count * len(SCALES) : len(SCALES), -1] = 1.0

    def forward(self, z: Tensor) -> Tensor:
        centres, slopes, heights = self._shapes()
        return torch.exp(-((z[:, None] - centres) * slopes).square().sum(2) / 2) @ heights

    @torch.no_grad()
    def folded(self) -> Perceptron:
        """The same function: squares of single inputs, and then exponentials of their sums."""
        centres, slopes, heights = (part.cpu() for part in self._shapes())
        centres, slopes, heights = (part[heights != 0] for part in (centres, slopes, heights))
        bump, column = slopes.nonzero().T
        square = torch.arange(len(bump), device="cpu")
        with torch.device("cpu"):
            network = Perceptron([centres.shape[1], len(bump), len(heights)], "normal", skip=False)
        first, second, last = network.requires_grad_(False).layers
        first[square, column] = slopes[bump, column]
        first[:, -1] = -(slopes * centres)[bump, column]
        second[bump, square] = -0.5
        last[0, :-1] = heights
        return network.to(self.centres.device)

    def _shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        inputs, repeats = self.centres.shape[1], len(SCALES)
        shifts, steepening, heights = self.learned.split([inputs, inputs, 1], dim=1)
        given = (self.steepness[:, None] / self.steepness.new_tensor(SCALES)[:, None]).flatten(0, 1)
        widths = torch.where(given > 0, 1 / given, 0.0)
        centres = self.centres.repeat_interleave(repeats, 0) + shifts * widths
        return (
            centres,
            given * steepening.exp(),
            self.heights.repeat_interleave(repeats) * heights[:, 0],
        )
