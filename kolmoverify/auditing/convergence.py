"""Strong and weak errors of one scheme on one problem, with all step sizes on the same paths."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import schemes
from kolmoverify.auditing.budget import Price
from kolmoverify.auditing.reference import reference_for
from kolmoverify.evidence import ErrorCurve, GroupedMeans, Jackknife
from kolmoverify.multilevel import checked_payoff
from kolmoverify.problems import Problem
from kolmoverify.runtime import Runtime
from kolmoverify.simulation import Block, Grid, Sweep, Track

ERRORS, DIFFERENCES = "errors", "differences"
ROUNDING_STEPS = 16  # rounding errors per step that count as no error at all

Probes = Callable[[Tensor], Tensor]
"""The functions whose weak errors are taken: (paths, d) -> (functions, paths)."""


class Bench:
    """A scheme and the truth to compare it with, each checked and compiled once."""

    def __init__(self, problem: Problem, scheme: Any, runtime: Runtime | None = None) -> None:
        self.problem, self.setup = problem, problem.setup(runtime=runtime)
        self.stepper = self.setup.stepper(schemes.resolve(scheme))
        truth = schemes.resolve(problem.exact or reference_for(self.setup.sde))
        self.truth = self.setup.stepper(truth)

    def with_reference(self) -> "Bench":
        """The same problem, with the reference solver as the scheme."""
        bench = copy.copy(self)
        has_exact = self.problem.exact is not None
        bench.stepper = (
            self.setup.stepper(reference_for(self.setup.sde)) if has_exact else self.truth
        )
        return bench

    def grids(self, counts: Sequence[int]) -> list[Grid]:
        """Of about these many steps. With dates, each count must be a multiple of the least."""
        t0, T, dates = self.setup.t0, self.setup.T, self.setup.sde.structure.dates
        if not dates:
            return [Grid.uniform(t0, T, count) for count in counts]
        coarsest = Grid.between(t0, T, min(counts), dates)
        return [coarsest.refined(count // min(counts)) for count in counts]

    def payoff(self, x: Tensor) -> Tensor:
        payoff = self.problem.payoff
        return x.T if payoff is None else checked_payoff(payoff(x), x).detach().double()[None]


class Convergence:
    """Running means of the errors at rising step counts. `add` refines them with more paths.

    Without `truth`, each step count is compared with the next instead. Those differences fall at
    the same rate as the errors, cost far less and have no reference floor, but cannot see a wrong
    limit. A reference solver takes steps that are `refinement` times below the smallest.
    Distances are Euclidean in units of `scale`.
    """

    def __init__(
        self,
        bench: Bench,
        steps: Sequence[int],
        seed: int,
        *,
        stream: int = 0,
        truth: bool = True,
        refinement: int = 8,
        powers: Sequence[float] = (2,),
        over_grid: bool = False,
        probes: Probes | None = None,
        scale: Tensor | None = None,
    ) -> None:
        self.steps, self.powers, self.over_grid = list(steps), list(powers), over_grid
        self.paths = self.cost = 0
        self.blown_up = np.zeros(len(steps), int)
        self._probes, self._scale = probes or bench.payoff, scale
        runs = [(bench.stepper, count) for count in steps]
        levels = range(len(steps))
        self._pairs = {DIFFERENCES: [(level, level + 1) for level in levels[:-1]]}
        if truth:
            self._pairs[ERRORS] = [(level, len(steps)) for level in levels]
            if bench.problem.exact is not None:
                runs.append((bench.truth, steps[-1] if over_grid else steps[0]))
            else:
                finest = refinement * steps[-1]
                runs += [(bench.truth, finest), (bench.truth, finest // 2)]
                self._pairs["reference"] = [(len(steps) + 1, len(steps))]
        self._grids = bench.grids([count for _, count in runs])
        tracks = [
            Track(stepper, grid) for (stepper, _), grid in zip(runs, self._grids, strict=True)
        ]
        self._setup, self._steppers = bench.setup, [stepper for stepper, _ in runs]
        self._sweep = Sweep(tracks, bench.setup.x0, bench.setup.T, seed, stream)
        self._means: dict[tuple[str, str], GroupedMeans] = defaultdict(GroupedMeans)
        self._sizes: dict[str, float] = {}

    @property
    def steps_per_path(self) -> int:
        return sum(map(len, self._grids))

    @property
    def price(self) -> Price:
        tracks = zip(self._steppers, map(len, self._grids), strict=True)
        return Price.of(tracks, self._setup.T - self._setup.t0)

    def add(self, paths: int, show: Callable[[float], None] = lambda share: None) -> "Convergence":
        job = range(self.paths, self.paths + paths)
        ranks = self._setup.runtime.ranks
        own, blown_up = ranks.share(job), np.zeros_like(self.blown_up)
        means: dict[tuple[str, str], GroupedMeans] = defaultdict(GroupedMeans)
        for block in self._sweep.blocks(job, record=self.over_grid, shared=True):
            share = (block.paths.start - own.start) / len(own)
            for key, values in self._per_path(block, functools.partial(show, share)):
                means[key].add(values, block.paths.start)
            ends = torch.stack([end.sum(1) for end in block.ends[: len(self.steps)]])
            blown_up += (~ends.isfinite()).sum(1).cpu().numpy()
            self._sizes = self._sizes or self._typical_sizes(block.ends[-1])
            show((block.paths.stop - own.start) / len(own))
        parts = ranks.gather((means, blown_up, self._sizes), self._sweep.name(job))
        for means, blown_up, _ in parts:
            self.blown_up += blown_up
            for key, part in means.items():
                self._means[key].merge(part)
        self._sizes = next(sizes for *_, sizes in parts if sizes)
        self.paths += paths
        self.cost += paths * self.steps_per_path
        return self

    def strong(self, kind: str = ERRORS, power: float = 2) -> ErrorCurve:
        """The Lp norm at time T of the ERRORS or the DIFFERENCES."""
        norms = {name: self._root(name, power) for name in self._pairs}
        return self._curve(kind, norms, None, self._sizes["strong"])

    def strong_over_grid(self, power: float = 2) -> ErrorCurve:
        """The Lp norm of the largest error on each level's own grid."""
        norms = {name: self._root(name, power) for name in self._pairs}
        norms[ERRORS] = self._root("grid", power)
        return self._curve(ERRORS, norms, None, self._sizes["strong"])

    def weak(self, kind: str = ERRORS, probes: slice = slice(None)) -> ErrorCurve:
        """The Euclidean norm over the probes, so that one error changing sign does no harm."""
        means = {n: Jackknife(self._means["weak", n].means.rows[..., probes]) for n in self._pairs}
        norms = {
            name: m.map(lambda rows: np.linalg.norm(rows, axis=-1)) for name, m in means.items()
        }
        with np.errstate(over="ignore"):
            noise = np.linalg.norm(means[kind].standard_error, axis=-1)
        return self._curve(kind, norms, noise, self._sizes["weak"] + self._sizes["strong"])

    def bias(self, expectation: float) -> ErrorCurve:
        """The distance of the last probe's mean from its known value."""
        means = self._means["weak", "last probe"].means
        errors = means.map(lambda rows: np.abs(rows - expectation))
        return self._curve("bias", {"bias": errors}, means.standard_error, abs(expectation))

    def _per_path(
        self, block: Block, show: Callable[[], None]
    ) -> Iterator[tuple[tuple[str, str], Tensor]]:
        """Runs the block, and yields what is averaged, with paths as its last axis."""
        if self.over_grid:
            yield ("strong", "grid"), self._powers(self._largest_on_grid(block))
        else:
            for _ in block.stretches():
                show()
        ends = torch.stack([end.T for end in block.ends]).mT
        values = torch.stack([self._probes(end) for end in ends])
        for name, pairs in self._pairs.items():
            left, right = map(list, zip(*pairs, strict=True))
            yield ("strong", name), self._powers(self._square(ends[left] - ends[right]))
            yield ("weak", name), values[left] - values[right]
        yield ("weak", "last probe"), values[: len(self.steps), -1]

    def _typical_sizes(self, ends: Tensor) -> dict[str, float]:
        return {
            "strong": float(self._square(ends).nanmedian().sqrt()),
            "weak": float(self._probes(ends).abs().nan_to_num().mean(1).norm()),
        }

    def _curve(self, kind: str, norms: dict[str, Jackknife], noise: Any, size: float) -> ErrorCurve:
        grids = self._grids[: len(norms[kind].value)]
        steps = np.array([len(grid) for grid in grids])
        reference = norms["reference"].value[0] if kind == ERRORS and "reference" in norms else 0.0
        accumulated = np.sqrt(max(map(len, self._grids))) + steps
        rounding = ROUNDING_STEPS * np.finfo(float).eps * size * accumulated
        return ErrorCurve.of(
            [grid.longest for grid in grids],
            norms[kind],
            noise=noise,
            reference=reference,
            rounding=rounding,
        )

    def _square(self, difference: Tensor) -> Tensor:
        scaled = difference if self._scale is None else difference / self._scale
        return (scaled * scaled).sum(-1) if scaled.shape[-1] > 1 else scaled[..., 0] ** 2

    def _powers(self, squares: Tensor) -> Tensor:
        return torch.stack([squares ** (power / 2) for power in self.powers])

    def _root(self, name: str, power: float) -> Jackknife:
        means = self._means["strong", name].means
        return means[self.powers.index(power)].map(lambda rows: rows ** (1 / power))

    def _largest_on_grid(self, block: Block) -> Tensor:
        truth = len(self.steps)
        largest = block.ends[0].new_zeros(truth, len(block.paths))
        for stretches in block.stretches():
            for level in stretches.keys() & range(truth):
                (done, states), (truth_done, truth_states) = stretches[level], stretches[truth]
                ratio = len(self._grids[truth]) // len(self._grids[level])
                matching = truth_states[(done + 1) * ratio - truth_done - 1 :: ratio]
                largest[level] = largest[level].maximum(self._square(states - matching).amax(0))
        return largest
