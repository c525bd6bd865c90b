"""What every checking command does with its report."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from kolmoverify import exits
from kolmoverify.evidence import Report
from kolmoverify.ranks import Ranks, distributed
from kolmoverify.report.files import write_report
from kolmoverify.report.terminal import print_report


def publish(check: Callable[[], Report], folder: Path, program: str = "kolmoverify") -> int:
    """Run the check, print and write its report, and return the exit status."""
    with distributed() as rank:
        ranks = Ranks.current()
        ranks.on_first(lambda: exits.require_writable(folder))
        report, shared = check(), ranks.count
    if rank:
        return 0
    if shared > 1:
        module = program.removeprefix("python -m ")
        program = f"torchrun --nproc-per-node {shared} -m {module}"
    page = write_report(report, folder, f"{program} {shlex.join(sys.argv[1:])}".strip())
    print_report(report)
    print(f"Report: {page}")
    return exits.BY_VERDICT[report.verdict]
