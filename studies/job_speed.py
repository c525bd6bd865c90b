"""What whole jobs cost beside plain paths: coupled levels, MLMC, and labels with gradients."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from recording import Row, best_of, table, write

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import Sweep, Track

FINE_STEPS, PATHS = 64, 2**21
MODELS = {"GBM": problems.gbm(0.05, 0.2), "Heston": problems.heston()}

# It uses only the public interface, so that an earlier release can run it too.
MLMC_RUNS = """
import json, sys, time, kolmoverify as kv
gbm, heston = kv.problems.gbm(0.05, 0.2), kv.problems.heston()
call = lambda x: (x[:, 0] - 1).relu()
found = {}
for name, model, payoff, scheme, rmse in (
    ("Call, Euler", gbm, call, "euler", 1.5e-5),
    ("Call, Milstein", gbm, call, "milstein", 1e-5),
    ("Asian call, Milstein", gbm, kv.asian(call), "milstein", 1e-5),
    ("Barrier call, Milstein", gbm, kv.barrier(call, lower=0.85), "milstein", 3e-5),
    ("Heston call, Euler", heston, call, "euler", 4e-5),
    ("Call, Euler", gbm, call, "euler", 1e-3),
    ("Call, Euler", gbm, call, "euler", 1e-4),
    ("Asian call, Euler", gbm, kv.asian(call), "euler", 1e-3),
    ("Heston call, Euler", heston, call, "euler", 1e-3),
):
    job = dict(x0=model.x0, T=1.0, rmse=rmse, scheme=scheme, device=sys.argv[1])
    runs = [kv.mlmc(model.sde, payoff, seed=seed, **job) for seed in range(2 if rmse < 1e-4 else 5)]
    quickest = min(runs, key=lambda run: run.seconds)
    found[f"{name}, rmse {rmse:g}"] = quickest.seconds, quickest.cost
print(json.dumps(found))
"""


def call(x):
    return (x[:, 0] - 1).relu()


def level_rows(runtime: Runtime) -> list[Row]:
    paths = PATHS * (1 if runtime.device.type == "cpu" else 32)
    watched = {"end point": None, "Asian": kv.asian(call), "barrier": kv.barrier(call, lower=0.85)}

    def run(setup, stepper, counts) -> None:
        sweep = Sweep([Track(stepper, count) for count in counts], setup.x0, setup.T, seed=0)
        for block in sweep.blocks(range(paths)):
            block.finish()

    rows = []
    for model, problem in MODELS.items():
        setup = problem.setup(runtime=runtime)
        plain = functools.partial(run, setup, setup.stepper(BUILT_IN["euler"]), [FINE_STEPS])
        for payoff, functional in watched.items():
            level = functools.partial(run, setup, setup.stepper(BUILT_IN["euler"], functional))
            runs = {n: functools.partial(level, [FINE_STEPS, FINE_STEPS // n]) for n in (2, 4)}
            times = best_of(runs | {"plain": plain}, rounds=5)
            ratios = {f"Refined by {n}": f"{times[n] / times['plain']:.2f}x" for n in runs}
            rows.append({"Equation": model, "Payoff": payoff} | ratios)
    return rows


def mlmc_times(device: str, source: Path) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as empty:
        command, env = [sys.executable, "-c", MLMC_RUNS, device], {"PYTHONPATH": str(source)}
        return json.loads(subprocess.check_output(command, cwd=empty, env=os.environ | env))


def mlmc_rows(device: str, earlier: Path | None) -> list[Row]:
    before = mlmc_times(device, earlier.resolve()) if earlier else {}
    rows = []
    for job, (seconds, cost) in mlmc_times(device, Path(kv.__file__).parents[1]).items():
        row: Row = {"Job": job, "Seconds": f"{seconds:.3g}", "Steps": f"{cost:.1e}"}
        if earlier:
            row["Earlier release, seconds"] = f"{before[job][0]:.3g}"
            row["Gain"] = f"{before[job][0] / seconds:.2g}x"
        rows.append(row)
    return rows


def label_rows(runtime: Runtime) -> list[Row]:
    labels = Labels(problems.BUILT_IN_PDES["heston"](), None, 0, runtime.compiling(True))
    points, rows = labels.box.sample(4096).to(runtime.device), []
    for steps in (4, 16, 64):
        draw = (labels.level(steps), 32, Stream.TRAINING, 0)
        runs = {
            "values": functools.partial(labels.values, points, *draw),
            "gradients": functools.partial(labels.with_gradients, points, *draw),
        }
        times = best_of(runs, rounds=7)
        ratio = f"{times['gradients'] / times['values']:.1f}x"
        rows.append({"Steps": steps, "With gradients, over without": ratio})
    return rows


def main(
    device: str = "cpu",
    earlier: Annotated[Path | None, typer.Option(help="A checkout of release 0.2.0.")] = None,
) -> None:
    runtime = Runtime.of(device)
    body = [
        "## Coupled levels",
        f"The time of a level of Euler with {FINE_STEPS} fine steps, over that of a plain path of "
        "those steps.",
        table(level_rows(runtime)),
        "## MLMC",
        "`kv.mlmc` with its defaults and all its checks, warm."
        + (" The earlier release is 0.2.0." if earlier else ""),
        table(mlmc_rows(device, earlier)),
        "## Heston labels",
        "For 4,096 points with 32 pairs of paths each, compiled.",
        table(label_rows(runtime)),
    ]
    command = f"python studies/job_speed.py --device {device}" + (
        " --earlier FOLDER" if earlier else ""
    )
    write(f"benchmarks/jobs-{runtime.device.type}.md", "Whole jobs", command, body, device)


if __name__ == "__main__":
    typer.run(main)
