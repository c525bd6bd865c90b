"""Peak memory as jobs grow, each in a process of its own."""

import subprocess
import sys

from recording import table, write

SET_UP = """
import resource, kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing import Bench, Convergence
gbm = problems.gbm(0.05, 0.2)
def study(paths, first, grid):
    Convergence(Bench(gbm, "euler"), [first * 2**k for k in range(7)], 0, over_grid=grid).add(paths)
def mlmc(rmse, first):
    kv.mlmc(gbm.sde, kv.asian(lambda m: m[:, 0]), x0=1, T=1, rmse=rmse, first_steps=first)
"""
JOBS = {
    f"Order study of {paths:,} paths to 1,024 steps, error {where}": [
        f"study({paths * more}, {first}, {grid})" for more, first in ((1, 16), (100, 16), (1, 160))
    ]
    for paths, grid, where in (
        (16384, False, "at T"),
        (16384, True, "over the grid"),
    )
} | {"MLMC, Asian payoff, rmse 1e-4": ["mlmc(1e-4, 4)", "mlmc(1e-5, 4)", "mlmc(1e-4, 40)"]}


def peak_megabytes(job: str) -> float:
    script = f"{SET_UP}\n{job}\nprint(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


if __name__ == "__main__":
    rows = []
    for name, jobs in JOBS.items():
        base, *larger = map(peak_megabytes, jobs)
        grown = [f"{peak:.0f} ({peak / base:.2f}x)" for peak in larger]
        rows.append(
            {
                "Job": name,
                "MB": f"{base:.0f}",
                "100x the paths": grown[0],
                "10x the steps": grown[1],
            }
        )
    write(
        "benchmarks/memory.md", "Peak memory", "python studies/simulation_memory.py", [table(rows)]
    )
