import numpy as np
import pytest

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing.reference import reference_for
from kolmoverify.problems.gbm_formulas import GBMFormulas


@pytest.mark.parametrize("milstein", [False, True])
def test_gbm_formulas_match_direct_quadrature(milstein):
    rate, s, x0, T, payoff = 0.3, 0.4, 1.5, 0.8, (0.0, 1.77, 0.0, -0.015)
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    first, second = np.meshgrid(nodes * (T / 2) ** 0.5, nodes * (T / 2) ** 0.5)
    weights = np.outer(weights, weights) / (2 * np.pi)

    def factor(dW, h):
        return 1 + rate * h + s * dW + milstein * s * s * (dW**2 - h) / 2

    fine, coarse = x0 * factor(first, T / 2) * factor(second, T / 2), x0 * factor(first + second, T)
    exact = x0 * np.exp((rate - s * s / 2) * T + s * (first + second))
    phi, formulas = np.polynomial.Polynomial(payoff), GBMFormulas(rate, s, x0, T, milstein)
    for p in (2, 4):
        assert formulas.strong_error(2, p) == pytest.approx(
            (weights * (fine - exact) ** p).sum() ** (1 / p)
        )
    assert formulas.bias(payoff, 2) == pytest.approx((weights * (phi(fine) - phi(exact))).sum())
    change = phi(fine) - phi(coarse)
    variance = (weights * change**2).sum() - (weights * change).sum() ** 2
    assert formulas.level_variance(payoff, 2) == pytest.approx(variance)


EXACT = [
    problems.gbm(),
    problems.gbm_two_noises(),
    problems.hyperbolic_sine(),
    problems.rotation(),
    problems.clark_cameron(),
    problems.forced_brownian_motion(),
    problems.two_brownian_motions(),
    problems.rainbow(2),
]


@pytest.mark.parametrize("problem", EXACT, ids=lambda problem: problem.name)
def test_exact_solutions_meet_every_order_condition(problem, seed):
    result = kv.audit(
        problem.exact, strong=1.5, weak=2.0, sde=problem, battery=False, notes=False, seed=seed
    )
    assert result.verdict == "holds"


@pytest.mark.parametrize(
    "problem", [problems.gbm(), problems.clark_cameron()], ids=["commutative", "general"]
)
def test_the_reference_solver_has_its_order(problem, seed):
    assert kv.audit(reference_for(problem.setup().sde), notes=False, seed=seed).verdict == "holds"
