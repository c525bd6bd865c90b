"""The budget, and what whole paths can decide where one step cannot be read."""

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing import budget, trial

MODEL = kv.Problem(kv.SDE(lambda t, x: 1 - x / 4, lambda t, x: 1 + x.sin() / 2, 1), regular=True)
ALONE = {"sde": MODEL, "battery": False, "notes": False}


@pytest.fixture
def blind(monkeypatch):
    """One step says nothing, so whole paths decide."""
    read = trial.one_step_conditions
    monkeypatch.setattr(
        trial, "one_step_conditions", lambda bench, obstacle, seed: read(bench, "it is not read")
    )


@pytest.fixture
def slow_step(monkeypatch):
    """Euler's step, which moves a pretended clock on by 10 ms."""
    now = [0.0]
    monkeypatch.setattr(budget, "perf_counter", lambda: now[0])

    def step(sde, t, x, h, noise):
        now[0] += 0.01
        return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)

    return kv.scheme(step, strong=0.5, array="numpy", noise="scalar"), now


def milstein(drift=1.0, shake=1.0, correction=1.0, **claims):
    def step(sde, t, x, h, noise):
        euler = x + drift * sde.drift(t, x) * h + shake * sde.diffuse(t, x, noise.dW)
        return euler + correction * sde.ito_correction(t, x) * (noise.dW**2 - h)

    return kv.scheme(step, noise="scalar", **claims)


def test_whole_paths_alone_hold_at_a_stated_resolution(blind, seed):
    result = kv.audit(milstein(strong=1.0), seed=seed, **ALONE)
    assert result.verdict == "holds", result.reason
    assert "a fault of over 0." in result["strong: your equation"].reason


@pytest.mark.parametrize(
    ("term", "finding"),
    [("drift", "limit"), ("shake", "limit"), ("correction", "strong: your equation")],
)
def test_whole_paths_alone_refute_a_fault_of_one_per_cent(term, finding, blind, seed):
    result = kv.audit(milstein(**{term: 1.01}, strong=1.0), seed=seed, **ALONE)
    assert result[finding].verdict == "refuted", result.reason
    assert (result["limit"].verdict == "refuted") == (finding == "limit")


def test_too_few_paths_do_not_pass_a_fault_in_law(blind, monkeypatch, seed):
    monkeypatch.setattr(budget, "ALLOWANCE", 0.2)

    @kv.scheme(noise="scalar", needs=("Z",))
    def uncoupled(sde, t, x, h, noise):
        return x + sde.drift(t, x) * h + 1.01 * sde.diffuse(t, x, noise.Z * h.sqrt())

    result = kv.audit(uncoupled, seed=seed, **ALONE)
    assert result.verdict == "inconclusive"
    assert "could still hide" in result.reason and "pass seconds=" in result.reason


def test_seconds_let_it_go_on_until_it_decides(blind, monkeypatch, seed):
    monkeypatch.setattr(budget, "ALLOWANCE", 1e-6)
    assert kv.audit(milstein(strong=0.5), seed=seed, **ALONE).verdict == "inconclusive"
    assert kv.audit(milstein(strong=0.5), seed=seed, seconds=3600, **ALONE).verdict == "holds"


def test_whole_paths_are_not_begun_with_a_step_too_slow_for_the_seconds(slow_step, seed):
    scheme, now = slow_step
    result = kv.audit(scheme, seed=seed, seconds=4)
    assert now[0] <= 4 and result.cost == 0


def test_seconds_are_kept_and_unread_problems_block_holds(slow_step, seed):
    scheme, now = slow_step
    result = kv.audit(scheme, seed=seed, seconds=2)
    assert now[0] <= 2
    assert result.verdict == "inconclusive"
    assert "were not reached" in result.reason and "--seconds" in result.reason


def test_without_seconds_the_clock_changes_nothing(slow_step, seed):
    scheme, now = slow_step
    result = kv.audit(scheme, seed=seed, **ALONE)
    assert result.verdict == "holds" and result.cost > 0 and now[0] > 1


def test_own_random_numbers_are_not_blamed_for_a_wrong_term(seed):
    def step(sde, t, x, h, noise):
        shake = sde.diffuse(t, x, torch.randn_like(noise.dW) * h.sqrt())
        return x + 1.05 * sde.drift(t, x) * h + shake

    options = ALONE | {"sde": problems.ornstein_uhlenbeck()}
    result = kv.audit(step, weak=1.0, seed=seed, **options)
    assert result["limit"].verdict == "refuted"
    assert "1.05" in result.reason and "random numbers" not in result.reason


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "long"])
def test_bad_seconds_are_named(seconds):
    with pytest.raises(kv.InputError, match="seconds"):
        kv.audit("euler", seconds=seconds)
