"""Run whole paths of one scheme on one problem, within the budget, and say what they show."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kolmoverify.auditing import planted
from kolmoverify.auditing.budget import Budget
from kolmoverify.auditing.convergence import DIFFERENCES, ERRORS, Bench, Convergence
from kolmoverify.auditing.pilot import Pilot, ladder
from kolmoverify.auditing.policy import LIMIT_ORDER, Seen
from kolmoverify.evidence import ErrorCurve, Interval, Verdict
from kolmoverify.evidence.rates import (
    BLOW_UP,
    LEAST_LEVELS,
    ORDER_SPACING,
    REFERENCE,
    ROUNDING,
    SAMPLING,
)

LEVELS = LEAST_LEVELS + 2  # so that one may be lost at each end
ROUGH_SPACING = 0.25  # outside the theorems, orders need not be multiples of 1/2
# The mean of n squared normal errors has a root with the standard error 1 / sqrt(2 n). With 128
# paths that is 6%, inside the tenth that a level needs, and 1,024 leave room for heavy tails.
FEWEST_PATHS, USUAL_PATHS, USUAL_PATHS_IN_LAW = 128, 1024, 8192
FIRST_LOOK_SECONDS = 0.15
MOST_STEPS, MOST_PATHS = 2**22, 2**32
STREAMS_PER_PROBLEM = 64
MOST_BREADTH_OF_THE_REFERENCE = 64  # tails that still blur its slope are a roughness of their own
# Of the reference's steps to the smallest of the scheme's. An error of order 1 is resolved when
# it is 10 times the reference's, so 8 loses only the finest level. Where that is too dear, 2
# still shows a wrong limit, and the differences give the slope.
FINE_REFERENCE, COARSE_REFERENCE = 8, 2
WITHOUT_PAYOFF, PAYOFF = slice(-1), slice(-1, None)


@dataclass(frozen=True)
class Size:
    """Of a look: its steps are `depth` times smaller than those of the first look at a smooth
    problem, and it has `breadth` times the paths."""

    depth: int = 1
    breadth: int = 1
    is_needed: bool = False
    """A verdict is waiting for it."""


@dataclass(frozen=True)
class Reading:
    """What one look showed. `curve` is of ERRORS or of DIFFERENCES, as `quantity` says."""

    seen: Seen
    text: str
    curve: ErrorCurve | None = None
    quantity: str = ERRORS
    estimate: float | None = None
    interval: Interval | None = None
    hidden_fault: float = math.inf

    @property
    def levels_lost_to_noise(self) -> int:
        """Of the smallest steps, below those that the reading rests on."""
        curve = self.curve
        return curve.floors[curve.resolved.stop :].count(SAMPLING) if curve else 0


class WholePaths:
    """Errors are in units of each coordinate's mean move. A look that the budget does not allow
    returns None. Looks share their runs where they can."""

    def __init__(self, bench: Bench, seed: int, number: int, budget: Budget) -> None:
        self.bench, self.pilot = bench, Pilot(bench)
        self._seed, self._budget = seed, budget
        self._first_stream = STREAMS_PER_PROBLEM * number
        self._runs: dict[tuple[Any, ...], Any] = {}
        self._first_paths: dict[tuple[Any, ...], int] = {}

    @property
    def cost(self) -> int:
        return sum(run.cost for run in self._runs.values())

    def limit(self, size: Size, *, pathwise: bool) -> Reading | None:
        """Whether the scheme approaches the truth: path by path, or else in law."""
        if (run := self._convergence(size, truth=True)) is None:
            return None
        curve = run.strong()
        if curve.floors[-1] == BLOW_UP:
            count = f"{run.blown_up[-1]:,} of {run.paths:,} paths"
            return Reading(Seen.BLOW_UP, f"{count} blow up at h = {curve.h[-1]:.2g}.", curve)
        reading = _read(curve, ERRORS, LIMIT_ORDER)
        subject = "Paths are"
        if not (pathwise or reading.seen in (Seen.CLEAR, Seen.NO_ERROR) or _on_floor(curve)):
            curve, subject = run.weak(ERRORS, WITHOUT_PAYOFF), "Its law is"
            reading = _read(curve, ERRORS, LIMIT_ORDER)
        error, h = curve.errors.value, curve.h
        if reading.seen is Seen.SHORT:
            first, last = curve.resolved[0], curve.resolved[-1]
            text = (
                f"The error does not vanish at any useful rate: it is {error[first]:.2g} of the "
                f"mean move at h = {h[first]:.2g}, and {error[last]:.2g} at h = {h[last]:.2g}."
            )
            return Reading(Seen.SHORT, text, curve)
        seen = Seen.CLEAR if _on_floor(curve) and not curve.is_exact else reading.seen
        text = f"{subject} {error[-1]:.1g} of the mean move from the truth at h = {h[-1]:.2g}."
        return Reading(seen, text, curve)

    def strong(self, size: Size, *, order: float, rough: bool) -> Reading | None:
        # Smaller steps need no reference, since differences fall at the same rate as errors.
        truth = size.depth == 1 or self._has_exact
        if (run := self._convergence(size, truth=truth)) is None:
            return None
        quantity = ERRORS if truth and not _hidden_by_reference(run.strong()) else DIFFERENCES
        spacing = ROUGH_SPACING if rough else ORDER_SPACING
        reading = _read(run.strong(quantity), quantity, order, spacing)
        if reading.seen is not Seen.NOISY:
            return reading
        # The mean error is below the RMS error, so it can object too, and its tails are lighter.
        in_mean = _read(run.strong(quantity, power=1), quantity, order)
        if in_mean.seen is not Seen.SHORT:
            return reading
        return replace(in_mean, text=f"The mean absolute error decides. {in_mean.text}")

    def weak(self, size: Size, *, order: float) -> Reading | None:
        if (run := self._for_law(size)) is None:
            return None
        quantity = ERRORS if self._has_exact else DIFFERENCES
        reading = _read(run.weak(quantity, WITHOUT_PAYOFF), quantity, order)
        if self.bench.problem.expectation is None:
            return reading
        # Differences between step sizes can hide a bias that the exact mean shows.
        bias = run.bias(self.bench.problem.expectation)
        against_exact = _read(bias, ERRORS, order)
        lingers = not bias.floors[-1] and against_exact.seen is not Seen.CLEAR
        if not (lingers or against_exact.seen is Seen.SHORT):
            return reading
        left = (
            f"Against the exact mean the bias is still {bias.errors.value[bias.resolved[-1]]:.2g}."
        )
        return replace(against_exact, text=f"{left} {against_exact.text}")

    def faults(self, size: Size, *, order: float, pathwise: bool) -> Reading | None:
        """How large a fault could hide in the terms that this order needs."""
        steps = ladder(self.pilot.first * size.depth, LEVELS)[-1 if pathwise else -2]

        def make(stream: int) -> planted.Regression:
            return planted.Regression(
                self.bench, self.pilot, self._twins, steps, self._seed, stream, pathwise=pathwise
            )

        usual = USUAL_PATHS if pathwise else USUAL_PATHS_IN_LAW
        if (run := self._grown(("faults", pathwise, steps), make, usual, size)) is None:
            return None
        shares = [s for s in run.shares() if s.term != planted.ITERATED or order > LIMIT_ORDER]
        lacks_twin = planted.ITERATED not in self._twins[1] and not self._is_additive
        if pathwise and order > LIMIT_ORDER and lacks_twin:
            return Reading(Seen.NO_ERROR, "The equation is too large for a reference of order 1.")
        return _read_shares(shares, run.h)

    def reference_keeps_its_order(self) -> bool:
        """If it does not, the equation may deny any scheme its order. Too few paths must not
        excuse a scheme, so they grow while the budget lasts."""
        bench, size = self.bench.with_reference(), Size(depth=4, is_needed=True)
        order = bench.stepper.scheme.order("strong", bench.setup.sde.structure.classes)
        assert order is not None

        def make(stream: int) -> Convergence:
            steps = ladder(self.pilot.first * size.depth, LEVELS + 1)
            return Convergence(bench, steps, self._seed, truth=False, scale=self.pilot.scale)

        while run := self._grown(("reference",), make, USUAL_PATHS, size):
            reading = _read(run.strong(DIFFERENCES), DIFFERENCES, order)
            if reading.seen is not Seen.NOISY or size.breadth >= MOST_BREADTH_OF_THE_REFERENCE:
                return reading.seen in (Seen.CLEAR, Seen.NO_ERROR)
            size = replace(size, breadth=4 * size.breadth)
        return False

    def payoff_errors(self) -> tuple[ErrorCurve, str] | None:
        """The weak error of the problem's own payoff, and the quantity that stands for it."""
        if (run := self._for_law(Size())) is None:
            return None
        if self.bench.problem.expectation is not None:
            return run.bias(self.bench.problem.expectation), ERRORS
        quantity = ERRORS if self._has_exact else DIFFERENCES
        return run.weak(quantity, PAYOFF), quantity

    def level_differences(self) -> ErrorCurve | None:
        run = self._convergence(Size(), truth=True)
        return None if run is None else run.strong(DIFFERENCES)

    @property
    def _has_exact(self) -> bool:
        return self.bench.problem.exact is not None

    @property
    def _is_additive(self) -> bool:
        return "additive" in self.bench.setup.sde.structure.classes

    @functools.cached_property
    def _twins(self) -> Any:
        return planted.twins(self.bench)

    def _probes(self, x: Tensor) -> Tensor:
        """The payoff comes last."""
        payoff = self.bench.payoff(x) if self.bench.problem.payoff else x.T[:1]
        return torch.cat([self.pilot.probes(x), payoff])

    def _for_law(self, size: Size) -> Convergence | None:
        # A run of its own is cheap for a compiled step, and otherwise not worth a first look.
        if size.depth == size.breadth == 1 and not self.bench.stepper.is_fused:
            return self._convergence(size, truth=True)
        return self._convergence(size, truth=self._has_exact, in_law=True)

    def _convergence(self, size: Size, *, truth: bool, in_law: bool = False) -> Convergence | None:
        # A weak error falls faster than its noise, so it is resolved best at larger steps.
        steps = ladder(self.pilot.first * size.depth // (2 if in_law else 1), LEVELS)

        def make(stream: int) -> Convergence:
            options: dict[str, Any] = {
                "stream": stream,
                "truth": truth,
                "powers": (2, 1),
                "probes": self._probes,
                "scale": self.pilot.scale,
            }
            run = Convergence(self.bench, steps, self._seed, refinement=FINE_REFERENCE, **options)
            if run.price.per_path * 2 * FEWEST_PATHS <= FIRST_LOOK_SECONDS:
                return run
            return Convergence(
                self.bench, steps, self._seed, refinement=COARSE_REFERENCE, **options
            )

        if steps[-1] > MOST_STEPS:
            return None
        usual = USUAL_PATHS_IN_LAW if in_law else USUAL_PATHS
        return self._grown(("errors", in_law, truth, steps[0]), make, usual, size)

    def _grown(
        self, key: tuple[Any, ...], make: Callable[[int], Any], usual: int, size: Size
    ) -> Any:
        """The run of this key, made if it is new, with the paths of that size, or else None."""
        if key not in self._runs:
            run = self._runs[key] = make(self._first_stream + len(self._runs) % STREAMS_PER_PROBLEM)
            seconds = FIRST_LOOK_SECONDS * size.depth
            self._first_paths[key] = run.price.paths_within(seconds, FEWEST_PATHS, usual)
        run, wanted = self._runs[key], self._first_paths[key] * size.breadth
        if run.paths < wanted:
            added, price = wanted - run.paths, run.price
            if wanted > MOST_PATHS or not self._budget.allows(
                price.for_paths(added), is_needed=size.is_needed, eager_steps=price.eager_steps
            ):
                return None
            with self._budget.spending(lambda: run.price.for_paths(added)):
                run.add(added, self._budget.tick)
        return run


def _on_floor(curve: ErrorCurve) -> bool:
    """The scheme is as close to the truth as the truth can tell."""
    return curve.floors[-1] in (REFERENCE, ROUNDING)


def _hidden_by_reference(errors: ErrorCurve) -> bool:
    return REFERENCE in errors.floors and len(errors.resolved) <= LEAST_LEVELS


def _read(
    curve: ErrorCurve, quantity: str, order: float, spacing: float = ORDER_SPACING
) -> Reading:
    judgement = curve.judge(order, spacing)
    if curve.is_exact:
        seen = Seen.NO_ERROR
    elif curve.blows_up:
        seen = Seen.BLOW_UP
    elif judgement.verdict is not Verdict.INCONCLUSIVE:
        seen = Seen.CLEAR if judgement.verdict is Verdict.HOLDS else Seen.SHORT
    elif curve.is_noisy:
        seen = Seen.NOISY
    else:
        seen = Seen.LOW if curve.is_below(order) else Seen.DRIFTING
    return Reading(seen, judgement.reason, curve, quantity, judgement.estimate, judgement.interval)


def _read_shares(shares: list[planted.Share], h: float) -> Reading:
    if not all(math.isfinite(share.bound) for share in shares):
        return Reading(Seen.BLOW_UP, f"Paths blow up at h = {h:.2g}.")
    if lasting := [share for share in shares if share.stays]:
        share = max(lasting, key=lambda share: share.effect)
        text = f"At h = {h:.2g} it acts as if the {share.term} were off by {share.value:+.1%}."
        return Reading(Seen.SHORT, text)
    if not shares:
        return Reading(Seen.NO_ERROR, "The equation has no term to get wrong.", hidden_fault=0.0)
    share = max(shares, key=lambda share: share.bound)
    text = (
        f"At h = {h:.2g}, a fault of over {100 * share.bound:.2g}% in the {share.term} would show."
    )
    # The estimate and its change hold about one standard error each, and the radius three.
    noisy = share.radius > share.bound / 3
    return Reading(Seen.NOISY if noisy else Seen.DRIFTING, text, hidden_fault=share.bound)
