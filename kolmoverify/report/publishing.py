"""What every checking command does with its report."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from kolmoverify import exits, writing
from kolmoverify.evidence import Report
from kolmoverify.ranks import Ranks, distributed
from kolmoverify.report.contents import PAGE
from kolmoverify.report.files import detours, write_files
from kolmoverify.report.terminal import print_report


def publish(check: Callable[[], Report], folder: Path, program: str = "kolmoverify") -> int:
    """Run the check, print and write its report, and return the exit status."""
    with distributed() as rank:
        ranks = Ranks.current()
        ranks.on_first(lambda: writing.require_writable(folder))
        report, shared = check(), ranks.count
    if rank:
        return 0
    if shared > 1:
        module = program.removeprefix("python -m ")
        program = f"torchrun --nproc-per-node {shared} -m {module}"
    try:
        written = write_files(report, folder, f"{program} {shlex.join(sys.argv[1:])}".strip())
    finally:  # a full disk must not cost the findings
        print_report(report)
    for detour in detours(written):
        print(f"Warning: {detour}", file=sys.stderr)
    print(f"Report: {written[PAGE]}")
    return exits.BY_VERDICT[report.verdict]
