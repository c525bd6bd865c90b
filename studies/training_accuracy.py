"""The default recipe against the published results, and against its best single level."""

import json
import resource
import statistics
import subprocess
import sys

import torch
import typer
from recording import table, write

import kolmoverify as kv
from kolmoverify.learning import metrics
from kolmoverify.problems import BUILT_IN_PDES

SEEDS, POINTS = range(5), 4096
# problem: (labels, seconds, {metric: published}, the published time)
PUBLISHED = {
    "toy": ("euler", 10, {"mse": 6e-3}, "99 s, V100"),
    "rainbow": ("euler", 20, {"mse": 7e-3}, "745 s, V100"),
    "black-scholes-100": (
        None,
        45,
        {"mean_relative": 9.5e-4, "max_relative": 5.1e-3},
        "2184 s, GPU",
    ),
    "put": (None, 45, {"mean_shifted": 1.1e-3}, "2827 s, 2 GPUs"),
}
SINGLE_LEVELS = {"toy": (128, 256, 512), "heston": (32, 64, 128)}
app = typer.Typer()


def scores(name: str, seed: int, **options: object) -> dict[str, float]:
    problem = BUILT_IN_PDES[name]()
    solution = kv.solve(problem, seed=seed, **options)
    fractions = torch.rand(
        POINTS, len(problem.box.names), generator=torch.Generator().manual_seed(seed)
    )
    points, record = problem.box.at(fractions), solution.record
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    times = {
        "seconds": record.seconds,
        "share": record.error_seconds / (record.seconds - record.error_seconds),
    }
    error = {
        "low": solution.error.low,
        "estimate": solution.error.estimate,
        "high": solution.error.high,
    }
    return (
        metrics(solution(points), problem.oracle(points)) | times | error | {"megabytes": megabytes}
    )


@app.command(hidden=True)
def one(name: str, seed: int, device: str) -> None:
    scheme, seconds, *_ = PUBLISHED[name]
    print(json.dumps(scores(name, seed, scheme=scheme, seconds=seconds, device=device)))


@app.command()
def published(device: str = "cpu") -> None:
    """Each run has a new process, so that it pays for its own compiling."""
    rows = []
    for name, (scheme, _, figures, time) in PUBLISHED.items():
        commands = [[sys.executable, __file__, "one", name, str(seed), device] for seed in SEEDS]
        runs = [json.loads(subprocess.check_output(command)) for command in commands]
        covered = sum(run["low"] <= run["mse"] ** 0.5 <= run["high"] for run in runs)
        for metric, figure in figures.items():
            values = sorted(run[metric] for run in runs)
            rows.append(
                {
                    "Problem": name,
                    "Labels": scheme or "exact",
                    "Metric": metric,
                    "Median": f"{statistics.median(values):.1e}",
                    "Range": f"{values[0]:.1e} to {values[-1]:.1e}",
                    "Seconds": f"{max(run['seconds'] for run in runs):.1f}",
                    "Published": f"{figure:.1e} in {time}",
                    "Peak MB": f"{max(run['megabytes'] for run in runs):.0f}",
                    "Covered": f"{covered} of {len(runs)}",
                    "Error estimate / training time": f"{max(run['share'] for run in runs):.2f}",
                }
            )
    intro = (
        f"{len(SEEDS)} seeds, each scored against the exact solution at {POINTS:,} fresh points."
    )
    command = f"python studies/training_accuracy.py published --device {device}"
    write(
        f"training/published-{device}.md",
        "Training beside the published results",
        command,
        [intro, table(rows)],
        device,
    )


@app.command()
def levels(seconds: float = 4.0) -> None:
    rows = []
    for name, counts in SINGLE_LEVELS.items():
        kv.solve(name, steps=20, scheme="euler")  # so that no method pays for the start-up
        choices = {"multilevel": None} | {
            f"one level of {count} steps": [count] for count in counts
        }
        medians = {
            label: statistics.median(
                scores(name, s, scheme="euler", seconds=seconds, levels=steps)["mse"] for s in SEEDS
            )
            for label, steps in choices.items()
        }
        best = min(mse for label, mse in medians.items() if label != "multilevel")
        rows += [
            {
                "Problem": name,
                "Labels": label,
                "MSE": f"{mse:.1e}",
                "Over the best single level": f"{mse / best:.2f}",
            }
            for label, mse in medians.items()
        ]
    intro = f"Euler labels, {seconds:g} s for each run, median of {len(SEEDS)} seeds."
    write(
        "training/levels.md",
        "Multilevel against one level",
        "python studies/training_accuracy.py levels",
        [intro, table(rows)],
    )


if __name__ == "__main__":
    app()
