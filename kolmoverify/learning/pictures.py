"""What to plot of a solution: its error against time, and slices through it."""

import torch

from kolmoverify.evidence import Plot, Series
from kolmoverify.learning.solution import Solution
from kolmoverify.problems import Kolmogorov

SLICE_POINTS = 101


def error_plot(solution: Solution) -> Plot:
    series = []
    for key, label in (
        ("mse", "against the exact solution"),
        ("first_level_mse", "from the labels, first level"),
    ):
        rows = [row for row in solution.record.history if row.get(key, 0) > 0]
        if rows:
            series.append(
                Series(
                    label, [r["seconds"] for r in rows], [r[key] ** 0.5 for r in rows], style="line"
                )
            )
    error, end = solution.error, solution.record.seconds
    label = "final estimate" if error.resolved else "final upper bound"
    series.append(Series(label, [end], [error.estimate], [error.low], [error.high]))
    for label, level in (("best constant", error.constant), ("best affine fit", error.affine)):
        series.append(Series(label, [0, end], [level, level], style="guide"))
    return Plot(
        f"Error while training on {solution.record.problem}",
        "seconds",
        "RMS error",
        tuple(series),
        log="y",
    )


def slice_plot(solution: Solution, problem: Kolmogorov) -> Plot:
    """Through the centre of the box, along the first inputs and the diagonal."""
    names, along = solution.box.names, torch.linspace(0, 1, SLICE_POINTS, dtype=torch.float64)
    moving = {f"along {name}": [i] for i, name in enumerate(names[: 4 if len(names) <= 4 else 2])}
    if len(names) > 1:
        moving["along the diagonal"] = list(range(len(names)))
    series = []
    for label, columns in moving.items():
        fractions = torch.full((SLICE_POINTS, len(names)), 0.5, dtype=torch.float64)
        fractions[:, columns] = along[:, None]
        points = solution.box.at(fractions)
        x = along if len(names) > 1 else points[:, 0]
        if problem.oracle is not None:
            series.append(Series(f"{label}, exact", x[::10], problem.oracle(points[::10])))
        series.append(Series(f"{label}, learned", x, solution(points), style="line"))
    x_label = "position in the range, from low to high" if len(names) > 1 else names[0]
    return Plot(
        f"Slices through u for {solution.record.problem}", x_label, "u", tuple(series), log=""
    )
