"""Split a pathwise defect into the iterated integrals that it is made of."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kolmoverify.auditing.exact import arrays
from kolmoverify.auditing.exact.culprits import fewest_failing
from kolmoverify.auditing.exact.extrapolation import STANDARD_ERRORS, Status
from kolmoverify.auditing.exact.nodes import Columns, Nodes, Rule, drawn
from kolmoverify.auditing.exact.reading import SAMPLE_SIZE, SiteReading
from kolmoverify.auditing.exact.rule_choice import random_rule

MOST_TERMS = 64  # with more, those of a few noises that are to blame are fitted
NODES_PER_TERM = 3
DEPENDENT = 1e-10  # a relative singular value
SIGNIFICANT = 0.02  # of the largest defect
GROUP_SIZE = 256  # of samples, shared out over the steps of a window


@dataclass(frozen=True)
class Terms:
    """By name, each integral's `required` coefficient and the step's `excess` over it, which is
    known to within `blur`. They are (points, d), in the site's units.

    `wrong` lists the wrong ones. Only the integrals of `noises` were fitted. If the step
    `is_foreign`, part of it is no combination of them.
    """

    noises: Sequence[int]
    required: dict[str, np.ndarray]
    excess: dict[str, np.ndarray]
    blur: dict[str, np.ndarray]
    wrong: list[str]
    is_foreign: bool


class _Fit(NamedTuple):
    """The coefficients are (rows of weights, names, points, d). `left_over` is the share of the
    defect that the integrals do not explain, and `error` is the defect's own."""

    names: list[str]
    required: np.ndarray
    excess: np.ndarray
    left_over: float
    error: float


@functools.lru_cache(maxsize=2)  # the limit and both orders often fail on one condition
def fit_terms(reading: SiteReading, halves: int) -> Terms:
    """Of size h^(halves / 2)."""
    noises = _suspects(reading, halves)
    columns = Columns(reading.path_columns.names, len(noises))
    count = NODES_PER_TERM * (len(noises) + 1) ** max(1, halves)
    sample = Nodes(columns, drawn(columns, count, reading.generator()))
    fit = _fit(reading, halves, noises, Rule(sample, np.full((1, count), 1 / count)))
    is_foreign, blur = fit.left_over > SIGNIFICANT, np.full_like(fit.excess[0], fit.error)
    if is_foreign:
        # On a few nodes the rest would leak into the terms. Under the true law it is orthogonal.
        fit = _fit(reading, halves, noises, _orthogonalising_rule(reading, columns, halves))
        blur = fit.error + STANDARD_ERRORS * fit.excess.std(0, ddof=1) / len(fit.excess) ** 0.5
    required, excess = fit.required.mean(0), fit.excess.mean(0)
    sizes = (np.abs(excess) - blur).max((1, 2), initial=0)
    wrong = [i for i, size in enumerate(sizes) if size > SIGNIFICANT * sizes.max()]
    if halves == 3:  # a slip in dW^3 spills into the terms of h dW, but less
        wrong.sort(key=lambda i: -round(sizes[i] / sizes.max(), 2))

    def by_name(coefficients: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(fit.names, coefficients, strict=True))

    names = [fit.names[i] for i in wrong]
    return Terms(noises, by_name(required), by_name(excess), by_name(blur), names, is_foreign)


def _fit(reading: SiteReading, halves: int, noises: Sequence[int], rule: Rule) -> _Fit:
    """By least squares under a rule for the inputs of these noises. The others are zero."""
    values = np.zeros((len(rule.nodes), len(reading.path_columns)))
    values[:, reading.path_columns.within(noises)] = rule.nodes.values
    check = reading.probed_with(values)
    defect = check.defect(halves, reading.rounding)
    integrals = dict(_integrals(rule.nodes, noises, halves))
    # In a window, the larger integrals appear too, multiplied by the other steps' inputs.
    larger = range(1, halves) if reading.window.steps > 1 else ()
    others = [value for k in larger for _, value in _integrals(rule.nodes, noises, k)]
    design = np.column_stack([*integrals.values(), *others, np.ones(len(values))])
    # Where the noise commutes and no area is drawn, I_(j,k) is I_(k,j), and they share alike.
    weighted = design.T * rule.weights[:, None, :]
    solvers = np.linalg.pinv(weighted @ design, rcond=DEPENDENT) @ weighted
    required = np.tensordot(solvers, check.required(halves), 1)
    excess = np.tensordot(solvers, defect.value, 1)
    left_over = np.abs(defect.value - np.tensordot(design, excess[0], 1)).max() / defect.size
    named = slice(len(integrals))
    return _Fit(list(integrals), required[:, named], excess[:, named], left_over, defect.error)


def _suspects(reading: SiteReading, halves: int) -> list[int]:
    columns = reading.path_columns
    if columns.noise_dim ** max(2, halves) <= MOST_TERMS:
        return list(range(columns.noise_dim))
    values = drawn(columns, SAMPLE_SIZE // 4, reading.generator())

    def fails(noises: Sequence[int]) -> bool:
        compared = reading.probed_with(values * columns.within(noises))
        return compared.defect(halves, reading.rounding).status is Status.DEFECT

    return fewest_failing(columns.noise_dim, fails)


def _orthogonalising_rule(reading: SiteReading, columns: Columns, halves: int) -> Rule:
    """A product of two terms has twice their degree, and the arrays reach degree 5."""
    bits = arrays.exact_bits(columns, 5)
    if halves <= 2 and bits is not None and not reading.runner.draws:
        return arrays.rule(columns, 5, bits)
    return random_rule(columns, GROUP_SIZE // reading.window.steps, seed=0)


def _integrals(
    nodes: Nodes, noises: Sequence[int], halves: int
) -> Iterator[tuple[str, np.ndarray]]:
    """At h = 1. In a name, the innermost integral comes first, and 0 stands for time."""
    unit = nodes.unit_steps[0]
    W, H, m = unit["dW"].numpy(), unit["H"].numpy(), len(noises)
    A = unit["A"].numpy() if "A" in unit else np.zeros((len(W), m, m))
    number = [noise + 1 for noise in noises]
    if halves == 1:
        yield from ((f"dW_{number[j]}", W[:, j]) for j in range(m))
    if halves == 2:
        for j, k in itertools.product(range(m), repeat=2):
            yield (
                f"I_({number[j]},{number[k]})",
                (W[:, j] * W[:, k] - np.eye(m)[j, k]) / 2 + A[:, j, k],
            )
    if halves == 3:
        for j in range(m):
            yield f"I_({number[j]},0)", W[:, j] / 2 + H[:, j]
            yield f"I_(0,{number[j]})", W[:, j] / 2 - H[:, j]
        same = np.eye(m)
        for j, k, n in itertools.combinations_with_replacement(range(m), 3):
            contractions = same[j, k] * W[:, n] + same[j, n] * W[:, k] + same[k, n] * W[:, j]
            orders = len(set(itertools.permutations((j, k, n))))
            hermite = W[:, j] * W[:, k] * W[:, n] - contractions
            yield f"I_({number[j]},{number[k]},{number[n]})", hermite * orders / 6
