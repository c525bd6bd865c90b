"""Read a table of points as spreadsheets save it. No row is dropped, and nothing is guessed."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas

from kolmoverify.errors import InputError

SEPARATORS = ";\t,|"
LINES_TO_HEADER = 100
MAX_BYTES = 2**31
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{3})?"


class Layout(NamedTuple):
    separator: str
    first_row: int  # lines before the data
    header: list[str]


def read_points(
    path: Path, names: Sequence[str], decimal: str | None = None
) -> tuple[pandas.DataFrame, np.ndarray]:
    """The table as text, with decimal points, and the inputs as numbers in the order of `names`."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of 2 GiB: split it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
    lines = list(itertools.islice(io.StringIO(text), LINES_TO_HEADER))
    layout = _with_header(lines, names) or _without_header(path, lines, names)
    table = _cells(path, text, layout)
    columns = [_column_of(path, layout.header, name) for name in names]
    for column in columns:
        table[column] = table[column].str.strip()
    commas = [column for column in columns if table[column].str.contains(",", regex=False).any()]
    if commas and decimal != ",":
        _check_decimal_comma(path, table[columns], layout, decimal)
    for column in commas:
        table[column] = table[column].str.replace(",", ".", regex=False)
    values = np.column_stack(
        [_numbers(path, table[column], layout.header[column]) for column in columns]
    )
    return table.set_axis(layout.header, axis="columns"), values


def _fields(line: str, separator: str) -> list[str]:
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]


def _with_header(lines: list[str], names: Sequence[str]) -> Layout | None:
    wanted = {name.casefold() for name in names}
    for (number, line), separator in itertools.product(enumerate(lines), SEPARATORS):
        header = _fields(line, separator)
        if wanted <= {cell.casefold() for cell in header}:
            return Layout(separator, number + 1, header)
    return None


def _without_header(path: Path, lines: list[str], names: Sequence[str]) -> Layout:
    """The columns are then the inputs, in order."""
    listed = ", ".join(names if len(names) < 8 else (*names[:2], "...", names[-1]))
    for number, line in enumerate(lines):
        separator = next((each for each in SEPARATORS if each in line), ";")
        cells = [cell for cell in _fields(line, separator) if cell]
        if any(map(_NUMBER.fullmatch, cells)):
            if len(cells) != len(names):
                raise InputError(
                    f"{path}, line {number + 1} has {len(cells)} values and no header above it: "
                    "add "
                    f"a header that names the columns {listed}."
                )
            return Layout(separator, number, list(names))
        # A lone title can be passed over, but a misspelt header or number cannot.
        if len(cells) > 1 or re.search(r"\d", line):
            missing = [name for name in names if name.casefold() not in map(str.casefold, cells)]
            raise InputError(
                f"{path} has no header with the columns {listed}: line {number + 1} is "
                f"{line.strip()[:60]!r}, which lacks {', '.join(missing[:8])}."
            )
    raise InputError(f"{path} holds no points: give it a header with {listed}, and a row for each.")


def _cells(path: Path, text: str, layout: Layout) -> pandas.DataFrame:
    """Indexed by line number, without the blank rows."""
    width = len(layout.header)
    body = text.split("\n", layout.first_row)[layout.first_row :]
    # The first row sets the width, so a spare column is put there to catch a row that is too long.
    padded = layout.separator * width + "\n" + "".join(body)
    options = {
        "header": None,
        "dtype": str,
        "na_filter": False,
        "skip_blank_lines": False,
        "skipinitialspace": layout.separator != "\t",
    }
    try:
        table = pandas.read_csv(io.StringIO(padded), sep=layout.separator, **options).iloc[1:]
    except pandas.errors.ParserError as error:
        found = re.search(r"line (\d+)", str(error))
        cause = (
            f"line {int(found[1]) - 1 + layout.first_row} has too many cells"
            if found
            else str(error)
        )
        raise InputError(f"{path}: {cause}. Give every row {width} cells.") from None
    table.index += layout.first_row
    if (long := table.pop(width).str.strip() != "").any():
        raise InputError(
            f"{path}, line {long.idxmax()} has more than the {width} cells of its header. With "
            "decimal commas, separate the cells by semicolons."
        )
    suspects = table[table[0].str.strip() == ""]
    table = table.drop(suspects.index[(suspects.map(str.strip) == "").all(axis="columns")])
    if table.empty:
        raise InputError(f"{path} holds no points: add a row for each below the header.")
    return table


def _column_of(path: Path, header: list[str], name: str) -> int:
    found = [i for i, cell in enumerate(header) if cell.casefold() == name.casefold()]
    if len(found) > 1:
        raise InputError(f"{path} has {len(found)} columns named {name}: keep one.")
    return found[0]


def _check_decimal_comma(
    path: Path, inputs: pandas.DataFrame, layout: Layout, decimal: str | None
) -> None:
    cells = inputs.stack()
    line, example = next((place[0], cell) for place, cell in cells.items() if "," in cell)
    if decimal == "." or cells.str.contains(".", regex=False).any():
        raise InputError(
            f"{path}, line {line} has {example!r} among decimal points: remove the commas."
        )
    with_semicolons = layout.separator == ";" and len(layout.header) > 1
    if not with_semicolons and cells.str.fullmatch(_MAYBE_THOUSANDS).all():
        raise InputError(
            f"{path}, line {line}: the comma in {example!r} may mark decimals or thousands. Pass "
            "--decimal , or remove the commas."
        )


def _numbers(path: Path, cells: pandas.Series, name: str) -> np.ndarray:
    values = pandas.to_numeric(cells, errors="coerce").to_numpy(float)
    if not np.isfinite(values).all():
        line = cells.index[int(np.isfinite(values).argmin())]
        problem = f"{cells[line]!r} is not a finite number" if cells[line] else "the cell is empty"
        raise InputError(
            f"{path}, line {line}, column {name}: {problem}. Mend it, or delete the row."
        )
    return values
