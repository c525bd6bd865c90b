"""Read one coefficient of a power series in sqrt(h) from values at falling h."""

from dataclasses import dataclass
from enum import Enum

import numpy as np

WINDOW = 6
RESOLUTION = 2e-4
"""A coefficient counts as zero once it is known to be below this, in units of one step's move."""
CLEAR = 20.0  # error bounds between a defect and zero


class Status(Enum):
    ZERO = "zero"
    DEFECT = "defect"
    UNCLEAR = "unclear"


@dataclass(frozen=True)
class Coefficient:
    """`error` bounds the error of every entry of `value`."""

    value: np.ndarray
    error: float

    @property
    def size(self) -> float:
        return float(np.abs(self.value).max())

    @property
    def status(self) -> Status:
        if self.size > CLEAR * self.error + RESOLUTION / 100:
            return Status.DEFECT
        return Status.ZERO if self.size + self.error <= RESOLUTION else Status.UNCLEAR


def coefficient(values: np.ndarray, roots: np.ndarray, power: int, rounding: float) -> Coefficient:
    """The limit of values / roots^power, where `roots` halve along the first axis.

    Richardson's tableau runs over each window of levels. The window with the least error wins,
    unless a finer one contradicts it, as happens past a threshold in the step.
    """
    with np.errstate(all="ignore"):
        column = values / roots.reshape(-1, *[1] * (values.ndim - 1)) ** power
        for order in range(1, WINDOW):
            coarser = column[:-1]
            column = column[1:] + (column[1:] - coarser) / (2**order - 1)
        errors = _largest(column - coarser) / 4 + 4 * rounding / roots[WINDOW - 1 :] ** power
    errors = np.nan_to_num(errors, nan=np.inf)
    best = int(errors.argmin())
    with np.errstate(all="ignore"):
        gaps = _largest(column[best:] - column[best]) - 2 * errors[best:]
    return Coefficient(
        column[best], float(max(errors[best], np.nan_to_num(gaps, nan=np.inf).max()))
    )


def _largest(array: np.ndarray) -> np.ndarray:
    return np.abs(array).reshape(len(array), -1).max(1)
