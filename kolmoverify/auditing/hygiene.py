"""Whether a path depends on its own noise alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench
from kolmoverify.evidence import Basis, Finding, Role, Verdict
from kolmoverify.noise import INPUTS, shape_of
from kolmoverify.simulation import scalar

STEPS, PATHS, FEWER = 3, 12, 5
SHARE_OF_THE_TIME = 1 / 8  # of each step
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
        return self.change > SHARE_OF_THE_TIME**0.5


def flaw(bench: Bench) -> Flaw:
    """The paths differ from the second step on, and a state does from the third."""
    setup, stepper = bench.setup, bench.stepper
    h, m = SHARE_OF_THE_TIME * (setup.T - setup.t0), setup.sde.structure.noise_dim
    random = np.random.default_rng(0)
    drawn = {
        name: torch.from_numpy(random.normal(size=(STEPS, PATHS, *shape_of(name, m))))
        * h ** (INPUTS[name].power / 2)
        for name in stepper.inputs
    }

    def ends(paths: int) -> Tensor:
        carry = stepper.start(setup.x0.repeat(paths, 1))
        for step in range(STEPS):
            inputs = {name: values[step, :paths] for name, values in drawn.items()}
            carry = stepper.step(scalar(setup.t0 + step * h), scalar(h), carry, inputs)
        return carry.x.detach()[:FEWER]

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
