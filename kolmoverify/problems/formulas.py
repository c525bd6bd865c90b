"""Write equations as plain text: one assignment per line, with coordinates x1, x2, ... and t.

The drift is a1, a2, ..., and b1_2 is the diffusion's entry for coordinate 1 and noise 2. Entries
that are left out are zero.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

SHORT_DIGITS = 4


def shortened(numbers: Tensor) -> Tensor:
    """Rounded to a few digits, so that a short formula is the very equation that runs."""
    short = [float(f"{number:.{SHORT_DIGITS}g}") for number in numbers.flatten().tolist()]
    return torch.tensor(short, dtype=torch.float64).view(numbers.shape)


def names(letter: str, count: int) -> list[str]:
    return [f"{letter}{number + 1}" for number in range(count)]


def combination(terms: Iterable[tuple[float, str]]) -> str:
    """The sum of these multiples. An empty name stands for 1.

    >>> combination([(0.5, ""), (0.0, "x1"), (-2.0, "x2")])
    '0.5 - 2*x2'
    """
    parts = [f"{factor:.15g}*{name}".removesuffix("*") for factor, name in terms if factor]
    return " + ".join(parts).replace("+ -", "- ") or "0"


def products(matrix: Tensor, vector: Sequence[str]) -> list[str]:
    """The entries of the matrix times the vector."""
    return [combination(zip(row, vector, strict=True)) for row in matrix.tolist()]


def assignments(targets: Sequence[str], values: Sequence[str]) -> list[str]:
    return [f"{target} = {value}" for target, value in zip(targets, values, strict=True)]
