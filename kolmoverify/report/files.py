"""Write a report as JSON, CSV, plots and one HTML page, among whatever else is in its folder."""

import importlib.metadata
import platform
import warnings
from collections.abc import Mapping
from pathlib import Path

from kolmoverify import writing
from kolmoverify.evidence import Report
from kolmoverify.report import contents, ownership
from kolmoverify.report.contents import DATA, PAGE
from kolmoverify.report.plots import draw

PATIENCE = 60.0  # seconds to wait for another run that is writing to the same folder


def write_report(report: Report, folder: str | Path, command: str = "") -> Path:
    """Write the report's files, and return the path of its page.

    They replace those of an earlier report, once all are complete. Any other file is kept: if it
    has one of their names, the report takes the next, such as points-2.csv, with a warning.
    """
    written = write_files(report, Path(folder), command)
    for detour in detours(written):
        warnings.warn(detour, stacklevel=2)
    return written[PAGE]


def write_files(report: Report, folder: Path, command: str) -> dict[str, Path]:
    """Returns the path of each file, by the name that it would have in an empty folder."""
    run = {"command": command, "versions": _versions(), "machine": platform.machine()}
    pictures = {
        (finding.name, number): draw(plot)
        for finding in report.findings
        for number, plot in enumerate(finding.plots)
    }
    files = {contents.picture_name(*key): png for key, png in pictures.items()}
    files |= contents.tables_and_page(report, pictures, run)
    with writing.reserved(folder / DATA, PATIENCE):
        earlier = ownership.written_by_reports(folder)
        with writing.Draft() as draft:
            written = {name: draft.add(folder / name, files[name], earlier) for name in files}
            listed = {written[name].name: ownership.digest(files[name]) for name in files}
            data = contents.as_json(report) | run | {"files": listed}
            written[DATA] = draft.claim(folder / DATA, earlier)
            draft.replace(written[DATA], ownership.signed(data, written[DATA].name))
        for stale in earlier - set(written.values()):
            stale.unlink(missing_ok=True)
    return written


def detours(written: Mapping[str, Path]) -> list[str]:
    """A sentence for each file that had to take another name."""
    return [
        f"{path.with_name(name)} is not as a report wrote it, so it is kept. See {path} instead."
        for name, path in written.items()
        if path.name != name
    ]


def _versions() -> dict[str, str]:
    names = ("kolmoverify", "torch", "llvmlite")
    packages = {name: importlib.metadata.version(name) for name in names}
    return packages | {"Python": platform.python_version()}
