"""`compiled(function, x)` runs function(t, h, x) as a kernel, at t = 0.75 and h = 0.25."""

import torch

from kolmoverify.fusion import KINDS, LANES, Unsupported, kernel_for, trace
from kolmoverify.fusion.program import Call, Cells, Load, Program, Save, Scalar, bits_of
from kolmoverify.runtime import Runtime


def routine_of(function, x):
    example = torch.linspace(0.1, 2, LANES * x.shape[1], dtype=x.dtype).view(LANES, -1)

    def update(clock, buffers):
        return [function(*clock, buffers[0])]

    function(*torch.tensor([0.0, 0.25], dtype=torch.float64), example.clone())
    try:
        return trace(update, (0.0, 0.25), [example], roots=function)
    except Unsupported:
        return trace(update, (0.0, 0.25), [example], frozen=[1], roots=function)


def compiled(function, x):
    cells, address = Cells(0, KINDS[x.dtype], x.shape[1]), Scalar.argument(0)
    call = Call(0, (cells,), (bits_of(0.75), bits_of(0.25)))
    program = Program((Load(cells, address), call, Save(cells, address)), (cells,), 1)
    rows = x.T.clone(memory_format=torch.contiguous_format)
    kernel_for(program, [routine_of(function, x)], Runtime.of())(len(x), [rows.data_ptr()], 1)
    return rows.T
