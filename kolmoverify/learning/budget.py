"""What a run may spend, and the clock that holds it to that.

Effort is planned as work, in normals drawn. That is a model and not a clock, so a seed and a step
count fix every choice. Under a time budget, labels that are far slower than the model get their
measured price, and each stage also looks at the clock.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify import memory
from kolmoverify.learning.labels import MOST_ENTRIES, Labels, Stream
from kolmoverify.learning.plan import Sampling

WORK_PER_SECOND = 1e9  # on a CPU
SECONDS_PER_STEP = 7e-3  # typical of the default recipe: it only sizes the pilot and the estimate
FIT_SHARE, ERROR_SHARE = 0.82, 0.16  # of a time budget
PILOT_SHARE = 0.25  # of a time budget, at most. It comes out of the fit's share
# Without its first samples there is no error at all, so these may take a little longer.
GRACE_SECONDS = 2.0
SLACK = 0.3  # seconds, that a stage of a very short run may take beyond its share

UNDISTURBED, LEAST_CORE_SHARE = 0.75, 0.1  # reading from the disk also loses a little
LEEWAY = 5.0  # a machine can be this much slower than the model, and changes no plan
GROWTH, TIMING_ERROR = 8, 1.25
LONG_ENOUGH = 2e-3  # seconds: the fixed cost of a call is small beside this
TIMING_SHARE = 0.02  # of a time budget, for one timed call
ROWS_PER_CALL = 2**15  # about a block of paths, which shares the fixed time of a user's function
TIMED_STEPS, MOST_TIMED_STEPS = 2, 512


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

    def work(self, speed: int, core_share: float) -> float:
        """About what the run will take."""
        by_steps = math.inf if self.steps is None else self.steps * SECONDS_PER_STEP / FIT_SHARE
        return min(speed * WORK_PER_SECOND * by_steps, self.ceiling(speed, core_share))

    def ceiling(self, speed: int, core_share: float) -> float:
        """The work that it must not go over."""
        return core_share * speed * WORK_PER_SECOND * (self.seconds or math.inf)


class Stamp(NamedTuple):
    """A moment, by the wall clock and by this process's time on the cores."""

    wall: float
    processor: float

    @classmethod
    def now(cls) -> "Stamp":
        return cls(time.perf_counter(), time.process_time())

    def core_share(self) -> float:
        """Of one core, that other programs have left this one since then."""
        now = Stamp.now()
        share = (now.processor - self.processor) / (now.wall - self.wall)
        return 1.0 if share > UNDISTURBED else max(LEAST_CORE_SHARE, share)


@dataclass
class Clock:
    """Of this process alone. `origin` is when the budget began to run, and `called` when the
    user's call did."""

    budget: Budget
    origin: float
    called: Stamp = field(default_factory=Stamp.now)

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
        return self.elapsed > (1 - ERROR_SHARE / 2) * self.limit + SLACK


def measured_prices(
    labels: Labels, clock: Clock, speed: int, core_share: float
) -> tuple[Sampling, float]:
    """The labels' sampling at their measured prices, and the work that each time step adds to a
    call, however few its paths are."""
    sampling, point = labels.sampling, labels.box.sample(1, labels.seed).to(labels.device)
    if clock.budget.seconds is None:
        return sampling, 0.0
    level, start = labels.level(TIMED_STEPS), labels.box.lift(point)
    work_per_second = core_share * speed * WORK_PER_SECOND
    most_rows = MOST_ENTRIES // labels.inputs

    def payoffs(rows: int) -> Tensor:
        return labels.family.payoff(start.repeat(rows, 1))

    def samples(rows: int) -> Tensor:
        return labels.values(point, level, rows, Stream.PILOT, 0)

    def steps(count: int) -> Tensor:
        return labels.values(point, labels.level(count), 1, Stream.PILOT, 0)

    paths, step_seconds = labels.paths_per_sample, _timed(steps, MOST_TIMED_STEPS, clock).each
    step_seconds /= labels.level(1).cost
    payoff, sample = _timed(payoffs, most_rows, clock), _timed(samples, most_rows, clock)
    end = payoff.each + payoff.fixed / ROWS_PER_CALL
    # Steps get only what the ends cannot explain, even at their price's leeway.
    usual_end = LEEWAY * sampling.end_work / work_per_second
    step = (sample.each / paths - max(TIMING_ERROR * payoff.each, usual_end)) / level.cost
    step = max(step, step_seconds / paths / ROWS_PER_CALL)

    def price(modelled: float, seconds: float) -> float:
        measured = seconds * work_per_second
        return measured if measured > LEEWAY * modelled else modelled

    measured = replace(
        sampling, step_work=price(sampling.step_work, step), end_work=price(sampling.end_work, end)
    )
    return measured, step_seconds * work_per_second


class _Seconds(NamedTuple):
    """Of a call on one item, and what each further one adds."""

    fixed: float
    each: float


def _timed(call: Callable[[int], Tensor], most: int, clock: Clock) -> _Seconds:
    """On ever more items, until they show in the time or the next call would take too long."""
    allowed = TIMING_SHARE * clock.limit

    def seconds(items: int) -> float:
        """The better of two tries, as the machine may be busy, unless they are long."""
        times: list[float] = []
        while len(times) < 2 and sum(times) < allowed:
            began = time.perf_counter()
            call(items).sum().item()  # waits for the device
            times.append(time.perf_counter() - began)
        return min(times)

    items, fixed = 1, seconds(1)
    while True:
        items *= GROWTH
        added = max(0.0, seconds(items) - fixed)
        is_clear = added > max(LONG_ENOUGH, fixed)
        if is_clear or fixed + GROWTH * added > allowed or GROWTH * items > most:
            return _Seconds(fixed, added / (items - 1))
