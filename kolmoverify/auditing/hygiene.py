"""Whether a path depends on its own noise alone."""

import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench
from kolmoverify.evidence import Basis, Finding, Role, Verdict
from kolmoverify.simulation import Sweep, Track

STEPS, PATHS, FEWER = 8, 12, 5
# An implicit step may stop iterating when the whole batch has converged.
SOLVER_TOLERANCE = 1e-4

HIDDEN_RANDOMNESS = "the step draws random numbers of its own"
BATCH_DEPENDENCE = "a path depends on the other paths in its batch"


def flaw(bench: Bench) -> tuple[str, float]:
    """The flaw, or "", and the change that it makes relative to how far paths move."""
    setup = bench.setup
    stepper = setup.stepper(bench.stepper.scheme, compile=False)

    def ends(paths: int) -> Tensor:
        sweep = Sweep([Track(stepper, STEPS)], setup.x0, setup.T, seed=0)
        return next(sweep.blocks(range(paths))).finish()[0][:FEWER]

    first = ends(PATHS)
    move = (
        (first - setup.x0)
        .nan_to_num(0.0, 0.0, 0.0)
        .abs()
        .max()
        .clamp(min=torch.finfo(first.dtype).tiny)
    )
    for name, other, tolerance in (
        (HIDDEN_RANDOMNESS, ends(PATHS), 1e-12),
        (BATCH_DEPENDENCE, ends(FEWER), SOLVER_TOLERANCE),
    ):
        change = float((other - first).nan_to_num(0.0, 0.0, 0.0).abs().max() / move)
        if change > tolerance:
            return name, change
    return "", 0.0


def independence(flaws: dict[str, tuple[str, float]]) -> Finding:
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
