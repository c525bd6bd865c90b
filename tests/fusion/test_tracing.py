import functools
import itertools
import math
import random

import numpy as np
import pytest
import scipy.special
import torch

import kolmoverify as kv
from kolmoverify.fusion import LANES, Unsupported, solve_linear
from tests.fusion.helpers import compiled, routine_of

ONES = torch.ones(LANES, 3, dtype=torch.float64)
TABLE = torch.tensor([0.1, 0.5, 0.2, 0.4], dtype=torch.float64)
CALLS = 0

ESCAPES = {
    "the old constructor": lambda t: torch.Tensor([torch.where(t < 5, 0.05, 1.0)]),
    "a typed constructor": lambda t: torch.DoubleTensor([[t]]),
    "item": lambda t: t.item(),
    "a branch": lambda t: 1.0 if t < 5 else 2.0,
    "an index in Python": lambda t: [1.0, 2.0][t.long()],
    "an index in a list": lambda t: TABLE[[t.long()], None],
    "a slice": lambda t: TABLE[t.long() :].sum(),
    "a fill": lambda t: torch.full((1,), t),
    "text": lambda t: float(f"{t:.0f}"),
    "NumPy": lambda t: float(np.asarray(t)),
    "a count": lambda t: len(TABLE[t < TABLE]),
    "equal": lambda t: float(torch.equal(t, TABLE[0])),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_time_that_leaves_the_trace_is_refused(name):
    with pytest.raises(Unsupported):
        routine_of(lambda t, h, x: x * ESCAPES[name](t), ONES)


def count_globally():
    global CALLS
    CALLS += 1


def counting_in_a_closure():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


class Counter:
    calls = 0

    def count(self):
        self.calls += 1

    def count_in_the_class(self):
        Counter.calls += 1


def adding_to(array):
    return lambda: array.__iadd__(1)


EFFECTS = {
    "a global": count_globally,
    "a closure": counting_in_a_closure(),
    "an attribute": Counter().count,
    "a class attribute": Counter().count_in_the_class,
    "a list": functools.partial([].append, 1),
    "a default": lambda seen={}: seen.update({len(seen): 1}),
    "a tensor": adding_to(torch.zeros(1)),
    "an array": adding_to(np.zeros(1)),
    "an iterator": functools.partial(next, itertools.cycle([1, 2])),
    "Python's generator": lambda: random.random(),
    "NumPy's generator": lambda: np.random.rand(),
    "a generator of its own": np.random.default_rng(0).random,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_step_with_a_side_effect_is_refused(name):
    effect = EFFECTS[name]

    def step(t, h, x):
        effect()
        return x

    with pytest.raises(Unsupported, match="it changes"):
        routine_of(step, ONES)


def test_a_drift_that_counts_its_calls_is_called_in_every_step():
    times = []
    sde = kv.SDE(lambda t, x: times.append(1) or -x, lambda t, x: x, 1)
    kv.simulate(sde, x0=1.0, T=1.0, steps=300, paths=4, compile=True)
    assert len(times) >= 300


def building_constants(t, h, x):
    weights = torch.zeros(3, dtype=x.dtype)
    weights[1] = 2.0
    weights += torch.tensor([1.0, 2.0, 3.0]).mul_(2)
    return x * weights


NETWORK = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Softplus(), torch.nn.Linear(4, 3))
KEPT = {
    "new constants, changed in place": building_constants,
    "a network": lambda t, h, x: NETWORK(x.float()).double(),
    "a table by t": lambda t, h, x: x * TABLE[(4 * t).long()],
    "a search by t": lambda t, h, x: x * TABLE[torch.searchsorted(TABLE.cumsum(0), t)],
    "rows by t": lambda t, h, x: x * TABLE.outer(TABLE[:3])[(t > 0.5).long()],
    "a dot product": lambda t, h, x: x * (TABLE * t).dot(TABLE),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", KEPT)
def test_a_pure_step_is_compiled(name, mode):
    with mode():
        x = torch.linspace(-1, 1, 3 * LANES, dtype=torch.float64).view(-1, 3)
        expected = KEPT[name](*torch.tensor([0.75, 0.25], dtype=torch.float64), x)
        torch.testing.assert_close(compiled(KEPT[name], x), expected, rtol=1e-5, atol=1e-6)


def test_zero_times_nan_is_nan():
    sde = kv.SDE(lambda t, x: 0 * x.sqrt(), lambda t, x: 1 + 0 * x, dim=1)
    with pytest.warns(kv.BlowUpWarning):
        runs = [
            kv.simulate(sde, x0=1.0, T=1.0, steps=16, paths=200, seed=0, compile=compile)
            for compile in (False, True)
        ]
    torch.testing.assert_close(*runs, equal_nan=True)


@pytest.mark.parametrize("offsets", [(0,), (-1, 0, 1), (-8, -1, 0, 1, 8)])
def test_a_banded_matrix_costs_its_bands_and_spreads_nan_like_a_full_one(offsets):
    d = 64
    matrix = sum(torch.ones(d - abs(k), dtype=torch.float64).diag(k) for k in offsets) * 0.3
    x = torch.ones(d, d, dtype=torch.float64).fill_diagonal_(math.inf)
    assert len(routine_of(lambda t, h, x: x @ matrix, x).nodes) < 5 * (len(offsets) + 1) * d
    torch.testing.assert_close(compiled(lambda t, h, x: x @ matrix, x), x @ matrix, equal_nan=True)


def test_a_system_that_is_singular_or_not_finite_gives_nan_on_both_routes():
    def solved(t, h, x):
        return solve_linear(torch.diag_embed(x) + 0 * x.log()[:, None], torch.ones_like(x))

    x = ONES * torch.tensor([2.0, 4.0, 8.0])
    x[0, 0], x[1, 1], x[2, 2] = 0.0, -1.0, math.inf
    expected = (1 / x).index_fill(0, torch.arange(3), math.nan)
    for found in (compiled(solved, x), solved(0, 0, x)):
        torch.testing.assert_close(found, expected, equal_nan=True)


ORACLES = {
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan")},
    "erf": scipy.special.erf,
    "erfc": np.vectorize(math.erfc),
}


@pytest.mark.parametrize("name", ORACLES)
def test_functions_without_a_library_are_right_to_a_few_ulps(name, seed):
    generator = np.random.default_rng(seed)
    sizes = 10 ** np.concatenate(
        [generator.uniform(-300, 300, 2**11), generator.uniform(-2, 3, 2**13)]
    )
    x = np.concatenate([sizes, 1 - sizes / 1e6]) * generator.choice([-1, 1], 2 * len(sizes))
    found = compiled(lambda t, h, x: getattr(x, name)(), torch.from_numpy(x)[:, None])[:, 0]
    with np.errstate(all="ignore"):
        expected = ORACLES[name](x)
    np.testing.assert_allclose(found.numpy(), expected, rtol=8 * 2.0**-52, atol=1e-320)


@pytest.mark.parametrize("exponent", [-2.5, -3.0])
def test_a_negative_power_reaches_the_subnormal_numbers(exponent):
    x = ONES * 10 ** (-310 / exponent)
    np.testing.assert_allclose(compiled(lambda t, h, x: x**exponent, x), 1e-310, rtol=1e-10)
