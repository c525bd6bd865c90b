"""Search the tails for the whole box at once, and decide whether the labels need a tilt."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.plan import Sampling
from kolmoverify.learning.probes import FITTED_NUMBERS
from kolmoverify.learning.sizing import Means
from kolmoverify.multilevel import Tails, search_tails
from kolmoverify.multilevel.tails import FIRST_PATHS

USUAL_SHARE, MOST_SHARE = 0.02, 0.1  # of the work, and of a time budget
LEAST_PATHS, USUAL_PATHS, MOST_PATHS = 256, 2**14, 2**16
MEDIAN_SAMPLES = 5
CALLS_PER_DOUBLING = 4  # rounds that double the paths take as long as so many small calls
# A tilt steers each mode in every step, and weighs each path against each of its components.
STEP_WORK_PER_MODE, WORK_PER_MODE, WORK_PER_COMPONENT = 0.25, 10, 3
CLEAR_GAIN = 2.0  # over a tilt's price, as it also costs the gradient labels
HIGHEST_PRICE = FITTED_NUMBERS / CLEAR_GAIN  # a larger gain is a tail that noise would not cover


def find_tails(
    labels: Labels,
    points: Tensor,
    steps: int,
    tolerance: float,
    means: Means,
    seconds_left: Callable[[], float],
) -> Tails | None:
    """From these points, for levels of at least so many steps. None if there is no time."""
    # Two grids tell a true tail from an unstable path.
    level = labels.level(steps) if labels.is_exact else labels.level(2 * steps, steps)
    each, before = labels.work(level), seconds_left()
    wanted = int(min(MOST_PATHS, max(USUAL_PATHS, USUAL_SHARE * means.work / each)))
    paths = means.affordable(MOST_SHARE, each, 0, wanted)
    if paths < LEAST_PATHS or before <= 0:
        return None
    usual = labels.values(points, level.alone, MEDIAN_SAMPLES, Stream.TAILS, draw=1)
    usual = usual.nan_to_num(0.0, 0.0, 0.0).median(1).values
    if math.isfinite(before):
        doublings = before / (CALLS_PER_DOUBLING * (before - seconds_left()))
        paths = int(min(paths, FIRST_PATHS * 2 ** min(doublings, math.log2(MOST_PATHS))))
    sampler, starts = labels.sampler(compile=None), labels.box.lift(points)
    return search_tails(sampler, level, tolerance, Stream.TAILS, starts, paths, usual)


def tilted_if_it_pays(labels: Labels, tails: Tails, plain_steps: int, steps: int) -> Sampling:
    """The labels' sampling with the tilt, whose first level has `steps`, or as it is.

    If a tilt gains less than it costs, the tail adds little variance. N plain paths then miss at
    most sqrt(variance / N) of the mean, which is below the noise that they leave anyway.
    """
    plain, tilt = labels.sampling, tails.tilt
    if tilt is None:
        return plain
    components, modes = tilt.means.shape
    tilted = replace(
        plain,
        tilt=tilt,
        step_work=plain.step_work + STEP_WORK_PER_MODE * modes,
        end_work=plain.end_work + WORK_PER_MODE * modes + WORK_PER_COMPONENT * components,
    )
    price = labels.work(labels.level(steps), tilted) / labels.work(labels.level(plain_steps))
    return tilted if tails.gain >= CLEAR_GAIN * min(price, HIGHEST_PRICE) else plain
