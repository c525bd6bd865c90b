"""Audit every general-purpose SDE solver, solver option and area sampler of three libraries."""

import sys
import time

from recording import REPORTS, table, write

import kolmoverify as kv
from kolmoverify import adapters

LEFT_OUT = (
    "Left out: diffrax's Langevin solvers (ALIGN, ShOULD, QUICSORT), which serve one kind of "
    "equation; torchsde's adjoint methods; adaptive stepping; and sdeint's `itoint` and "
    "`stratint`, which accept no increments and call `itoSRI2` and `stratSRS2`."
)
SINCE_THE_LAST_RELEASE = (
    "No verdict differs from that of release 0.2.0, although the battery now has other shapes, "
    "times and scales. `stratKP2iS` was refuted there by its slope alone, and one step now names "
    "its term. It runs with `rtol=1e-9`, so that its root finder does not blur that term."
)


def claims(scheme: kv.Scheme) -> str:
    def order(claim: object) -> str:
        return (
            ", ".join(f"{v:g} ({k})" for k, v in claim.items())
            if isinstance(claim, dict)
            else f"{claim:g}"
        )

    stated = [
        f"{kind} {order(getattr(scheme, kind))}"
        for kind in ("strong", "weak")
        if getattr(scheme, kind)
    ]
    return "; ".join([*stated, f"{' or '.join(scheme.classes)} noise"])


def row(library: str, name: str) -> dict[str, object]:
    subject, started = adapters.adapter(library, name), time.process_time()
    if isinstance(subject, kv.Sampler):
        report, claimed = (
            kv.audit_sampler(subject),
            "the law of " + ", ".join(("dW", *subject.provides)),
        )
        reason = " ".join(f.reason for f in report.findings if f.outcome == report.verdict)
    else:
        report = kv.audit(subject, notes=False)
        claimed, reason = claims(subject), report.reason
    script = f"confirm_{library}_{name.removesuffix('-space-time').replace('-', '_').lower()}.py"
    confirmed = f"[script]({script})" if (REPORTS / "libraries" / script).exists() else ""
    why = "" if report.verdict == "holds" else reason
    seconds = f"{time.process_time() - started:.0f} CPU seconds"
    print(subject.name, report.verdict, seconds, why, file=sys.stderr)
    return {
        "Target": f"`{subject.name}`",
        "Claims": claimed,
        "Verdict": report.verdict,
        "Why": why,
        "Confirmed": confirmed,
    }


if __name__ == "__main__":
    rows = [
        row(library, name) for library in adapters.LIBRARIES for name in adapters.catalogue(library)
    ]
    intro = "Each script confirms a refutation with that library alone."
    body = [intro, table(rows), SINCE_THE_LAST_RELEASE, LEFT_OUT]
    command = "python studies/audit_libraries.py"
    write(
        "libraries/README.md",
        "Audits of torchsde, diffrax and sdeint",
        command,
        body,
        packages=adapters.LIBRARIES,
    )
