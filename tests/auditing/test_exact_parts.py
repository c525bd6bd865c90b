"""The rules, the expansion and the extrapolation, each against answers that are known otherwise."""

import itertools
import math

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify.auditing.exact import arrays
from kolmoverify.auditing.exact.culprits import fewest_failing
from kolmoverify.auditing.exact.extrapolation import PowerSeries, Status, by_level
from kolmoverify.auditing.exact.nodes import Columns
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.auditing.exact.taylor import Expansion
from kolmoverify.simulation import Setup


def worst_error(rule, degree):
    """Over all monomials up to the degree, where an area counts twice."""
    columns, values, worst = rule.nodes.columns, rule.nodes.values, 0.0
    fourth_moments = np.where(columns.laws == "sign", 1, 3)
    for count in range(degree + 1):
        for chosen in itertools.combinations_with_replacement(range(len(columns)), count):
            if count + columns.is_area[list(chosen)].sum() <= degree:
                moments = [{2: 1, 4: fourth_moments[i]}.get(chosen.count(i), 0) for i in {*chosen}]
                found = rule.weights @ values[:, list(chosen)].prod(1)
                worst = max(worst, np.abs(found - math.prod(moments)).max())
    return worst


@pytest.mark.parametrize(
    ("inputs", "noises", "degree"),
    [
        (("dW", "V"), 12, 3),
        (("dW",), 9, 5),
        (("A",), 3, 5),
        (("three_point", "V"), 4, 5),
        (("dW", "two_point"), 3, 5),
    ],
)
def test_an_array_has_its_degree(inputs, noises, degree):
    columns = Columns.of(inputs, noises)
    rule = arrays.rule(columns, degree, arrays.exact_bits(columns, degree))
    assert worst_error(rule, degree) < 1e-12


def test_the_rows_of_a_rule_disagree_where_it_is_not_exact():
    columns = Columns.of(["dW"], 9)
    small = arrays.rule(columns, 5, arrays.least_bits(columns))
    assert worst_error(small, 5) > 0.5
    exact = arrays.rule(columns, 5, arrays.exact_bits(columns, 5))
    first, second = exact.nodes.values.T[:2]
    for beyond in (first**6, first**4 * second**2, np.abs(first), first.clip(-3, 3) ** 2):
        assert np.ptp(exact.weights @ beyond) > 1e-4


@pytest.mark.parametrize("as_matrix", [False, True])
def test_the_expansion_is_that_of_geometric_brownian_motion(as_matrix):
    rate, volatilities = 0.3, [0.4, 0.2] if as_matrix else [0.5]
    loads = torch.tensor(volatilities, dtype=torch.float64)
    sde = kv.SDE(
        lambda t, x: rate * x, lambda t, x: x[..., None] * loads if as_matrix else x / 2, 1
    )
    site = Site(0.0, torch.ones(1, 1, dtype=torch.float64), 1.0, np.ones(1))
    expansion = Expansion(Setup.of(sde, 1.0, 1.0).sde, site, 2.0**-8)
    dW = torch.linspace(-2, 1.5, 3 * len(loads), dtype=torch.float64).view(3, -1)
    variance, shake = float(loads @ loads), (dW @ loads).numpy()
    # The terms of exp(growth h + shake sqrt(h)).
    growth = rate - variance / 2
    for halves, term in enumerate([shake, growth + shake**2 / 2, growth * shake + shake**3 / 6], 1):
        found = expansion.term(halves, {"dW": dW, "H": dW.cos()}, 1.0)
        np.testing.assert_allclose(found[:, 0, 0], term, atol=1e-8)
    # The h^2 terms of the lognormal law's mean and central moments.
    terms = [rate**2 / 2, 2 * rate * variance + variance**2 / 2, 3 * variance**2, 3 * variance**2]
    for power, term in enumerate(terms, 1):
        parts = expansion.moment_parts(power, 4, np.zeros((0, 1)))
        assert sum(parts.values()).item() == pytest.approx(term, abs=1e-8)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (lambda root: np.sin(root) ** 3, Status.ZERO),
        (lambda root: np.sin(root) ** 3 + 1e-4 * root**2, Status.DEFECT),
        (lambda root: root**2 * (root > 2**-9), Status.ZERO),
        (lambda root: root**2 / (1 + 1e-13 / root**2), Status.UNCLEAR),
    ],
    ids=["higher order", "small defect", "gone below a threshold", "still tamed"],
)
def test_a_coefficient_is_judged_by_its_limit(error, status):
    series = PowerSeries(
        by_level(lambda root: np.array([error(root)])), lambda roots: 1e-16, range(1, 9)
    )
    assert series.coefficient(2).status is status


@pytest.mark.parametrize("culprits", [[0], [99], [3, 71], [0, 1, 98]])
def test_culprits_are_found(culprits):
    assert fewest_failing(100, lambda chosen: {*culprits} <= {*chosen}) == culprits
