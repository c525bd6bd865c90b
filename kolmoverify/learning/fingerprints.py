"""Tell an edited problem from the same one, without being misled by another machine's rounding.

A fingerprint has named parts, each a tensor of rows. A row holds the gap that rounding may cause,
and then some numbers. Values are probed near the box and far from it, and at thousands of times.
A feature can be narrower than any such probe, so the functions' constants are compared as well.

The probes are part of the checkpoint format: change one only under a new name.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify.learning.constants import Constants
from kolmoverify.learning.marker_paths import marker_labels
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime

TOLERANCE = 1e-5  # relative: a hundred roundings of float32, which a function may use inside
NUDGE = 1e-6  # moves a point by more than float32 rounds it
WIDENINGS = [2.0**power for power in range(16)]  # of the box
LOG_FACTORS = [2.0**power for power in range(-2, 4)]  # these keep the signs of the states
LEAST_POINTS, MOST_POINTS, ENTRIES_AT_ONCE = 2, 64, 2**18
LEAST_TIMES, MOST_TIMES, ENTRIES_OVER_TIME = 64, 4096, 2**21
MOST_SUMS = 256  # that stand for a longer list of numbers
ROUNDED_ZERO = 1e-12  # what float64 may leave of a difference that should vanish


def take(
    problem: Kolmogorov, scheme: Any, seed: int, runtime: Runtime, *, mirror: bool
) -> dict[str, Tensor]:
    """The fingerprint of a problem and of the scheme that makes its labels."""
    box, sde = problem.box, problem.sde
    parts = {
        "T": _row(problem.T),
        "inputs": _text(" ".join(box.names)),
        "box": torch.stack([TOLERANCE * (box.high - box.low), box.low, box.high], dim=1),
        "dates": _row(sde.stated_dates),
        "calculus": _text(sde.given_calculus),
        "correlation": _correlation(sde.mixing),
    }
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the probes leave the functions' domains on purpose
        for name in ("drift", "diffusion", "payoff"):
            probe = _Probe(problem, name, runtime.device)
            parts[name] = probe.over_states()
            parts[f"{name} over time"] = probe.over_time()
            parts[f"{name}'s constants"] = probe.constants()
    parts["labels"] = _row(marker_labels(problem, scheme, seed, runtime, mirror=mirror))
    if sde.mixing is not None and sde.mixing.triu(1).any():
        # A singular correlation has many factors, and another machine may pick other paths.
        parts["labels"][:, 0] = math.inf
    return parts


def differences(stored: Mapping[str, Tensor], taken: Mapping[str, Tensor]) -> list[str]:
    """The names of the parts that differ. An older file lacks some, which then say nothing."""
    return [name for name in taken if name in stored and not _agree(stored[name], taken[name])]


def _agree(stored: Tensor, taken: Tensor) -> bool:
    if stored.shape != taken.shape:
        return False
    return bool(((stored - taken)[:, 1:].abs() <= stored[:, :1]).all())


class _Probe:
    """Calls the drift, the diffusion or the payoff at fixed points, as the trainer would."""

    def __init__(self, problem: Kolmogorov, name: str, device: torch.device) -> None:
        sde, box = problem.sde, problem.box
        functions: dict[str, Callable[..., Tensor]] = {
            "drift": sde.given_drift,
            "diffusion": sde.given_diffusion,
            "payoff": problem.payoff,
        }
        self._problem, self._function, self._is_payoff = problem, functions[name], name == "payoff"
        self._read = problem.read_by(self._function)
        self._states = slice(int(box.has_time), int(box.has_time) + sde.dim)
        self._end = float(box.high[0] if box.has_time else problem.T)
        # Half of each move is shared by the coordinates, or their mean would hardly move.
        shared, own = _uniform(MOST_POINTS, 1, seed=1), _uniform(MOST_POINTS, len(box.names))
        self._points = box.at((shared + own) / 2).to(device)
        self._pair = self._points[:LEAST_POINTS]
        self._entries = self._call(*self._arguments(self._pair, 0.0)).numel() // LEAST_POINTS

    def over_states(self) -> Tensor:
        """A row for each cloud of points. Each cloud has a time of its own."""
        rows = []
        for cloud, fraction in zip(self._clouds(), _uniform(MOST_POINTS).tolist(), strict=False):
            nudged = cloud.clone()
            nudged[:, self._states] *= 1 + NUDGE
            values, moved = (_finite(self._values(each, fraction)) for each in (cloud, nudged))
            sums = values @ _weights(values.shape[1])
            # Far out, a function such as sin(W x) magnifies rounding as it magnifies a nudge.
            sensitivity = ((values - moved) @ _weights(values.shape[1])).abs().max()
            allowed = TOLERANCE * values.abs().mean(1).max() + sensitivity
            rows.append(torch.cat([allowed[None], sums]))
        return torch.stack(rows)

    def over_time(self) -> Tensor:
        """At even times, and between each two dates. Empty if the function ignores the time."""
        if not self._watched().has_read("t"):
            return _row([])
        count = min(MOST_TIMES, max(LEAST_TIMES, ENTRIES_OVER_TIME // self._entries))
        dates = sorted(date / self._end for date in self._problem.sde.stated_dates)
        fractions = [(step + 1 / math.pi) / count for step in range(count)]  # never a round time
        fractions += [(a + b) / 2 for a, b in itertools.pairwise(dates) if 0 <= a < b <= 1]
        values = [self._values(self._pair, fraction) for fraction in fractions]
        return _row(_finite(torch.stack(values)).flatten(1) @ _weights(values[0].numel()))

    def constants(self) -> Tensor:
        """Single numbers in rising order, and then the arrays, each as a row for every sum."""
        first, second = self._constants(), self._constants()
        # A function that counts its calls in a tensor has no constants to speak of.
        return first if _agree(first, second) else _row([])

    def _constants(self) -> Tensor:
        found = [_finite(each).flatten() for each in self._watched().found]
        singles = sorted(float(each) for each in found if len(each) == 1)
        # Zeros and ones are mostly axes and indices, which tidying a formula changes.
        kept = [n for n in singles if abs(n) > ROUNDED_ZERO and abs(abs(n) - 1) > TOLERANCE]
        pairs = [(TOLERANCE * abs(number), number) for number in kept]
        for array in (each for each in found if len(each) > 1):
            allowed, *sums = _row(array)[0].tolist()
            pairs += [(allowed, each) for each in sums]
        return torch.tensor(pairs, dtype=torch.float64, device="cpu").view(-1, 2)

    def _clouds(self) -> Iterator[Tensor]:
        """The states spread ever further from the box. The parameters stay in their ranges."""
        count = min(MOST_POINTS, max(LEAST_POINTS, ENTRIES_AT_ONCE // self._entries))
        points, box = self._points[:count], self._problem.box
        low, high = (end[self._states].to(points) for end in (box.low, box.high))
        centre, radius = (low + high) / 2, (high - low) / 2
        inside = points[:, self._states]
        offsets = (inside - centre) / radius
        widened = [centre + widening * radius * offsets for widening in WIDENINGS]
        multiplied = [inside * (size * offsets).exp() for size in LOG_FACTORS]
        for states in widened + multiplied:
            cloud = points.clone()
            cloud[:, self._states] = states
            yield cloud

    def _watched(self) -> Constants:
        t, x, named = self._arguments(self._pair, 0.0)
        with Constants(named | {"t": t, "x": x}) as watch:
            self._call(t, x, named)
        return watch

    def _values(self, points: Tensor, fraction: float) -> Tensor:
        """Shape (points, entries)."""
        given = self._arguments(points, fraction)
        try:
            return self._call(*given).reshape(len(points), -1)
        except Exception:  # a table or a library may refuse, in any way, where no path ever goes
            return points.new_zeros(len(points), self._entries)

    def _arguments(
        self, points: Tensor, fraction: float
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """t, x and the parameters, at this fraction of the time span."""
        box = self._problem.box
        shape = (len(points),) if self._is_payoff else (len(points), 1)
        t = points.new_full(shape if box.has_time else (), fraction * self._end)
        named = {name: points[:, box.names.index(name)].reshape(shape) for name in self._read}
        return t, points[:, self._states].clone(), named

    def _call(self, t: Tensor, x: Tensor, named: dict[str, Tensor]) -> Tensor:
        if self._is_payoff:
            named = named | {"t": t} if self._problem.payoff_takes_time else named
            return torch.as_tensor(self._function(x, **named))
        return self._function(t, x, **named)


def _correlation(factor: Tensor | None) -> Tensor:
    """The matrix times a fixed vector. Its factor may differ between machines."""
    if factor is None:
        return _row([])
    return _row(factor @ (factor.T @ _weights(len(factor))))


def _row(numbers: Any) -> Tensor:
    """One row, whose tolerance follows the largest of the numbers."""
    values = _finite(numbers).flatten()
    allowed = TOLERANCE * np.abs(values.numpy()).max(initial=0.0)
    if len(values) > MOST_SUMS:
        table = torch.nn.functional.pad(values, (0, -len(values) % MOST_SUMS)).view(-1, MOST_SUMS)
        # Roundings add up like a square root, so these sums keep the entries' tolerance.
        values = math.sqrt(len(table)) * _weights(len(table)) @ table
    return torch.cat([values.new_tensor([allowed]), values])[None]


def _text(text: str) -> Tensor:
    return _finite([0, *text.encode()])[None]


def _finite(values: Any) -> Tensor:
    """In float64 on the CPU, with zeros for NaN and infinity."""
    tensor = values.detach().cpu().to_dense() if isinstance(values, Tensor) else np.array(values)
    return torch.as_tensor(tensor, dtype=torch.float64, device="cpu").nan_to_num(0.0, 0.0, 0.0)


def _weights(count: int) -> Tensor:
    """Unequal, so that swapping two entries shows. They add up to about 1."""
    return (0.5 + _uniform(count)) / count


def _uniform(*shape: int, seed: int = 0) -> Tensor:
    """NumPy promises that this generator's numbers never change."""
    return torch.from_numpy(np.random.RandomState(seed).random_sample(shape))
