"""The three verdicts, and the error rate that they share."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

ERROR_RATE = 1e-3
"""The chance that sampling noise alone turns any verdict of one audit or study."""
CHECKS_PER_RUN = 20
"""The chances of single checks add up at worst, so each gets this share of ERROR_RATE."""
RATE_PER_CHECK = ERROR_RATE / CHECKS_PER_RUN


class Verdict(StrEnum):
    HOLDS = "holds"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"

    @classmethod
    def of(cls, true: object) -> "Verdict":
        """For a statement that was settled by computation."""
        return cls.HOLDS if true else cls.REFUTED

    @classmethod
    def of_all(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """One refutation decides. No evidence at all is inconclusive."""
        seen = set(verdicts)
        if cls.REFUTED in seen:
            return cls.REFUTED
        return cls.HOLDS if seen == {cls.HOLDS} else cls.INCONCLUSIVE


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    @classmethod
    def around(cls, centre: float, radius: float) -> "Interval":
        return cls(float(centre - radius), float(centre + radius))

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high

    def __str__(self) -> str:
        return f"[{self.low:.4g}, {self.high:.4g}]"

    def at_most(self, bound: float) -> Verdict:
        """Whether the quantity is at most `bound`. An interval with NaN is inconclusive."""
        if self.high <= bound:
            return Verdict.HOLDS
        return Verdict.REFUTED if self.low > bound else Verdict.INCONCLUSIVE

    def within(self, allowed: "Interval") -> Verdict:
        mirrored = Interval(-self.high, -self.low)
        return Verdict.of_all([self.at_most(allowed.high), mirrored.at_most(-allowed.low)])


def quantile(miss: float = RATE_PER_CHECK, freedom: int | None = None) -> float:
    """How many standard errors leave the chance `miss` outside, on both sides together."""
    from scipy.special import ndtri, stdtrit  # slow to load, and predicting never needs it

    return float(-ndtri(miss / 2) if freedom is None else -stdtrit(freedom, miss / 2))
