"""Say which Itô-Taylor term a failed condition gets wrong, and what slip that looks like."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kolmoverify.auditing.exact import slips
from kolmoverify.auditing.exact.culprits import fewest_failing
from kolmoverify.auditing.exact.extrapolation import Coefficient
from kolmoverify.auditing.exact.requirements import MEAN, MOMENTS, PATHWISE
from kolmoverify.auditing.exact.terms import fit_terms
from kolmoverify.auditing.one_step import Condition

UNEXPLAINED = "unexplained"
MOMENT_NAMES = {2: "variance", 3: "third moment", 4: "fourth moment", 5: "fifth moment"}
SHOWN_COORDINATES = 6
ERRORS_OF_A_VALUE = 3.0  # error bounds within which a value is not told from another
LEAST_DIGITS, MOST_DIGITS = 4, 5  # of a coefficient, and of a factor


@dataclass(frozen=True)
class Diagnosis:
    """The first wrong `term`, with its coefficient as `measured` and as `required` at the state
    where they differ most. `causes` are the slips that would produce exactly this."""

    problem: str
    term: str | None = None
    measured: float | None = None
    required: float | None = None
    finding: str = ""
    causes: tuple[str, ...] = ()
    also_wrong: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"On {self.problem}, {self.summary}"

    @property
    def summary(self) -> str:
        others = [f"Also wrong: {', '.join(self.also_wrong)}."] if self.also_wrong else []
        return " ".join([f"{self.finding}.", *self.causes, *others])


@dataclass(frozen=True)
class TermComparison:
    """A term's `required` coefficient and the step's `excess` over it, known to within `blur`.

    They are (points, entries) in the site's units, which `unit` turns into the equation's.
    """

    required: np.ndarray
    excess: np.ndarray
    blur: np.ndarray | float
    unit: np.ndarray | float

    @property
    def worst(self) -> tuple[int, int]:
        point, entry = np.unravel_index(
            (np.abs(self.excess) - self.blur).argmax(), self.excess.shape
        )
        return int(point), int(entry)

    def values(self) -> tuple[float, float]:
        """As measured and as required at the worst entry, in the equation's units."""
        at = self.worst
        blur, unit = (
            np.broadcast_to(each, self.excess.shape)[at] for each in (self.blur, self.unit)
        )
        required, measured = self.required[at], self.required[at] + self.excess[at]
        small = blur + slips.SAME * abs(self.excess[at])

        def shown(value: float) -> float:
            return 0.0 if abs(value) <= small else float(value * unit)

        return shown(measured), shown(required)

    def describe(self) -> str:
        (measured, required), at = self.values(), self.worst
        if not required:
            return "present, and must not be"
        factor = measured / required
        if not slips.matches(self.excess, self.required * (factor - 1), self.blur):
            return "wrong"
        if not measured:
            return "missing"
        precision = np.broadcast_to(self.blur, self.excess.shape)[at] / abs(self.required[at])
        digits = int(np.clip(2 - np.log10(precision + 10.0**-MOST_DIGITS), 2, MOST_DIGITS))
        return f"{factor:.{digits}g} times what it must be"


def diagnose(problem: str, defects: Sequence[Condition]) -> Diagnosis:
    """`defects` are the failed conditions of one size."""
    halves = defects[0].requirement.halves
    # A wrong drift means a wrong limit, so it comes first. Any other mean says less than a path.
    kinds = (MEAN, PATHWISE, MOMENTS) if halves == 2 else (PATHWISE, MEAN, MOMENTS)
    ranked = sorted(
        defects, key=lambda c: (c.requirement.is_offset, kinds.index(c.requirement.kind))
    )
    first, *others = ranked
    if first.requirement.is_offset:
        return _offset(problem, first)
    found = _EXPLAINERS[first.requirement.kind](problem, first)
    for other in others:
        if other.requirement == replace(first.requirement, kind=PATHWISE):
            more = _pathwise(problem, other)
            named = () if more.required is None else (str(more.term), *more.also_wrong)
            found = replace(found, causes=found.causes + more.causes, also_wrong=named)
    return found


def _size(halves: int) -> str:
    return {1: "sqrt(h)", 2: "h"}.get(halves, f"h^{halves / 2:g}")


def _defect(condition: Condition) -> Coefficient:
    assert condition.defect is not None
    return condition.defect


def _blur(defect: Coefficient) -> np.ndarray:
    return np.broadcast_to(ERRORS_OF_A_VALUE * defect.error + defect.sampling, defect.value.shape)


def _both(measured: float, required: float) -> str:
    """With enough digits to show their difference."""
    ratio = abs(required / (measured - required)) if measured != required else 0.0
    digits = max(LEAST_DIGITS, round(math.log10(1 + ratio)) + 2)
    return f"measured {measured:.{digits}g}, required {required:.{digits}g}"


def _place(condition: Condition, point: int) -> str:
    site = condition.reading.site
    state = [f"{value:.3g}" for value in site.x[point].tolist()]
    if len(state) > SHOWN_COORDINATES:
        state[SHOWN_COORDINATES:] = ["..."]
    return f"at t = {site.t:g}, x = ({', '.join(state)})"


def _wrong_term(
    problem: str, term: str, compared: TermComparison, condition: Condition, causes: Sequence[str]
) -> Diagnosis:
    (measured, required), (point, coordinate) = compared.values(), compared.worst
    finding = (
        f"the {term} term is {compared.describe()} ({_both(measured, required)}; "
        f"coordinate {coordinate + 1} {_place(condition, point)})"
    )
    return Diagnosis(problem, term, measured, required, finding, tuple(causes))


def _offset(problem: str, condition: Condition) -> Diagnosis:
    requirement = condition.requirement
    where = {PATHWISE: "on each path", MEAN: "in the mean", MOMENTS: "in the moments"}
    finding = (
        f"an error of size {_size(requirement.halves)} stays {where[requirement.kind]}, however "
        f"many steps follow, so the order is at most {requirement.halves / 2:g}"
    )
    cause = "Look at how the state starts, and at noise that it holds back for a later step."
    return Diagnosis(
        problem, f"offset {_size(requirement.halves)}", finding=finding, causes=(cause,)
    )


def _pathwise(problem: str, condition: Condition) -> Diagnosis:
    reading, halves = condition.reading, condition.requirement.halves
    terms = fit_terms(reading, halves)
    causes = tuple(slips.in_terms(reading, halves, terms))
    if not terms.wrong:
        finding = f"the step has a term of size {_size(halves)} that the true solution lacks"
        return Diagnosis(problem, UNEXPLAINED, finding=finding, causes=causes)
    name, *others = terms.wrong
    unit = reading.site.unit(halves)
    compared = TermComparison(terms.required[name], terms.excess[name], terms.blur[name], unit)
    found = _wrong_term(problem, name, compared, condition, causes)
    return replace(found, also_wrong=tuple(others[: 2 * SHOWN_COORDINATES]))


def _mean(problem: str, condition: Condition) -> Diagnosis:
    reading, halves, defect = condition.reading, condition.requirement.halves, _defect(condition)
    expansion, d = reading.expansion, reading.runner.sde.dim
    excess, blur = defect.value[0, :, :d], _blur(defect)[0, :, :d]
    parts = expansion.moment_parts(1, halves, reading.mixes[:0])
    term, required = next(iter(parts.items()), (f"mean {_size(halves)}", np.zeros_like(excess)))
    # The integral I_(0,0) is h^2 / 2, so its coefficient is twice that of h^2.
    unit = reading.site.unit(halves) * (2 if term == "I_(0,0)" else 1)
    causes = [*slips.in_mean(expansion, halves, excess, blur)]
    return _wrong_term(
        problem, term, TermComparison(required, excess, blur, unit), condition, causes
    )


def _moment(problem: str, condition: Condition) -> Diagnosis:
    reading, halves, defect = condition.reading, condition.requirement.halves, _defect(condition)
    d, is_wrong = reading.runner.sde.dim, defect.is_wrong
    index = int(is_wrong.any((1, 2)).argmax())  # of the lowest wrong power
    power = index + 2
    if is_wrong[index, :, :d].any():
        parts = reading.expansion.moment_parts(power, halves, reading.mixes[:0])
        excess, blur = defect.value[index, :, :d], _blur(defect)[index, :, :d]
        unit = reading.site.unit(halves, power)
        compared = TermComparison(sum(parts.values(), np.zeros_like(excess)), excess, blur, unit)
        moment = f"the {MOMENT_NAMES[power]} of coordinate {compared.worst[1] + 1}"
    else:
        moment, parts, compared = _joint_moment(condition, index)
    (measured, required), term = compared.values(), f"{_size(halves)} term of {moment}"
    finding = (
        f"the {term} is {compared.describe()} ({_both(measured, required)}; "
        f"{_place(condition, compared.worst[0])})"
    )
    causes = tuple(slips.in_moment(parts, compared.excess, compared.blur))
    return Diagnosis(problem, term, measured, required, finding, causes)


def _joint_moment(
    condition: Condition, index: int
) -> tuple[str, dict[str, np.ndarray], TermComparison]:
    """Where each coordinate is right alone, the few whose joint law is wrong."""
    reading, requirement = condition.reading, condition.requirement
    d, power = reading.runner.sde.dim, index + 2
    mix = reading.mixes[np.abs(_defect(condition).value[index, :, d:]).max(0).argmax()]

    def along(coordinates: Sequence[int]) -> tuple[np.ndarray, Coefficient]:
        # At full length, so that two coordinates of many lose no precision.
        direction = mix[None] * np.isin(np.arange(d), coordinates) * (d / len(coordinates)) ** 0.5
        return direction, reading.moment_defect(
            requirement, reading.rounding, direction
        ) or _defect(condition)

    culprits = fewest_failing(d, lambda chosen: bool(along(chosen)[1].is_wrong[index, :, -1].any()))
    direction, defect = along(culprits)
    parts = reading.expansion.moment_parts(power, requirement.halves, direction)
    numbers = " and ".join(str(i + 1) for i in culprits[:SHOWN_COORDINATES])
    if power == 2 and len(culprits) == 2:
        # The variance of u . X, less its own coordinates' shares, is 2 u_i u_k Cov(X_i, X_k).
        parts = {name: part[:, d:] - part[:, :d] @ direction.T**2 for name, part in parts.items()}
        pair = reading.site.space_unit[culprits] / direction[0, culprits]
        unit = pair.prod() / 2 / reading.site.time_unit ** (requirement.halves / 2)
        moment = f"the covariance of coordinates {numbers}"
    else:
        parts, unit = {name: part[:, d:] for name, part in parts.items()}, 1.0
        moment = f"the {MOMENT_NAMES[power]} of a mix of coordinates {numbers}, in units of a move,"
    excess, blur = defect.value[index, :, -1:], _blur(defect)[index, :, -1:]
    return (
        moment,
        parts,
        TermComparison(sum(parts.values(), np.zeros_like(excess)), excess, blur, unit),
    )


_EXPLAINERS: dict[str, Callable[[str, Condition], Diagnosis]] = {
    PATHWISE: _pathwise,
    MEAN: _mean,
    MOMENTS: _moment,
}
