"""Find what equal steps would miss of a function of (t, x): jumps, pulses and fast cycles."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kolmoverify.sde.switches import MOST_DATES, TimeSeries, before, find_switches

CELLS = 2**14
"""The span is sampled once in each of this many cells, which finds an hour in a year."""
FEWEST_CELLS, MOST_ENTRIES = 2**6, 2**23  # a function with a large result gets fewer cells
JITTER = 0.25  # of a cell, so that no cycle is always sampled at the same phase

# These are shares of the function's mean size. The first is well above float32 rounding.
SMALLEST_JUMP, SMALLEST_VARIATION = 1e-4, 1e-6
# A slope stands out if it is this many times farther off than its neighbours on both sides are.
# They are enough to outnumber the hints that can lie on one pulse.
STANDS_OUT, NEIGHBOURS = 8.0, 7
JUMP_SEARCHES = 3  # each finds one jump between two samples
MOST_RAMPS = 128
# The dates across a ramp, in units of its width. They thin out along its tails.
_TAIL = np.array([2.5, 3, 4, 6, 10, 16, 32])
ACROSS_A_RAMP = np.concatenate([-_TAIL[::-1], np.linspace(-2, 2, 13), _TAIL])
COVERED = 3.5  # widths from a ramp, within which another needs no dates of its own
ISOLATED = 12  # cells for each ramp at least; more ramps than that are a cycle
ZOOM, MOST_ZOOMS = 2**8, 2


@dataclass(frozen=True)
class Timing:
    """What a grid needs. The defaults are those of a function that does not read t."""

    dates: tuple[float, ...] = ()
    """The first float after each jump, and a few times across each narrow pulse or ramp."""
    least_steps: int = 1
    """The fewest equal steps that, with the dates, resolve the rest."""
    resolution: float = 0.0
    """A pulse shorter than this was found only if arithmetic on t shows where it is."""

    def __or__(self, other: "Timing") -> "Timing":
        return Timing(
            tuple(sorted({*self.dates, *other.dates})),
            max(self.least_steps, other.least_steps),
            max(self.resolution, other.resolution),
        )


def scan_time(
    function: Callable[[Tensor, Tensor], Tensor],
    states: Tensor,
    t0: float,
    T: float,
    cells: int = CELLS,
) -> Timing:
    """Scan function(t, states) from t0 to T, for a few states of shape (n, d).

    >>> scan_time(lambda t, x: x * (t >= 0.3), torch.ones(1, 1), 0.0, 1.0).dates
    (0.3,)
    >>> scan_time(lambda t, x: x * (200 * t).cos(), torch.ones(1, 1), 0.0, 1.0).least_steps
    128
    """
    with torch.no_grad(), np.errstate(all="ignore"):
        series = TimeSeries(function, states, t0)
        if not series.is_repeatable:  # its own randomness would look like variation in t
            return Timing(resolution=T - t0)
        while cells > FEWEST_CELLS and cells * series.entries > MOST_ENTRIES:
            cells //= 2
        return _scan(series, t0, T, cells, MOST_ZOOMS)


def _scan(series: TimeSeries, t0: float, T: float, cells: int, zooms: int) -> Timing:
    switches, hints = find_switches(series, t0, T)
    dates = np.empty(0) if switches is None else switches
    curve = _Curve(series, t0, T, cells, np.concatenate([dates, before(dates), hints]))
    dates, ramps = _jumps_and_ramps(curve, dates)
    too_many = switches is None or len(dates) > MOST_DATES
    dates = np.empty(0) if too_many else dates
    ramps = np.concatenate([ramps, _wide_ramps(curve, np.concatenate([dates, ramps[:, 0]]))])
    if len(ramps) > MOST_RAMPS:  # short steps will have to resolve them
        ramps = ramps[:0]
    curve.add(_across(ramps, _refined(ACROSS_A_RAMP, 8)))
    least_steps = _least_steps(curve, np.concatenate([dates, _across(ramps)]))
    if zooms and (too_many or least_steps > cells / 2):
        # It is too fast for the samples, so look closely at a part.
        start, span = t0 + (T - t0) / np.e, (T - t0) / ZOOM
        part = _scan(series, start, start + span, cells, zooms - 1)
        shortest = np.diff(part.dates).min(initial=span) if too_many else span
        least_steps = max(least_steps, ZOOM * max(part.least_steps, 4 * int(span / shortest)))
    # What the equal steps resolve needs no dates.
    ramps = ramps[ramps[:, 1] < (T - t0) / least_steps]
    dates = np.unique(np.concatenate([dates, _across(ramps)]))
    dates = dates[(dates > np.nextafter(t0, T)) & (dates < T)]
    return Timing(tuple(dates.tolist()), least_steps, (1 + 2 * JITTER) * (T - t0) / cells)


def _across(ramps: np.ndarray, offsets: np.ndarray = ACROSS_A_RAMP) -> np.ndarray:
    """The dates that cover ramps, which are rows (centre, width)."""
    return (ramps[:, :1] + ramps[:, 1:] * offsets).ravel()


@functools.cache
def _fractions(cells: int) -> np.ndarray:
    jitter = np.random.default_rng(0).uniform(-JITTER, JITTER, cells - 1)
    # The last is short of the end, where a bridge's drift has its pole.
    return np.concatenate([[0], np.arange(1, cells) + jitter, [cells - JITTER**2]]) / cells


class _Curve:
    """A mixture of the function's entries, each divided by its mean size, at rising `times`.

    `regular` holds the times that bound the cells.
    """

    def __init__(self, series: TimeSeries, t0: float, T: float, cells: int, extra: np.ndarray):
        self.series, self.span, self.cells = series, T - t0, cells
        self.regular = t0 + (T - t0) * _fractions(cells)
        self.times = np.unique(np.concatenate([self.regular, extra]))
        values = series.values(self.times)
        sizes = self.shares() @ np.abs(values)
        weights = np.log(np.arange(len(sizes)) + np.pi) * (values != values[0]).any(0)
        self._weights = np.nan_to_num(weights / weights.sum() / sizes, posinf=0.0)
        self.values = values @ self._weights

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return (self.series.values(times.ravel()) @ self._weights).reshape(times.shape)

    def add(self, times: np.ndarray) -> None:
        times = times[(times > self.times[0]) & (times < self.times[-1])]
        if len(times):
            self.times, places = np.unique(np.concatenate([self.times, times]), return_index=True)
            self.values = np.concatenate([self.values, self(times)])[places]

    def shares(self) -> np.ndarray:
        """Of the span, for each time."""
        edges = np.concatenate([self.times[:1], self.times, self.times[-1:]])
        return (edges[2:] - edges[:-2]) / (2 * self.span)


def _standing_out(
    times: np.ndarray, values: np.ndarray, ends: Literal["reflect", "edge"]
) -> tuple[np.ndarray, np.ndarray]:
    """The intervals whose slope is far from that of their neighbours, and that usual slope.

    With "edge" for `ends`, a slope that only grows towards an end does not stand out.
    """
    widths = np.diff(times)
    slopes = np.diff(values) / widths
    padded = np.pad(slopes, NEIGHBOURS, ends)
    shifted = [padded[k : k + len(slopes)] for k in range(2 * NEIGHBOURS + 1)]
    # Medians are slow, and few intervals differ enough from any neighbour to need one.
    farthest = np.maximum(np.abs(slopes - shifted[0]), np.abs(slopes - shifted[-1]))
    places = np.flatnonzero(farthest * widths > SMALLEST_JUMP)
    around = np.array([each[places] for each in shifted])
    usual = np.sort(around, 0)[NEIGHBOURS]
    scatter = np.sort(np.abs(around - usual), 0)[NEIGHBOURS]
    excess = np.abs(slopes[places] - usual) - STANDS_OUT * scatter
    stands_out = excess * widths[places] > SMALLEST_JUMP
    return places[stands_out], usual[stands_out]


def _jumps_and_ramps(curve: _Curve, dates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The dates with the jumps added, and the ramps that are steeper than the samples show."""
    ramps = np.empty((0, 2))
    for _ in range(JUMP_SEARCHES):
        places, usual = _standing_out(curve.times, curve.values, "reflect")
        is_new = ~np.isin(curve.times[places + 1], dates)
        if not is_new.any() or is_new.sum() > MOST_DATES:
            break
        jumps, ramps = _close_in(curve, places[is_new], usual[is_new])
        dates = np.union1d(dates, jumps)
        curve.add(np.concatenate([jumps, before(jumps)]))
        if not len(jumps):
            break
    # A steep start or end, as that of sqrt(t), is on every grid already.
    first, last = curve.regular[[NEIGHBOURS // 2, -1 - NEIGHBOURS // 2]]
    is_inside = (ramps[:, 0] > first) & (ramps[:, 0] < last)
    return dates, ramps[is_inside]


def _close_in(
    curve: _Curve, places: np.ndarray, usual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Follow the largest rise beyond the usual slope into ever shorter parts of each interval.

    That of a jump stays down to neighbouring floats. That of a ramp shrinks once the part is
    shorter than the ramp.
    """
    left, right = curve.times[places], curve.times[places + 1]
    at_left, at_right = curve.values[places], curve.values[places + 1]
    whole = np.abs(at_right - at_left - usual * (right - left))
    widths, rise = right - left, whole.copy()
    while (active := np.flatnonzero((left < before(right)) & (rise > whole / 4))).size:
        times = curve.series.cut(left[active], right[active])
        values = np.column_stack([at_left[active], curve(times[:, 1:-1]), at_right[active]])
        rises = np.abs(np.diff(values) - usual[active, None] * np.diff(times))
        rows, best = np.arange(len(active)), rises.argmax(1)
        left[active], right[active] = times[rows, best], times[rows, best + 1]
        at_left[active], at_right[active] = values[rows, best], values[rows, best + 1]
        rise[active] = rises[rows, best]
    is_jump = rise > whole / 4
    ramps = np.column_stack([right, np.fmin(widths, (right - left) * whole / rise)])
    return right[is_jump], ramps[~is_jump]


def _wide_ramps(curve: _Curve, known: np.ndarray) -> np.ndarray:
    """A ramp or pulse that spans some samples stands out once enough of them are skipped."""
    values = curve.values[np.searchsorted(curve.times, curve.regular)]
    ramps: list[tuple[float, float]] = []
    taken, stride = known.tolist(), 2
    while curve.cells // stride >= FEWEST_CELLS:
        times = curve.regular[::stride]
        for place in _isolated(times, values[::stride]):
            centre, width = times[place : place + 2].mean(), times[place + 1] - times[place]
            if not (np.abs(np.array(taken) - centre) < COVERED * width).any():
                ramps.append((centre, width))
                taken.append(centre)
        stride *= 2
    return np.array(ramps).reshape(-1, 2)


def _isolated(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The inner intervals that stand out from their neighbours, and from the whole curve too."""
    places, _ = _standing_out(times, values, "edge")
    places = places[(places > 0) & (places < len(times) - 2)]
    # Among the samples of a skipped cycle, some stand out from their neighbours by chance.
    bends = np.abs(np.diff(values, 2))
    places = places[np.maximum(bends[places - 1], bends[places]) > STANDS_OUT * np.median(bends)]
    return places if len(places) <= min(MOST_RAMPS, len(times) / ISOLATED) else places[:0]


def _least_steps(curve: _Curve, dates: np.ndarray) -> int:
    """Join the curve's values on a grid by straight lines, and again with each step cut in four.

    Once the grid resolves the curve, that divides the lines' mean error by 16. Until then the error
    stays level, however small the feature is beside the rest.
    """
    times, values, shares = curve.times, curve.values, curve.shares()
    dates = dates[(dates > times[0]) & (dates < times[-1])]
    dated = np.concatenate([dates, before(dates)])

    def error(grid: np.ndarray) -> float:
        nodes = times.searchsorted(grid).clip(max=len(times) - 1)
        return float(shares @ np.abs(values - np.interp(times, times[nodes], values[nodes])))

    finest = error(np.union1d(curve.regular[::2], dated))
    is_rounding = finest < SMALLEST_JUMP
    negligible = max(SMALLEST_VARIATION, 4 * finest if is_rounding else 0.0)
    variation, least, steps = shares @ np.abs(values - shares @ values), 1, 1
    while 8 * steps <= curve.cells:
        grid = np.union1d(curve.regular[:: curve.cells // steps], dated)
        if (coarse := error(grid)) <= negligible:
            break
        if steps < FEWEST_CELLS and coarse > variation / 8:
            least = max(least, 2 * steps)
        if error(_refined(grid, 2)) > max(coarse * 3 / 4, negligible):
            least = max(least, 4 * steps)
        if error(_refined(grid, 4)) > max(coarse / 2, negligible):
            least = 16 * steps  # the finer grid had at most one point to a cycle
        steps *= 2
    return least


def _refined(grid: np.ndarray, parts: int) -> np.ndarray:
    places = np.arange(parts * (len(grid) - 1) + 1) / parts
    return np.interp(places, np.arange(len(grid)), grid)
