"""What a multilevel run may spend, and how it gives up."""

import math
from dataclasses import dataclass

PILOT_PATHS, LEAST_PILOT_PATHS, PILOT_COST = 2048, 128, 2**20
# Rung l draws from stream l, and a check of it from one of these plus l.
STATES_STREAM, ROUNDING_STREAM, STAGGERED_STREAM, SEARCH_STREAM = 64, 128, 192, 256


class NotReached(Exception):
    """The message says why, and what to do."""


class Refuted(NotReached):
    """A check showed that the levels say nothing of the error."""


@dataclass(frozen=True)
class Limits:
    """The levels that decide the bias have at least `least_steps`. The others are the user's.
    Samples and `rmse` are multiples of the `unit`."""

    rmse: float
    least_steps: int = 1
    max_steps: int = 2**20
    max_cost: float = math.inf
    single_level: bool = False
    unit: float = 1.0

    def shown(self, size: float) -> str:
        """In the user's units."""
        return f"{abs(size) * self.unit:.2g}"

    def too_costly(self, cost: float) -> str:
        return f"it takes {cost:.0e} steps or more: raise max_cost={self.max_cost:g}, or rmse"


@dataclass
class Spent:
    """Paths, and their steps."""

    paths: int = 0
    cost: int = 0

    def add(self, paths: int, cost: int) -> None:
        self.paths += paths
        self.cost += cost


def pilot_paths(steps: int) -> int:
    return max(LEAST_PILOT_PATHS, min(PILOT_PATHS, PILOT_COST // steps))
