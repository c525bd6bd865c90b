"""How often `solution.error` covers the true error, and how close its estimate is."""

import statistics

from recording import table, write
from torch.special import ndtr

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.learning import metrics

RUNS, STEPS = 10, 400


def digital() -> kv.Kolmogorov:
    def oracle(x):
        return ndtr((x[:, 0].log() + 0.05 - 0.02) / 0.2)

    sde = problems.gbm(0.05, 0.2).sde
    return kv.Kolmogorov(sde, lambda x: x[:, 0] > 1, 0.7, 1.4, 1.0, oracle=oracle, name="digital")


if __name__ == "__main__":
    rows, covered_in_all = [], 0
    for make in (*problems.BUILT_IN_PDES.values(), digital):
        problem = make()
        points = problem.box.sample(8192, seed=12345)
        true, covered, factors = problem.oracle(points), 0, []
        for seed in range(RUNS):
            solution = kv.solve(problem, steps=STEPS, seed=seed)
            error, found = solution.error, metrics(solution(points), true)["mse"] ** 0.5
            covered += error.low <= found <= error.high
            factors.append((error.resolved, max(error.estimate / found, found / error.estimate)))
        covered_in_all += covered
        row = {
            "Problem": problem.name,
            "Covered": f"{covered} of {RUNS}",
            "Resolved": sum(r for r, _ in factors),
        }
        for label, resolved in (
            ("Median factor if resolved", True),
            ("Median bound / error if not", False),
        ):
            chosen = [factor for kind, factor in factors if kind == resolved]
            row[label] = f"{statistics.median(chosen):.2f}" if chosen else ""
        print(row, flush=True)
        rows.append(row)
    rows.append({"Problem": "all", "Covered": f"{covered_in_all} of {RUNS * len(rows)}"})
    intro = f"{RUNS} runs of {STEPS} steps each. The true error is taken at 8,192 points."
    write(
        "training/error.md",
        "Coverage of the error estimate",
        "python studies/training_error.py",
        [intro, table(rows)],
    )
