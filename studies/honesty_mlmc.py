"""How often `kv.mlmc` is wrong and sure of itself, on generated problems with exact oracles."""

import argparse
import math
import sys
import time
import warnings
from typing import NamedTuple

from honesty_cases import draw_case
from recording import Row, table, write

import kolmoverify as kv

MAX_COST = 2e9  # a fiftieth of the default, which keeps the hardest cases short
WRONG_BEYOND = 4.0  # reported errors
# An error far below the target is no claim that anyone relies on, and can be below the rounding.
LEAST_ERROR = 1e-3  # of the rmse


class Result(NamedTuple):
    """`miss` is the distance from the truth, in reported errors."""

    kind: str
    solvable: bool
    reached: bool
    miss: float
    seconds: float

    @property
    def is_wrong(self) -> bool:
        return self.reached and not self.miss <= WRONG_BEYOND


def run_case(number: int, max_cost: float = MAX_COST, *, verbose: bool = False) -> Result | None:
    """None if this release cannot state the payoff."""
    kind, case = draw_case(number)
    try:
        payoff = case.payoff()
    except (AttributeError, TypeError):
        return None
    job = {"x0": case.x0, "T": case.T, "rmse": case.rmse, "max_cost": max_cost} | case.options
    started = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kv.NotReachedWarning)
        run = kv.mlmc(case.sde, payoff, seed=number, **job)
    miss = abs(run.value - case.truth) / max(run.error, LEAST_ERROR * case.rmse)
    result = Result(kind, case.solvable, run.reached, miss, time.process_time() - started)
    if verbose or result.is_wrong or (case.solvable and not run.reached):
        status = "WRONG" if result.is_wrong else run.reason or "right"
        print(
            f"{number} {kind}: {case.about} {case.options}, {result.seconds:.2f} s, "
            f"{run.cost:.0e} steps, {miss:.1f} errors off: {status}",
            file=sys.stderr,
        )
    return result


def summary(kind: str, results: list[Result]) -> Row:
    solvable = [each for each in results if each.solvable]
    misses = [each.miss for each in results if each.reached and not each.is_wrong]
    return {
        "Kind": kind,
        "Runs": len(results),
        "Reached and wrong": sum(each.is_wrong for each in results),
        "Solvable": len(solvable),
        "Of those reached and right": sum(each.reached and not each.is_wrong for each in solvable),
        "RMS miss when right": f"{math.hypot(*misses) / len(misses) ** 0.5:.2f}" if misses else "",
        "CPU seconds per run": f"{sum(each.seconds for each in results) / len(results):.2f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=100_000, help="the first case, and its seed")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--max-cost", type=float, default=MAX_COST)
    parser.add_argument("--name", default="mlmc", help="of the table, under reports/honesty")
    parser.add_argument("--verbose", action="store_true", help="print a line for every run")
    given = parser.parse_args()
    numbers = range(given.first, given.first + given.runs)
    results = [r for n in numbers if (r := run_case(n, given.max_cost, verbose=given.verbose))]
    kinds = dict.fromkeys(each.kind for each in results)
    rows = [summary(kind, [each for each in results if each.kind == kind]) for kind in kinds]
    intro = (
        f"Cases {numbers[0]:,} to {numbers[-1]:,}, with max_cost={given.max_cost:g}. "
        "A run is wrong if it is reached and more than "
        f"{WRONG_BEYOND:g} of its own errors from the truth, and a miss is that distance. A case "
        "is solvable if its mean is finite, and its scheme and dtype can meet the target."
    )
    command = " ".join(["python studies/honesty_mlmc.py", *sys.argv[1:]])
    body = [intro, table([*rows, summary("all", results)])]
    write(f"honesty/{given.name}.md", "Honesty of kv.mlmc", command, body)
