import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.fusion import cpu
from kolmoverify.problems import generic_problem
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import routing

GBM = problems.gbm().sde
GENERAL = generic_problem("general", 2, 3).sde
JOB = {"x0": 0.7, "T": 1.0, "steps": 24, "paths": 101}


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_and_eager_runs_agree(name, dtype, seed, caplog):
    caplog.set_level("INFO", "kolmoverify")
    scheme = BUILT_IN[name]
    sde = generic_problem(scheme.classes[-1], 2, 2).sde
    runs = [kv.simulate(sde, name, **JOB, seed=seed, dtype=dtype, compile=c) for c in (True, False)]
    assert runs[0].dtype == dtype and not caplog.text
    torch.testing.assert_close(*runs, rtol=0, atol=500 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("scheme", ["euler", "milstein-area"])
def test_a_path_depends_on_its_seed_and_index_alone(scheme, seed, monkeypatch):
    def run(**changes):
        return kv.simulate(GENERAL, scheme, **JOB | {"seed": seed, "compile": True} | changes)

    whole = run(paths=1000)
    assert torch.equal(run(paths=30, first_path=517), whole[517:547])
    assert not torch.equal(run(paths=1000, seed=seed + 1), whole)
    threads = torch.get_num_threads()
    for setting in (1, 2):
        for entries in (2**7, 2**14):
            monkeypatch.setattr(cpu, "WORK_PER_THREAD", 1)
            monkeypatch.setattr(routing, "CPU_ROOM", routing.Room(entries, entries, entries))
            torch.set_num_threads(setting)
            try:
                assert torch.equal(run(paths=1000, steps=24), whole)
            finally:
                torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["milstein-area", "milstein-derivative-free", "platen"])
@pytest.mark.parametrize("noise", ["diagonal", "commutative", "general"])
def test_a_shortcut_gives_the_paths_of_the_general_form(name, noise, seed):
    sde, general_form = generic_problem(noise, 3, 3).sde, BUILT_IN[name].claiming(name="copy")
    if noise == "commutative":  # which only a probe could see, so it is stated
        sde = kv.SDE(sde.given_drift, sde.given_diffusion, 3, noise=noise)
    runs = [kv.simulate(sde, each, **JOB, seed=seed) for each in (name, general_form)]
    torch.testing.assert_close(*runs, rtol=0, atol=1e-13)
    has_shortcut = noise == "diagonal" or (noise, name) == ("commutative", "milstein-area")
    assert torch.equal(*runs) != has_shortcut


@pytest.mark.parametrize(("scheme", "d"), [("euler", 301), ("euler", 302), ("theta", 12)])
def test_wide_steps_agree_with_eager_ones_on_threads(scheme, d, seed, monkeypatch, caplog):
    caplog.set_level("INFO", "kolmoverify")
    monkeypatch.setattr(cpu, "WORK_PER_THREAD", 1)
    sde = kv.SDE(lambda t, x: 9 * (x.roll(1, 1) - x) - x**3, lambda t, x: x.cos(), d)
    job = JOB | {"steps": 23, "seed": seed}
    runs = [kv.simulate(sde, scheme, **job, compile=c) for c in (True, False)]
    torch.testing.assert_close(*runs, rtol=0, atol=1e-12)
    assert not caplog.text


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("save_at", [[2.0, 0.0], [2.0, 0.123, 1.0, 0.123 + 1e-9]])
def test_coupled_runs_share_one_brownian_path(save_at, compile, seed, monkeypatch):
    monkeypatch.setattr(routing, "CPU_ROOM", routing.Room(256, 256, 256))
    exact = problems.clark_cameron()
    job = {
        "x0": exact.x0,
        "T": 2.0,
        "paths": 40,
        "seed": seed,
        "save_at": save_at,
        "compile": compile,
    }
    runs = kv.simulate_coupled(exact.sde, exact.exact, steps=[1, 210, 6, 35, 10], **job)
    assert torch.equal(runs[1], kv.simulate(exact.sde, exact.exact, steps=210, **job))
    torch.testing.assert_close(runs, runs[:1].expand_as(runs))
    assert runs[0, :, 0].std() > 0.5


@pytest.mark.parametrize("compile", [True, False])
def test_time_and_trajectories(compile):
    clock = kv.SDE(lambda t, x: t * torch.ones_like(x), lambda t, x: 0 * x, 1)
    x0 = torch.arange(3.0)[:, None]
    times = torch.tensor([4.0, 2.0, 2.4, 2.4])
    x = kv.simulate(
        clock, "heun", x0=x0, t0=2, T=4, steps=10, paths=3, save_at=times, compile=compile
    )
    torch.testing.assert_close(x[..., 0], (x0 + (times**2 - 4) / 2).double(), rtol=0, atol=1e-6)


def test_correlation_shows_in_the_paths(seed):
    correlation = torch.tensor([[1, -0.6], [-0.6, 1]], dtype=torch.float64)
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: 1 + 0 * x, 2, correlation=correlation)
    x = kv.simulate(sde, x0=0, T=1, steps=3, paths=1e5, seed=seed)
    torch.testing.assert_close(x.T.cov(), correlation, rtol=0, atol=5 * (2 / 1e5) ** 0.5)


def test_many_correlated_noises_are_mixed_by_their_whole_factor(seed):
    places = torch.arange(201, dtype=torch.float64)
    correlation = 0.9 ** (places[:, None] - places).abs()
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: 1 + 0 * x, 201, correlation=correlation)
    job = {"x0": 0.0, "T": 1.0, "steps": 1, "paths": 3, "seed": seed}
    independent = kv.simulate(kv.SDE(sde.given_drift, sde.given_diffusion, 201), **job)
    expected = independent @ torch.linalg.cholesky(correlation).T
    torch.testing.assert_close(kv.simulate(sde, **job), expected)


@pytest.mark.parametrize("scheme", ["euler", "heun"])
def test_a_stratonovich_equation_is_the_same_process_as_its_ito_form(scheme, seed):
    stratonovich = kv.SDE(lambda t, x: 0.875 * x, lambda t, x: 0.5 * x, 1, calculus="stratonovich")
    runs = [kv.simulate(sde, scheme, **JOB, seed=seed) for sde in (stratonovich, GBM)]
    torch.testing.assert_close(*runs)


@kv.scheme(array="numpy")
def numpy_euler(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + np.einsum("pij,pj->pi", sde.diffusion(t, x), noise.dW)


@kv.scheme(init=lambda sde, t, x: {"drift": sde.drift(t, x)})
def euler_with_state(sde, t, x, h, noise, state):
    moved = x + state["drift"] * h + sde.diffuse(t, x, noise.dW)
    return moved, {"drift": sde.drift(t + h, moved)}


@kv.scheme
def uncompilable_euler(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW) * (1 if x.max() < 1e9 else 2)


@pytest.mark.parametrize("scheme", [numpy_euler, euler_with_state, uncompilable_euler])
@pytest.mark.parametrize("compile", [True, False])
def test_other_kinds_of_step_give_the_same_answer(scheme, compile, seed):
    runs = [
        kv.simulate(GENERAL, each, **JOB, seed=seed, compile=compile) for each in (scheme, "euler")
    ]
    torch.testing.assert_close(*runs)


def test_a_changed_closure_is_not_served_from_a_cache():
    rate = torch.ones(1, dtype=torch.float64)
    sde = kv.SDE(lambda t, x: rate + 0 * x, lambda t, x: 0 * x, 1)
    for value in (1.0, 3.0):
        rate.fill_(value)
        assert kv.simulate(sde, x0=0, T=1, steps=4, paths=1, compile=True).item() == value


def test_small_jobs_and_uncompiled_ones_need_no_llvm():
    script = (
        "import sys, kolmoverify as kv; sde = kv.SDE(lambda t, x: x, lambda t, x: x, 1);"
        "[kv.simulate(sde, x0=1, T=1, steps=100, paths=100) for _ in range(20)];"
        "kv.simulate(sde, x0=1, T=1, steps=100, paths=50_000, compile=False);"
        "sys.exit('llvmlite' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_paths_that_blow_up_are_counted_and_kept():
    x0 = torch.tensor([[0.1], [50.0], [0.2], [-50.0]])
    with pytest.warns(kv.BlowUpWarning, match="2 of 4 paths"):
        x = kv.simulate(problems.cubic_drift().sde, x0=x0, T=1, steps=50, paths=4)
    assert x.isfinite().flatten().tolist() == [True, False, True, False]


def in_place(sde, t, x, h, noise):
    x += noise.dW
    return x


def scales_noise(sde, t, x, h, noise):
    return x + noise.dW.mul_(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"T": 0}, "T=0"),
        ({"T": math.nan}, "T=nan"),
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"paths": -1}, "paths=-1"),
        ({"paths": 10**12}, "GB are free"),
        ({"seed": -1}, "seed=-1"),
        ({"x0": [1.0, 2.0]}, r"x0 has shape \(2,\)"),
        ({"x0": [math.nan]}, "x0 holds nan"),
        ({"x0": "one"}, "x0='one'"),
        ({"dtype": torch.float16}, "dtype='float16'"),
        ({"device": "cuda:99"}, "device='cuda:99'"),
        ({"save_at": [2.0]}, "save_at holds 2: pass times from"),
        ({"differentiable": True, "scheme": numpy_euler}, "written in NumPy"),
        ({"scheme": "eular"}, "choose from euler"),
        ({"scheme": in_place}, "changed its input x in place"),
        ({"scheme": kv.scheme(in_place, array="numpy")}, "changed its input x in place"),
        ({"scheme": scales_noise}, "changed its input dW in place"),
        ({"scheme": lambda sde, t, x, h, noise: x[:, 0]}, "returned shape"),
        ({"scheme": lambda sde, t, x, h, noise: x.float()}, "returned torch.float32"),
        ({"scheme": lambda x: x}, r"make it take \(sde, t, x, h, noise\)"),
        ({"scheme": "sra1"}, "is for additive noise"),
        ({"scheme": BUILT_IN["euler"].claiming(sde=GENERAL)}, "tied to another equation"),
        ({"sde": kv.SDE(lambda t, x: x[:, 0], lambda t, x: x, 1)}, "drift returned shape"),
        ({"sde": kv.SDE(lambda t, x: x, lambda t, x: 0.2, 1)}, "diffusion returned a float"),
        ({"sde": kv.SDE(lambda t, x: x.mul_(2), lambda t, x: x, 1)}, "drift changed x in place"),
        ({"sde": kv.SDE(lambda t, x: x, lambda t, x: (-x).sqrt(), 1)}, "not finite at the start"),
        (
            {"sde": kv.SDE(lambda t, x: x, lambda t, x: x.detach(), 1), "scheme": "milstein"},
            "derivative-free",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(kv.InputError, match=message):
        kv.simulate(**{"sde": GBM} | JOB | changes)
