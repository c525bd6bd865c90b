"""Which rules to take a step's means with, given what the step costs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kolmoverify.auditing.exact import arrays, sparse_grids
from kolmoverify.auditing.exact.nodes import Columns, Nodes, Rule, drawn

# Limits on the modelled seconds of one level, at one site.
MOST_SECONDS, MOST_FURTHER_SECONDS = 3.0, 0.1  # of the first rule, and of any finer one
SAMPLING_SECONDS, TIED_EFFORT = 2e-3, 50  # a tied scheme has no small problems to fail on
MANY_NOISES, TINY_BITS = 32, (3, 4)
SMALL_BITS = 8  # an array this small is not worth trying a smaller one first
MOST_GRID_NODES = 50_000
GROUPS, GROUP_SIZES = 32, (32, 1024)  # of samples. A smaller group's central moments are biased


class Candidate(NamedTuple):
    """A defect that a tiny rule shows counts only if another tiny rule shows the same."""

    rule: Rule
    is_tiny: bool = False


@dataclass(frozen=True)
class RuleChoice:
    """For a step that reads these `columns`. With `seeks_kinks`, the last rule is a dense grid."""

    columns: Columns
    seconds_per_node: float
    seeks_kinks: bool

    def exact(self, degree: int) -> Iterator[Candidate]:
        """Those that are affordable, the cheapest first."""
        columns = self.columns
        if degree == 3 and columns.noise_dim > MANY_NOISES:
            # These are exact unless the step multiplies different noises. Then the two rows of one
            # err alike on a product once in 128 times, and all four once in 100,000.
            affordable = [bits for bits in TINY_BITS if self._seconds(3, bits) <= MOST_SECONDS]
            yield from (Candidate(arrays.rule(columns, 3, b), is_tiny=True) for b in affordable)
        if self.seconds(degree) > MOST_SECONDS:
            return
        first = self._first_bits(degree)
        yield Candidate(arrays.rule(columns, degree, first))
        exact = arrays.exact_bits(columns, degree)
        if exact and exact > first and self._seconds(degree, exact) <= MOST_FURTHER_SECONDS:
            yield Candidate(arrays.rule(columns, degree, exact))
        size = sparse_grids.rule_size(columns)
        if size <= MOST_GRID_NODES and size * self.seconds_per_node <= MOST_FURTHER_SECONDS:
            yield Candidate(sparse_grids.rule(columns, dense=self.seeks_kinks))

    def sampled(self, seed: int, *, is_tied: bool) -> Iterator[Candidate]:
        """For a step that draws numbers of its own."""
        seconds = SAMPLING_SECONDS * (TIED_EFFORT if is_tied else 1)
        size, (least, most) = int(seconds / self.seconds_per_node / GROUPS), GROUP_SIZES
        if size >= least:
            yield Candidate(random_rule(self.columns, min(size, most), seed))

    def seconds(self, degree: int) -> float:
        """Of one level, with the first exact rule that is not tiny."""
        return self._seconds(degree, self._first_bits(degree))

    def _first_bits(self, degree: int) -> int:
        small = arrays.exact_bits(self.columns, degree, SMALL_BITS)
        return arrays.least_bits(self.columns) if small is None else small

    def _seconds(self, degree: int, bits: int) -> float:
        return arrays.rule_size(self.columns, degree, bits) * self.seconds_per_node


@functools.lru_cache(maxsize=2)
def random_rule(columns: Columns, size: int, seed: int) -> Rule:
    """`GROUPS` independent samples of this size."""
    values = drawn(columns, GROUPS * size, np.random.default_rng(seed))
    return Rule(Nodes(columns, values), np.eye(GROUPS).repeat(size, axis=1) / size, is_random=True)
