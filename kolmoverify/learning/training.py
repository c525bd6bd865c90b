"""The training loop that every recipe runs in: budget, history, checkpoints and interruption."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kolmoverify.errors import InputError, TrainingError
from kolmoverify.learning import storage
from kolmoverify.learning.error import UNKNOWN, Error, error_tally, estimate_error
from kolmoverify.learning.labels import WORK_PER_SECOND, Labels, Level, NotFinite, Stream
from kolmoverify.learning.metrics import metrics
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.solution import FAILED, FINISHED, INTERRUPTED, Solution, Training
from kolmoverify.learning.tallies import ROUND_WORK

SECONDS_PER_STEP = 7e-3  # typical of the default recipe: it only sizes the pilot and the estimate
FIT_SHARE, ERROR_SHARE = 0.82, 0.16  # of a time budget
RECORDS, SCORED_POINTS = 24, 256
CHECKPOINT_SECONDS = 10.0


class Recipe(Protocol):
    """`state` holds the live tensors, so copying into them restores a checkpoint."""

    steps: Any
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


@dataclass
class Position:
    """How far a run has come. `progress` goes from 0 to 1."""

    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


class Checkpoints:
    """`identity` says which run a checkpoint belongs to."""

    def __init__(self, path: Any, identity: dict[str, Any], labels: Labels) -> None:
        self.path = None if path is None else Path(path)
        self.identity, self.found, self._tensors = identity, {}, {}  # type: ignore[var-annotated]
        if self.path is None:
            return
        # Two problems with the same name and box differ in their labels.
        points = labels.box.sample(8).to(labels.device)
        self._probe = labels.values(points, Level(16), 2, Stream.PILOT, 0).cpu()
        if self.path.exists():
            self.found, self._tensors = storage.read(self.path, "checkpoint")
            changed = [k for k, value in identity.items() if self.found["identity"].get(k) != value]
            if changed or not torch.allclose(
                self._tensors["probe"], self._probe, atol=0, equal_nan=True
            ):
                raise InputError(
                    f"{self.path} is the checkpoint of a run with another "
                    f"{' and '.join(changed) or 'problem'}: "
                    "repeat that run's call to resume it, or delete the file."
                )

    def restore(self, recipe: Recipe) -> Position:
        if not self.found:
            return Position()
        with torch.no_grad():
            for name, tensor in recipe.state.items():
                tensor.copy_(self._tensors[name])
        position, self.found, self._tensors = Position(**self.found["position"]), {}, {}
        return position

    def save(self, recipe: Recipe, position: Position, budget: Budget, spent: float) -> None:
        if self.path is not None:
            header = {
                "identity": self.identity,
                "position": asdict(position),
                "budget": asdict(budget),
                "spent": spent,
            }
            storage.write(self.path, "checkpoint", header, recipe.state | {"probe": self._probe})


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
        self.position = checkpoints.restore(recipe)
        resumed = self.position.seconds
        self._origin = time.perf_counter() - resumed if resumed else started
        self._estimates: list[float] = []
        oracle = labels.problem.oracle
        self._scored = labels.box.sample(SCORED_POINTS, seed=1).to(labels.device)
        self._true = (
            None if oracle is None else torch.as_tensor(oracle(self._scored.cpu())).to(self._scored)
        )

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._origin

    def train(self, name: str, show: Callable[[float], None]) -> Solution:
        try:
            with _deferred_interrupt() as interrupt:
                self._fit(interrupt, show)
                self._save()
                solution, fitted = self._solution(final=not interrupt.is_set()), self.elapsed
                self._record(solution)
                solution.error = self._estimate_error(solution, interrupt, show)
        except NotFinite as cause:
            self._save()
            solution = self._solution(final=False)
            solution.error = UNKNOWN
            solution.record = self._training(name, FAILED, self.elapsed)
            raise TrainingError(
                f"training stopped at step {self.position.step}: {cause}.", solution
            ) from None
        solution.record = self._training(
            name, INTERRUPTED if interrupt.is_set() else FINISHED, fitted
        )
        return solution

    def _fit(self, interrupt: threading.Event, show: Callable[[float], None]) -> None:
        position, (seconds, steps) = self.position, (self.budget.seconds, self.budget.steps)
        first_second, first_progress, saved = self.elapsed, position.progress, self.elapsed
        while position.progress < 1 and not interrupt.is_set():
            if position.progress >= len(position.history) / RECORDS:
                self._record(self._solution(final=False))
            if self.elapsed - saved >= CHECKPOINT_SECONDS:
                self._save()
                saved = self.elapsed
            estimate = self.recipe.step(position.step, position.progress)
            self._estimates += [] if estimate is None else [estimate]
            position.step += 1
            shares = [position.step / steps] if steps else []
            if seconds:
                # The pilot and the compiling come out of the fit's share.
                share = (self.elapsed - first_second) / max(
                    FIT_SHARE * seconds - first_second, 1e-9
                )
                shares.append(first_progress + (1 - first_progress) * share)
            position.progress = max(shares)
            show(FIT_SHARE * min(1.0, position.progress))

    def _estimate_error(
        self, solution: Solution, interrupt: threading.Event, show: Callable[[float], None]
    ) -> Error:
        tally, began = error_tally(self.labels, self.recipe.steps), self.elapsed
        work = ERROR_SHARE * self.budget.work
        per_round, done = min(ROUND_WORK, work / 4 / len(tally.levels)), 0.0
        while not tally.is_complete or (done < 1 and not interrupt.is_set()):
            tally.refine(per_round)
            seconds = ERROR_SHARE * (self.budget.seconds or math.inf)
            done = max(
                (self.elapsed - began) / seconds, tally.work / work * bool(self.budget.steps)
            )
            show(FIT_SHARE + (1 - FIT_SHARE) * min(1.0, done))
        return estimate_error(solution.unchecked, tally)

    def _solution(self, *, final: bool) -> Solution:
        recipe = self.recipe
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
        self._checkpoints.save(self.recipe, self.position, self.budget, self._spent)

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
            seconds=self._spent + self.elapsed,
            error_seconds=self.elapsed - fitted,
            details=self.recipe.description,
            history=position.history,
        )
