"""Simulated labels at given points: payoffs, level differences and pathwise gradients."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.learning.family import Family, mirrored
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime
from kolmoverify.simulation import Block, Setup, Stepper, Sweep, Track

# Work is counted in normals drawn. It is a model and not a clock, so that a
# seed and a step count fix every choice.
WORK_PER_SECOND = 1e9
WORK_PER_LABEL = 10  # per input: copying the start, the payoff, the sums
WITH_BACKWARD_PASS = 3
MOST_COMPILED_DIM = 128  # beyond it, compiling takes much of a usual budget
MOST_ENTRIES = 2**21  # of the starting points that are held at once


class Stream(IntEnum):
    PILOT = 0
    TRAINING = 1
    REFIT = 2
    ERROR = 3


class Level(NamedTuple):
    """The payoff with `steps`, less that with `coarse` steps on the same path unless that is 0."""

    steps: int
    coarse: int = 0


class NotFinite(Exception):
    """A label or a loss is NaN or infinite. The message says where."""


class Labels:
    """A sample is the mean over a path and its mirror image, unless `antithetic` is off."""

    def __init__(
        self,
        problem: Kolmogorov,
        scheme: Any,
        seed: int,
        runtime: Runtime,
        *,
        antithetic: bool = True,
    ) -> None:
        self.runtime, self.ranks, device = runtime, runtime.ranks, runtime.device
        self.problem, self.box, self.seed, self.device = problem, problem.box, seed, device
        self.family = family = Family(problem)
        starts = self.box.lift(self.box.sample(64)).to(device)
        # The noise class is probed for one member of the family, in general position.
        typical = self.box.lift(self.box.at(torch.full((1, len(self.box.names)), 0.618))).to(device)
        member = family.member(problem.sde, lambda x: typical.expand(len(x), -1))
        setup = Setup.of(
            member, starts[:, family.x], family.end, runtime=runtime, paths=len(starts)
        )
        self.is_exact = scheme is None and problem.exact is not None
        chosen = setup.fitting(problem.exact if self.is_exact else scheme or "euler", problem.sde)
        self.weak_order = chosen.order("weak", setup.sde.structure.classes) or 1.0
        self.scheme_name = "exact" if self.is_exact else chosen.name
        twins = [family.lifted(chosen), mirrored(family.lifted(chosen))][: 1 + antithetic]
        # Fixed at the start on a CPU, so that a resumed run repeats the unbroken one to the bit.
        compile = problem.sde.dim <= MOST_COMPILED_DIM if starts.is_cpu else None
        self._steppers = [
            Stepper(setup.sde, twin, starts, 0.0, runtime.compiling(compile)) for twin in twins
        ]
        self._tracked = [
            Stepper(setup.sde, twin, starts, 0.0, runtime, differentiable=True) for twin in twins
        ]
        self._step_work = self._steppers[0].cost(family.end)
        self._gradient_work = WITH_BACKWARD_PASS * self._tracked[0].cost(family.end)
        if not family.payoff(starts).isfinite().all():
            raise InputError("payoff is not finite on the box: guard it, or shrink the box.")

    def work(self, level: Level, *, gradients: bool = False) -> float:
        """Of one sample."""
        per_path = sum(level) * (self._gradient_work if gradients else self._step_work)
        ends = (1 + bool(level.coarse)) * WORK_PER_LABEL * len(self.box.names)
        return len(self._steppers) * (per_path + ends)

    def generator(self, draw: int) -> torch.Generator:
        """For the points of this draw. Each rank has its own."""
        number = self.seed * 1_000_003 + draw + self.ranks.rank * 0x9E3779B9
        return torch.Generator().manual_seed(number % 2**32)

    def values(
        self, points: Tensor, level: Level, samples: int, stream: Stream, draw: int
    ) -> Tensor:
        """Shape (points, samples). Each stream and draw has noise of its own, and so has each rank
        but in the pilot, which all must see alike."""
        starts = self.box.lift(points).repeat_interleave(samples, 0)
        blocks = self._blocks(self._steppers, starts, level, stream, draw)
        return torch.cat([self._label(block, level) for block in blocks]).view(len(points), samples)

    def with_gradients(
        self, lifted: Tensor, steps: int, samples: int, stream: Stream, draw: int
    ) -> tuple[Tensor, Tensor]:
        """Values (points, samples), and gradients in the lifted points (points, samples, n)."""
        starts = lifted.repeat_interleave(samples, 0).requires_grad_()
        values, slopes = [], []
        with torch.enable_grad():
            for block in self._blocks(self._tracked, starts, Level(steps), stream, draw):
                label = self._label(block, Level(steps))
                values.append(label.detach())
                slopes.append(torch.autograd.grad(label.sum(), block.start)[0])
        return torch.cat(values).view(len(lifted), samples), torch.cat(slopes).view(
            len(lifted), samples, -1
        )

    def require_finite(self, values: Tensor, points: Tensor, level: Level) -> None:
        if not values.sum().isfinite():
            bad = ~values.view(len(points), -1).isfinite()
            point = ", ".join(
                f"{value:.4g}" for value in points[bad.any(1).int().argmax()][:6].tolist()
            )
            raise NotFinite(
                f"{int(bad.sum()):,} of {bad.numel():,} labels with {level.steps} steps are not "
                f"finite, such as one from ({point}): a path blew up or left the payoff's domain. "
                "Guard the payoff, or choose a stabler scheme"
            )

    def _blocks(
        self, steppers: list[Stepper], starts: Tensor, level: Level, stream: Stream, draw: int
    ) -> Iterator[Block]:
        tracks = [Track(stepper, steps) for steps in level if steps for stepper in steppers]
        sweep = Sweep(tracks, starts, self.family.end, self.seed, stream)
        first = (draw << 32) + (stream != Stream.PILOT) * self.ranks.rank * len(starts)
        return sweep.blocks(range(first, first + len(starts)))

    def _label(self, block: Block, level: Level) -> Tensor:
        twins, ends = len(self._steppers), block.finish()
        values = [self.family.payoff(end) for end in ends]
        label = sum(values[1:twins], values[0]) - sum(values[twins:])
        # A payoff such as x > 1 would hide a path that blew up.
        if not sum(end.detach().sum() for end in ends).isfinite():  # type: ignore[union-attr]
            label = label.masked_fill(~torch.cat(ends, 1).isfinite().all(1), torch.nan)
        return label / twins
