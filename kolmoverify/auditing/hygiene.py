"""Whether a path depends on its own noise alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench
from kolmoverify.evidence import Basis, Finding, Role, Verdict
from kolmoverify.simulation import Sweep, Track

STEPS, PATHS, FEWER = 8, 12, 5
CALLS = 3 * STEPS
ROUNDING = 1e-12
# An implicit step may stop iterating when the whole batch has converged.
SOLVER_TOLERANCE = 1e-4

HIDDEN_RANDOMNESS = "the step draws random numbers of its own"
BATCH_DEPENDENCE = "a path depends on the other paths in its batch"


class Flaw(NamedTuple):
    """`kind` is "" where there is none. `change` is its effect relative to how far paths move."""

    kind: str = ""
    change: float = 0.0

    @property
    def is_as_large_as_the_noise(self) -> bool:
        """A term of size h, such as an area, changes a path by about sqrt(h) of its move."""
        return self.change > STEPS**-0.5


def flaw(bench: Bench) -> Flaw:
    setup = bench.setup
    stepper = setup.stepper(bench.stepper.scheme, compile=False)

    def ends(paths: int) -> Tensor:
        sweep = Sweep([Track(stepper, STEPS)], setup.x0, setup.T, seed=0)
        return next(sweep.blocks(range(paths))).finish()[0][:FEWER]

    def largest(difference: Tensor) -> float:
        return float(difference.nan_to_num(0.0, 0.0, 0.0).abs().max())

    first = ends(PATHS)
    move = max(largest(first - setup.x0), torch.finfo(first.dtype).tiny)
    for kind, paths, tolerance in (
        (HIDDEN_RANDOMNESS, PATHS, ROUNDING),
        (BATCH_DEPENDENCE, FEWER, SOLVER_TOLERANCE),
    ):
        change = largest(ends(paths) - first) / move
        if change > tolerance:
            return Flaw(kind, change)
    return Flaw()


def independence(flaws: dict[str, Flaw]) -> Finding:
    """`flaws` is by problem. Hidden randomness alone breaks no weak order, so it only informs."""
    statement = "A path depends on its own noise alone"
    for kind, role, remedy in (
        (BATCH_DEPENDENCE, Role.CLAIM, "Look for a sum, mean or norm that lacks dim=1."),
        (HIDDEN_RANDOMNESS, Role.NOTE, "Ask for them with needs=, so that levels can be coupled."),
    ):
        for problem, (name, change) in flaws.items():
            if name == kind:
                reason = (
                    f"On {problem}, {name}: that changes it by {change:.1g} of its move. {remedy}"
                )
                return Finding(
                    "independence", statement, Verdict.REFUTED, reason, role, Basis.EXACT
                )
    reason = "Paths are the same when run again, and in a smaller batch."
    return Finding("independence", statement, Verdict.HOLDS, reason, basis=Basis.EXACT)
