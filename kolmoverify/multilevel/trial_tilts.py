"""The tilts that the search of the tails tries."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kolmoverify.multilevel.tilts import Tilt
from kolmoverify.simulation import Grid

MOST_PIECES, MOST_MODES = 8, 32  # each mode costs a few operations in every step
MOST_NOISE_GROUPS = 128
MOST_DATED_EDGES, SUDDEN = 4, 2.0  # a ratio of neighbouring steps
# Each scale, with its share of the scaled paths. Among 400 paths, a scale s meets a half-space up
# to 2.4 s standard deviations away. The smaller ones serve where a scheme cannot bear the largest.
SCALES = {0.3: 0.1, 2.0: 0.2, 3.0: 0.3, 5.0: 0.4}
WIDE, VERY_WIDE = 2.0, 4.0
# The modes have variance 1 about each point, so points 1.5 to 2 apart leave no gap on a ray.
RAY_LENGTHS = (2.0, 3.5, 5.0, 6.5, 8.0, 10.0)
COMPONENTS_PER_LEAD = 1 + len(RAY_LENGTHS)


class TrialTilts:
    """For `noise_dim` noises, with pieces of time whose edges lie on the grid."""

    def __init__(self, grid: Grid, noise_dim: int, profile: Sequence[float] = ()) -> None:
        first_steps = _first_steps(grid, min(MOST_PIECES, MOST_MODES // noise_dim, len(grid)))
        self.edges, pieces = (*grid.times(first_steps).tolist(), grid.T), len(first_steps)
        self.profile = tuple(profile) or (1.0,) * pieces
        self.noise_dim, self.modes = noise_dim, pieces * noise_dim

    def plain(self) -> Tilt:
        return self._shifted(self._filled(1, 0.0))

    def scaled(self) -> Tilt:
        """All the noise at each of the `SCALES`. That looks in every direction at once."""
        means = self._filled(len(SCALES), 0.0)
        scales, shares = means.new_tensor(list(SCALES.items())).T
        return Tilt(self.edges, self.profile, shares, means, torch.ones_like(means), scales)

    def survey(self) -> Tilt:
        """The usual ways to a rare outcome. With few noises, these reach any of them."""
        m = self.noise_dim
        one_noise = self._filled(min(m, MOST_NOISE_GROUPS), 1.0)
        one_noise[np.arange(m) % len(one_noise), np.arange(m)] = VERY_WIDE
        together = self._filled(1, 0.0)[0]
        together[:m] = 1 / math.sqrt(m)
        # The length of m normals has the standard deviation 0.7 about sqrt(m).
        longer = self._filled(2, 1.0)
        longer[0, :m], longer[1, :m] = 1 + 2 / math.sqrt(m), 1 + 4 / math.sqrt(m)
        any_shape = self._filled(2, WIDE)
        any_shape[1] = 1 + 6 / math.sqrt(self.modes)
        widened = [self._widened(spreads) for spreads in (one_noise, longer, any_shape)]
        both_ways = Tilt.mixing([(1.0, self.ray(together)), (1.0, self.ray(-together))])
        return Tilt.mixing([(1.0, part) for part in (*widened, both_ways)])

    def ray(self, direction: Tensor) -> Tilt:
        lengths = direction.new_tensor(RAY_LENGTHS)[:, None]
        return self._shifted(lengths * direction / direction.norm())

    def towards(self, point: Tensor) -> Tilt:
        """Half of the paths about this point, and the others along the ray through it."""
        return Tilt.mixing([(1.0, self._shifted(point[None])), (1.0, self.ray(point))])

    def _filled(self, components: int, value: float) -> Tensor:
        return torch.full((components, self.modes), value, dtype=torch.float64, device="cpu")

    def _shifted(self, means: Tensor) -> Tilt:
        ones = torch.ones_like(means[:, 0])
        return Tilt(self.edges, self.profile, ones / len(ones), means, torch.ones_like(means), ones)

    def _widened(self, spreads: Tensor) -> Tilt:
        return replace(self._shifted(torch.zeros_like(spreads)), spreads=spreads)


def _first_steps(grid: Grid, pieces: int) -> np.ndarray:
    """Of about so many pieces. A short span between two dates may carry much of the noise, and a
    shift must be able to act on it alone. So dates are edges: all of a few, or else those at which
    the steps change most. The pieces with the most steps are then halved."""
    at_dates = grid.counts.cumsum()[:-1]
    if len(at_dates) > MOST_DATED_EDGES:
        changes = np.abs(np.diff(np.log(grid.sizes)))
        largest = changes.argsort()[-MOST_DATED_EDGES:]
        at_dates = at_dates[largest[changes[largest] > math.log(SUDDEN)]]
    points = np.union1d(at_dates, [0, len(grid)])
    while len(points) <= pieces:
        longest = np.diff(points).argmax()
        points = np.insert(points, longest + 1, (points[longest] + points[longest + 1]) // 2)
    return points[:-1]
