"""Samples of a payoff on each level, coupled to the level below."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.evidence import Moments
from kolmoverify.simulation import Carry, PathFunctional, Setup, Stepper, Sweep, Track

Payoff = Callable[[Tensor], Tensor] | PathFunctional


@dataclass
class Rung:
    """What is known of one level: the payoff at `steps`, at the next coarser count, and their
    difference. `fine` also counts the paths that were run without a coarse twin."""

    steps: int
    coarse_steps: int
    fine: Moments = Moments()  # noqa: RUF009 (immutable)
    coarse: Moments = Moments()  # noqa: RUF009
    difference: Moments = Moments()  # noqa: RUF009
    blown_up: int = 0
    cost: int = 0

    @property
    def is_finite(self) -> bool:
        return not self.blown_up and math.isfinite(self.fine.m4 + self.difference.m4)

    def add(self, other: "Rung") -> None:
        self.fine += other.fine
        self.coarse += other.coarse
        self.difference += other.difference
        self.blown_up += other.blown_up
        self.cost += other.cost


class Ladder:
    """Level l takes `first_steps * refinement^l` steps, and draws from stream l of the seed."""

    def __init__(
        self,
        setup: Setup,
        stepper: Stepper,
        payoff: Payoff,
        seed: int,
        first_steps: int = 1,
        refinement: int = 2,
    ) -> None:
        self.setup, self.stepper, self.payoff, self.seed = setup, stepper, payoff, seed
        self.first_steps, self.refinement = first_steps, refinement
        self.rungs: list[Rung] = []
        self.paths_differ = False

    @property
    def next_steps(self) -> int:
        return self.first_steps * self.refinement ** len(self.rungs)

    @property
    def cost(self) -> int:
        return sum(rung.cost for rung in self.rungs)

    def extend(self, paths: int) -> None:
        self.rungs.append(Rung(self.next_steps, self.rungs[-1].steps if self.rungs else 0))
        self.sample(len(self.rungs) - 1, paths)

    def sample(
        self,
        level: int,
        paths: int,
        *,
        coupled: bool = True,
        report: Callable[[int], None] = lambda cost: None,
    ) -> None:
        """`report` is given the cost of all levels so far."""
        rung, ranks = self.rungs[level], self.setup.runtime.ranks
        counts = [rung.steps, rung.coarse_steps] if coupled and level else [rung.steps]
        tracks = [Track(self.stepper, steps) for steps in counts]
        sweep = Sweep(tracks, self.setup.x0, self.setup.T, self.seed, stream=level)
        job, new = (
            range(rung.fine.count, rung.fine.count + paths),
            Rung(rung.steps, rung.coarse_steps),
        )
        for block in sweep.blocks(job, shared=True):
            ends = block.finish()
            values = [self._value(carry)[: len(block.paths)] for carry in block.carries]
            self.paths_differ = self.paths_differ or bool((ends[0] != ends[0][0]).any())
            new.cost += sum(counts) * len(block.paths)
            new.fine += Moments.of(values[0])
            if len(values) == 2:
                new.coarse += Moments.of(values[1])
                new.difference += Moments.of(values[0] - values[1])
            # A payoff such as x > 1 would hide a NaN, so the states are checked as well.
            if not sum(part.sum() for part in (*ends, *values)).isfinite():  # type: ignore[union-attr]
                new.blown_up += int((~torch.column_stack([*ends, *values]).isfinite().all(1)).sum())
                break
            report(self.cost + ranks.count * new.cost)
        for part, differ in ranks.gather((new, self.paths_differ), sweep.name(job)):
            rung.add(part)
            self.paths_differ |= differ

    def _value(self, carry: Carry) -> Tensor:
        payoff, x = self.payoff, carry.x
        with arguments.hint_at_constants():
            value = (
                payoff.value(x, carry.memory) if isinstance(payoff, PathFunctional) else payoff(x)
            )
        return checked_payoff(value, x).detach().double()


def checked_payoff(value: object, x: Tensor) -> Tensor:
    """The payoff's result as a tensor. NumPy arrays and booleans are welcome."""
    shape = tuple(getattr(value, "shape", ()))
    if shape != (len(x),):
        raise InputError(
            f"payoff returned a {type(value).__name__} of shape {shape} for x of shape "
            f"{tuple(x.shape)}: return one number per path, shape ({len(x)},), as x[:, 0] does."
        )
    return torch.as_tensor(value, device=x.device)
