import functools

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify.noise import BrownianPaths, Normals, join
from kolmoverify.runtime import Runtime


def brownian(
    key=lambda k, t: k, size=lambda steps, k: steps[k], joined=join, change=lambda step: step
):
    """Our own noise on any grid, with a place for each fault."""

    @kv.sampler(provides=("H", "A"))
    def sampler(times, paths, m, seed):
        def step(k):
            number = key(k, times[k])
            motion = BrownianPaths(Normals(seed, torch.float64, Runtime.of(), compiled=True), m)
            h = float(size(np.diff(times), k))
            drawn = motion.increments(range(number, number + 1), h, range(paths), ("A",))
            return change({name: value[0] for name, value in drawn.items()})

        def path(s, t):
            first, last = np.searchsorted(times, [s, t])
            share = (times[first + 1] - s) / (t - s)
            return functools.reduce(lambda a, b: joined(a, b, share), map(step, range(first, last)))

        return path

    return sampler


def wrong_join(first, second, share):
    return join(first, second, share) | {"H": (first["H"] + second["H"]) / 2}


FAULTS = {
    "areas joined by the wrong rule": (brownian(joined=wrong_join), "joining", "(H1 + H2) / 2"),
    "keys from 32-bit times": (
        brownian(key=lambda k, t: int(np.float32(t).view(np.int32))),
        "independence",
        "from t = 4096",
    ),
    "a grown step keeps its increment": (
        brownian(size=lambda steps, k: steps[: k + 1].min()),
        "increments",
        "steps that grow",
    ),
    "a cast rounds a tiny step to zero": (
        brownian(size=lambda steps, k: np.float16(steps[k]) if steps[k] < 1e-5 else steps[k]),
        "increments",
        "steps of 1e-9",
    ),
    "H of the wrong size": (
        brownian(change=lambda s: s | {"H": 1.05 * s["H"]}),
        "space-time area",
        "variance",
    ),
    "an area of another path": (
        brownian(change=lambda s: s | {"A": s["A"].roll(7, 0)}),
        "area",
        "given dW",
    ),
    "NaN": (brownian(change=lambda s: s | {"dW": s["dW"] * torch.nan}), "increments", "nan"),
}


def test_our_own_noise_holds(seed):
    report = kv.audit_sampler(brownian(), seed=seed)
    assert {finding.verdict for finding in report.findings} == {"holds"}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_named(fault, seed):
    sampler, check, words = FAULTS[fault]
    report = kv.audit_sampler(sampler, seed=seed, paths=2**14)
    assert report.verdict == report[check].verdict == "refuted"
    assert words in report[check].reason


def test_too_few_paths_are_inconclusive(seed):
    assert kv.audit_sampler(brownian(), seed=seed, paths=1024).verdict == "inconclusive"


def test_a_wrong_shape_is_named():
    with pytest.raises(kv.InputError, match="gave H of shape"):
        kv.audit_sampler(brownian(change=lambda step: step | {"H": step["H"].T}))
