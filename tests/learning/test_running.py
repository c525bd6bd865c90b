"""Budgets, threads, devices and compiled gradients. No test of the default suite is timed."""

import dataclasses
import math
import time

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify.learning import labels as labelling
from kolmoverify.learning import sizing, training
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.problems import BUILT_IN_PDES
from kolmoverify.runtime import Runtime
from tests.pretend_gpu import Remote, pretend_gpu

SMALL_THESIS = kv.Thesis((1,), (16,), (4,), rate=1e-2)
pytestmark = pytest.mark.filterwarnings("ignore::kolmoverify.NotReachedWarning")


def square(dim=1):
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: torch.ones_like(x), dim)
    return kv.Kolmogorov(sde, lambda x: (x * x).sum(1), -1.0, 1.0, 1.0, exact="euler")


def same(left, right):
    return left.error == right.error and all(
        map(torch.equal, left.parameters(), right.parameters())
    )


@pytest.mark.parametrize(("per_call", "per_row", "core_share"), [(0.0, 1e-2, 0.0), (1.0, 0.0, 1.0)])
def test_a_time_budget_holds_for_a_slow_payoff(per_call, per_row, core_share, seed, monkeypatch):
    """Only the payoff moves this clock, and each reading a little. It may wait, or compute."""
    now = [0.0]

    def read():
        now[0] += 1e-4
        return now[0]

    def slow(x):
        now[0] += per_call + per_row * len(x)
        return (x * x).sum(1)

    monkeypatch.setattr(time, "perf_counter", read)
    monkeypatch.setattr(time, "process_time", lambda: now[0] * core_share)
    solution = kv.solve(dataclasses.replace(square(), payoff=slow), seconds=100, seed=seed)
    assert 90 < now[0] < 105
    assert solution.error.high < math.inf


def test_the_baselines_need_no_least_squares_on_hundreds_of_inputs(seed):
    inputs = 200
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: 0.01 + 0 * x, inputs)
    problem = kv.Kolmogorov(sde, lambda x: x.sum(1), -1.0, 1.0, 1.0)
    error = kv.solve(problem, steps=1, recipe=SMALL_THESIS, seed=seed).error
    # 512 points give a standard deviation to 3%, and an untrained network explains none of it.
    assert error.constant == pytest.approx(math.sqrt(inputs / 3), rel=0.15)
    assert error.affine == pytest.approx(error.constant, rel=0.15)


@pytest.mark.slow
def test_a_time_budget_holds_for_thousands_of_inputs(seed, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", time.thread_time)
    solution = kv.solve(BUILT_IN_PDES["heat"](3000), seconds=10, seed=seed)
    assert solution.record.seconds < 11 and solution.error.high < math.inf


def test_a_run_without_a_seed_draws_one_and_records_it():
    one, other = (kv.solve(square(), steps=2) for _ in range(2))
    assert one.record.seed != other.record.seed and not same(one, other)
    assert same(kv.solve(square(), steps=2, seed=one.record.seed), one)


def test_labels_that_are_drawn_beside_the_network_change_nothing(seed):
    before, seen = torch.get_num_threads(), set()

    def watched(x):
        seen.add(torch.get_num_threads())
        return (x * x).sum(1)

    solutions = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            with torch.inference_mode():
                problem = dataclasses.replace(square(2), payoff=watched)
                solutions.append(kv.solve(problem, steps=40, seed=seed))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert same(*solutions) and seen == {1}


def test_a_checkpoint_owes_nothing_to_the_cost_model(seed, tmp_path, monkeypatch):
    call = {"problem": "toy", "steps": 20, "levels": [2, 8], "seed": seed}
    unbroken, fit = kv.solve(**call), training.Trainer._fit
    with monkeypatch.context() as patch:
        patch.setattr(
            training.Trainer,
            "_fit",
            lambda run, show: fit(run, lambda _: run.position.step == 4 and run._asked.set()),
        )
        assert kv.solve(**call, checkpoint=tmp_path / "run").record.steps == 5
    monkeypatch.setattr(kv.simulation.Stepper, "cost", lambda stepper, h: 77.0)
    monkeypatch.setattr(sizing, "BATCH", 64)
    assert same(kv.solve(**call, checkpoint=tmp_path / "run"), unbroken)


@pytest.mark.parametrize("name", ["heston", "put"])
def test_compiled_tangents_are_the_gradients_of_reverse_mode(name, seed, monkeypatch):
    problem = BUILT_IN_PDES[name]()
    points, found = problem.box.lift(problem.box.sample(32, seed)), []
    for most in (problem.box.low.numel(), 0):
        monkeypatch.setattr(labelling, "MOST_TANGENT_INPUTS", most)
        labels = Labels(problem, "euler", seed, Runtime.of(compile=True))
        assert labels.has_compiled_gradients == (most > 0)
        found.append(labels.with_gradients(points, labels.level(4), 8, Stream.TRAINING, 0))
    torch.testing.assert_close(*found)
    assert found[0][1].abs().mean() > 0.1


@pytest.mark.parametrize("recipe", ["default", SMALL_THESIS])
def test_a_step_does_not_wait_for_the_device(recipe, seed, monkeypatch):
    """Under a default device too, which CPU generators refuse."""
    kind = (
        kv.learning.default.DefaultRecipe
        if recipe == "default"
        else kv.learning.thesis.ThesisRecipe
    )
    step, reads = kind.step, []

    def counted(self, number, progress):
        reads.append(Remote.reads)
        return step(self, number, 0.0)

    monkeypatch.setattr(kind, "step", counted)
    monkeypatch.setattr(training, "RECORDS", 1)
    monkeypatch.setattr(training, "CHECKED_STEPS", 8)
    with pretend_gpu(monkeypatch) as device, torch.device(device):
        solution = kv.solve(square(2), steps=12, recipe=recipe, seed=seed, device=device)
    assert np.diff(reads).tolist() == [0] * 7 + [1] + [0] * 3
    assert solution.error.high < math.inf


def test_a_large_card_gets_more_points_more_samples_and_a_wider_network(seed):
    labels = Labels(square(), None, seed, Runtime.of())
    small, large = (
        sizing.fit(labels, sizing.Means(1e10 * speed, math.inf, speed), [1], 0.0, 1.0, "none")
        for speed in (1, 64)
    )
    assert (large.batch, large.widths[-1]) == (8 * small.batch, 2 * small.widths[-1])
    assert large.samples == pytest.approx(8 * small.samples, rel=0.1)
