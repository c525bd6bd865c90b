"""One scheme on one problem: gather the evidence on each claim, for the policy to judge."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from kolmoverify.auditing import hygiene, policy
from kolmoverify.auditing.battery import ORDERS, STRONG, WEAK, Case
from kolmoverify.auditing.budget import Budget, Price
from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.one_step import Conditions, one_step_conditions
from kolmoverify.auditing.policy import (
    LIMIT_ORDER,
    Action,
    Equation,
    Evidence,
    Limit,
    OneStep,
    Ruling,
    Seen,
    Sighting,
    Source,
)
from kolmoverify.auditing.truncation import is_truncating
from kolmoverify.auditing.whole_paths import Reading, Size, WholePaths
from kolmoverify.evidence import Verdict
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.sde import Timing

LIMIT = "limit"
GROWTH = 4  # from one look to the next, in paths or in steps
EXPLAINED = 0.25  # a change that leaves less than this share of an error was its cause
ROUGH_DEPTH = 16  # outside the theorems, only small steps show what the roughness costs

_ONE_STEP = {
    Verdict.HOLDS: OneStep.MET,
    Verdict.REFUTED: OneStep.DEFECT,
    Verdict.INCONCLUSIVE: OneStep.SILENT,
}


class Watch:
    """Follows one quantity on whole paths, from look to look."""

    def __init__(self, look: Callable[[Size], Reading | None]) -> None:
        self._look, self._size = look, Size()
        self._first_short_depth = 0.0
        self.reading: Reading | None = None
        self.sighting = Sighting()

    def take(self, action: Action, first_depth: int = 1, *, is_needed: bool) -> bool:
        """False if the budget does not allow it."""
        size = {
            Action.FIRST_LOOK: Size(depth=first_depth),
            Action.MORE_PATHS: replace(self._size, breadth=GROWTH * self._size.breadth),
            Action.SMALLER_STEPS: replace(self._size, depth=GROWTH * self._size.depth),
        }[action]
        if (reading := self._look(replace(size, is_needed=is_needed))) is None:
            return False
        self._size, self.reading = size, reading
        depth = size.depth / 2**reading.levels_lost_to_noise
        if reading.seen is Seen.SHORT:
            self._first_short_depth = self._first_short_depth or depth
        elif reading.seen in (Seen.CLEAR, Seen.NO_ERROR):
            self._first_short_depth = 0.0
        short_over = depth / self._first_short_depth if self._first_short_depth else 0.0
        looks = self.sighting.looks + 1
        # Smaller steps would show nothing new if even the last ones gained nothing.
        is_blurred = reading.levels_lost_to_noise >= math.log2(GROWTH)
        self.sighting = Sighting(reading.seen, looks, short_over, reading.hidden_fault, is_blurred)
        return True


class Trial:
    """`number` keeps this problem's random numbers apart from those of the others."""

    def __init__(
        self, scheme: Scheme, case: Case, seed: int, number: int, runtime: Runtime, budget: Budget
    ) -> None:
        self.scheme, self.case, self.name = scheme, case, case.problem.name
        self._seed, self._number, self._runtime, self._budget = seed, number, runtime, budget
        self.bench = self._bench(scheme, runtime.on_cpu())
        self.classes = self.bench.setup.sde.structure.classes
        span = self.bench.setup.T - self.bench.setup.t0
        price = Price.of([(self.bench.stepper, hygiene.CALLS)], span)
        with budget.spending(lambda: price.for_paths(hygiene.PATHS), price.eager_steps):
            self.flaw = hygiene.flaw(self.bench)
        self.inquiries = {kind: Inquiry(self, kind) for kind in (LIMIT, *case.first_orders)}

    def examine_every_order(self) -> None:
        self.inquiries |= {
            kind: Inquiry(self, kind) for kind in ORDERS if kind not in self.inquiries
        }

    def _bench(self, scheme: Scheme, runtime: Runtime) -> Bench:
        bench = Bench(self.case.problem, scheme, runtime)
        if not self.case.is_own:  # the battery is slow and smooth in t, so it needs no scan
            vars(bench.setup.sde.structure).update(timing=Timing(), quick_dates=())
        return bench

    @functools.cached_property
    def conditions(self) -> dict[str, Conditions]:
        obstacle = self.flaw.kind if self.flaw.kind == hygiene.BATCH_DEPENDENCE else ""
        return one_step_conditions(self.bench, obstacle, seed=self._seed + self._number)

    @functools.cached_property
    def paths(self) -> WholePaths:
        on_cpu = self._runtime.device.type == "cpu"
        bench = self.bench if on_cpu else self._bench(self.scheme, self._runtime)
        return WholePaths(bench, self._seed, self._number, self._budget)

    @property
    def has_paths(self) -> bool:
        return "paths" in vars(self)

    @functools.cached_property
    def is_truncating(self) -> bool:
        if self.flaw.kind:  # no two calls of it can be compared
            return False
        return is_truncating(self.bench, self.paths.pilot.stops, self.paths.pilot.first)

    def equation(self, *, thorough: bool) -> Equation:
        """Bisection is quick. The reference solver is tried where that finds a kink, or where a
        refutation would rest on the answer."""
        stated = self.case.problem.regular
        if stated:
            return Equation.REGULAR
        roughness = self.paths.pilot.roughness
        if roughness.jumps:
            return Equation.JUMPS
        if stated is not None or ((thorough or roughness.kinks) and not self._reference_is_fine):
            return Equation.ROUGH
        return Equation.KINKED if roughness.kinks else Equation.REGULAR

    @functools.cached_property
    def _reference_is_fine(self) -> bool:
        return self.paths.reference_keeps_its_order()

    def solves_other_calculus(self) -> bool:
        """Whether the limit would be right if the scheme declared the other calculus."""
        if "additive" in self.classes or not self.bench.setup.sde.structure.differentiable:
            return False
        other = "ito" if self.scheme.calculus == "stratonovich" else "stratonovich"
        bench = self._bench(self.scheme.claiming(calculus=other), self._runtime)
        twin = WholePaths(bench, self._seed, self._number, self._budget)
        errors = [
            reading.curve.errors.value[-1]
            for paths in (twin, self.paths)
            if (reading := paths.limit(Size(), pathwise=True)) and reading.curve
        ]
        return len(errors) == 2 and errors[0] < EXPLAINED * errors[1]


class Inquiry:
    """One claim on one problem. An order that is not claimed is only measured."""

    def __init__(self, trial: Trial, kind: str) -> None:
        self.trial, self.kind = trial, kind
        claimed = {each: trial.scheme.order(each, trial.classes) for each in ORDERS}
        self.claim = claimed.get(kind)
        self.order = self.claim or LIMIT_ORDER
        # A scheme that claims no strong order need only converge in law.
        self.pathwise = kind == STRONG or (kind == LIMIT and claimed[STRONG] is not None)
        self.watches = {Source.SLOPE: Watch(self._slope), Source.FAULTS: Watch(self._faults)}
        self.out_of_budget = False

    @property
    def is_judged(self) -> bool:
        return self.kind == LIMIT or self.claim is not None

    @property
    def conditions(self) -> Conditions:
        return self.trial.conditions[STRONG if self.pathwise else WEAK]

    @functools.cached_property
    def one_step(self) -> OneStep:
        return _ONE_STEP[self.conditions.judge(self.order)]

    @property
    def ruling(self) -> Ruling:
        return policy.decide(self.evidence)

    @property
    def evidence(self) -> Evidence:
        trial, case = self.trial, self.trial.case
        slope, faults = (self.watches[source].sighting for source in Source)
        objects = any(each.short_over or each.seen is Seen.LOW for each in (slope, faults))
        if self.one_step is OneStep.DEFECT:  # truncation would spoil the limit's terms as well
            could_be_truncation = trial.inquiries[LIMIT].one_step is not OneStep.MET
        else:
            could_be_truncation = objects or self.one_step is OneStep.SILENT
        return Evidence(
            self.claim,
            self.pathwise,
            self.one_step,
            slope,
            faults,
            limit=self._limit(),
            equation=trial.equation(thorough=slope.short_over > 1),
            tied=bool(trial.scheme.models),
            principal=case.principal,
            wants_paths=case.wants_paths,
            has_state=self.conditions.steps > 1,
            truncating=could_be_truncation and trial.is_truncating,
        )

    def advance(self) -> bool:
        """Gather what the policy asks for. False if it asks for nothing that the budget allows."""
        if self.out_of_budget:
            return False
        ruling = self.ruling
        if ruling.action is None:
            return False
        depth = ROUGH_DEPTH if self.kind == STRONG and self._is_rough else 1
        watch, is_needed = self.watches[ruling.source], ruling.verdict is not Verdict.HOLDS
        self.out_of_budget = not watch.take(ruling.action, depth, is_needed=is_needed)
        return not self.out_of_budget

    def glance(self) -> None:
        """A first look at whole paths, for a plot or a slope that decides nothing."""
        if self.watches[Source.SLOPE].reading is None:
            self.watches[Source.SLOPE].take(Action.FIRST_LOOK, is_needed=False)

    @property
    def _is_rough(self) -> bool:
        rough = self.trial.equation(thorough=False) in (Equation.ROUGH, Equation.JUMPS)
        return rough and bool(self.trial.scheme.models)

    def _limit(self) -> Limit:
        if self.kind == LIMIT:
            return Limit.RIGHT
        limit = self.trial.inquiries[LIMIT]
        ruling = limit.ruling
        if ruling.verdict is Verdict.REFUTED:
            return Limit.WRONG_PATHS if limit.pathwise else Limit.WRONG_LAW
        return Limit.OPEN if ruling.verdict is Verdict.INCONCLUSIVE else Limit.RIGHT

    def _slope(self, size: Size) -> Reading | None:
        paths = self.trial.paths
        if self.kind == LIMIT:
            return paths.limit(size, pathwise=self.pathwise)
        if self.kind == STRONG:
            return paths.strong(size, order=self.order, rough=self._is_rough)
        return paths.weak(size, order=self.order)

    def _faults(self, size: Size) -> Reading | None:
        # Weak order 1 needs the same terms as the limit, which may be read path by path.
        order = self.order if self.pathwise else LIMIT_ORDER
        pathwise = self.pathwise or self.trial.inquiries[LIMIT].pathwise
        return self.trial.paths.faults(size, order=order, pathwise=pathwise)
