"""Find the separator and the header of a table of points, from its first lines."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kolmoverify import arguments
from kolmoverify.errors import InputError

SEPARATORS = ";\t,|"
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


class Table(NamedTuple):
    separator: str
    first_row: int  # lines before the data
    header: list[str]
    inputs: list[int]  # the column of each input


def find_table(path: Path, lines: list[str], names: Sequence[str]) -> Table:
    return _with_header(path, lines, names) or _without_header(path, lines, names)


def _fields(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]


def _with_header(path: Path, lines: list[str], names: Sequence[str]) -> Table | None:
    wanted = {name.casefold() for name in names}
    for (number, line), separator in itertools.product(enumerate(lines), SEPARATORS):
        header = _fields(line, separator)
        if wanted <= {cell.casefold() for cell in header}:
            return Table(separator, number + 1, header, _columns(path, header, names))
    return None


def _without_header(path: Path, lines: list[str], names: Sequence[str]) -> Table:
    """The columns are then the inputs, in order."""
    listed = arguments.listed(names)
    for number, line in enumerate(lines):
        separator = next((each for each in SEPARATORS if each in line), ";")
        cells = [cell for cell in _fields(line, separator) if cell]
        if any(map(_NUMBER.fullmatch, cells)):
            if len(cells) != len(names):
                raise InputError(
                    f"{path}, line {number + 1} has {len(cells)} values and no header above it: "
                    f"add a header that names the columns {listed}."
                )
            return Table(separator, number, list(names), list(range(len(names))))
        # A lone title can be passed over, but a misspelt header or number cannot.
        if len(cells) > 1 or re.search(r"\d", line):
            missing = [name for name in names if name.casefold() not in map(str.casefold, cells)]
            raise InputError(
                f"{path} has no header with the columns {listed}: line {number + 1} is "
                f"{line.strip()[:60]!r}, which lacks {', '.join(missing[:8])}."
            )
    raise InputError(f"{path} holds no points: give it a header with {listed}, and a row for each.")


def _columns(path: Path, header: list[str], names: Sequence[str]) -> list[int]:
    places = defaultdict(list)
    for number, cell in enumerate(header):
        places[cell.casefold()].append(number)
    for name in names:
        if len(found := places[name.casefold()]) > 1:
            raise InputError(f"{path} has {len(found)} columns named {name}: keep one.")
    return [places[name.casefold()][0] for name in names]
