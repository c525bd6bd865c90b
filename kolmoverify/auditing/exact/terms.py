"""Split a pathwise defect into the iterated integrals that it is made of."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kolmoverify.auditing.exact import arrays
from kolmoverify.auditing.exact.culprits import fewest_failing
from kolmoverify.auditing.exact.extrapolation import STANDARD_ERRORS, Status
from kolmoverify.auditing.exact.nodes import Columns, Nodes, Rule, drawn
from kolmoverify.auditing.exact.reading import SAMPLE_SIZE, Reading, random_rule

MOST_TERMS = 64  # with more, those of a few noises that are to blame are fitted
NODES_PER_TERM = 3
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


@functools.lru_cache(maxsize=2)  # the limit and both orders often fail on one condition
def fit_terms(reading: Reading, halves: int) -> Terms:
    """Of size h^(halves / 2)."""
    columns, noises = reading.path_columns, _suspects(reading, halves)
    active = columns.within(noises)
    few = Columns(columns.names, len(noises))

    def fit(rule: Rule) -> tuple[list[str], np.ndarray, np.ndarray, float, float]:
        """The names, the required and excess coefficients by each row of weights, the share of
        the defect that is left over, and its error."""
        values = np.zeros((len(rule.nodes), len(columns)))
        values[:, active] = rule.nodes.values
        compared = reading.probed_with(values)
        defect = compared.defect(halves, reading.rounding)
        integrals = dict(_integrals(rule.nodes, noises, halves))
        # In a window, the larger integrals appear too, multiplied by the other steps' inputs.
        larger = range(1, halves) if reading.window.steps > 1 else ()
        others = [value for k in larger for _, value in _integrals(rule.nodes, noises, k)]
        design = np.column_stack([*integrals.values(), *others, np.ones(len(values))])
        # Where the noise commutes and no area is drawn, I_(j,k) is I_(k,j), and they share alike.
        solvers = [
            np.linalg.pinv((design.T * row) @ design, rcond=1e-10) @ (design.T * row)
            for row in rule.weights
        ]
        required, excess = (
            np.tensordot(solvers, y, 1) for y in (compared.required(halves), defect.value)
        )
        left = np.abs(defect.value - np.tensordot(design, excess[0], 1)).max() / defect.size
        named = slice(len(integrals))
        return list(integrals), required[:, named], excess[:, named], left, defect.error

    count = NODES_PER_TERM * (len(noises) + 1) ** max(1, halves)
    sample = Nodes(few, drawn(few, count, reading.generator()))
    names, required, excess, left, error = fit(Rule(sample, np.full((1, count), 1 / count)))
    is_foreign, blur = left > SIGNIFICANT, np.zeros_like(excess[0])
    if is_foreign:
        # On a few nodes the rest would leak into the terms. Under the true law it is orthogonal.
        rule = _orthogonalising_rule(reading, few, halves)
        names, required, excess, _, error = fit(rule)
        blur = STANDARD_ERRORS * excess.std(0, ddof=1) / len(excess) ** 0.5
    required, excess, blur = required.mean(0), excess.mean(0), blur + error
    sizes = (np.abs(excess) - blur).max((1, 2), initial=0)
    wrong = [i for i, size in enumerate(sizes) if size > SIGNIFICANT * sizes.max()]
    if halves == 3:  # a slip in dW^3 spills into the terms of h dW, but less
        wrong.sort(key=lambda i: -round(sizes[i] / sizes.max(), 2))
    required_of, excess_of, blur_of = (
        dict(zip(names, each, strict=True)) for each in (required, excess, blur)
    )
    return Terms(noises, required_of, excess_of, blur_of, [names[i] for i in wrong], is_foreign)


def _suspects(reading: Reading, halves: int) -> list[int]:
    columns = reading.path_columns
    if columns.noise_dim ** max(2, halves) <= MOST_TERMS:
        return list(range(columns.noise_dim))
    values = drawn(columns, SAMPLE_SIZE // 4, reading.generator())

    def fails(noises: Sequence[int]) -> bool:
        compared = reading.probed_with(values * columns.within(noises))
        return compared.defect(halves, reading.rounding).status is Status.DEFECT

    return fewest_failing(columns.noise_dim, fails)


def _orthogonalising_rule(reading: Reading, columns: Columns, halves: int) -> Rule:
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
