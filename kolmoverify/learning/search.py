"""Search the box for narrow regions in which a solution is far from its labels.

A few hundred points measure the error over most of the box, but they step over a spike. So very
many points get one sample each, and those with the largest residuals get more. From those that
still stand out, the search climbs to the peak of the residual and measures its widths.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from kolmoverify.learning.budget import speed_of
from kolmoverify.learning.focus import FLAT, Focus
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.multilevel import Level

Residuals: TypeAlias = Callable[[Tensor, int], Tensor]
"""(fractions of the box (points, inputs), samples) -> fresh residuals (points, samples)."""

ENTRIES_AT_ONCE = 2**17  # of the starts, so that they stay in cache
THINNING, CONFIRMING_SAMPLES = 8, 4  # so the second round costs half as much as the first
CANDIDATES, MOST_SAMPLES = 256, 32
STANDS_OUT, NOISE_DEVIATIONS = 4.0, 3.0  # over the typical residual, after allowing for noise
TRIMMED = 0.02  # the share of the box that is left out of the typical residual

MOST_FEATURES, CLIMBS = 8, 3
APART = 0.1  # the least RMS distance, over the inputs, between the starts of two climbs
HALVINGS = 14  # from half a range down to the least width that is measured
WIDE = 0.25  # a residual that keeps half its size this far away is flat along that input
# The last offset at half height is 0.6 to 1.2 deviations of a normal bump. A law that is too
# narrow has wild weights, and one that is too wide only wastes points.
WIDENING = 1.5
LARGEST_VOLUME = 0.01  # uniform points see a wider feature well enough


@dataclass(frozen=True)
class Findings:
    """`outliers` number the searched points that stand out, and `focus` has the features that
    are both narrow and large enough to count. `peaks` are the residuals at their centres."""

    outliers: Tensor
    focus: Focus
    peaks: Tensor


def residuals_of(
    predict: Callable[[Tensor], Tensor], labels: Labels, level: Level, stream: Stream
) -> Residuals:
    """The search keeps its own tensors on the CPU."""
    draws = itertools.count()

    def residuals(fractions: Tensor, samples: int) -> Tensor:
        parts, entries = [], ENTRIES_AT_ONCE * speed_of(labels.device)
        for rows in fractions.split(max(1, entries // (samples * labels.inputs))):
            points = labels.box.at(rows.to(labels.device))
            values = labels.values(points, level, samples, stream, next(draws))
            labels.require_finite(values, points, level)
            parts.append((predict(points)[:, None] - values).cpu())
        return torch.cat(parts)

    return residuals


def search_box(
    residuals: Residuals, fractions: Tensor, least_mass: float, is_late: Callable[[], bool]
) -> Findings:
    """`fractions` are uniform points, and the search takes about 3 samples for each. A feature
    counts if its squared residual adds up to `least_mass` times that of the rest of the box."""
    first = residuals(fractions, 1)[:, 0]
    kept = _largest(first, len(fractions) // THINNING)
    second = residuals(fractions[kept], CONFIRMING_SAMPLES).sum(1) + first[kept]
    kept = kept[_largest(second, CANDIDATES)]

    # The first points were not chosen for their residuals, so they show what is typical.
    samples = max(2, min(MOST_SAMPLES, len(fractions) // (4 * len(kept))))
    compared = torch.cat([fractions[kept], fractions[: len(kept)]])
    drawn = residuals(compared, samples)
    sizes, plain = _beyond_noise(drawn[: len(kept)]), drawn[len(kept) :].mean(1).abs()
    typical = float(plain.clamp(max=plain.quantile(1 - TRIMMED)).square().mean().sqrt())
    sizes, order = sizes.sort(descending=True)
    outliers = kept[order][sizes > STANDS_OUT * typical]

    inputs = fractions.shape[1]
    per_climb = CLIMBS * 2 * HALVINGS * inputs * CONFIRMING_SAMPLES
    starts = _apart(fractions[outliers], min(MOST_FEATURES, len(fractions) // per_climb))
    if not len(starts) or is_late():
        return Findings(outliers, Focus.none(inputs), first[:0])
    samples = min(samples, len(fractions) * CONFIRMING_SAMPLES // (per_climb * len(starts)))
    centres, widths = _climb(lambda at: residuals(at, samples).mean(1).abs(), starts)
    at_the_top = residuals(centres, MOST_SAMPLES)
    peaks = _beyond_noise(at_the_top)
    volumes = (math.sqrt(math.pi) * widths / WIDENING).clamp(max=1).prod(1)
    counts = (volumes < LARGEST_VOLUME) & (peaks**2 * volumes > least_mass * typical**2)
    # Several climbs often end on one peak.
    distances = ((centres[:, None] - centres) / widths).abs().amax(2)
    counts &= ~((distances < 1) & counts).tril(-1).any(1)
    return Findings(outliers, Focus(centres[counts], widths[counts]), at_the_top.mean(1)[counts])


def _beyond_noise(residuals: Tensor) -> Tensor:
    """The size of each row's mean that its own noise cannot explain."""
    deviation, mean = torch.std_mean(residuals, dim=1)
    return (mean.abs() - NOISE_DEVIATIONS * deviation / math.sqrt(residuals.shape[1])).relu()


def _largest(values: Tensor, count: int) -> Tensor:
    return values.abs().topk(min(count, len(values))).indices


def _apart(points: Tensor, most: int) -> Tensor:
    """The first points that are not near an earlier one."""
    chosen = points[:0]
    while len(points) and len(chosen) < most:
        chosen = torch.cat([chosen, points[:1]])
        points = points[(points - points[0]).square().mean(1) > APART**2]
    return chosen


def _climb(size: Callable[[Tensor], Tensor], centres: Tensor) -> tuple[Tensor, Tensor]:
    """Move each centre to the largest size along every input, a few times over.

    Returns the centres and their widths.
    """
    count, inputs = centres.shape
    lengths = 2.0 ** -torch.arange(1, HALVINGS + 1).to(centres)
    offsets = torch.cat([lengths, -lengths])
    moves = torch.eye(inputs).to(centres)[:, None, :] * offsets[:, None]
    rows = torch.arange(count, device="cpu")
    for climb in range(CLIMBS + 1):
        tried = centres[:, None, None, :] + moves  # (centre, input, offset, coordinate)
        inside = ((tried >= 0) & (tried <= 1)).all(-1)
        profiles = tried.new_zeros(inside.shape).masked_scatter(inside, size(tried[inside]))
        if climb == CLIMBS:
            break
        # All the best moves at once reach the top of a bump, but overshoot an oblique ridge.
        together = (centres + offsets[profiles.argmax(2)]).clamp(0, 1)
        best, place = profiles.flatten(1).max(1)
        alone = tried.flatten(1, 2)[rows, place]
        centres = torch.where((size(together) > best)[:, None], together, alone).clamp(0, 1)
    peaks = size(centres)
    reach = ((profiles >= peaks[:, None, None] / 2) * offsets.abs()).amax(2).clamp(min=lengths[-1])
    return centres, torch.where(reach < WIDE, WIDENING * reach, FLAT)
