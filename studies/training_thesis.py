"""The thesis' recipe at full size, beside its published table and our default."""

import statistics

import typer
from recording import table, write

import kolmoverify as kv

METRICS = {
    "mse": "MSE",
    "msre": "MSRE",
    "relative_l1": "Relative L1",
    "mean_relative": "Mean relative",
    "max_relative": "Max relative",
}
# Berner (2018), Tables 5.1 to 5.3, on a V100: (recipe, steps, seconds, MSE, MSRE, relative L1).
PUBLISHED = {
    "toy": [
        ("thesis", 150, 17, 0.290, "", 0.132),
        ("thesis", 450, 50, 0.015, "", 0.030),
        ("thesis", 900, 99, 0.006, "", 0.017),
        ("thesis-single-level", 900, 55, 0.042, "", 0.048),
        ("thesis-single-level", 1500, 92, 0.041, "", 0.046),
    ],
    "rainbow": [
        ("thesis", 1000, 125, 0.035, 0.0036, 0.048),
        ("thesis", 6000, 745, 0.007, 0.0008, 0.022),
        ("thesis-single-level", 15000, 989, 0.009, 0.0010, 0.025),
    ],
}
FULL_SIZE = {
    "toy": {"thesis": 900, "thesis-single-level": 900},
    "rainbow": {"thesis": 8000, "thesis-single-level": 15000},
}
DEFAULT_SECONDS = {"toy": 10, "rainbow": 20}


def rows_of(
    problem: str, recipe: str, seeds: int, every: int, **options: object
) -> list[dict[str, object]]:
    histories = [
        kv.solve(problem, recipe=recipe, scheme="euler", seed=s, **options).record.history
        for s in range(seeds)
    ]
    # Counted from the end, so that the final record is among them.
    moments = list(zip(*(history[::-every] for history in histories), strict=False))[::-1]
    columns = {"step": "Steps", "seconds": "Seconds"} | METRICS
    return [
        {"Recipe": recipe}
        | {
            label: f"{statistics.median(r[key] for r in records):.4g}"
            for key, label in columns.items()
        }
        for records in moments
    ]


def main(problem: str, seeds: int = 5, seconds: float | None = None, device: str = "cpu") -> None:
    """With SECONDS, only the multilevel recipe runs, and stops then."""
    rows = []
    for recipe, steps in FULL_SIZE[problem].items():
        if seconds is None or recipe == "thesis":
            rows += rows_of(problem, recipe, seeds, 4, steps=steps, seconds=seconds, device=device)
    rows += rows_of(
        problem, "default", seeds, 1000, seconds=DEFAULT_SECONDS[problem], device=device
    )
    columns = ("Recipe", "Steps", "Seconds", "MSE", "MSRE", "Relative L1")
    body = [
        f"## Measured\n\nEuler labels; the median over {seeds} seed{'s' * (seeds > 1)}, at 256 "
        "points.",
        table(rows),
        "## Published\n\nBerner (2018), Tables 5.1 to 5.3: the mean of 5 runs on a V100.",
        table([dict(zip(columns, row, strict=True)) for row in PUBLISHED[problem]]),
    ]
    limit = f" --seconds {seconds:g}" if seconds else ""
    command = (
        f"python studies/training_thesis.py {problem} --seeds {seeds}{limit} --device {device}"
    )
    write(
        f"training/thesis-{problem}-{device}.md",
        f"The thesis' recipe on {problem}",
        command,
        body,
        device,
    )


if __name__ == "__main__":
    typer.run(main)
