import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing import Bench, Convergence, reference
from kolmoverify.auditing.pilot import ladder
from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.simulation import routing
from kolmoverify.studies.comparing import exact_order
from kolmoverify.studies.rates import level_variances

RATES = st.floats(0.5, 1.0) | st.floats(-1.0, -0.5)
MODELS = st.tuples(RATES, st.floats(0.3, 0.5), st.floats(0.1, 10.0), st.floats(0.5, 1.5))
SEEDS = st.integers(0, 2**32)


@given(MODELS, SEEDS, st.sampled_from([problems.gbm, problems.hyperbolic_sine]))
def test_euler_has_strong_order_one_half(model, seed, family):
    rate, volatility, x0, T = model
    # A mild drift, so that its O(h) error has faded by the finest steps.
    bench = Bench(family(rate / 5, volatility, x0, T), "euler")
    curve = Convergence(bench, ladder(16, 7), seed, over_grid=True).add(4096).strong_over_grid()
    assert (curve.judge(0.5).verdict, curve.judge(1.0).verdict) == ("holds", "refuted")


@given(MODELS, SEEDS)
def test_euler_has_weak_order_one(model, seed):
    rate, *_, T = model
    steps = ladder(4 if abs(rate) * T > 1 else 2, 6)  # the slope settles once |rate| h <= 1/2
    curve = Convergence(Bench(problems.gbm(*model), "euler"), steps, seed).add(2**19).weak()
    assert (curve.judge(1.0).verdict, curve.judge(1.5).verdict) == ("holds", "refuted")


@given(MODELS, SEEDS)
def test_level_variances_fall_only_with_coupling(model, seed):
    rate, *others = model
    problem = problems.gbm(rate / 5, *others)
    curves = [level_variances(problem, ladder(4, 7), 2**15, seed, coupled=c) for c in (True, False)]
    assert [curve.judge(1.0).verdict for curve in curves] == ["holds", "refuted"]


@given(MODELS, st.booleans())
def test_the_exact_formulas_give_the_orders_and_no_more(model, milstein):
    formulas, steps = GBMFormulas(*model, milstein), 2 ** np.arange(24, 27)
    strong = [formulas.strong_error(int(count)) for count in steps]
    weak = [formulas.bias((0, 1), int(count)) for count in steps]
    for errors, order in ((strong, 1.0 if milstein else 0.5), (weak, 1.0)):
        assert exact_order(errors, 1 / steps, order).verdict == "holds"
        assert exact_order(errors, 1 / steps, order + 0.1).verdict == "refuted"


def test_blocks_and_chunks_do_not_change_the_errors(seed, monkeypatch):
    def errors():
        run = Convergence(Bench(problems.gbm(), "euler"), [3, 12, 60], seed, over_grid=True)
        return run.add(70).add(130).strong_over_grid().errors.rows

    whole = errors()
    monkeypatch.setattr(routing, "CPU_ROOM", routing.Room(128, 128, 2**33))
    np.testing.assert_allclose(errors(), whole, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "kind"), [("euler", "strong"), ("milstein", "strong"), ("euler", "weak")]
)
def test_the_95_percent_interval_covers_the_exact_slope(scheme, kind, seed):
    steps, formulas = ladder(16, 7), GBMFormulas(milstein=scheme == "milstein")
    exact = [
        formulas.strong_error(n) if kind == "strong" else -formulas.bias((0, 1), n) for n in steps
    ]
    bench, covered = Bench(problems.gbm(), scheme), 0
    for run in range(200 * seed, 200 * seed + 200):
        fit = getattr(Convergence(bench, steps, run).add(16384), kind)().fit()
        slope = -np.polyfit(np.log(steps)[fit.levels], np.log(exact)[fit.levels], 1)[0]
        covered += slope in fit.interval
    print(f"{scheme}, {kind}: covered in {covered} of 200")
    assert covered >= 184


def test_the_reference_for_many_dimensions_is_the_general_one(seed):
    diagonal = problems.generic_problem("diagonal", 9, 9).sde
    sde = kv.SDE(
        diagonal.given_drift, diagonal.given_diffusion, 9, correlation=(torch.eye(9) + 1) / 2
    )
    chosen = reference.reference_for(kv.Problem(sde).setup().sde)
    assert chosen is not reference._without_areas
    job = {"x0": 0.5, "T": 1.0, "steps": 256, "paths": 20, "seed": seed}
    # Each is within O(h) of the solution, where Euler's scheme is O(sqrt(h)) away.
    quick, general, euler = (
        kv.simulate(sde, each, **job) for each in (chosen, reference._without_areas, "euler")
    )
    assert (quick - general).norm() < (euler - general).norm() / 256**0.5
