"""The sizes of the network, the batches and the point sets, from the work and the device."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from kolmoverify import memory
from kolmoverify.learning.budget import ERROR_SHARE
from kolmoverify.learning.labels import MOST_ENTRIES, Labels
from kolmoverify.learning.plan import Check, Fit
from kolmoverify.learning.tallies import LEAST_SAMPLES
from kolmoverify.multilevel import Level

FEW_INPUTS = 3  # up to here, noise and not the network limits the accuracy
SMALL_NETWORK, LARGE_NETWORK = (32, 32), (64, 64, 64)
WIDER_FROM_SPEED = 8  # such a card waits for its launches, so twice the width is free
BATCH, LEAST_BATCH, BATCHES_PER_DRAW = 512, 16, 8
LABEL_WORK = 3e6  # per step on a CPU: about as long as the network takes
ROUND_WORK = 8e6
# Of a time budget, at most: the labels of one step, and those that are drawn at once.
STEP_SHARE, DRAW_SHARE = 1 / 200, 0.02

FULL_REFIT_SHARE, CORRECTION_SHARE = 0.55, 0.1
REFIT_POINTS, LEAST_REFIT_POINTS = 4096, 64
BYTES_PER_ENTRY = 96  # of such a set of points: a dozen float64 copies as they become labels
ERROR_POINTS, LEAST_ERROR_POINTS = 512, 32
FIRST_ROUND_SHARE = 0.04  # of a time budget, for the fewest samples on all levels of a tally

SEARCH_SHARE = 0.02  # of the work, for each search of the box
SEARCH_SAMPLES = 3  # per point, on average
LEAST_SEARCHED, USUAL_SEARCHED, MOST_SEARCHED = 256, 2**12, 2**18
MOST_SEARCHED_ENTRIES = 2**23
WEIGHTS_PER_NORMAL = 20  # that a network applies in the time of drawing one
WORK_PER_COORDINATE = 20
# The error takes two paths on a grid of n steps and two on a grid of 2n, at each of its points.
STEPS_OF_A_CHECK = 6


class Means(NamedTuple):
    """The `work` that a run will about take, the `ceiling` that its seconds put on that, and the
    `speed` of its device over a CPU's."""

    work: float
    ceiling: float
    speed: int

    def affordable(self, share: float, each: float, least: int, wanted: int) -> int:
        """As many as are wanted, unless they would take more than this share of the seconds."""
        return int(max(least, min(wanted, share * self.ceiling / each)))


def require_room(inputs: int, device: torch.device) -> None:
    size = BYTES_PER_ENTRY * REFIT_POINTS * inputs
    memory.require(f"training on {inputs:,} inputs", size, device, "use fewer, or more memory")


def most_steps(labels: Labels, means: Means, call_work: float) -> int:
    """On which the time budget still allows an error. Each step adds `call_work` to a call."""
    per_step = LEAST_SAMPLES * LEAST_ERROR_POINTS * labels.sampling.step_work
    per_step += call_work / 2
    return means.affordable(FIRST_ROUND_SHARE, STEPS_OF_A_CHECK * per_step, 1, 2**62)


def fit(
    labels: Labels,
    means: Means,
    steps: Sequence[int],
    centre: float,
    spread: float,
    no_gradients: str,
) -> Fit:
    levels, inputs = labels.levels(steps), labels.inputs
    widths: tuple[int, ...] = SMALL_NETWORK if inputs <= FEW_INPUTS else LARGE_NETWORK
    if means.speed >= WIDER_FROM_SPEED:
        widths = tuple(2 * width for width in widths)

    # A faster device gets more points and more samples at each, in equal parts.
    sample = labels.work(levels[0]) if no_gradients else labels.gradient_work(levels[0])
    wanted = BATCH * 2 ** int(math.log2(means.speed) / 2)
    batch = means.affordable(STEP_SHARE, LEAST_SAMPLES * sample, LEAST_BATCH, wanted)
    wanted = int(LABEL_WORK * means.speed / (batch * sample))
    samples = means.affordable(STEP_SHARE, batch * sample, LEAST_SAMPLES, wanted)
    wanted = min(BATCHES_PER_DRAW, MOST_ENTRIES * means.speed // (batch * samples * inputs))
    batches_per_draw = means.affordable(DRAW_SHARE, batch * samples * sample, 1, wanted)

    if inputs <= FEW_INPUTS:  # label noise limits the accuracy, so refit every level
        refitted, refit_share = levels, FULL_REFIT_SHARE
    else:  # the first level's residual is lost in noise, and only the others count
        refitted = levels[1:]
        refit_share = CORRECTION_SHARE if refitted else 0.0
    wanted = min(REFIT_POINTS, max(BATCH, MOST_ENTRIES // inputs))
    return Fit(
        centre=centre,
        spread=spread,
        no_gradients=no_gradients,
        widths=(inputs, *widths),
        batch=batch,
        samples=samples,
        batches_per_draw=batches_per_draw,
        search_points=_search_points(labels, means, levels[0], (inputs, *widths)),
        refits_first_level=inputs <= FEW_INPUTS,
        refit_share=refit_share,
        refit_points=_tally_points(labels, means, refitted, LEAST_REFIT_POINTS, wanted),
        round_work=min(ROUND_WORK * means.speed, STEP_SHARE * means.ceiling),
    )


def check(
    labels: Labels, means: Means, steps: Sequence[int], widths: Sequence[int], least_steps: int
) -> Check:
    """The sizes of the error estimate, with nothing known against it."""
    believed = steps[-1]
    while believed < least_steps and not labels.is_exact:
        believed *= 2
    levels = labels.levels(steps if labels.is_exact else sorted({*steps, believed, 2 * believed}))

    # Time steps can move a narrow feature by more than its width, so the search takes as many as
    # it can without losing most of its points.
    def may_double(count: int) -> bool:
        is_cheap = labels.work(labels.level(count)) < _network_work(widths)
        return 2 * count <= believed and (count < least_steps or is_cheap)

    search_steps = steps[0]
    while may_double(search_steps):
        search_steps *= 2
    return Check(
        points=_tally_points(labels, means, levels, LEAST_ERROR_POINTS, ERROR_POINTS),
        work=(ERROR_SHARE - SEARCH_SHARE) * means.work,
        search_points=_search_points(labels, means, labels.level(search_steps), widths),
        search_steps=search_steps,
        least_steps=believed,
        most_steps=2 * believed,
        tail_steps=min(least_steps, believed),
        plain_paths=0,
        unweighed=0.0,
        farthest=0.0,
        doubt="",
    )


def _tally_points(
    labels: Labels, means: Means, levels: list[Level], least: int, wanted: int
) -> int:
    each = LEAST_SAMPLES * sum(labels.work(level) for level in levels)
    return means.affordable(FIRST_ROUND_SHARE, each, least, wanted) if levels else wanted


def _search_points(labels: Labels, means: Means, level: Level, widths: Sequence[int]) -> int:
    """0 if there is no time for a search."""
    each = SEARCH_SAMPLES * labels.work(level) + _network_work(widths)
    wanted = min(MOST_SEARCHED, max(USUAL_SEARCHED, SEARCH_SHARE * means.work / each))
    wanted = min(wanted, MOST_SEARCHED_ENTRIES / labels.inputs)
    points = means.affordable(SEARCH_SHARE, each, 0, int(wanted))
    return points if points >= LEAST_SEARCHED else 0


def _network_work(widths: Sequence[int]) -> float:
    """Of drawing one point, and of its way through the network."""
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    return weights / WEIGHTS_PER_NORMAL + sum(widths) + WORK_PER_COORDINATE * widths[0]
