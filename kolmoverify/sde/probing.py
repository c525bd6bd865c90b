"""Try the diffusion where paths go. A probe can show what is false, but proves nothing."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kolmoverify.sde.derivatives import differences, linearize
from kolmoverify.sde.equation import SDE
from kolmoverify.sde.states import ProbeNoise, spread_rows, time_like

STEPS, MOST_SPANS = 8, 16
MOST_PATHS, FEWEST_PATHS = 256, 4
ENTRIES = 2**17  # of the diffusion, over all paths
SPREAD = 2.0  # wider than real paths, so that the rare ones stay within the probed region too
ROUNDINGS = 1000  # by which two values may differ and count as equal
SLOPES_AGREE_WITHIN = 0.02  # of a difference quotient in float32


def rough_paths(
    sde: SDE, x: Tensor, times: Sequence[float], spread: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """(t, x, next x) for each step of Euler's scheme, with a tamed drift and wider noise.

    A path that leaves the region where the coefficients are finite goes a step back.
    """
    normal, last_good = ProbeNoise(x), x
    for start, h in zip(times, np.diff(times).tolist(), strict=False):
        t = time_like(x, start)
        dW = normal(len(x), sde.structure.noise_dim) * (spread * h**0.5)
        with np.errstate(all="ignore"):
            move, shake = sde.given_drift(t, x).detach() * h, sde.diffuse(t, x, dW).detach()
        good = (move + shake).isfinite().all(1, keepdim=True)
        last_good = torch.where(good, x, last_good)
        x = torch.where(good, x + move / (1 + move.abs() / (1 + x.abs())) + shake, last_good)
        yield t, last_good, x


def probed_times(t0: float, T: float, steps: int, dates: Sequence[float]) -> list[float]:
    """Equal steps, and a time inside some of the spans between dates."""
    edges = np.array([t0, *dates, T])
    middles = (edges[:-1] + edges[1:]) / 2
    chosen = middles[np.arange(MOST_SPANS) * len(middles) // MOST_SPANS]
    return np.union1d(np.linspace(t0, T, steps + 1), chosen).tolist()


def starts(x0: Tensor, entries: int) -> Tensor:
    """As many rows of x0 as a diffusion with this many entries per path can afford."""
    return spread_rows(x0, max(FEWEST_PATHS, min(MOST_PATHS, ENTRIES // entries)))


class Probe:
    """`sde` must assume nothing about its noise class. x0 has a row for each path."""

    def __init__(self, sde: SDE, x0: Tensor, t0: float, T: float, dates: Sequence[float]) -> None:
        self._sde, self._x0, self._span, self._normal = sde, x0, T - t0, ProbeNoise(x0)
        # One step more, so that the states at T are visited too.
        times = [*probed_times(t0, T, STEPS, dates), T + (T - t0) / STEPS]
        self._visited = [(t, x) for t, x, _ in rough_paths(sde, x0, times, SPREAD)][1:]

    def is_additive(self) -> bool:
        def holds(t: Tensor, x: Tensor) -> bool:
            given = self._sde.given_diffusion(t, x)
            at_start = self._sde.given_diffusion(t, self._x0)
            return _close(given, at_start) and _close(given, given[:1])

        return self._everywhere(holds)

    def is_entrywise(self) -> bool:
        """Whether the diffusion is diagonal, and entry i ignores the other coordinates."""

        def holds(t: Tensor, x: Tensor) -> bool:
            kept = self._normal(*x.shape) > 0
            here = self._sde.given_diffusion(t, x)
            mixed = self._sde.given_diffusion(t, x.where(kept, x.roll(1, 0)))
            if here.ndim == 3:
                if not _close(here, torch.diag_embed(here.diagonal(0, 1, 2))):
                    return False
                here, mixed = here.diagonal(0, 1, 2), mixed.diagonal(0, 1, 2)
            return _close(here, mixed.where(kept, here))

        return self._sde.structure.noise_dim == self._sde.dim and self._everywhere(holds)

    def commutes(self) -> bool:
        sde, m = self._sde, self._sde.structure.noise_dim

        def holds(t: Tensor, x: Tensor) -> bool:
            u, v = self._normal(len(x), m), self._normal(len(x), m)
            # Where terms cancel, both sides are only rounding, which is small beside the diffusion.
            shake = sde.diffuse(t, x, u).abs() / self._span**0.5
            floor = shake + shake.amax(1, keepdim=True) / ROUNDINGS
            return _close(sde.diffuse_twice(t, x, u, v), sde.diffuse_twice(t, x, v, u), floor)

        return self._everywhere(holds)

    def autograd_follows(self) -> bool:
        """Whether its slopes are the difference quotients, on all paths but the few at a kink."""

        def holds(t: Tensor, x: Tensor) -> bool:
            def diffusion(y: Tensor) -> Tensor:
                return self._sde.given_diffusion(t, y)

            direction = self._sde.diffuse(t, x, self._normal(len(x), self._sde.structure.noise_dim))
            quotient = differences(diffusion, x)[1](direction)
            try:
                slope = linearize(diffusion, x)[1](direction)
            except RuntimeError:  # as from x.numpy()
                slope = torch.zeros_like(quotient)
            size = (quotient.abs() + slope.abs()).flatten(1).amax(1)
            differs = (quotient - slope).abs().flatten(1).amax(1) > SLOPES_AGREE_WITHIN * size
            return int(differs.sum()) <= len(x) * SLOPES_AGREE_WITHIN

        return self._everywhere(holds)

    def _everywhere(self, holds: Callable[[Tensor, Tensor], bool]) -> bool:
        with np.errstate(all="ignore"):
            return all(holds(t, x) for t, x in self._visited)


def _close(left: Tensor, right: Tensor, floor: Tensor | float = 0.0) -> bool:
    """Entry by entry, since coordinates may differ in scale. NaN is no evidence."""
    size = (left.abs() + right.abs() + floor).nan_to_num(posinf=0.0)
    tolerance = ROUNDINGS * torch.finfo(left.dtype).eps
    return not ((left - right).abs() > tolerance * (size + size.median(0).values)).any()
