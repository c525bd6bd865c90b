"""What a run may spend, and the clock that holds it to that.

Effort is planned as work, in normals drawn. That is a model and not a clock, so a seed and a step
count fix every choice. Under a time budget, labels that are far slower than the model get their
measured price, and each stage also looks at the clock.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kolmoverify import memory
from kolmoverify.learning.labels import MOST_ENTRIES, Labels, Stream
from kolmoverify.learning.plan import Sampling

WORK_PER_SECOND = 1e9  # on a CPU
SECONDS_PER_STEP = 7e-3  # typical of the default recipe: it only sizes the pilot and the estimate
FIT_SHARE, ERROR_SHARE = 0.82, 0.16  # of a time budget
PILOT_SHARE = 0.25  # of a time budget, at most. It comes out of the fit's share
# Without its first samples there is no error at all, so these may take a little longer.
GRACE_SECONDS = 2.0

LEEWAY = 3.0  # a busy machine is this much slower than the model, and changes no plan
FIRST_ROWS, GROWTH = 4, 8
LONG_ENOUGH = 2e-3  # seconds: the fixed cost of a call is small beside this
TIMING_SHARE = 0.02  # of a time budget, for one timed call
TIMED_STEPS = 2


def speed_of(device: torch.device) -> int:
    """Over that of a CPU, as a power of two. The speed of GPUs has grown about like their memory,
    and a card draws well over 1e9 normals a second for each GiB."""
    if device.type == "cpu":
        return 1
    return 2 ** int(math.log2(max(1, memory.free_bytes(device) // 2**30)))


@dataclass(frozen=True)
class Budget:
    """Training ends at whichever limit comes first."""

    seconds: float | None = None
    steps: int | None = None

    def work(self, speed: int) -> float:
        """About what the run will take."""
        by_steps = math.inf if self.steps is None else self.steps * SECONDS_PER_STEP / FIT_SHARE
        return min(speed * WORK_PER_SECOND * by_steps, self.ceiling(speed))

    def ceiling(self, speed: int) -> float:
        """The work that it must not go over."""
        return speed * WORK_PER_SECOND * (self.seconds or math.inf)


@dataclass
class Clock:
    """Of this process alone. `origin` is when the budget began to run."""

    budget: Budget
    origin: float

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.origin

    @property
    def limit(self) -> float:
        return self.budget.seconds or math.inf

    def set(self, elapsed: float) -> None:
        self.origin = time.perf_counter() - elapsed

    def is_past(self, share: float) -> bool:
        return self.elapsed > share * self.limit

    @property
    def is_nearly_over(self) -> bool:
        """Whether all the time that is left belongs to the first samples of the error."""
        return self.elapsed > (1 - ERROR_SHARE / 2) * self.limit + GRACE_SECONDS / 2


class Timed(NamedTuple):
    """The seconds of a call on a few rows, and those that each further row adds."""

    fixed: float
    per_row: float


def measured_prices(labels: Labels, clock: Clock, speed: int) -> tuple[Sampling, float]:
    """The labels' sampling at their measured prices, and the fixed seconds of one time step."""
    sampling, point = labels.sampling, labels.box.sample(1).to(labels.device)
    if clock.budget.seconds is None:
        return sampling, 0.0
    level, start = labels.level(TIMED_STEPS * sampling.first_steps), labels.box.lift(point)
    most_rows = MOST_ENTRIES // labels.inputs

    def payoffs(rows: int) -> float:
        return float(labels.family.payoff(start.repeat(rows, 1)).detach().sum())

    def samples(rows: int) -> float:
        return float(labels.values(point, level, rows, Stream.PILOT, 0).sum())

    end, sample = (_timed(call, most_rows, clock) for call in (payoffs, samples))
    paths, work_per_second = labels.paths_per_sample, speed * WORK_PER_SECOND / LEEWAY
    step = Timed(
        *((both / paths - own) / level.cost for both, own in zip(sample, end, strict=True))
    )
    measured = replace(
        sampling,
        step_work=max(sampling.step_work, step.per_row * work_per_second),
        end_work=max(sampling.end_work, end.per_row * work_per_second),
    )
    return measured, max(0.0, step.fixed * paths)


def _timed(call: Callable[[int], float], most_rows: int, clock: Clock) -> Timed:
    """On ever more rows, until the rows show in the time or the next call would take too long."""
    allowed = TIMING_SHARE * clock.limit

    def seconds(rows: int) -> float:
        """The better of two tries if they are short, as a first call may compile."""
        times: list[float] = []
        while len(times) < 2 and sum(times) < clock.limit * PILOT_SHARE / GROWTH:
            began = time.perf_counter()
            call(rows)
            times.append(time.perf_counter() - began)
        return min(times)

    rows, fixed = FIRST_ROWS, seconds(FIRST_ROWS)
    while True:
        rows *= GROWTH
        added = max(0.0, seconds(rows) - fixed)
        is_clear = added > max(LONG_ENOUGH, fixed)
        if is_clear or fixed + GROWTH * added > allowed or GROWTH * rows > most_rows:
            return Timed(fixed, added / (rows - FIRST_ROWS))
