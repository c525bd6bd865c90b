"""Refuse coefficients that the stepping loop cannot use."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.sde.dependence import Dependence, dependence
from kolmoverify.sde.states import scattered, time_like

# Of the result's size. A product rounds differently in another batch, and may be in float32.
SAME_WITHIN = 1e-4
FAR = 10.0


def checked(
    name: str, coefficient: Callable[[Tensor, Tensor], Tensor], t0: float, x: Tensor
) -> tuple[Tensor, Dependence]:
    """The value of the drift or the diffusion at the starting points x, and what it reads."""
    t, argument = time_like(x, t0), x.clone()
    with arguments.hint_at_constants():
        value = coefficient(t, argument)
    for changed, is_same in {"x": torch.equal(argument, x), "t": float(t) == t0}.items():
        if not is_same:
            raise InputError(f"{name} changed {changed} in place: build a new tensor instead.")
    is_matrix = name == "diffusion" and getattr(value, "ndim", 0) == 3
    shape = (*x.shape, max(1, value.shape[2])) if is_matrix else tuple(x.shape)
    meaning = "(paths, d)" if name == "drift" else "(paths, d) or (paths, d, m)"
    arguments.returned(name, value, shape, meaning, x)
    finite = np.isfinite(value.numpy(force=True)).reshape(len(x), -1).all(1)
    if not finite.all():
        raise InputError(
            f"{name} is not finite at the start, t={t0:g} and x={x[finite.argmin()].tolist()}: "
            f"start inside its domain, or guard the {name} there."
        )
    return value, examined(name, coefficient, t, x)


def examined(
    name: str, coefficient: Callable[[Tensor, Tensor], Tensor], t: Tensor, x: Tensor
) -> Dependence:
    """What the coefficient reads at this time, unless that is reason to refuse it."""
    reads = dependence(coefficient, t, x)
    if reads.drops_imaginary_parts:
        raise InputError(f"{name} casts complex numbers to real ones: {arguments.REAL_ONLY}")
    is_settled = reads.is_whole and not reads.reads_shape
    if reads.mixes_paths or (not is_settled and _is_seen_to_mix(coefficient, t, x)):
        raise InputError(
            f"{name} mixes paths: a row of its result depends on other rows of x, or on how many "
            "there are. Paths are taken in blocks of any size, so reduce along dim=1 only, as in "
            "x.norm(dim=1, keepdim=True). Make interacting particles the coordinates of one state."
        )
    return reads


def _is_seen_to_mix(coefficient: Callable[[Tensor, Tensor], Tensor], t: Tensor, x: Tensor) -> bool:
    """Whether rows change their values when they are in another order and in other company."""
    rows = scattered(x)
    company = torch.cat([rows[:1] * FAR, rows.flip(0), rows[:1] * -FAR])

    def values(states: Tensor) -> np.ndarray:
        return coefficient(t, states).numpy(force=True)

    with np.errstate(all="ignore"):
        try:
            alone, among_others = values(rows), values(company)[-2:0:-1]
            finite = np.isfinite(alone)
            allowed = SAME_WITHIN * np.abs(alone).max(where=finite, initial=0.0)
            if (np.abs(alone - among_others) <= allowed).all(where=finite):
                return False
            # One that draws its own random numbers differs from call to call anyway.
            return np.array_equal(alone, values(rows), equal_nan=True)
        except Exception:  # these states may be outside its domain
            return False
