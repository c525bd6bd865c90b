"""The distance from a solution to the true u, as users see it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Distance:
    """A root mean square over the box. If the interval reaches zero, it is not `resolved`, and
    `estimate` is the upper bound `high`."""

    estimate: float
    low: float
    high: float

    @property
    def resolved(self) -> bool:
        return self.low > 0

    def __str__(self) -> str:
        if math.isinf(self.high):
            return "unknown"
        if self.resolved:
            return f"{self.estimate:.2g} in [{self.low:.2g}, {self.high:.2g}]"
        return f"at most {self.high:.2g}"


@dataclass(frozen=True)
class Error(Distance):
    """The whole error. `regression` is the part against the finest level's function, and `bias`
    that function's own. `constant` and `affine` are the errors of the best such fits.

    An outcome with a chance below `rarest` may have been missed, and so may a feature that fills
    less than the share `narrowest` of the box. `reason` says why `high` is infinite, if it is.
    """

    regression: Distance
    bias: Distance
    constant: float
    affine: float
    rarest: float = 1.0
    narrowest: float = 1.0
    reason: str = ""

    @classmethod
    def unknown(cls, reason: str) -> "Error":
        unbounded = Distance(math.inf, 0.0, math.inf)
        return cls(math.inf, 0.0, math.inf, unbounded, unbounded, math.inf, math.inf, reason=reason)

    def __str__(self) -> str:
        if math.isinf(self.high):
            return f"unknown, as {self.reason}"
        text = (
            f"{super().__str__()} (regression {self.regression}; time-step bias {self.bias}). "
            f"The best constant has {self.constant:.2g}, and the best affine fit {self.affine:.2g}"
        )
        if self.rarest == self.narrowest == 1:  # as in a model that is older than these fields
            return text
        return (
            f"{text}. Outcomes rarer than {self.rarest:.1g}, or features on less than "
            f"{self.narrowest:.1g} of the box, may have been missed"
        )
