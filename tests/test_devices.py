"""Each test runs on a GPU if there is one, and on the stand-in of `pretend_gpu.py`."""

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.noise import Normals
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import Setup, Sweep, Track
from tests.pretend_gpu import Remote, pretend_gpu

IMPLICIT = ("theta", "implicit-euler")
EXPLICIT = [name for name in BUILT_IN if name not in IMPLICIT]


def equation_for(name):
    return problems.generic_problem(BUILT_IN[name].classes[-1], 2, 2).sde


def test_the_stand_in_refuses_what_cuda_refuses(monkeypatch):
    with pretend_gpu(monkeypatch) as device:
        x = torch.ones(3, device=device)
        assert (x * torch.tensor(2.0)).sum().item() == 6
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(RuntimeError, match="same device"):
            torch.stack([x[0], torch.tensor(2.0)])
        with pytest.raises(RuntimeError, match="same device"):
            x.clamp(min=torch.tensor(2.0))
        with pytest.raises(TypeError):
            x.numpy()


def test_the_device_draws_the_same_normals(device, seed):
    request = (1, range(3, 40), range(7, 5000), 3)
    drawn = Normals(seed, torch.float64, Runtime.of(device), compiled=device.type == "cuda").draw(
        *request
    )
    assert drawn.device.type == device.type
    torch.testing.assert_close(
        drawn.cpu(), Normals(seed, torch.float64, Runtime.of()).draw(*request), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("name", BUILT_IN)
def test_paths_match_the_cpu(name, device, seed):
    job = {"x0": 0.7, "T": 1.0, "steps": [2, 6], "paths": 50, "seed": seed, "save_at": [1.0, 0.5]}
    found = kv.simulate_coupled(equation_for(name), name, device=device, **job)
    assert found.device.type == device.type
    expected = kv.simulate_coupled(equation_for(name), name, **job)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-5)


def test_the_clock_is_on_the_device(device):
    def drift(t, x):
        return torch.cat([t.expand(len(x), 1), x.clamp(min=t)[:, :1]], 1)

    sde = kv.SDE(drift, lambda t, x: 0 * x, 2)
    job = {"x0": 0.0, "T": 1.0, "steps": 4, "paths": 2}
    torch.testing.assert_close(
        kv.simulate(sde, device=device, **job).cpu(), kv.simulate(sde, **job)
    )


@pytest.mark.parametrize("name", [*EXPLICIT, "implicit-euler"])
def test_only_an_implicit_step_waits_for_the_device(name, monkeypatch):
    with pretend_gpu(monkeypatch) as device:
        setup = Setup.of(equation_for(name), 0.7, 1.0, runtime=Runtime.of(device))
        stepper = setup.stepper(BUILT_IN[name], compile=False)
        sweep = Sweep([Track(stepper, 4), Track(stepper, 2)], setup.x0, 1.0, seed=0)
        block, before = next(sweep.blocks(range(5))), Remote.reads
        block.finish()
        assert (Remote.reads > before) == (name in IMPLICIT)


def test_mlmc_reaches_its_target(device, seed):
    gbm = problems.gbm(0.0, 0.2)
    payoff = kv.barrier(gbm.payoff, upper=50.0)
    estimate = kv.mlmc(gbm.sde, payoff, x0=1, T=1, rmse=5e-3, seed=seed, device=device)
    assert estimate.value == pytest.approx(1.0, abs=4 * 5e-3)


@pytest.mark.parametrize(("strong", "verdict"), [(0.5, "holds"), (1.0, "refuted")])
def test_audit(strong, verdict, device, seed):
    options = {"sde": problems.gbm(), "battery": False, "notes": False, "device": device}
    assert kv.audit("euler", strong=strong, seed=seed, **options).verdict == verdict


@pytest.mark.parametrize(
    "recipe", ["default", kv.Thesis((1, 2), (256, 64), (16,), (8,), rate=3e-2)]
)
def test_training(recipe, device, seed, tmp_path):
    problem = problems.BUILT_IN_PDES["put"]()
    options = {"levels": [2, 4]} if recipe == "default" else {"recipe": recipe}
    steps = 400 if device.type == "cuda" else 60
    solution = kv.solve(
        problem, steps=steps, seed=seed, device=device, checkpoint=tmp_path / "state", **options
    )
    points = problem.box.sample(512)
    predicted = solution(points.to(device)).cpu()
    error = (predicted - problem.oracle(points)).square().mean().sqrt()
    assert error < min(solution.error.constant, 2 * solution.error.high)
    solution.save(tmp_path / "model")
    torch.testing.assert_close(solution(points), predicted)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", BUILT_IN)
def test_compiled_jobs_match_eager_ones_on_the_gpu(name, dtype, seed, caplog):
    caplog.set_level("INFO", "kolmoverify")
    job = {"x0": 0.7, "T": 1.0, "steps": [3, 12], "paths": 3000, "seed": seed, "dtype": dtype}
    job |= {"save_at": [0.3, 1.0], "device": "cuda"}
    runs = [kv.simulate_coupled(equation_for(name), name, compile=c, **job) for c in (True, False)]
    torch.testing.assert_close(*runs, rtol=0, atol=500 * torch.finfo(runs[0].dtype).eps)
    assert "not compiled" not in caplog.text


def test_gradients_match_the_cpu(device, seed):
    def gradient(place):
        x0 = torch.tensor([0.7, 0.2], dtype=torch.float64, requires_grad=True)
        job = {"T": 1.0, "steps": 9, "paths": 20, "seed": seed, "device": place}
        kv.simulate(equation_for("euler"), x0=x0, differentiable=True, **job).sum().backward()
        return x0.grad

    torch.testing.assert_close(gradient(device), gradient("cpu"))


def test_torchs_default_device_changes_nothing(device, seed):
    def jobs():
        gbm = kv.SDE(lambda t, x: 0 * x, lambda t, x: 0.2 * x, 1)
        job = {"x0": 1.0, "T": 1.0, "seed": seed}
        ends = kv.simulate(gbm, steps=4, paths=20, save_at=[1.0, 0.3], compile=True, **job)
        return ends.tolist(), kv.mlmc(gbm, lambda x: x[:, 0], rmse=0.02, **job).value

    expected = jobs()
    with device:
        assert jobs() == expected


def test_reduced_precision_is_refused():
    job = {"x0": 1.0, "T": 1.0, "steps": 2, "paths": 2}
    with torch.autocast("cpu"):
        assert kv.simulate(problems.gbm().sde, **job).dtype == torch.float64
        with pytest.raises(kv.InputError, match="autocast"):
            kv.simulate(problems.gbm().sde, dtype="float32", **job)


@pytest.mark.gpu
def test_tf32_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with pytest.raises(kv.InputError, match="TF32"):
        kv.simulate(problems.gbm().sde, x0=1, T=1, steps=2, paths=2, dtype="float32", device="cuda")
