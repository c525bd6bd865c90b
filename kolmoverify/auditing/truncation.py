"""Tell a step that tames or truncates at a level which grows as h falls from one that clips.

Both are wrong on large states at any step size that can be run. But the first is right in the
limit, and gives itself away: its drift and noise still change with h, long after those of any
other step have settled.
"""

import math

import torch
from torch import Tensor

from kolmoverify.auditing.convergence import Bench
from kolmoverify.noise import shape_of
from kolmoverify.simulation import scalar

# Of a step that resolves the equation. The first is about the smallest that the order conditions
# read. The second leaves a drift about 20 of its 53 bits.
SMALL, TINY = 2.0**-18, 2.0**-28
# Between the two, a smooth step changes by at most a few times SMALL = 4e-6 of a move. A level as
# slow as sqrt(log(1 / h)) rises by 0.8, which is 2e-4 of the battery's largest states.
SETTLED = 5e-5
ROUNDINGS = 32  # of x: a few in each step, times 9 from Richardson's rule
BOUNDED = 10.0  # moves: truncating makes a term smaller, and a wrong power of h makes it huge
# Of a move. A step whose stages straddle a kink is unsettled too, but only within a few sqrt(h)
# of it. Truncation goes on farther out.
FARTHER = 0.05


def is_truncating(bench: Bench, stops: Tensor, steps: int) -> bool:
    """`stops` is (times, paths, d), at equal steps of which the last ends at T. The equation is
    resolved by `steps` steps."""
    setup, sde = bench.setup, bench.stepper.sde
    span = setup.T - setup.t0
    unit = 2.0 ** math.floor(math.log2(span / steps))  # a power of two, so that t + h is exact
    for number, x in enumerate(stops.to(setup.x0)):
        t = setup.t0 + span * (number + 0.5) / len(stops)
        x = x[x.isfinite().all(1)]
        drift, variance = sde.drift(scalar(t), x), sde.variance_rate(scalar(t), x)
        move = (drift.abs() * span + (variance * span).sqrt()).detach().nan_to_num().mean(0)
        pairs = torch.cat([x, x + FARTHER * move * x.sign()])
        early, late = (_limiting_moves(bench, t, pairs, unit * h) / move for h in (SMALL, TINY))
        rounding = ROUNDINGS * torch.finfo(x.dtype).eps * pairs.abs() / move * span / (unit * TINY)
        changes = ((late - early).abs() > SETTLED + rounding).any(2).any(0)
        unsettled = changes & (late.abs() < BOUNDED).all(2).all(0)
        if unsettled.view(2, -1).all(0).any():
            return True
    return False


def _limiting_moves(bench: Bench, t: float, x: Tensor, h: float) -> Tensor:
    """Richardson's rule takes out the term in sqrt(h), which a smooth step may have."""
    return 2 * _moves(bench, t, x, h / 4) - _moves(bench, t, x, h)


def _moves(bench: Bench, t: float, x: Tensor, h: float) -> Tensor:
    """How far the step's drift, and its noise, would move x over the whole time: (2, paths, d)."""
    stepper, span = bench.stepper, bench.setup.T - bench.setup.t0
    m, generator = stepper.sde.structure.noise_dim, torch.Generator().manual_seed(0)
    inputs = {name: x.new_zeros(len(x), *shape_of(name, m)) for name in stepper.inputs}
    # Signs, so that a wrong multiple of dW^2 - h does not pass for a drift that still changes.
    shakes = {
        name: torch.randn(zero.shape, generator=generator, device="cpu").sign().to(x) * h**0.5
        for name, zero in inputs.items()
        if zero.ndim == 2
    }
    up, down = (
        stepper.step(
            scalar(t),
            scalar(h),
            stepper.start(x, t),
            inputs | {name: sign * shake for name, shake in shakes.items()},
        ).x.detach()
        - x
        for sign in (1, -1)
    )
    return torch.stack([(up + down) / 2 * (span / h), (up - down) / 2 * (span / h) ** 0.5])
