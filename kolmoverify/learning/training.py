"""The training loop that every recipe runs in: budget, history, checkpoints and interruption."""

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from kolmoverify.errors import TrainingError, WriteError
from kolmoverify.learning.budget import ERROR_SHARE, FIT_SHARE, GRACE_SECONDS, Clock
from kolmoverify.learning.checkpoints import Checkpoints
from kolmoverify.learning.error import Error
from kolmoverify.learning.focus import Focus
from kolmoverify.learning.labels import Labels, NotFinite
from kolmoverify.learning.measuring import Measurement
from kolmoverify.learning.metrics import metrics
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.plan import Plan
from kolmoverify.learning.record import (
    ERROR_UNKNOWN,
    FAILED,
    FINISHED,
    INTERRUPTED,
    NO_BETTER,
    Position,
    Stage,
    Training,
)
from kolmoverify.learning.solution import Solution

RECORDS, SCORED_POINTS = 24, 256
CHECKPOINT_SECONDS = 10.0
CHECKED_STEPS = 32  # losses are read this many at a time, so that a GPU need not wait for the host


class Recipe(Protocol):
    """A solution is `centre` + `spread` times the sum of its networks."""

    plan: Plan
    centre: float
    spread: float
    focus: Focus

    @property
    def description(self) -> dict[str, Any]: ...

    @property
    def state(self) -> dict[str, Tensor]:
        """The live tensors."""

    def restore(self, fill: Callable[[dict[str, Tensor]], Position]) -> Position:
        """Have `fill` overwrite the state, and pass on what it returns."""

    def step(self, number: int, progress: float) -> Tensor | None:
        """Returns the loss if there is one, unread. It may be followed by an estimate of the
        first level's mean squared error, over the squared spread."""

    def pause(self) -> None:
        """End all work in the background."""

    def explain(self, number: int) -> None:
        """Raise `NotFinite` with the reason why this step's loss is not finite."""

    def networks(self, *, final: bool) -> Sequence[Perceptron]: ...


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C waits for the end of the step, when the state is whole. A second one does not."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def on_interrupt(*_: Any) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, before or signal.SIG_DFL)


class Trainer:
    """One recipe on one clock's budget. `spent` is the seconds of any runs before it."""

    def __init__(
        self, labels: Labels, recipe: Recipe, clock: Clock, checkpoints: Checkpoints, spent: float
    ) -> None:
        self.labels, self.recipe, self._clock = labels, recipe, clock
        self._checkpoints, self._spent = checkpoints, spent
        self.position = recipe.restore(checkpoints.restore)
        if self.position.seconds:
            clock.set(self.position.seconds)
        self.elapsed, self._interrupted, self._asked = 0.0, False, threading.Event()
        self._unread: dict[int, Tensor] = {}  # by the step
        self._estimates: list[float] = []
        self._good_state = {name: tensor.detach().clone() for name, tensor in recipe.state.items()}
        self._good_position = replace(self.position)
        self._scored = self._true = None
        if (oracle := labels.problem.oracle) is not None:
            points = labels.box.sample(SCORED_POINTS, seed=1)
            self._scored = points.to(labels.device)
            self._true = torch.as_tensor(oracle(points)).to(self._scored)

    def train(self, name: str, show: Callable[[float], None]) -> Solution:
        try:
            with _deferred_interrupt() as self._asked:
                self._fit(show)
                self._save()
                solution, fitted = self._solution(final=not self._interrupted), self._tick()
                self._record(solution)
                solution.error, status = self._measure(solution, show)
        except NotFinite as cause:
            failed_at = self.position.step
            self.position = self.recipe.restore(self._go_back)
            self._save()
            solution = self._unfinished(name, "the labels or the loss were not finite")
            raise TrainingError(
                f"training stopped at step {failed_at}: {cause}.", solution
            ) from None
        except WriteError as cause:
            solution = self._unfinished(name, "training stopped before it was measured")
            message = f"training stopped at step {self.position.step}: {cause}"
            raise TrainingError(message, solution) from cause
        status = INTERRUPTED if self._interrupted else status
        solution.record = self._training(name, status, fitted)
        return solution

    def _unfinished(self, name: str, reason: str) -> Solution:
        solution = self._solution(final=False)
        solution.error = Error.unknown(reason)
        solution.record = self._training(name, FAILED, self.elapsed)
        return solution

    def _tick(self) -> float:
        """Read the clock and any Ctrl-C. All ranks take the latest, and so decide alike."""
        own = [self._clock.elapsed, float(self._asked.is_set())]
        self.elapsed, interrupted = self.labels.ranks.largest(own)
        self._interrupted = bool(interrupted)
        return self.elapsed

    def _fit(self, show: Callable[[float], None]) -> None:
        position, budget = self.position, self._clock.budget
        first_second, first_progress, saved = self._tick(), position.progress, self.elapsed
        with contextlib.ExitStack() as ending:
            ending.callback(self.recipe.pause)
            while position.progress < 1 and not self._interrupted:
                records = position.progress >= len(position.history) / RECORDS
                saves = self.elapsed - saved >= CHECKPOINT_SECONDS
                if records or saves or len(self._unread) >= CHECKED_STEPS:
                    self._check_the_losses()
                if records:
                    self._record(None if self._true is None else self._solution(final=False))
                if saves:
                    self._save()
                    saved = self.elapsed
                if (report := self.recipe.step(position.step, position.progress)) is not None:
                    self._unread[position.step] = report
                position.step += 1
                self._tick()
                shares = [position.step / budget.steps] if budget.steps else []
                if budget.seconds:
                    # The pilot and the compiling come out of the fit's share.
                    left = FIT_SHARE * budget.seconds - first_second
                    share = (self.elapsed - first_second) / left if left > 0 else 1.0
                    shares.append(first_progress + (1 - first_progress) * share)
                position.progress = min(1.0, max(shares))
                show(FIT_SHARE * position.progress)
            self._check_the_losses()

    def _check_the_losses(self) -> None:
        """If all since the last check are finite, this is the new last good state."""
        unread, self._unread = self._unread, {}
        rows = torch.stack(list(unread.values())).tolist() if unread else []
        for step, (loss, *estimate) in zip(unread, rows, strict=True):
            if not math.isfinite(loss):
                self.position.step = step
                self.recipe.pause()
                self.recipe.explain(step)
            self._estimates += estimate
        for name, tensor in self.recipe.state.items():
            self._good_state[name].copy_(tensor.detach())
        self._good_position = replace(self.position)

    def _go_back(self, state: dict[str, Tensor]) -> Position:
        for name, tensor in state.items():
            tensor.detach().copy_(self._good_state[name])
        return self._good_position

    def _measure(self, solution: Solution, show: Callable[[float], None]) -> tuple[Error, str]:
        """The error, and the status that it calls for."""
        plan, clock, began = self.recipe.plan, self._clock, self.elapsed
        if plan.check.doubt:
            return Error.unknown(plan.check.doubt), ERROR_UNKNOWN
        measurement = Measurement(
            self.labels, plan, solution, self.recipe.focus, lambda: clock.is_nearly_over
        )
        # The share of the budget, or what is left of it after a late start.
        seconds, done = min(ERROR_SHARE * clock.limit, max(clock.limit - began, 1e-9)), 0.0
        while not measurement.tally.is_complete or (done < 1 and not self._interrupted):
            if self._tick() > clock.limit + GRACE_SECONDS:
                return Error.unknown("no time was left for it: allow more seconds"), ERROR_UNKNOWN
            measurement.refine(done)
            done = (self._tick() - began) / seconds
            if clock.budget.steps:
                done = max(done, measurement.share_done)
            show(FIT_SHARE + (1 - FIT_SHARE) * min(1.0, done))
        error = self.labels.ranks.on_first(measurement.error)
        if math.isinf(error.high):
            return error, ERROR_UNKNOWN
        is_better = self.labels.ranks.on_first(measurement.beats_a_constant)
        return error, FINISHED if is_better else NO_BETTER

    def _solution(self, *, final: bool) -> Solution:
        recipe = self.recipe
        # Each rank has its own batch statistics, and unlike machines round differently.
        self.labels.ranks.copy_from(0, recipe.state.values())
        return Solution(self.labels.box, recipe.networks(final=final), recipe.centre, recipe.spread)

    def _record(self, solution: Solution | None) -> None:
        row = {"step": self.position.step, "seconds": self._spent + self.elapsed}
        if recent := self._estimates[len(self._estimates) // 2 :]:
            spread = self.recipe.spread  # whose square may overflow, where ** would raise
            row["first_level_mse"] = sum(recent) / len(recent) * spread * spread
        if solution is not None and self._scored is not None and self._true is not None:
            row |= metrics(solution.unchecked(self._scored, torch.float32), self._true)
        self.position.history.append(row)
        self._estimates.clear()

    def _save(self) -> None:
        self.position.seconds, budget = self.elapsed, self._clock.budget
        plan = self.recipe.plan.header()
        stage = Stage(plan, budget.seconds, budget.steps, self._spent, self.position)
        self._checkpoints.save(stage, self.recipe.state)

    def _training(self, name: str, status: str, fitted: float) -> Training:
        labels, position, details = self.labels, self.position, dict(self.recipe.description)
        if self.recipe.plan.sampling.tilt is not None:
            details["rare outcomes"] = "weighted"
        if labels.ranks.count > 1:
            details["ranks"] = labels.ranks.count
        return Training(
            problem=labels.problem.name,
            recipe=name,
            scheme=labels.scheme_name,
            seed=labels.seed,
            status=status,
            levels=list(self.recipe.plan.steps),
            steps=position.step,
            seconds=self._spent + self._tick(),
            error_seconds=self.elapsed - fitted,
            details=details,
            history=position.history,
        )
