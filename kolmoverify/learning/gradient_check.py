"""Whether pathwise gradients are the gradients of u.

They are if the label of each path is continuous in its start, and autograd sees all of it. Both
are checked path by path, since a sampling test would miss a small jump.
"""

import torch
from torch import Tensor

from kolmoverify.learning.labels import Labels, Level, Stream

MOST_PATHS, LEAST_PATHS = 4096, 256
HALVINGS = 12
TINY = 1e-6


def why_gradients_fail(labels: Labels, steps: int, work: float) -> str:
    """The reason, or "" if they can be used."""
    box = labels.box
    affordable = work / (HALVINGS * labels.work(Level(steps), gradients=True))
    shape = (2 * int(min(MOST_PATHS, max(LEAST_PATHS, affordable))), len(box.names))
    # Independent ends: two halves of a Sobol sequence nearly coincide in some coordinates.
    fractions = torch.rand(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(labels.seed)
    )
    start, other = box.lift(box.at(fractions)).to(labels.device).chunk(2)
    direction = other - start

    def along(position: Tensor) -> Tensor:
        """The label and its slope at that position on each path's own segment."""
        value, slope = labels.with_gradients(
            start + position[:, None] * direction, steps, 1, Stream.PILOT, 0
        )
        return torch.stack([position, value[:, 0], (slope[:, 0] * direction).sum(1)])

    def unexplained(left: Tensor, right: Tensor) -> Tensor:
        return (right[1] - left[1] - (right[0] - left[0]) * (left[2] + right[2]) / 2).abs()

    try:
        left = along(torch.zeros_like(start[:, 0]))
    except (RuntimeError, TypeError):
        return "autograd cannot follow the payoff or the coefficients"
    right, near = along(left[0] + 1), along(left[0] + TINY)
    typical = (right[1] - left[1]).abs().mean()
    allowed = 1e-3 * TINY * (typical + left[2].abs()) + 1e-14 * left[1].abs()
    if (unexplained(left, near) > allowed).double().mean() > 0.005:
        return "autograd's gradients disagree with the values"
    for _ in range(HALVINGS):
        middle = along((left[0] + right[0]) / 2)
        go_left = unexplained(left, middle) > unexplained(middle, right)
        left, right = torch.where(go_left, left, middle), torch.where(go_left, middle, right)
    if not torch.cat([left, right, near]).isfinite().all():
        return "some gradients are not finite"
    kink = (right[0] - left[0]) * (left[2] - right[2]).abs()
    if (unexplained(left, right) > kink + 1e-6 * typical + 1e-14 * left[1].abs()).any():
        return "the payoff or a coefficient jumps"
    return ""
