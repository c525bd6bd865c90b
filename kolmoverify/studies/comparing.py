"""The comparisons that claims and their controls share."""

from typing import Any

import numpy as np
import torch

from kolmoverify.evidence import (
    RATE_PER_CHECK,
    GroupedMeans,
    Interval,
    Jackknife,
    Judgement,
    Verdict,
)

SKEW_ALLOWANCE = 1.25  # on the normal bound: errors and variances are skewed statistics


def agrees(measured: Jackknife, exact: Any, resolution: float) -> Judgement:
    """Whether every sampled value is its exact value, seen to this relative resolution."""
    ratio = measured.map(lambda rows: rows.reshape(len(rows), -1) / np.ravel(exact))
    radius = SKEW_ALLOWANCE * ratio.radius(RATE_PER_CHECK / ratio.value.size)
    gap = np.abs(ratio.value - 1)
    worst = int(np.argmax(gap - radius))
    if gap[worst] > radius[worst] + 1e-9:
        reason = (
            f"The measured value is {ratio.value[worst]:.3g} +- {radius[worst]:.1g} times that."
        )
        return Judgement(Verdict.REFUTED, reason)
    if not radius.max() <= resolution:
        return Judgement(
            Verdict.INCONCLUSIVE, f"Resolved only to {radius.max():.0%}: it takes more samples."
        )
    return Judgement(
        Verdict.HOLDS, f"Within {gap.max():.1%} of the formula; sampling allows {radius.max():.1%}."
    )


def equals(found: Any, expected: Any, tolerance: float = 1e-9) -> Judgement:
    """The tolerance is relative to the largest expected value, or to 1 if that is smaller."""
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    gap = float(np.abs(found - expected).max())
    if not np.isfinite(gap):
        return Judgement(Verdict.INCONCLUSIVE, "A value is not finite.")
    cases = f" over {found.size:,} cases" if found.size > 1 else ""
    verdict = Verdict.of(gap <= tolerance * max(1.0, np.abs(expected).max()))
    return Judgement(verdict, f"The two sides differ by {gap:.2g} at most{cases}.")


def bounded(values: Any, bounds: Any, rounding: float = 1e-9) -> Judgement:
    """Whether each value, which is not negative, is at most its bound."""
    values, bounds = np.broadcast_arrays(np.asarray(values, float), np.asarray(bounds, float))
    with np.errstate(all="ignore"):
        ratios = np.where(values == 0, 0.0, values / np.maximum(bounds, 0))
    if np.isnan(ratios).any():
        return Judgement(Verdict.INCONCLUSIVE, "A value is not finite.")
    at = int(ratios.argmax())
    ratio = float(ratios.flat[at])
    case = f"The tightest of {values.size:,} cases" if values.size > 1 else "This"
    reason = f"{case} is {values.flat[at]:.4g}, against a bound of {bounds.flat[at]:.4g}."
    return Judgement(Verdict.of(ratio <= 1 + rounding), reason, slack=1 / ratio if ratio else None)


def sampled_at_most(measured: Jackknife, bounds: Any) -> Judgement:
    """`bounded` for sampled values."""
    ratio = measured.map(lambda rows: rows.reshape(len(rows), -1) / np.ravel(bounds))
    radius = SKEW_ALLOWANCE * ratio.radius(RATE_PER_CHECK / ratio.value.size)
    verdict = Verdict.of_all(
        Interval.around(*pair).at_most(1.0) for pair in zip(ratio.value, radius, strict=True)
    )
    at = int(ratio.value.argmax())
    reason = f"The tightest case reaches {ratio.value[at]:.3g} +- {radius[at]:.1g} of the bound."
    return Judgement(
        verdict, reason, slack=float(1 / ratio.value[at]) if ratio.value[at] > 0 else None
    )


def exact_order(errors: Any, h: Any, order: float) -> Judgement:
    """From a formula, at steps so small that the next term moves the slope by under 0.01."""
    errors, h = np.abs(np.asarray(errors, float)), np.asarray(h, float)
    before, slope = (np.diff(np.log(errors)) / np.diff(np.log(h)))[-2:]
    if not abs(slope - before) < 0.005:
        return Judgement(
            Verdict.INCONCLUSIVE, f"The slope is still moving: {before:.3f}, then {slope:.3f}."
        )
    return Judgement(
        Verdict.of(slope > order - 0.01), f"The exact slope settles at {slope:.4f}.", float(slope)
    )


def grows_like(values: Any, model: Any, factor: float = 2.0) -> Judgement:
    """Whether values / model stays within a factor over the whole range."""
    ratio = np.asarray(values, float) / np.asarray(model, float)
    spread = float(ratio.max() / ratio.min())
    return settled(
        spread <= factor, f"Over the whole range, the ratio varies by a factor {spread:.3g}."
    )


def settled(true: object, reason: str) -> Judgement:
    return Judgement(Verdict.of(true), reason)


def sample_mean(values: Any) -> Jackknife:
    """Over the last axis, whose entries are independent."""
    means = GroupedMeans()
    means.add(torch.as_tensor(values), 0)
    return means.means


def is_positive(measured: Jackknife, reason: str) -> Judgement:
    interval = Interval.around(-measured.value, SKEW_ALLOWANCE * measured.radius())
    return Judgement(interval.at_most(0.0), reason)
