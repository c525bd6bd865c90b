"""What every checking command does with its report."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from kolmoverify import exits
from kolmoverify.evidence import Report
from kolmoverify.report.files import write_report
from kolmoverify.report.terminal import print_report


def publish(check: Callable[[], Report], folder: Path, program: str = "kolmoverify") -> int:
    """Run the check, print and write its report, and return the exit status."""
    exits.require_writable(folder)
    report = check()
    page = write_report(report, folder, f"{program} {shlex.join(sys.argv[1:])}".strip())
    print_report(report)
    print(f"Report: {page}")
    return exits.BY_VERDICT[report.verdict]
