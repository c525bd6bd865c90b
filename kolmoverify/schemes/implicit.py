"""Drift-implicit schemes, for stiff equations."""

from collections.abc import Callable

import torch
from torch import Tensor

from kolmoverify import arguments, memory
from kolmoverify.errors import InputError
from kolmoverify.fusion import solve_linear, until_settled
from kolmoverify.noise import Noise
from kolmoverify.schemes.definition import Scheme, scheme
from kolmoverify.schemes.euler import EULER_STRONG
from kolmoverify.sde import SDE, jacobian

NEWTON_STEPS = 60


def theta_method(theta: float, name: str | None = None) -> Scheme:
    """The drift is taken at the end of the step with weight theta, and at its start otherwise.

    From theta = 1/2 on, it is mean-square stable wherever the linear test equation is.
    Higham, SIAM J. Numer. Anal. 38, 2000.
    """
    if not 0 <= arguments.finite("theta", theta) <= 1:
        raise InputError(f"theta={theta!r}: pass a weight from 0 to 1.")

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        known = x + (1 - theta) * sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)
        return solve_implicit(lambda y: theta * sde.drift(t + h, y) * h, known, x)

    return scheme(step, strong=EULER_STRONG, weak=1.0, name=name or f"theta-{theta:g}")


def solve_implicit(move: Callable[[Tensor], Tensor], known: Tensor, start: Tensor) -> Tensor:
    """The y with y = known + move(y), by Newton's method. NaN where it does not converge."""
    what, size = f"the drift's Jacobian at dim={start.shape[1]:,}", start.nbytes * start.shape[1]
    memory.require(what, 4 * size, start.device, "choose an explicit scheme, such as tamed-euler")
    identity = torch.eye(start.shape[1], dtype=start.dtype, device=start.device)
    # Convergence is quadratic, so after a correction this small the error is at rounding level.
    tolerance = torch.finfo(start.dtype).eps ** 0.6

    def newton_step(y: Tensor) -> tuple[Tensor, Tensor]:
        moved, slope = jacobian(move, y)
        residual = known + moved - y
        if y.shape[1] == 1:
            correction = residual / (1 - slope[:, 0])
        else:
            correction = solve_linear(identity - slope, residual)
        y = y + correction
        return y, (correction.abs() > tolerance * (y.abs() + known.abs())).any(1, keepdim=True)

    if not known.requires_grad:
        return until_settled(newton_step, start, NEWTON_STEPS)
    # One more round from the solution, with the slope held fixed, has the solution's gradient.
    with torch.no_grad():
        solution = solve_implicit(move, known.detach(), start.detach())
    slope = jacobian(move, solution)[1]
    inverse = torch.stack(
        [solve_linear(identity - slope, unit.expand_as(start)) for unit in identity], 2
    )
    return solution + (inverse @ (known + move(solution) - solution)[:, :, None])[:, :, 0]
