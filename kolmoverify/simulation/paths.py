"""`simulate` and `simulate_coupled`: end points and trajectories."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments, memory, progress
from kolmoverify.errors import BlowUpWarning, InputError
from kolmoverify.noise import MAX_STEPS
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import quickest_form
from kolmoverify.sde import SDE
from kolmoverify.simulation.setup import MAX_PATHS, Setup
from kolmoverify.simulation.sweep import Stretch, Sweep, Track


def simulate(
    sde: SDE,
    scheme: Any = "euler",
    *,
    x0: Any,
    T: float,
    steps: int,
    paths: int,
    seed: int = 0,
    t0: float = 0.0,
    save_at: Any = None,
    first_path: int = 0,
    dtype: Any = torch.float64,
    device: Any = "cpu",
    compile: bool | None = None,
) -> Tensor:
    """Simulate paths from time t0 to T in equal steps.

    Args:
        scheme: a built-in name, or a function under `@kv.scheme`.
        x0: a number, shape (d,), or (paths, d).
        save_at: times on the grid at which to keep the state.
        first_path: the index of the first path. A path depends on the seed and its index alone,
            so a large job can be taken in pieces.
        compile: by default the step is compiled when the job repays it.

    Returns:
        The states at T, (paths, d), or with `save_at` (paths, times, d). Paths that blow up stay
        in the result, and a `BlowUpWarning` counts them.

    >>> gbm = SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)
    >>> simulate(gbm, "euler", x0=1.0, T=1.0, steps=4, paths=100, save_at=[0, 0.5, 1]).shape
    torch.Size([100, 3, 1])
    """
    setup = Setup.of(sde, x0, T, t0, dtype, Runtime.of(device, compile), paths)
    return _run(setup, scheme, [steps], paths, seed, save_at, first_path)[0]


def simulate_coupled(
    sde: SDE,
    scheme: Any = "euler",
    *,
    x0: Any,
    T: float,
    steps: Sequence[int],
    paths: int,
    seed: int = 0,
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
    return _run(setup, scheme, steps, paths, seed, save_at, first_path)


def _run(
    setup: Setup,
    scheme: Any,
    counts: Sequence[int],
    paths: int,
    seed: int,
    save_at: Any,
    first_path: int,
) -> Tensor:
    paths, ranks = int(paths), setup.runtime.ranks
    stepper = setup.stepper(quickest_form(setup.fitting(scheme), setup.sde))
    tracks = [Track(stepper, arguments.count("steps", n, most=MAX_STEPS)) for n in counts]
    first = arguments.count("first_path", first_path, least=0, most=MAX_PATHS)
    sweep = Sweep(tracks, setup.x0, setup.T, arguments.seed(seed))
    record = save_at is not None
    saved = [_grid_steps(save_at if record else [setup.T], setup, track.steps) for track in tracks]
    out = _empty((len(tracks), paths, len(saved[0][0]), setup.sde.dim), setup.x0)
    for number, (steps, slots) in enumerate(saved):
        out[number][:, slots[steps == 0]] = setup.x0[:, None]
    job = range(first, first + paths)
    ranks.gather(None, sweep.name(job))
    own = ranks.share(job)
    with progress.task("Simulating") as show:
        for block in sweep.blocks(job, record=record, shared=True):
            rows = out[:, block.paths.start - first : block.paths.stop - first]
            for stretches in block.stretches():
                for number, stretch in stretches.items() if record else ():
                    _keep(stretch, *saved[number], rows[number])
                done = block.paths.start - own.start + block.share_done * len(block.paths)
                show(done / len(own))
            if not record:
                for number, end in enumerate(block.ends):
                    rows[number].copy_(end[:, None])
    for source in range(ranks.count):
        part = ranks.share(range(paths), source)
        ranks.copy_from(source, out[:, part.start : part.stop])
    blown_up = 0
    if not out.sum().isfinite():
        parts = out.split(max(1, 2**20 // out[:, 0].numel()), dim=1)
        blown_up = sum(int((~part.isfinite().all(dim=(0, 2, 3))).sum()) for part in parts)
    if blown_up:
        warnings.warn(
            f"{blown_up:,} of {paths:,} paths blew up, and are in the result as inf or NaN. Take "
            "more steps or a stabler scheme, and check that paths stay in the equation's domain.",
            BlowUpWarning,
            stacklevel=3,
        )
    return out if record else out[:, :, 0]


def _empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    size = math.prod(shape) * like.itemsize
    remedy = "save fewer times, or take the paths in pieces with first_path="
    memory.require(f"the result for paths={shape[1]:,}", size, like.device, remedy)
    return like.new_empty(shape)


def _keep(stretch: Stretch, steps: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Copy the states at those of `steps` that the stretch holds into their `slots`."""
    done, states = stretch
    i, j = torch.searchsorted(steps, torch.tensor([1, len(states) + 1]) + done).tolist()
    if i < j:
        rows[:, _as_slice(slots[i:j])] = states[_as_slice(steps[i:j] - done - 1)].transpose(0, 1)


def _as_slice(indices: Tensor) -> Any:
    """Evenly rising indices as a slice, through which copying is far faster."""
    gaps = indices.diff().unique().tolist()
    if len(gaps) > 1 or min(gaps, default=1) < 1:
        return indices
    return slice(int(indices[0]), int(indices[-1]) + 1, *gaps)


def _grid_steps(save_at: Any, setup: Setup, steps: int) -> tuple[Tensor, Tensor]:
    """The step numbers of the times in rising order, and the place of each in `save_at`."""
    times = arguments.finite_tensor("save_at", save_at).cpu()
    if times.ndim != 1 or len(times) == 0:
        raise InputError(f"save_at={save_at!r}: pass a list of one or more times.")
    h = (setup.T - setup.t0) / steps
    numbers = ((times - setup.t0) / h).round().clamp(0, steps)
    nearest = setup.t0 + numbers * h
    # Times are often made in float32, as by torch.linspace.
    slack = min(h / 4, 4 * torch.finfo(torch.float32).eps * max(abs(setup.t0), abs(setup.T)))
    if (off := (times - nearest).abs() > slack).any():
        raise InputError(
            f"save_at holds {times[off][0]:.10g}, which is not on the grid of {steps} steps from "
            f"{setup.t0:g} to {setup.T:g}: use {nearest[off][0]:.10g}, or change steps."
        )
    ordered = numbers.long().sort()
    return ordered.values, ordered.indices
