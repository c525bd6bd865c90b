import errno
import os

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify.learning import training
from kolmoverify.learning.checkpoints import Call, open_checkpoints
from kolmoverify.learning.record import Position, Stage
from kolmoverify.runtime import Runtime

STAGE = Stage({"steps": [1]}, 2.0, 10, 0.5, Position(3, 0.25, 0.3, [{"step": 0}]))


def claim(path, problem, scheme=None):
    """What `solve` does with its checkpoint, without the training."""
    with open_checkpoints(path, Runtime.of()) as checkpoints:
        checkpoints.belong_to(Call(problem, 0, None, 10, None, None, scheme, None))
        resumed = checkpoints.resumed
        checkpoints.save(STAGE, {"weights": torch.ones(300)})
    return resumed


def call(strike=100.0, low=90.0, T=1.0, volatility=lambda t: 0.2, payoff=None, **options):
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: volatility(t) * x, 2, **options)
    return kv.Kolmogorov(sde, payoff or (lambda x: (x[:, 0] - strike).relu()), low, 110.0, T)


def family(top=0.3, T=(0.0, 1.0)):
    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x, sigma: sigma * x, 1)
    ranges = {"sigma": (0.1, top), "K": (1.0, 2.0)}
    return kv.Kolmogorov(sde, lambda x, K: (K - x[:, 0]).relu(), 1.0, 2.0, T, ranges)


def in_numpy(strike):
    return call(payoff=lambda x: np.maximum(x.numpy().mean(1) - strike, 0))


def between(low, high):
    return call(payoff=lambda x: (x[:, 0] > low) & (x[:, 0] < high))


def one_minute(height):
    return call(volatility=lambda t: torch.where((t > 0.3) & (t < 0.300002), height, 0.2))


def one_day(height):
    return call(volatility=lambda t: height if 0.3 < float(t) < 0.303 else 0.2)


EDITS = {
    "a far strike": lambda: (call(160.0), call(180.0)),
    "a far strike in NumPy": lambda: (in_numpy(1000.0), in_numpy(1010.0)),
    "a narrow digital": lambda: (between(150, 150.01), between(150, 150.02)),
    "a minute of volatility": lambda: (one_minute(0.8), one_minute(0.9)),
    "a day of volatility in plain Python": lambda: (one_day(0.8), one_day(0.9)),
    "the box": lambda: (call(500.0), call(500.0, low=90.1)),
    "T": lambda: (call(500.0), call(500.0, T=1.01)),
    "dates": lambda: (call(dates=[0.5]), call(dates=[0.6])),
    "the calculus": lambda: (call(500.0), call(500.0, calculus="stratonovich")),
    "the correlation": lambda: [call(correlation=[[1, r], [r, 1]]) for r in (0.5, 0.51)],
    "a parameter's range": lambda: (family(), family(0.31)),
    "the range of times": lambda: (family(), family(T=(0.1, 1.0))),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_problem_is_refused(edit, tmp_path):
    problem, edited = EDITS[edit]()
    assert claim(tmp_path / "run", problem) is None
    with pytest.raises(kv.InputError, match="another problem"):
        claim(tmp_path / "run", edited)
    assert claim(tmp_path / "run", EDITS[edit]()[0]) == STAGE


def test_an_edited_scheme_is_refused(tmp_path):
    def scheme(factor):
        return kv.scheme(lambda sde, t, x, h, noise: x + factor * sde.diffuse(t, x, noise.dW))

    claim(tmp_path / "run", call(), scheme(1.0))
    with pytest.raises(kv.InputError, match="another problem"):
        claim(tmp_path / "run", call(), scheme(1.01))


def test_another_machines_rounding_is_no_edit(tmp_path):
    def waves(order, rounding):
        """In float32, where the order of a sum shows, and sines magnify it far from the box."""
        weights = torch.linspace(0.1, 1.0, 8) * rounding

        def payoff(x):
            terms = x.float() * weights
            return sum(terms[:, i] for i in order).sin()

        sde = kv.SDE(lambda t, x: -x * rounding, lambda t, x: torch.ones_like(x), 8)
        return kv.Kolmogorov(sde, payoff, 0.0, 1.0, 1.0)

    claim(tmp_path / "run", waves(range(8), 1.0))
    assert claim(tmp_path / "run", waves(range(7, -1, -1), 1 + 2**-23)) == STAGE


def test_a_function_may_refuse_states_that_no_path_reaches(tmp_path):
    def payoff(x):
        if (x < 0).any():
            raise ValueError("a price is never negative")
        return x[:, 0].log()

    claim(tmp_path / "run", call(payoff=payoff))
    assert claim(tmp_path / "run", call(payoff=payoff)) == STAGE


def test_a_damaged_checkpoint_is_refused_and_kept(tmp_path):
    claim(path := tmp_path / "run", call())
    path.write_bytes(damaged := path.read_bytes()[:-1024] + bytes(1024))
    with pytest.raises(kv.InputError, match="damaged"):
        claim(path, call())
    assert path.read_bytes() == damaged


def test_two_runs_cannot_share_a_checkpoint(tmp_path):
    first_run = open_checkpoints(tmp_path / "run", Runtime.of())
    with first_run, pytest.raises(kv.InputError, match="in use by another run"):
        claim(tmp_path / "run", call())
    claim(tmp_path / "run", call())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_full_disk_stops_a_run_and_keeps_its_last_checkpoint(tmp_path, monkeypatch):
    room = iter(range(5))

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0.0)
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(kv.TrainingError, match="run could not be written: No space") as caught:
        kv.solve("toy", steps=30, seed=0, checkpoint=tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with open_checkpoints(tmp_path / "run", Runtime.of()) as checkpoints:
        assert checkpoints.resumed.position.step == 4
    assert caught.value.solution.record.steps == 5


def test_a_run_without_a_seed_resumes_with_the_seed_that_it_drew(tmp_path):
    first, again = (kv.solve("toy", steps=30, checkpoint=tmp_path / "run") for _ in range(2))
    assert again.record.seed == first.record.seed
    first.save(tmp_path / "model")
    assert again([[3.0]]) == kv.load(tmp_path / "model")([[3.0]])
