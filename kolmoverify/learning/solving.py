"""`solve`: learn u on a box, within a budget or to a target error."""

import dataclasses
import itertools
import time
import warnings
from collections.abc import Sequence
from typing import Any

from kolmoverify import arguments, progress
from kolmoverify.errors import InputError, NotReachedWarning, TrainingError
from kolmoverify.learning.checkpoints import Call, Checkpoints, open_checkpoints
from kolmoverify.learning.default import DefaultRecipe
from kolmoverify.learning.error import require_room_for_the_estimate
from kolmoverify.learning.labels import Labels, NotFinite
from kolmoverify.learning.pilot import Plan, make_plan
from kolmoverify.learning.record import FINISHED, INTERRUPTED, NOT_REACHED
from kolmoverify.learning.solution import Solution
from kolmoverify.learning.thesis import Thesis, ThesisRecipe
from kolmoverify.learning.training import Budget, Recipe, Run
from kolmoverify.problems import BUILT_IN_PDES, Kolmogorov
from kolmoverify.runtime import Runtime

RECIPES = ("default", "thesis", "thesis-single-level")
DEFAULT_SECONDS, SECONDS_FOR_A_TARGET = 30.0, 600.0
FIRST_TRY_STEPS, MOST_GROWTH = 400, 8
SEED_BITS = 31


def solve(
    problem: Kolmogorov | str,
    *,
    seconds: float | None = None,
    steps: int | None = None,
    error: float | None = None,
    seed: int | None = None,
    scheme: Any = None,
    levels: Sequence[int] | None = None,
    recipe: str | Thesis = "default",
    checkpoint: Any = None,
    device: Any = "cpu",
) -> Solution:
    """Train a network for u, and estimate its error.

    Args:
        seconds: a time budget for everything, the error estimate included. The default is 30.
        steps: a number of training steps instead. With a seed, it makes the result repeatable.
        error: a target for the upper end of the RMS error. Ever longer runs are made until it is
            met, within `seconds` (default 600) and `steps`.
        scheme: makes the labels. By default it is the problem's exact sampler, or else Euler.
        levels: the levels' step counts, each dividing the next. By default a pilot picks them.
        recipe: "default", "thesis", "thesis-single-level", or a `Thesis` with other settings.
        checkpoint: a file that is kept up to date. If it exists, the run resumes from it.

    Ctrl-C returns the solution so far, with a warning. A non-finite label or loss raises
    `TrainingError`, whose `solution` is the last good state.
    """
    started = time.perf_counter()
    if not isinstance(problem, Kolmogorov):
        problem = BUILT_IN_PDES[arguments.choice("problem", problem, BUILT_IN_PDES)]()
    seconds = None if seconds is None else arguments.positive("seconds", seconds)
    steps = None if steps is None else arguments.count("steps", steps)
    error = None if error is None else arguments.positive("error", error)
    if seconds is None and steps is None:
        seconds = SECONDS_FOR_A_TARGET if error else DEFAULT_SECONDS
    seed = None if seed is None else arguments.count("seed", seed, least=0, most=2**32 - 3)
    levels = _checked_levels(levels)
    settings = _thesis_settings(recipe, problem, levels)
    name = "thesis" if isinstance(recipe, Thesis) else recipe
    scheme = "euler" if scheme is None and (settings or levels) else scheme
    runtime = Runtime.of(device)
    require_room_for_the_estimate(len(problem.box.names), runtime.device)
    with open_checkpoints(checkpoint, runtime) as checkpoints:
        seed = runtime.seed(checkpoints.seed if seed is None else seed, SEED_BITS)
        labels = Labels(problem, scheme, seed, runtime, antithetic=settings is None)
        call = Call(problem, seed, seconds, steps, error, levels, scheme, settings)
        checkpoints.belong_to(call)
        best, last = _train(labels, call, name, checkpoints, started)
    return _with_outcome(best, last, error)


def _train(
    labels: Labels, call: Call, name: str, checkpoints: Checkpoints, started: float
) -> tuple[Solution, Solution]:
    """The best solution and the last one."""
    problem, error, settings = call.problem, call.error, call.thesis

    def plan(budget: Budget) -> Plan:
        if checkpoints.resumed and checkpoints.resumed.plan:
            return Plan(**checkpoints.resumed.plan)
        about = call._replace(problem=None, scheme=labels.scheme_name)  # type: ignore[arg-type]
        return labels.ranks.gather(make_plan(labels, budget.work, call.levels), about)[0]

    def run(budget: Budget, spent: float, began: float) -> Solution:
        try:
            made: Recipe = (
                ThesisRecipe(labels, settings) if settings else DefaultRecipe(labels, plan(budget))
            )
        except NotFinite as cause:
            raise TrainingError(f"training could not start: {cause}.", None) from None
        with progress.task(f"Training on {problem.name}") as show:
            return Run(labels, made, budget, checkpoints, began, spent).train(name, show)

    limit = Budget(call.seconds, call.steps)
    budget = _next_try(limit, FIRST_TRY_STEPS, 0.0, 0.0) if error else limit
    spent = 0.0
    if stage := checkpoints.resumed:
        budget, spent = Budget(stage.seconds, stage.steps), stage.spent
    best = solution = run(budget, spent, started)
    while error and best.error.high > error and solution.record.status == FINISHED:
        spent = solution.record.seconds
        took = spent - solution.record.history[0]["seconds"]
        growth = min(MOST_GROWTH, max(2.0, 1.5 * (solution.error.high / error) ** 2))
        at_limit = budget.steps in (None, limit.steps) or (
            limit.seconds and spent + took > limit.seconds
        )
        if at_limit:
            break
        budget = _next_try(limit, int(growth * solution.record.steps), spent, growth * took)
        solution = run(budget, spent, time.perf_counter())
        best = min(best, solution, key=lambda each: each.error.high)
    return best, solution


def _next_try(limit: Budget, steps: int, spent: float, expected: float) -> Budget:
    """A step count while time allows, and at last all the time that is left."""
    left = None if limit.seconds is None else limit.seconds - spent
    if left is not None and left < max(1.5 * expected, 5.0):
        return Budget(left, limit.steps)
    return Budget(None, min(steps, limit.steps or steps))


def _with_outcome(best: Solution, last: Solution, target: float | None) -> Solution:
    status = last.record.status
    if status == INTERRUPTED:
        warnings.warn(
            f"Training was interrupted, with error {best.error}.", NotReachedWarning, stacklevel=3
        )
    elif target and best.error.high > target:
        status = NOT_REACHED
        message = (
            f"error={target:g} was not reached: the error is {best.error}. Allow more seconds or "
            "steps."
        )
        warnings.warn(message, NotReachedWarning, stacklevel=3)
    best.record = dataclasses.replace(best.record, status=status, seconds=last.record.seconds)
    return best


def _checked_levels(levels: Any) -> list[int] | None:
    if levels is None:
        return None
    counts = (
        [arguments.count("levels", n, most=2**20) for n in levels]
        if hasattr(levels, "__len__")
        else []
    )
    if not counts or any(
        fine <= coarse or fine % coarse for coarse, fine in itertools.pairwise(counts)
    ):
        raise InputError(f"levels={levels!r}: pass rising step counts, each dividing the next.")
    return counts


def _thesis_settings(recipe: Any, problem: Kolmogorov, levels: list[int] | None) -> Thesis | None:
    if recipe == "default":
        return None
    if levels:
        raise InputError(f"levels={levels} goes with the default recipe: use Thesis(steps=...).")
    if isinstance(recipe, Thesis):
        if len(_checked_levels(recipe.steps) or ()) != len(recipe.batches):
            raise InputError(
                f"batches={recipe.batches}: give one for each of steps={recipe.steps}."
            )
        return recipe
    settings = Thesis.for_inputs(len(problem.box.names))
    return (
        settings
        if arguments.choice("recipe", recipe, RECIPES) == "thesis"
        else settings.single_level()
    )
