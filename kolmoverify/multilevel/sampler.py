"""The one level sampler, for MLMC and for the trainer's labels."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kolmoverify.multilevel.levels import Level
from kolmoverify.multilevel.payoffs import Reader
from kolmoverify.multilevel.steering import mirrored, steered
from kolmoverify.multilevel.tilts import Choice, Tilt
from kolmoverify.schemes import Scheme
from kolmoverify.simulation import (
    Block,
    Carry,
    Grid,
    Observed,
    PathFunctional,
    PathPayoff,
    Setup,
    Stepper,
    Sweep,
    Track,
)

MOST_HELD_ENTRIES = 2**21  # of observed states, or of a tilt's densities, in one block
# A tilt makes paths common that plain sampling would never meet, and a scheme may fail on those.
# Below this weight such a path is left out, as rarer than any run resolves.
NEGLIGIBLE_WEIGHT = 1e-9
TILT_KEY = 0x9E3779B97F4A7C15  # changes the seed, so that a tilt's normals are not the path's


@dataclass(frozen=True)
class Samples:
    """The payoffs of some `paths` on both grids of a level, (paths,) or (paths, k). They are NaN
    where a path blew up. `start` is what autograd sees them as functions of, and `ends` holds the
    last states on each grid. Under a tilt, each path has a weight, its modes and its component."""

    paths: range
    fine: Tensor
    coarse: Tensor | None
    start: Tensor
    ends: list[Tensor]
    weights: Tensor | None = None
    modes: Tensor | None = None
    component: Tensor | None = None

    def term(self, centre: float | Tensor = 0.0) -> Tensor:
        """What the level adds to the multilevel sum, path by path."""
        if self.coarse is None:
            return self.weighted(self.fine, centre)
        return self.weighted(self.fine - self.coarse)

    def weighted(self, values: Tensor, centre: float | Tensor = 0.0) -> Tensor:
        """Values with the mean that these have under the plain law.

        Only their distance from the `centre` is weighted, so that a constant stays exact.
        """
        if self.weights is None:
            return values
        weights = self.weights.to(values.dtype).view(-1, *[1] * (values.ndim - 1))
        is_left_out = (weights < NEGLIGIBLE_WEIGHT) & ~values.isfinite()
        return centre + torch.where(is_left_out, 0.0, weights * (values - centre))


class LevelSampler:
    """Samples a payoff on the grids of any level, along shared paths.

    `read` gives the payoff from the carry at the end, and `path` is what keeps its memory, if it
    has any. With `antithetic`, a sample is the mean over a path and its mirror image. A path's
    noise depends on the seed, the stream and its number alone.
    """

    def __init__(
        self,
        setup: Setup,
        scheme: Scheme,
        read: Reader,
        seed: int,
        *,
        path: PathPayoff | None = None,
        antithetic: bool = False,
        differentiable: bool = False,
    ) -> None:
        self.setup, self.seed = setup, seed
        self._read, self._path, self._differentiable = read, path, differentiable
        self._twins = [scheme, mirrored(scheme)] if antithetic else [scheme]
        self._plain = [self._stepper(twin) for twin in self._twins]
        self._steered: dict[tuple[float, ...], list[Stepper]] = {}

    @property
    def stepper(self) -> Stepper:
        """Of the scheme as it was given."""
        return self._plain[0]

    @property
    def has_memory(self) -> bool:
        """Whether the payoff keeps a running memory of the path."""
        return isinstance(self._path, PathFunctional)

    @property
    def is_plain(self) -> bool:
        """Whether a sample is the payoff of one path's last carry."""
        return len(self._plain) == 1 and not isinstance(self._path, Observed)

    def sweep(self, level: Level, stream: int) -> Sweep:
        """Of plain paths from the setup's start."""
        tracks = [Track(self.stepper, grid) for grid in level.grids]
        return Sweep(tracks, self.setup.x0, self.setup.T, self.seed, stream)

    def terms(
        self,
        level: Level,
        paths: range,
        stream: int,
        starts: Tensor | None = None,
        tilt: Tilt | None = None,
        centre: float | Tensor = 0.0,
    ) -> Tensor:
        """`Samples.term` of all these paths. A tensor as `centre` has a row for each."""
        parts = []
        for samples in self.blocks(level, paths, stream, starts, tilt):
            rows = _rows(samples.paths, paths)
            parts.append(samples.term(centre[rows] if isinstance(centre, Tensor) else centre))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def blocks(
        self,
        level: Level,
        paths: range,
        stream: int,
        starts: Tensor | None = None,
        tilt: Tilt | None = None,
        shared: bool = False,
    ) -> Iterator[Samples]:
        """`starts` has a row for each path, and by default all start at the setup's x0. With
        `shared`, only this rank's share of the paths is run."""
        steppers = self._plain if tilt is None else self._steered_at(tilt.edges)
        tracks = [
            Track(stepper, grid, self._kept_points(grid))
            for grid in level.grids
            for stepper in steppers
        ]
        for batch in self._batches(paths, tilt, shared):
            x0 = self.setup.x0 if starts is None else starts[_rows(batch, paths)]
            sweep = Sweep(tracks, x0, self.setup.T, self.seed, stream)
            for block in sweep.blocks(batch, shared=shared):
                yield self._run(block, sweep.grids, stream, tilt)

    def _batches(self, paths: range, tilt: Tilt | None, shared: bool) -> Iterator[range]:
        """Few enough paths at a time for what each holds beyond its state."""
        held = 0 if tilt is None else max(tilt.means.shape)
        if isinstance(self._path, Observed):
            held += len(self._path.dates) * self.setup.x0.shape[1]
        size = max(1, MOST_HELD_ENTRIES // held) if held else len(paths)
        size *= self.setup.runtime.ranks.count if shared else 1
        return (paths[first : first + size] for first in range(0, len(paths), size))

    def _stepper(self, scheme: Scheme) -> Stepper:
        setup = self.setup
        return Stepper(
            setup.sde,
            scheme,
            setup.x0,
            setup.t0,
            setup.runtime,
            functional=self._path if isinstance(self._path, PathFunctional) else None,
            differentiable=self._differentiable,
        )

    def _steered_at(self, edges: tuple[float, ...]) -> list[Stepper]:
        if edges not in self._steered:
            self._steered[edges] = [self._stepper(steered(twin, edges)) for twin in self._twins]
        return self._steered[edges]

    def _run(self, block: Block, grids: list[Grid], stream: int, tilt: Tilt | None) -> Samples:
        count, twins = len(block.paths), len(self._twins)
        if tilt is not None:
            choice = self._steer(block, stream, tilt)
        carries = self._finished(block, grids)
        weights = modes = component = None
        if tilt is not None:
            modes = tilt.modes(carries[0].state.totals.detach().double())
            weights = tilt.weights(modes, choice)[:count]
            modes, component = modes[:count], choice.component[:count]
            carries = [carry._replace(state=carry.state.inner) for carry in carries]
        values = [self._quick_value(carry)[:count] for carry in carries]
        if twins == 2:
            values = [(a + b) / 2 for a, b in zip(values[::2], values[1::2], strict=True)]
        coarse = values[1] if len(values) == 2 else None
        ends = [carry.x[:count] for carry in carries[::twins]]
        return Samples(block.paths, values[0], coarse, block.start, ends, weights, modes, component)

    def _steer(self, block: Block, stream: int, tilt: Tilt) -> Choice:
        x = block.start
        rows = range(block.paths.start, block.paths.start + len(x))
        normals = dataclasses.replace(block.normals, seed=self.seed ^ TILT_KEY, dtype=torch.float64)
        choice = tilt.choose(normals.draw(stream, range(1), rows, tilt.normals_per_path)[0])
        steering = {"scale": choice.scale.to(x.dtype), "rates": choice.rates.to(x.dtype)}
        block.carries = [
            carry._replace(state=carry.state._replace(**steering)) for carry in block.carries
        ]
        return choice

    def _finished(self, block: Block, grids: list[Grid]) -> list[Carry]:
        """The last carry of each track. An observed payoff gets its states as memory."""
        if not isinstance(self._path, Observed):
            block.finish()
            return block.carries
        kept = [[block.start[None, : len(block.paths)]] for _ in grids]
        for stretches in block.stretches():
            for track, stretch in stretches.items():
                kept[track].append(stretch.states.clone())
        carries = []
        for carry, states, grid in zip(block.carries, kept, grids, strict=True):
            rows = np.searchsorted((0, *self._kept_points(grid)), self._points_of_dates(grid))
            on_dates = torch.cat(states)[rows].transpose(0, 1)
            carries.append(Carry(carry.x[: len(block.paths)], carry.state, on_dates))
        return carries

    def _points_of_dates(self, grid: Grid) -> np.ndarray:
        assert isinstance(self._path, Observed)
        return grid.nearest(np.array(self._path.dates) - grid.t0)

    def _kept_points(self, grid: Grid) -> tuple[int, ...]:
        """The start is known without being kept."""
        if not isinstance(self._path, Observed):
            return ()
        return tuple(np.setdiff1d(self._points_of_dates(grid), [0]).tolist())

    def value(self, carry: Carry) -> Tensor:
        """The payoff, or NaN where the path blew up: a payoff such as x > 1 would hide that."""
        value = self._read(carry)
        is_finite = carry.x.detach().isfinite().all(1).view(-1, *[1] * (value.ndim - 1))
        return value.masked_fill(~is_finite, torch.nan)

    def _quick_value(self, carry: Carry) -> Tensor:
        x = carry.x.detach()
        is_all_finite = x.is_cpu and x.sum().isfinite()  # on a GPU, asking would wait for it
        return self._read(carry) if is_all_finite else self.value(carry)


def _rows(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)
