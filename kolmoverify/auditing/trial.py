"""One scheme on one problem: both kinds of evidence, and how they combine."""

import functools
from dataclasses import dataclass, replace

from kolmoverify.auditing import hygiene
from kolmoverify.auditing.battery import Case
from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.diagnosis import Diagnosis, diagnose
from kolmoverify.auditing.one_step import Conditions, one_step_conditions
from kolmoverify.auditing.whole_paths import Effort, WholePaths
from kolmoverify.evidence import Basis, Judgement, Verdict
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme

LIMIT = "limit"


@dataclass(frozen=True)
class Ruling:
    """`verdict` is None for an order that is only measured, and `attained` is then the order that
    one step shows, if it can."""

    trial: "Trial"
    verdict: Verdict | None
    local: str
    paths: Judgement | None
    diagnosis: Diagnosis | None = None
    attained: float | None = None
    local_verdict: Verdict = Verdict.INCONCLUSIVE
    informs: bool = False
    """The equation may be outside the order theorems, and then may deny any scheme its order."""

    @property
    def refutes(self) -> bool:
        return self.verdict is Verdict.REFUTED and not self.informs

    @property
    def basis(self) -> Basis:
        if self.paths is None:
            return Basis.EXACT
        return Basis.SAMPLING if self.local_verdict is Verdict.INCONCLUSIVE else Basis.BOTH

    def __str__(self) -> str:
        paths = f" Whole paths: {self.paths.reason}" if self.paths else ""
        return f"{self.trial.name}. One step: {self.local}.{paths}"


class Trial:
    def __init__(
        self, scheme: Scheme, case: Case, seed: int, stream: int, effort: Effort, runtime: Runtime
    ) -> None:
        self.scheme, self.case, self.name = scheme, case, case.problem.name
        self._options, self._runtime = (seed, stream, effort), runtime
        self.bench = Bench(case.problem, scheme, runtime.on_cpu())
        self.classes = self.bench.setup.sde.structure.classes
        self.flaw = hygiene.flaw(self.bench)

    @functools.cached_property
    def conditions(self) -> dict[str, Conditions]:
        obstacle = self.flaw[0] if self.flaw[0] == hygiene.BATCH_DEPENDENCE else ""
        return one_step_conditions(self.bench, obstacle, seed=self._options[0])

    @functools.cached_property
    def paths(self) -> WholePaths:
        on_cpu = self._runtime.device.type == "cpu"
        bench = self.bench if on_cpu else Bench(self.case.problem, self.scheme, self._runtime)
        return WholePaths(bench, *self._options)

    @functools.cached_property
    def is_regular(self) -> bool:
        if (regular := self.case.problem.regular) is not None:
            return regular
        return self.paths.pilot.is_regular(self.paths.seed, self.paths.effort.most)

    @property
    def cost(self) -> int:
        return self.paths.cost if "paths" in vars(self) else 0

    def claim(self, kind: str) -> float | None:
        return 0.5 if kind == LIMIT else self.scheme.order(kind, self.classes)

    def rule(self, kind: str) -> Ruling:
        """`kind` is "strong", "weak" or LIMIT."""
        order = self.claim(kind)
        # A scheme that claims no strong order need only converge in law.
        pathwise = kind == "strong" or (kind == LIMIT and self.claim("strong") is not None)
        conditions = self.conditions["strong" if pathwise else "weak"]
        ruling = self._measure(conditions) if order is None else self._judge(conditions, order)
        decided = ruling.local_verdict is not Verdict.INCONCLUSIVE
        if not self.case.needs_paths and (decided or order is None):
            return ruling
        refuted = ruling.verdict is Verdict.REFUTED
        # Sampling can rarely resolve a weak order, so where the theorem applies it need only not
        # object.
        excused = not (refuted or order is None or self.scheme.models or self.is_regular)
        enough = (
            refuted or excused or order is None or (kind == "weak" and decided and self.is_regular)
        )
        if kind == LIMIT:
            found = self.paths.limit(pathwise=pathwise)
        elif kind == "strong" and order and not (enough or self.is_regular):
            found = self.paths.strong_where_rough(order)
        elif kind == "strong":
            found = self.paths.strong(order, insist=not enough)
        else:
            found = self._weak_on_paths(order, insist=not enough)
        if order is None:
            return replace(ruling, paths=found)
        objects = found.verdict is Verdict.REFUTED
        verdict = ruling.verdict if enough and not objects else found.verdict
        excused = excused or (objects and not refuted and self._kink_explains(order))
        return replace(ruling, verdict=verdict, paths=found, informs=excused)

    def _kink_explains(self, order: float) -> bool:
        """The reference solver keeps its order on kinks that cost other right schemes theirs."""
        open_question = self.case.problem.regular is None and not self.scheme.models
        return open_question and order > 0.5 and self.paths.pilot.roughness.kinks

    def _weak_on_paths(self, order: float | None, *, insist: bool) -> Judgement:
        if not (order and insist and self.case.problem.expectation is not None):
            return self.paths.weak(order, insist=insist)
        # Differences between levels can hide a bias that the exact mean shows.
        bias = self.paths.payoff_errors(insist=True)
        against_exact, found = bias.judge(order), self.paths.weak(order, insist=True)
        lingers = not bias.floors[-1] and against_exact.verdict is not Verdict.HOLDS
        if not (lingers or against_exact.verdict is Verdict.REFUTED):
            return found
        self.paths.curves["weak"] = bias
        size = (
            f"Against the exact mean the bias is still {bias.errors.value[bias.resolved[-1]]:.2g}."
        )
        return replace(against_exact, reason=f"{size} {against_exact.reason}")

    def _judge(self, conditions: Conditions, order: float) -> Ruling:
        verdict, diagnosis = conditions.judge(order), None
        if verdict is Verdict.REFUTED:
            diagnosis = diagnose(self.name, conditions.defects(order))
            local = diagnosis.summary.removesuffix(".")
        elif verdict is Verdict.HOLDS:
            local = "every condition is met"
        else:
            local = f"does not apply, since {conditions.why_silent(order)}"
        return Ruling(self, verdict, local, None, diagnosis, local_verdict=verdict)

    def _measure(self, conditions: Conditions) -> Ruling:
        order = conditions.attained
        beyond = conditions.judge(order + 0.5)
        if beyond is Verdict.REFUTED:
            return Ruling(self, None, f"order {order:g}", None, None, order, Verdict.HOLDS)
        if order:
            return Ruling(self, None, f"order {order:g} or more", None, None, order, Verdict.HOLDS)
        return Ruling(self, None, f"does not apply, since {conditions.why_silent(0.5)}", None)

    def solves_other_calculus(self) -> bool:
        """Whether the limit would be right if the scheme declared the other calculus."""
        other = "ito" if self.scheme.calculus == "stratonovich" else "stratonovich"
        if "additive" in self.classes or not self.bench.setup.sde.structure.differentiable:
            return False
        twin = WholePaths(
            Bench(self.case.problem, self.scheme.claiming(calculus=other)), *self._options
        )
        return twin.limit(pathwise=self.claim("strong") is not None).verdict is Verdict.HOLDS
