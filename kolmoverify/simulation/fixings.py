"""The dates on which a payoff looks at the path."""

from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError

MOST_DATES = 10**5
# Dates count as evenly spaced within this share of their spacing. Steps are far longer.
EVEN_WITHIN = 1e-10


def checked_dates(dates: Any, *, may_be_empty: bool = False) -> tuple[float, ...]:
    times = arguments.finite_tensor("dates", dates)
    if times.ndim > 1 or not (times.numel() or may_be_empty):
        raise InputError(f"dates={dates!r}: pass a list of times, such as [0.5, 1.0].")
    if times.numel() > MOST_DATES:
        raise InputError(f"dates holds {times.numel():,} times: pass at most {MOST_DATES:,}.")
    return tuple(times.flatten().tolist())


class Fixings:
    """Dates, held as runs of evenly spaced ones, so that a step counts 250 daily dates as quickly
    as one.

    >>> Fixings([0.25, 0.5, 0.75, 2.0]).count_before(torch.tensor(0.6)).item()
    2.0
    """

    def __init__(self, dates: Any) -> None:
        self.dates = tuple(sorted(checked_dates(dates)))
        runs = torch.tensor(_even_runs(self.dates), dtype=torch.float64, device="cpu")
        self._firsts, spacings, self._lengths = runs.T.contiguous()
        self._frequencies = 1 / spacings

    def count_before(self, t: Tensor) -> Tensor:
        """How many dates lie before t, which is zero-dimensional and not itself a date."""
        passed = ((t - self._firsts.to(t)) * self._frequencies.to(t)).ceil()
        return torch.minimum(passed.relu(), self._lengths.to(t)).sum()


def _even_runs(dates: tuple[float, ...]) -> list[tuple[float, float, int]]:
    """The first date, the spacing and the length of each run."""
    runs: list[tuple[float, float, int]] = []
    for date in dates:
        if runs:
            first, spacing, length = runs[-1]
            spacing = date - first if length == 1 else spacing
            if abs(first + length * spacing - date) < EVEN_WITHIN * spacing:
                runs[-1] = first, (date - first) / length, length + 1
                continue
        runs.append((date, 1.0, 1))  # the spacing of a single date does not matter
    return runs
