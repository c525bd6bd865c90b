import itertools
import math

import numpy as np
import pytest
import torch
from scipy.stats import chi2, norm

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.problems.geometric import toy_payoff
from kolmoverify.schemes import BUILT_IN

RATE, SIGMA = 0.05, 0.2
GBM = problems.gbm(RATE, SIGMA).sde
N, GROWTH = norm.cdf, math.exp(RATE)
D1, SHARE = (RATE + SIGMA**2 / 2) / SIGMA, SIGMA**2 / (2 * RATE)


def call_value(spot=1.0):
    d = math.log(spot) / SIGMA + D1
    return spot * GROWTH * N(d) - N(d - SIGMA)


def call(x):
    return (x[:, 0] - 1).relu()


STIFF = kv.SDE(lambda t, x: -200 * x, lambda t, x: 10 + 0 * x, 1)
# Up to 16 steps, this drift is zero at every grid point.
ALIASED = kv.SDE(lambda t, x: (16 * math.pi * t).sin() ** 2 + 0 * x, lambda t, x: 0.1 + 0 * x, 1)
TOY = (0, 1.77, 0, -0.015)
# (sde, payoff, x0, rmse, the value from a closed formula)
CASES = {
    "call": (GBM, call, 1, 3e-4, call_value()),
    "digital": (GBM, lambda x: x[:, 0] > 1, 1, 2e-3, N(D1 - SIGMA)),
    "rare": (
        GBM,
        lambda x: 1e4 * (x[:, 0] > 2.4),
        1,
        0.1,
        1e4 * N(D1 - SIGMA - math.log(2.4) / SIGMA),
    ),
    "asian": (GBM, kv.asian(lambda mean: mean[:, 0]), 1, 3e-4, (GROWTH - 1) / RATE),
    "lookback": (
        GBM,
        kv.lookback(lambda x, low, high: (x - low)[:, 0]),
        1,
        5e-4,
        GROWTH * (N(D1) - N(-D1) * SHARE) - N(D1 - SIGMA) * (1 - SHARE),
    ),
    "barrier": (
        GBM,
        kv.barrier(call, lower=0.85),
        1,
        5e-4,
        call_value() - 0.85 ** (1 / SHARE - 1) * call_value(0.85**2),
    ),
    "stiff": (STIFF, lambda x: x[:, 0] ** 2, 1, 5e-3, 0.25),
    "aliased": (ALIASED, lambda x: x[:, 0], 0, 3e-3, 0.5),
    "no noise": (kv.SDE(lambda t, x: x, lambda t, x: 0 * x, 1), lambda x: x[:, 0], 1, 1e-3, math.e),
    "heavy tails": (
        problems.gbm(0.125, 0.5).sde,
        toy_payoff,
        6,
        0.05,
        GBMFormulas(0.125, 0.5, 6).expectation(TOY),
    ),
}


def errors(case, seeds):
    sde, payoff, x0, rmse, value = CASES[case]
    runs = [kv.mlmc(sde, payoff, x0=x0, T=1, rmse=rmse, seed=seed) for seed in seeds]
    assert all(run.reached and run.error <= rmse for run in runs)
    return np.array([(run.value - value) / rmse for run in runs])


@pytest.mark.parametrize("case", CASES)
def test_errors_are_consistent_with_the_target(case, seed):
    assert (errors(case, range(2 * seed, 2 * seed + 2)) ** 2).sum() < chi2.isf(1e-5, 2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_rmse_is_achieved_over_200_seeds(case, seed):
    achieved = np.sqrt((errors(case, range(200 * seed, 200 * seed + 200)) ** 2).mean())
    print(f"{case}: RMSE / target = {achieved:.2f}")
    assert achieved <= 1


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_scheme_works(name, seed):
    model, value = problems.cir(2.0, 0.09, 0.3, 0.06), None
    if name == "sra1":
        model, value = problems.ornstein_uhlenbeck(), math.exp(-1)
    rmse = 1e-2 if value else 1e-3
    estimate = kv.mlmc(
        model.sde, lambda x: x[:, 0], x0=model.x0, T=1, rmse=rmse, scheme=name, seed=seed
    )
    assert estimate.value == pytest.approx(value or model.expectation, abs=4 * rmse)


@pytest.mark.parametrize(("scheme", "beta"), [("euler", 1), ("milstein", 2)])
@pytest.mark.parametrize("refinement", [2, 3])
def test_the_table_gives_the_rates(scheme, beta, refinement, seed):
    gbm = problems.gbm(0.5, 0.5)
    run = kv.mlmc(
        gbm.sde, gbm.payoff, x0=1, T=1, rmse=1e-3, scheme=scheme, refinement=refinement, seed=seed
    )
    # Rates come in steps of 1/2 for alpha, and of 1 for beta.
    assert (run.alpha, run.beta, run.gamma) == pytest.approx((1, beta, 1), abs=0.25)
    table = run.table()
    assert run.telescopes
    assert run.value == pytest.approx(table["mean"][table.used].sum())
    assert table.cost.sum() < run.cost < 1.25 * table.cost.sum()  # the rest went to the checks
    assert "reached" in repr(run)


def test_noisy_level_means_do_not_drag_alpha_down(seed):
    gbm = problems.gbm(1.0, 0.2)
    run = kv.mlmc(
        gbm.sde, gbm.payoff, x0=1, T=1, rmse=2e-4, scheme="platen", first_steps=4, seed=seed
    )
    assert run.alpha == pytest.approx(2, abs=0.25)


def test_a_scheme_whose_levels_do_not_couple_still_gives_the_answer(seed):
    def own_noise(sde, t, x, h, noise):
        return x + sde.drift(t, x) * h + sde.diffuse(t, x, torch.randn_like(x) * h.sqrt())

    torch.manual_seed(seed)
    run = kv.mlmc(GBM, call, x0=1, T=1, rmse=3e-3, scheme=own_noise, seed=seed)
    assert run.value == pytest.approx(call_value(), abs=4 * 3e-3)
    assert abs(run.beta) < 0.5


def test_a_run_without_a_seed_has_new_noise_and_can_be_repeated():
    first, second = (kv.mlmc(GBM, call, x0=1, T=1, rmse=0.05) for _ in range(2))
    assert first.value != second.value
    assert kv.mlmc(GBM, call, x0=1, T=1, rmse=0.05, seed=first.seed).value == first.value


@pytest.mark.parametrize("unit", [1e-170, 1e120])
def test_any_unit_will_do(unit, seed):
    run = kv.mlmc(GBM, lambda x: unit * call(x), x0=1, T=1, rmse=3e-3 * unit, seed=seed)
    assert run.reached and run.error <= run.rmse == 3e-3 * unit
    assert run.value / unit == pytest.approx(call_value(), abs=4 * 3e-3)


def drifting_payoff():
    calls = itertools.count()
    return lambda x: x[:, 0] + next(calls) % 2


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rmse": 1e-9}, "max_cost"),
        ({"sde": problems.gbm().sde, "max_steps": 16}, "max_steps"),
        ({"payoff": lambda x: x[:, 0] > 1e9}, "same on all"),
        ({"payoff": lambda x: (x[:, 0] - 1).log()}, "not finite"),
        (
            {
                "sde": kv.SDE(lambda t, x: 0 * x, lambda t, x: 3 * x.sqrt(), 1),
                "payoff": lambda x: x[:, 0] > 1,
            },
            "not finite",
        ),
    ],
)
def test_a_target_out_of_reach_is_reported(changes, reason, seed):
    job = {"sde": GBM, "payoff": call, "x0": 1, "T": 1, "rmse": 1e-2, "seed": seed}
    with pytest.warns(kv.NotReachedWarning, match=reason):
        run = kv.mlmc(**job | changes)
    assert not run.reached
    assert "NOT reached" in repr(run)


def test_the_telescoping_check_catches_a_payoff_with_hidden_state(seed):
    with pytest.warns(kv.NotReachedWarning):
        run = kv.mlmc(GBM, drifting_payoff(), x0=1, T=1, rmse=1e-2, max_steps=64, seed=seed)
    assert not run.telescopes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rmse": 0}, "rmse=0"),
        ({"payoff": lambda x: x}, "one number per path"),
        ({"payoff": lambda x: 1j * x[:, 0]}, "real or its imaginary"),
        ({"payoff": kv.asian(call, dates=np.arange(1, 9) / 8), "max_steps": 32}, "pass 64"),
        ({"payoff": lambda x: x[:, 0] / x.max()}, "other paths"),
        ({"payoff": 3}, "payoff=3"),
        ({"refinement": 1}, "refinement=1"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(kv.InputError, match=message):
        kv.mlmc(**{"sde": GBM, "payoff": call, "x0": 1, "T": 1, "rmse": 1e-2} | changes)


def test_a_float32_constant_gets_a_remedy():
    with pytest.raises(RuntimeError, match=r"\.to\(x\)"):
        kv.mlmc(problems.gbm().sde, lambda x: x @ torch.ones(1), x0=1, T=1, rmse=0.1)
