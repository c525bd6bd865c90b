"""The labels of a few fixed paths, which mark a checkpoint's scheme as well as its problem.

Checkpoints of format 1 have no other mark, so these numbers must never change. That is why they
are made here, path by path, and not by the trainer's sampler.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kolmoverify.multilevel import mirrored
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime
from kolmoverify.sde import SDE
from kolmoverify.simulation import Setup, Stepper, Sweep, Track
from kolmoverify.simulation.numpy_steps import on_tensors

POINTS, PATHS_PER_POINT, STEPS, STREAM = 8, 2, 16, 0


def marker_labels(
    problem: Kolmogorov, scheme: Any, seed: int, runtime: Runtime, *, mirror: bool
) -> Tensor:
    """Shape (points, paths). With `mirror`, each is the mean over a path and its mirror image."""
    box, runtime = problem.box, runtime.compiling(False)
    points = box.sample(POINTS).to(runtime.device)
    starts = points[:, int(box.has_time) :][:, : problem.sde.dim]
    ends = points[:, 0].tolist() if box.has_time else [float(problem.T)] * POINTS
    # The structure is found once, and holds for the whole family.
    first = _member(problem, problem.sde, points[0])
    setup = Setup.of(first, starts, max(ends), runtime=runtime, paths=POINTS)
    chosen = setup.fitting(scheme, problem.sde)
    chosen = on_tensors(chosen) if chosen.array == "numpy" else chosen
    twins = [chosen, mirrored(chosen)] if mirror else [chosen]
    labels = []
    for number, (point, start, end) in enumerate(zip(points, starts[:, None], ends, strict=True)):
        sde = _member(problem, setup.sde, point)
        tracks = [Track(Stepper(sde, twin, start, 0.0, runtime), STEPS) for twin in twins]
        paths = range(number * PATHS_PER_POINT, (number + 1) * PATHS_PER_POINT)
        for block in Sweep(tracks, start, end, seed, STREAM).blocks(paths):
            labels.append(torch.stack([_payoff(problem, point, x) for x in block.finish()]).mean(0))
    return torch.cat(labels).view(POINTS, PATHS_PER_POINT)


def _member(problem: Kolmogorov, sde: SDE, point: Tensor) -> SDE:
    """The equation with the parameters of one point of the box."""

    def coefficient(function: Callable[..., Tensor], names: list[str], t: Any, x: Tensor) -> Tensor:
        named = {name: point[problem.box.names.index(name)].expand(len(x), 1) for name in names}
        return function(t + torch.zeros_like(x[:, :1]) if problem.box.has_time else t, x, **named)

    given = (problem.sde.given_drift, problem.sde.given_diffusion)
    drift, diffusion = (functools.partial(coefficient, f, problem.read_by(f)) for f in given)
    return sde.with_coefficients(drift, diffusion)


def _payoff(problem: Kolmogorov, point: Tensor, x: Tensor) -> Tensor:
    names = problem.read_by(problem.payoff)
    named = {name: point[problem.box.names.index(name)].expand(len(x)) for name in names}
    if problem.payoff_takes_time:
        named["t"] = point[0].expand(len(x)) if problem.box.has_time else x.new_tensor(problem.T)
    values = torch.as_tensor(problem.payoff(x, **named)).detach().to(x)
    return values.masked_fill(~x.isfinite().all(1), torch.nan)
