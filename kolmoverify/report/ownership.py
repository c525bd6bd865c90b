"""Tell the files that a report wrote, and that nobody has changed since, from all others."""

import base64
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kolmoverify.evidence import Basis, Finding, Interval, Plot, Role, Series, Verdict
from kolmoverify.report import contents
from kolmoverify.report.contents import DATA, PAGE

_DATA_NAME = re.compile(r"report(-\d+)?\.json")
_EMBEDDED = re.compile(rb'src="data:image/png;base64,([^"]*)"')
_NOT_FINITE = re.compile(rb"-?inf|nan")


def signed(data: Mapping[str, Any], name: str) -> bytes:
    """The content of the JSON file, with a checksum. That covers the file's name too, since a
    copy under another name is the user's."""
    unsigned = {key: value for key, value in data.items() if key != "checksum"}
    return _encoded(unsigned | {"checksum": digest(name.encode() + _encoded(unsigned))})


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def written_by_reports(folder: Path) -> set[Path]:
    """The files in the folder that a new report may replace. In doubt, a file is the user's."""
    files = {
        path.name: path for path in folder.iterdir() if path.is_file() and not path.is_symlink()
    }
    ours: set[Path] = set()
    for name in filter(_DATA_NAME.fullmatch, files):
        try:
            ours.update(files[each] for each in _vouched_for(name, files))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue  # not the JSON of a report
    return ours


def _vouched_for(name: str, files: Mapping[str, Path]) -> Iterator[str]:
    content = files[name].read_bytes()
    data = json.loads(content)
    if data["format"] != contents.FORMAT:
        return
    if "files" in data:
        for other in data["files"].keys() & files.keys():
            if data["files"][other] == digest(files[other].read_bytes()):
                yield other
        if content == signed(data, name):
            yield name
    elif name == DATA:
        unchanged = _unchanged_without_checksums(data, files)
        yield from unchanged
        if content == _encoded(data) and unchanged & {PAGE, "findings.csv"}:
            yield name


def _unchanged_without_checksums(data: dict[str, Any], files: Mapping[str, Path]) -> set[str]:
    """Up to release 0.2.0 a report listed no files. But its page holds its pictures, and its page
    and tables follow from its JSON, so they are made again and compared."""
    page = files[PAGE].read_bytes() if PAGE in files else b""
    findings = [_finding(each) for each in data["findings"]]
    keys = [(finding.name, n) for finding in findings for n in range(len(finding.plots))]
    embedded = map(base64.b64decode, _EMBEDDED.findall(page))
    pictures = dict.fromkeys(keys, b"") | dict(zip(keys, embedded, strict=False))
    report: Any = SimpleNamespace(**data | {"findings": findings})
    run = {key: data[key] for key in ("command", "versions", "machine")}
    expected = {contents.picture_name(*key): png for key, png in pictures.items()}
    expected |= contents.tables_and_page(report, pictures, run)
    # JSON has null for NaN and for both infinities alike.
    return {
        name
        for name in expected.keys() & files.keys()
        if _NOT_FINITE.sub(b"", expected[name]) == _NOT_FINITE.sub(b"", files[name].read_bytes())
    }


def _finding(data: dict[str, Any]) -> Finding:
    interval = data["interval"]
    return Finding(
        name=data["name"],
        statement=data["statement"],
        verdict=data["verdict"] and Verdict(data["verdict"]),
        reason=data["reason"],
        role=Role(data["role"]),
        basis=Basis(data["basis"]),
        estimate=_number(data["estimate"]),
        interval=interval and Interval(_number(interval["low"]), _number(interval["high"])),
        details=tuple(data["details"]),
        plots=tuple(map(_plot, data["plots"])),
        slack=data["slack"],
        hypotheses=data["hypotheses"],
        source=data["source"],
    )


def _plot(data: dict[str, Any]) -> Plot:
    series = tuple(
        Series(
            each["label"],
            **{axis: list(map(_number, each[axis])) for axis in ("x", "y", "low", "high")},
            left_out=tuple(each["left_out"]),
            style=each["style"],
        )
        for each in data["series"]
    )
    return Plot(data["title"], data["x_label"], data["y_label"], series)


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _encoded(data: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(data, allow_nan=False)}\n".encode()
