"""Euler's strong and weak orders, the level variances, and the cost of multilevel Monte Carlo."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from kolmoverify import problems
from kolmoverify.auditing import Bench, Convergence
from kolmoverify.auditing.pilot import ladder
from kolmoverify.evidence import (
    RATE_PER_CHECK,
    Basis,
    ErrorCurve,
    Finding,
    GroupedMeans,
    Judgement,
    Plot,
    Series,
    Verdict,
)
from kolmoverify.multilevel import Estimate, Grids, LevelSampler, Limits, Run, mlmc, reader
from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.problems.geometric import RAINBOW_RATE, RAINBOW_T, rainbow_variances
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import simulate_coupled
from kolmoverify.studies.comparing import agrees, exact_order, grows_like
from kolmoverify.studies.optimal_cost import cost_of_levels, optimal_cost
from kolmoverify.studies.study import Study, claim, control, thesis

STUDY = Study("rates", "Rates of Euler's scheme and of multilevel Monte Carlo")
LIPSCHITZ = "the drift and the diffusion are globally Lipschitz"
SAMPLED = Basis.SAMPLING

GBM, FORMULAS = problems.gbm(0.5, 0.5), GBMFormulas(0.5, 0.5)
SINH = problems.hyperbolic_sine(0.25, 0.5)
# Fourth powers of lognormal errors have variance like exp(16 volatility^2), so they get less.
MILD_GBM, MILD_FORMULAS = problems.gbm(0.2, 0.25), GBMFormulas(0.2, 0.25)
MILD_SINH = problems.hyperbolic_sine(0.1, 0.25)
RAINBOW = problems.rainbow(20)
ONE_ASSET = GBMFormulas(RAINBOW_RATE, sum(rainbow_variances(20)) ** 0.5, 100.0, RAINBOW_T)
IDENTITY = (0.0, 1.0)
MANY_STEPS = [2**24, 2**25, 2**26]
RUNS_PER_LOOK, MOST_RUNS = 64, 1024


def _exact_line(label: str, curve: ErrorCurve, values: list[float]) -> Series:
    return Series(label, tuple(curve.h), tuple(values), style="line")


@STUDY.claim(thesis("Theorem 3.4.3"), LIPSCHITZ)
def euler_strong_order(seed: int) -> Iterator[Finding]:
    for problem, steps, paths, formula in (
        (MILD_GBM, ladder(16, 7), 2**15, MILD_FORMULAS.strong_error),
        (MILD_SINH, ladder(16, 7), 2**15, None),
        (RAINBOW, ladder(8, 5), 2**13, lambda n: 20**0.5 * ONE_ASSET.strong_error(n)),
    ):
        run = Convergence(Bench(problem, "euler"), steps, seed, powers=(2, 4), over_grid=True).add(
            paths
        )
        at_end, curves = run.strong(), {p: run.strong_over_grid(p) for p in (2, 4)}
        series = [curves[p].series(f"L{p} norm of the largest error") for p in (4, 2)]
        series.append(at_end.series("L2 norm at time T"))
        exact = [formula(count) for count in steps] if formula else []
        series += [_exact_line("exact formula", at_end, exact)] if exact else []
        title = f"Strong error of Euler's scheme on {problem.name}"
        plot = Plot(title, "step size h", "error", (*series, at_end.guide(0.5), at_end.guide(1.0)))
        for p, curve in curves.items():
            statement = (
                f"On {problem.name}, Euler's largest error over the grid is O(h^1/2) in L{p}"
            )
            yield claim(statement, curve.judge(0.5), SAMPLED, plots=(plot,) * (p == 2))
            yield control(f"it is O(h) in L{p}", curve.judge(1.0), SAMPLED)
        if exact:
            statement = f"On {problem.name}, the simulated strong errors follow the exact formula"
            yield claim(statement, agrees(at_end.errors, exact, 0.15), SAMPLED)
            yield control(
                "they are 1.3 times as large",
                agrees(at_end.errors, 1.3 * np.array(exact), 0.15),
                SAMPLED,
            )
    errors, h = [FORMULAS.strong_error(count) for count in MANY_STEPS], 1 / np.array(MANY_STEPS)
    yield claim("By the exact formula, the strong order on GBM is 1/2", exact_order(errors, h, 0.5))
    yield control("it is 0.6", exact_order(errors, h, 0.6))


@STUDY.claim(
    thesis("Remark 3.4.4"), "smooth coefficients; the rainbow's kinked payoff goes beyond that"
)
def euler_weak_order(seed: int) -> Iterator[Finding]:
    for problem, steps, paths in (
        (GBM, ladder(2, 6), 2**19),
        (SINH, ladder(2, 6), 2**19),
        (RAINBOW, ladder(1, 5), 2**17),
    ):
        curve = Convergence(Bench(problem, "euler"), steps, seed, stream=1).add(paths).weak()
        exact = [abs(FORMULAS.bias(IDENTITY, count)) for count in steps] if problem is GBM else []
        series = [
            curve.series("simulated"),
            *([_exact_line("exact formula", curve, exact)] if exact else []),
        ]
        title = f"Weak error of Euler's scheme on {problem.name}"
        plot = Plot(
            title,
            "step size h",
            "error of the mean payoff",
            (*series, curve.guide(1.0), curve.guide(1.5)),
        )
        yield claim(
            f"On {problem.name}, Euler's weak error is O(h)",
            curve.judge(1.0),
            SAMPLED,
            plots=(plot,),
        )
        yield control("it is O(h^3/2)", curve.judge(1.5), SAMPLED)
        if exact:
            statement = "On GBM, the simulated weak errors follow the exact formula"
            yield claim(statement, agrees(curve.errors, exact, 0.3), SAMPLED)
            yield control(
                "they are 1.3 times as large",
                agrees(curve.errors, 1.3 * np.array(exact), 0.3),
                SAMPLED,
            )
    errors, h = [FORMULAS.bias(IDENTITY, count) for count in MANY_STEPS], 1 / np.array(MANY_STEPS)
    yield claim("By the exact formula, the weak order on GBM is 1", exact_order(errors, h, 1.0))
    yield control("it is 1.1", exact_order(errors, h, 1.1))


def level_variances(
    problem: problems.Problem, steps: list[int], paths: int, seed: int, *, coupled: bool
) -> ErrorCurve:
    """The variance of the payoff's change from each step count to the next."""
    assert problem.payoff is not None

    def payoffs(first_path: int) -> torch.Tensor:
        options = {"x0": problem.x0, "T": problem.T, "steps": steps, "paths": paths, "seed": seed}
        ends = simulate_coupled(problem.sde, first_path=first_path, **options)
        return torch.stack([problem.payoff(end) for end in ends])  # type: ignore[misc]

    fine = payoffs(0)
    difference = fine[1:] - (fine if coupled else payoffs(paths))[:-1]
    moments = GroupedMeans()
    moments.add(torch.stack([difference, difference**2]), 0)
    variances = moments.means.map(lambda rows: rows[:, 1] - rows[:, 0] ** 2)
    return ErrorCurve.of(problem.T / np.array(steps[1:]), variances)


@STUDY.claim(thesis("equation 3.128"), f"{LIPSCHITZ}, and so is the payoff")
def coupled_level_variance(seed: int) -> Iterator[Finding]:
    steps = ladder(8, 7)
    coupled, apart = (
        level_variances(MILD_GBM, steps, 2**16, seed, coupled=each) for each in (True, False)
    )
    exact = [MILD_FORMULAS.level_variance(IDENTITY, count) for count in steps[1:]]
    series = (
        coupled.series("coupled"),
        _exact_line("exact formula", coupled, exact),
        apart.series("independent noise"),
        coupled.guide(1.0),
    )
    plot = Plot("Variance of the level differences on GBM", "fine step size h", "variance", series)
    yield claim(
        "With coupled paths, the level variances fall like 1/N",
        coupled.judge(1.0),
        SAMPLED,
        plots=(plot,),
    )
    yield control("they also fall with independent noise", apart.judge(0.5), SAMPLED)
    yield control("they fall like N^-3/2", coupled.judge(1.5), SAMPLED)
    yield claim(
        "The level variances follow the exact formula", agrees(coupled.errors, exact, 0.2), SAMPLED
    )
    yield control(
        "they are 1.3 times as large", agrees(coupled.errors, 1.3 * np.array(exact), 0.2), SAMPLED
    )


METHODS = {
    "multilevel Euler": ("euler", False),
    "multilevel Milstein": ("milstein", False),
    "Euler on one level": ("euler", True),
}


def _formulas(method: str) -> GBMFormulas:
    return replace(FORMULAS, milstein=METHODS[method][0] == "milstein")


@STUDY.claim(
    thesis("Proposition 2.4.3 and 3.133-3.136"),
    "a single starting point, and step counts that double",
)
def multilevel_cost(seed: int) -> Iterator[Finding]:
    eps = 2.0 ** -np.arange(32, 97, 8)
    euler, milstein, single = (_optimal(method, eps) for method in METHODS)
    logs = np.log(eps) ** 2
    wide = 2.0 ** -np.arange(6, 31)
    lines = tuple(
        Series(method, tuple(wide), tuple(wide**2 * _optimal(method, wide)), style="line")
        for method in list(METHODS)[:2]
    )
    plot = Plot(
        "Exact cost of an ideal run on GBM", "target RMSE, eps", "eps² × time steps", lines, log="x"
    )
    yield claim(
        "Multilevel Euler costs eps^-2 log^2 eps", grows_like(euler, logs / eps**2), plots=(plot,)
    )
    yield control("it costs eps^-2", grows_like(euler, eps**-2))
    yield control("it costs eps^-3", grows_like(euler, eps**-3))
    yield claim("Multilevel Milstein costs eps^-2", grows_like(milstein, eps**-2))
    yield control("it costs eps^-2 log^2 eps", grows_like(milstein, logs / eps**2))
    yield claim("Euler on one level costs eps^-3", grows_like(single, eps**-3))
    yield control("it costs eps^-2.5", grows_like(single, eps**-2.5))
    yield from _simulated_costs(seed)


def _optimal(method: str, targets: np.ndarray) -> np.ndarray:
    single = METHODS[method][1]
    return np.array(
        [optimal_cost(_formulas(method), IDENTITY, eps, single_level=single) for eps in targets]
    )


def _simulated_costs(seed: int) -> Iterator[Finding]:
    assert GBM.payoff is not None
    series, findings = [], []
    for (method, (scheme, single)), rival in zip(
        METHODS.items(),
        ("multilevel Milstein", "multilevel Euler", "multilevel Euler"),
        strict=True,
    ):
        targets = 2.0 ** -np.arange(7, 9.1 if single else 12.1)
        options = {"x0": GBM.x0, "T": GBM.T, "scheme": scheme, "seed": seed, "single_level": single}
        runs = [mlmc(GBM.sde, GBM.payoff, rmse=eps, **options) for eps in targets]
        used = [level.steps for level in runs[-1].levels if level.used]

        def against(model: str, used: list[int] = used, run: Estimate = runs[-1]) -> Judgement:
            steps = used if METHODS[model][1] or len(used) > 1 else ladder(1, used[0].bit_length())
            ratio = run.cost / cost_of_levels(_formulas(model), IDENTITY, steps, run.rmse)
            reason = (
                f"At eps = {run.rmse:.2g} it took {run.cost:.2g} steps, {ratio:.2f} times that."
            )
            # Pilots and estimated variances add to the ideal cost, and can take a little off.
            return Judgement(Verdict.of(0.8 < ratio < 1.6), reason, ratio)

        findings.append(
            claim(
                f"kv.mlmc with {method} costs what the exact variances predict",
                against(method),
                SAMPLED,
            )
        )
        findings.append(control(f"it costs as much as {rival}", against(rival), SAMPLED))
        series.append(Series(method, tuple(targets), tuple(run.rmse**2 * run.cost for run in runs)))
        series.append(
            Series(
                "its ideal cost, exact",
                tuple(targets),
                tuple(targets**2 * _optimal(method, targets)),
                style="line",
            )
        )
    plot = Plot(
        "Cost of kv.mlmc on GBM, pilot runs included",
        "target RMSE, eps",
        "eps² × time steps",
        tuple(series),
    )
    yield replace(findings[0], plots=(plot,))
    yield from findings[1:]


@STUDY.claim(thesis("Proposition 2.4.3"))
def multilevel_accuracy(seed: int) -> Iterator[Finding]:
    assert GBM.payoff is not None
    setup, eps, exact = GBM.setup(), 2.0**-7, FORMULAS.expectation(IDENTITY)
    compiled = replace(setup, runtime=setup.runtime.compiling(True))
    # One sampler serves all the runs, so that its step is compiled once.
    sampler = LevelSampler(compiled, BUILT_IN["euler"], reader(GBM.payoff, setup.T), seed)
    squares, errors = GroupedMeans(), []
    for run in range(MOST_RUNS):
        sampler.seed = seed * MOST_RUNS + run
        estimation = Run(sampler, Grids(setup.t0, setup.T), Limits(eps))
        estimation.finish()
        errors.append((estimation.planner.value - exact) / eps)
        squares.add(torch.tensor(errors[-1:]) ** 2, run)
        if (run + 1) % RUNS_PER_LOOK == 0:
            verdicts = {_rmse_at_most(squares, bound).verdict for bound in (1.0, 1 / 3)}
            if Verdict.INCONCLUSIVE not in verdicts:
                break
    points = Series("runs", tuple(range(1, len(errors) + 1)), tuple(errors))
    bounds = [
        Series(f"{sign:+d} eps", (1, len(errors)), (sign, sign), style="guide") for sign in (1, -1)
    ]
    plot = Plot(
        f"Errors of kv.mlmc on GBM at eps = {eps:.3g}",
        "run",
        "error / eps",
        (points, *bounds),
        log="",
    )
    yield claim(
        "kv.mlmc achieves the RMSE that it is asked for",
        _rmse_at_most(squares, 1.0),
        SAMPLED,
        plots=(plot,),
    )
    yield control("it achieves a third of it", _rmse_at_most(squares, 1 / 3), SAMPLED)


def _rmse_at_most(squares: GroupedMeans, bound: float) -> Judgement:
    rmse = squares.means.map(np.sqrt)
    reason = f"Over {squares.counts.sum():.0f} runs the RMSE is {rmse.value:.2f} eps."
    interval = rmse.interval(RATE_PER_CHECK * RUNS_PER_LOOK / MOST_RUNS)
    return Judgement(interval.at_most(bound), reason, float(rmse.value), rmse.interval(0.05))


if __name__ == "__main__":
    STUDY.main()
