"""What else decides whether to adopt a scheme. These inform, unless the scheme claims them."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import problems
from kolmoverify.auditing.battery import WEAK
from kolmoverify.auditing.budget import Budget, Price
from kolmoverify.auditing.convergence import DIFFERENCES, ERRORS, Bench, Convergence
from kolmoverify.auditing.pilot import ladder
from kolmoverify.auditing.stability import mean_square_stability
from kolmoverify.auditing.trial import Trial
from kolmoverify.errors import InputError
from kolmoverify.evidence import GROUPS, Finding, Moments, Plot, Role, Verdict
from kolmoverify.fusion import LANES
from kolmoverify.problems import Problem
from kolmoverify.schemes import BUILT_IN, Scheme
from kolmoverify.simulation import Sweep, Track

PATHS = 4096
PEERS = ("euler", "milstein", "sriw1")
CALLS_PER_NOTE = 512  # of the step, at most
TIMING_SECONDS = 0.02  # for each run of the work-and-precision plot
NOTE_SECONDS = 0.5  # on a large equation, a note takes fewer paths or steps, or is left out
CLAIM_SECONDS = 4.0
POSITIVITY_STEPS = (1, 4, 16)
DIVERGED = 100  # the cubic drift keeps true paths below their start of 5
_AXES = {ERRORS: "error", DIFFERENCES: "difference between h and h/2"}


def findings(
    scheme: Scheme, trials: Sequence[Trial], seed: int, budget: Budget, *, notes: bool
) -> Iterator[Finding]:
    """A claim of positivity is always judged. The notes are made while there is time."""
    notes = notes and not scheme.path_by_path
    multiplicative = scheme.classes != ("additive",)
    wild = [replace(problems.gbm(0.0, 1.5), name="GBM with volatility 1.5"), problems.cir()]
    near_zero = [trial.case.problem for trial in trials] if scheme.models else wild
    if scheme.positive:
        yield positivity(scheme, near_zero, seed)
    if not notes:
        return

    with_paths = [trial for trial in trials if trial.case.wants_paths] or [trials[0]]
    typical = next((trial for trial in with_paths if trial.case.is_own), with_paths[0])
    planned: list[Callable[[], Finding]] = []
    if multiplicative and not scheme.positive:
        planned.append(lambda: positivity(scheme, near_zero, seed))
    with_payoff = [t for t in trials if t.case.is_own and t.case.problem.payoff]
    planned += [functools.partial(payoff_error, trial) for trial in with_payoff]
    if not scheme.models:
        planned += [lambda: mean_square_stability(scheme), lambda: superlinear_drift(scheme, seed)]
        if multiplicative:
            planned.append(lambda: square_root_models(scheme, seed))
    planned += [
        lambda: single_precision(scheme, typical.case.problem, seed),
        lambda: level_variances(with_paths),
        lambda: work_precision(typical, seed),
    ]

    setup = typical.bench.setup
    work = Price.of([(typical.bench.stepper, CALLS_PER_NOTE)], setup.T - setup.t0).for_paths(GROUPS)
    for done, note in enumerate(planned):
        if not budget.on_time(work):
            reason = f"{len(planned) - done} notes are left out. {budget.remedy}"
            yield Finding("other notes", "Other notes", None, reason, Role.NOT_RUN)
            return
        yield note()
        budget.tick()


def _states(
    scheme: Scheme, problem: Problem, steps: int, paths: int, seed: int, dtype: Any = "float64"
) -> Tensor:
    """x after every step: (steps, paths, d)."""
    setup = problem.setup(dtype)
    sweep = Sweep([Track(setup.stepper(scheme), steps)], setup.x0, setup.T, seed)
    blocks = sweep.blocks(range(paths), record=True)
    return torch.cat([torch.cat([part[0].states for part in b.stretches()]) for b in blocks], dim=1)


def _price(scheme: Scheme, problem: Problem, steps: int) -> Price:
    setup = problem.setup()
    return Price.of([(setup.stepper(scheme, compile=False), steps)], setup.T - setup.t0)


def _note(name: str, statement: str, reason: str, **evidence: Any) -> Finding:
    return Finding(name, statement, None, reason, Role.NOTE, **evidence)


def superlinear_drift(scheme: Scheme, seed: int) -> Finding:
    ends = _states(scheme, problems.cubic_drift(), 10, PATHS, seed)[-1]
    diverged = int((~(ends.abs() < DIVERGED)).sum())
    outcome = f"{diverged / PATHS:.1%} of paths diverge, so its moments blow up"
    if not diverged:
        outcome = f"none of {PATHS:,} paths diverges, and E X^2 is {float((ends**2).mean()):.2g}"
    reason = f"On dX = -X^3 dt + dW from 5 with h = 0.1, {outcome}."
    return _note("superlinear drift", "Superlinear drift", reason, estimate=diverged / PATHS)


def positivity(scheme: Scheme, candidates: Sequence[Problem], seed: int) -> Finding:
    """Coarse steps and large noise, where a scheme is most likely to cross zero."""
    shares = {}
    for problem in candidates:
        positive = problem.setup().x0[0] > 0
        seconds = CLAIM_SECONDS if scheme.positive else NOTE_SECONDS
        paths = _price(scheme, problem, sum(POSITIVITY_STEPS)).paths_within(seconds, GROUPS, PATHS)
        states = torch.cat([_states(scheme, problem, n, paths, seed) for n in POSITIVITY_STEPS])
        shares[f"{paths:,} on {problem.name}"] = float(
            (~(states[..., positive] >= 0)).any(dim=(0, 2)).double().mean()
        )
    reason = "Paths that leave the positive half-line, with 1, 4 or 16 steps: "
    reason += ", ".join(f"{share:.1%} of {name}" for name, share in shares.items()) + "."
    finding = _note("positivity", "Positivity", reason, estimate=max(shares.values()))
    if not scheme.positive:
        return finding
    verdict = Verdict.of(finding.estimate == 0)
    return replace(
        finding, statement="Positive states stay positive", verdict=verdict, role=Role.CLAIM
    )


def square_root_models(scheme: Scheme, seed: int) -> Finding:
    cir = problems.cir()
    ends = Moments.of(_states(scheme, cir, 16, 4 * PATHS, seed)[-1, :, 0])
    assert cir.expectation is not None
    lines = ["On a CIR process that reaches zero, with h = 1/16, paths become NaN."]
    if math.isfinite(ends.m2):
        bias, radius = ends.mean / cir.expectation - 1, 2 * ends.standard_error / cir.expectation
        lines = [
            f"On a CIR process that reaches zero, with h = 1/16, the mean is off by {bias:+.1%} "
            f"+- {radius:.1%}."
        ]
    if scheme.covers({"general"}):
        run = Convergence(Bench(problems.heston(), scheme), ladder(8, 4), seed, truth=False).add(
            PATHS // 8
        )
        fit = run.strong(DIFFERENCES).fit()
        lines.append(
            f"On Heston's model the strong slope is {f'{fit.slope:.2f}' if fit else 'unresolved'}."
        )
    return _note("square-root models", "Square-root models", " ".join(lines))


def single_precision(scheme: Scheme, problem: Problem, seed: int) -> Finding:
    name, statement, steps, paths = "float32", "Single precision", 256, LANES
    if _price(scheme, problem, 2 * steps).per_path * paths > NOTE_SECONDS:
        steps //= 8
    double = _states(scheme, problem, steps, paths, seed)[-1]
    try:
        single = _states(scheme, problem, steps, paths, seed, "float32")[-1]
    except (InputError, RuntimeError, TypeError) as error:
        return _note(name, statement, f"It does not run in float32: {error}")
    gap = float((single - double).norm() / double.norm())
    # Roundings add up like a random walk, and a step has up to a hundred of them.
    explained = np.finfo(np.float32).eps * math.sqrt(100 * steps)
    judged = "as rounding explains" if gap <= explained else "far more than rounding explains"
    reason = f"On {problem.name} with {steps} steps, float32 is {gap:.1g} from float64, {judged}."
    return _note(name, statement, reason, estimate=gap)


def level_variances(trials: Sequence[Trial]) -> Finding:
    curves = {trial.name: trial.paths.level_differences() for trial in trials}
    fits = {problem: curve.fit() for problem, curve in curves.items() if curve}
    betas = {problem: 2 * fit.slope for problem, fit in fits.items() if fit}
    name, statement = "level variances", "Variances of MLMC levels"
    if not betas:
        return _note(
            name, statement, "The levels agree to rounding, or their variances are not resolved."
        )
    problem = min(betas, key=betas.__getitem__)
    beta = betas[problem]
    # A level costs like 1 / h, so beta = 1 is the border. These are the midpoints to 2 and to 0.
    cost = "eps^-2" if beta > 1.5 else "eps^-2 log^2 eps"
    reason = f"They fall like h^{beta:.2f} at worst (on {problem}), so MLMC costs about {cost}."
    if beta < 0.5:
        reason = (
            f"They do not fall (h^{beta:.2f} on {problem}): its levels do not couple, so MLMC "
            "gains nothing."
        )
    return _note(
        name,
        statement,
        reason,
        estimate=beta,
        details=tuple(f"{p}: h^{b:.2f}" for p, b in betas.items()),
    )


def work_precision(trial: Trial, seed: int) -> Finding:
    """Times are those of this machine, and differ from run to run."""
    name, statement = "work and precision", "Work and precision"
    problem, series, speeds = trial.case.problem, [], {}
    quantity = ERRORS if problem.exact else DIFFERENCES
    steps = ladder(trial.paths.pilot.first // 2, 6)
    rivals = [BUILT_IN[peer] for peer in PEERS if peer != trial.scheme.name]
    for scheme in (trial.scheme, *(rival for rival in rivals if rival.covers(trial.classes))):
        compiling = trial.bench.setup.runtime.compiling(True)
        bench = trial.bench if scheme is trial.scheme else Bench(problem, scheme, compiling)
        run = Convergence(bench, steps, seed, truth=quantity == ERRORS)
        if run.price.per_path * GROUPS > NOTE_SECONDS:
            if scheme is trial.scheme:
                return _note(name, statement, f"Not timed, since {problem.name} is too large.")
            continue
        run.add(run.price.paths_within(TIMING_SECONDS, GROUPS, PATHS // 8))
        curve = run.strong(quantity).series(scheme.name)
        speeds[scheme.name] = _seconds_per_step(bench)
        cost = tuple(1e6 * speeds[scheme.name] * count for count in steps[: len(curve.y)])
        series.append(replace(curve, x=cost))
    reason = "Nanoseconds per path and step: " + ", ".join(
        f"{n} {1e9 * s:.1f}" for n, s in speeds.items()
    )
    plot = Plot(
        f"Work and precision on {problem.name}",
        "microseconds per path",
        f"RMS {_AXES[quantity]}",
        tuple(series),
    )
    return _note(name, statement, f"{reason}.", plots=(plot,))


def _seconds_per_step(bench: Bench) -> float:
    """The best of a few runs, with more paths each time while that is quick."""
    steps, setup, paths, best = 32, bench.setup, PATHS // 32, math.inf
    for _ in range(5):
        started = time.perf_counter()
        for block in Sweep([Track(bench.stepper, steps)], setup.x0, setup.T, 0).blocks(
            range(paths)
        ):
            block.finish()
        seconds = time.perf_counter() - started
        best = min(best, seconds / (steps * paths))
        if seconds < TIMING_SECONDS:
            paths = min(8 * paths, 2 * PATHS)
    return best


def payoff_error(trial: Trial) -> Finding:
    name, statement = f"payoff: {trial.name}", f"Weak error of the payoff on {trial.name}"
    if (found := trial.paths.payoff_errors()) is None:
        return _note(name, statement, "The budget ran out before it: pass more seconds=.")
    curve, quantity = found
    fit, error = curve.fit(curve.finest), curve.errors
    reason = (
        f"At h = {curve.h[-1]:.2g} the {_AXES[quantity]} is about {error.value[-1]:.2g} +- "
        f"{2 * curve.noise[-1]:.1g}"
    )
    reason += f", and it falls with slope {fit.slope:.2f}." if fit else "; no slope is resolved."
    series = curve.series("payoff"), curve.guide(trial.inquiries[WEAK].claim or 1.0)
    plot = Plot(f"The payoff's mean on {trial.name}", "step size h", _AXES[quantity], series)
    evidence = {"estimate": fit.slope, "interval": fit.interval} if fit else {}
    return _note(name, statement, reason, plots=() if curve.is_exact else (plot,), **evidence)
