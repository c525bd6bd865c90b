"""Whether the drift can be converted between the senses of Itô and Stratonovich.

The two differ by (Db) b / 2 only where the diffusion b is Lipschitz. At a jump they also differ by
a local time. At the zero of a root the converted equation has other solutions than the given one,
and a scheme converges to one of those. So the conversion is valid if paths reach neither.
"""

import math

import torch
from torch import Tensor

from kolmoverify.sde.derivatives import jacobian
from kolmoverify.sde.equation import SDE
from kolmoverify.sde.probing import probed_times, rough_paths, starts
from kolmoverify.sde.states import time_like

STEPS = 32
SPREAD = 1.5  # 256 paths then get about as far as one real path in 40,000
# Each round cuts a segment into 16 parts, and keeps the two around the sharpest bend.
PARTS, SHRINKS_BY, ROUNDS = 16, 8, 10
# In a round, a bend falls by 64 if it is smooth, by 8 at a kink, by 8^p at a power p, and not at
# all at a jump. Where the point lies in its part changes that by up to a factor of 2.
SMOOTH_FALLS_BY, OUTLASTS_A_KINK_BY = 24, 8
ROUNDINGS = 16
MOST_ENTRIES = 2**22  # of the diffusion, over all points of a round
BESIDE = 1e-3  # the share of a step from the point at which the drift is weighed against the noise


def rough_point(sde: SDE, x0: Tensor, t0: float) -> Tensor | None:
    """A state that paths reach at which the diffusion is not Lipschitz, if one is found.

    `sde` is a prepared equation.
    """
    structure = sde.structure
    if structure.lipschitz or structure.additive:
        return None
    entries = sde.given_diffusion(time_like(x0, t0), x0[:1]).numel()
    times = probed_times(t0, structure.horizon, STEPS, structure.quick_dates)
    with torch.no_grad():
        steps = list(rough_paths(sde, starts(x0, PARTS * entries), times, SPREAD))
        # In many dimensions each segment tries many coordinates, so a few of them will do.
        size = len(steps) * len(steps[0][1]) * PARTS * entries
        steps = steps[::-1][:: math.ceil(size / MOST_ENTRIES)]
        if not structure.diffusion_reads_time:
            moments, lefts, rights = zip(*steps, strict=True)
            steps = [(moments[0], torch.cat(lefts), torch.cat(rights))]
        for t, left, right in steps:
            points, moves, entry = _rough_points(sde, t, left, right)
            if len(points) and not structure.hides_slopes:
                above = _is_repelled(sde, t, points, BESIDE * moves, entry)
                below = _is_repelled(sde, t, points, -BESIDE * moves, entry)
                points = points[~(above | below)]
            if len(points):
                return points[0]
    return None


def _rough_points(
    sde: SDE, t: Tensor, left: Tensor, right: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Close in on the sharpest bend of the diffusion along each segment from left to right.

    For those sharper than a kink: the point, the whole segment, and the entry of the diffusion.
    """
    shares = torch.linspace(0, 1, PARTS + 1, dtype=left.dtype, device=left.device)[:, None, None]
    moves, rows = right - left, torch.arange(len(left), device=left.device)
    is_rough = torch.zeros_like(rows, dtype=torch.bool)
    for number in range(ROUNDS):
        points = left + shares * (right - left)
        values = sde.given_diffusion(t, points.flatten(0, 1)).nan_to_num(0.0, 0.0, 0.0)
        values = values.reshape(*points.shape[:2], -1)
        if number == 0:
            sizes = values.abs().mean((0, 1)).clamp(min=torch.finfo(values.dtype).tiny)
            rounding = _rounding(values / sizes, left, moves)
        bends, entries = (values.diff(2, 0).abs() / sizes).max(2)
        bend, place = bends.max(0)
        each = torch.arange(len(rows), device=left.device)
        left, right, entry = points[place, each], points[place + 2, each], entries[place, each]
        if number == 0:  # a kink near the end of a whole segment looks smaller than it is
            last, kink = bend, torch.full_like(bend, torch.inf)
        kink = bend if number == 1 else kink / SHRINKS_BY
        is_real = bend > rounding[rows]
        is_rough |= is_real & (bend > OUTLASTS_A_KINK_BY * kink)
        keep = is_rough | is_real & (bend > last / SMOOTH_FALLS_BY)
        left, right, entry, rows = left[keep], right[keep], entry[keep], rows[keep]
        last, kink, is_rough = bend[keep], kink[keep], is_rough[keep]
        if not len(rows):
            break
    return ((left + right) / 2)[is_rough], moves[rows][is_rough], entry[is_rough]


def _rounding(values: Tensor, left: Tensor, moves: Tensor) -> Tensor:
    """What the rounding of the values and of the states can add to a bend, on each segment."""
    steps_from_zero = (left / moves).abs().nan_to_num(0.0, 0.0).amax(1)
    change = (values.amax(0) - values.amin(0)).amax(1)
    size = values.abs().amax((0, 2)) + change * steps_from_zero
    return ROUNDINGS * torch.finfo(values.dtype).eps * size


def _is_repelled(sde: SDE, t: Tensor, points: Tensor, offsets: Tensor, entry: Tensor) -> Tensor:
    """Feller's test on one side of each point: only a scheme's own error gets past it.

    At a distance y from the surface, with drift a and variance rate v along its normal, paths
    stay away if 2 a y >= v. For dX = k (m - X) dt + s sqrt(X) dW that reads 2 k m >= s^2.
    """

    def rough_entry(x: Tensor) -> Tensor:
        return sde.given_diffusion(t, x).flatten(1).gather(1, entry[:, None])

    x = points + offsets
    normal = jacobian(rough_entry, x)[1][:, 0].nan_to_num()
    drift = (sde.in_calculus("ito").drift(t, x) * normal).sum(1)
    variance = sde.variance_along(t, x, normal)
    return (variance > 0) & (2 * drift * (offsets * normal).sum(1) >= variance)
