"""Files as releases 0.1.0 and 0.2.0 wrote them. They must open for ever, so never renew them."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import kolmoverify as kv
from kolmoverify.learning.checkpoints import open_checkpoints
from kolmoverify.learning.default import DefaultRecipe
from kolmoverify.learning.thesis import ThesisRecipe
from kolmoverify.problems import BUILT_IN_PDES
from kolmoverify.report import write_report
from kolmoverify.runtime import Runtime
from kolmoverify.studies.catalogue import verify

HERE = Path(__file__).parent
VALUE, HIGH = 4.771826, 0.04966913


def test_the_model_opens_whole():
    solution = kv.load(HERE / "model-1.safetensors")
    assert solution([[3.0]])[0] == pytest.approx(VALUE, rel=1e-5)
    assert (solution.record.problem, solution.record.steps, solution.box.names) == (
        "toy",
        40,
        ("x",),
    )
    assert solution.error.high == pytest.approx(HIGH, rel=1e-5)


def test_the_checkpoint_resumes(tmp_path):
    copy = shutil.copy(HERE / "checkpoint-1.safetensors", tmp_path)
    resumed, stored = (
        kv.solve("toy", steps=40, checkpoint=copy),
        kv.load(HERE / "model-1.safetensors"),
    )
    assert resumed.record.history[:5] == stored.record.history[:5]
    assert resumed([[3.0]])[0] == pytest.approx(VALUE, rel=1e-3)


def ornstein_uhlenbeck(dim, volatility=0.5):
    sde = kv.SDE(lambda t, x: -x, lambda t, x: torch.full_like(x, volatility), dim)

    def oracle(x):
        return (x * x).sum(1) * math.exp(-2) + dim * volatility**2 * (1 - math.exp(-2)) / 2

    return kv.Kolmogorov(sde, lambda x: (x * x).sum(1), -1.0, 1.0, 1.0, oracle=oracle)


THESIS = kv.Thesis((4, 16), (256, 64), (16, 16), (8,), rate=1e-2)
# Release 0.2.0 was stopped in these calls: before the refit of four Euler levels, during a refit
# (with seed=5), within a time budget, and in the thesis' recipe.
STOPPED = {
    "network": (ornstein_uhlenbeck(2), {"steps": 200}),
    "refit": (ornstein_uhlenbeck(1), {"steps": 200, "levels": [4, 16]}),
    "seconds": (BUILT_IN_PDES["toy"](), {"seconds": 4}),
    "thesis": (ornstein_uhlenbeck(1), {"steps": 150, "recipe": THESIS}),
}


def stopped(name, tmp_path):
    """A copy of the checkpoint, with its header and tensors as that release meant them."""
    copy = shutil.copy(HERE / f"checkpoint-1-{name}.safetensors", tmp_path)
    with safetensors.safe_open(copy, "pt") as file:
        return copy, json.loads(file.metadata()["header"]), safetensors.torch.load_file(copy)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_goes_on_from_its_network_and_progress(name, tmp_path, monkeypatch):
    (problem, call), (copy, header, tensors) = STOPPED[name], stopped(name, tmp_path)
    recipe = ThesisRecipe if name == "thesis" else DefaultRecipe
    take_step, taken, first_state = recipe.step, [], {}

    def watched(self, number, progress):
        if not taken:
            first_state.update({key: value.clone() for key, value in self.state.items()})
        taken.append((number, progress))
        return take_step(self, number, progress)

    monkeypatch.setattr(recipe, "step", watched)
    solution = kv.solve(problem, checkpoint=copy, **call)

    position, record = header["position"], solution.record
    assert taken[0] == (position["step"], position["progress"])
    assert len(taken) == call.get("steps", record.steps) - position["step"]
    assert all(torch.equal(first_state[key], tensors[key]) for key in tensors.keys() - {"probe"})
    assert record.history[: len(position["history"])] == position["history"]
    assert (record.seed, record.status) == (header["identity"]["seed"], "finished")
    assert list(record.levels) == (header["plan"] or {"steps": [4, 16]})["steps"]
    points = problem.box.sample(1024)
    true = problem.oracle(points)
    error = (solution(points) - true).square().mean().sqrt()
    # `high` has 95% coverage, so a test that must pass on every seed allows twice that.
    assert error < min(2 * solution.error.high, true.std())
    with open_checkpoints(copy, Runtime.of()) as renewed:
        assert (renewed.resumed.position.step, renewed.seed) == (record.steps, record.seed)


@pytest.mark.parametrize("name", ["network", "refit", "thesis"])
def test_a_stopped_run_refuses_another_problem_or_call(name, tmp_path):
    (problem, call), (copy, _, _) = STOPPED[name], stopped(name, tmp_path)
    with pytest.raises(kv.InputError, match="another problem"):
        kv.solve(ornstein_uhlenbeck(problem.sde.dim, 0.501), checkpoint=copy, **call)
    with pytest.raises(kv.InputError, match="seed="):
        kv.solve(problem, checkpoint=copy, seed=1, **call)
    if name == "thesis":
        with pytest.raises(kv.InputError, match="another recipe"):
            kv.solve(problem, checkpoint=copy, steps=150, recipe=replace(THESIS, clip=math.inf))
    assert Path(copy).read_bytes() == (HERE / Path(copy).name).read_bytes()


def family(top=1.0):
    """A range of times, a parameter, and noise that does not commute."""
    sde = kv.SDE(lambda t, x, k: -k * x * t.cos(), lambda t, x: 0.3 * x.flip(1).cos(), 2)
    return kv.Kolmogorov(sde, lambda x: x[:, 0] ** 2, 0.5, 1.5, (0.0, 2.0), {"k": (0.5, top)})


@pytest.mark.filterwarnings("ignore::kolmoverify.NotReachedWarning")  # it took only two steps
def test_a_family_on_a_scheme_with_areas_is_recognised(tmp_path):
    copy, _, _ = stopped("family", tmp_path)
    call = {"steps": 2, "scheme": "milstein-area", "recipe": kv.Thesis((1,), (4,), (2,), (2,))}
    with pytest.raises(kv.InputError, match="another problem"):
        kv.solve(family(top=1.01), checkpoint=copy, **call)
    assert kv.solve(family(), checkpoint=copy, **call).record.steps == 2


def test_new_reports_keep_every_field_of_the_stored_one(tmp_path):
    stored = json.loads((HERE / "report-1.json").read_text())
    write_report(verify("zigzag"), tmp_path)
    new = json.loads((tmp_path / "report.json").read_text())
    assert set(stored) <= set(new) and set(stored["findings"][0]) <= set(new["findings"][0])
    assert stored["verdict"] == new["verdict"]
