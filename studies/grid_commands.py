"""The speed grid's rows for whole processes: commands, pytest, and ranks under torchrun."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas
from recording import REPORTS, Row, best_of, growth_row, seconds

import kolmoverify as kv

AUDITS = ("euler", "milstein-area", "sriw1", "platen", "theta", "tied_to_100.py")
LIBRARY_AUDITS = ("torchsde:milstein", "diffrax:ReversibleHeun", "sdeint:stratKP2iS")

TIED_TO_100 = """
import kolmoverify as kv
model = kv.SDE(lambda t, x: x.roll(1, 1).sin() - x, lambda t, x: 0.3 * x + 0.1, 100)
@kv.scheme(strong=0.5, weak=1.0, sde=model)
def step(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
"""

PREDICT_BY_HAND = """
import sys, pandas, torch, safetensors.torch
weights = safetensors.torch.load_file("model.safetensors")
table = pandas.read_csv(sys.argv[1])
low, high = weights.pop("low"), weights.pop("high")
hidden = z = (torch.tensor(table.to_numpy()) - (low + high) / 2) / ((high - low) / 2)
*layers, last = (weights[name].double() for name in sorted(weights))
for layer in layers:
    hidden = torch.nn.functional.silu(torch.addmm(layer[:, -1], hidden, layer[:, :-1].T))
u = torch.cat([hidden, z, z * z - 1 / 3], 1) @ last[0, :-1] + last[0, -1]
table.assign(u=u.numpy()).to_csv(sys.stdout, index=False)
"""

ON_RANKS = """
import time, kolmoverify as kv
sde = kv.problems.heston().sde
jobs = [
    lambda: kv.simulate(sde, x0=[1, 0.09], T=1, steps=1000, paths=10**6),
    lambda: kv.mlmc(sde, lambda x: (x[:, 0] - 1).relu(), x0=[1, 0.09], T=1, rmse=8e-5),
]
with kv.distributed() as rank:
    for job in jobs:
        times = []
        for _ in range(6):
            started = time.perf_counter()
            job()
            times.append(time.perf_counter() - started)
        if rank == 0:
            print(min(times))
    problem = kv.problems.BUILT_IN_PDES["rainbow"]()
    solution, points = kv.solve(problem, steps=1000), problem.box.sample(2048, seed=5)
    if rank == 0:
        error = (solution(points) - problem.oracle(points)).square().mean().sqrt()
        print(solution.record.seconds, float(error))
"""


def python(place: Path, *arguments: str, allowed: tuple[int, ...] = (0,), **variables: str) -> str:
    with tempfile.TemporaryFile("w+") as printed:
        command, env = [sys.executable, *arguments], os.environ | variables
        done = subprocess.run(command, cwd=place, env=env, stdout=printed, stderr=subprocess.PIPE)
        assert done.returncode in allowed, done.stderr
        printed.seek(0)
        return printed.read(1000)


def command_rows(place: Path) -> Iterator[Row]:
    def row(command: str, folder: Path = place, rounds: int = 1) -> Row:
        def run() -> str:
            return python(folder, "-m", *command.split(), allowed=(0, 1))

        elapsed = min(seconds(run) for _ in range(rounds))
        return {"Case": f"`python -m {command}`", "Seconds": f"{elapsed:.3g}"}

    yield row("kolmoverify --help", rounds=3)
    # These two also renew their reports.
    yield row("kolmoverify.studies.rates", REPORTS.parent)
    yield row("kolmoverify verify", REPORTS.parent)
    (place / "tied_to_100.py").write_text(TIED_TO_100)
    yield from (row(f"kolmoverify audit {name}") for name in (*AUDITS, *LIBRARY_AUDITS))
    yield row("kolmoverify samples 100,200,200,1 --eps 0.01")
    yield row("kolmoverify train toy --seconds 5 --out toy.safetensors")


def predict_rows(place: Path) -> Iterator[Row]:
    kv.solve(kv.problems.BUILT_IN_PDES["rainbow"](5), steps=50).save(place / "model.safetensors")
    times = {}
    for rows in (10, 10**5, 10**6):
        points = np.random.default_rng(0).uniform(98, 102, (rows, 5)).round(6)
        table = pandas.DataFrame(points, columns=[f"x{i}" for i in range(1, 6)])
        table.to_csv(place / "points.csv", index=False)
        ours = ("-m", "kolmoverify", "predict", "model.safetensors", "points.csv")
        runs = {
            "ours": lambda ours=ours: python(place, *ours),
            "hand": lambda: python(place, "-c", PREDICT_BY_HAND, "points.csv"),
        }
        best = best_of(runs, rounds=2 if rows > 10 else 5)
        times[rows] = best["ours"]
        yield {
            "Case": f"`kolmoverify predict`, {rows:,} rows of 5 inputs",
            "Seconds": f"{best['ours']:.3g}",
            "Against the best loop": f"{best['hand'] / best['ours']:.2g}x, pandas and torch script",
        }
    yield growth_row("`kolmoverify predict`, 10^6 rows", times[10**6], times[10**5])


def pytest_rows(place: Path) -> Iterator[Row]:
    (place / "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
    (place / "test_guard.py").write_text(
        "from kolmoverify import testing\n\n\n"
        "def test_guard():\n    testing.assert_holds('milstein')\n"
    )
    # The package has no plugin of its own, so all that it adds is that of Hypothesis.
    plain = ("-m", "pytest", "-q", "test_plain.py")
    runs = {
        "with": lambda: python(place, *plain),
        "without": lambda: python(place, *plain, "-p", "no:hypothesispytest"),
    }
    best = best_of(runs, rounds=7)
    added = best["with"] - best["without"]
    yield {"Case": "What the install adds to an unrelated `pytest`", "Seconds": f"{added:.2f}"}
    guard = seconds(lambda: python(place, "-m", "pytest", "-q", "test_guard.py"))
    yield {"Case": "`pytest` with `assert_holds` on `milstein`", "Seconds": f"{guard:.3g}"}


def rank_rows(place: Path) -> Iterator[Row]:
    (place / "job.py").write_text(ON_RANKS)
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "job.py")
    one, two = (
        [*map(float, python(place, *command, OMP_NUM_THREADS="1").split())]
        for command in (["job.py"], launch)
    )
    names = ("`kv.simulate`, Heston, 10^6 paths, 1,000 steps", "`kv.mlmc`, Heston call, rmse 8e-5")
    for name, alone, shared in zip(names, one, two, strict=False):
        yield {
            "Case": f"Two ranks of one thread: {name}",
            "Seconds": f"{shared:.3g}",
            "Other comparison": f"{alone / shared:.2f}x as fast as one rank",
        }
    yield {
        "Case": "Two ranks of one thread: `kv.solve`, rainbow, 1,000 steps",
        "Seconds": f"{two[2]:.3g}",
        "Other comparison": f"error {two[3]:.2g}; one rank has {one[3]:.2g} after {one[2]:.3g} s",
    }
