import math
import subprocess
import sys

import pytest
import torch

import kolmoverify as kv

BROWNIAN = kv.SDE(lambda t, x: 0 * x, lambda t, x: 1 + 0 * x, dim=1)
CLOCK = kv.SDE(lambda t, x: 1 + 0 * x, lambda t, x: 0 * x, dim=1)


@pytest.mark.parametrize("compile", [True, False])
def test_a_seed_keeps_its_increments(compile):
    """The values are those of release 0.2.0."""
    ends = kv.simulate(BROWNIAN, x0=0.0, T=2.0, steps=7, paths=2, seed=5, compile=compile)
    assert ends.flatten().tolist() == [1.6698506577560663, 1.6113393137447016]


def test_a_second_leg_without_a_seed_has_new_noise(seed):
    torch.manual_seed(seed)
    half = kv.simulate(BROWNIAN, x0=0.0, T=1.0, steps=8, paths=20_000)
    whole = kv.simulate(BROWNIAN, x0=half, t0=1.0, T=2.0, steps=8, paths=20_000)
    assert float(whole.var()) == pytest.approx(2.0, rel=5 * math.sqrt(2 / 20_000))
    torch.manual_seed(seed)
    assert torch.equal(kv.simulate(BROWNIAN, x0=0.0, T=1.0, steps=8, paths=20_000), half)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("start", [0.0, 1.7e9])
def test_any_time_is_saved_as_asked(start, compile):
    elapsed = [1000.0, 9000.0, 0.5, 0.0, 900.0, 1000.0]
    job = {"x0": 0.0, "t0": start, "T": start + 9000, "steps": 10, "paths": 1, "compile": compile}
    saved = kv.simulate(CLOCK, save_at=[start + time for time in elapsed], **job)
    assert saved.flatten().tolist() == pytest.approx(elapsed, abs=1e-6)


def test_times_on_the_grid_leave_the_paths_alone(seed):
    job = {"x0": 0.0, "T": 1.0, "steps": 10, "paths": 3, "seed": seed}
    saved = kv.simulate(BROWNIAN, save_at=torch.linspace(0, 1, 11), **job)
    assert torch.equal(saved[:, -1], kv.simulate(BROWNIAN, **job))


def test_added_times_keep_the_brownian_law(seed):
    times = torch.tensor([0.01, 0.3, 0.31, 1.0], dtype=torch.float64)
    saved = kv.simulate(BROWNIAN, x0=0.0, T=1.0, steps=2, paths=40_000, save_at=times, seed=seed)
    variances = saved[..., 0].diff(prepend=torch.zeros(40_000, 1)).var(0)
    expected = times.diff(prepend=torch.zeros(1))
    torch.testing.assert_close(variances, expected, rtol=5 * math.sqrt(2 / 40_000), atol=0)


@pytest.mark.parametrize("compile", [True, False])
def test_stated_dates_lie_on_every_grid(compile):
    def drift(t, x):
        return ((t >= 0.3) & (t < 0.31)).to(x) + 0 * x

    sde = kv.SDE(drift, CLOCK.given_diffusion, 1, dates=[0.3, 0.31])
    ends = kv.simulate_coupled(sde, x0=0.0, T=1.0, steps=[1, 4, 20], paths=1, compile=compile)
    assert ends.flatten().tolist() == pytest.approx([0.01] * 3)


def test_a_step_that_reads_h_as_a_number_follows_an_uneven_grid():
    def step(sde, t, x, h, noise):
        return x + math.sqrt(h) ** 2

    job = {"x0": 0.0, "T": 1.0, "steps": 4, "paths": 1, "compile": True}
    assert kv.simulate(CLOCK, step, save_at=[0.1, 1], **job)[0, :, 0].tolist() == pytest.approx(
        [0.1, 1]
    )


FORKING = """
import multiprocessing, torch, kolmoverify as kv
torch.set_num_threads(2)
sde = kv.SDE(lambda t, x: 0.05 * x, lambda t, x: 0.2 * x, dim=1)
def job(seed):
    return float(kv.simulate(sde, x0=1.0, T=1.0, steps=32, paths=400_000, seed=seed).mean())
first = job(0)
context = multiprocessing.get_context("fork")
with context.Pool(1, maxtasksperchild=1) as pool:
    again, *unseeded = pool.map_async(job, [0, None, None], chunksize=1).get(120)
assert abs(again - first) < 1e-12 and unseeded[0] != unseeded[1]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_run_after_a_large_job_and_differ():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=200)
