"""Decide whether the points or commas in a table's numbers mark decimals, or ask."""

import re
from collections.abc import Sequence
from pathlib import Path

from kolmoverify.errors import InputError

NAMES = {".": "point", ",": "comma"}
_FRACTION = re.compile(r"[-+]?(\d+[.,]\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class DecimalMarks:
    """Collects what a table's cells show. A number such as 0,5 proves that commas mark decimals.
    1,234 proves nothing, and nor does a number without a mark."""

    def __init__(self) -> None:
        self._first_uses: dict[str, tuple[int, str]] = {}  # the line and the cell, among the inputs
        self._proved_by_inputs: set[str] = set()
        self._proved_by_others: set[str] = set()

    def see_inputs(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        text = "".join(cells)
        for mark in NAMES.keys() - self._first_uses.keys():
            if mark in text:
                pairs = zip(lines, cells, strict=True)
                self._first_uses[mark] = next(pair for pair in pairs if mark in pair[1])
        self._proved_by_inputs |= _proved(cells, text, self._proved_by_inputs)

    def see_others(self, cells: Sequence[str]) -> None:
        """Another column may hold any text, so it can raise a doubt but not settle one."""
        if not self._proved_by_inputs:
            self._proved_by_others |= _proved(cells, "".join(cells), self._proved_by_others)

    def require_decimal(self, path: Path, stated: str | None, customary: str) -> None:
        """`stated` is the user's word, and `customary` the mark that goes with the separator."""
        if stated is None and len(self._first_uses) == len(NAMES):
            stated = "."
        for mark, (line, cell) in self._first_uses.items():
            where, name = f"{path}, line {line}", NAMES[mark]
            if stated is not None and stated != mark:
                raise InputError(
                    f"{where} has {cell!r} among decimal {NAMES[stated]}s: write every number "
                    "with the same decimal mark, and with none for thousands."
                )
            is_undisputed = mark == customary and self._proved_by_others <= {mark}
            if stated is None and mark not in self._proved_by_inputs and not is_undisputed:
                raise InputError(
                    f"{where}: the {name} in {cell!r} may mark decimals or thousands. Pass "
                    f"--decimal {mark} or remove the {name}s."
                )


def _proved(cells: Sequence[str], text: str, known: set[str]) -> set[str]:
    """The marks, beyond the `known` ones, that some cell can only mean as a decimal mark."""
    return {
        mark
        for mark in NAMES.keys() - known
        if mark in text and any(mark in cell and _is_plain_fraction(cell.strip()) for cell in cells)
    }


def _is_plain_fraction(cell: str) -> bool:
    return bool(_FRACTION.fullmatch(cell)) and not _MAYBE_THOUSANDS.fullmatch(cell)
