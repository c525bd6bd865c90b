"""Find jumps and kinks in the coefficients, by bisection between the points that paths visit."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from kolmoverify.auditing.exact.extrapolation import RESOLUTION
from kolmoverify.simulation import Setup

JUMP, KINK = 0, 1  # the power of a segment's length at which its second difference falls
HALVINGS = {JUMP: 40, KINK: 24}  # any more, and rounding would look the same
ROUNDING = 1e-8  # of x: a coefficient that cancels to rounding jumps everywhere


class Roughness:
    """`stops` is (times, paths, d), at equal steps of which the last ends at T."""

    def __init__(self, setup: Setup, stops: Tensor) -> None:
        sde = self._sde = setup.sde
        self._span, self._stops = setup.T - setup.t0, stops
        self._times = torch.linspace(
            setup.t0, setup.T, len(stops) + 1, dtype=torch.float64, device="cpu"
        )
        # Unequal, so that jumps in two columns do not cancel.
        self._weights = torch.arange(2, 2 + sde.structure.noise_dim).to(stops).sqrt()
        sizes = [
            self._moves(t, x).abs() + ROUNDING * x.abs()[:, None]
            for t, x in zip(self._times[1:], stops, strict=True)
        ]
        self._size = torch.cat(sizes).nan_to_num(0.0, 0.0).mean(0)

    @functools.cached_property
    def jumps(self) -> bool:
        """Whether the drift or the diffusion jumps in x."""
        return self._in_space(JUMP)

    @functools.cached_property
    def kinks(self) -> bool:
        """Whether they have a kink or worse, in x or in t."""
        structure = self._sde.structure
        # A kink in t is measured against the slope that a fast but smooth variation has.
        slight = RESOLUTION * max(1, structure.least_steps / len(self._stops))
        if structure.dates or self._in_space(KINK):
            return True
        return any(
            _persists(functools.partial(self._over_time, x), start, end, KINK, slight)
            for x, (start, end) in zip(
                self._stops, itertools.pairwise(self._times.view(-1, 1, 1)), strict=True
            )
        )

    def _in_space(self, power: int) -> bool:
        return any(
            _persists(functools.partial(self._over_space, t), start, end, power, RESOLUTION)
            for t, (start, end) in zip(
                self._times[1:-1], itertools.pairwise(self._stops), strict=True
            )
        )

    def _over_space(self, t: Tensor, x: Tensor) -> Tensor:
        return (self._moves(t, x) / self._size).flatten(1)

    def _over_time(self, x: Tensor, t: Tensor) -> Tensor:
        return self._over_space(t[0, 0], x).view(1, -1).cpu()

    def _moves(self, t: Tensor, x: Tensor) -> Tensor:
        """Of the drift and of the diffusion over the whole time: (paths, 2, d)."""
        shake = self._sde.diffuse(t, x, self._weights.expand(len(x), -1)) * self._span**0.5
        return torch.stack([self._sde.given_drift(t, x) * self._span, shake], dim=1).detach()


def _persists(
    f: Callable[[Tensor], Tensor], start: Tensor, end: Tensor, power: int, slight: float
) -> bool:
    """Keeps the half of each segment with the larger second difference, and says whether that
    falls no faster than length^power. `f` maps rows of points to rows of values, and a jump or
    a change of slope below `slight` does not count."""
    # Five equally spaced points of each segment. The kept half has three of them already.
    values = [f(start), f((start + end) / 2), f(end)]
    for halvings in range(HALVINGS[power]):
        middle = (start + end) / 2
        early = [values[0], f((start + middle) / 2), values[1]]
        late = [values[1], f((middle + end) / 2), values[2]]
        early_bend, late_bend = _bend(*early), _bend(*late)
        if max(early_bend.max(), late_bend.max()) <= slight / 2 ** (power * halvings):
            return False
        keeps_late = (late_bend > early_bend)[:, None]
        start, end = middle.where(keeps_late, start), end.where(keeps_late, middle)
        values = [b.where(keeps_late, a) for a, b in zip(early, late, strict=True)]
    return True


def _bend(before: Tensor, between: Tensor, after: Tensor) -> Tensor:
    return (before - 2 * between + after).abs().nan_to_num(0.0, 0.0).amax(1)
