"""The slips that people make, each recognised by the exact pattern of its defect."""

from collections.abc import Iterator

import numpy as np

from kolmoverify.auditing.exact.reading import SiteReading
from kolmoverify.auditing.exact.taylor import Expansion
from kolmoverify.auditing.exact.terms import Terms

FEW_DIMENSIONS = 16  # for the whole Jacobian of the diffusion
SAME = 1e-3  # of a pattern's largest entry

Blur = np.ndarray | float


def matches(found: np.ndarray, pattern: np.ndarray, blur: Blur = 0.0) -> bool:
    size = np.abs(pattern).max()
    return bool(size > np.max(blur) and (np.abs(found - pattern) <= SAME * size + 2 * blur).all())


def _multiple(found: np.ndarray, pattern: np.ndarray, blur: Blur) -> float | None:
    if not pattern.any():
        return None
    factor = float((found * pattern).sum() / (pattern * pattern).sum())
    return factor if matches(found, factor * pattern, blur) else None


def in_terms(reading: SiteReading, halves: int, terms: Terms) -> Iterator[str]:
    """A pattern is only recognised as a whole, so it needs the terms of all noises."""
    m = reading.runner.noise_dim
    if len(terms.noises) == m and halves in (1, 2):
        shape = (m,) * halves + reading.expansion.a.shape
        required, excess, blur = (
            np.reshape([*each.values()], shape)
            for each in (terms.required, terms.excess, terms.blur)
        )
        patterns = _of_noise(required) if halves == 1 else _of_correction(reading, required)
        if not terms.is_foreign:
            yield from (cause for pattern, cause in patterns if matches(excess, pattern, blur))
    if terms.is_foreign:
        yield _foreign(reading, halves)


def _foreign(reading: SiteReading, halves: int) -> str:
    runner = reading.runner
    if not runner.draws and set(runner.reads) <= {"dW", "H", "A"}:
        return "Part of the step is no sum of the iterated integrals of that size."
    example = (
        ", such as an area drawn apart from it" if halves == 2 and runner.noise_dim > 1 else ""
    )
    return f"Part of the step follows randomness that is not this path's{example}."


def _of_noise(b: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    yield -b, "The noise vanishes as h falls, as when a variance stands for a standard deviation."
    yield b.sum(0) - b, "Every increment is multiplied by the sum of all noise coefficients."
    m, _, d = b.shape
    if m == d:
        off_diagonal = b * (1 - np.eye(m))[:, None, :]
        yield -off_diagonal, "It takes the diffusion for diagonal, or drops the correlation."


def _of_correction(reading: SiteReading, required: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    """`required[j, k]` is the coefficient of I_(j+1, k+1)."""
    m, _, _, d = required.shape
    inner, outer = np.indices((m, m))[..., None, None]
    swapped = required.swapaxes(0, 1)
    if m > 1:
        skipped = "The correction skips the last noise column."
        yield -required * (outer == m - 1), skipped
        yield -required * ((inner == m - 1) | (outer == m - 1)), skipped
    yield -required, "It has no Milstein correction."
    if d <= FEW_DIMENSIONS:
        # Transposing mixes the coordinates, so it is done in the equation's own units.
        expansion, unit = reading.expansion, reading.site.space_unit
        transposed = np.einsum("ikpn,jpn->jkpi", expansion.noise_jacobian(), expansion.b * unit**2)
        cause = "The correction uses the transposed Jacobian of the diffusion."
        yield transposed / unit**2 - required, cause
    yield swapped - required, "The iterated integrals are transposed: the area has the wrong sign."
    yield (swapped - required) / 2, "The Lévy area is missing, which only commutative noise allows."
    yield (
        -required * (inner != outer),
        "The correction leaves out the products of different noises.",
    )
    yield -required * ((inner >= d) | (outer >= d)), "The correction stops after d of the m noises."


def in_mean(expansion: Expansion, halves: int, excess: np.ndarray, blur: Blur) -> Iterator[str]:
    if halves == 0:
        yield "The step moves x however small h is, as a clamp does."
    if halves == 2:
        yield _in_drift(expansion, excess, blur)
    if halves == 3:
        yield "A one-sided difference does this, as does the drift in a support point."
    if halves == 4 and (lag := _multiple(excess, expansion.drift_in_time, blur)) is not None:
        yield f"It reads the drift at the wrong time: {lag:+.3g} h off, on average."


def _in_drift(expansion: Expansion, excess: np.ndarray, blur: Blur) -> str:
    if matches(excess, expansion.correction, blur):
        return (
            "The drift is off by (Db) b / 2, so it converges to the Stratonovich solution: declare "
            "calculus='stratonovich', or subtract that term."
        )
    if matches(excess, -expansion.correction, blur):
        return (
            "The drift is off by -(Db) b / 2, so it converges to a wrong limit: it takes a "
            "Stratonovich drift for an Itô one, or makes the correction twice."
        )
    return "It converges to the solution of another equation."


def in_moment(parts: dict[str, np.ndarray], excess: np.ndarray, blur: Blur) -> Iterator[str]:
    """`parts` make up the true moment, by the product of integrals that each comes from."""
    parts = {name: part for name, part in parts.items() if np.abs(part).max() > np.max(blur)}
    factors = {name: _multiple(excess, part, blur) for name, part in parts.items()}
    fitting = {name: factor for name, factor in factors.items() if factor is not None}
    if len(fitting) == 1 and len(parts) > 1:
        [(name, factor)] = fitting.items()
        share = "is missing" if abs(1 + factor) < SAME else f"has the factor {1 + factor:.4g}"
        yield f"Its part from the mean of {name} {share}."
    elif parts:
        yield f"That term comes from the mean of {', '.join(parts)}."
