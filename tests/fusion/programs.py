"""Random programs of every operation that can be compiled, and a check of each step of them.

A program keeps all its intermediate results. Each is compared with the eager operation on the
compiled operands, so that rounding cannot add up and hide a fault, or be taken for one.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tests.fusion.helpers import compiled

WIDTH, PATHS, ULPS = 3, 256, 16
F64, F32, I64, I32, BOOL = torch.float64, torch.float32, torch.int64, torch.int32, torch.bool
REALS, NUMBERS, TYPES = (F64, F32), (F64, F32, I64, I32), (F64, F32, I64, I32, BOOL)
FINITE = [
    0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.0,
    -2.0,
    3.0,
    -3.0,
    1.5,
    -2.5,
    0.3,
    1 / 365,
    7.0,
    1e-30,
    1e30,
]
SPECIAL = [*FINITE, -0.0, math.inf, -math.inf, math.nan]
EXTREME = [5e-324, 1e-310, 1e-45, 1e308, 3e38, 709.7, 745.0, 88.7, math.pi, 2.0**52 + 1, 1 - 2**-53]


class Operation(NamedTuple):
    """`function(draw, *operands)`. One that `adds` may cancel, and overflow in any order."""

    function: object
    arity: int
    types: tuple = REALS
    adds: bool = False


class Draw:
    """The constants of one operation, which are the same each time that it runs."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def number(self):
        return self.pick(SPECIAL)

    def divisor(self):
        return self.pick(FINITE[1:])

    def table(self, like, *shape):
        entries = self.random.choice([0.0] * 12 + FINITE[:-2] * 2 + [math.inf], shape)
        return torch.from_numpy(entries).to(like.dtype)


def _in_place(x, y):
    x = x.clone()
    x[:, 1:].mul_(y[:, :2])
    x[:, 0].zero_()
    x[:, 1].fill_(2)
    x[:, 1] += y[:, 2]
    x[:, 0] = y[:, 1]
    return x


def _rearranged(draw, x, y):
    return torch.cat([x, y], 1).roll(2, 1).flip(1)[:, [4, 0, 1]]


def _buckets(draw, x):
    boundaries = torch.tensor([-1, 0, 0.3, 2], dtype=draw.pick(REALS))
    return torch.bucketize(x.contiguous(), boundaries, right=draw.pick([False, True]))


def _slope(function):
    def slope(draw, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(function(x)[:, 1:].sum(), x)[0]

    return slope


def _spread(x):
    return x.reshape(len(x), -1).expand(-1, WIDTH)


def _place(x, size):
    return x.nan_to_num().clamp(-size, size - 1).long()


def _plain(name, arity, types=REALS, adds=False):
    function = getattr(torch, name, None) or getattr(functional, name)
    return {name: Operation(lambda draw, *operands: function(*operands), arity, types, adds)}


def _all_plain(names, *details):
    return {k: v for name in names.split() for k, v in _plain(name, *details).items()}


def _along(name, types=REALS, adds=False):
    return {name: Operation(lambda d, x: _spread(getattr(torch, name)(x, 1)), 1, types, adds)}


OPERATIONS = {
    **_all_plain("sin cos tan exp exp2 expm1 log log2 log10 log1p sinh cosh tanh asinh", 1),
    **_all_plain("acosh atanh asin acos atan erf erfc sqrt rsqrt reciprocal floor ceil trunc", 1),
    **_all_plain("round frac sigmoid silu softplus isinf isfinite nan_to_num", 1),
    **_all_plain("neg abs sign sgn relu square", 1, NUMBERS),
    **_all_plain("isnan logical_not", 1, TYPES),
    **_all_plain("pow atan2 copysign", 2),
    **_all_plain("add mul div maximum minimum eq ne lt le gt ge", 2, TYPES),
    **_all_plain("logical_and logical_or logical_xor", 2, TYPES),
    **_all_plain("bitwise_and bitwise_or bitwise_xor", 2, (I64, I32, BOOL)),
    **_plain("bitwise_not", 1, (I64, I32, BOOL)),
    **_all_plain("sub rsub clamp_min clamp_max", 2, NUMBERS),
    **_plain("clamp", 3, NUMBERS),
    **_plain("logaddexp", 2, adds=True),
    **_all_plain("addcmul addcdiv", 3, REALS, True),
    **_along("sum", TYPES, True) | _along("cumsum", TYPES, True) | _along("mean", adds=True),
    **_along("prod", adds=True) | _along("cumprod", adds=True) | _along("logsumexp", adds=True),
    **_along("any", TYPES) | _along("all", TYPES) | _along("amax", TYPES) | _along("amin", TYPES),
    **_along("argmax", NUMBERS) | _along("argmin", NUMBERS) | _along("softmax"),
    "max": Operation(lambda d, x: _spread(x.max(1)[d.pick([0, 1])]), 1, NUMBERS),
    "min": Operation(lambda d, x: _spread(x.min(-1, True)[d.pick([0, 1])]), 1, NUMBERS),
    "norm": Operation(lambda d, x: _spread(x.norm(d.pick([1, 2, math.inf]), 1)), 1, adds=True),
    "ndtr": Operation(lambda d, x: torch.special.ndtr(x), 1, adds=True),
    "lerp": Operation(lambda d, x, y, z: torch.lerp(x, y.to(x), z.to(x)), 3, adds=True),
    "heaviside": Operation(lambda d, x, y: torch.heaviside(x, y.to(x)), 2),
    "times a number": Operation(lambda d, x: d.number() * x, 1, TYPES),
    "plus a number": Operation(lambda d, x: d.number() + x, 1, TYPES),
    "from a number": Operation(lambda d, x: d.number() - x, 1, NUMBERS),
    "over a number": Operation(lambda d, x: x / d.number(), 1, NUMBERS),
    "below a number": Operation(lambda d, x: x < d.number(), 1, TYPES),
    "add with alpha": Operation(lambda d, x, y: x.add(y, alpha=d.pick(FINITE[:-2])), 2, adds=True),
    "to a power": Operation(lambda d, x: x ** d.number(), 1),
    "power of a number": Operation(lambda d, x: d.number() ** x, 1),
    "to constant powers": Operation(lambda d, x: x ** d.table(x, WIDTH), 1),
    "times constants": Operation(lambda d, x: x * d.table(x, WIDTH), 1),
    "clamp to numbers": Operation(lambda d, x: x.clamp(d.number(), d.number()), 1),
    "remainder": Operation(lambda d, x: x % d.divisor(), 1),
    "fmod": Operation(lambda d, x: x.fmod(d.divisor()), 1),
    "floor_divide": Operation(lambda d, x: x // d.divisor(), 1),
    "whole remainder": Operation(lambda d, x: x % d.pick([2, -3, 7]), 1, (I64, I32)),
    "whole quotient": Operation(
        lambda d, x: x.div(d.pick([2, -3, 7]), rounding_mode=d.pick(["floor", "trunc"])), 1, NUMBERS
    ),
    "where": Operation(lambda d, x, y, z: torch.where(x > 0.5, y, z), 3, TYPES),
    "masked_fill": Operation(lambda d, x, y: x.masked_fill(y != 0, d.number()), 2),
    "to": Operation(lambda d, x: x.to(d.pick([F64, F32, BOOL])), 1, TYPES),
    "to whole": Operation(lambda d, x: x.nan_to_num().clamp(-99, 99).to(d.pick([I64, I32])), 1),
    "in place": Operation(lambda d, x, y: _in_place(x, y), 2),
    "mm": Operation(lambda d, x: x.repeat(1, 3) @ d.table(x, 9, WIDTH), 1, adds=True),
    "mv": Operation(lambda d, x: _spread(x @ d.table(x, WIDTH)), 1, adds=True),
    "addmm": Operation(lambda d, x, y: y.to(x).addmm(x, d.table(x, 3, 3)), 2, adds=True),
    "bmm": Operation(lambda d, x, y: (x.diag_embed() @ y.to(x)[..., None])[..., 0], 2, adds=True),
    "rearranging": Operation(_rearranged, 2, TYPES),
    "bucketize": Operation(_buckets, 1),
    "table": Operation(lambda d, x: d.table(x, 5)[_place(x, 5)], 1),
    "gather": Operation(lambda d, x, y: x.gather(1, _place(y, WIDTH) % WIDTH), 2),
    "slope of tanh": Operation(_slope(torch.tanh), 1, adds=True),
    "slope of sigmoid": Operation(_slope(torch.sigmoid), 1, adds=True),
    "slope of softplus": Operation(_slope(functional.softplus), 1),
    "slope of a root": Operation(_slope(lambda x: x.relu().sqrt()), 1),
    "slope of a clamp": Operation(_slope(lambda x: x.clamp(-1, 1).abs() * x), 1),
}
# An operand is sometimes t or h, which are float64 and have no dimensions.
WITH_THE_CLOCK = ("add", "sub", "mul", "div", "pow", "maximum", "lt", "eq", "atan2", "logical_and")


class Step(NamedTuple):
    name: str
    operands: tuple
    seed: int

    def __call__(self, registers):
        operands = [registers[place] for place in self.operands]
        return OPERATIONS[self.name].function(Draw(self.seed), *operands)


def _first_registers(t, h, x):
    first, second = x[:, :WIDTH], x[:, WIDTH : 2 * WIDTH]
    small = second.nan_to_num().clamp(-9, 9)
    return [t, h, first, second, second.float(), small.long(), small.flip(1).int(), first > 0]


def _inputs(random, columns):
    shape = (PATHS, columns)
    signs = random.choice([-1.0, 1.0], shape)
    kinds = [
        random.choice(SPECIAL, shape),
        signs * random.choice(EXTREME, shape),
        signs * 10 ** random.uniform(-320, 308, shape),
        signs * 10 ** random.uniform(-3, 3, shape),
        random.normal(size=shape),
    ]
    return torch.from_numpy(np.choose(random.integers(len(kinds), size=shape), kinds))


def faults(names, seed):
    """Compile a program of these operations, and describe each result that is wrong."""
    random, clock = np.random.default_rng(seed), torch.tensor([0.75, 0.25], dtype=F64)
    x = _inputs(random, WIDTH * max(2, len(names)))
    eager, steps = _first_registers(*clock, x), []
    for name in names:
        operation = OPERATIONS[name]
        usable = [k for k, each in enumerate(eager) if each.ndim and each.dtype in operation.types]
        operands = random.choice(usable, operation.arity).tolist()
        if name in WITH_THE_CLOCK and random.random() < 0.3:
            operands[random.integers(2)] = random.integers(2)
        steps.append(Step(name, tuple(operands), int(random.integers(2**31))))
        eager.append(steps[-1](eager))

    def program(t, h, x):
        registers = _first_registers(t, h, x)
        for step in steps:
            registers.append(step(registers))
        # Whole numbers keep their low bits, which a float64 can hold.
        kept = [r.double() if r.dtype != I64 else _low_bits(r) for r in registers[-len(steps) :]]
        return torch.cat(kept, 1)

    registers, wrong = _first_registers(*clock, x), []
    for step, found in zip(steps, compiled(program, x).split(WIDTH, 1), strict=True):
        expected = step(registers)
        is_long = expected.dtype == I64
        bad = found != _low_bits(expected) if is_long else ~_agree(step, registers, found, expected)
        for row in bad.any(1).nonzero()[:1, 0]:
            operands = [registers[k][row] if k > 1 else registers[k] for k in step.operands]
            wrong.append(f"{step} of {operands} gave {found[row].tolist()}, not {expected[row]}")
        registers.append(expected if is_long else found.to(expected.dtype))
    return wrong


def _low_bits(whole):
    return (whole & (2**52 - 1)).double()


def _agree(step, registers, found, expected):
    same = (found == expected.double()) | found.isnan() & expected.isnan()
    if not expected.is_floating_point():
        return same
    limits, size = torch.finfo(expected.dtype), expected.double().abs()
    operands = torch.stack([registers[k].double().expand_as(found) for k in step.operands]).abs()
    if OPERATIONS[step.name].adds:
        finite = operands.nan_to_num(0.0, 0.0)
        largest = finite.amax((0, 2))[:, None]
        size = size + (1 + 7 * largest) ** (2 if len(operands) > 1 else 1)
        smallest = finite.where(finite > 0, 1.0).amin((0, 2))[:, None]
        same |= (largest > limits.max**0.3) | (smallest < limits.max**-0.3)
    if step.name in ("sin", "cos", "tan"):  # a huge angle is reduced to within an ulp of pi
        size = size + (operands[0] > 2**40) * (1 + size**2)
    if step.name in ("remainder", "fmod", "floor_divide", "whole quotient"):
        same |= operands[0] > limits.max / 2**100  # torch's own loops disagree if x / y overflows
    if step.name in ("sinh", "cosh"):  # torch's vector loop overflows before its scalar one
        same |= expected.isinf() & (found.abs() > limits.max / 2)
    allowed = ULPS * limits.eps * (size.nan_to_num(0.0, 0.0) + limits.tiny)
    if "pow" in step.name or step.name == "softmax":  # the exponent's rounding is magnified
        allowed = allowed * (1 + size.log().abs().nan_to_num(0.0, 0.0))
    return same | ((found - expected.double()).abs() <= allowed)
