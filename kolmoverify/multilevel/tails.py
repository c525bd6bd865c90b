"""The one search of the tails, for MLMC and for the trainer.

Paths with all their noise scaled up meet outcomes that plain paths never would, in any dimension
(Sun, Li, Liu, Luo and Gu, scaled-sigma sampling, 2015). They cannot be weighted, so they only show
where to look. Later rounds shift the noise there and weigh what they meet, and the shifts that
serve are mixed with the plain law (Hesterberg's defensive mixture, 1995).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kolmoverify.multilevel.fitting import fitted, gain
from kolmoverify.multilevel.leads import distinct, gap, new_leads, refined, time_profile
from kolmoverify.multilevel.levels import Level
from kolmoverify.multilevel.outcomes import CHANGE_CHANCE, UNSEEN, Outcomes, effective_count
from kolmoverify.multilevel.sampler import LevelSampler, Samples
from kolmoverify.multilevel.tilts import Tilt
from kolmoverify.multilevel.trial_tilts import COMPONENTS_PER_LEAD, TrialTilts

FIRST_PATHS, MOST_PATHS, MOST_MODES_HELD = 2048, 2**17, 2**23
MANY_NOISES = 16  # beyond these, the first round has half the paths
USUAL_QUANTILE = 0.99
SETTLED_BY = 40  # effective paths in the tail
SETTLED_WITHIN = 1.5  # standard deviations, that a lead moves across its ray
# The shares of the plain law, the survey and the scaled paths in the first round. In later rounds
# the leads take as much as these three together, and so does the best tilt so far.
PLAIN, SURVEY, SCALED = 0.15, 0.35, 0.5
# The shares in the final tilt. The first two bound the weights wherever the fit is wrong.
KEPT_PLAIN, KEPT_SURVEY, FITTED = 0.25, 0.1, 0.65
MOST_COUNTED = 2.0**62  # paths


@dataclass(frozen=True)
class Tails:
    """What the search found, with so many `paths`, of which `plain_paths` had the plain law.

    `tilt` makes the rare outcomes common, or is None if plain paths will do. Payoffs are weighted
    about the `centre`, and the `largest` was that far from it. Outcomes up to the size `unweighed`
    were met but could not be weighed, and call for `least_paths` plain ones, as rare changes do.

    With `unbounded`, the payoff grew as fast as its outcomes got rare. With `too_coarse`, the
    level's grids misjudge how rare some are, and a finer level should be searched.
    """

    tilt: Tilt | None
    centre: float
    largest: float
    unweighed: float
    least_paths: int
    unbounded: bool
    too_coarse: bool
    paths: int
    plain_paths: int
    gain: float
    """The payoff's variance on plain paths, over that under the tilt."""


def rarest(plain_paths: float) -> float:
    """The chance below which an outcome of any shape may have escaped so many paths."""
    return min(1.0, UNSEEN / plain_paths) if plain_paths else 1.0


def search_tails(
    sampler: LevelSampler,
    level: Level,
    tolerance: float,
    stream: int,
    starts: Tensor | None = None,
    most_paths: int = MOST_PATHS,
    usual_payoffs: Tensor | None = None,
) -> Tails:
    """Look for rare outcomes that add more than `tolerance` to the mean of the payoff.

    The tilt serves each level whose grids refine this one's coarser grid. Paths take the rows of
    `starts` in turn, and `usual_payoffs` has a number to subtract for each, so that their spread
    hides no tail. Of a payoff with several columns, the first is searched. Every rank that calls
    this runs all the paths, and finds the same.
    """
    has_many_noises = sampler.setup.sde.structure.noise_dim > MANY_NOISES
    first = min(FIRST_PATHS // 2 if has_many_noises else FIRST_PATHS, most_paths)
    search = _Search(sampler, level, tolerance, stream, starts, usual_payoffs, first)
    while not search.is_plain and search.can_go_on(most_paths):
        if search.is_first_round:
            search.align()
        elif search.outcomes.is_unbounded(tolerance):
            break
        known = search.known_leads()
        new = new_leads(search.discovered, search.usual, known, search.trials.noise_dim)
        if search.is_settled and not new and not search.have_moved(known):
            break
        search.follow(known + new)
    return search.findings()


class _Search:
    """Rounds of paths, each half as large as all before it. `outcomes` are those of the last round,
    and `discovered` those of the scaled paths of all rounds."""

    def __init__(
        self,
        sampler: LevelSampler,
        level: Level,
        tolerance: float,
        stream: int,
        starts: Tensor | None,
        usual_payoffs: Tensor | None,
        paths: int,
    ) -> None:
        self.sampler, self.level, self.tolerance = sampler, level, tolerance
        self.stream, self.starts, self.usual_payoffs = stream, starts, usual_payoffs
        self._prepare(profile=())
        self.paths, self.tilt = range(paths), self.opening
        self.leads: list[Tensor] = []
        self.outcomes, self.centre = self._draw(centre=None)
        self.discovered = self.outcomes[self.outcomes.scale != 1]
        plain = self.outcomes.fine[self.outcomes.is_plain]
        self.usual, self.plain_paths = float(plain.abs().quantile(USUAL_QUANTILE)), len(plain)
        self._judge()

    @property
    def is_first_round(self) -> bool:
        return self.paths.start == 0

    @property
    def is_plain(self) -> bool:
        """Whether plain paths will meet all that matters, at about their usual cost. Even the
        finest level has to run the least paths, so a longer search is cheaper than many."""
        return not (self.needs_a_tilt or self.has_faint_trace) and self.least_paths <= FIRST_PATHS

    @property
    def is_settled(self) -> bool:
        """Whether the leads were followed, and all that matters is weighed by enough paths."""
        sizes = self.outcomes.fine.abs()
        in_the_tail = effective_count(self.outcomes.tail_chances(sizes) * sizes)
        is_weighed = self.least_paths <= FIRST_PATHS and in_the_tail >= SETTLED_BY
        return is_weighed and not (self.is_first_round or self.has_faint_trace)

    @property
    def next_paths(self) -> range:
        spent = self.paths.stop
        # Most payoffs are plain, and the second round only shows that. So it may be small.
        least = len(self.paths) if self.needs_a_tilt else 0
        return range(spent, spent + max(least, spent // 2))

    def can_go_on(self, most_paths: int) -> bool:
        paths = self.next_paths
        return paths.stop <= most_paths and len(paths) * self.trials.modes <= MOST_MODES_HELD

    def align(self) -> None:
        """After the first round, turn the modes to the times at which the noise matters."""
        if profile := time_profile(self.outcomes, self.tilt):
            before = self.tilt
            self._prepare(profile)
            modes = self.opening.modes(before.totals(self.discovered.modes))
            self.discovered = replace(self.discovered, modes=modes)

    def known_leads(self) -> list[Tensor]:
        """Each lead moves to the large outcomes of its own paths, or goes if they met none."""
        outcomes, m = self.outcomes, self.trials.noise_dim
        owner = (outcomes.component - len(self.opening.shares)) // COMPONENTS_PER_LEAD
        is_large = outcomes.fine.abs() > self.usual
        groups = [outcomes[is_large & (owner == number)] for number in range(len(self.leads))]
        return distinct([lead for hits in groups for lead in refined(hits, m)])

    def have_moved(self, leads: list[Tensor]) -> bool:
        """Whether the tails need a lead that has left the rays on which paths last ran."""
        return self.needs_a_tilt and any(gap(lead, self.leads) > SETTLED_WITHIN for lead in leads)

    def follow(self, leads: list[Tensor]) -> None:
        parts = [(1.0, self.opening), *((1 / len(leads), self.trials.towards(p)) for p in leads)]
        if self.needs_a_tilt and self.tilt.profile == self.opening.profile:
            parts.append((1.0, fitted(self.tilt, self.outcomes, self.tolerance)))
        self.tilt, self.leads = Tilt.mixing(parts), leads
        self.paths = self.next_paths
        self.outcomes, _ = self._draw(self.centre)
        self.discovered += self.outcomes[self.outcomes.scale != 1]
        self.plain_paths += int(self.outcomes.is_plain.sum())
        self._judge()

    def findings(self) -> Tails:
        tilt, least_paths = None, self.least_paths
        if self.needs_a_tilt:
            kept = [(KEPT_PLAIN, self.trials.plain()), (KEPT_SURVEY, self.survey)]
            last = [(1.0, self.trials.towards(lead)) for lead in self.known_leads()]
            best = fitted(Tilt.mixing([(1.0, self.tilt), *last]), self.outcomes, self.tolerance)
            tilt = Tilt.mixing([*kept, (FITTED, best)]).merged()
        elif self.outcomes.has_rare_changes(self.tolerance):
            least_paths = max(least_paths, UNSEEN / CHANGE_CHANCE)
        return Tails(
            tilt=tilt,
            centre=self.centre,
            largest=float((self.discovered + self.outcomes).fine.abs().max()),
            unweighed=self.unweighed,
            least_paths=math.ceil(min(least_paths, MOST_COUNTED)),
            unbounded=self.outcomes.is_unbounded(self.tolerance),
            too_coarse=self.outcomes.is_too_coarse(
                self.discovered, self.tolerance, self.needs_a_tilt
            ),
            paths=self.paths.stop,
            plain_paths=self.plain_paths,
            gain=1.0 if tilt is None else gain(tilt, self.outcomes),
        )

    def _prepare(self, profile: tuple[float, ...]) -> None:
        noise_dim = self.sampler.setup.sde.structure.noise_dim
        self.trials = trials = TrialTilts(self.level.grids[-1], noise_dim, profile)
        self.survey = trials.survey()
        self.opening = Tilt.mixing(
            [(PLAIN, trials.plain()), (SURVEY, self.survey), (SCALED, trials.scaled())]
        )

    def _draw(self, centre: float | None) -> tuple[Outcomes, float]:
        starts, paths = self.starts, self.paths
        if starts is not None:
            starts = starts[
                torch.arange(paths.start, paths.stop, device=starts.device) % len(starts)
            ]
        blocks = self.sampler.blocks(self.level, paths, self.stream, starts, self.tilt)
        if self.usual_payoffs is not None:
            blocks = (_less(samples, self.usual_payoffs) for samples in blocks)
        return Outcomes.of(blocks, self.tilt, centre)

    def _judge(self) -> None:
        unweighed = list(self.outcomes.unweighed(self.discovered, self.tolerance))
        self.has_faint_trace = any(each.is_faint for each in unweighed)
        # A corner is far more likely than the scaled paths make it seem, so no outcome is passed
        # over before the leads to it have been followed.
        if not self.is_first_round:
            unweighed = [each for each in unweighed if each.most > self.tolerance]
        self.unweighed = max((each.size for each in unweighed), default=0.0)
        self.least_paths = UNSEEN * self.unweighed / self.tolerance
        self.needs_a_tilt = self.outcomes.needs_a_tilt(self.tolerance)


def _less(samples: Samples, usual_payoffs: Tensor) -> Samples:
    rows = torch.arange(samples.paths.start, samples.paths.stop, device=usual_payoffs.device)
    usual = usual_payoffs[rows % len(usual_payoffs)]
    coarse = None if samples.coarse is None else samples.coarse - usual
    return replace(samples, fine=samples.fine - usual, coarse=coarse)
