"""Simulated labels at given points: payoffs, level differences and pathwise gradients."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.learning.family import Family
from kolmoverify.learning.plan import Sampling
from kolmoverify.learning.tangents import pulled_back, with_tangents
from kolmoverify.multilevel import Grids, Level, LevelSampler, Reader
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import Timing
from kolmoverify.simulation import Carry, Grid

T = TypeVar("T")

EXAMPLES = 64
END_WORK_PER_INPUT = 10  # copying the start, the payoff, the sums
WITH_BACKWARD_PASS = 2  # over an eager step
TANGENT_END_WORK = 1.5  # over that of a plain path's start and payoff
MOST_TANGENT_INPUTS = 6  # a step's tangents cost the cube of the inputs
MOST_ENTRIES = 2**21  # of the starting points that are held at once
CENTRE_SAMPLES = 3  # the fewest whose median ignores a rare outcome


class Stream(IntEnum):
    """Each has noise of its own."""

    PILOT = 0
    TRAINING = 1
    REFIT = 2
    ERROR = 3
    TAILS = 4
    FIT_SEARCH = 5
    ERROR_SEARCH = 6


class NotFinite(Exception):
    """A label or a loss is NaN or infinite. The message says where."""


def step_pairs(steps: Sequence[int]) -> list[tuple[int, int]]:
    """The fine and the coarse step count of each level. The first has 0 for its coarse one."""
    return [(fine, coarse) for coarse, fine in itertools.pairwise((0, *steps))]


class Labels:
    """A sample is the mean over a path and its mirror image, unless `antithetic` is off.

    `sampling` starts as plain sampling at modelled costs, and a pilot or a checkpoint replaces it.
    """

    def __init__(
        self,
        problem: Kolmogorov,
        scheme: Any,
        seed: int,
        runtime: Runtime,
        *,
        antithetic: bool = True,
    ) -> None:
        self.runtime, self.ranks, self.device = runtime, runtime.ranks, runtime.device
        self.problem, self.box, self.seed = problem, problem.box, seed
        self.inputs, self._antithetic = len(self.box.names), antithetic
        self.paths_per_sample = 2 if antithetic else 1
        self.family = family = Family(problem)
        self.examples = self.box.lift(self.box.sample(EXAMPLES, seed)).to(self.device)
        self.members = members = family.members(self.examples, runtime)
        self.member = min(members, key=lambda each: len(each.sde.structure.classes))
        self.is_exact = scheme is None and problem.exact is not None
        for member in members:
            given = problem.exact if self.is_exact else scheme or "euler"
            self.scheme = member.fitting(given, problem.sde)
        self.weak_order = self.scheme.order("weak", self.member.sde.structure.classes) or 1.0
        self.scheme_name = "exact" if self.is_exact else self.scheme.name
        self.timing = Timing() if self.is_exact else family.timing(members)
        self._lifted = family.lifted(self.scheme, self.timing.dates)
        self._plain = self.sampler(runtime.compile)
        step_work = self._plain.stepper.cost(family.end)
        self.sampling = self.modelled = Sampling(1, step_work, END_WORK_PER_INPUT * self.inputs)

    def sampler(self, compile: bool | None, scheme: Scheme | None = None) -> LevelSampler:
        """A new sampler of the payoff, from lifted starts. By default it has the labels' scheme."""
        lifted = self._lifted if scheme is None else self.family.lifted(scheme, self.timing.dates)
        return self._sampler(lifted, self._read, compile)

    def grids(self, first_steps: int) -> Grids:
        return Grids(0.0, self.family.end, self.timing.dates, first_steps)

    def level(self, steps: int, coarse: int = 0) -> Level:
        """Its grids hold the dates, and are at least as fine as these counts of equal steps."""
        first = self.sampling.first_steps
        return self.grids(first).level(steps // first, coarse // first)

    def levels(self, steps: Sequence[int]) -> list[Level]:
        return [self.level(*pair) for pair in step_pairs(steps)]

    def work(self, level: Level, sampling: Sampling | None = None) -> float:
        """Of one sample, in normals drawn. By default, under the present sampling."""
        sampling, paths = sampling or self.sampling, self.paths_per_sample
        return paths * (level.cost * sampling.step_work + len(level.grids) * sampling.end_work)

    def gradient_work(self, level: Level) -> float:
        """Of one sample with its gradient."""
        end, modelled = self.family.end, self.modelled
        if self._tangent:
            added = level.cost * (self._tangent.stepper.cost(end) - modelled.step_work)
            added += TANGENT_END_WORK * modelled.end_work
        else:
            added = level.cost * WITH_BACKWARD_PASS * self._tracked.stepper.cost(end)
        # What makes plain labels slower than their model slows these down alike.
        slowdown = self.sampling.step_work / modelled.step_work
        return self.work(level) + self.paths_per_sample * added * slowdown

    @property
    def has_compiled_gradients(self) -> bool:
        return self._tangent is not None

    def generator(self, draw: int) -> torch.Generator:
        """For the points of this draw. Each rank has its own."""
        number = self.seed * 1_000_003 + draw + self.ranks.rank * 0x9E3779B9
        return torch.Generator("cpu").manual_seed(number % 2**32)

    def uniform(self, count: int, stream: Stream) -> Tensor:
        """Evenly spread fractions of the box, on the CPU. Each stream shifts them its own way."""
        shift = np.random.default_rng([self.seed, stream]).random(self.inputs)
        return self.box.fractions(count, self.seed).add_(torch.from_numpy(shift)).frac_()

    def values(
        self, points: Tensor, level: Level, samples: int, stream: Stream, draw: int
    ) -> Tensor:
        """Shape (points, samples), with NaN where a path blew up. Each stream, draw and rank has
        noise of its own."""
        lifted, tilt, count = self.box.lift(points), self.sampling.tilt, len(points)
        centre: Tensor | float = 0.0
        if tilt is not None and level.coarse is None:
            # Weights add noise in proportion to a payoff's distance from the centre, and u varies
            # over the box. So each point gets its own centre, from other paths.
            others = self._paths(count * CENTRE_SAMPLES, draw, spare=True)
            starts = lifted.repeat_interleave(CENTRE_SAMPLES, 0)
            plain = self._plain.terms(level, others, stream, starts).view(count, -1)
            centre = plain.median(1).values.repeat_interleave(samples, 0)
        paths, starts = self._paths(count * samples, draw), lifted.repeat_interleave(samples, 0)
        return self._plain.terms(level, paths, stream, starts, tilt, centre).view(count, -1)

    def with_gradients(
        self, lifted: Tensor, level: Level, samples: int, stream: Stream, draw: int
    ) -> tuple[Tensor, Tensor]:
        """Values (points, samples), and gradients in the lifted points (points, samples, n),
        from plain paths on one grid."""
        starts = lifted.repeat_interleave(samples, 0)
        paths, shape = self._paths(len(starts), draw), (len(lifted), samples)
        if self._tangent:
            both = self._tangent.terms(level, paths, stream, starts).unflatten(0, shape)
            return both[..., 0], both[..., 1:]
        starts, values, slopes = starts.requires_grad_(), [], []
        with torch.enable_grad():
            for block in self._tracked.blocks(level, paths, stream, starts):
                term = block.fine
                values.append(term.detach())
                slopes.append(torch.autograd.grad(term.sum(), block.start)[0][: len(term)])
        return torch.cat(values).view(shape), torch.cat(slopes).view(*shape, -1)

    def require_finite(self, values: Tensor, points: Tensor, level: Level) -> None:
        if not values.sum().isfinite():
            bad = ~values.reshape(len(points), -1).isfinite()
            point = ", ".join(
                f"{value:.4g}" for value in points[bad.any(1).int().argmax()][:6].tolist()
            )
            raise NotFinite(
                f"{int(bad.sum()):,} of {bad.numel():,} labels with {len(level.fine)} steps are "
                f"not finite, such as one from ({point}): a path blew up or left the payoff's "
                "domain. Guard the payoff, or choose a stabler scheme"
            )

    def ends(self, lifted: Tensor, grid: Grid) -> Tensor:
        """Where one plain path from each lifted start ends."""
        blocks = self._plain.blocks(Level(grid), range(len(lifted)), Stream.PILOT, lifted)
        return torch.cat([block.ends[0] for block in blocks])

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """For work that reads the clock as it goes. All ranks get its result, or its failure."""
        with self.ranks.failing_together((NotFinite, InputError), "the first rank's labels"):
            result: Any = None if self.ranks.rank else work()
        return self.ranks.gather(result, "the first rank's labels")[0]

    def _paths(self, count: int, draw: int, *, spare: bool = False) -> range:
        """Each draw has 2^32 path numbers, and the upper half of them are spare."""
        first = (draw << 32) + (1 << 31 if spare else 0) + self.ranks.rank * count
        return range(first, first + count)

    def _sampler(
        self, scheme: Scheme, read: Reader, compile: bool | None, *, differentiable: bool = False
    ) -> LevelSampler:
        setup = replace(self.member, x0=self.examples, runtime=self.runtime.compiling(compile))
        return LevelSampler(
            setup,
            scheme,
            read,
            self.seed,
            antithetic=self._antithetic,
            differentiable=differentiable,
        )

    @cached_property
    def _tracked(self) -> LevelSampler:
        """Its paths keep autograd's graph, so only their noise is compiled."""
        return self._sampler(self._lifted, self._read, self.runtime.compile, differentiable=True)

    @cached_property
    def _tangent(self) -> LevelSampler | None:
        """Its paths carry their tangents. That only pays where the step is compiled."""
        is_small = self._lifted.init is None and self.inputs <= MOST_TANGENT_INPUTS
        if not (is_small and self._is_fused(self._plain)):
            return None
        scheme = with_tangents(self._lifted, self.family.x)
        sampler = self._sampler(scheme, self._read_with_gradient, compile=True)
        return sampler if self._is_fused(sampler) else None

    def _is_fused(self, sampler: LevelSampler) -> bool:
        sampler.stepper.cost(self.family.end)  # compiles the step, if it can
        return sampler.stepper.is_fused

    def _read(self, carry: Carry) -> Tensor:
        value, unit = self.family.payoff(carry.x), self.sampling.unit
        value = value if carry.x.requires_grad else value.detach()
        return value if unit == 1 else value / unit

    def _read_with_gradient(self, carry: Carry) -> Tensor:
        """The payoff, and then its gradient at the end times the tangents: (paths, 1 + n)."""
        with torch.enable_grad():
            end = carry.x.detach().requires_grad_()
            value = self._read(Carry(end))
            (slope,) = torch.autograd.grad(value.sum(), end)
        gradient = pulled_back(slope[:, None], carry.state, self.family.x)[:, 0]
        return torch.cat([value.detach()[:, None], gradient], dim=1)
