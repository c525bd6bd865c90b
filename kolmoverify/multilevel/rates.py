"""How the means and variances of the level differences fall, and the bias that this leaves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kolmoverify.multilevel.ladder import Rung

FITTED_LEVELS = 4
BIAS_LEVELS = 3
RESOLVED_MEAN = 4.0  # standard errors
SAMPLES_PER_KURTOSIS = 10  # a variance is then known to about a third
SLOWEST_ALPHA, UNKNOWN_ALPHA = 0.25, 0.5


class Decay(NamedTuple):
    """The quantity falls like steps^-rate."""

    rate: float
    standard_error: float


def _decay(points: Sequence[tuple[int, float, float]]) -> Decay | None:
    """From (steps, value, relative standard error) of independent levels."""
    if len(points) < 2:
        return None
    steps, values, errors = np.array(points[-FITTED_LEVELS:]).T
    # Higher-order terms move each level by a few percent, however many samples it has.
    weights = 1 / np.hypot(errors, 0.03)
    (slope, _), covariance = np.polyfit(np.log(steps), np.log(values), 1, w=weights, cov="unscaled")
    return Decay(-float(slope), math.sqrt(covariance[0, 0]))


def mean_decay(rungs: Sequence[Rung]) -> Decay | None:
    """alpha, from the levels whose mean stands clear of its noise."""
    levels = [
        (rung.steps, rung.difference) for rung in rungs if rung.coarse_steps and rung.is_finite
    ]
    return _decay(
        [
            (steps, abs(sample.mean), sample.standard_error / abs(sample.mean))
            for steps, sample in levels
            if abs(sample.mean) > RESOLVED_MEAN * sample.standard_error
        ]
    )


def variance_decay(rungs: Sequence[Rung]) -> Decay | None:
    """beta."""
    levels = [(rung.steps, rung.difference) for rung in rungs if rung.is_finite]
    return _decay(
        [
            (steps, sample.variance, math.sqrt(sample.kurtosis / sample.count))
            for steps, sample in levels
            if sample.m2 > 0
        ]
    )


def difference_variances(rungs: Sequence[Rung]) -> list[float]:
    """A level with too few telling samples, as for a digital payoff, is not taken at its word."""
    variances = [math.nan]
    for rung in rungs[1:]:
        sample = rung.difference
        trusted = sample.count >= SAMPLES_PER_KURTOSIS * sample.kurtosis
        least = variances[-1] * (rung.coarse_steps / rung.steps) ** 2
        variances.append(sample.variance if trusted or not least > sample.variance else least)
    return variances


def bias_factors(rungs: Sequence[Rung], claimed_alpha: float) -> dict[int, float]:
    """For each of the finest levels, the bias left after the last as a multiple of its mean.

    The differences to come form a geometric series. Its rate is the fitted alpha less one
    standard error, and no better than the scheme claims.
    """
    decay = mean_decay(rungs)
    alpha = UNKNOWN_ALPHA if decay is None else decay.rate - decay.standard_error
    alpha = min(max(alpha, SLOWEST_ALPHA), claimed_alpha)
    finest = rungs[-1]
    tail = 1 / ((finest.steps / finest.coarse_steps) ** alpha - 1)
    levels = range(len(rungs))[-BIAS_LEVELS:]
    return {level: tail * (rungs[level].steps / finest.steps) ** alpha for level in levels}
