"""Where in the noise the large outcomes lie: found from scaled paths, and refined by weights."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from kolmoverify.multilevel.outcomes import SIZE_BAND, Outcomes, effective_count
from kolmoverify.multilevel.tilts import Tilt

MOST_LEADS, MOST_BANDS, MOST_AXES, MOST_HITS = 16, 3, 4, 1024
FIRST_LENGTH = 4.0  # standard deviations, before any weights say how far out an outcome lies
NOISE_DEVIATIONS, SPECTRUM_MARGIN = 3.0, 1.3
FLAT_ENOUGH = 0.99  # a cosine: a point 6 deviations out is then less than 1 off
SAME_RAY = 1.0  # standard deviations from a lead to the ray of another
BANDS_PER_LEAD = 2
POWERS = (1.0, 0.7, 0.5, 0.35, 0.25, 0.12, 0.06, 0.0)
LEAST_EFFECTIVE, SHARE_OF_HITS = 10, 0.25


def time_profile(outcomes: Outcomes, tilt: Tilt) -> tuple[float, ...]:
    """How much the noise on each piece of time moves the end point, or () if all move it alike.

    A day of high volatility, or a drift that forgets, puts the way to a rare outcome on a few
    pieces. With this profile the first modes lead there again.
    """
    outcomes = outcomes[outcomes.is_plain | (outcomes.scale != 1)]
    roots = torch.from_numpy(np.sqrt(np.diff(tilt.edges)))
    normals = tilt.totals(outcomes.modes / outcomes.scale[:, None]) / roots[:, None]
    signs = torch.where(outcomes.rises, 1.0, -1.0).to(normals)
    slopes = torch.einsum("pkm,pd->kmd", normals, signs).flatten(1) / math.sqrt(len(signs))
    axes, lengths, _ = torch.linalg.svd(slopes, full_matrices=False)
    is_noise = lengths[0] < NOISE_DEVIATIONS * sum(map(math.sqrt, slopes.shape))
    if is_noise or abs(axes[:, 0] @ roots) > FLAT_ENOUGH * roots.norm():
        return ()
    return tuple((axes[:, 0] / roots).tolist())


def new_leads(discovered: Outcomes, usual: float, known: list[Tensor], m: int) -> list[Tensor]:
    """Points on both sides of each direction in which scaled paths with outcomes above `usual`
    stand out from the noise, apart from the directions of the `known` leads."""
    directions: list[Tensor] = []
    for hits in _groups(discovered[discovered.scale > 1], usual):
        # Dividing by the scale leaves variance 1 in each direction that does not matter.
        points = _apart_from(hits.modes / hits.scale[:, None], known + directions)
        for direction in _standing_out(points):
            length = (points @ direction).square().mean().sqrt()
            denoised = _denoised(length * direction, len(points), m)
            directions.append(denoised / denoised.norm())
    leads = [side * FIRST_LENGTH * each for each in directions for side in (1.0, -1.0)]
    return leads[: MOST_LEADS - len(known)]


def refined(hits: Outcomes, m: int) -> list[Tensor]:
    """Where these outcomes lie, for the sizes that add most to the variance. Outcomes of another
    size or sign may lie somewhere else."""
    leads: list[Tensor] = []
    while len(hits.fine) and len(leads) < BANDS_PER_LEAD:
        logarithms = hits.weights.log() + 2 * hits.fine.abs().log()
        ratios = hits.fine / hits.fine[logarithms.argmax()]
        is_alike = (ratios > 1 / SIZE_BAND) & (ratios < SIZE_BAND)
        if not leads or is_alike.sum() >= LEAST_EFFECTIVE:
            leads.append(_weighted_mean(hits.modes[is_alike], logarithms[is_alike], m))
        hits = hits[~is_alike]
    return leads


def gap(point: Tensor, leads: list[Tensor]) -> float:
    """From the point to the nearest ray through a lead, in standard deviations."""
    along = max((float(point @ lead / lead.norm()) for lead in leads), default=0.0)
    return math.sqrt(max(0.0, float(point @ point) - max(along, 0.0) ** 2))


def distinct(leads: list[Tensor]) -> list[Tensor]:
    kept: list[Tensor] = []
    for lead in leads:
        if gap(lead, kept) > SAME_RAY and len(kept) < MOST_LEADS:
            kept.append(lead)
    return kept


def _weighted_mean(modes: Tensor, logarithms: Tensor, m: int) -> Tensor:
    """In many dimensions a few weights outweigh the rest, so they are flattened until enough paths
    count. The mean then gets there over several rounds."""
    logarithms = (logarithms - logarithms.max()).nan_to_num(0.0)
    wanted = min(max(LEAST_EFFECTIVE, m), SHARE_OF_HITS * len(modes))
    flattened = ((power * logarithms).exp() for power in POWERS)
    weights = next(each for each in flattened if effective_count(each) >= wanted)
    return _denoised(weights @ modes / weights.sum(), effective_count(weights), m)


def _denoised(mean: Tensor, count: float, m: int) -> Tensor:
    """A mean of so many normals, in which the m modes of each cosine shrink by the part of their
    length that is noise (James and Stein). Most payoffs depend on a few of the cosines."""
    blocks = mean.view(-1, m)
    by_chance = (m + math.sqrt(2 * m)) / count
    kept = (1 - by_chance / blocks.square().sum(1, keepdim=True)).relu()
    if not kept.any():
        return mean
    # Only the direction is noisy: the length says how far out the outcomes lie.
    return (blocks * kept / kept.max()).flatten()


def _groups(discovered: Outcomes, usual: float) -> Iterator[Outcomes]:
    """Outcomes of one sign and of about one size, from the largest."""
    for sign in (1.0, -1.0):
        sizes = sign * discovered.agreed
        sizes = sizes.masked_fill(sizes <= usual, 0.0)
        for band in range(MOST_BANDS):
            is_last = band == MOST_BANDS - 1
            in_band = sizes > (0.0 if is_last else sizes.max() / SIZE_BAND)
            if in_band.any():
                yield discovered[in_band.nonzero()[:MOST_HITS, 0]]
            sizes = sizes.masked_fill(in_band, 0.0)


def _apart_from(points: Tensor, directions: list[Tensor]) -> Tensor:
    if not directions:
        return points
    axes, lengths, _ = torch.linalg.svd(torch.stack(directions, 1), full_matrices=False)
    # Opposite leads span one direction, and what they differ by is noise.
    axes = axes[:, lengths > min(float(each.norm()) for each in directions) / 2]
    return points - points @ axes @ axes.T


def _standing_out(points: Tensor) -> list[Tensor]:
    """Unit vectors along which these points are not standard normals: their mean, and the axes
    whose variance is past the largest that chance gives (Marchenko and Pastur, 1967)."""
    count, modes = points.shape
    mean, directions = points.mean(0), []
    if count * mean.square().sum() > modes + NOISE_DEVIATIONS * math.sqrt(2 * modes):
        directions.append(mean / mean.norm())
    _, lengths, axes = torch.linalg.svd(_apart_from(points, directions), full_matrices=False)
    by_chance = SPECTRUM_MARGIN * (math.sqrt(count) + math.sqrt(modes)) ** 2
    return [*directions, *axes[lengths**2 > by_chance][:MOST_AXES]]
