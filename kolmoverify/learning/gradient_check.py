"""Whether pathwise gradients are the gradients of u.

They are if the label of each path is continuous in its start, and autograd sees all of it. Both
are checked path by path, since a sampling test would miss a small jump.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.sizing import Means
from kolmoverify.multilevel import Level

MOST_PATHS, LEAST_PATHS = 4096, 256
USUAL_SHARE, MOST_SHARE = 0.02, 0.1  # of the work, and of a time budget
MOST_TRACKED_STEPS = 64  # for gradients that are not compiled
HALVINGS = 12
TINY = 1e-6  # of a segment
# What a label's change may differ from that which its slopes give, as shares of a usual change.
SLOPE_TOLERANCE, JUMP_TOLERANCE = 1e-3, 1e-6
ROUNDING = 1e-14  # of a label
MOST_KINKED = 0.005  # the share of the paths that may cross a kink within a tiny move
NO_TIME = "there was no time to check them"


class _Spot(NamedTuple):
    """A position on each path's own segment, with the label and its slope along it there."""

    position: Tensor
    value: Tensor
    slope: Tensor

    def where(self, condition: Tensor, other: "_Spot") -> "_Spot":
        return _Spot(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))


def why_gradients_fail(
    labels: Labels, level: Level, means: Means, is_late: Callable[[], bool]
) -> str:
    """The reason, or "" if they can be used."""
    if is_late():
        return NO_TIME
    if len(level.fine) > MOST_TRACKED_STEPS and not labels.has_compiled_gradients:
        return f"they cost too much with {len(level.fine)} steps"
    each = HALVINGS * labels.gradient_work(level)
    wanted = int(min(MOST_PATHS, max(LEAST_PATHS, USUAL_SHARE * means.work / each)))
    if (paths := means.affordable(MOST_SHARE, each, 0, wanted)) < LEAST_PATHS:
        return NO_TIME
    # Independent ends: two halves of a Sobol sequence nearly coincide in some coordinates.
    box, generator = labels.box, labels.generator(0)
    shape = (2 * paths, labels.inputs)
    fractions = torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu")
    start, other = box.lift(box.at(fractions)).to(labels.device).chunk(2)
    direction = other - start

    def at(position: Tensor) -> _Spot:
        points = start + position[:, None] * direction
        value, gradient = labels.with_gradients(points, level, 1, Stream.PILOT, 0)
        return _Spot(position, value[:, 0], (gradient[:, 0] * direction).sum(1))

    try:
        left = at(torch.zeros_like(start[:, 0]))
    except (RuntimeError, TypeError):
        return "autograd cannot follow the payoff or the coefficients"
    right, near = at(left.position + 1), at(left.position + TINY)
    usual = (right.value - left.value).abs().mean()
    allowed = SLOPE_TOLERANCE * TINY * (usual + left.slope.abs()) + ROUNDING * left.value.abs()
    if (_unexplained(left, near) > allowed).double().mean() > MOST_KINKED:
        return "autograd's gradients disagree with the values"
    for _ in range(HALVINGS):
        if is_late():
            return NO_TIME
        middle = at((left.position + right.position) / 2)
        go_left = _unexplained(left, middle) > _unexplained(middle, right)
        left, right = left.where(go_left, middle), middle.where(go_left, right)
    if not torch.cat([*left, *right, *near]).isfinite().all():
        return "some gradients are not finite"
    kink = (right.position - left.position) * (left.slope - right.slope).abs()
    allowed = kink + JUMP_TOLERANCE * usual + ROUNDING * left.value.abs()
    if (_unexplained(left, right) > allowed).any():
        return "the payoff or a coefficient jumps"
    return ""


def _unexplained(left: _Spot, right: _Spot) -> Tensor:
    """The change of the label, less that which the trapezoidal rule gets from its slopes."""
    explained = (right.position - left.position) * (left.slope + right.slope) / 2
    return (right.value - left.value - explained).abs()
