"""Order conditions of one step, checked without sampling noise.

Strong order p needs the pathwise terms right up to size h^p and the mean up to h^(p + 1/2)
(Milstein's theorem). Weak order p needs the moments of the increment right up to h^(p + 1/2).
For a scheme with state, they are read on a window of a few steps.
"""

import functools
import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.exact.extrapolation import Coefficient, Status, agreed
from kolmoverify.auditing.exact.nodes import Columns, Nodes
from kolmoverify.auditing.exact.reading import SiteReading
from kolmoverify.auditing.exact.requirements import MEAN, MOMENTS, PATHWISE, Requirement
from kolmoverify.auditing.exact.runner import Runner
from kolmoverify.auditing.exact.sites import Site, site_at, visits
from kolmoverify.auditing.exact.taylor import highest_orders
from kolmoverify.auditing.exact.windows import LONG, SHORT, SINGLE
from kolmoverify.errors import InputError
from kolmoverify.evidence import Verdict

KINDS = {"strong": (MEAN, PATHWISE), "weak": (MEAN, MOMENTS)}
HIGHEST_HALVES = 5
SMALLEST_FAULT = 0.01
"""For "holds", a fault of this share of the required terms must have been visible."""

# Times at which the step is read, and states at each. Other problems back up a regular one.
REGULAR_SITES, OTHER_SITES = (2, 2), (6, 2)
# Modelled seconds of one level of one requirement. A costly one is read at fewer sites.
REGULAR_SECONDS, OTHER_SECONDS = 4e-3, 5e-2
COSTLY = 2e-5  # seconds of one step of one path, from which each site keeps one state
SETTLING_ROOT, SETTLED = 2.0**-16, 1e-6


@dataclass(frozen=True)
class Condition:
    """One requirement at one site. `defect` is None if reading it would take too long."""

    requirement: Requirement
    reading: SiteReading
    defect: Coefficient | None

    @property
    def status(self) -> Status:
        return Status.UNCLEAR if self.defect is None else self.defect.status


class Examination:
    """A scheme's readings at all sites of a problem. `obstacle` says why there are none."""

    def __init__(self, bench: Bench, obstacle: str, seed: int) -> None:
        self.obstacle, self.steps, self.draws = obstacle, 1, False
        self._readings: list[tuple[SiteReading, SiteReading | None]] = []
        if not obstacle:
            self._prepare(bench, np.random.default_rng(seed))
        self.conditions = functools.cache(self._conditions)

    def _prepare(self, bench: Bench, generator: np.random.Generator) -> None:
        setup, is_regular = bench.setup, bool(bench.problem.regular)

        times, points = REGULAR_SITES if is_regular else OTHER_SITES
        dates = () if is_regular else setup.sde.structure.dates  # a smooth equation has none
        stops = visits(setup, times, points, generator, is_regular=is_regular)
        found = [site for t, x in stops if (site := site_at(setup, dates, t, x, generator))]
        if 2 * len(found) < times:
            self.obstacle = "the coefficients are not smooth where paths go"
            return
        runner = Runner(bench.stepper, found[0], LONG.steps)
        _require_finite(runner, found[0], bench.problem.name)
        if not runner.is_repeatable:
            self.obstacle = (
                "the step draws random numbers that cannot be replayed (ask for them with needs=)"
            )
            return
        window = SHORT if runner.remembers else SINGLE
        self.steps, self.draws = window.steps, runner.draws
        self._seconds = REGULAR_SECONDS if is_regular else OTHER_SECONDS
        if runner.seconds * window.steps > COSTLY or runner.draws:
            found = [replace(site, x=site.x[-1:]) for site in found]
        # Every noise class has battery problems with one noise, and those show a kink cheaply.
        seeks_kinks = runner.noise_dim == 1 or not is_regular or bool(runner.scheme.models)
        for site in found:
            reading = functools.partial(
                SiteReading,
                runner,
                site if is_regular else _settled(runner, site),
                seed=int(generator.integers(2**63)),
                seeks_kinks=seeks_kinks,
            )
            self._readings.append((reading(window), reading(LONG) if runner.remembers else None))

    def _conditions(self, requirement: Requirement) -> list[Condition]:
        """One per site, up to the first that fails."""
        found = []
        for reading, longer in self._affordable(requirement):
            condition = Condition(requirement, reading, reading.defect(requirement))
            if longer and condition.defect and condition.status is not Status.ZERO:
                condition = _confirmed(condition, longer)
            found.append(condition)
            if condition.status is Status.DEFECT:
                break
        return found

    def _affordable(self, requirement: Requirement) -> list[tuple[SiteReading, SiteReading | None]]:
        """Spread over the problem. A single one is from the middle, where units are large."""
        if not self._readings:
            return []
        count = int(self._seconds / self._readings[0][0].seconds(requirement))
        if requirement.kind == PATHWISE:  # few nodes, so at least an early and a late site
            count = max(count, 2)
        elif count < 2 or self.draws:
            return [self._readings[len(self._readings) // 2]]
        places = np.linspace(0, len(self._readings) - 1, min(count, len(self._readings)))
        return [self._readings[round(place)] for place in places]


def _require_finite(runner: Runner, site: Site, problem: str) -> None:
    if not runner.is_finite:
        raise InputError(
            f"{runner.scheme.name} returned NaN or inf on {problem} at t={site.t:g}, "
            f"x={site.x[0].tolist()}: look for a division by zero, or a root or logarithm of a "
            "negative number."
        )


def _settled(runner: Runner, site: Site) -> Site:
    """Moved to where a vanishing step puts it. A scheme that projects onto the equation's domain
    owes nothing outside it."""
    columns = Columns.of(runner.scheme.needs, runner.noise_dim)
    at_rest = Nodes(columns, np.zeros((1, len(columns))))
    jump = np.nan_to_num(runner.moves(site, at_rest, SETTLING_ROOT, (1,))[0, 0], posinf=0, neginf=0)
    if np.abs(jump).max() <= SETTLED:
        return site
    return replace(site, x=site.x + torch.from_numpy(jump * site.space_unit))


def _confirmed(condition: Condition, longer: SiteReading) -> Condition:
    """A state may need more steps to warm up or to let go of old noise, so a defect counts only
    if a longer window shows the same."""
    first, second = condition.defect, longer.defect(condition.requirement)
    if first is None or second is None:
        return replace(condition, defect=None)
    if second.status is Status.ZERO:
        return Condition(condition.requirement, longer, second)
    # A step that moves x however small h is reads other states later on, so its defect changes.
    if condition.requirement.halves == 0 and second.status is Status.DEFECT:
        return condition
    return replace(condition, defect=agreed(first, second))


class Conditions:
    """Those of strong or of weak orders, up to the order `highest`. They are read on demand."""

    def __init__(self, examination: Examination, kind: str, highest: float) -> None:
        self._examination, self._kind = examination, kind
        self.obstacle, self.steps = examination.obstacle, examination.steps
        self.highest = 0.0 if self.obstacle else highest

    def defects(self, order: float) -> list[Condition]:
        """The largest failed conditions that this order needs."""
        for _, requirements in itertools.groupby(self._needed(order), lambda r: r.halves):
            read = [c for each in requirements for c in self._examination.conditions(each)]
            if failed := [condition for condition in read if condition.status is Status.DEFECT]:
                return failed
        return []

    def judge(self, order: float) -> Verdict:
        if self.defects(order):
            return Verdict.REFUTED
        is_met = order <= self.highest and all(c.status is Status.ZERO for c in self._read(order))
        if is_met and self.resolution(order) <= SMALLEST_FAULT:
            return Verdict.HOLDS
        return Verdict.INCONCLUSIVE

    def resolution(self, order: float) -> float:
        """The largest fault that could hide, as a share of the required terms of its size, or of
        one step's move where nothing is required. It is inf where nothing was read."""
        if order > self.highest:
            return math.inf
        return max(_resolution(self._examination.conditions(r)) for r in self._needed(order))

    def why_silent(self, order: float) -> str:
        if self.obstacle:
            return self.obstacle
        if order > self.highest:
            return f"it covers orders up to {self.highest:g} on this equation"
        if self._examination.draws:
            return "the step draws random numbers of its own (ask for them with needs=)"
        if any(condition.defect is None for condition in self._read(order)):
            return "its means would take too long with this many noises (try fewer)"
        if all(condition.status is Status.ZERO for condition in self._read(order)):
            return "rounding hides the terms of so weak a noise (try a stronger one)"
        return "the step is not smooth or not precise enough (for coin flips, use needs=)"

    @property
    def attained(self) -> float:
        orders = np.arange(0.5, self.highest + 0.25, 0.5)
        held = itertools.takewhile(lambda order: self.judge(order) is Verdict.HOLDS, orders)
        return float(max(held, default=0.0))

    def _needed(self, order: float) -> list[Requirement]:
        """The largest terms first."""
        offsets = (False, True) if self.steps > 1 else (False,)
        every = itertools.product(range(HIGHEST_HALVES + 1), KINDS[self._kind], offsets)
        requirements = [Requirement(kind, halves, offset) for halves, kind, offset in every]
        return [each for each in requirements if each.needed_from <= min(order, self.highest)]

    def _read(self, order: float) -> list[Condition]:
        return [c for each in self._needed(order) for c in self._examination.conditions(each)]


def _resolution(conditions: list[Condition]) -> float:
    """Of one requirement. The site where its terms are largest shows a faulty factor best."""
    defects = [condition.defect for condition in conditions if condition.defect]
    if len(defects) < len(conditions):
        return math.inf
    shares = [found.bound / np.max(found.scale) for found in defects if np.any(found.scale)]
    return float(max(min(shares, default=0.0), *(found.bound for found in defects)))


def one_step_conditions(
    bench: Bench, obstacle: str = "", *, seed: int = 0
) -> dict[str, Conditions]:
    """The "strong" and "weak" conditions. A given `obstacle` is a reason to read nothing."""
    examination, highest = Examination(bench, obstacle, seed), highest_orders(bench.setup.sde)
    return {kind: Conditions(examination, kind, highest[kind]) for kind in KINDS}
