"""Gather the rulings on single problems into one finding per claim."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from kolmoverify.auditing.diagnosis import Diagnosis
from kolmoverify.auditing.exact.extrapolation import RESOLUTION
from kolmoverify.auditing.hygiene import HIDDEN_RANDOMNESS
from kolmoverify.auditing.trial import LIMIT, Ruling
from kolmoverify.evidence import Basis, Finding, Plot, Role, Verdict
from kolmoverify.sde import NOISE_CLASSES


def order_findings(rulings: dict[str, list[Ruling]]) -> Iterator[tuple[Finding, Diagnosis | None]]:
    yield _judged(LIMIT, "It converges to the right solution", rulings[LIMIT])
    for kind in ("strong", "weak"):
        alone = all(ruling.informs for ruling in rulings[kind])
        groups: dict[tuple[str, float | None], list[Ruling]] = defaultdict(list)
        for ruling in rulings[kind]:
            groups[ruling.trial.case.group, ruling.trial.claim(kind)].append(ruling)
        results: list[tuple[Finding, Diagnosis | None]] = []
        for (group, order), members in sorted(groups.items(), key=lambda item: _rank(item[0][0])):
            shared = sum(other == group for other, _ in groups) > 1
            name = f"{kind}: {group}" + (f", order {order}" if shared else "")
            if order is None:
                results.append(
                    (_measured(name, f"{kind.capitalize()} order on {group}", members), None)
                )
            else:
                results.append(
                    _judged(name, f"{kind.capitalize()} order {order:g} on {group}", members, alone)
                )
        # One plot per kind, beside the finding that most needs it.
        shown = next((i for i, (f, _) in enumerate(results) if f.verdict is Verdict.REFUTED), 0)
        results[shown] = (
            replace(results[shown][0], plots=_plots(kind, rulings[kind])),
            results[shown][1],
        )
        yield from results


def _rank(group: str) -> int:
    classes = [f"{name} noise" for name in NOISE_CLASSES]
    return classes.index(group) if group in classes else len(classes)


def _judged(
    name: str, statement: str, rulings: list[Ruling], alone: bool = True
) -> tuple[Finding, Diagnosis | None]:
    counted = [ruling for ruling in rulings if not ruling.informs]
    if not counted:
        kinks = rulings[0].trial.paths.pilot.roughness.kinks
        cause = "has a jump or a kink" if kinks else "may be too rough"
        reason = f"The equation {cause}, so it only informs. On {rulings[0]}"
        finding = _finding(name, statement, Verdict.INCONCLUSIVE, reason, rulings, rulings)
        return replace(finding, role=Role.CLAIM if alone else Role.NOTE), None
    verdict = Verdict.of_all(ruling.verdict for ruling in counted if ruling.verdict)
    deciding = [ruling for ruling in counted if ruling.verdict is verdict]
    diagnosis = _diagnosis(name, deciding) if verdict is Verdict.REFUTED else None
    if diagnosis:
        reason = str(diagnosis)
    else:
        reason = _support(counted) if verdict is Verdict.HOLDS else f"On {deciding[0]}"
    return _finding(name, statement, verdict, reason, deciding, rulings), diagnosis


def _diagnosis(name: str, refuting: list[Ruling]) -> Diagnosis:
    found = [ruling.diagnosis for ruling in refuting if ruling.diagnosis]
    if found:
        return found[0]
    ruling = refuting[0]
    trial, causes = ruling.trial, []
    assert ruling.paths is not None
    if name == LIMIT and trial.solves_other_calculus():
        other = "ito" if trial.scheme.calculus == "stratonovich" else "stratonovich"
        causes.append(f"It converges to the {other.title()} solution: declare calculus={other!r}.")
    if trial.flaw[0] == HIDDEN_RANDOMNESS:
        causes.append("It draws its own random numbers, as for an area drawn apart from the path.")
    elif ruling.local_verdict is Verdict.HOLDS:
        causes.append(
            "One step is right near the start, so look where the step clips, reflects or branches."
        )
    else:
        causes.append(f"One step {ruling.local}, so it names no term.")
    reason = ruling.paths.reason.removesuffix(".")
    return Diagnosis(trial.name, finding=f"whole paths fail. {reason}", causes=tuple(causes))


def _support(rulings: list[Ruling]) -> str:
    exact = sum(ruling.local_verdict is Verdict.HOLDS for ruling in rulings)
    silent = next((r.local for r in rulings if r.local_verdict is not Verdict.HOLDS), "")
    parts = (
        [f"One step is right to {RESOLUTION:g} on {exact} problem{'s' * (exact > 1)}."]
        if exact
        else []
    )
    if silent:
        parts.append(f"One step {silent}, so whole paths decide, to half an order.")
    paths = [
        (r.trial.name, r.paths) for r in rulings if r.paths and r.paths.verdict is Verdict.HOLDS
    ]
    if paths:
        problem, weakest = min(paths, key=lambda item: item[1].estimate or 9)
        parts.append(f"On {problem}: {weakest.reason}")
    elif any(ruling.paths for ruling in rulings):
        parts.append("Whole paths are too noisy to add to that.")
    return " ".join(parts)


def _measured(name: str, statement: str, rulings: list[Ruling]) -> Finding:
    shown = [ruling for ruling in rulings if ruling.attained is not None]
    slopes = [r.paths.estimate for r in rulings if r.paths and r.paths.estimate is not None]
    least = min(shown, key=lambda ruling: ruling.attained or 0, default=rulings[0])
    sampled = (
        f"Whole paths: slope {min(slopes):.2f}." if slopes else "Whole paths resolve no slope."
    )
    reason = f"Not claimed. One step: {least.local}. {sampled}"
    finding = replace(_finding(name, statement, None, reason, rulings, rulings), role=Role.NOTE)
    return (
        finding
        if least.attained is None
        else replace(finding, estimate=least.attained, interval=None)
    )


def _finding(
    name: str,
    statement: str,
    verdict: Verdict | None,
    reason: str,
    deciding: list[Ruling],
    rulings: list[Ruling],
) -> Finding:
    bases = {ruling.basis for ruling in deciding}
    fits = [
        (r.paths.estimate, r.paths.interval)
        for r in deciding
        if r.paths and r.paths.estimate is not None
    ]
    estimate, interval = min(fits, key=lambda fit: fit[0], default=(None, None))
    basis = bases.pop() if len(bases) == 1 else Basis.BOTH
    details = tuple(map(str, rulings))
    return Finding(name, statement, verdict, reason, Role.CLAIM, basis, estimate, interval, details)


def _plots(kind: str, rulings: list[Ruling]) -> tuple[Plot, ...]:
    ranked = sorted(
        rulings, key=lambda r: (r.verdict is not Verdict.REFUTED, not r.trial.case.needs_paths)
    )
    run = [(r.trial, r.trial.paths.curves[kind]) for r in ranked if r.paths][:6]
    run = [(trial, curve) for trial, curve in run if not curve.is_exact]
    if not run:
        return ()
    guides = {trial.claim(kind) or 1.0: curve for trial, curve in run}
    series = [curve.series(trial.name) for trial, curve in run]
    series += [curve.guide(order) for order, curve in sorted(guides.items())]
    return (
        Plot(
            f"{kind.capitalize()} error on whole paths",
            "step size h",
            "error / typical move",
            tuple(series),
        ),
    )
