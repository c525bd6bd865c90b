"""Build coarse steps exactly from fine ones (Chen's relation)."""

import torch

from kolmoverify.noise.brownian import wedge
from kolmoverify.noise.inputs import Increments


def join(first: Increments, second: Increments, share: float) -> Increments:
    """The inputs of two consecutive steps as one. The first takes `share` of the total time."""
    joined = {name: first[name] + second[name] for name in first if name != "H"}
    if "H" in first:
        H = torch.lerp(second["H"], first["H"], share)
        H.add_(first["dW"], alpha=(1 - share) / 2)
        joined["H"] = H.sub_(second["dW"], alpha=share / 2)
    if "A" in first:
        joined["A"] += wedge(first["dW"] / 2, second["dW"])
    return joined


def _part(steps: Increments, index: slice) -> Increments:
    return {name: value[index] for name, value in steps.items()}


class Coarsener:
    """Joins each `factor` consecutive steps of a stream that arrives in chunks of any length.

    Steps are always joined from left to right, so the result does not depend on the chunks.
    """

    def __init__(self, factor: int) -> None:
        self._factor = factor
        self._partial: Increments = {}
        self._held = 0

    def push(self, fine: Increments) -> Increments | None:
        """The coarse steps that this chunk completes, if any."""
        length, factor = len(fine["dW"]), self._factor
        start = min(length, -self._held % factor)
        stop = length - (length - start) % factor
        done = []
        self._hold(fine, range(start))
        if self._held == factor:
            done.append(self._partial)
            self._held = 0
        if stop > start:
            coarse = _part(fine, slice(start, stop, factor))
            for k in range(1, factor):
                coarse = join(coarse, _part(fine, slice(start + k, stop, factor)), k / (k + 1))
            done.append(coarse)
        self._hold(fine, range(stop, length))
        if len(done) == 2:
            return {name: torch.cat([part[name] for part in done]) for name in fine}
        return done[0] if done else None

    def _hold(self, fine: Increments, steps: range) -> None:
        for k in steps:
            step, held = _part(fine, slice(k, k + 1)), self._held
            self._partial = join(self._partial, step, held / (held + 1)) if held else step
            self._held += 1
