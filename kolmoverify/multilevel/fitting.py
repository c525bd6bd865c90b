"""Choose a tilt's shares from weighted paths, whatever law those ran under."""

import torch
from torch import Tensor

from kolmoverify.multilevel.outcomes import Outcomes
from kolmoverify.multilevel.tilts import Tilt
from kolmoverify.multilevel.trial_tilts import VERY_WIDE

STEPS = 20
LEAST_SHARE = 1e-3  # of the largest
LEAST_DENSITY = 1e-100  # its square must stay a float


def fitted(tilt: Tilt, outcomes: Outcomes, tolerance: float) -> Tilt:
    """Its components, in the shares that would give these outcomes the least variance.

    The second moment is convex in the shares. At its minimum each component's slope is the same,
    so each share is multiplied by the root of its slope until they agree.
    """
    tilt, sizes = tilt.merged(), outcomes.levelled_sizes(tolerance)
    counts = (outcomes.weights > 0) & (sizes > 0)
    log_ratios = tilt.log_ratios(outcomes.modes[counts])
    largest = log_ratios.amax(1)
    ratios = (log_ratios - largest[:, None]).exp()
    log_parts = outcomes.weights[counts].log() + 2 * sizes[counts].log() - largest
    parts, shares = (log_parts - log_parts.max()).exp(), tilt.shares
    for _ in range(STEPS):
        density = (ratios @ shares).clamp(min=LEAST_DENSITY)
        shares = shares * (ratios.T @ (parts / density**2)).sqrt()
        shares = shares / shares.sum()
    shares = (shares + _even_among_alike(tilt, shares)) / 2
    return tilt.with_shares(shares.masked_fill(shares < LEAST_SHARE * shares.max(), 0.0))


def gain(tilt: Tilt, outcomes: Outcomes) -> float:
    """The second moment of these outcomes on plain paths, over that under the tilt."""
    sizes = torch.maximum(outcomes.fine.abs(), outcomes.coarse.abs())
    parts = outcomes.chances * (sizes / sizes.max()) ** 2
    weights = 1 / (tilt.log_ratios(outcomes.modes).exp() @ tilt.shares)
    return float(parts.sum() / (parts @ weights))


def _even_among_alike(tilt: Tilt, shares: Tensor) -> Tensor:
    """The shares, made even among components that widen one noise each. A fit to a few paths
    favours the noises that those happened to take, though a hundred may serve alike."""
    is_alike = tilt.spreads.amax(1) == VERY_WIDE
    return torch.where(is_alike, shares[is_alike].mean(), shares)
