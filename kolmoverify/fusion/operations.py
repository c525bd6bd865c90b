"""What each torch operation does to scalars. A step that uses any other runs eagerly."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kolmoverify.fusion import elementary, trigonometry
from kolmoverify.fusion.elementary import at_least, at_most
from kolmoverify.fusion.graph import BOOL, Value


def _maximum(x: Value, y: Value) -> Value:
    return y.isnan().select(y, at_least(x, y))


def _minimum(x: Value, y: Value) -> Value:
    return y.isnan().select(y, at_most(x, y))


def _clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _sign(x: Value) -> Value:
    return (x > 0.0).cast(x.kind) - (x < 0.0).cast(x.kind)


def _comparison(predicate: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.compare(predicate, y)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.call(name, *others)


def _not(x: Value) -> Value:
    return x.cast(BOOL) ^ 1


POINTWISE: dict[str, Callable[..., Value]] = {
    "add": lambda x, y, alpha=1.0: x + y * alpha,
    "sub": lambda x, y, alpha=1.0: x - y * alpha,
    "rsub": lambda x, y, alpha=1.0: y - x * alpha,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "addcmul": lambda x, y, z, value=1.0: x + y * value * z,
    "addcdiv": lambda x, y, z, value=1.0: x + y * value / z,
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.call("sqrt"),
    "pow": elementary.power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": lambda x: trigonometry.sin(x) / trigonometry.cos(x),
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "sigmoid": lambda x: 1.0 / (1.0 + elementary.exp(-x)),
    "round": _intrinsic("rint"),
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    **{name: _intrinsic(name) for name in ("sinh", "cosh", "asin", "acos", "atan", "atan2")},
    "sign": _sign,
    "sgn": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: at_least(x, 0.0),
    "where": lambda condition, x, y: condition.select(x, y),
    "masked_fill": lambda x, mask, value: mask.select(value, x),
    "copy": lambda x, source, non_blocking=False: source,
    "fill": lambda x, value: value,
    "zero": lambda x: x.like(0.0),
    "tanh_backward": lambda grad, y: grad * (1.0 - y * y),
    "sigmoid_backward": lambda grad, y: grad * (1.0 - y) * y,
    "threshold_backward": lambda grad, x, threshold: (x > threshold).select(grad, 0.0),
    "isnan": Value.isnan,
    "isinf": Value.isinf,
    "ne": _comparison("une"),
    **{name: _comparison(f"o{name}") for name in ("eq", "lt", "le", "gt", "ge")},
    "logical_and": lambda x, y: x.cast(BOOL) & y.cast(BOOL),
    "logical_or": lambda x, y: x.cast(BOOL) | y.cast(BOOL),
    "logical_not": _not,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_not": _not,
}
CONDITION_POSITION = {"where": 0, "masked_fill": 1}


def _total(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, values)


def dot(left: Sequence[Value], right: Sequence[Value]) -> Value:
    total = left[0].like(0.0)
    for x, y in zip(left, right, strict=True):
        total = x.fma(y, total)
    return total


REDUCTIONS: dict[str, Callable[[Sequence[Value]], Value]] = {
    "sum": _total,
    "any": _total,
    "mean": lambda values: _total(values) / len(values),
    "prod": lambda values: functools.reduce(operator.mul, values),
    "all": lambda values: functools.reduce(operator.mul, values),
    "amax": lambda values: functools.reduce(_maximum, values),
    "amin": lambda values: functools.reduce(_minimum, values),
    "linalg_vector_norm": lambda values: dot(values, values).call("sqrt"),
}


def reduce(name: str, array: np.ndarray, axes: Any) -> np.ndarray:
    axes = list(range(array.ndim)) if axes in (None, []) else np.atleast_1d(axes).tolist()
    kept = array.ndim - len(axes)
    rows = np.moveaxis(array, axes, range(kept, array.ndim))
    rows = rows.reshape(np.prod(rows.shape[:kept], dtype=int), -1)
    return np.array([REDUCTIONS[name](row) for row in rows], dtype=object)


def matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.ndim == 3:
        return np.array([matmul(x, y) for x, y in zip(left, right, strict=True)], dtype=object)
    columns = right.reshape(len(right), -1).T
    return np.array([[dot(row, column) for column in columns] for row in left], dtype=object)


def solve(matrix: np.ndarray, vector: np.ndarray) -> list[Value]:
    """Gaussian elimination with partial pivoting. Entries that are always zero cost nothing."""
    rows = [[*row, value] for row, value in zip(matrix, vector, strict=True)]
    for k in range(len(rows)):
        below = [i for i in range(k + 1, len(rows)) if rows[i][k].number != 0]
        for i in below:
            swap = abs(rows[i][k]) > abs(rows[k][k])
            for j, (x, y) in enumerate(zip(rows[k], rows[i], strict=True)):
                if j >= k and x is not y:
                    rows[k][j], rows[i][j] = swap.select(y, x), swap.select(x, y)
        for i in below:
            factor = -rows[i][k] / rows[k][k]
            rows[i][k:] = map(factor.fma, rows[k][k:], rows[i][k:])
    solution: list[Value] = []
    for k, row in reversed(list(enumerate(rows))):
        rest = row[-1] - dot(row[k + 1 : -1], solution) if solution else row[-1]
        solution.insert(0, rest / row[k])
    return solution


# These only move entries about, or fill in zeros, so they can run on the entries' labels.
REARRANGING = frozenset(
    {"cat", "stack", "clone", "index", "index_select", "gather", "flip", "roll", "repeat"}
    | {"diag_embed", "triu", "tril", "select_backward", "slice_backward", "diagonal_backward"}
)
# These read the shape of their argument and none of its entries.
SHAPE_ONLY = frozenset(
    {"zeros_like", "ones_like", "full_like", "empty_like", "is_same_size"}
    | {"new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
    | {"_has_same_storage_numel", "_new_zeros_with_same_feature_meta"}
)
