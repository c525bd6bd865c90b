"""How small a fault whole paths can see, found by planting faults in the reference solver.

A twin of the reference whose drift, noise or iterated integrals are too large ends a little way
off. That offset is the fault's mark. The regression of the scheme's own error on the mark tends,
as h falls, to the share by which the scheme has that term wrong. It sees a small fault long
before the slope does, because most of a right scheme's error is unrelated to the mark.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing.budget import Price
from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.pilot import Pilot
from kolmoverify.auditing.policy import LARGEST_HIDDEN_FAULT
from kolmoverify.auditing.reference import reference_for
from kolmoverify.evidence import GroupedMeans, Jackknife
from kolmoverify.evidence.verdicts import ERROR_RATE
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE
from kolmoverify.simulation import Stepper, Sweep, Track

DRIFT, NOISE, ITERATED = "drift", "noise", "term of the iterated integrals"
COARSER = 4
"""A bias that falls like sqrt(h) or faster halves between two steps of this ratio. So what is
left of it at the finer one is at most the change between the two."""
PATHS_FOR_MARKS = 4096  # in law. Twins share their paths, so this gives a mark to a few per cent
NO_MARK = 1e-9  # of a mean move: the equation has no such term


@dataclass(frozen=True)
class Share:
    """By which the scheme has a term wrong, at the finer step size."""

    term: str
    value: float
    change: float
    """Since the coarser step size."""
    radius: float
    """Sampling noise exceeds this, on a given side, with the chance ERROR_RATE."""
    strict_radius: float
    """Likewise on either side, with the chance that one check is allowed."""
    effect: float
    """How far that moves the end of a path, in mean moves."""

    @property
    def bound(self) -> float:
        return abs(self.value) + abs(self.change) + self.radius

    @property
    def stays(self) -> bool:
        """It falls more slowly than h^(1/8), at which it loses a fifth of itself, and is not so
        small that it would pass anyway."""
        least = abs(self.value) - self.strict_radius
        return least > max(5 * abs(self.change), LARGEST_HIDDEN_FAULT / 2)


def twins(bench: Bench) -> tuple[Stepper, dict[str, Stepper]]:
    """The reference solver, and by term its twins with the smallest fault that must show."""
    setup = bench.setup
    reference = reference_for(setup.sde)
    terms = [DRIFT, NOISE]
    if "additive" not in setup.sde.structure.classes and reference.strong == 1:
        terms.append(ITERATED)
    right = setup.stepper(reference) if bench.problem.exact else bench.truth
    return right, {term: setup.stepper(_with_fault(reference, term)) for term in terms}


def _with_fault(reference: Scheme, term: str) -> Scheme:
    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        moved = reference(sde, t, x, h, noise)
        drift, shake = sde.drift(t, x) * h, sde.diffuse(t, x, noise.dW)
        parts = {DRIFT: drift, NOISE: shake, ITERATED: moved - x - drift - shake}
        return moved + LARGEST_HIDDEN_FAULT * parts[term]

    return replace(reference, step=step, name=f"the reference with a fault in the {term}")


class Regression:
    """Of the scheme's error on each mark, with `steps` steps and with COARSER times fewer.

    Path by path, both are offsets of the end point. In law, both are shifts of the probes' means.
    """

    def __init__(
        self,
        bench: Bench,
        pilot: Pilot,
        planted: tuple[Stepper, dict[str, Stepper]],
        steps: int,
        seed: int,
        stream: int,
        *,
        pathwise: bool,
    ) -> None:
        self._bench, self._pilot, self._pathwise = bench, pilot, pathwise
        self._reference, faulty = planted
        self._faulty = {term: each for term, each in faulty.items() if pathwise or term != ITERATED}
        self._counts, self._keys = [steps // COARSER, steps], (seed, stream)
        self._steppers = [self._reference, bench.stepper]
        if pathwise:
            self._steppers += self._faulty.values()
        self._means = GroupedMeans()
        self._marks_in_law: Tensor | None = None
        self.h = (bench.setup.T - bench.setup.t0) / steps
        self.paths = self.cost = 0

    @property
    def price(self) -> Price:
        tracks = [(stepper, count) for stepper in self._steppers for count in self._counts]
        return Price.of(tracks, self.h * self._counts[-1])

    def add(self, paths: int, show: Callable[[float], None]) -> None:
        if not self._pathwise and self._marks_in_law is None:
            steppers, job = [self._reference, *self._faulty.values()], range(PATHS_FOR_MARKS)
            blocks = self._offsets(steppers, job, show, shared=False)
            sums = torch.stack([part.sum(-1, keepdim=True) for _, part in blocks])
            self._marks_in_law = sums.sum(0) / len(job)
        job, means = range(self.paths, self.paths + paths), GroupedMeans()
        for first, offsets in self._offsets(self._steppers, job, show, shared=True):
            error = offsets[:1]
            marks = offsets[1:] if self._marks_in_law is None else self._marks_in_law
            products = torch.broadcast_tensors((error * marks).sum(2), (marks * marks).sum(2))
            means.add(torch.stack(products), first)
        for part in self._bench.setup.runtime.ranks.gather(means, f"planted faults on {job}"):
            self._means.merge(part)
        self.paths += paths
        self.cost += paths * len(self._steppers) * sum(self._counts)

    def shares(self) -> list[Share]:
        """For each term that the equation has."""
        rows, found = self._means.means.rows, []  # (groups, product, term, step size)
        for number, term in enumerate(self._faulty):
            cross, square = rows[:, 0, number], rows[:, 1, number]
            mark = float(np.sqrt(square[0, -1]))
            if mark < NO_MARK:
                continue
            with np.errstate(all="ignore"):
                coarse, fine = map(Jackknife, (LARGEST_HIDDEN_FAULT * cross / square).T)
            value, change = float(fine.value), float(fine.value - coarse.value)
            radii = float(fine.radius(2 * ERROR_RATE)), float(fine.radius())
            found.append(
                Share(term, value, change, *radii, abs(value) * mark / LARGEST_HIDDEN_FAULT)
            )
        return found

    def _offsets(
        self, steppers: list[Stepper], job: range, show: Callable[[float], None], *, shared: bool
    ) -> Iterator[tuple[int, Tensor]]:
        """For each block its first path, and the offsets of the later steppers from the first:
        (stepper, step size, coordinate or probe, path)."""
        setup, grids = self._bench.setup, self._bench.grids(self._counts)
        tracks = [Track(stepper, grid) for stepper in steppers for grid in grids]
        for block in Sweep(tracks, setup.x0, setup.T, *self._keys).blocks(job, shared=shared):
            for _ in block.stretches():
                show(0.0)
            if self._pathwise:
                values = torch.stack([(end / self._pilot.scale).T for end in block.ends])
            else:
                values = torch.stack([self._pilot.probes(end) for end in block.ends])
            values = values.unflatten(0, (len(steppers), len(grids)))
            yield block.paths.start, values[1:] - values[:1]
