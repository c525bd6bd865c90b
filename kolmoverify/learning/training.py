"""The training loop that every recipe runs in: budget, history, checkpoints and interruption."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from kolmoverify.errors import TrainingError
from kolmoverify.learning.checkpoints import Checkpoints
from kolmoverify.learning.error import UNKNOWN, Error, error_tally, estimate_error
from kolmoverify.learning.labels import WORK_PER_SECOND, Labels, NotFinite
from kolmoverify.learning.metrics import metrics
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.record import FAILED, FINISHED, INTERRUPTED, Stage, Training
from kolmoverify.learning.solution import Solution
from kolmoverify.learning.tallies import ROUND_WORK

SECONDS_PER_STEP = 7e-3  # typical of the default recipe: it only sizes the pilot and the estimate
FIT_SHARE, ERROR_SHARE = 0.82, 0.16  # of a time budget
RECORDS, SCORED_POINTS = 24, 256
CHECKPOINT_SECONDS = 10.0


class Recipe(Protocol):
    """`state` holds the live tensors, so copying into them restores a checkpoint."""

    steps: Any
    plan: Any
    centre: float
    spread: float

    @property
    def description(self) -> dict[str, Any]: ...
    @property
    def state(self) -> dict[str, Tensor]: ...
    def step(self, number: int, progress: float) -> float | None: ...
    def networks(self, *, final: bool) -> Sequence[Perceptron]: ...


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first."""

    seconds: float | None = None
    steps: int | None = None

    @property
    def work(self) -> float:
        by_steps = math.inf if self.steps is None else self.steps * SECONDS_PER_STEP / FIT_SHARE
        return WORK_PER_SECOND * min(by_steps, self.seconds or math.inf)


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


class Run:
    """One recipe on one budget. `started` is when its pilot began, and `spent` the seconds of any
    runs before it."""

    def __init__(
        self,
        labels: Labels,
        recipe: Recipe,
        budget: Budget,
        checkpoints: Checkpoints,
        started: float,
        spent: float = 0.0,
    ) -> None:
        self.labels, self.recipe, self.budget = labels, recipe, budget
        self._checkpoints, self._spent = checkpoints, spent
        self.position = checkpoints.restore(recipe.state)
        resumed = self.position.seconds
        self._origin = time.perf_counter() - resumed if resumed else started
        self.elapsed, self._interrupted, self._asked = 0.0, False, threading.Event()
        self._estimates: list[float] = []
        oracle = labels.problem.oracle
        self._scored = labels.box.sample(SCORED_POINTS, seed=1).to(labels.device)
        self._true = (
            None if oracle is None else torch.as_tensor(oracle(self._scored.cpu())).to(self._scored)
        )

    def _tick(self) -> float:
        """Read the clock and any Ctrl-C. All ranks take the latest, and so decide alike."""
        own = [time.perf_counter() - self._origin, float(self._asked.is_set())]
        self.elapsed, interrupted = self.labels.ranks.largest(own)
        self._interrupted = bool(interrupted)
        return self.elapsed

    def train(self, name: str, show: Callable[[float], None]) -> Solution:
        try:
            with _deferred_interrupt() as self._asked:
                self._fit(show)
                self._save()
                solution, fitted = self._solution(final=not self._interrupted), self._tick()
                self._record(solution)
                solution.error = self._estimate_error(solution, show)
        except NotFinite as cause:
            self._save()
            solution = self._solution(final=False)
            solution.error = UNKNOWN
            solution.record = self._training(name, FAILED, self.elapsed)
            raise TrainingError(
                f"training stopped at step {self.position.step}: {cause}.", solution
            ) from None
        solution.record = self._training(
            name, INTERRUPTED if self._interrupted else FINISHED, fitted
        )
        return solution

    def _fit(self, show: Callable[[float], None]) -> None:
        position, (seconds, steps) = self.position, (self.budget.seconds, self.budget.steps)
        first_second, first_progress, saved = self._tick(), position.progress, self.elapsed
        while position.progress < 1 and not self._interrupted:
            if position.progress >= len(position.history) / RECORDS:
                self._record(self._solution(final=False))
            if self.elapsed - saved >= CHECKPOINT_SECONDS:
                self._save()
                saved = self.elapsed
            estimate = self.recipe.step(position.step, position.progress)
            self._estimates += [] if estimate is None else [estimate]
            position.step += 1
            self._tick()
            shares = [position.step / steps] if steps else []
            if seconds:
                # The pilot and the compiling come out of the fit's share.
                share = (self.elapsed - first_second) / max(
                    FIT_SHARE * seconds - first_second, 1e-9
                )
                shares.append(first_progress + (1 - first_progress) * share)
            position.progress = max(shares)
            show(FIT_SHARE * min(1.0, position.progress))

    def _estimate_error(self, solution: Solution, show: Callable[[float], None]) -> Error:
        tally, began = error_tally(self.labels, self.recipe.steps), self.elapsed
        work = ERROR_SHARE * self.budget.work
        per_round, done = min(ROUND_WORK, work / 4 / len(tally.levels)), 0.0
        while not tally.is_complete or (done < 1 and not self._interrupted):
            tally.refine(per_round)
            seconds = ERROR_SHARE * (self.budget.seconds or math.inf)
            done = max(
                (self._tick() - began) / seconds, tally.work / work * bool(self.budget.steps)
            )
            show(FIT_SHARE + (1 - FIT_SHARE) * min(1.0, done))
        return self.labels.ranks.on_first(lambda: estimate_error(solution.unchecked, tally))

    def _solution(self, *, final: bool) -> Solution:
        recipe = self.recipe
        # Each rank has its own batch statistics, and unlike machines round differently.
        self.labels.ranks.copy_from(0, recipe.state.values())
        return Solution(self.labels.box, recipe.networks(final=final), recipe.centre, recipe.spread)

    def _record(self, solution: Solution) -> None:
        row = {"step": self.position.step, "seconds": self._spent + self.elapsed}
        if recent := self._estimates[len(self._estimates) // 2 :]:
            row["first_level_mse"] = sum(recent) / len(recent)
        if self._true is not None:
            row |= metrics(solution.unchecked(self._scored), self._true)
        self.position.history.append(row)
        self._estimates.clear()

    def _save(self) -> None:
        self.position.seconds = self.elapsed
        plan, budget = asdict(self.recipe.plan) if self.recipe.plan else {}, self.budget
        stage = Stage(plan, budget.seconds, budget.steps, self._spent, self.position)
        self._checkpoints.save(stage, self.recipe.state)

    def _training(self, name: str, status: str, fitted: float) -> Training:
        labels, position = self.labels, self.position
        return Training(
            problem=labels.problem.name,
            recipe=name,
            scheme=labels.scheme_name,
            seed=labels.seed,
            status=status,
            levels=list(self.recipe.steps),
            steps=position.step,
            seconds=self._spent + self._tick(),
            error_seconds=self.elapsed - fitted,
            details=self.recipe.description
            | ({"ranks": self.labels.ranks.count} if self.labels.ranks.count > 1 else {}),
            history=position.history,
        )
