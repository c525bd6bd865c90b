"""Kinds of fault that real libraries have shipped, each beside its mended twin."""

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.schemes import BUILT_IN
from kolmoverify.schemes.implicit import solve_implicit
from kolmoverify.schemes.milstein import iterated_integrals


def euler(sde, t, x, h, dW):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, dW)


def transposed_jacobian(faulty):
    def step(sde, t, x, h, noise):
        def column(y):
            return sde.diffusion(t, y)[:, :, 0]

        b, backward = torch.func.vjp(column, x)
        slope = backward(b)[0] if faulty else torch.func.jvp(column, (x,), (b,))[1]
        return euler(sde, t, x, h, noise.dW) + slope * (noise.dW**2 - h) / 2

    return kv.scheme(step, strong=1.0, noise="scalar")


def drift_in_support_point(faulty):
    def step(sde, t, x, h, noise):
        shift, square = sde.diffusion(t, x)[:, :, 0] * h.sqrt(), noise.dW**2 / (2 * h.sqrt())
        if faulty:
            change = sde.diffuse(t, x + sde.drift(t, x) * h + shift, square) - sde.diffuse(
                t, x, square
            )
        else:
            change = (sde.diffuse(t, x + shift, square) - sde.diffuse(t, x - shift, square)) / 2
        return euler(sde, t, x, h, noise.dW) + change

    return kv.scheme(step, strong=1.0, noise="scalar", calculus="stratonovich")


def swapped_tableau(faulty):
    def step(sde, t, x, h, noise):
        ones, I_11 = torch.ones_like(noise.dW), (noise.dW**2 - h) / (2 * h.sqrt())
        move, b = sde.drift(t, x) * h, sde.diffuse(t, x, ones) * h.sqrt()
        # SRIW1 weights I_11 by 4/3 on its second stage and by -1/3 on its third.
        gap = sde.diffuse(t + h, x + move - b, I_11) - sde.diffuse(
            t + h / 4, x + move / 4 + b / 2, I_11
        )
        return BUILT_IN["sriw1"](sde, t, x, h, noise) + faulty * 5 / 3 * gap

    return kv.scheme(step, strong=1.5, noise="diagonal", needs=("H",))


def milstein_with(integrals, **claims):
    def step(sde, t, x, h, noise):
        I = iterated_integrals(noise, h * (sde.calculus == "ito"))
        return euler(sde, t, x, h, noise.dW) + sde.iterate(t, x, integrals(I, noise, x, h))

    return kv.scheme(step, strong=1.0, needs=("A", "Z"), **claims)


def transposed_integrals(faulty):
    return milstein_with(lambda I, noise, x, h: I.mT if faulty else I)


def area_drawn_apart(faulty):
    def integrals(I, noise, x, h):
        upper = (noise.Z[:, None, :] * h / 2).expand_as(I).triu(1)
        return I + faulty * (upper - upper.mT - noise.A)

    return milstein_with(integrals)


def area_from_hidden_randomness(faulty):
    def integrals(I, noise, x, h):
        upper = (torch.randn_like(I) * h / 2).triu(1)
        return I - noise.A + upper - upper.mT

    return milstein_with(integrals) if faulty else transposed_integrals(False)


def loops_over_states(faulty):
    def integrals(I, noise, x, h):
        reached = torch.arange(I.shape[1]) < (x.shape[1] if faulty else I.shape[1])
        return I * reached * reached[:, None]

    return milstein_with(integrals, noise="commutative")


def skips_last_column(faulty, calculus="ito"):
    def integrals(I, noise, x, h):
        return I * (torch.arange(I.shape[1]) < I.shape[1] - faulty)

    return milstein_with(integrals, noise="commutative", calculus=calculus)


def skips_last_column_stratonovich(faulty):
    return skips_last_column(faulty, "stratonovich")


def sums_the_coefficients(faulty):
    def step(sde, t, x, h, noise):
        return euler(
            sde, t, x, h, noise.dW.sum(1, keepdim=True).expand_as(noise.dW) if faulty else noise.dW
        )

    return kv.scheme(step, strong=0.5, weak=1.0, noise="additive")


def drift_at_the_wrong_time(faulty):
    def step(sde, t, x, h, noise):
        shake = (sde.diffuse(t, x, noise.dW) + sde.diffuse(t + h, x, noise.dW)) / 2
        known = x + sde.drift(t, x) * h / 2 + shake
        return solve_implicit(lambda y: sde.drift(t if faulty else t + h, y) * h / 2, known, x)

    return kv.scheme(step, weak=2.0, noise="additive")


def order_one_without_areas(faulty):
    return BUILT_IN["milstein"].claiming(noise="general" if faulty else "commutative")


def variance_for_standard_deviation(faulty):
    def step(sde, t, x, h, noise):
        return euler(sde, t, x, h, noise.dW * h.sqrt() if faulty else noise.dW)

    return kv.scheme(step, strong=1.0, noise="additive")


def sums_across_paths(faulty):
    def step(sde, t, x, h, noise):
        move = sde.drift(t, x) * h
        size = move.norm() / len(x) if faulty else move.norm(dim=1, keepdim=True)
        return x + move / (1 + size) + sde.diffuse(t, x, noise.dW)

    return kv.scheme(step, strong=0.5, noise="scalar")


def clipped_cir(faulty):
    def step(sde, t, x, h, noise):
        moved = x + sde.drift(t, x.relu()) * h + sde.diffuse(t, x.relu(), noise.dW)
        return moved.relu() if faulty else moved

    return kv.scheme(step, weak=1.0, sde=problems.cir(speed=0.1, mean=0.1, volatility=0.5))


def heun_called_ito(faulty):
    return BUILT_IN["heun"].claiming(noise="scalar", calculus="ito" if faulty else "stratonovich")


# fault: (the simplest problem that shows it, the term, words of the reason)
FAULTS = {
    transposed_jacobian: ("rotation", "I_(1,1)", "transposed Jacobian"),
    drift_in_support_point: ("GBM", "mean h^1.5", "drift in a support point"),
    swapped_tableau: ("GBM", "I_(1,1)", "-1.5 times what it must be"),
    transposed_integrals: ("Clark-Cameron", "I_(1,2)", "integrals are transposed"),
    area_drawn_apart: ("Clark-Cameron", "I_(1,2)", "area drawn apart"),
    area_from_hidden_randomness: ("Clark-Cameron", "I_(1,2)", "area drawn apart"),
    loops_over_states: ("GBM with two noises", "I_(1,2)", "stops after d of the m noises"),
    skips_last_column: ("GBM", "I_(1,1)", "skips the last noise column"),
    skips_last_column_stratonovich: ("GBM", "h", "wrong limit"),
    sums_the_coefficients: ("dX = dW_1 + 2 dW_2", "dW_1", "sum of all noise coefficients"),
    drift_at_the_wrong_time: ("dX = cos(t) dt + dW", "I_(0,0)", "drift at the wrong time"),
    order_one_without_areas: (
        "Clark-Cameron",
        "I_(1,2)",
        "holds for additive, scalar, diagonal, commutative",
    ),
    variance_for_standard_deviation: ("dX = cos(t) dt + dW", "dW_1", "variance stands for"),
    clipped_cir: ("CIR", None, "clips"),
    heun_called_ito: ("GBM", "h", "converges to the Stratonovich solution"),
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_the_fault_is_named(fault, seed):
    problem, term, words = FAULTS[fault]
    # These two reasons draw on the problems after the first that refutes.
    stop_early = fault not in (skips_last_column, order_one_without_areas)
    result = kv.audit(fault(True), seed=seed, notes=False, stop_early=stop_early)
    assert result.verdict == "refuted"
    assert (result.diagnosis.problem, result.diagnosis.term) == (problem, term), result.reason
    assert words in result.reason


# Mended, these are built-in schemes or the twin of another fault.
REPEATS = (
    transposed_integrals,
    area_drawn_apart,
    area_from_hidden_randomness,
    skips_last_column,
    order_one_without_areas,
    swapped_tableau,
)
TWINS = [
    pytest.param(fault, id=fault.__name__, marks=pytest.mark.slow if fault in REPEATS else ())
    for fault in (*FAULTS, sums_across_paths)
]


@pytest.mark.parametrize("fault", TWINS)
def test_the_mended_twin_holds(fault, seed):
    result = kv.audit(fault(False), seed=seed, notes=False)
    assert result.verdict == "holds", result.reason


def test_a_statistic_across_paths_is_named(seed):
    result = kv.audit(sums_across_paths(True), seed=seed, notes=False)
    assert result.verdict == "refuted"
    assert "depends on the other paths" in result.reason
