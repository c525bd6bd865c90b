"""All that is read of a scheme at one site, through one window, and only when it is asked for."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kolmoverify.auditing.exact import arrays, sparse_grids
from kolmoverify.auditing.exact.extrapolation import Coefficient, Status
from kolmoverify.auditing.exact.moments import MEAN_POWERS, Moments, central_powers
from kolmoverify.auditing.exact.nodes import Columns, Nodes, Rule, drawn, in_general_position
from kolmoverify.auditing.exact.pathwise import Pathwise
from kolmoverify.auditing.exact.runner import Runner
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.auditing.exact.taylor import Expansion, highest_orders
from kolmoverify.auditing.exact.windows import PERIOD, Window

PATHWISE, MEAN, MOMENTS = "pathwise", "mean", "moments"

SAMPLE_SIZE = 16
SPACINGS = (2.0**-9, 2.0**-8)  # of the two expansions' differences
MIXES = 2
# Limits on the modelled seconds of one level, at one site.
MOST_SECONDS, MOST_FURTHER_SECONDS = 3.0, 0.1  # of the first rule, and of any finer one
SAMPLING_SECONDS, TIED_EFFORT = 2e-3, 50  # a tied scheme has no small problems to fail on
MANY_NOISES, TINY_BITS = 16, 3
SMALL_BITS = 8  # an array this small is not worth trying a smaller one first
MOST_GRID_NODES = 50_000
GROUPS, GROUP_SIZE = 32, 1024  # of samples, for a step that draws its own numbers

# Five steps whose sqrt(h) differ so little that their fourth difference is rounding alone.
NEARBY_ROOTS = 2.0**-8 + 2.0**-15 * np.arange(5)
FOURTH_DIFFERENCE_GAIN = math.sqrt(math.comb(8, 4))


@dataclass(frozen=True)
class Requirement:
    """An error of this `kind` and of size h^(halves / 2) must vanish.

    It is the error that each step adds. If it `is_offset`, it is instead one that a scheme with
    state makes once, at its start or by holding noise back.
    """

    kind: str
    halves: int
    is_offset: bool = False

    @property
    def needed_from(self) -> float:
        """The lowest order that needs it. Over 1 / h steps, errors in moments add up, and
        pathwise errors of mean zero add up like a random walk."""
        if self.is_offset:
            remains = self.halves / 2
        else:
            remains = self.halves / 2 - (0.5 if self.kind == PATHWISE else 1.0)
        return max(0.5, remains + 0.5)

    @property
    def degree(self) -> int:
        """Of a rule for its means. A term of size h^(k / 2) mostly has degree k in the inputs."""
        return 3 if self.halves <= 3 else 5


class Reading:
    """With `seeks_kinks`, an unclear mean is also tried on a dense grid."""

    def __init__(
        self, runner: Runner, site: Site, window: Window, seed: int, *, seeks_kinks: bool
    ) -> None:
        self.runner, self.site, self.window = runner, site, window
        self._seed, self._seeks_kinks = seed, seeks_kinks
        first, second = (Expansion(runner.sde, site, spacing) for spacing in SPACINGS)
        self.expansion, self._expansions = first, (first, second)
        d = runner.sde.dim
        signs = self.generator().choice([-1, 1], (MIXES if d > 1 else 0, d))
        self.mixes = signs * self.generator().uniform(0.5, 1, signs.shape) / d**0.5
        self._moments = functools.cache(
            lambda rule, degree: self._moments_by(rule, degree, self.mixes)
        )
        self._read_columns = Columns.of(runner.reads, runner.noise_dim, window.steps)
        self._seconds_per_node = runner.seconds * window.steps * len(site.x)
        size = (site.x.abs().numpy() / site.space_unit).max() + 1
        self._least_rounding = float(np.finfo(float).eps * size / 2)
        self.defect = functools.cache(self._defect)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self._seed)

    def _defect(self, requirement: Requirement) -> Coefficient | None:
        """None if it would take too long."""
        # More rounding than the least would spoil a zero by itself, but might pass for a defect.
        found = self._defect_given(requirement, self._least_rounding)
        if found is None or found.status is Status.ZERO:
            return found
        return self._defect_given(requirement, self.rounding)

    def _defect_given(self, requirement: Requirement, rounding: float) -> Coefficient | None:
        if requirement.kind != PATHWISE:
            return self.moment_defect(requirement, rounding)
        rows = slice(SAMPLE_SIZE, None) if requirement.is_offset else slice(SAMPLE_SIZE)
        return self._pathwise.defect(requirement.halves, rounding, rows)

    def moment_defect(
        self, requirement: Requirement, rounding: float, mixes: np.ndarray | None = None
    ) -> Coefficient | None:
        """(powers, points, directions), by finer and finer rules until their rows agree."""
        degree, found = requirement.degree, None
        powers = MEAN_POWERS if requirement.kind == MEAN else central_powers(degree)
        for rule, may_refute in self._rules(degree):
            moments = (
                self._moments(rule, degree)
                if mixes is None
                else self._moments_by(rule, degree, mixes)
            )
            per_step = not requirement.is_offset
            defect, agree = moments.defect(powers, requirement.halves, rounding, per_step=per_step)
            if defect.status is Status.ZERO or (
                may_refute and (agree or defect.status is Status.DEFECT)
            ):
                return defect
            found = defect if may_refute else found
        return found

    @functools.cached_property
    def path_columns(self) -> Columns:
        """Of one step: the scheme's inputs, and those that the expansion needs."""
        sde = self.runner.sde
        needs_area = (
            "commutative" not in sde.structure.classes and highest_orders(sde)["strong"] >= 1
        )
        inputs = {"dW", "H", *self.runner.scheme.needs, *(["A"] if needs_area else [])}
        return Columns.of(inputs, self.runner.noise_dim)

    def probed_with(self, values: np.ndarray) -> Pathwise:
        """With these values of `path_columns` in the probed step. The other steps' are fixed."""
        return self._compare(self._probing(values))

    def _probing(self, values: np.ndarray) -> np.ndarray:
        """(nodes, steps, columns of one step)."""
        window = np.repeat(self._repeating(1), len(values), axis=0)
        window[:, self.window.probed] = values
        return window

    def _repeating(self, count: int) -> np.ndarray:
        period = min(PERIOD, self.window.steps)
        values = drawn(replace(self.path_columns, steps=period), count, self.generator())
        return values.reshape(count, period, -1)[:, np.arange(self.window.steps) % period]

    def _compare(self, values: np.ndarray) -> Pathwise:
        nodes, first_level = self._nodes(values), self.window.first_level
        return Pathwise(self.runner, self.site, self._expansions, nodes, first_level)

    def _nodes(self, values: np.ndarray) -> Nodes:
        columns = replace(self.path_columns, steps=self.window.steps)
        return Nodes(columns, values.reshape(len(values), -1))

    @functools.cached_property
    def _pathwise(self) -> Pathwise:
        """The first nodes vary the probed step alone. For offsets, the others vary every step."""
        sample = self._probing(
            in_general_position(self.path_columns, SAMPLE_SIZE, self.generator())
        )
        if self.window.steps > 1:
            sample = np.concatenate([sample, self._repeating(SAMPLE_SIZE)])
        return self._compare(sample)

    @functools.cached_property
    def rounding(self) -> float:
        """Of a move, in the site's units. It is measured, since every stage of a step rounds."""
        columns = Columns.of(("dW", *self.runner.reads), self.runner.noise_dim, self.window.steps)
        nodes = Nodes(columns, drawn(columns, SAMPLE_SIZE // 2, self.generator()))
        ends = (self.window.steps,)
        moves = [self.runner.moves(self.site, nodes, root, ends)[0] for root in NEARBY_ROOTS]
        differences = np.abs(np.diff(moves, 4, axis=0)[0]) / FOURTH_DIFFERENCE_GAIN
        # The median overlooks a node that crosses a threshold. Twice it is 1.3 standard deviations.
        measured = 2 * np.nan_to_num(np.median(differences, axis=0)).max()
        return max(float(measured), self._least_rounding)

    def _moments_by(self, rule: Rule, degree: int, mixes: np.ndarray) -> Moments:
        return Moments(
            self.runner,
            self.site,
            self._expansions,
            rule,
            degree,
            self.window,
            mixes,
        )

    def seconds(self, requirement: Requirement) -> float:
        """Modelled, of one level."""
        if requirement.kind == PATHWISE:
            return SAMPLE_SIZE * self._seconds_per_node
        return self._array_seconds(requirement.degree, self._first_bits(requirement.degree))

    def _rules(self, degree: int) -> Iterator[tuple[Rule, bool]]:
        """The cheapest first, each with whether a defect that it shows can be trusted."""
        columns = self._read_columns
        if self.runner.draws:
            seconds = SAMPLING_SECONDS * (TIED_EFFORT if self.runner.scheme.models else 1)
            size = min(GROUP_SIZE, int(seconds / self._seconds_per_node / GROUPS))
            if size >= GROUPS:  # a smaller group's central moments are biased
                yield random_rule(columns, size, self._seed), True
            return
        if degree == 3 and columns.noise_dim > MANY_NOISES:
            # It is exact unless the step multiplies different noises. Then its two rows may err
            # alike, but they cannot cancel a defect.
            yield arrays.rule(columns, degree, TINY_BITS), False
        first = self._first_bits(degree)
        if self._array_seconds(degree, first) > MOST_SECONDS:
            return
        yield arrays.rule(columns, degree, first), True
        exact = arrays.exact_bits(columns, degree)
        if exact and exact > first and self._array_seconds(degree, exact) <= MOST_FURTHER_SECONDS:
            yield arrays.rule(columns, degree, exact), True
        size = sparse_grids.rule_size(columns)
        if size <= MOST_GRID_NODES and size * self._seconds_per_node <= MOST_FURTHER_SECONDS:
            yield sparse_grids.rule(columns, dense=self._seeks_kinks), True

    def _first_bits(self, degree: int) -> int:
        small = arrays.exact_bits(self._read_columns, degree, SMALL_BITS)
        return arrays.least_bits(self._read_columns) if small is None else small

    def _array_seconds(self, degree: int, bits: int) -> float:
        return arrays.rule_size(self._read_columns, degree, bits) * self._seconds_per_node


@functools.lru_cache(maxsize=2)
def random_rule(columns: Columns, size: int, seed: int) -> Rule:
    """`GROUPS` independent samples of this size."""
    values = drawn(columns, GROUPS * size, np.random.default_rng(seed))
    return Rule(Nodes(columns, values), np.eye(GROUPS).repeat(size, axis=1) / size, is_random=True)
