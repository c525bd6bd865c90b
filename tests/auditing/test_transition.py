"""Weak orders of whole paths, from the transition operator."""

import pytest
import torch

import kolmoverify as kv
from kolmoverify.auditing import transition
from kolmoverify.schemes import BUILT_IN


def euler(sde, t, x, h, dW):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, dW)


@kv.scheme(noise="additive", array="numpy", init=lambda sde, t, x: None)
def two_step(sde, t, x, h, noise, earlier):
    slope = sde.drift(t, x)
    if earlier is not None:
        slope = (3 * slope - sde.drift(t - h, earlier)) / 2
    return x + slope * h + sde.diffuse(t, x, noise.dW), x


@kv.scheme(noise="additive", init=lambda sde, t, x: torch.zeros_like(x))
def leimkuhler_matthews(sde, t, x, h, noise, earlier):
    return euler(sde, t, x, h, (earlier + noise.dW) / 2), noise.dW


@kv.scheme(calculus="stratonovich", noise="scalar", init=lambda sde, t, x: x)
def reversible_heun(sde, t, x, h, noise, twin):
    first = euler(sde, t, twin, h, noise.dW) - twin
    twin = 2 * x - twin + first
    return x + (first + euler(sde, t + h, twin, h, noise.dW) - twin) / 2, twin


def third_order(factor):
    """The Itô-Taylor scheme of weak order 3 for dX = a(X) dt + b dW, where a'' = -a."""

    @kv.scheme(noise="additive", needs=("H",), weak=3.0)
    def step(sde, t, x, h, noise):
        a, slope = sde.drift(t, x), sde.drift(t, x + torch.pi / 2)
        b, dW = sde.diffusion(t, x)[:, :, 0], noise.dW
        half = b**2 / 2
        L0_a, L0_slope = a * slope - half * a, -a * a - half * slope
        L0_a_slope = slope**2 - a * a - half * slope
        L0_L0_a = a * L0_a_slope + half * (-4 * a * slope + half * a)
        second = b * slope * h * (dW / 2 + noise.H) + L0_a * h**2 / 2
        mixed = b * (L0_slope + L0_a_slope) * dW * h**2 / 6 - b**2 * a * (dW**2 - h) * h / 6
        return euler(sde, t, x, h, dW) + second + mixed + factor * L0_L0_a * h**3 / 6

    return step


@pytest.mark.parametrize(
    ("scheme", "order"),
    [
        (BUILT_IN["euler"], 1),
        (BUILT_IN["platen"], 2),
        (third_order(1), 3),
        (third_order(1.01), 2),
        (two_step, 2),
        (leimkuhler_matthews, 1),
        pytest.param(reversible_heun, 1, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_order_holds_and_no_more(scheme, order, seed):
    found = transition.weak_order(scheme.claiming(weak=order), seed)
    assert found.verdict == "holds", found.reason
    overstated = transition.weak_order(scheme.claiming(weak=order + 1), seed)
    assert overstated.verdict == "refuted", overstated.reason


def test_a_step_that_the_rule_cannot_integrate_is_only_noted(seed):
    @kv.scheme(weak=1.0)
    def coin_flips(sde, t, x, h, noise):
        return euler(sde, t, x, h, noise.dW.sign() * h.sqrt())

    found = transition.weak_order(coin_flips, seed)
    assert (found.verdict, found.outcome) == ("inconclusive", None)


@pytest.mark.parametrize(
    "step",
    [
        lambda sde, t, x, h, noise: euler(sde, t, x, h, noise.dW / (1 + h * x**2)),
        lambda sde, t, x, h, noise: euler(sde, t, x, h, torch.randn_like(x) * h.sqrt()),
    ],
    ids=["not periodic", "own draws"],
)
def test_it_says_nothing_without_a_matrix(step, seed):
    assert transition.weak_order(kv.scheme(step, weak=1.0), seed) is None


def test_an_audit_of_a_scheme_with_state_reports_it(seed):
    [finding] = transition.findings(two_step.claiming(weak=2.0), seed)
    assert finding.estimate == pytest.approx(2, abs=0.1)
    assert transition.findings(BUILT_IN["platen"], seed) == []
