"""The conditions of one step alone: in many dimensions, with state, and with hidden draws."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing import Bench
from kolmoverify.auditing.diagnosis import diagnose
from kolmoverify.auditing.one_step import one_step_conditions
from kolmoverify.auditing.stability import Growth, mean_square_stability, real_boundary
from kolmoverify.schemes import BUILT_IN, theta_method

GBM = replace(problems.gbm(), regular=True)
SCALAR = replace(problems.generic_problem("scalar", 2, 1), regular=True)
ADDITIVE = replace(problems.generic_problem("additive", 2, 2), regular=True)


def euler(sde, t, x, h, dW):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, dW)


def read(scheme, problem, kind, seed):
    return one_step_conditions(Bench(problem, scheme), seed=seed)[kind]


def explained(scheme, problem, kind, order, seed):
    conditions = read(scheme, problem, kind, seed)
    assert conditions.judge(order) == "refuted"
    return diagnose(problem.name, conditions.defects(order))


def chain(dim, **options):
    sde = kv.SDE(lambda t, x: x.roll(1, 1).sin() - x, lambda t, x: 1 + x.cos() / 3, dim, **options)
    return kv.Problem(sde, torch.linspace(0.5, 1.5, dim), regular=True)


@pytest.mark.parametrize(
    ("slip", "term"), [(None, None), ("drift", "h"), ("noise", "dW_71"), ("square", "I_(71,71)")]
)
def test_one_coordinate_of_a_hundred_is_named(slip, term, seed):
    def factor(part):
        return 1 + 0.01 * (torch.arange(100) == 70).double() * (slip == part)

    def milstein(sde, t, x, h, noise):
        correction = factor("square") * sde.ito_correction(t, x) * (noise.dW**2 - h)
        move = factor("drift") * sde.drift(t, x) * h
        return x + move + sde.diffuse(t, x, factor("noise") * noise.dW) + correction

    if slip is None:
        conditions = read(milstein, chain(100), "strong", seed)
        assert conditions.judge(1.0) == "holds"
        assert conditions.resolution(1.0) < 1e-4
    else:
        found = explained(milstein, chain(100), "strong", 1.0, seed)
        assert (found.term, found.measured / found.required) == (term, pytest.approx(1.01))
        assert "coordinate 71 " in found.finding


def test_products_of_different_noises_are_no_defect_among_many(seed):
    def euler_and_products(sde, t, x, h, noise):
        return euler(sde, t, x, h, noise.dW) + noise.dW * noise.dW.roll(8, 1)

    assert read(euler_and_products, chain(40), "weak", seed).judge(1.0) == "holds"


def test_a_thousand_dimensions_are_read(seed):
    conditions = read("euler", chain(1000), "strong", seed)
    assert (conditions.judge(0.5), conditions.judge(1.0)) == ("holds", "refuted")


def test_a_dropped_correlation_names_its_pair(seed):
    correlation = torch.eye(20, dtype=torch.float64)
    correlation[3, 16] = correlation[16, 3] = 0.05

    @kv.scheme(needs=("two_point",))
    def uncorrelated(sde, t, x, h, noise):
        return x + sde.drift(t, x) * h + sde.given_diffusion(t, x) * noise.two_point

    assert read(uncorrelated, chain(20), "weak", seed).judge(1.0) == "holds"
    found = explained(uncorrelated, chain(20, correlation=correlation), "weak", 1.0, seed)
    assert (found.term, found.measured) == ("h term of the covariance of coordinates 4 and 17", 0)
    assert 0.05 * (2 / 3) ** 2 < found.required < 0.05 * (4 / 3) ** 2


def test_a_weak_defect_names_its_coordinate_and_its_integral(seed):
    def drift_misses_the_noise(sde, t, x, h, noise):
        move = sde.drift(t, x) * h
        return x + (move + sde.drift(t + h, x + move) * h) / 2 + noise.dW

    problem = problems.ornstein_uhlenbeck()
    found = explained(drift_misses_the_noise, problem, "weak", 2.0, seed)
    assert found.term == "h^2 term of the variance of coordinate 1"
    assert (found.measured, found.required) == (0, pytest.approx(-1))
    assert "dW_j I_(j,0)" in found.summary


def test_weak_order_two_with_many_discrete_inputs(seed):
    @kv.scheme(needs=("three_point", "V"))
    def platen(sde, t, x, h, noise):
        return BUILT_IN["platen"](sde, t, x, h, kv.Noise(dW=noise.three_point, V=noise.V))

    @kv.scheme(needs=("three_point", "V"))
    def without_areas(sde, t, x, h, noise):
        return platen(sde, t, x, h, kv.Noise(three_point=noise.three_point, V=0 * noise.V))

    problem = replace(problems.generic_problem("general", 2, 6), regular=True)
    assert read(platen, problem, "weak", seed).judge(2.0) == "holds"
    assert "variance" in explained(without_areas, problem, "weak", 2.0, seed).term


@pytest.mark.parametrize("volatility", [1e-2, 1e-4])
def test_weak_noise_hides_no_missing_term(volatility, seed):
    problem = kv.Problem(kv.SDE(lambda t, x: x, lambda t, x: volatility * x, 2), regular=True)
    assert read("euler", problem, "strong", seed).judge(1.0) == "refuted"
    assert read("milstein", problem, "strong", seed).judge(1.0) == "holds"


def test_taming_huge_states_is_no_defect(seed):
    problem = replace(GBM, x0=1e13)
    assert read("tamed-euler", problem, "strong", seed).judge(0.5) == "inconclusive"


def test_a_scheme_may_project_onto_the_domain(seed):
    def on_the_circle(sde, t, x, h, noise):
        moved = euler(sde, t, x, h, noise.dW)
        return moved / moved.norm(dim=1, keepdim=True)

    problem = replace(problems.rotation(), x0=[0.6, 0.8], exact=None)
    assert read(on_the_circle, problem, "strong", seed).judge(0.5) == "holds"


def test_steps_keep_clear_of_dates(seed):
    sde = kv.SDE(lambda t, x: -x * (1 + (12 * t).floor() % 2), lambda t, x: x / 2, 1)
    assert read("platen", kv.Problem(sde), "weak", seed).judge(2.0) == "holds"


@pytest.mark.parametrize("source", ["input", "generator"])
def test_an_independent_normal_gives_no_part_of_the_integral(source, seed):
    @kv.scheme(needs=("Z",))
    def milstein(sde, t, x, h, noise):
        normal = noise.Z if source == "input" else torch.randn_like(x)
        return euler(sde, t, x, h, noise.dW) + sde.ito_correction(t, x) * (normal**2 - 1) * h

    found = explained(milstein, GBM, "strong", 1.0, seed)
    assert (found.term, found.measured) == ("I_(1,1)", 0)
    assert "not this path's" in found.summary


@pytest.mark.parametrize(
    ("drift", "shake", "term"),
    [(1, 1, None), (1.05, 1, "h"), (1, 1.05, "h term of the variance of coordinate 1")],
)
def test_own_draws_hide_no_wrong_term(drift, shake, term, seed):
    generator = np.random.default_rng(seed)

    @kv.scheme(array="numpy", sde=GBM)
    def step(sde, t, x, h, noise):
        dW = generator.normal(0, h**0.5, x.shape)
        return x + drift * sde.drift(t, x) * h + shake * sde.diffuse(t, x, dW)

    if term is None:
        assert read(step, GBM, "weak", seed).judge(1.0) == "inconclusive"
    else:
        assert explained(step, GBM, "weak", 1.0, seed).term == term


def test_draws_that_cannot_be_replayed_are_said_to_be(seed):
    def step(sde, t, x, h, noise):
        return euler(sde, t, x, h, torch.from_numpy(np.random.default_rng().normal(size=x.shape)))

    assert "cannot be replayed" in read(step, GBM, "weak", seed).why_silent(1.0)


def adams_bashforth(history=1.0, array="torch", starting_steps=1):
    """Of weak order 2 on additive noise. It starts with Euler steps, which are an order lower."""

    @kv.scheme(noise="additive", array=array, init=lambda sde, t, x: (0, x))
    def step(sde, t, x, h, noise, state):
        (count, earlier), drift = state, sde.drift(t, x)
        slope = drift if count < starting_steps else (3 * drift - history * earlier) / 2
        return x + slope * h + sde.diffuse(t + h / 2, x, noise.dW), (count + 1, drift)

    return step


@pytest.mark.parametrize("array", ["torch", "numpy"])
def test_a_fault_in_the_history_is_named(array, seed):
    conditions = read(adams_bashforth(array=array), ADDITIVE, "weak", seed)
    assert (conditions.judge(2.0), conditions.steps) == ("holds", 6)
    found = explained(adams_bashforth(1.01, array), ADDITIVE, "weak", 2.0, seed)
    assert (found.term, found.measured / found.required) == ("h", pytest.approx(0.995))


def test_a_step_that_drifts_off_at_any_size_is_named(seed):
    right = adams_bashforth()

    @kv.scheme(init=right.init)
    def inflating(sde, t, x, h, noise, state):
        moved, state = right(sde, t, x, h, noise, state)
        return 1.01 * moved, state

    assert "however small h is" in explained(inflating, ADDITIVE, "strong", 0.5, seed).summary


def test_a_long_start_refutes_nothing(seed):
    problem = problems.forced_brownian_motion()
    scheme = adams_bashforth(starting_steps=6)
    assert read(scheme, replace(problem, regular=True), "weak", seed).judge(1.5) == "holds"


def test_a_missing_term_is_named_through_a_window(seed):
    found = explained(adams_bashforth(), SCALAR, "strong", 1.0, seed)
    assert (found.term, found.measured) == ("I_(1,1)", 0)


def averaging(memory):
    """Leimkuhler and Matthews' scheme for a memory of 0. Otherwise old noise fades slowly."""

    @kv.scheme(noise="additive", init=lambda sde, t, x: torch.zeros_like(x))
    def step(sde, t, x, h, noise, held):
        released = (1 - memory) * held + noise.dW / 2
        return euler(sde, t, x, h, released), held + noise.dW - released

    return step


def test_noise_that_is_held_back_costs_only_its_own_order(seed):
    both = one_step_conditions(Bench(ADDITIVE, averaging(0.0)), seed=seed)
    assert (both["strong"].attained, both["weak"].attained) == (0.5, 1.0)
    assert diagnose("", both["strong"].defects(1.0)).term == "offset sqrt(h)"


def test_noise_that_fades_slowly_refutes_nothing(seed):
    assert read(averaging(0.9), ADDITIVE, "strong", seed).judge(0.5) == "inconclusive"


def test_a_cache_is_no_state(seed):
    @kv.scheme(init=lambda sde, t, x: sde.drift(t, x))
    def cached(sde, t, x, h, noise, drift):
        moved = x + drift * h + sde.diffuse(t, x, noise.dW)
        return moved, sde.drift(t + h, moved)

    conditions = read(cached, SCALAR, "weak", seed)
    assert (conditions.steps, conditions.attained) == (1, 1.0)


@pytest.mark.parametrize("stages", [1, 5, 20])
def test_the_stability_boundary_of_many_stages(stages):
    @kv.scheme
    def chebyshev(sde, t, x, h, noise):
        previous, current = x, x + sde.drift(t, x) * h / stages**2
        for _ in range(1, stages):
            push = 2 * sde.drift(t, current) * h / stages**2
            previous, current = current, 2 * current - previous + push
        return current + sde.diffuse(t, x, noise.dW)

    assert real_boundary(Growth(chebyshev)) == pytest.approx(-2 * stages**2, rel=1e-4)
    assert "unbounded" not in mean_square_stability(chebyshev).reason


@pytest.mark.parametrize(("theta", "boundary"), [(0.49, -100), (0.5, None), (1.0, None)])
def test_only_a_settled_factor_is_called_unbounded(theta, boundary):
    scheme = theta_method(theta).claiming(noise="additive")
    assert real_boundary(Growth(scheme)) == (boundary and pytest.approx(boundary, rel=1e-4))
    assert ("unbounded" in mean_square_stability(scheme).reason) == (boundary is None)
