"""The one search of the tails, for MLMC and for the trainer.

Paths with all their noise scaled up meet outcomes that plain paths never would, in any dimension
(Sun, Li, Liu, Luo and Gu, scaled-sigma sampling, 2015). They cannot be weighted, so they only show
where to look. Later rounds shift the noise there and weigh what they meet, and the shifts that
serve are mixed with the plain law (Hesterberg's defensive mixture, 1995).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kolmoverify.multilevel import leads as finding
from kolmoverify.multilevel.levels import Level
from kolmoverify.multilevel.outcomes import UNSEEN, Outcomes, effective_count
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.multilevel.tilts import Tilt
from kolmoverify.multilevel.trial_tilts import TrialTilts

FIRST_PATHS, MOST_PATHS, MOST_MODES_HELD = 2048, 2**16, 2**23
USUAL_QUANTILE = 0.99
SETTLED_BY = 40  # effective paths in the tail
# The shares of the plain law, the survey and the scaled paths in the first round. In later rounds
# the leads take as much as these three together.
PLAIN, SURVEY, SCALED = 0.2, 0.4, 0.4
# The shares in the final tilt. The first two bound the weights wherever the fit is wrong.
KEPT_PLAIN, KEPT_SURVEY, FITTED = 0.25, 0.1, 0.65
FITTING_STEPS, LEAST_SHARE = 20, 1e-3
# Plain paths are cheaper than a longer search while they are this few, beside those that the
# variance calls for anyway.
SPARE_SHARE = 1 / 64


@dataclass(frozen=True)
class Tails:
    """What the search found, with so many `paths`, of which `plain_paths` had the plain law.

    `tilt` makes the rare outcomes common, or is None if plain paths will do. Payoffs are weighted
    about the `centre`. Outcomes that were met but could not be weighed call for `least_paths` plain
    ones. With `unbounded`, the payoff grew as fast as its outcomes got rare.
    """

    tilt: Tilt | None
    centre: float
    least_paths: int
    unbounded: bool
    paths: int
    plain_paths: int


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
) -> Tails:
    """Look for rare outcomes that add more than `tolerance` to the mean of the payoff.

    The tilt serves each level whose grids refine this one's coarser grid. Paths take the rows of
    `starts` in turn. Of a payoff with several columns, the first is searched. Every rank runs all
    the paths, and finds the same.
    """
    trials = TrialTilts(level.grids[-1], sampler.setup.sde.structure.noise_dim)
    survey = trials.survey()
    opening = Tilt.mixing([(PLAIN, trials.plain()), (SURVEY, survey), (SCALED, trials.scaled())])

    def draw(paths: range, tilt: Tilt, centre: float | None) -> tuple[Outcomes, float]:
        rows = None if starts is None else starts[torch.tensor(paths) % len(starts)]
        return Outcomes.of(sampler.blocks(level, paths, stream, rows, tilt), tilt, centre)

    paths, tilt = range(min(FIRST_PATHS, most_paths)), opening
    outcomes, centre = draw(paths, tilt, None)
    discovered, plain_paths = outcomes[outcomes.scale != 1], int(outcomes.is_plain.sum())
    usual = float(outcomes.fine[outcomes.is_plain].abs().quantile(USUAL_QUANTILE))
    leads: list[Tensor] = []
    while True:
        least_paths = UNSEEN * outcomes.largest_unweighed(discovered, tolerance) / tolerance
        needs_a_tilt = outcomes.needs_a_tilt(tolerance)
        spare = max(FIRST_PATHS, SPARE_SHARE * outcomes.variance / tolerance**2)
        is_weighed = least_paths <= (FIRST_PATHS if needs_a_tilt else spare)
        following = range(paths.stop, paths.stop + 2 * len(paths))
        is_spent = following.stop > most_paths or len(following) * trials.modes > MOST_MODES_HELD
        if is_spent or (is_weighed and not needs_a_tilt):
            break
        known = _refined(leads, outcomes, usual, len(opening.shares), len(tilt.shares))
        fresh = finding.new_leads(discovered, usual, known)
        if is_weighed and paths.start and not fresh and _tail_count(outcomes) >= SETTLED_BY:
            break
        leads, paths = known + fresh, following
        tilt = Tilt.mixing([(1.0, opening), *((1 / len(leads), trials.towards(p)) for p in leads)])
        outcomes, _ = draw(paths, tilt, centre)
        discovered += outcomes[outcomes.scale != 1]
        plain_paths += int(outcomes.is_plain.sum())

    final = None
    if needs_a_tilt:
        fitted = _fitted(tilt, outcomes)
        final = Tilt.mixing([(KEPT_PLAIN, trials.plain()), (KEPT_SURVEY, survey), (FITTED, fitted)])
    least_paths = math.ceil(min(least_paths, 2.0**62))
    return Tails(
        final, centre, least_paths, outcomes.is_unbounded(tolerance), paths.stop, plain_paths
    )


def _tail_count(outcomes: Outcomes) -> float:
    sizes = outcomes.fine.abs()
    return effective_count(outcomes.tail_chances(sizes) * sizes)


def _refined(
    leads: list[Tensor], outcomes: Outcomes, usual: float, first: int, components: int
) -> list[Tensor]:
    """Each lead, moved to the large outcomes of its own paths, or dropped if it met none. The leads
    share the components from the `first` on equally."""
    if not leads:
        return []
    owner = (outcomes.component - first) // ((components - first) // len(leads))
    is_large = outcomes.fine.abs() > usual
    groups = [outcomes[is_large & (owner == number)] for number in range(len(leads))]
    return finding.distinct([finding.refined(hits) for hits in groups if len(hits.fine)])


def _fitted(tilt: Tilt, outcomes: Outcomes) -> Tilt:
    """The same components, in the shares that give the least variance.

    The second moment is convex in the shares. At its minimum each component's slope is the same,
    so each share is multiplied by the root of its slope until they agree.
    """
    outcomes = outcomes[(outcomes.weights > 0) & (outcomes.fine != 0)]
    log_ratios = tilt.log_ratios(outcomes.modes)
    largest = log_ratios.amax(1)
    ratios = (log_ratios - largest[:, None]).exp()
    log_parts = outcomes.weights.log() + 2 * outcomes.fine.abs().log() - largest
    parts, shares = (log_parts - log_parts.max()).exp(), tilt.shares
    for _ in range(FITTING_STEPS):
        density = (ratios @ shares).clamp(min=LEAST_SHARE**10)
        shares = shares * (ratios.T @ (parts / density**2)).sqrt()
        shares = shares / shares.sum()
    return tilt.with_shares(shares.masked_fill(shares < LEAST_SHARE * shares.max(), 0.0))
