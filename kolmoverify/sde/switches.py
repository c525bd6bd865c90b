"""Evaluate a function of (t, x) at many times, and find the times at which it switches.

A switch is a change of something discrete that the function computes from t alone, such as
`t >= 0.25` or `floor(365 * t)`. Each comparison is watched by itself, so both ends of a pulse are
found however narrow it is.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kolmoverify import trees
from kolmoverify.sde.states import time_like

MOST_DATES = 4096  # a date a day for ten years
MOST_HINTS = 512
ENTRIES_AT_ONCE = 2**20
COLUMNS = 64  # a result with more entries is summed down to this many
TIMES_PER_ROUND = 1024  # of a search, where that costs about as much as one time
FEWEST_SPANS = 32  # in which switches are looked for

_ROUNDINGS = frozenset({"floor", "ceil", "round", "trunc", "sign", "floor_divide", "floordiv"})
_REMAINDERS = frozenset({"remainder", "fmod", "mod", "frac"})
_DIFFERENCES = frozenset({"add", "sub", "rsub"})
_WAVES = frozenset({"sin", "cos"})  # whose many changes of sign would crowd out the other hints
_EQUALITIES = frozenset({"eq", "ne", "isclose", "allclose", "equal", "isin"})
_TAKES_ONLY_FORM = frozenset({"to", "type_as", "expand_as", "view_as"})  # of its second argument


class TimeSeries:
    """function(t, states) as a function of t. It runs under `vmap` if it can, and else in turn."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], states: Tensor, t: float):
        self._function, self._states = function, states
        time = time_like(states, t)
        first = function(time, states)
        self.entries = first.numel()
        self.is_repeatable = torch.equal(first.nan_to_num(), function(time, states).nan_to_num())
        self._ways = [self._over_times, self._over_times_and_states, self._in_turn]

    @property
    def way(self) -> str:
        return "in turn" if len(self._ways) == 1 else "at once"

    @property
    def times_per_round(self) -> int:
        if self.way == "in turn":
            return 1
        return min(TIMES_PER_ROUND, ENTRIES_AT_ONCE // self.entries)

    def values(self, times: np.ndarray) -> np.ndarray:
        """Of shape (times, columns). What is not finite counts as 0."""
        return self._evaluate(self._function, times)

    def switches(self, times: np.ndarray) -> np.ndarray:
        """Two numbers for each time, which change at a switch and at a hint."""

        def watched(t: Tensor, x: Tensor) -> Tensor:
            with _Watcher(t, x) as watcher:
                self._function(t, x)
            return torch.stack([watcher.switches, watcher.hints])

        return self._evaluate(watched, times)

    def cut(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Times that cut each interval into parts, (intervals, parts + 1), ends included.

        The parts hold equally many floats, so a search ends after 64 halvings, also at zero.
        """
        parts = max(2, self.times_per_round // len(left))
        first, last = _rank(left), _rank(right)
        whole, rest = np.divmod((last - first).view(np.uint64), np.uint64(parts))
        k = np.arange(parts + 1, dtype=np.uint64)
        offsets = whole[:, None] * k + rest[:, None] * k // np.uint64(parts)
        return _rank(first[:, None] + offsets.view(np.int64)).view(np.float64)

    def _evaluate(self, function: Callable[..., Tensor], times: np.ndarray) -> np.ndarray:
        chunks = []
        for chunk in time_like(self._states, times).split(max(1, ENTRIES_AT_ONCE // self.entries)):
            values = self._by_any_way(function, chunk).reshape(len(chunk), -1)
            values = values.double().nan_to_num(0.0, 0.0, 0.0)
            if values.shape[1] > COLUMNS:
                values = torch.nn.functional.pad(values, (0, -values.shape[1] % COLUMNS))
                values = values.view(len(chunk), -1, COLUMNS).sum(1)
            chunks.append(values.numpy(force=True))
        return np.concatenate(chunks)

    def _by_any_way(self, function: Callable[..., Tensor], times: Tensor) -> Tensor:
        while len(self._ways) > 1:
            try:
                with warnings.catch_warnings():  # vmap tells of each operation that it loops over
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return self._ways[0](function, times)
            except Exception:  # the last way decides whether it is the user's error
                del self._ways[0]
        return self._ways[0](function, times)

    def _over_times(self, function: Callable[..., Tensor], times: Tensor) -> Tensor:
        return torch.vmap(function, (0, None))(times, self._states)

    def _over_times_and_states(self, function: Callable[..., Tensor], times: Tensor) -> Tensor:
        """Lets the function write what it makes from t into a tensor like x."""
        return torch.vmap(function)(times, self._states.expand(len(times), -1, -1))

    def _in_turn(self, function: Callable[..., Tensor], times: Tensor) -> Tensor:
        return torch.stack([function(t, self._states) for t in times.unbind()])


def _rank(times: np.ndarray) -> np.ndarray:
    """Numbers the floats in their order. On such numbers it gives the floats' bits back."""
    bits = times.view(np.int64)
    return np.where(bits < 0, np.iinfo(np.int64).min - bits, bits)


def before(times: np.ndarray) -> np.ndarray:
    return np.nextafter(times, -np.inf)


def find_switches(series: TimeSeries, t0: float, T: float) -> tuple[np.ndarray | None, np.ndarray]:
    """The switches, or None if there are too many, and the hints.

    A hint is a time at which a difference changes sign, or something discrete changes that also
    reads x. The centre of a narrow bump is one.
    """
    series.values(np.array([t0]))  # which settles the way
    times = np.linspace(t0, before(np.array(T)), max(FEWEST_SPANS, series.times_per_round) + 1)
    switches, hints = series.switches(times).T
    found = _changes(series, 1, times, hints, MOST_HINTS)
    found = np.empty(0) if found is None else found
    if len(found):
        times = np.unique(np.concatenate([times, found, before(found)]))
        switches = series.switches(times)[:, 0]
    return _changes(series, 0, times, switches, MOST_DATES), found


def _changes(
    series: TimeSeries, column: int, times: np.ndarray, values: np.ndarray, most: int
) -> np.ndarray | None:
    """The first float after each change of a column of the switches, or None past `most`."""
    times, values, found = times[None], values[None], np.empty(0)
    while True:
        differs = values[:, 1:] != values[:, :-1]
        left, right = times[:, :-1][differs], times[:, 1:][differs]
        if len(found) + len(left) > most:
            return None
        is_open = left < before(right)
        found = np.concatenate([found, right[~is_open]])
        if not is_open.any():
            return np.sort(found)
        at_left, at_right = values[:, :-1][differs][is_open], values[:, 1:][differs][is_open]
        times = series.cut(left[is_open], right[is_open])
        inside = series.switches(times[:, 1:-1].ravel())[:, column].reshape(len(times), -1)
        values = np.column_stack([at_left, inside, at_right])


class _Watcher(TorchFunctionMode):
    """Sums up all that is discrete, with unrelated weights so that no two changes cancel."""

    def __init__(self, t: Tensor, x: Tensor) -> None:
        super().__init__()
        self.switches = self.hints = torch.zeros_like(t)
        # The tensors are kept so that no others take their ids.
        self._from_t, self._from_x, self._count = {id(t): t}, {id(x): x}, 0
        self._from_waves: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name.endswith("_like") or name.startswith("new_"):
            return result
        read = trees.tensors(args[:1] if name in _TAKES_ONLY_FORM else (args, kwargs))
        made = trees.tensors(args[0] if name == "setitem" else result)
        for sources in (self._from_t, self._from_x, self._from_waves):
            if any(id(tensor) in sources for tensor in read):
                sources.update({id(tensor): tensor for tensor in made})
        if name in _WAVES:
            self._from_waves[id(result)] = result
        ids = {id(tensor) for tensor in read}
        if name in _EQUALITIES and ids & self._from_t.keys() and not ids & self._from_x.keys():
            left = args[0][..., None] if name == "isin" and torch.is_tensor(args[0]) else args[0]
            self._watch_order(left, args[1], result)
        if isinstance(result, Tensor) and id(result) in self._from_t:
            self._watch(name, args, result)
        return result

    def _watch_order(self, left: Any, right: Any, result: Any) -> None:
        """Two numbers are equal only while one passes the other."""
        self.hints = self.hints + self._weighed(left > right)
        if isinstance(result, bool):
            self.switches = self.switches + self._weighed(torch.full_like(self.switches, result))

    def _watch(self, name: str, args: Any, result: Tensor) -> None:
        reads_x = id(result) in self._from_x
        if name in _DIFFERENCES and not reads_x and id(result) not in self._from_waves:
            self.hints = self.hints + self._weighed(result > 0)
        if name in _REMAINDERS:
            divisor = args[1] if len(args) > 1 else 1
            discrete = ((args[0] - result) / divisor).round()
        elif name in _ROUNDINGS or not (result.is_floating_point() or result.is_complex()):
            discrete = result
        else:
            return
        if reads_x:
            self.hints = self.hints + self._weighed(discrete)
        else:
            self.switches = self.switches + self._weighed(discrete)

    def _weighed(self, discrete: Tensor) -> Tensor:
        self._count += 1
        return discrete.sum(dtype=torch.float64) * math.log(self._count + math.pi)
