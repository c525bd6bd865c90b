"""Where in the noise the large outcomes lie: found from scaled paths, and refined by weights."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kolmoverify.multilevel.outcomes import SIZE_BAND, Outcomes, effective_count

MOST_LEADS, MOST_BANDS, MOST_AXES, MOST_HITS = 16, 3, 4, 1024
FIRST_LENGTH = 4.0  # standard deviations, before any weights say how far out an outcome lies
NOISE_DEVIATIONS, SPECTRUM_MARGIN = 3.0, 1.3
SAME_PLACE = 1.0  # standard deviations between two leads
POWERS = (1.0, 0.5, 0.25, 0.12, 0.06, 0.03, 0.0)
LEAST_EFFECTIVE, SHARE_OF_HITS = 10, 0.25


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


def refined(hits: Outcomes, m: int) -> Tensor:
    """The mean of the modes, under the law in which each outcome counts by its part of the
    variance. In many dimensions a few weights outweigh the rest, so they are flattened until enough
    paths count, and the mean gets there over several rounds."""
    logarithms = hits.weights.log() + 2 * hits.fine.abs().log()
    logarithms = (logarithms - logarithms.max()).nan_to_num(nan=0.0)
    count, modes = hits.modes.shape
    wanted = min(max(LEAST_EFFECTIVE, modes), SHARE_OF_HITS * count)
    flattened = ((power * logarithms).exp() for power in POWERS)
    weights = next(each for each in flattened if effective_count(each) >= wanted)
    return _denoised(weights @ hits.modes / weights.sum(), effective_count(weights), m)


def distinct(leads: list[Tensor]) -> list[Tensor]:
    kept: list[Tensor] = []
    for lead in leads:
        if all((lead - other).norm() > SAME_PLACE for other in kept):
            kept.append(lead)
    return kept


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
