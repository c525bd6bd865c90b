"""One scheme on one problem: both kinds of evidence, and how they combine."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from kolmoverify.auditing import hygiene
from kolmoverify.auditing.battery import Case
from kolmoverify.auditing.convergence import Bench
from kolmoverify.auditing.diagnosis import Diagnosis, diagnose
from kolmoverify.auditing.one_step import Conditions, one_step_conditions
from kolmoverify.auditing.whole_paths import Effort, WholePaths
from kolmoverify.evidence import Basis, Judgement, Verdict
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
        self, scheme: Scheme, case: Case, seed: int, stream: int, effort: Effort, device: Any
    ) -> None:
        self.scheme, self.case, self.name = scheme, case, case.problem.name
        self._options, self._device = (seed, stream, effort), device
        self.bench = Bench(case.problem, scheme)
        self.classes = self.bench.setup.sde.structure.classes
        self.flaw = hygiene.flaw(self.bench)

    @functools.cached_property
    def conditions(self) -> dict[str, Conditions]:
        return one_step_conditions(self.bench, self.flaw[0])

    @functools.cached_property
    def paths(self) -> WholePaths:
        on_cpu = self._device.type == "cpu"
        bench = self.bench if on_cpu else Bench(self.case.problem, self.scheme, device=self._device)
        return WholePaths(bench, *self._options)

    @functools.cached_property
    def paths_decide(self) -> bool:
        """An equation outside the theorems may deny any scheme its order."""
        regular = self.case.problem.regular
        return bool(self.scheme.models) or (self.paths.is_regular() if regular is None else regular)

    @property
    def cost(self) -> int:
        return self.paths.cost if "paths" in vars(self) else 0

    def claim(self, kind: str) -> float | None:
        return 0.5 if kind == LIMIT else self.scheme.order(kind, self.classes)

    def rule(self, kind: str, *, paths: bool = True) -> Ruling:
        """`kind` is "strong", "weak" or LIMIT. Without `paths`, one step alone speaks."""
        order = self.claim(kind)
        # A scheme that claims no strong order need only converge in law.
        pathwise = kind == "strong" or (kind == LIMIT and self.claim("strong") is not None)
        conditions = self.conditions["strong" if pathwise else "weak"]
        ruling = self._measure(conditions) if order is None else self._judge(conditions, order)
        decided = ruling.local_verdict is not Verdict.INCONCLUSIVE
        if not paths or (not self.case.needs_paths and (decided or order is None)):
            return ruling
        if kind == LIMIT:
            found = self.paths.limit(pathwise=pathwise)
        elif kind == "strong":
            self.paths.strong(None if ruling.verdict is Verdict.REFUTED else order)
            found = self.paths.curves[kind].judge(order or 0.5)
        else:
            found = self._weak_on_paths(order, insist=not decided)
        if order is None:
            return replace(ruling, paths=found)
        if found.verdict is not Verdict.HOLDS and not self.paths_decide:
            reason = (
                f"{found.reason} This only informs, as the equation is outside the order theorems."
            )
            return replace(ruling, paths=replace(found, reason=reason))
        if Verdict.REFUTED in (ruling.verdict, found.verdict):
            verdict = Verdict.REFUTED
        else:
            # Sampling can rarely resolve a weak order, so there it need only not object.
            verdict = Verdict.HOLDS if kind == "weak" and decided else found.verdict
        return replace(ruling, verdict=verdict, paths=found)

    def _weak_on_paths(self, order: float | None, *, insist: bool) -> Judgement:
        found = self.paths.weak(order, insist=insist)
        if order and self.scheme.models and self.case.problem.expectation is not None:
            bias = self.paths.payoff_errors()
            if (against_exact := bias.judge(order)).verdict is Verdict.REFUTED:
                self.paths.curves["weak"] = bias
                size = f"Against the exact mean the bias is still {bias.errors.value[bias.resolved[-1]]:.2g}."
                return replace(against_exact, reason=f"{size} {against_exact.reason}")
        return found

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
