"""What the files of a report hold."""

import base64
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import jinja2

from kolmoverify.evidence import Report
from kolmoverify.tables import as_csv

FORMAT, FORMAT_VERSION = "kolmoverify-report", 1
PAGE, DATA = "report.html", "report.json"
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("kolmoverify", "report"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)

Pictures: TypeAlias = Mapping[tuple[str, int], bytes]
"""PNG files, by the name of the finding and the number of its plot."""


def tables_and_page(report: Report, pictures: Pictures, run: Mapping[str, Any]) -> dict[str, bytes]:
    """By file name. `run` has the command, versions and machine."""
    embedded = {key: base64.b64encode(png).decode() for key, png in pictures.items()}
    page = _PAGES.get_template("page.html.jinja").render(report=report, pictures=embedded, **run)
    texts = {
        "findings.csv": as_csv(_finding_rows(report)),
        "points.csv": as_csv(_point_rows(report)),
        PAGE: page,
    }
    # The command may name a file in another encoding than UTF-8.
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def as_json(report: Report) -> dict[str, Any]:
    head = {"format": FORMAT, "version": FORMAT_VERSION}
    return (
        head
        | {"verdict": report.verdict, "reason": report.reason}
        | _plain(dataclasses.asdict(report))
    )


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def picture_name(finding: str, number: int) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", finding.lower()).strip("-")
    return f"{stem}-{number + 1}.png" if number else f"{stem}.png"


def _finding_rows(report: Report) -> list[dict[str, Any]]:
    columns = (
        "name",
        "role",
        "statement",
        "verdict",
        "basis",
        "reason",
        "estimate",
        "slack",
        "source",
    )
    return [
        {column: getattr(finding, column) for column in columns}
        | {end: getattr(finding.interval, end, None) for end in ("low", "high")}
        for finding in report.findings
    ]


def _point_rows(report: Report) -> list[dict[str, Any]]:
    columns = ("x", "y", "low", "high", "left_out")
    return [
        {"finding": finding.name, "plot": plot.title, "series": series.label}
        | {column: getattr(series, column)[i] for column in columns if getattr(series, column)}
        for finding in report.findings
        for plot in finding.plots
        for series in plot.series
        if series.style != "guide"
        for i in range(len(series.x))
    ]
