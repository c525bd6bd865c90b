import math

import pytest
import torch
from scipy.stats import norm

import kolmoverify as kv
from kolmoverify.evidence import Moments
from kolmoverify.multilevel import power_sums
from tests.emulated_gpu import emulated_gpu

GBM = kv.problems.gbm(0.0, 0.2).sde
CALL = 2 * norm.cdf(0.1) - 1


def test_moments_come_from_power_sums(seed):
    sample = torch.randn(100, dtype=torch.float64, generator=torch.manual_seed(seed)).exp()
    sums = [float(((sample - 0.7) ** power).sum()) for power in (1, 2, 3, 4)]
    found, expected = Moments.from_sums(100, 0.7, sums), Moments.of(sample)
    assert vars(found) == pytest.approx(vars(expected))


@pytest.fixture
def summed(monkeypatch):
    """Counts the samples that were summed in the kernel."""
    counts, from_sums = [], Moments.from_sums
    monkeypatch.setattr(power_sums, "LEAST_SAMPLES", 2**12)
    monkeypatch.setattr(
        Moments, "from_sums", lambda n, *rest: counts.append(n) or from_sums(n, *rest)
    )
    return counts


def call(x):
    return (x[:, 0] - 1).relu()


@pytest.mark.parametrize(
    ("payoff", "value", "is_compiled"),
    [
        (call, CALL, True),
        (kv.asian(lambda mean: mean[:, 0] ** 2), 2 * (math.expm1(0.04) - 0.04) / 0.04**2, True),
        (lambda x: (x.numpy()[:, 0] - 1).clip(min=0), CALL, False),
    ],
)
def test_laps_are_independent_samples_of_the_level(payoff, value, is_compiled, summed, seed):
    job = {"x0": 1.0, "T": 1.0, "seed": seed, "compile": True}
    run = kv.mlmc(GBM, payoff, rmse=1e-4, **job)
    assert run.reached and abs(run.value - value) < 4 * run.error
    assert (sum(summed) > run.samples / 2) == is_compiled


def test_the_gpu_runs_the_same_laps(summed, seed, monkeypatch):
    job = {"x0": 1.0, "T": 1.0, "rmse": 3e-4, "seed": seed, "compile": True}
    expected, on_the_cpu = kv.mlmc(GBM, call, **job), len(summed)
    with emulated_gpu(monkeypatch):
        assert kv.mlmc(GBM, call, **job).value == pytest.approx(expected.value, rel=1e-12)
    assert len(summed) == 2 * on_the_cpu > 0
