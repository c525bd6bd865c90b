import pytest

import kolmoverify as kv

GBM = kv.SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)


def brownian(dim=1):
    return kv.SDE(lambda t, x: 0 * x, lambda t, x: 1 + 0 * x, dim=dim)


def pushed(rate):
    return kv.SDE(lambda t, x: rate(t) + 0 * x, lambda t, x: 0.1 + 0 * x, dim=1)


def first(x):
    return x[:, 0]


def assert_right(sde, payoff, truth, rmse, seed, **options):
    """The standard error is at most rmse / sqrt(2), so 4 rmse are over 4.6 of them and the bias."""
    run = kv.mlmc(sde, payoff, rmse=rmse, seed=seed, **{"x0": 0.0, "T": 1.0} | options)
    assert run.reached and run.error <= rmse
    assert run.value == pytest.approx(truth, abs=4 * rmse)
    return run


def assert_not_reached(sde, payoff, reason, rmse, seed, **options):
    with pytest.warns(kv.NotReachedWarning, match=reason):
        run = kv.mlmc(sde, payoff, rmse=rmse, seed=seed, **{"x0": 0.0, "T": 1.0} | options)
    assert not run.reached
    return run
