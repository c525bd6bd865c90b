"""Each test runs on a GPU if there is one, and on the stand-in of `pretend_gpu.py`."""

import pytest
import torch

import kolmoverify as kv
from kolmoverify import memory, problems
from kolmoverify.fusion import DeviceKernel, Unsupported
from kolmoverify.fusion.device import traced_on_device
from kolmoverify.noise import Normals
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import Setup, Sweep, Track, compiling
from tests.pretend_gpu import Remote, pretend_gpu

IMPLICIT = ("theta", "implicit-euler")
EXPLICIT = [name for name in BUILT_IN if name not in IMPLICIT]
PLACES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def equation_for(name):
    return problems.generic_problem(BUILT_IN[name].classes[-1], 2, 2).sde


def test_the_stand_in_refuses_what_cuda_refuses(monkeypatch):
    with pretend_gpu(monkeypatch) as device:
        x = torch.ones(3, device=device)
        assert (x * torch.tensor(2.0)).sum().item() == 6
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(TypeError):
            x.numpy()


def test_the_device_draws_the_same_normals(device, seed):
    request = (1, range(3, 40), range(7, 5000), 3)
    drawn = Normals(seed, device=device).draw(*request)
    assert drawn.device.type == device.type
    torch.testing.assert_close(drawn.cpu(), Normals(seed).draw(*request), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", BUILT_IN)
def test_paths_match_the_cpu(name, device, seed):
    job = {"x0": 0.7, "T": 1.0, "steps": [2, 6], "paths": 50, "seed": seed, "save_at": [1.0, 0.5]}
    found = kv.simulate_coupled(equation_for(name), name, device=device, **job)
    assert found.device.type == device.type
    expected = kv.simulate_coupled(equation_for(name), name, **job)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-5)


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


def flattened(name, sde, place, paths=64):
    setup = Setup.of(sde, 0.7, 1.0, runtime=Runtime.of(place))
    return setup.stepper(kv.schemes.resolve(name))._flattened(0.1, paths)


@pytest.mark.parametrize("name", EXPLICIT)
def test_a_traced_step_keeps_its_constants_and_clock_on_the_device(name):
    step, carry, inputs = flattened(name, equation_for(name), "cpu")
    carry, inputs = ([v.to("meta") for v in part] for part in (carry, inputs))
    module = traced_on_device(step, carry, inputs)
    clock = torch.ones((), dtype=torch.float64, device="meta")
    interpreter = torch.fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(clock, clock, *carry, *inputs, enable_io_processing=False)
    tensors = [value for value in interpreter.env.values() if isinstance(value, torch.Tensor)]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["euler", "milstein-area"])
def test_a_device_kernel_takes_the_eager_steps(name, fused, place, seed):
    setup = Setup.of(equation_for(name), 0.7, 1.0, runtime=Runtime.of(place))
    step, carry, inputs = flattened(name, setup.sde, place)
    kernel = DeviceKernel(step, 0.0, 0.1, carry, inputs, fused=fused)
    chunk = [v * torch.linspace(-1, 1, 19).to(v).view(-1, *[1] * v.ndim) for v in inputs]
    stepper = setup.stepper(BUILT_IN[name], compile=False)
    drawn = dict(zip(stepper.inputs, chunk, strict=True))
    expected = stepper.advance(stepper.start(carry[0]), drawn, 0.05, 3, record=True)[1]
    for record in (False, True):
        last, states = kernel.run(carry, chunk, 0.0, 0.05, 3, record=record)
        torch.testing.assert_close(states, expected if record else expected[-1:])
        torch.testing.assert_close(last[0], expected[-1])


@pytest.mark.parametrize(
    "scheme",
    [
        "implicit-euler",
        lambda sde, t, x, h, noise: x + noise.dW * (1 if t < 9 else 2),
        lambda sde, t, x, h, noise: x + noise.dW * float(t.numpy() < 9),
        lambda sde, t, x, h, noise: x + torch.randn_like(x),
    ],
)
def test_a_step_that_a_device_kernel_would_freeze_is_refused(scheme):
    step, carry, inputs = flattened(scheme, problems.gbm().sde, "cpu")
    with pytest.raises(Unsupported):
        DeviceKernel(step, 0.0, 0.1, carry, inputs, fused=False)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_compiled_noise_is_the_plain_noise(place, seed, caplog):
    caplog.set_level("INFO", "kolmoverify")
    normals = Normals(seed, device=torch.device(place))
    for request in (
        (5, range(3, 40), range(7, 5000), 0.5),
        (9, range(4), range(2**40, 2**40 + 9), 1),
    ):
        compiled = normals.from_tensors(*request, compiled=True)
        torch.testing.assert_close(compiled, normals.from_tensors(*request), rtol=1e-6, atol=1e-6)
    assert "runs eagerly" not in caplog.text


@pytest.mark.gpu
def test_compiled_jobs_match_eager_ones_on_the_gpu(seed, caplog):
    caplog.set_level("INFO", "kolmoverify")
    job = {"x0": 0.7, "T": 1.0, "steps": [9, 36], "paths": 3000, "seed": seed, "device": "cuda"}
    runs = [
        kv.simulate_coupled(equation_for("heun"), "heun", compile=c, **job) for c in (True, False)
    ]
    torch.testing.assert_close(*runs)
    assert "not compiled" not in caplog.text


def test_a_sweep_pads_its_blocks_to_the_width_of_its_device_kernel(monkeypatch, seed):
    job = {"x0": torch.linspace(0, 1, 200).view(100, 2), "T": 1.0, "steps": [3, 27], "paths": 100}
    expected = kv.simulate_coupled(equation_for("heun"), "heun", seed=seed, **job)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**20)
    monkeypatch.setattr(compiling, "CAPTURE_SECONDS", 0)
    runs, run = [], DeviceKernel.run
    monkeypatch.setattr(DeviceKernel, "run", lambda *a, **k: runs.append(a[1]) or run(*a, **k))
    found = kv.simulate_coupled(equation_for("heun"), "heun", seed=seed, **job)
    torch.testing.assert_close(found, expected)
    assert len(runs) > 4 and {len(carry[0]) for carry in runs} == {64}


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
