"""The times at which a payoff acts: stated, or found by scanning its update in t."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.errors import InputError
from kolmoverify.multilevel.payoffs import Payoff
from kolmoverify.sde import TimeSeries, scan_time
from kolmoverify.simulation import PathFunctional, PathPayoff, Setup

# All of these are shares of the time span.
MOST_SLACK = 1e-6  # of a date beyond an end
PROBE_STEP = 2.0**-44  # so short that a test of t and one of t + h fire together
WIDEST_HIT = 1e-4  # of the window in which a time counts as a date. torch.isclose has 2e-5
CELLS_IN_TURN = 2**11  # of the scan, if each time takes a call of its own
LIKELY_DIVISIONS = 52  # the first date of up to so many even ones is tried
MOVES = (0.5, 0.97, 1.03, 2.0)  # of the probed states, over the start


class PayoffDates(NamedTuple):
    """`least_steps` resolve how the payoff varies between its `dates`. With `are_hidden`, it may
    act at times that no scan shows."""

    dates: tuple[float, ...] = ()
    least_steps: int = 1
    are_hidden: bool = False


def dates_of(payoff: Payoff, setup: Setup) -> PayoffDates:
    if not isinstance(payoff, PathPayoff):
        return PayoffDates()
    if isinstance(payoff, PathFunctional) and payoff.dates is None:
        with torch.no_grad():
            return _Scan(payoff, setup).findings()
    # Dates that were made in float32 can lie that far beyond an end.
    rounding = torch.finfo(torch.float32).eps * max(abs(setup.t0), abs(setup.T))
    slack = min(rounding, MOST_SLACK * (setup.T - setup.t0))
    for date in payoff.dates:
        if not setup.t0 - slack <= date <= setup.T + slack:
            raise InputError(
                f"the payoff's dates hold {date!r}: pass times from t0={setup.t0!r} to "
                f"T={setup.T!r}."
            )
    return PayoffDates(payoff.dates)


class _Scan:
    """Looks at what a very short step adds to a functional's memory, as a function of time."""

    def __init__(self, functional: PathFunctional, setup: Setup) -> None:
        self._functional, self._setup, self._span = functional, setup, setup.T - setup.t0
        self._states = setup.x0[:1].repeat(len(MOVES), 1)
        unit = torch.where(self._states == 0, 1.0, self._states)
        self._moves = unit * (unit.new_tensor(MOVES)[:, None] - 1)

    def findings(self) -> PayoffDates:
        t0, T = self._setup.t0, self._setup.T
        series = TimeSeries(self._change, self._states, t0)
        values = series.values(t0 + self._span * (np.arange(1, 9) * np.pi % 1))
        fewer = {} if series.way == "at once" else {"cells": CELLS_IN_TURN}
        timing = scan_time(self._change, self._states, t0, T, **fewer)
        dates = self._hits_as_one(np.array(timing.dates))
        if series.way == "at once":
            return PayoffDates(dates, timing.least_steps)
        # The update takes t out of torch. If it tests it there, hits are found by luck alone.
        shows_no_use = not dates and (values == values[0]).all()
        likely = (*dates, *(t0 + self._span / np.arange(1, LIKELY_DIVISIONS + 1)))
        are_hidden = shows_no_use or any(self._is_unwatched_hit(series, time) for time in likely)
        return PayoffDates(dates, timing.least_steps, bool(are_hidden))

    def _change(self, t: Tensor, x: Tensor, share: float = PROBE_STEP) -> Tensor:
        h = torch.full((), share * self._span, dtype=t.dtype, device=t.device)
        before, given = (self._functional.start(x) for _ in range(2))  # it may write into `given`
        after = self._functional.update(self._setup.sde, t - h, x, h, x + self._moves, given)
        pairs = zip(trees.leaves(after), trees.leaves(before), strict=False)
        changes = [_as_numbers(new, x) - _as_numbers(old, x) for new, old in pairs]
        return torch.cat([x.new_zeros(1).double(), *(each.flatten() for each in changes)])

    def _at(self, time: float, share: float = PROBE_STEP) -> Tensor:
        t = self._states.new_full((), time, dtype=torch.float64)
        return self._change(t, self._states, share).nan_to_num()

    def _hits_as_one(self, switches: np.ndarray) -> tuple[float, ...]:
        """A test such as |t + h - date| < 1e-9 switches on both sides of its date, and would fire
        on both. The date is their middle. A short span that the payoff integrates over stays."""
        t0, T = self._setup.t0, self._setup.T
        times = np.concatenate([[t0], switches, [T]])
        groups = np.split(times, np.flatnonzero(np.diff(times) > WIDEST_HIT * self._span) + 1)
        dates = []
        for group in groups:
            middle = (group[0] + group[-1]) / 2
            if len(group) == 1 or self._integrates_at(middle):
                dates += group.tolist()
            elif t0 < group[0] and group[-1] < T:
                dates.append(float(middle))
        return tuple(date for date in dates if t0 < date < T)

    def _integrates_at(self, time: float) -> bool:
        """Whether what a step adds there, beyond what it adds nearby, grows with its size."""
        nearby = time + WIDEST_HIT * self._span * (
            1 if time < self._setup.t0 + self._span / 2 else -1
        )
        short, long = (
            float((self._at(time, share) - self._at(nearby, share)).abs().max())
            for share in (PROBE_STEP, 4 * PROBE_STEP)
        )
        return long > 2 * short

    def _is_unwatched_hit(self, series: TimeSeries, time: float) -> bool:
        """Whether the update acts just then, though no comparison in torch changes."""
        times = time + WIDEST_HIT * self._span * np.array([-1, 0, 1])
        before, at, after = series.values(times)
        rounding = math.sqrt(torch.finfo(self._states.dtype).eps) * np.abs(at)
        if not (np.abs(at - before) > 4 * np.abs(after - before) + rounding).any():
            return False
        switches = series.switches(times)[:, 0]
        return bool((switches == switches[0]).all())


def _as_numbers(leaf: object, like: Tensor) -> Tensor:
    """A memory may hold counts and flags, or anything else, which is taken as constant."""
    if isinstance(leaf, Tensor):
        return leaf.double()
    number = leaf if isinstance(leaf, int | float | np.ndarray) else 0.0
    return torch.as_tensor(number, dtype=torch.float64, device=like.device)
