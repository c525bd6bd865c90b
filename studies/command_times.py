"""The wall time of whole commands, start-up and report included."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from recording import REPORTS, table, write

AUDITS = (
    "euler",
    "milstein",
    "milstein-area",
    "sriw1",
    "platen",
    "implicit-euler",
    "torchsde:milstein",
)
# Those with a folder also renew the report there.
COMMANDS = {
    "kolmoverify --help": None,
    "kolmoverify.studies.rates": REPORTS / "rates",
    "kolmoverify verify": REPORTS / "verify",
    **dict.fromkeys(f"kolmoverify audit {name}" for name in AUDITS),
}

if __name__ == "__main__":
    rows = []
    for command, folder in COMMANDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            place = REPORTS.parent if folder else Path(scratch)
            started = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-m", *command.split()], cwd=place, capture_output=True
            )
            elapsed = time.perf_counter() - started
        rows.append(
            {
                "Command": f"`python -m {command}`",
                "Seconds": f"{elapsed:.1f}",
                "Exit status": done.returncode,
            }
        )
    write(
        "benchmarks/commands.md", "Whole commands", "python studies/command_times.py", [table(rows)]
    )
