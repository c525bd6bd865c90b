"""How much an audit may compute.

Work is priced by a model, in seconds of one ordinary core. By default the audit has a fixed
allowance of those and never reads a clock, so that a seed gives the same verdict on any machine.
With `seconds=` the clock decides, and the model only foresees whether the next run will fit.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

from kolmoverify.noise import NODES_PER_NORMAL
from kolmoverify.ranks import Ranks
from kolmoverify.simulation import Grid, Stepper

ALLOWANCE = 15.0
FOR_CURIOSITY = 3.0  # the most for one run that no verdict is waiting for
SUGGESTED_GROWTH = 4  # one more look at whole paths costs about this many times all before it

# The compiler's prices are for float32 and plain arithmetic. Audits use float64, and sines.
DEARER = 3.0
SECONDS_PER_END = 4e-8  # of a coordinate of one track: its errors, test functions and sums
SECONDS_PER_LONE_STEP = 1.2e-4  # of a solver that takes one path at a time


class Price(NamedTuple):
    """Of a run: a part for calling the steps, whatever the paths, and a part for each path.
    It calls the `eager_steps` from Python."""

    calls: float
    per_path: float
    eager_steps: int

    @classmethod
    def of(cls, tracks: Iterable[tuple[Stepper, int]], span: float) -> "Price":
        """For these steppers, each with its count of steps. Those that repay compiling only
        through their calls are priced as they will run."""
        calls, per_path, eager_steps = 0.0, 0.0, 0
        for stepper, steps in tracks:
            h, prices = span / steps, stepper.compiler.prices
            load, sde = stepper.workload(h), stepper.sde
            per_path += SECONDS_PER_END * sde.dim
            if steps * load.eager_seconds(prices, paths=0) > load.compile_seconds(prices):
                stepper.routine(Grid.uniform(0.0, span, steps), paths=1)
            if stepper.scheme.path_by_path:
                per_path += steps * SECONDS_PER_LONE_STEP * (sde.dim + sde.structure.noise_dim) / 2
            elif stepper.is_fused:
                per_path += steps * DEARER * stepper.cost(h) * NODES_PER_NORMAL * prices.node
            else:
                calling = load.eager_seconds(prices, paths=0)
                calls, eager_steps = calls + steps * calling, eager_steps + steps
                per_path += steps * DEARER * (load.eager_seconds(prices, paths=1) - calling)
        return cls(calls, per_path, eager_steps)

    def for_paths(self, paths: int) -> float:
        return self.calls + self.per_path * paths

    def paths_within(self, seconds: float, least: int, most: int) -> int:
        """The most paths, halved until they take that long or are the least."""
        paths = most
        while paths > least and paths * self.per_path > seconds:
            paths //= 2
        return paths


class Budget:
    """`show` takes the finished share of the audit. Every rank gets the same answers."""

    def __init__(self, seconds: float | None, ranks: Ranks, show: Callable[[float], None]) -> None:
        self._seconds, self._ranks, self._show = seconds, ranks, show
        self._started = perf_counter()
        self._work = self._least_refused = self._share_done = 0.0
        self._last_lap = self._longest_lap = 0.0
        self._pace = 1.0  # seconds on the clock for each of the model's, in the latest run
        self._step_seconds: list[float] = []  # no model sees what a step does outside torch

    def allows(self, work: float, *, is_needed: bool, eager_steps: int = 0) -> bool:
        if self._seconds is None and not is_needed and work > FOR_CURIOSITY:
            return False
        if self._seconds is None:
            fits = self._work + work <= ALLOWANCE
        else:
            fits = self.on_time(work, eager_steps)
        if not fits:
            self._least_refused = min(self._least_refused or work, work)
        return fits

    def on_time(self, work: float = 0.0, eager_steps: int = 0) -> bool:
        """Whether this much work ends within `seconds`. Without those, it always does."""
        if self._seconds is None:
            return True
        foreseen = max(self._pace * work, eager_steps * min(self._step_seconds, default=0.0))
        return self._ranks.largest([perf_counter() - self._started + foreseen])[0] <= self._seconds

    def allows_another_lap(self) -> bool:
        """For work that has no price: whether the longest time between two of these questions
        fits twice more, since later problems are larger."""
        if self._seconds is None:
            return True
        elapsed = perf_counter() - self._started
        self._longest_lap = max(self._longest_lap, elapsed - self._last_lap)
        self._last_lap = elapsed
        return self._ranks.largest([elapsed + 2 * self._longest_lap])[0] <= self._seconds

    @contextmanager
    def spending(self, price: Callable[[], float], eager_steps: int = 0) -> Iterator[None]:
        """The work is priced afterwards, when it is known whether its steps were compiled."""
        started = perf_counter()
        yield
        work = price()
        self._work += work
        took = perf_counter() - started
        self._pace = took / work
        if eager_steps:
            self._step_seconds.append(took / eager_steps)
        self.tick()

    def reached(self, share: float) -> None:
        """That share of the planned work is done."""
        self._share_done = max(self._share_done, share)
        self.tick()

    def tick(self, _: float = 0.0) -> None:
        """Show the planned work that is done, or the budget that is used if that is more."""
        if self._seconds is None:
            used = self._work / ALLOWANCE
        else:
            used = (perf_counter() - self._started) / self._seconds
        self._show(min(1.0, max(self._share_done, used)))

    @property
    def remedy(self) -> str:
        """For a verdict that the budget left open."""
        had = ALLOWANCE if self._seconds is None else self._seconds
        wanted = SUGGESTED_GROWTH * max(had, self._least_refused, ALLOWANCE / SUGGESTED_GROWTH)
        seconds = f"{float(f'{wanted:.1g}'):.0f}"
        return f"The budget ran out: pass seconds={seconds} (--seconds {seconds}) or more."
