"""Gather the rulings on single problems into one finding per claim, and put them into words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from kolmoverify.auditing.battery import ORDERS
from kolmoverify.auditing.convergence import DIFFERENCES, ERRORS
from kolmoverify.auditing.diagnosis import Diagnosis, diagnose
from kolmoverify.auditing.hygiene import HIDDEN_RANDOMNESS
from kolmoverify.auditing.policy import (
    LARGEST_HIDDEN_FAULT,
    LIMIT_ORDER,
    Equation,
    Ground,
    OneStep,
    Ruling,
    Seen,
    Source,
)
from kolmoverify.auditing.trial import LIMIT, Inquiry, Trial
from kolmoverify.auditing.whole_paths import Reading
from kolmoverify.evidence import Basis, Finding, Plot, Role, Verdict
from kolmoverify.sde import NOISE_CLASSES

MOST_CURVES = 6

# What is missing, and what to do about it, where more time would not help.
_DEAD_ENDS = {
    Ground.STILL_TRUNCATING: (
        "The step still tames or truncates these states at the smallest h that can be read: pass "
        "a kv.Problem with a smaller x0, or in smaller units."
    ),
    Ground.WRONG_LIMIT: (
        "Its paths converge to a wrong limit, so no order holds: mend that, or claim no strong "
        "order to have it judged in law alone."
    ),
    Ground.OUTSIDE_THE_THEOREMS: (
        "Such an equation can deny a right scheme its order, so it only informs: pass "
        "kv.Problem(..., regular=True) to let it decide, or tie the scheme to it with sde=."
    ),
    Ground.BLOW_UP: (
        "Look for a root, a logarithm or a division that gives NaN, or pass a kv.Problem with a "
        "smaller x0 or T."
    ),
    Ground.JUMP_CAPS_THE_ORDER: (
        "The coefficients jump, which can lower the order to 0.75 at steps too small to run: "
        "claim strong=0.5, or pass an equation with the jump smoothed."
    ),
    Ground.BEYOND_WHOLE_PATHS: (
        "Above order 1, whole paths cannot show a fault of 1%: claim order 1, or remove what "
        "keeps one step from applying."
    ),
}
_WAITING_FOR = {
    Ground.NOT_RUN: "Whole paths are missing.",
    Ground.UNCONFIRMED_DEFICIT: "That falls short, but smaller steps have not confirmed it.",
    Ground.UNRESOLVED_SLOPE: "A slope that excludes the order below is missing.",
    Ground.FAULT_COULD_HIDE: f"A fault of {LARGEST_HIDDEN_FAULT:.0%} could still hide.",
}
_ROUGHNESS = {
    Equation.JUMPS: "The coefficients jump.",
    Equation.KINKED: "The coefficients have a kink, or a jump in time.",
    Equation.ROUGH: "The equation may be too rough for the order theorems.",
}


@dataclass(frozen=True)
class Judged:
    finding: Finding
    diagnosis: Diagnosis | None = None


def order_findings(trials: Sequence[Trial], remedy: str, *, plots: bool) -> Iterator[Judged]:
    """The limit, and then each order by group. `remedy` says how to get more evidence."""
    limits = [trial.inquiries[LIMIT] for trial in trials]
    limit = _judged(LIMIT, "It converges to the right solution", limits, remedy)
    if plots and limit.diagnosis:
        limit = _with_plot(limit, limits)
    yield limit
    for kind in ORDERS:
        inquiries = [trial.inquiries[kind] for trial in trials if kind in trial.inquiries]
        yield from _orders(inquiries, kind, remedy, plots=plots)


def _orders(inquiries: list[Inquiry], kind: str, remedy: str, *, plots: bool) -> list[Judged]:
    groups: dict[tuple[str, float | None], list[Inquiry]] = defaultdict(list)
    for inquiry in sorted(inquiries, key=lambda each: _place(each.trial.case.group)):
        groups[inquiry.trial.case.group, inquiry.claim].append(inquiry)
    counts_elsewhere = any(each.is_judged and each.ruling.verdict for each in inquiries)
    results = []
    for (group, order), members in groups.items():
        has_several_claims = sum(other == group for other, _ in groups) > 1
        name = f"{kind}: {group}" + (f", order {order}" if has_several_claims else "")
        if order is None:
            results.append(Judged(_measured(name, f"{kind.title()} order on {group}", members)))
            continue
        judged = _judged(name, f"{kind.title()} order {order:g} on {group}", members, remedy)
        if counts_elsewhere and not any(member.ruling.verdict for member in members):
            judged = Judged(replace(judged.finding, role=Role.NOTE))
        results.append(judged)
    # One plot for each kind: under the first refutation of an order, or else the first finding.
    verdicts = [each.finding.verdict for each in results]
    refuted = [number for number, each in enumerate(results) if each.diagnosis]
    open_to_plot = [n for n, verdict in enumerate(verdicts) if verdict is not Verdict.REFUTED]
    if plots and (refuted or open_to_plot):
        shown = (refuted or open_to_plot)[0]
        results[shown] = _with_plot(results[shown], inquiries)
    return results


def _place(group: str) -> int:
    classes = [f"{name} noise" for name in NOISE_CLASSES]
    return classes.index(group) if group in classes else len(classes)


def _judged(name: str, statement: str, inquiries: list[Inquiry], remedy: str) -> Judged:
    rulings = {inquiry: inquiry.ruling for inquiry in inquiries}
    verdict = Verdict.of_all(ruling.verdict for ruling in rulings.values() if ruling.verdict)
    deciding = [each for each in inquiries if rulings[each].verdict is verdict]
    diagnosis = None
    if verdict is Verdict.REFUTED:
        # A wrong limit is named first, and then a problem on which one step names the term.
        blame = (Ground.WRONG_LIMIT, Ground.DEFECT, Ground.DEFICIT)
        first = min(deciding, key=lambda each: blame.index(rulings[each].ground))
        if rulings[first].ground is Ground.WRONG_LIMIT:
            reason = f"No order holds, since the limit is wrong on {first.trial.name}."
        else:
            diagnosis = _diagnosis(first)
            reason = str(diagnosis)
    elif verdict is Verdict.HOLDS:
        reason = _support(deciding)
    else:
        deciding = deciding or inquiries
        first = min(deciding, key=lambda each: rulings[each].ground not in _DEAD_ENDS)
        reason = _what_is_missing(first, remedy)
    finding = _finding(name, statement, verdict, reason, deciding, inquiries)
    return Judged(finding, diagnosis)


def _diagnosis(inquiry: Inquiry) -> Diagnosis:
    trial = inquiry.trial
    if inquiry.one_step is OneStep.DEFECT:
        return diagnose(trial.name, inquiry.conditions.defects(inquiry.order))
    causes, ruling = [], inquiry.ruling
    if inquiry.kind == LIMIT and trial.solves_other_calculus():
        other = "ito" if trial.scheme.calculus == "stratonovich" else "stratonovich"
        causes.append(f"It converges to the {other.title()} solution: declare calculus={other!r}.")
    if inquiry.one_step is OneStep.MET:
        causes.append(
            "One step is right where it was read, so look where the step clips, reflects or "
            "branches."
        )
    elif trial.flaw.kind == HIDDEN_RANDOMNESS and _randomness_explains(inquiry):
        causes.append("It draws its own random numbers, as for an area drawn apart from the path.")
    elif ruling.source is Source.SLOPE:
        causes.append(f"One step {_one_step(inquiry)}, so it names no term.")
    finding = f"whole paths fail. {_reading(inquiry, ruling).text.removesuffix('.')}"
    return Diagnosis(trial.name, finding=finding, causes=tuple(causes))


def _randomness_explains(inquiry: Inquiry) -> bool:
    """Numbers drawn apart from the path do no harm in law. Path by path they cost an order, and
    they spoil the limit only if they stand in for the increments themselves."""
    if inquiry.kind != LIMIT:
        return inquiry.pathwise
    return inquiry.pathwise and inquiry.trial.flaw.is_as_large_as_the_noise


def _support(inquiries: list[Inquiry]) -> str:
    met = [each for each in inquiries if each.one_step is OneStep.MET]
    parts = []
    if met:
        problems = "1 problem" if len(met) == 1 else f"{len(met)} problems"
        resolution = max(each.conditions.resolution(each.order) for each in met)
        parts.append(f"One step is right to {resolution:.0e} of its terms on {problems}.")
    if silent := next((each for each in inquiries if each not in met), None):
        parts.append(f"On {silent.trial.name}, one step {_one_step(silent)}.")
    for source in Source:
        readings = [
            (each.trial.name, reading)
            for each in inquiries
            if (reading := each.watches[source].reading) and _supports(reading)
        ]
        if readings:
            problem, weakest = min(readings, key=lambda item: _strength(item[1]))
            parts.append(f"On {problem}: {weakest.text}")
    if len(parts) == 1 and any(each.watches[Source.SLOPE].reading for each in inquiries):
        parts.append("Whole paths do not object, but resolve no slope.")
    elif len(parts) == 1 and any(each.out_of_budget for each in inquiries):
        parts.append("Whole paths did not fit into the budget.")
    return " ".join(parts)


def _supports(reading: Reading) -> bool:
    return reading.seen in (Seen.CLEAR, Seen.NO_ERROR) or reading.hidden_fault < 1


def _strength(reading: Reading) -> tuple[float, float]:
    slope = float("inf") if reading.estimate is None else reading.estimate
    return -reading.hidden_fault, slope


def _what_is_missing(inquiry: Inquiry, remedy: str) -> str:
    ruling = inquiry.ruling
    if ruling.ground is Ground.OPEN_LIMIT:
        limit = _what_is_missing(inquiry.trial.inquiries[LIMIT], remedy)
        return f"No order holds while the limit is undecided. {limit}"
    parts = [f"On {_account(inquiry)}"]
    if ruling.ground is Ground.OUTSIDE_THE_THEOREMS:
        parts.append(_ROUGHNESS[inquiry.evidence.equation])
    if ruling.ground in _DEAD_ENDS:
        return " ".join([*parts, _DEAD_ENDS[ruling.ground]])
    next_step = remedy if ruling.action else "Pass a kv.Problem with fewer dimensions or noises."
    return " ".join([*parts, _WAITING_FOR[ruling.ground], next_step])


def _reading(inquiry: Inquiry, ruling: Ruling) -> Reading:
    reading = inquiry.watches[ruling.source].reading
    assert reading is not None
    return reading


def _one_step(inquiry: Inquiry) -> str:
    conditions = inquiry.conditions
    if not inquiry.is_judged and (order := conditions.attained):
        is_all = conditions.judge(order + 0.5) is Verdict.REFUTED
        return f"has order {order:g}" if is_all else f"has order {order:g} or more"
    if inquiry.one_step is OneStep.MET:
        return "meets every condition"
    if inquiry.one_step is OneStep.DEFECT:
        found = diagnose(inquiry.trial.name, conditions.defects(inquiry.order))
        return f"fails: {found.summary.removesuffix('.')}"
    return f"does not apply, since {conditions.why_silent(inquiry.order)}"


def _account(inquiry: Inquiry) -> str:
    """All the evidence on one problem."""
    texts = [watch.reading.text for watch in inquiry.watches.values() if watch.reading]
    paths = f" Whole paths: {' '.join(texts)}" if texts else ""
    return f"{inquiry.trial.name}, one step {_one_step(inquiry)}.{paths}"


def _measured(name: str, statement: str, inquiries: list[Inquiry]) -> Finding:
    read = [each for each in inquiries if each.one_step is not OneStep.SILENT]
    read = [each for each in read if not each.evidence.truncating]
    least = min(read, key=lambda each: each.conditions.attained, default=inquiries[0])
    slopes = [slope for slope, _ in _fits(inquiries)]
    sampled = f" Whole paths have the slope {min(slopes):.2f}." if slopes else ""
    reason = f"Not claimed. One step {_one_step(least)}.{sampled}"
    finding = replace(_finding(name, statement, None, reason, inquiries, inquiries), role=Role.NOTE)
    return replace(finding, estimate=least.conditions.attained, interval=None) if read else finding


def _fits(inquiries: list[Inquiry]) -> list[tuple]:
    readings = [each.watches[Source.SLOPE].reading for each in inquiries]
    return [(r.estimate, r.interval) for r in readings if r and r.estimate is not None]


def _finding(
    name: str,
    statement: str,
    verdict: Verdict | None,
    reason: str,
    deciding: list[Inquiry],
    inquiries: list[Inquiry],
) -> Finding:
    is_exact = any(each.one_step is not OneStep.SILENT for each in deciding)
    is_sampled = any(each.watches[Source.SLOPE].reading for each in deciding)
    basis = Basis.SAMPLING if not is_exact else Basis.BOTH if is_sampled else Basis.EXACT
    estimate, interval = min(_fits(deciding), key=lambda fit: fit[0], default=(None, None))
    details = tuple(f"On {_account(each)}" for each in inquiries)
    return Finding(name, statement, verdict, reason, Role.CLAIM, basis, estimate, interval, details)


def _with_plot(judged: Judged, inquiries: list[Inquiry]) -> Judged:
    """The problem of the diagnosis comes first, and a plot without it is left out."""
    blamed = judged.diagnosis.problem if judged.diagnosis else None
    for inquiry in (each for each in inquiries if each.trial.name == blamed):
        inquiry.glance()
    curves = [
        (each, reading, reading.curve)
        for each in sorted(inquiries, key=lambda each: each.trial.name != blamed)
        if (reading := each.watches[Source.SLOPE].reading)
        and reading.curve
        and not reading.curve.is_exact
    ][:MOST_CURVES]
    if not curves or (blamed and curves[0][0].trial.name != blamed):
        return judged
    series = [curve.series(f"{r.quantity}: {each.trial.name}") for each, r, curve in curves]
    slopes = {each.claim or LIMIT_ORDER: curve for each, _, curve in reversed(curves)}
    series += [curve.guide(order) for order, curve in sorted(slopes.items())]
    first, quantities = curves[0][0], {reading.quantity for _, reading, _ in curves}
    subject = "Error" if DIFFERENCES not in quantities else "Difference between steps h and h/2"
    if quantities == {ERRORS, DIFFERENCES}:
        subject = "Error, or difference between steps h and h/2"
    kind, measure = "weak", "means of sin and cos of x / mean move"
    if first.pathwise:
        kind, measure = "strong", "RMS / mean move"
    plot = Plot(f"{subject} ({kind})", "step size h", measure, tuple(series))
    units = [_unit(each.trial) for each, _, _ in curves]
    details = (*judged.finding.details, *units)
    return replace(judged, finding=replace(judged.finding, plots=(plot,), details=details))


def _unit(trial: Trial) -> str:
    moves = ", ".join(f"{move:.3g}" for move in trial.paths.pilot.scale.tolist())
    return f"On {trial.name}, the plot's unit is each coordinate's mean move |X_T - x0|: {moves}."


def equations(trials: Sequence[Trial]) -> Iterator[Finding]:
    """The formula of each problem that has one."""
    details = []
    for trial in (trial for trial in trials if trial.case.problem.formula):
        problem, x0 = trial.case.problem, [f"{x:.15g}" for x in trial.bench.setup.x0[0].tolist()]
        start = f"from x = ({', '.join(x0)}) at t = {problem.t0:g} to T = {problem.T:g}"
        details.append(f"{problem.name}, {start}: {'; '.join(problem.formula.splitlines())}")
    if details:
        reason = "The details give each as a formula, with dx_i = a_i dt + the sum of b_i_j dW_j."
        yield Finding(
            "equations",
            "The equations",
            None,
            reason,
            Role.NOTE,
            Basis.EXACT,
            details=tuple(details),
        )
