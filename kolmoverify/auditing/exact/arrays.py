"""Rules of degree 3 and 5 in any number of inputs, built on orthogonal arrays of signs.

A random sign has the first three moments of every symmetric law with variance 1. So an array whose
columns are independent three at a time is a rule of degree 3, with about 2n nodes for n inputs.
If they are independent five at a time, only the fourth moments are wrong, and 4n nodes on the axes
mend them. A smaller array errs only on products of four different inputs, which many steps lack.
An area counts as a product of two inputs.

Every rule comes as a pair that agrees only where it is exact. The two arrays are shuffled apart,
and the second rule adds differences along a few lines, which vanish on polynomials of its degree.
"""

import functools
import math

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from kolmoverify.auditing.exact.nodes import SIGN, Columns, Nodes, Rule

Part = tuple[np.ndarray, np.ndarray]
"""Values (nodes, columns), and their weights."""

# These weights take the moments 1, 1, 1 of a sign to the normal's 1, 1, 3.
KURTOSIS_NODES = np.array([-2.0, -1.0, 1.0, 2.0])
KURTOSIS_WEIGHTS, KURTOSIS_CENTRE = np.array([1, -4, -4, 1]) / 12, 1 / 2
LINES, LINE_NODES = 2, 9  # Gauss's rule of 9 nodes reaches 4.5 standard deviations
MOST_BITS = 15


@functools.cache
def least_bits(columns: Columns) -> int:
    """Of the smallest array of degree 3. An array of k bits has 2^k nodes, mirror images apart."""
    return math.ceil(math.log2(max(1, int((~columns.is_area).sum()))))


@functools.cache
def exact_bits(columns: Columns, degree: int, most: int = MOST_BITS) -> int | None:
    """Of the smallest array that makes the rule exact, or None if that has over `most`."""
    areas = int(columns.is_area.sum())
    bits = least_bits(columns)
    if degree <= 3:
        return bits
    count = len(columns) - areas
    # Products of two columns must all differ, and so must the areas.
    bits = max(bits, math.ceil(math.log2(max(1, math.comb(count, 2), areas))))
    return next((k for k in range(bits, most + 1) if _masks(count, k)[1]), None)


@functools.cache
def rule_size(columns: Columns, degree: int, bits: int) -> int:
    """About how many nodes `rule` has, without building it."""
    on_axes = 0 if degree <= 3 else len(KURTOSIS_NODES) * np.count_nonzero(~columns.is_area)
    mirror_images = 4 if columns.is_area.any() else 2
    return int(2 * mirror_images * 2**bits + on_axes + 2 * LINES * LINE_NODES)


@functools.lru_cache(maxsize=8)
def rule(columns: Columns, degree: int, bits: int) -> Rule:
    generator = np.random.default_rng(0)
    first, second = (_array(columns, bits, generator) for _ in range(2))
    # Signs have no value 0, so they rest at one of their own values while the others vary.
    rest = np.where(columns.laws == SIGN, generator.choice([-1.0, 1.0], len(columns)), 0.0)
    parts = [(first, (1, 0)), (second, (0, 1))]
    parts += [(_line(columns, degree, rest, generator), (0, 1)) for _ in range(LINES)]
    if degree > 3:
        parts.append((_fourth_moments(columns, rest), (1, 1)))
    values = np.concatenate([values for (values, _), _ in parts])
    weights = np.hstack([np.outer(in_rules, weights) for (_, weights), in_rules in parts])
    return _merged(columns, values, weights)


def _merged(columns: Columns, values: np.ndarray, weights: np.ndarray) -> Rule:
    """With each node listed once. Small arrays share many."""
    fingerprints = (values * np.random.default_rng(0).uniform(1, 2, len(columns))).sum(1)
    _, kept, places = np.unique(fingerprints, return_index=True, return_inverse=True)
    summed = np.stack([np.bincount(places, row) for row in weights])
    return Rule(Nodes(columns, values[kept]), summed)


@functools.cache
def _masks(count: int, bits: int) -> tuple[np.ndarray, bool]:
    """Different bit masks, with as few sets of four that cancel as a greedy choice finds, and
    whether there are none. A sign is the parity of its column's mask in its node's number."""
    everything = np.arange(2**bits)
    # How many sets of one, two and three of the chosen masks add up to each mask.
    singles, pairs, triples = np.zeros((3, 2**bits))
    chosen, is_exact = [], True
    for _ in range(count):
        mask = int(np.where(singles > 0, np.inf, triples).argmin())
        chosen.append(mask)
        is_exact &= triples[mask] == 0
        triples += pairs[everything ^ mask]
        pairs += singles[everything ^ mask]
        singles[mask] = 1
    return np.array(chosen, int), bool(is_exact)


def _array(columns: Columns, bits: int, generator: np.random.Generator) -> Part:
    is_area = columns.is_area
    masks = np.empty(len(columns), int)
    count = np.count_nonzero(~is_area)
    masks[~is_area] = generator.permutation(np.resize(_masks(min(count, 2**bits), bits)[0], count))
    masks[is_area] = generator.permutation(np.count_nonzero(is_area)) % 2**bits
    signs = generator.choice([-1.0, 1.0], (1, len(columns)))
    for bit in range(bits):
        signs = np.vstack([signs, signs * np.where(masks >> bit & 1, -1.0, 1.0)])
    part = _mirrored((signs, np.full(len(signs), 1 / len(signs))), ~is_area)
    return _mirrored(part, is_area)


def _mirrored(part: Part, flipped: np.ndarray) -> Part:
    values, weights = part
    if not flipped.any():
        return part
    return np.vstack([values, np.where(flipped, -values, values)]), np.tile(weights, 2) / 2


def _fourth_moments(columns: Columns, rest: np.ndarray) -> Part:
    is_sign, is_area = columns.laws == SIGN, columns.is_area
    axes = np.flatnonzero(~is_sign & ~is_area)
    values = np.tile(rest, (len(axes) * len(KURTOSIS_NODES) + 1, 1))
    on_axes = np.arange(len(values) - 1)
    values[on_axes, axes.repeat(len(KURTOSIS_NODES))] = np.tile(KURTOSIS_NODES, len(axes))
    weights = np.append(np.tile(KURTOSIS_WEIGHTS, len(axes)), KURTOSIS_CENTRE * len(axes))
    return _mirrored((values, weights), is_sign & ~is_area)


def _line(columns: Columns, degree: int, rest: np.ndarray, generator: np.random.Generator) -> Part:
    """A precise Gauss rule less the one of this degree, along a line through zero."""
    (far, precise), (near, crude) = hermegauss(LINE_NODES), hermegauss((degree + 1) // 2)
    along = np.append(far, near)[:, None]
    weights = np.append(precise / precise.sum(), -crude / crude.sum())
    direction = generator.uniform(0.8, 1, len(columns)) * generator.choice([-1, 1], len(columns))
    is_sign, is_area = columns.laws == SIGN, columns.is_area
    values = np.where(is_sign, rest, direction * np.where(is_area, along**2 / 2, along))
    return _mirrored((values, weights), is_sign & ~is_area)
