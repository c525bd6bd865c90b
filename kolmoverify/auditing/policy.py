"""From the evidence on one claim and one problem to a verdict. Nothing here runs a scheme.

`decide` also names the evidence that would help most. The auditor gathers that while its budget
lasts, and asks again. docs/verdicts.md has the same rules in the same order.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from kolmoverify.evidence import Verdict

LIMIT_ORDER = 0.5
"""Converging at all counts as this order, the lowest that can be claimed."""
LARGEST_HIDDEN_FAULT = 0.01
"""A claim holds only if a coefficient that is off by this share would have shown."""
HIGHEST_PLANTED_ORDER = 1.0
"""Faults are planted in the reference solver, which has only the terms up to this order."""
JUMP_ORDER = 0.75
"""The most on a fixed grid if the drift jumps (Müller-Gronbach and Yaroslavtseva, 2023)."""

# A slope that is half an order short over four halvings of h looks the same as an error constant
# that grows by 4. A ladder of steps that are 16 times smaller shares no step with those four, so
# one change of the constant cannot fool both. Where one step says nothing, or the equation is
# rough, there is no proof to overrule, and steps that are 4 times smaller suffice.
CONFIRMED_OVER, CONFIRMED_AGAINST_ONE_STEP = 4, 16
CURIOUS_LOOKS = 3
"""Whole paths that do not object to a clean step get this many looks to find their slope."""


class OneStep(Enum):
    """What the order conditions say, without sampling noise."""

    MET = auto()
    DEFECT = auto()
    SILENT = auto()


class Seen(Enum):
    """What the latest look at whole paths showed."""

    NOT_RUN = auto()
    NO_ERROR = auto()
    """None but rounding."""
    CLEAR = auto()
    """The slope excludes the order below."""
    NOISY = auto()
    DRIFTING = auto()
    """It has not settled at these step sizes."""
    LOW = auto()
    """The slope is short of the claim, but may yet rise."""
    SHORT = auto()
    """The slope is short of the claim, and not rising."""
    BLOW_UP = auto()


class Equation(Enum):
    REGULAR = auto()
    """Smooth where paths go, so the order theorems apply."""
    KINKED = auto()
    """The reference solver keeps its order, but other right schemes may not."""
    ROUGH = auto()
    JUMPS = auto()


class Limit(Enum):
    """The ruling on the limit, on the same problem."""

    RIGHT = auto()
    OPEN = auto()
    WRONG_PATHS = auto()
    """Path by path. The law may still be right."""
    WRONG_LAW = auto()


@dataclass(frozen=True)
class Sighting:
    """All the looks at one quantity on whole paths."""

    seen: Seen = Seen.NOT_RUN
    looks: int = 0
    short_over: float = 0.0
    """The factor by which h has fallen since a deficit was first seen, or 0 if none stands."""
    hidden_fault: float = math.inf
    """For planted faults: the largest share by which a coefficient could still be off."""
    is_blurred: bool = False
    """Sampling noise hides the smallest steps that were run."""


@dataclass(frozen=True)
class Evidence:
    """`order` is None for the limit itself. `slope` follows the error as h falls, and `faults`
    compares the error with the marks that planted faults leave."""

    order: float | None
    pathwise: bool
    one_step: OneStep
    slope: Sighting = Sighting()
    faults: Sighting = Sighting()
    limit: Limit = Limit.RIGHT
    equation: Equation = Equation.REGULAR
    tied: bool = False
    """The scheme is written for this equation, so a rough equation does not excuse it."""
    principal: bool = True
    """The claim needs positive evidence on this problem. Others can only object."""
    wants_paths: bool = True
    """Whole paths run even if one step is clean, as far as the budget goes."""
    has_state: bool = False
    """A few steps cannot show a state that grows slowly, so whole paths must run."""
    truncating: bool = False
    """The step still tames or truncates these states at the smallest h that can be read."""


class Ground(Enum):
    """Why a ruling is as it is."""

    STILL_TRUNCATING = auto()
    DEFECT = auto()
    WRONG_LIMIT = auto()
    OUTSIDE_THE_THEOREMS = auto()
    NOT_RUN = auto()
    BLOW_UP = auto()
    DEFICIT = auto()
    UNCONFIRMED_DEFICIT = auto()
    NO_OBJECTION = auto()
    OPEN_LIMIT = auto()
    CONDITIONS_MET = auto()
    NO_ERROR = auto()
    JUMP_CAPS_THE_ORDER = auto()
    BEYOND_WHOLE_PATHS = auto()
    UNRESOLVED_SLOPE = auto()
    FAULT_COULD_HIDE = auto()
    PATHS_SHOW_IT = auto()


class Source(Enum):
    SLOPE = auto()
    FAULTS = auto()


class Action(Enum):
    FIRST_LOOK = auto()
    MORE_PATHS = auto()
    SMALLER_STEPS = auto()


@dataclass(frozen=True)
class Ruling:
    """A `verdict` of None means that this problem does not count. `source` is the evidence on
    whole paths that the ruling rests on, and `action` would add to it."""

    verdict: Verdict | None
    ground: Ground
    source: Source = Source.SLOPE
    action: Action | None = None


def decide(evidence: Evidence) -> Ruling:
    """The first rule that applies gives the ruling."""
    return _before_paths(evidence) or _objection(evidence) or _support(evidence)


def _before_paths(e: Evidence) -> Ruling | None:
    if e.truncating and e.one_step is not OneStep.MET:
        return Ruling(Verdict.INCONCLUSIVE if e.principal else None, Ground.STILL_TRUNCATING)
    if e.limit is Limit.WRONG_LAW or (e.limit is Limit.WRONG_PATHS and e.pathwise):
        return Ruling(Verdict.REFUTED, Ground.WRONG_LIMIT)
    if e.limit is Limit.WRONG_PATHS:
        verdict = Verdict.REFUTED if e.one_step is OneStep.DEFECT else Verdict.INCONCLUSIVE
        return Ruling(verdict, Ground.WRONG_LIMIT)
    if e.one_step is OneStep.DEFECT:
        return Ruling(Verdict.REFUTED, Ground.DEFECT)
    if e.equation in (Equation.ROUGH, Equation.JUMPS) and not e.tied:
        return Ruling(None, Ground.OUTSIDE_THE_THEOREMS)
    return None


def _objection(e: Evidence) -> Ruling | None:
    # A weak order needs far too many paths to be screened on every problem.
    worth_screening = e.principal or e.pathwise or e.order is None
    if e.slope.seen is Seen.NOT_RUN:
        if (e.one_step is OneStep.SILENT and worth_screening) or (e.has_state and e.wants_paths):
            return Ruling(Verdict.INCONCLUSIVE, Ground.NOT_RUN, action=Action.FIRST_LOOK)
        return None
    overrules = e.one_step is OneStep.MET and e.equation in (Equation.REGULAR, Equation.KINKED)
    needed = CONFIRMED_AGAINST_ONE_STEP if overrules else CONFIRMED_OVER
    for source, sighting in ((Source.SLOPE, e.slope), (Source.FAULTS, e.faults)):
        if sighting.seen is Seen.BLOW_UP:
            return Ruling(Verdict.INCONCLUSIVE, Ground.BLOW_UP, source)
        if e.truncating:  # at these step sizes the error is the truncation's
            return None
        if sighting.seen is Seen.SHORT and sighting.short_over >= needed:
            if e.equation is Equation.KINKED and not e.tied and _above_the_lowest(e):
                return Ruling(None, Ground.OUTSIDE_THE_THEOREMS, source)
            return Ruling(Verdict.REFUTED, Ground.DEFICIT, source)
        if sighting.short_over or sighting.seen is Seen.LOW:
            return Ruling(Verdict.INCONCLUSIVE, Ground.UNCONFIRMED_DEFICIT, source, _next(sighting))
    return None


def _support(e: Evidence) -> Ruling:
    met = e.one_step is OneStep.MET
    at_risk_from_kinks = e.pathwise and _above_the_lowest(e)
    theorems_apply = e.equation is Equation.REGULAR or (
        e.equation is Equation.KINKED and not at_risk_from_kinks
    )
    if e.limit is Limit.OPEN:
        return Ruling(Verdict.INCONCLUSIVE, Ground.OPEN_LIMIT)
    if met and (theorems_apply or e.order is None):
        undecided = e.slope.seen in (Seen.NOISY, Seen.DRIFTING)
        curious = undecided and e.pathwise and e.slope.looks < CURIOUS_LOOKS and not e.truncating
        unseen = e.slope.seen is Seen.NOT_RUN and e.wants_paths
        action = _next(e.slope) if curious or unseen else None
        return Ruling(Verdict.HOLDS, Ground.CONDITIONS_MET, action=action)
    if not e.principal:
        return Ruling(None, Ground.NO_OBJECTION)
    if e.slope.seen is Seen.NO_ERROR:
        return Ruling(Verdict.HOLDS, Ground.NO_ERROR)
    if e.order is not None:
        if e.equation is Equation.JUMPS and e.pathwise and e.order > JUMP_ORDER:
            return Ruling(Verdict.INCONCLUSIVE, Ground.JUMP_CAPS_THE_ORDER)
        if e.slope.seen is not Seen.CLEAR:
            beyond = not met and e.order > HIGHEST_PLANTED_ORDER
            # No slope can make such an order hold, but a few more looks may refute it.
            action = _next(e.slope) if not beyond or e.slope.looks < CURIOUS_LOOKS else None
            ground = Ground.BEYOND_WHOLE_PATHS if beyond else Ground.UNRESOLVED_SLOPE
            return Ruling(Verdict.INCONCLUSIVE, ground, action=action)
        if met:
            return Ruling(Verdict.HOLDS, Ground.PATHS_SHOW_IT)
        if e.order > HIGHEST_PLANTED_ORDER:
            return Ruling(Verdict.INCONCLUSIVE, Ground.BEYOND_WHOLE_PATHS)
    if e.faults.hidden_fault < LARGEST_HIDDEN_FAULT:
        return Ruling(Verdict.HOLDS, Ground.PATHS_SHOW_IT, Source.FAULTS)
    return Ruling(Verdict.INCONCLUSIVE, Ground.FAULT_COULD_HIDE, Source.FAULTS, _next(e.faults))


def _above_the_lowest(e: Evidence) -> bool:
    return e.order is not None and e.order > LIMIT_ORDER


def _next(sighting: Sighting) -> Action | None:
    if sighting.is_blurred:
        return Action.MORE_PATHS
    actions = {Seen.NOT_RUN: Action.FIRST_LOOK, Seen.NOISY: Action.MORE_PATHS, Seen.NO_ERROR: None}
    return actions.get(sighting.seen, Action.SMALLER_STEPS)
