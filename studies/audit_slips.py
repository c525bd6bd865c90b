"""Make structural slips in the code of four right schemes, and audit each.

No slip that changes the limit or an order may hold, and none that changes nothing may be refuted.
The schemes and the slips are in `studies/slipping.py`.
"""

import sys
import time

from recording import Row, table, write
from slipping import NOTHING, SLIPS, Slip

import kolmoverify as kv


def audited(kind: str, slip: Slip) -> Row:
    result = kv.audit(slip.scheme(), notes=False, stop_early=True)
    found = result.diagnosis
    row = {
        "Kind": kind,
        "Scheme": slip.step.__name__,
        "Slip": f"`{slip.right}` to `{slip.wrong}`",
        "Changes": slip.changes,
        "Verdict": str(result.verdict),
        "Found on": found.problem if found else "",
        "Term": (found.term or "whole paths") if found else "",
    }
    print(f"{time.process_time():.0f} s", *row.values(), sep=" | ", file=sys.stderr)
    return row


def record(rows: list[Row]) -> None:
    harmful = [row["Verdict"] for row in rows if row["Changes"] != NOTHING]
    harmless = [row["Verdict"] for row in rows if row["Changes"] == NOTHING]
    counts = [
        {"Slips that change": what, "All": len(verdicts)}
        | {
            verdict.title(): verdicts.count(verdict)
            for verdict in ("refuted", "inconclusive", "holds")
        }
        for what, verdicts in (("the limit or an order", harmful), (NOTHING, harmless))
    ]
    body = [__doc__.partition("\n\n")[2].strip(), table(counts), "## Each slip", table(rows)]
    write("audits/slips.md", "Structural slips", "python studies/audit_slips.py", body)


if __name__ == "__main__":
    rows = []
    for kind, slips in SLIPS.items():
        rows += [audited(kind, slip) for slip in slips]
        record(rows)  # so that a run which is cut short leaves its results
