"""What is kept about a training: how far it has come, and how its solution came about."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

FINISHED = "finished"
NOT_REACHED = "target not reached"
NO_BETTER = "no better than a constant"
ERROR_UNKNOWN = "error unknown"
INTERRUPTED = "interrupted"
FAILED = "failed"


@dataclass(frozen=True)
class Training:
    """How a solution came about. `levels` are the step counts of its labels, `seconds` includes
    the `error_seconds` spent on the error estimate, and `history` has one row per record."""

    problem: str = ""
    recipe: str = ""
    scheme: str = ""
    seed: int = 0
    status: str = FINISHED
    levels: Sequence[int] = ()
    steps: int = 0
    seconds: float = 0.0
    error_seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    history: Sequence[dict[str, float]] = field(default=(), repr=False)


@dataclass
class Position:
    """How far a run has come. `progress` goes from 0 to 1."""

    step: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    """What a run needs, besides its tensors, to go on. `seconds` and `steps` are its budget, and
    `spent` is the time of the runs before it. `plan` holds the numbers that its pilot chose."""

    plan: dict[str, Any]
    seconds: float | None
    steps: int | None
    spent: float
    position: Position
