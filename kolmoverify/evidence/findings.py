"""What every check returns: findings, the data behind them, and a report that holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kolmoverify.evidence.verdicts import Interval, Verdict


class Role(StrEnum):
    CLAIM = "claim"
    CONTROL = "control"
    """A false variant, which the same check must refute."""
    NOTE = "note"
    """Informs, and never decides."""
    NOT_RUN = "not-run"
    ERRATUM = "erratum"
    """A statement as its source prints it. It is expected to be refuted."""


class Basis(StrEnum):
    EXACT = "exact computation"
    SAMPLING = "sampling"
    EXAMPLES = "examples"
    BOTH = "exact computation and sampling"


@dataclass(frozen=True)
class Series:
    """Numbers are kept as tuples.

    `left_out` gives for each point why no fit uses it, or "". `style` is "points", "line",
    "guide" (a reference slope) or "region" (the band from `low` to `high`)."""

    label: str
    x: Any
    y: Any
    low: Any = ()
    high: Any = ()
    left_out: tuple[str, ...] = ()
    style: str = "points"

    def __post_init__(self) -> None:
        for name in ("x", "y", "low", "high"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))

    @classmethod
    def guide(cls, label: str, x: Any, through: tuple[float, float], slope: float) -> "Series":
        ends = (min(x), max(x))
        heights = tuple(through[1] * (end / through[0]) ** slope for end in ends)
        return cls(label, ends, heights, style="guide")


@dataclass(frozen=True)
class Plot:
    """`log` names the logarithmic axes."""

    title: str
    x_label: str
    y_label: str
    series: tuple[Series, ...]
    log: str = "xy"


@dataclass(frozen=True)
class Finding:
    """One statement and its evidence. `verdict` is None where something is only measured, and
    `interval` is a 95% interval for `estimate`. `slack` is a bound over the value that it bounds,
    in the tightest case found."""

    name: str
    statement: str
    verdict: Verdict | None
    reason: str
    role: Role = Role.CLAIM
    basis: Basis = Basis.SAMPLING
    estimate: float | None = None
    interval: Interval | None = None
    details: tuple[str, ...] = ()
    plots: tuple[Plot, ...] = field(default=(), repr=False)
    slack: float | None = None
    hypotheses: str = ""
    source: str = ""

    @property
    def outcome(self) -> Verdict | None:
        """What this finding does to its report. A control that survives shows a blunt check."""
        if self.role is Role.CLAIM:
            return self.verdict
        if self.role in (Role.NOTE, Role.NOT_RUN):
            return None
        return Verdict.HOLDS if self.verdict is Verdict.REFUTED else Verdict.INCONCLUSIVE

    @property
    def label(self) -> str:
        verdict = str(self.verdict or ("not run" if self.role is Role.NOT_RUN else "noted"))
        expected = {Role.CONTROL: "refuted, as it must be", Role.ERRATUM: "wrong as printed"}
        return expected.get(self.role, verdict) if self.outcome is Verdict.HOLDS else verdict

    @property
    def heading(self) -> str:
        prefixes = {Role.CONTROL: "False variant: ", Role.ERRATUM: "As printed: "}
        return prefixes.get(self.role, "") + self.statement

    def __str__(self) -> str:
        return f"{self.heading}: {self.label}. {self.reason}"


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    return Verdict.of_all(f.outcome for f in findings if f.outcome is not None)


@dataclass(frozen=True, repr=False)
class Report:
    """The findings of one audit or study, with the seed that repeats them and the time taken."""

    title: str
    findings: tuple[Finding, ...]
    seed: int
    seconds: float

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    @property
    def reason(self) -> str:
        deciding = [finding for finding in self.findings if finding.outcome is self.verdict]
        if self.verdict is not Verdict.HOLDS:
            return str(deciding[0]) if deciding else "Nothing was checked."
        claims = sum(finding.role is Role.CLAIM for finding in deciding)
        controls = sum(finding.role is Role.CONTROL for finding in deciding)
        errata = len(deciding) - claims - controls
        rejected = f", and every false variant ({controls}) is refuted" if controls else ""
        held = f"All {claims} claims hold" if claims > 1 else "The claim holds"
        return f"{held}{rejected}." + (f" Wrong as printed: {errata}." if errata else "")

    def __getitem__(self, name: str) -> Finding:
        by_name = {finding.name: finding for finding in self.findings}
        if name not in by_name:
            raise KeyError(f"no finding is named {name!r}: choose from {', '.join(by_name)}")
        return by_name[name]

    def __repr__(self) -> str:
        lines = [f"{self.title}: {self.verdict}", self.reason, ""]
        return "\n".join(lines + [f"- {finding}" for finding in self.findings])
