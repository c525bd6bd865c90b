"""`simulate` and `simulate_coupled`: end points and trajectories."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import arguments, memory, progress, trees
from kolmoverify.errors import BlowUpWarning, InputError
from kolmoverify.noise import MAX_STEPS
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme, quickest_form
from kolmoverify.sde import SDE
from kolmoverify.simulation.course import Track
from kolmoverify.simulation.gradients import Replay, with_gradients
from kolmoverify.simulation.grid import FLOAT32_EPS, FLOAT64_EPS, Grid
from kolmoverify.simulation.setup import MAX_PATHS, Setup
from kolmoverify.simulation.stepper import Stepper
from kolmoverify.simulation.sweep import Sweep


def simulate(
    sde: SDE,
    scheme: Any = "euler",
    *,
    x0: Any,
    T: float,
    steps: int,
    paths: int,
    seed: int | None = None,
    t0: float = 0.0,
    save_at: Any = None,
    first_path: int = 0,
    differentiable: bool = False,
    dtype: Any = torch.float64,
    device: Any = "cpu",
    compile: bool | None = None,
) -> Tensor:
    """Simulate paths from time t0 to T.

    Args:
        scheme: a built-in name, or a function under `@kv.scheme`.
        x0: a number, shape (d,), or (paths, d).
        steps: the count of equal steps. The equation's dates and `save_at` are added to them.
        seed: fixes the noise. Without it, each call has new noise.
        save_at: any times from t0 to T at which to keep the state.
        first_path: the index of the first path. A path depends on the seed and its index alone,
            so with a seed, a large job can be taken in pieces.
        differentiable: gives the result gradients in x0 and in the tensors that the coefficients
            use.
        compile: by default the step is compiled when the job repays it.

    Returns:
        The states at T, (paths, d), or with `save_at` (paths, times, d). Paths that blow up stay
        in the result, and a `BlowUpWarning` counts them.

    >>> gbm = SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)
    >>> simulate(gbm, "euler", x0=1.0, T=1.0, steps=4, paths=100, save_at=[0, 0.3, 1]).shape
    torch.Size([100, 3, 1])
    """
    x0 = _as_one_tensor(x0) if differentiable else x0
    setup = Setup.of(sde, x0, T, t0, dtype, Runtime.of(device, compile), paths)
    job = _Job(setup, scheme, [steps], paths, seed, save_at, first_path)
    if differentiable:
        attached = x0.to(setup.x0).expand_as(setup.x0) if isinstance(x0, Tensor) else setup.x0
        states = with_gradients(lambda: job.run()[0], job.replay(), attached)
    else:
        states = job.run()[0]
    _warn_of_blow_ups(states[None].detach())
    return job.as_asked(states)


def simulate_coupled(
    sde: SDE,
    scheme: Any = "euler",
    *,
    x0: Any,
    T: float,
    steps: Sequence[int],
    paths: int,
    seed: int | None = None,
    t0: float = 0.0,
    save_at: Any = None,
    first_path: int = 0,
    dtype: Any = torch.float64,
    device: Any = "cpu",
    compile: bool | None = None,
) -> Tensor:
    """`simulate` for several step counts on the same Brownian paths, stacked along a first axis.

    Each step count must divide the largest, whose result is that of `simulate`.
    """
    if not hasattr(steps, "__len__") or len(steps) == 0:
        raise InputError(f"steps={steps!r}: pass a list of step counts, such as [16, 32, 64].")
    setup = Setup.of(sde, x0, T, t0, dtype, Runtime.of(device, compile), paths)
    job = _Job(setup, scheme, steps, paths, seed, save_at, first_path)
    states = job.run()
    _warn_of_blow_ups(states)
    return job.as_asked(states)


class _Job:
    """The checked arguments of a call. It keeps x at distinct `times`, in rising order."""

    def __init__(
        self,
        setup: Setup,
        scheme: Any,
        counts: Sequence[int],
        paths: int,
        seed: int | None,
        save_at: Any,
        first_path: int,
    ) -> None:
        self.setup, self.is_trajectory = setup, save_at is not None
        self.scheme: Scheme = quickest_form(setup.fitting(scheme), setup.sde)
        self.stepper = setup.stepper(self.scheme)
        counts = [arguments.count("steps", count, most=MAX_STEPS) for count in counts]
        first = arguments.count("first_path", first_path, least=0, most=MAX_PATHS)
        self.paths, self.seed = range(first, first + int(paths)), setup.runtime.seed(seed)
        dates = np.array(setup.sde.structure.quick_dates)
        self.times, self._places = np.array([setup.T]), np.array([0])
        if self.is_trajectory:
            asked = _checked_times(save_at, Grid.uniform(setup.t0, setup.T, max(counts)))
            self.times, self._places = np.unique(asked, return_inverse=True)
        self.grids = [self._grid(count, max(counts), dates) for count in counts]

    def _grid(self, count: int, finest: int, dates: np.ndarray) -> Grid:
        if finest % count:
            raise InputError(
                f"steps holds {count}, which does not divide {finest}. To share one Brownian path, "
                "each step count must divide the largest."
            )
        t0, T = self.setup.t0, self.setup.T
        if self.is_trajectory:
            dates = np.append(dates, self.times[~Grid.uniform(t0, T, count).holds(self.times)])
        return Grid.uniform(t0, T, count, dates)

    def run(self) -> Tensor:
        """Of shape (step counts, paths, times, d)."""
        setup, ranks = self.setup, self.setup.runtime.ranks
        out = _empty((len(self.grids), len(self.paths), len(self.times), setup.sde.dim), setup.x0)
        points = [grid.nearest(self.times - setup.t0) for grid in self.grids if self.is_trajectory]
        keep = [tuple(np.unique(each[each > 0]).tolist()) for each in points] or [()] * len(
            self.grids
        )
        tracks = [Track(self.stepper, *track) for track in zip(self.grids, keep, strict=True)]
        for number, each in enumerate(points):
            out[number, :, : int((each == 0).sum())] = setup.x0[:, None]
        sweep = Sweep(tracks, setup.x0, setup.T, self.seed)
        ranks.gather(None, sweep.name(self.paths))
        first, own = self.paths.start, ranks.share(self.paths)
        with progress.task("Simulating") as show:
            for block in sweep.blocks(self.paths, shared=True):
                rows = out[:, block.paths.start - first : block.paths.stop - first]
                for stretches in block.stretches():
                    for number, (done, states) in stretches.items():
                        _fill(
                            rows[number],
                            points[number],
                            keep[number][done : done + len(states)],
                            states,
                        )
                    done_paths = block.paths.start - own.start + block.share_done * len(block.paths)
                    show(done_paths / len(own))
                if not self.is_trajectory:
                    for number, end in enumerate(block.ends):
                        rows[number].copy_(end[:, None])
        for source in range(ranks.count):
            part = ranks.share(range(len(self.paths)), source)
            ranks.copy_from(source, out[:, part.start : part.stop])
        return out

    def as_asked(self, states: Tensor) -> Tensor:
        """With the times in the order of `save_at`, or without that axis."""
        if not self.is_trajectory:
            return states[..., 0, :]
        if np.array_equal(self._places, np.arange(len(self.times))):
            return states
        return states[..., torch.from_numpy(self._places), :]

    def replay(self) -> Replay:
        setup, (grid,) = self.setup, self.grids
        if self.scheme.array != "torch":
            raise InputError(
                f"differentiable=True, but scheme={self.scheme.name!r} is written in NumPy: use a "
                "scheme in torch."
            )
        tracked = Stepper(
            setup.sde, self.scheme, setup.x0, setup.t0, setup.runtime, differentiable=True
        )
        points = tuple(grid.nearest(self.times - setup.t0).tolist())
        return Replay(self.stepper, tracked, grid, points, self.paths, self.seed)


def _checked_times(save_at: Any, uniform: Grid) -> np.ndarray:
    """A time that is a point of the grid but for the rounding of its dtype becomes that point."""
    times = arguments.finite_tensor("save_at", save_at).cpu().numpy()
    if times.ndim != 1 or len(times) == 0:
        raise InputError(f"save_at={save_at!r}: pass a list of one or more times.")
    is_single = str(getattr(save_at, "dtype", "")).endswith("float32")
    points = uniform.nearest(times - uniform.t0)
    on_grid = uniform.holds(times, FLOAT32_EPS if is_single else FLOAT64_EPS)
    # Just outside the span there is no other time that could be meant.
    is_outside = (times < uniform.t0) | (times > uniform.T)
    if (is_wrong := is_outside & ~uniform.holds(times, FLOAT32_EPS)).any():
        raise InputError(
            f"save_at holds {times[is_wrong][0]:.10g}: pass times from t0={uniform.t0:.10g} to "
            f"T={uniform.T:.10g}."
        )
    return np.where(on_grid | is_outside, uniform.t0 + uniform.elapsed(points), times)


def _as_one_tensor(x0: Any) -> Any:
    """A list such as [spot, 0.04] would lose the gradients of its entries when it is converted."""
    if isinstance(x0, list | tuple) and (tensors := trees.tensors(x0)):
        options: dict[str, Any] = {"dtype": torch.float64, "device": tensors[0].device}
        return torch.stack([torch.as_tensor(_as_one_tensor(entry), **options) for entry in x0])
    return x0


def _empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    size = math.prod(shape) * like.itemsize
    remedy = "save fewer times, or take the paths in pieces with first_path="
    memory.require(f"the result for paths={shape[1]:,}", size, like.device, remedy)
    return like.new_empty(shape)


def _fill(rows: Tensor, points: np.ndarray, kept: Sequence[int], states: Tensor) -> None:
    """Copy the states at the `kept` points to the times that lie at those points."""
    start, stop = np.searchsorted(points, [kept[0], kept[-1] + 1])
    if stop - start > len(states):  # some times differ only by rounding
        states = states[torch.from_numpy(np.searchsorted(kept, points[start:stop]))]
    rows[:, start:stop] = states.transpose(0, 1)


def _warn_of_blow_ups(states: Tensor) -> None:
    """`states` has the axes (step counts, paths, times, d)."""
    if states.sum().isfinite():
        return
    parts = states.split(max(1, 2**20 // states[:, 0].numel()), dim=1)
    if blown_up := sum(int((~part.isfinite().all(dim=(0, 2, 3))).sum()) for part in parts):
        warnings.warn(
            f"{blown_up:,} of {states.shape[1]:,} paths blew up, and are in the result as inf or "
            "NaN. Take more steps or a stabler scheme, and check that paths stay in the equation's "
            "domain.",
            BlowUpWarning,
            stacklevel=3,
        )
