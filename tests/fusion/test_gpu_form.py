"""The GPU's form of each kernel: run on the host through an emulated driver, and assembled."""

import os
import sys

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.fusion import gpu
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import routing
from studies.gpu_kernels import FUNCTIONALS, assembled, equation_for, level_source, ptxas
from tests.emulated_gpu import emulated_gpu


@pytest.fixture
def driver(monkeypatch, caplog):
    caplog.set_level("INFO", "kolmoverify")
    with emulated_gpu(monkeypatch) as emulated:
        yield emulated


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_scheme_equals_the_eager_one(name, driver, seed, caplog, monkeypatch):
    monkeypatch.setattr(routing, "MOST_CHUNK_STEPS", 4)  # so that a coarse step spans two launches
    job = {"x0": 0.7, "T": 1.0, "steps": [2, 6], "paths": 150, "seed": seed, "save_at": [1, 0.3]}
    runs = [
        kv.simulate_coupled(equation_for(name, 2), name, compile=c, **job) for c in (True, False)
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=1e-11)
    assert driver.launches and not caplog.text


@pytest.mark.parametrize("name", FUNCTIONALS)
def test_each_functional_equals_the_eager_one(name, driver, seed, caplog):
    def memories(compile):
        setup = problems.gbm(0.05, 0.2).setup("float32")
        stepper = setup.stepper(BUILT_IN["euler"], FUNCTIONALS[name](), compile)
        tracks = [kv.simulation.Track(stepper, steps) for steps in (8, 4)]
        block = next(kv.simulation.Sweep(tracks, setup.x0, 1.0, seed).blocks(range(32)))
        block.finish()
        return [carry.memory for carry in block.carries]

    torch.testing.assert_close(memories(True), memories(False))
    assert driver.launches and not caplog.text


def test_an_eager_step_gets_the_same_noise_from_the_kernel(driver, seed):
    step = kv.scheme(lambda sde, t, x, h, noise: x + noise.dW, array="numpy")
    job = {"x0": 0.0, "T": 1.0, "steps": 7, "paths": 150, "seed": seed}
    runs = [kv.simulate(equation_for("euler", 3), step, compile=c, **job) for c in (True, False)]
    assert driver.launches and torch.equal(*runs)


def miscompiled(source, capability):
    return source.replace("fadd double", "fsub double")


@pytest.mark.parametrize(
    ("sabotage", "reason"),
    [
        (lambda patch: patch.setattr(gpu, "ptx", miscompiled), "other results"),
        (lambda patch: patch.setitem(sys.modules, "cuda.bindings", None), "cuda-bindings"),
    ],
)
def test_a_kernel_that_fails_is_not_used(sabotage, reason, driver, seed, caplog):
    job = {"x0": 0.7, "T": 1.0, "steps": 5, "paths": 20, "seed": seed}
    with pytest.MonkeyPatch.context() as patch:
        sabotage(patch)
        runs = [kv.simulate(problems.gbm().sde, compile=c, **job) for c in (True, False)]
    assert torch.equal(*runs) and reason in caplog.text


needs_ptxas = pytest.mark.skipif(
    not ptxas() and "KOLMOVERIFY_CI" not in os.environ, reason="needs NVIDIA's ptxas"
)


@needs_ptxas
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("scheme", "functional"), [("milstein-area", None), ("theta", "barrier")])
def test_a_level_assembles_without_spills(scheme, functional, capability):
    ptx = gpu.ptx(level_source(scheme, 2, functional), capability)
    assert assembled(ptx, capability).spilled_bytes == 0
    # Without a rounding mode, the assembler may fuse these, and the noise would change.
    assert "mul.f32" not in ptx and "mul.rn.f32" in ptx
