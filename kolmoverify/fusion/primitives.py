"""What an implicit step needs beyond torch's own operations, in forms that can be traced."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kolmoverify.fusion import linear
from kolmoverify.fusion.graph import Loop
from kolmoverify.fusion.tracing import active_tracer


def until_settled(
    update: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor, most: int
) -> Tensor:
    """Repeat y -> (next y, unsettled), of shapes (paths, d) and (paths, 1), up to `most` times.

    A path that never settles ends as NaN.
    """
    tracer, y = active_tracer.get(), start
    if tracer is None:
        for _ in range(most):
            y, unsettled = update(y)
            if not unsettled.any():
                return y
    else:
        loops, y = [Loop(row) for row in tracer.read(start)], torch.empty_like(start).fill_(1)
        tracer.write(y, np.array([loop.carried for loop in loops], object))
        moved, moving = update(y)
        rounds = zip(loops, tracer.read(moved), tracer.read(moving)[:, 0], strict=True)
        last = np.array([loop.repeat(row, flag, most) for loop, row, flag in rounds], object)
        y, unsettled = torch.empty_like(moved), torch.empty_like(moving)
        tracer.write(y, last[:, 1:])
        tracer.write(unsettled, last[:, :1])
    return y.masked_fill(unsettled, torch.nan)


def solve_linear(matrices: Tensor, vectors: Tensor) -> Tensor:
    """For shapes (paths, d, d) and (paths, d). NaN where a system is singular or not finite."""
    if (tracer := active_tracer.get()) is None:
        solution = torch.linalg.solve_ex(matrices, vectors)[0]
        return solution + 0 * (matrices.sum((1, 2)) + solution.sum(1))[:, None].detach()
    systems = zip(tracer.read(matrices), tracer.read(vectors), strict=True)
    solution = torch.empty_like(vectors)
    tracer.write(solution, np.array([linear.solve(*system) for system in systems], object))
    return solution
