"""Bounds and identities over generated cases. Each property is run on the true bound, where it
must pass, and on false variants, where Hypothesis must find a counterexample."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings, target
from hypothesis import strategies as st
from scipy.stats import binom

import kolmoverify as kv
from kolmoverify import networks
from kolmoverify.networks import NetworkClass
from kolmoverify.networks.realisation import uniform
from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.studies import shallow
from kolmoverify.studies.learning_theory import bernoulli_tail
from kolmoverify.studies.optimisation import descend
from kolmoverify.studies.sdes import second_moment_bound

SEEDS = st.integers(0, 2**31)
WIDTHS = st.lists(st.integers(1, 5), min_size=1, max_size=5).map(lambda widths: (*widths, 1))
CLASSES = st.builds(NetworkClass, WIDTHS, st.floats(0.05, 3), st.floats(0.1, 10))
WIDE_CLASSES = st.builds(NetworkClass, WIDTHS, st.floats(1, 3), st.floats(0.1, 10))
# Random parameters reach about 1% of the constant, so pairs are pulled towards the extremal one.
PULLS = st.sampled_from([1.0, 0.999]) | st.floats(0, 1)
COINS = st.tuples(
    st.sampled_from([1, 2, 10, 100, 300]),
    st.sampled_from([0.5, 0.01]) | st.floats(0.01, 0.5),
    st.sampled_from([0.5, 0.2]) | st.floats(0.02, 0.5),
    st.sampled_from([1.0, 10.0]),
)
MODELS = st.builds(
    GBMFormulas, st.floats(-1, 1), st.floats(0.1, 1), st.floats(0.1, 100), st.floats(0.1, 2)
)
STEPS = st.integers(1, 4096)


def pulled(family, pull, seed):
    """A member and an input, `pull` of the way from random ones to the extremal corner."""
    parameters = torch.lerp(
        family.sample(1, seed).parameters[0], torch.tensor(family.R).double(), pull
    )
    x = torch.lerp(family.inputs(1, seed), torch.tensor(family.B).double(), pull)
    return family.network(parameters.clamp(-family.R, family.R)), x.clamp(-family.B, family.B)


def lipschitz(constant, family, pull, seed):
    first, x = pulled(family, pull, seed)
    return networks.Witness(
        first, family.network(first.parameters * (1 - 1e-6)), x
    ).ratio, constant(family)


def exact(family):
    return math.exp(networks.log_lipschitz(family))


def rounding(share, family, pull, seed):
    (network, x), eps = pulled(family, pull, seed), 1e-3 * family.R * exact(family)
    return float((network(x) - networks.nearest_in_net(family, network, eps)(x)).abs()), share * eps


def packing(log_bound, R, eps, seed):
    line = NetworkClass((1, 1), R=R)
    return len(networks.packing(line, eps * R, seed=seed, candidates=1024).parameters), math.exp(
        log_bound(line, eps * R)
    )


def in_the_input(share, family, pull, seed):
    bounds = networks.input_lipschitz(
        pulled(family, pull, seed)[0], B=family.B, seed=seed, points=64
    )
    return bounds.low, share * bounds.high


def tail(bound, coins):
    m, p, share, M = coins
    return bernoulli_tail(m, p, share), bound(m, share * M**2, M, p * (1 - p) * M**4)


def majority_fails(samples, gap, delta):
    """For the class {0, 1} and a coin with bias gap, a wrong majority costs the excess risk gap."""
    m = samples(gap * (1 - 1e-9), delta, (1 - gap**2) / 4)
    return binom.sf((m - 1) // 2, m, (1 - gap) / 2), delta


def moments(share, model, steps):
    growth = share * max(abs(model.rate), model.volatility)
    return 1 + model.expectation((0, 0, 1), steps), second_moment_bound(
        growth, model.x0, model.T, model.T / steps
    )


def label_error(order, model, steps, payoff):
    return (model.bias(payoff, steps) ** 2, model.label_error(payoff, steps))[::order]


def inverse_stability(constant, seed, size, height):
    random = np.random.default_rng(seed)
    first = size * np.concatenate([shallow.draw(random, 1, 1), [[[1, height, 1]]]])
    second = size * np.concatenate([shallow.draw(random, 1, 1), [[[-1, height, -1]]]])
    return (
        shallow.distance(first, second) / shallow.gradient_gap(first, second) ** 0.5
    ).max(), constant


def descent(reach, share, K, start):
    rate = reach * share / K
    squares = ((K * descend(lambda t: K * t, np.array(start), rate, 200)) ** 2).sum()
    return squares, K * start**2 / 2 / (rate * abs(1 - rate * K / 2))


def averaging(factor, dim, width, spread):
    """The averaging network's error is the labels' variance over the width, at its worst."""
    z = torch.special.ndtri(torch.linspace(0.0005, 0.9995, 1000, dtype=torch.float64))[:, None]
    payoff = networks.capped_put(torch.full((dim,), 1 / dim), 1.0)
    return float(
        payoff((0.5 + spread * z).expand(-1, dim)).var(correction=0)
    ) / width, factor / width


def few(eps, delta, variance):
    return math.ceil(math.log(4 / delta) / eps)


GAPS = (st.floats(0.02, 0.3), st.floats(0.001, 0.2))
# name: (what gives a value and its bound, strategies, the true bound, false variants)
PROPERTIES = {
    "exact Lipschitz constant": (
        lipschitz,
        (CLASSES, PULLS, SEEDS),
        exact,
        [lambda f: 0.99 * exact(f)],
    ),
    "slides' Lipschitz bound": (
        lipschitz,
        (WIDE_CLASSES, PULLS, SEEDS),
        lambda f: math.exp(networks.log_slides_lipschitz(f)),
        [lambda f: max(1, f.B) * (f.R * max(f.architecture)) ** f.depth],
    ),
    "net": (rounding, (CLASSES, PULLS, SEEDS), 1.0, [0.9]),
    "covering": (
        packing,
        (st.floats(1, 3), st.floats(0.15, 0.5), SEEDS),
        networks.log_slides_covering,
        [lambda f, eps: 2 * math.log(f.R / eps)],
    ),
    "Lipschitz in the input": (in_the_input, (CLASSES, PULLS, SEEDS), 1.0, [0.99]),
    "Chebyshev": (
        tail,
        (COINS,),
        lambda m, e, M, v: networks.chebyshev_tail(m, e, v),
        [lambda m, e, M, v: 0.99 * v / (m * e * e)],
    ),
    "Hoeffding": (
        tail,
        (COINS,),
        lambda m, e, M, v: networks.hoeffding_tail(m, e, M),
        [lambda m, e, M, v: networks.hoeffding_tail(1.5 * m, e, M)],
    ),
    "Bernstein": (
        tail,
        (COINS,),
        networks.bernstein_tail,
        [lambda m, e, M, v: networks.bernstein_tail(m, e, M**0.5, v)],
    ),
    "Cucker-Smale": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.cucker_smale_samples(e, d, 1, math.log(2), v),
        [few],
    ),
    "clipped class": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.clipped_erm_samples(e, d, 1, math.log(2)),
        [few],
    ),
    "Kolmogorov": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.kolmogorov_samples(NetworkClass((1, 1)), e, d, 1),
        [few],
    ),
    "Hoeffding's size": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.hoeffding_samples(e / 2, d, 1),
        [few],
    ),
    "Bernstein's size": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.bernstein_samples(e / 2, d, 1, v),
        [few],
    ),
    "Chebyshev's size": (
        majority_fails,
        GAPS,
        lambda e, d, v: networks.chebyshev_samples(e / 2, d, v),
        [few],
    ),
    "moments": (moments, (MODELS, STEPS), 1.0, [0.5]),
    "label error": (
        label_error,
        (MODELS, STEPS, st.sampled_from([(0, 1), (0, 1.77, 0, -0.015)])),
        1,
        [-1],
    ),
    "inverse stability": (
        inverse_stability,
        (SEEDS, st.floats(1e-3, 10), st.floats(0.01, 0.5)),
        4.0,
        [1.9],
    ),
    "gradient descent": (
        descent,
        (st.just(1.0) | st.floats(0.01, 1), st.floats(0.1, 100), st.floats(0.1, 10)),
        1.99,
        [2.02],
    ),
    "averaging": (
        averaging,
        (st.integers(1, 100), st.integers(1, 256), st.floats(0.1, 100)),
        1 / 4,
        [1 / 16],
    ),
}


def check(name, bound, examples):
    measure, strategies, *_ = PROPERTIES[name]

    @settings(max_examples=examples, phases=[Phase.generate, Phase.target])
    @given(st.tuples(*strategies))
    def holds(case):
        value, limit = measure(bound, *case)
        target(min(2.0, value / max(limit, 1e-300)))
        assert value <= limit * (1 + 1e-5)

    holds()


@pytest.mark.parametrize("name", PROPERTIES)
def test_the_bound_holds(name):
    check(name, PROPERTIES[name][2], 40)


@pytest.mark.parametrize("name", PROPERTIES)
def test_its_false_variant_fails(name):
    for variant in PROPERTIES[name][3]:
        with pytest.raises(AssertionError):
            check(name, variant, 1000)


@given(CLASSES)
def test_the_exact_constant_is_attained(family):
    assert networks.extremal_pair(family, 1e-7).ratio == pytest.approx(exact(family), rel=1e-5)


@given(WIDTHS, st.integers(1, 6), st.integers(1, 12), SEEDS)
def test_the_averaging_network_is_the_mean_over_paths(widths, count, steps, seed):
    d, family = widths[0], NetworkClass(widths)
    drift, spread = uniform(seed, 2, d, d)
    sde = kv.SDE(lambda t, x: x @ drift + t, lambda t, x: x @ spread + 1, d)
    payoff, x = family.network(family.sample(1, seed).parameters[0]), family.inputs(1, seed)
    network = networks.average_over_flows(
        payoff, *kv.affine_flows(sde, T=1, steps=steps, count=count, seed=seed)
    )
    ends = kv.simulate(sde, x0=x, T=1, steps=steps, paths=count, seed=seed)
    torch.testing.assert_close(network(x)[0], payoff(ends).mean(0))


@given(st.integers(1, 50), st.floats(0.1, 100), st.floats(0.1, 100), SEEDS)
def test_the_capped_put_is_exact_on_any_box(dim, cap, reach, seed):
    weights, x = uniform(seed, dim), reach * uniform(seed + 1, 50, dim)
    torch.testing.assert_close(
        networks.capped_put(weights, cap)(x)[:, 0], (cap - x @ weights).clamp(0, cap)
    )
