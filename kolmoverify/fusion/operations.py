"""What each torch operation does to scalars. A step that uses any other runs eagerly.

A rule has the name of its operation in `torch.ops.aten`. It gets the same arguments, with
a `Value` for each number, all of the type that torch computes in.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kolmoverify.fusion import elementary, remainders, special, trigonometry
from kolmoverify.fusion.elementary import at_least, at_most, exp, log, log1p
from kolmoverify.fusion.graph import DOUBLE, LONG, Operand, Unsupported, Value


def _maximum(x: Value, y: Value) -> Value:
    return at_least(x, y) if _is_no_nan(y) else y.isnan().select(y, at_least(x, y))


def _minimum(x: Value, y: Value) -> Value:
    return at_most(x, y) if _is_no_nan(y) else y.isnan().select(y, at_most(x, y))


def _is_no_nan(x: Value) -> bool:
    return not x.is_real or (x.number is not None and not math.isnan(x.number))


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _sign(x: Value) -> Value:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), 0))


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return remainders.floor_divide(x, y)
    return remainders.divide_towards_zero(x, y)


def _lerp(x: Value, y: Value, weight: Value) -> Value:
    """From the nearer end."""
    is_near_x = abs(weight) < 0.5
    return is_near_x.select(weight, weight - 1.0).fma(y - x, is_near_x.select(x, y))


def _nan_to_num(
    x: Value, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Value:
    largest = sys.float_info.max if x.kind == DOUBLE else float(np.finfo(np.float32).max)
    infinite = (x > 0.0).select(posinf or x.like(largest), neginf or -largest)
    return x.isnan().select(nan or 0.0, x.isinf().select(infinite, x))


def _sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def _softplus(x: Value, beta: Operand = 1.0, threshold: Operand = 20.0) -> Value:
    return (x * beta > threshold).select(x, log1p(exp(x * beta)) / beta)


def _softplus_backward(grad: Value, x: Value, beta: Value, threshold: Value) -> Value:
    growth = exp(x * beta)
    return (x * beta > threshold).select(grad, grad * growth / (growth + 1.0))


def _logaddexp(x: Value, y: Value) -> Value:
    return (x.isinf() & x.equals(y)).select(x, _maximum(x, y) + log1p(exp(-abs(x - y))))


def _comparison(predicate: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.compare(predicate, y)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name, *others)


ON_ANY_TYPE: dict[str, Callable[..., Value]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": remainders.floor_divide,
    "remainder": remainders.remainder,
    "fmod": remainders.fmod,
    "pow": elementary.power,
    "pow_by_number": elementary.power_by_number,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: at_least(x, 0),
    "where": lambda condition, x, y: condition.select(x, y),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: x.like(0),
    "isnan": Value.isnan,
    "ne": _comparison("une"),
    **{name: _comparison(f"o{name}") for name in ("eq", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), operator.xor),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.invert),
}
ON_REALS: dict[str, Callable[..., Value]] = {
    "addcmul": lambda x, y, z, value=1.0: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1.0: x + y * value / z,
    "lerp": _lerp,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.call("sqrt"),
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": elementary.in_double(lambda x: trigonometry.sin(x) / trigonometry.cos(x)),
    **{name: getattr(elementary, name) for name in ("exp", "exp2", "expm1")},
    **{name: getattr(elementary, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(elementary, name) for name in ("sinh", "cosh", "tanh")},
    **{name: getattr(elementary, name) for name in ("asinh", "acosh", "atanh")},
    **{name: getattr(special, name) for name in ("asin", "acos", "atan", "atan2", "erf", "erfc")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    "round": _intrinsic("rint"),
    "frac": lambda x: x - x.call("trunc"),
    "heaviside": lambda x, at_zero: x.equals(0.0).select(at_zero, (x > 0.0).cast(x.kind)),
    "nan_to_num": _nan_to_num,
    "isinf": Value.isinf,
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (1.0 + exp(-x)),
    "softplus": _softplus,
    "logaddexp": _logaddexp,
    "tanh_backward": lambda grad, y: grad * (-y).fma(y, 1.0),
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "softplus_backward": _softplus_backward,
    "threshold_backward": lambda grad, x, threshold: x.compare("ole", threshold).select(0.0, grad),
}
POINTWISE = ON_ANY_TYPE | ON_REALS
OPTIONS = frozenset({"alpha", "value", "rounding_mode"})
"""The keyword arguments that rules take."""
TRUTH_VALUES = {"where": (0,), "masked_fill": (1,)} | {
    f"logical_{name}": (0, 1) for name in ("and", "or", "xor", "not")
}
"""The positions of the arguments that are read as true or false."""


def _total(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _product(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.mul, values)


def _largest(values: Sequence[Value]) -> Value:
    return functools.reduce(_maximum, values)


def _least(values: Sequence[Value]) -> Value:
    return functools.reduce(_minimum, values)


def _norm(values: Sequence[Value], order: float) -> Value:
    if order == 2 and len(values) > 1:
        return _total([value * value for value in values]).call("sqrt")
    if order not in (1, 2, math.inf):
        raise Unsupported(f"it takes a norm of order {order}")
    sizes = [abs(value) for value in values]
    return _total(sizes) if order == 1 else _largest(sizes)


def _logsumexp(values: Sequence[Value]) -> Value:
    largest = _largest(values)
    shift = largest.isinf().select(0.0, largest)
    return log(_total([exp(value - shift) for value in values])) + shift


def _softmax(values: Sequence[Value]) -> list[Value]:
    largest = _largest(values)
    weights = [exp(value - largest) for value in values]
    total = _total(weights)
    return [weight / total for weight in weights]


def _place_of(extreme: Value, values: Sequence[Value]) -> Value:
    """The first, where NaN is the most extreme."""
    place = extreme.graph.constant(len(values) - 1, LONG)
    for k in reversed(range(len(values) - 1)):
        place = (values[k].equals(extreme) | values[k].isnan()).select(k, place)
    return place


ALONG_AXES: dict[str, Callable[..., Sequence[Value]]] = {
    "sum": lambda values: [_total(values)],
    "any": lambda values: [_total(values)],
    "prod": lambda values: [_product(values)],
    "all": lambda values: [_product(values)],
    "mean": lambda values: [_total(values) / len(values)],
    "amax": lambda values: [_largest(values)],
    "amin": lambda values: [_least(values)],
    "max": lambda values: [_largest(values)],
    "min": lambda values: [_least(values)],
    "argmax": lambda values: [_place_of(_largest(values), values)],
    "argmin": lambda values: [_place_of(_least(values), values)],
    "linalg_vector_norm": lambda values, order: [_norm(values, order)],
    "logsumexp": lambda values: [_logsumexp(values)],
    "_softmax": _softmax,
    "cumsum": lambda values: list(itertools.accumulate(values, operator.add)),
    "cumprod": lambda values: list(itertools.accumulate(values, operator.mul)),
}
"""Each maps the entries along the axes to one value, or to as many."""


def look_up(index: Value, table: Sequence[Value]) -> Value:
    """table[index], or NaN where torch would raise an IndexError."""
    if not table[0].is_real:
        raise Unsupported("it looks up whole numbers in a table")
    index, found = index.cast(LONG), table[0].like(math.nan)
    index = (index < 0).select(index + len(table), index)
    for place, entry in enumerate(table):
        found = index.equals(place).select(entry, found)
    return found


def bucket(x: Value, boundaries: Sequence[Value], *, right: bool) -> Value:
    """How many of the rising boundaries are below x, or with `right` not above it."""
    count = x.graph.constant(len(boundaries), LONG)
    for place in reversed(range(len(boundaries))):
        count = x.compare("olt" if right else "ole", boundaries[place]).select(place, count)
    return count


PRODUCTS = frozenset({"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"})
"""Their last two arguments are multiplied, and any before them is added."""
REARRANGING = frozenset(
    {"cat", "stack", "clone", "index", "index_select", "gather", "flip", "roll", "repeat"}
    | {"diag_embed", "triu", "tril", "select_backward", "slice_backward", "diagonal_backward"}
    | {"diagonal_copy"}
)
"""These only move entries about, or fill in zeros, so they can run on the entries' numbers."""
SHAPE_ONLY = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "is_same_size"}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
    | {"_has_same_storage_numel", "_new_zeros_with_same_feature_meta"}
)
"""These read the shape of their argument and none of its entries."""


def axes_of(name: str, args: Sequence[Any]) -> tuple[int, ...]:
    """Those of its first argument along which an operation works."""
    position, count = 2 if name == "linalg_vector_norm" else 1, args[0].ndim
    given = args[position] if len(args) > position else None
    if given is None or given == [] or count == 0:
        return tuple(range(count))
    return tuple(axis % count for axis in np.atleast_1d(given).tolist())
