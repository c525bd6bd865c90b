"""All that is read of a scheme at one site, through one window, and only when it is asked for."""

import functools
import math
from dataclasses import replace

import numpy as np

from kolmoverify.auditing.exact.extrapolation import Coefficient, Status, agreed
from kolmoverify.auditing.exact.moments import MEAN_POWERS, MomentCheck, central_powers
from kolmoverify.auditing.exact.nodes import Columns, Nodes, Rule, drawn, in_general_position
from kolmoverify.auditing.exact.pathwise import PathwiseCheck
from kolmoverify.auditing.exact.requirements import MEAN, PATHWISE, Requirement
from kolmoverify.auditing.exact.rule_choice import MOST_SECONDS, RuleChoice
from kolmoverify.auditing.exact.runner import Runner
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.auditing.exact.taylor import Expansion, highest_orders
from kolmoverify.auditing.exact.windows import PERIOD, Window

SAMPLE_SIZE = 16
SPACINGS = (2.0**-9, 2.0**-8)  # of the two expansions' differences
MIXES = 2  # of the coordinates, which show their joint law

# Five steps whose sqrt(h) differ so little that their fourth difference is rounding alone.
NEARBY_ROOTS = 2.0**-8 + 2.0**-15 * np.arange(5)
FOURTH_DIFFERENCE_GAIN = math.sqrt(math.comb(8, 4))


class SiteReading:
    """`defect(requirement)` is the coefficient that must vanish, in the site's units."""

    def __init__(
        self, runner: Runner, site: Site, window: Window, seed: int, *, seeks_kinks: bool
    ) -> None:
        self.runner, self.site, self.window = runner, site, window
        self._seed = seed
        first, second = (Expansion(runner.sde, site, spacing) for spacing in SPACINGS)
        self.expansion, self._expansions = first, (first, second)
        d = runner.sde.dim
        signs = self.generator().choice([-1, 1], (MIXES if d > 1 else 0, d))
        self.mixes = signs * self.generator().uniform(0.5, 1, signs.shape) / d**0.5
        self._usual_check = functools.cache(functools.partial(self._moment_check, self.mixes))
        columns = Columns.of(runner.reads, runner.noise_dim, window.steps)
        self._rules = RuleChoice(columns, runner.seconds * window.steps * len(site.x), seeks_kinks)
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
        if self.seconds(requirement) > MOST_SECONDS:
            return None
        rows = slice(SAMPLE_SIZE, None) if requirement.is_offset else slice(SAMPLE_SIZE)
        return self._pathwise.defect(requirement.halves, rounding, rows)

    def moment_defect(
        self, requirement: Requirement, rounding: float, mixes: np.ndarray | None = None
    ) -> Coefficient | None:
        """(powers, points, directions), by finer and finer rules until their rows agree."""
        degree, halves, found = requirement.degree, requirement.halves, None
        powers = MEAN_POWERS if requirement.kind == MEAN else central_powers(degree)
        check = self._usual_check if mixes is None else functools.partial(self._moment_check, mixes)
        if self.runner.draws:
            candidates = self._rules.sampled(self._seed, is_tied=bool(self.runner.scheme.models))
        else:
            candidates = self._rules.exact(degree)
        per_step = not requirement.is_offset
        hints: list[Coefficient] = []
        for rule, is_tiny in candidates:
            defect, agree = check(rule, degree).defect(powers, halves, rounding, per_step=per_step)
            if defect.status is Status.ZERO:
                return defect
            if is_tiny:
                hints.append(defect)
                if len(hints) > 1 and (both := agreed(*hints)).status is Status.DEFECT:
                    return both
                continue
            found = defect
            if agree or defect.status is Status.DEFECT:
                break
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

    def probed_with(self, values: np.ndarray) -> PathwiseCheck:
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

    def _compare(self, values: np.ndarray) -> PathwiseCheck:
        nodes, first_level = self._nodes(values), self.window.first_level
        return PathwiseCheck(self.runner, self.site, self._expansions, nodes, first_level)

    def _nodes(self, values: np.ndarray) -> Nodes:
        columns = replace(self.path_columns, steps=self.window.steps)
        return Nodes(columns, values.reshape(len(values), -1))

    @functools.cached_property
    def _pathwise(self) -> PathwiseCheck:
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

    def _moment_check(self, mixes: np.ndarray, rule: Rule, degree: int) -> MomentCheck:
        return MomentCheck(
            self.runner, self.site, self._expansions, rule, degree, self.window, mixes
        )

    def seconds(self, requirement: Requirement) -> float:
        """Modelled, of one level."""
        if requirement.kind == PATHWISE:
            return SAMPLE_SIZE * self._rules.seconds_per_node
        return self._rules.seconds(requirement.degree)
