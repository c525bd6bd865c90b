import importlib.util

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.adapters import adapter
from kolmoverify.problems import generic_problem


def installed(target):
    library, name = target.split(":")
    pytest.importorskip(library)
    return adapter(library, name)


@pytest.mark.parametrize(
    ("target", "ours", "noise"),
    [
        ("torchsde:euler", "euler", "general"),
        ("torchsde:milstein", "milstein", "diagonal"),
        ("torchsde:heun", "heun", "general"),
        ("torchsde:srk", "sra1", "additive"),
        ("diffrax:Euler", "euler", "general"),
        ("diffrax:ItoMilstein", "milstein", "commutative"),
        ("diffrax:Heun", "heun", "general"),
        ("sdeint:itoEuler", "euler", "general"),
        ("sdeint:stratHeun", "heun", "general"),
    ],
)
def test_the_same_method_gives_the_same_paths(target, ours, noise, seed):
    sde, job = (
        generic_problem(noise, 2, 2).sde,
        {"x0": 0.5, "T": 1, "steps": 4, "paths": 40, "seed": seed},
    )
    torch.testing.assert_close(
        kv.simulate(sde, installed(target), **job), kv.simulate(sde, ours, **job)
    )


@pytest.mark.parametrize("target", ["sdeint:itoSRI2", "sdeint:stratSRS2", "torchsde:log_ode"])
def test_areas_arrive_with_the_right_sign(target, seed):
    problem = problems.clark_cameron()
    job = {"x0": problem.x0, "T": 1, "steps": 4, "paths": 40, "seed": seed}
    runs = [
        kv.simulate(problem.sde, scheme, **job) for scheme in (installed(target), problem.exact)
    ]
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    "target", ["torchsde:reversible_heun", "diffrax:ReversibleHeun", "sdeint:stratKP2iS"]
)
def test_solvers_with_state_follow_the_path(target, seed):
    problem, job = problems.gbm(), {"x0": 1, "T": 1, "steps": 256, "paths": 5, "seed": seed}
    runs = [
        kv.simulate(problem.sde, scheme, **job) for scheme in (installed(target), problem.exact)
    ]
    torch.testing.assert_close(*runs, rtol=256**-0.5, atol=0)


def test_torchsde_milstein_is_refuted_on_scalar_noise(seed):
    result = kv.audit(installed("torchsde:milstein"), seed=seed, notes=False)
    assert result["strong: scalar noise"].verdict == "refuted"
    assert (result.diagnosis.term, result.holds_for) == ("I_(1,1)", ("additive", "diagonal"))


@pytest.mark.parametrize("target", ["torchsde:euler", "diffrax:ShARK"])
def test_right_solvers_hold(target, seed):
    assert kv.audit(installed(target), seed=seed).verdict == "holds"


@pytest.mark.parametrize(
    "target",
    [
        "torchsde:BrownianInterval-space-time",
        "diffrax:VirtualBrownianTree-space-time",
        "sdeint:Iwik",
    ],
)
def test_samplers_arrive_in_our_conventions(target, seed):
    report = kv.audit_sampler(installed(target), seed=seed, paths=2**14)
    assert not any("equal steps" in f.reason for f in report.findings if f.outcome == "refuted")
    assert len(report.findings) >= 4


def test_a_missing_library_names_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(kv.InputError, match="pip install torchsde"):
        adapter("torchsde", "euler")


def test_an_adapter_leaves_jax_as_it_was(seed):
    jax = pytest.importorskip("jax")
    scheme = installed("diffrax:Euler")
    ends = kv.simulate(problems.gbm().sde, scheme, x0=1, T=1, steps=2, paths=3, seed=seed)
    assert ends.dtype == torch.float64
    assert not jax.config.jax_enable_x64
    assert jax.config.read("jax_cpu_enable_async_dispatch")


@pytest.mark.parametrize("target", ["diffrax:Euler", "sdeint:itoEuler", "sdeint:stratKP2iS"])
def test_adapters_take_tensors_on_a_device(target, device, seed):
    job = {"x0": 1, "T": 1, "steps": 2, "paths": 3, "seed": seed}
    there, here = (
        kv.simulate(problems.gbm().sde, installed(target), device=where, **job)
        for where in (device, "cpu")
    )
    torch.testing.assert_close(there.cpu(), here)
