"""Find the steps on which a scheme holds its drift back, as a tamed one does on large states.

Such a scheme moves by about the same amount in each step, whatever the step's size. Its levels then
differ by far less than its bias, and their noise hides even that. So one step is compared with the
drift itself.
"""

import math

import numpy as np
import torch
from torch import Tensor

from kolmoverify.noise import shape_of
from kolmoverify.simulation import Grid, Stepper, scalar

KEPT_SHARE = 0.75  # of the drift. From there on, the level means are of the size of the bias
PLAINLY = 5.0  # standard errors over the states
MOST_TIMES = 4
FAR_SMALLER, LEAST_GAIN = 2.0**-16, 0.1  # such a step must be faster by this share


def steps_that_keep_the_drift(
    stepper: Stepper, states: Tensor, grid: Grid, most: int
) -> int | None:
    """The fewest equal steps on which the scheme moves these states about as far as the drift
    does. It is 1 if the longest step of the grid will do, and None if `most` will not."""
    span, states = grid.T - grid.t0, states[states.isfinite().all(1)]
    times = grid.times(np.unique(np.linspace(0, len(grid) - 1, MOST_TIMES).astype(int))).tolist()
    steps = first = math.ceil(span / grid.longest)
    with torch.no_grad():
        while any(_stalls(stepper, t, states, span / steps) for t in times):
            steps *= 2
            if steps > most:
                return None
    return 1 if steps == first else steps


def _stalls(stepper: Stepper, t: float, x: Tensor, h: float) -> bool:
    equation, speed = stepper.sde.in_calculus("ito"), _mean_speed(stepper, t, x, h)
    before, after = (equation.drift(scalar(t), state) for state in (x, x + speed * h))
    # An implicit step follows the drift where it lands, which on a stiff equation is far smaller.
    owed = torch.minimum(before.abs(), (after * before.sign()).relu())
    is_held_back = _plainly_positive(KEPT_SHARE * owed - speed * before.sign())
    if not is_held_back.any():
        return False
    # A scheme that reflects or absorbs holds the drift back on every step size, and means to.
    gain = (_mean_speed(stepper, t, x, FAR_SMALLER * h) - speed) * before.sign()
    gains = _plainly_positive(gain - LEAST_GAIN * torch.minimum(owed, speed.abs()))
    # On a state so large, a tamed move is lost to rounding on every step size too.
    is_huge = torch.finfo(x.dtype).eps * x.abs().amax(0) > LEAST_GAIN
    return bool((is_held_back & (gains | is_huge)).any())


def _mean_speed(stepper: Stepper, t: float, x: Tensor, h: float) -> Tensor:
    """The move per unit of time, averaged over opposite increments of the size sqrt(h)."""
    generator, m = torch.Generator().manual_seed(0), stepper.sde.structure.noise_dim
    increments = {}
    for name in stepper.inputs:
        shape = (len(x), *shape_of(name, m))
        signs = torch.randn(shape, generator=generator, device="cpu").sign().to(x)
        one_side = torch.zeros_like(signs) if name in ("H", "A") else signs * math.sqrt(h)
        increments[name] = torch.cat([one_side, -one_side])
    moved = stepper.step(scalar(t), scalar(h), stepper.start(x.repeat(2, 1), t), increments).x
    return (moved.detach().unflatten(0, (2, -1)) - x).mean(0) / h


def _plainly_positive(values: Tensor) -> Tensor:
    """For each coordinate, of the mean over the states."""
    spread, mean = torch.std_mean(values.nan_to_num(0.0, 0.0, 0.0), dim=0)
    return mean > PLAINLY * spread / math.sqrt(len(values))
