"""`compiled(function, x)` runs function(t, h, x) as a kernel, at t = 0.75 and h = 0.25."""

import torch

from kolmoverify.fusion import LANES, fuse


def kernel_of(function, x):
    example = torch.linspace(0.1, 2, LANES * x.shape[1], dtype=x.dtype).view(LANES, -1)

    def step(t, h, carry, inputs):
        return [function(t, h, carry[0])]

    return fuse(step, 0.0, 0.25, [example], [example])


def compiled(function, x):
    return kernel_of(function, x).run([x], [x[None]], 0.5, 0.25, 1)[0][0]
