"""Read a table of points as spreadsheets save it. No row is dropped, and nothing is guessed."""

import csv
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from kolmoverify.cli.header import find_table
from kolmoverify.cli.marks import DecimalMarks
from kolmoverify.errors import InputError
from kolmoverify.tables import as_text

LINES_TO_HEADER = 100
MAX_BYTES = 2**31
CELLS_AT_ONCE = 2**14
MINUS = "\N{MINUS SIGN}"  # as in numbers that are copied from a paper

Rows = tuple[list[int], list[list[str]]]
"""The line numbers of some rows, and their cells by column."""


class Points:
    """`values` holds the inputs as numbers, in the order of `names`."""

    def __init__(self, path: Path, names: Sequence[str], decimal: str | None = None) -> None:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 2 GiB: split it.")
        self._path, self._content = path, path.read_bytes()
        self._marks = DecimalMarks()
        try:
            lines = list(itertools.islice(self._text(), LINES_TO_HEADER))
            self._table = find_table(path, lines, names)
            batches = [self._numbers(*rows) for rows in self._batches()]
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'.") from None
        except csv.Error as error:
            raise InputError(f"{path} is not a table ({error}): save it as CSV.") from None
        if not batches:
            raise InputError(f"{path} holds no points: add a row for each below the header.")
        # Semicolons go with decimal commas, and every other separator with points.
        has_semicolons = self._table.separator == ";" and len(self._table.header) > 1
        self._marks.require_decimal(path, decimal, customary="," if has_semicolons else ".")
        self.values = np.concatenate(batches)

    def write(self, file: TextIO, predicted: np.ndarray) -> None:
        """The same table as plain CSV, with the predictions in a last column u."""
        header, inputs = self._table.header, set(self._table.inputs)
        writer, done = csv.writer(file, lineterminator="\n"), 0
        names = [f"{name} (given)" if name.casefold() == "u" else name for name in header]
        writer.writerow([*map(as_text, names), "u"])
        for lines, columns in self._batches():
            cells = [
                _plain(column) if number in inputs else list(map(as_text, column))
                for number, column in enumerate(columns)
            ]
            cells.append(list(map(repr, predicted[done : done + len(lines)].tolist())))
            rows, done = zip(*cells, strict=True), done + len(lines)
            if len(inputs) < len(header):
                writer.writerows(rows)
            else:  # numbers need no quotes, and this is several times as fast
                file.write("\n".join(map(",".join, rows)) + "\n")

    def _text(self) -> TextIO:
        return io.TextIOWrapper(io.BytesIO(self._content), encoding="utf-8-sig")

    def _batches(self) -> Iterator[Rows]:
        separator, skipped, header, _ = self._table
        body, width = itertools.islice(self._text(), skipped, None), len(header)
        reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
        lines, cells = [], []
        for row in reader:
            if len(row) != width or not row[0].strip():
                if not "".join(row).strip():
                    continue
                if "".join(row[width:]).strip():
                    raise InputError(
                        f"{self._path}, line {skipped + reader.line_num} has more than the {width} "
                        "cells of its header. With decimal commas, separate cells by semicolons."
                    )
                row = (row + [""] * width)[:width]
            lines.append(skipped + reader.line_num)
            cells += row
            if len(cells) >= CELLS_AT_ONCE:
                yield lines, [cells[i::width] for i in range(width)]
                lines, cells = [], []
        if lines:
            yield lines, [cells[i::width] for i in range(width)]

    def _numbers(self, lines: list[int], columns: list[list[str]]) -> np.ndarray:
        values = np.empty((len(lines), len(self._table.inputs)))
        for place, number in enumerate(self._table.inputs):
            cells, text = columns[number], "".join(columns[number])
            self._marks.see_inputs(lines, cells)
            plain = _plain(cells) if "," in text or MINUS in text else cells
            try:
                values[:, place] = list(map(float, plain))
            except ValueError:
                values[:, place] = math.nan
            if "_" in text or not np.isfinite(values[:, place]).all():
                row = next(row for row, cell in enumerate(plain) if not _is_finite_number(cell))
                cell = cells[row].strip()
                problem = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
                raise InputError(
                    f"{self._path}, line {lines[row]}, column {self._table.header[number]}: "
                    f"{problem}. Mend it, or delete the row."
                )
        for number in set(range(len(columns))) - set(self._table.inputs):
            self._marks.see_others(columns[number])
        return values


def _plain(cells: list[str]) -> list[str]:
    return [cell.strip().replace(",", ".").replace(MINUS, "-") for cell in cells]


def _is_finite_number(cell: str) -> bool:
    try:
        return math.isfinite(float(cell)) and "_" not in cell
    except ValueError:
        return False
