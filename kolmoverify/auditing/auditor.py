"""`audit`: does a scheme have the orders that it claims, and if not, why?"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kolmoverify import arguments, problems, progress, schemes
from kolmoverify.auditing import adoption, hygiene
from kolmoverify.auditing.battery import as_problem, cases_for
from kolmoverify.auditing.diagnosis import Diagnosis
from kolmoverify.auditing.orders import order_findings
from kolmoverify.auditing.stability import mean_square_stability
from kolmoverify.auditing.trial import LIMIT, Ruling, Trial
from kolmoverify.auditing.whole_paths import Effort
from kolmoverify.errors import InputError
from kolmoverify.evidence import Finding, Report, Verdict
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme
from kolmoverify.schemes.definition import Order
from kolmoverify.sde import NOISE_CLASSES

KINDS = (LIMIT, "strong", "weak")
PATH_BY_PATH = Effort(paths=1024, levels=5, most=1)


@dataclass(frozen=True, repr=False)
class Audit(Report):
    """`diagnoses` explain the refuted claims, the simplest problem first. `holds_for` lists the
    noise classes on which every claim holds, and `cost` counts the time steps on whole paths."""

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
        device: where whole paths run.

    >>> result = audit("euler", strong=1.0, noise="scalar", notes=False)
    >>> print(result.verdict, result.diagnosis.term)
    refuted I_(1,1)
    """
    started = time.perf_counter()
    scheme = schemes.resolve(scheme).claiming(strong=strong, weak=weak, noise=noise)
    seed, runtime = arguments.seed(seed), Runtime.of(device)
    own = [] if sde is None else [*map(as_problem, sde if isinstance(sde, list | tuple) else [sde])]
    cases = cases_for(scheme, own, battery=battery)
    effort = PATH_BY_PATH if scheme.path_by_path else Effort()
    trials: list[Trial] = []
    rulings: dict[str, list[Ruling]] = {kind: [] for kind in KINDS}
    # Seeded, so that a step which draws from torch's own generator can be replayed too.
    with progress.task(f"Auditing {scheme.name}") as show, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed((seed + runtime.ranks.rank) % 2**64)
        for number, case in enumerate(cases):
            trials.append(trial := Trial(scheme, case, seed, number, effort, runtime))
            _check_covered(trial)
            for kind in KINDS:
                rulings[kind].append(trial.rule(kind))
            show((number + 1) / (len(cases) + 2))
            if stop_early and any(each[-1].refutes for each in rulings.values()):
                break
        judged = list(order_findings(rulings))
        findings = [finding for finding, _ in judged]
        findings.append(hygiene.independence({trial.name: trial.flaw for trial in trials}))
        findings += _beside_the_orders(
            scheme, trials, seed, notes=notes and not scheme.path_by_path
        )
    names = [trial.name for trial in trials]
    diagnoses = [diagnosis for _, diagnosis in judged if diagnosis]
    return Audit(
        f"Audit of {scheme.name}",
        tuple(findings),
        seed,
        time.perf_counter() - started,
        tuple(sorted(diagnoses, key=lambda found: (not found.term, names.index(found.problem)))),
        _classes_that_hold([r for kind in KINDS for r in rulings[kind]])
        if len(trials) == len(cases)
        else (),
        sum(trial.cost for trial in trials),
    )


def _check_covered(trial: Trial) -> None:
    if not trial.scheme.covers(trial.classes):
        narrowest = trial.bench.setup.sde.structure.narrowest
        raise InputError(
            f"{trial.name} has {narrowest} noise, but the scheme is for "
            f"{' or '.join(trial.scheme.classes)} noise: pass noise={narrowest!r} to try it anyway."
        )


def _classes_that_hold(rulings: Sequence[Ruling]) -> tuple[str, ...]:
    tried = {ruling.trial.case.group for ruling in rulings}
    failed = [
        r.trial.classes for r in rulings if r.verdict not in (Verdict.HOLDS, None) and not r.informs
    ]
    return tuple(
        name
        for name in NOISE_CLASSES
        if f"{name} noise" in tried and not any(name in classes for classes in failed)
    )


def _beside_the_orders(
    scheme: Scheme, trials: Sequence[Trial], seed: int, *, notes: bool
) -> Iterator[Finding]:
    multiplicative = scheme.classes != ("additive",)
    if scheme.positive or (notes and multiplicative):
        wild = [replace(problems.gbm(0.0, 1.5), name="GBM with volatility 1.5"), problems.cir()]
        yield adoption.positivity(
            scheme, [t.case.problem for t in trials] if scheme.models else wild, seed
        )
    if not notes:
        return
    yield from (adoption.payoff_error(t) for t in trials if t.case.is_own and t.case.problem.payoff)
    if not scheme.models:
        yield mean_square_stability(scheme)
        yield adoption.superlinear_drift(scheme, seed)
        if multiplicative:
            yield adoption.square_root_models(scheme, seed)
    with_paths = [trial for trial in trials if trial.case.needs_paths]
    typical = next((trial for trial in with_paths if trial.case.is_own), with_paths[0])
    yield adoption.single_precision(scheme, typical.case.problem, seed)
    yield adoption.level_variances(with_paths)
    yield adoption.work_precision(typical, seed)
