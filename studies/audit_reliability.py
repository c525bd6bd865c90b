"""Audit right schemes on many seeds, and each with its orders overstated by one step."""

import sys
from collections import Counter

from recording import table, write

import kolmoverify as kv
from kolmoverify.schemes import BUILT_IN

SEEDS = 20
EAGER_SEEDS = 2  # the implicit schemes take ten times as long


def overstated(scheme: kv.Scheme) -> list[dict]:
    """Each claim raised by 1/2, one at a time."""
    changes = []
    for kind in ("strong", "weak"):
        claim = getattr(scheme, kind)
        if isinstance(claim, dict):
            changes += [{kind: claim | {name: order + 0.5}} for name, order in claim.items()]
        else:
            changes.append({kind: claim + 0.5})
    return changes


if __name__ == "__main__":
    rows = []
    for name, scheme in BUILT_IN.items():
        seeds = range(1, 1 + (EAGER_SEEDS if name in ("theta", "implicit-euler") else SEEDS))
        audits = [kv.audit(scheme, seed=seed, notes=False) for seed in seeds]
        print(name, [a.reason for a in audits if a.verdict != "holds"], file=sys.stderr)
        right = Counter(audit.verdict for audit in audits)
        wrong = [
            kv.audit(scheme, notes=False, stop_early=True, **claim).verdict
            for claim in overstated(scheme)
        ]
        counts = {verdict: right[verdict] for verdict in kv.Verdict}
        rows.append(
            {
                "Scheme": name,
                **counts,
                "Overstated": len(wrong),
                "Of those refuted": wrong.count("refuted"),
            }
        )
    total = {key: "all" if key == "Scheme" else sum(row[key] for row in rows) for key in rows[0]}
    command = "python studies/audit_reliability.py"
    write(
        "audits/reliability.md",
        "Verdicts on right and overstated schemes",
        command,
        [table([*rows, total])],
    )
