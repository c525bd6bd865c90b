"""`solve`: learn u on a box, within a budget or to a target error."""

import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from kolmoverify import arguments, progress
from kolmoverify.errors import InputError, NotReachedWarning, TrainingError
from kolmoverify.learning.budget import Budget, Clock, Stamp
from kolmoverify.learning.checkpoints import Call, Checkpoints, open_checkpoints
from kolmoverify.learning.default import DefaultRecipe
from kolmoverify.learning.labels import Labels, NotFinite
from kolmoverify.learning.pilot import Pilot
from kolmoverify.learning.plan import Plan
from kolmoverify.learning.record import (
    ERROR_UNKNOWN,
    FINISHED,
    INTERRUPTED,
    NO_BETTER,
    NOT_REACHED,
)
from kolmoverify.learning.sizing import require_room
from kolmoverify.learning.solution import Solution
from kolmoverify.learning.soundness import require_a_sound_payoff, require_each_paths_time
from kolmoverify.learning.thesis import Thesis, ThesisRecipe
from kolmoverify.learning.threads import one_torch_thread
from kolmoverify.learning.training import Recipe, Trainer
from kolmoverify.problems import BUILT_IN_PDES, Kolmogorov
from kolmoverify.runtime import Runtime

RECIPES = ("default", "thesis", "thesis-single-level")
DEFAULT_SECONDS, SECONDS_FOR_A_TARGET = 30.0, 600.0
FIRST_TRY_STEPS, LEAST_GROWTH, MOST_GROWTH = 400, 2, 8
MARGIN = 1.5  # on the steps and the seconds that the next try is expected to need
LEAST_TRY_SECONDS = 5.0
SEED_BITS = 31
# Compiling takes a few milliseconds per coordinate, and may have a tenth of a time budget.
QUICK_DIM, DIM_PER_SECOND = 128, 25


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
        seed: by default a new one is drawn, or a checkpoint's taken. `record.seed` has it.
        scheme: makes the labels. By default it is the problem's exact sampler, or else Euler.
        levels: the levels' step counts, each dividing the next. By default a pilot picks them.
        recipe: "default", "thesis", "thesis-single-level", or a `Thesis` with other settings.
        checkpoint: a file that is kept up to date. If it exists, the run resumes from it.

    A run that is interrupted, misses its target, cannot tell its error or ends no better than a
    constant gives a `NotReachedWarning`, and `record.status` says which. A label or loss that is
    not finite raises `TrainingError`, whose `solution` is the last good state.
    """
    started = Stamp.now()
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
    # Compiled from the start, a resumed run repeats the unbroken one to the bit.
    is_quick = problem.sde.dim <= max(QUICK_DIM, DIM_PER_SECOND * (seconds or math.inf))
    runtime = Runtime.of(device, compile=True if is_quick else None)
    require_room(len(problem.box.names), runtime.device)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # The thesis' networks are large enough to share among threads.
        one_torch_thread() if settings is None else contextlib.nullcontext(),
        open_checkpoints(checkpoint, runtime) as checkpoints,
    ):
        seed = runtime.seed(checkpoints.seed if seed is None else seed, SEED_BITS)
        labels = Labels(problem, scheme, seed, runtime, antithetic=settings is None)
        require_a_sound_payoff(labels)
        require_each_paths_time(labels)
        call = Call(problem, seed, seconds, steps, error, levels, scheme, settings)
        runtime.ranks.gather(None, call._replace(problem=None, scheme=labels.scheme_name))  # type: ignore[arg-type]
        checkpoints.belong_to(call)
        best, last = _train(labels, call, name, checkpoints, started)
    return _with_outcome(best, last, error)


def _train(
    labels: Labels, call: Call, name: str, checkpoints: Checkpoints, started: Stamp
) -> tuple[Solution, Solution]:
    """The best solution and the last one."""

    def run(clock: Clock, spent: float) -> Solution:
        stored = checkpoints.resumed.plan if checkpoints.resumed else {}
        try:
            plan = labels.on_first_rank(lambda: _plan(labels, call, clock, stored))
        except NotFinite as cause:
            raise TrainingError(f"training could not start: {cause}.", None) from None
        labels.sampling = plan.sampling
        recipe: Recipe = (
            ThesisRecipe(labels, call.thesis, plan)
            if call.thesis
            else DefaultRecipe(labels, plan, clock)
        )
        with progress.task(f"Training on {call.problem.name}") as show:
            return Trainer(labels, recipe, clock, checkpoints, spent).train(name, show)

    limit, target = Budget(call.seconds, call.steps), call.error
    budget = _next_try(limit, FIRST_TRY_STEPS, 0.0, 0.0) if target else limit
    spent = 0.0
    if stage := checkpoints.resumed:
        budget, spent = Budget(stage.seconds, stage.steps), stage.spent
    best = solution = run(Clock(budget, started.wall, started), spent)
    while target and best.error.high > target and solution.record.status != INTERRUPTED:
        spent = solution.record.seconds
        took = spent - solution.record.history[0]["seconds"]
        if budget.steps in (None, limit.steps) or spent + took > (limit.seconds or math.inf):
            break
        # The error falls like the square root of the steps.
        shortfall = min(MOST_GROWTH, solution.error.high / target)
        growth = min(MOST_GROWTH, max(LEAST_GROWTH, MARGIN * shortfall**2))
        budget = _next_try(limit, int(growth * solution.record.steps), spent, growth * took)
        solution = run(Clock(budget, time.perf_counter(), started), spent)
        best = min(best, solution, key=lambda each: each.error.high)
    return best, solution


def _plan(labels: Labels, call: Call, clock: Clock, stored: dict[str, Any]) -> Plan:
    """A checkpoint of format 1 holds only part of a plan. A pilot makes the rest."""
    with contextlib.suppress(KeyError):
        return Plan.from_header(stored)
    steps = call.thesis.steps if call.thesis else stored.get("steps", call.levels)
    made = Pilot(labels, clock, steps, gradients=call.thesis is None).plan()
    return Plan.from_header(made.header() | stored)


def _next_try(limit: Budget, steps: int, spent: float, expected: float) -> Budget:
    """A step count while time allows, and at last all the time that is left."""
    left = None if limit.seconds is None else limit.seconds - spent
    if left is not None and left < max(MARGIN * expected, LEAST_TRY_SECONDS):
        return Budget(left, limit.steps)
    return Budget(left, min(steps, limit.steps or steps))


def _with_outcome(best: Solution, last: Solution, target: float | None) -> Solution:
    error, status, message = best.error, FINISHED, ""
    if last.record.status == INTERRUPTED:
        status, message = INTERRUPTED, f"Training was interrupted, with error {error}."
    elif target and error.high > target:
        status = NOT_REACHED
        message = (
            f"error={target:g} was not reached: the error is {error}. Allow more seconds or steps."
        )
    elif best.record.status == ERROR_UNKNOWN:
        status, message = ERROR_UNKNOWN, f"The solution's error is {error}."
    elif best.record.status == NO_BETTER and not target:
        status = NO_BETTER
        message = (
            f"The solution is no better than a constant: its error is {error}. "
            f"{_remedy(best)} If u hardly varies over the box, kv.mlmc gives that constant."
        )
    if message:
        warnings.warn(message, NotReachedWarning, stacklevel=3)
    best.record = dataclasses.replace(best.record, status=status, seconds=last.record.seconds)
    return best


def _remedy(solution: Solution) -> str:
    error = solution.error
    if error.bias.high > error.regression.high:
        return "Allow more seconds or steps, or choose finer levels or a scheme of higher order."
    return 'Allow more seconds or steps. For a stiff equation, pass scheme="implicit-euler".'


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
