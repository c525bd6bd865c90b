"""What every checking command does with its report."""

import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from kolmoverify import exits
from kolmoverify.evidence import Report
from kolmoverify.report.files import write_report
from kolmoverify.report.terminal import print_report


def publish(check: Callable[[], Report], folder: Path, program: str = "kolmoverify") -> int:
    """Run the check, print and write its report, and return the exit status."""
    # A folder that cannot be written should stop the run before the work, not after.
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    tempfile.TemporaryFile(dir=existing).close()
    report = check()
    page = write_report(report, folder, f"{program} {shlex.join(sys.argv[1:])}".strip())
    print_report(report)
    print(f"Report: {page}")
    return exits.BY_VERDICT[report.verdict]
