"""What each order requires of a step."""

from dataclasses import dataclass

PATHWISE, MEAN, MOMENTS = "pathwise", "mean", "moments"


@dataclass(frozen=True)
class Requirement:
    """An error of this `kind` and of size h^(halves / 2) must vanish.

    It is the error that each step adds. If it `is_offset`, it is instead one that a scheme with
    state makes once, at its start or by holding noise back.
    """

    kind: str
    halves: int
    is_offset: bool = False

    @property
    def needed_from(self) -> float:
        """The lowest order that needs it. Over 1 / h steps, errors in moments add up, and
        pathwise errors of mean zero add up like a random walk."""
        lost_in_adding_up = 0.5 if self.kind == PATHWISE else 1.0
        order_left = self.halves / 2 - (0.0 if self.is_offset else lost_in_adding_up)
        return max(0.5, order_left + 0.5)

    @property
    def degree(self) -> int:
        """Of a rule for its means. A term of size h^(k / 2) mostly has degree k in the inputs."""
        return 3 if self.halves <= 3 else 5
