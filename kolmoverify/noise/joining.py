"""Build coarse steps exactly from fine ones (Chen's relation)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kolmoverify.noise.brownian import wedge
from kolmoverify.noise.inputs import Increments


def join(first: Increments, second: Increments, share: float | Tensor) -> Increments:
    """The inputs of two consecutive steps as one. The first takes `share` of the total time."""
    joined = {name: first[name] + second[name] for name in first if name != "H"}
    if "H" in first:
        early, late = first["H"] - second["dW"] / 2, second["H"] + first["dW"] / 2
        joined["H"] = early * share + late * (1 - share)
    if "A" in first:
        joined["A"] = joined["A"] + wedge(first["dW"] / 2, second["dW"])
    return joined


def join_steps(
    held: Increments, fine: Increments, shares: Sequence[float], ends: Sequence[bool]
) -> tuple[Increments, Increments]:
    """Join a run of fine steps onto the unfinished coarse step that is `held`.

    Each has the share that came before it, which is 0 if it opens a coarse step, and may end one.
    Returns what is then held, and the finished steps, of which there may be none.
    """
    finished = []
    steps = zip(*(value.unbind() for value in fine.values()), strict=True)
    for values, share, is_last in zip(steps, shares, ends, strict=True):
        step = dict(zip(fine, values, strict=True))
        held = join(held, step, share) if share else step
        if is_last:
            finished.append(held)
    if not finished:
        return held, {}
    return held, {name: torch.stack([step[name] for step in finished]) for name in fine}
