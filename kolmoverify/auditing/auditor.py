"""`audit`: does a scheme have the orders that it claims, and if not, why?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kolmoverify import arguments, progress, schemes
from kolmoverify.auditing import adoption, hygiene, transition
from kolmoverify.auditing.battery import Case, as_problem, cases_for
from kolmoverify.auditing.budget import Budget
from kolmoverify.auditing.diagnosis import Diagnosis
from kolmoverify.auditing.orders import equations, order_findings
from kolmoverify.auditing.trial import Inquiry, Trial
from kolmoverify.errors import InputError
from kolmoverify.evidence import Finding, Report, Verdict
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.schemes.definition import Order
from kolmoverify.sde import NOISE_CLASSES

# The shares of a usual audit's time that have passed after one step, and after whole paths.
AFTER_ONE_STEP, AFTER_PATHS = 0.4, 0.7
GO_ON = "To go on, pass stop_early=False and seconds=600 (--seconds 600)."


@dataclass(frozen=True, repr=False)
class Audit(Report):
    """`diagnoses` explain the refuted claims, a wrong limit first, and then the simplest problem.
    `holds_for` lists the noise classes on which every claim holds, and `cost` counts the time steps
    on whole paths."""

    diagnoses: tuple[Diagnosis, ...] = ()
    holds_for: tuple[str, ...] = ()
    cost: int = 0

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.diagnoses[0] if self.diagnoses else None

    @property
    def reason(self) -> str:
        if not self.diagnoses:
            return super().reason
        first, *others = self.diagnoses
        refuted = next(finding for finding in self.findings if finding.reason == str(first))
        # A problem with more noises often shows which slip it was.
        more: list[str] = []
        for other in others:
            if not more and (new := [cause for cause in other.causes if cause not in first.causes]):
                more = new if other.problem == first.problem else [str(other)]
        more += [f.reason for f in [self["independence"]] if f.outcome is Verdict.REFUTED]
        narrower = (
            f"Every claim holds for {', '.join(self.holds_for)} noise." if self.holds_for else ""
        )
        return " ".join([str(refuted), *more, narrower]).strip()


def audit(
    scheme: Any,
    *,
    seed: int = 0,
    strong: Order = None,
    weak: Order = None,
    noise: str | tuple[str, ...] | None = None,
    sde: Any = None,
    battery: bool = True,
    notes: bool = True,
    stop_early: bool = False,
    seconds: float | None = None,
    device: Any = "cpu",
) -> Audit:
    """Check a scheme's claims by the order conditions of one step and on whole paths.

    Args:
        scheme: a built-in name, or a step function, with or without `@kv.scheme`.
        strong, weak, noise: give or override the scheme's claims.
        sde: an `SDE` (started at 1, to time 1) or a `Problem` to add, or a list of them.
        battery: False leaves out the built-in problems.
        notes: False leaves out what only informs: stability, float32, speed and so on.
        stop_early: skip the remaining problems once one refutes a claim.
        seconds: how long it may go on trying to decide. By default it does a fixed amount of
            work, at most about 15 seconds' worth, and the same seed gives the same verdict.
        device: where whole paths run.

    >>> result = audit("euler", strong=1.0, noise="scalar", notes=False)
    >>> print(result.verdict, result.diagnosis.term)
    refuted I_(1,1)
    """
    started = time.perf_counter()
    scheme = schemes.resolve(scheme).claiming(strong=strong, weak=weak, noise=noise)
    seed, runtime = arguments.seed(seed), Runtime.of(device)
    seconds = None if seconds is None else arguments.positive("seconds", seconds)
    # A solver that takes one path at a time is too slow to go on once it is refuted.
    stop_early = stop_early or (scheme.path_by_path and seconds is None)
    own = [] if sde is None else [*map(as_problem, sde if isinstance(sde, list | tuple) else [sde])]
    cases = cases_for(scheme, own, seed=seed, battery=battery)
    # Seeded, so that a step which draws from torch's own generator can be replayed too.
    with progress.task(f"Auditing {scheme.name}") as show, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed((seed + runtime.ranks.rank) % 2**64)
        budget = Budget(seconds, runtime.ranks, show)
        trials, unread = _gather(scheme, cases, seed, runtime, budget, stop_early=stop_early)
        has_stopped = stop_early and bool(_refuted(trials))
        if not has_stopped:
            _glance_at_the_usual_problems(trials)
        budget.reached(AFTER_PATHS)
        judged = list(order_findings(trials, budget.remedy, plots=not has_stopped))
        findings = [each.finding for each in judged]
        if has_stopped:
            findings = _cut_short(findings, f"The audit stopped at its first refutation. {GO_ON}")
        elif unread:
            findings = _cut_short(findings, f"{unread} problems were not reached. {budget.remedy}")
        if battery and not _refuted(trials) and budget.on_time():
            findings += transition.findings(scheme, seed)
        findings.append(hygiene.independence({trial.name: trial.flaw for trial in trials}))
        findings += adoption.findings(scheme, trials, seed, budget, notes=notes)
        findings += equations(trials)
    names = [trial.name for trial in trials]
    of_limit, *of_orders = (each.diagnosis for each in judged)
    diagnoses = sorted(filter(None, of_orders), key=lambda d: (not d.term, names.index(d.problem)))
    return Audit(
        f"Audit of {scheme.name}",
        tuple(findings),
        seed,
        time.perf_counter() - started,
        tuple(filter(None, [of_limit, *diagnoses])),
        () if unread or has_stopped else _classes_that_hold(trials),
        sum(trial.paths.cost for trial in trials if trial.has_paths),
    )


def _gather(
    scheme: Scheme,
    cases: list[Case],
    seed: int,
    runtime: Runtime,
    budget: Budget,
    *,
    stop_early: bool,
) -> tuple[list[Trial], int]:
    """The trials in the order of the cases, and how many that were due are left unread."""

    def start(case: Case) -> Trial:
        return Trial(scheme, case, seed, cases.index(case), runtime, budget)

    due = [case for case in cases if not case.follows_up]
    trials = _read_one_step(due, start, budget, stop_early=stop_early)
    _run_whole_paths(trials, stop_early=stop_early)
    if not (refuted := _refuted(trials)):
        return trials, len(due) - len(trials)

    # A claim for a narrow class can no longer lean on the same claim for a wider one. If the
    # audit is to stop, only a simpler problem is of use.
    reach = cases.index(refuted[0].trial.case) if stop_early else len(cases)
    further = [case for case in cases[:reach] if case.follows_up]
    if budget.allows_another_lap():
        trials += _read_one_step(further, start, budget, stop_early=stop_early)
    trials.sort(key=lambda trial: cases.index(trial.case))
    if not stop_early:
        for trial in trials:
            trial.examine_every_order()
        _run_whole_paths(trials, stop_early=False)
    return trials, len(due) + len(further) - len(trials)


def _read_one_step(
    cases: Sequence[Case], start: Callable[[Case], Trial], budget: Budget, *, stop_early: bool
) -> list[Trial]:
    """On each problem in turn, while there is time. The first is always read."""
    trials: list[Trial] = []
    for case in cases:
        trials.append(trial := start(case))
        _check_covered(trial)
        is_refuted = _refuted([trial])
        budget.reached(AFTER_ONE_STEP * len(trials) / len(cases))
        if (stop_early and is_refuted) or not budget.allows_another_lap():
            break
    return trials


def _run_whole_paths(trials: Sequence[Trial], *, stop_early: bool) -> None:
    """Give each claim the next look that the policy asks for, in rounds, so that no one problem
    takes the whole budget."""
    waiting = _judged(sorted(trials, key=lambda trial: not trial.case.wants_paths))
    settled = {(each.kind, each.trial.case.group) for each in _refuted(trials)}
    has_advanced = True
    while has_advanced:
        has_advanced = False
        for inquiry in waiting:
            if stop_early and settled:
                return
            claim = inquiry.kind, inquiry.trial.case.group
            if claim not in settled and inquiry.advance():
                has_advanced = True
                if inquiry.ruling.verdict is Verdict.REFUTED:
                    settled.add(claim)


def _glance_at_the_usual_problems(trials: Sequence[Trial]) -> None:
    """Their slopes are reported even where they decide nothing."""
    for trial in (trial for trial in trials if trial.case.wants_paths):
        for inquiry in trial.inquiries.values():
            inquiry.glance()


def _judged(trials: Sequence[Trial]) -> list[Inquiry]:
    return [each for trial in trials for each in trial.inquiries.values() if each.is_judged]


def _refuted(trials: Sequence[Trial]) -> list[Inquiry]:
    return [each for each in _judged(trials) if each.ruling.verdict is Verdict.REFUTED]


def _cut_short(findings: list[Finding], reason: str) -> list[Finding]:
    """Nothing holds while problems are left unread."""
    return [
        finding
        if finding.verdict in (Verdict.REFUTED, None)
        else replace(finding, verdict=Verdict.INCONCLUSIVE, reason=reason)
        for finding in findings
    ]


def _check_covered(trial: Trial) -> None:
    if not trial.scheme.covers(trial.classes):
        narrowest = trial.bench.setup.sde.structure.narrowest
        raise InputError(
            f"{trial.name} has {narrowest} noise, but the scheme is for "
            f"{' or '.join(trial.scheme.classes)} noise: pass noise={narrowest!r} to try it anyway."
        )


def _classes_that_hold(trials: Sequence[Trial]) -> tuple[str, ...]:
    tried = {trial.case.group for trial in trials}
    failed = [
        each.trial.classes
        for each in _judged(trials)
        if each.ruling.verdict in (Verdict.REFUTED, Verdict.INCONCLUSIVE)
    ]
    return tuple(
        name
        for name in NOISE_CLASSES
        if f"{name} noise" in tried and not any(name in classes for classes in failed)
    )
