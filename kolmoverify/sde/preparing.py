"""Check an equation for one job, and find its structure. What takes time is found on demand."""

import sys
from functools import cached_property, partial

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.sde.checking import checked, examined
from kolmoverify.sde.dependence import Dependence
from kolmoverify.sde.equation import SDE, Coefficient
from kolmoverify.sde.probing import Probe, probed_times, starts
from kolmoverify.sde.states import scattered, spread_rows, time_like
from kolmoverify.sde.structure import Structure, containing, narrowest
from kolmoverify.sde.timing import CELLS, Timing, scan_time

QUICK_CELLS = 2**10
CLOCK_DIGITS = 0.6  # the share of its digits that a sum of many steps is trusted to keep
TIME_ROUNDINGS = 8  # a grid takes a date within 4 for one of its points, and t + h rounds too


def prepare(sde: SDE, x0: Tensor, t0: float, T: float) -> SDE:
    """The equation with its structure attached, for starting points x0 of shape (n, d)."""
    return sde.with_structure(FoundStructure(sde, x0, t0, T), x0)


class FoundStructure(Structure):
    def __init__(self, sde: SDE, x0: Tensor, t0: float, T: float) -> None:
        self._sde, self._x0, self._t0, self.horizon = sde, x0, t0, T
        self.time_rounding = TIME_ROUNDINGS * sys.float_info.epsilon * max(abs(t0), abs(T))
        # A count of paths unlike d and m shows up a result that only broadcasts.
        self._example = spread_rows(x0, 5 if sde.dim == 3 else 3).detach()
        rates, drift = checked("drift", sde.given_drift, t0, self._example)
        given, diffusion = checked("diffusion", sde.given_diffusion, t0, self._example)
        self._shape, self.noise_dim = given.shape[1:], given.shape[-1]
        if sde.mixing is not None and len(sde.mixing) != self.noise_dim:
            raise InputError(
                f"correlation is {len(sde.mixing)} x {len(sde.mixing)}, but the diffusion has "
                f"{self.noise_dim} Brownian motions: give it one row and column for each."
            )
        self._clocks = _clocks(x0, rates[0], drift, given[0], diffusion)
        self._learn_of_time(drift, diffusion)
        self._learn_of_noise(diffusion)
        if drift.branches_on_time:
            self._branches("drift", sde.given_drift)
        if diffusion.branches_on_time:
            branches = self._branches("diffusion", sde.given_diffusion)
            self.hides_slopes |= any(branch.hides_slopes for branch in branches)
        if sde.stated_noise:
            self._take_the_word(sde.stated_noise)

    def _learn_of_time(self, drift: Dependence, diffusion: Dependence) -> None:
        self.reads_time = drift.reads_time or diffusion.reads_time
        self.diffusion_reads_time = diffusion.reads_time
        self._reads_time_in_python = drift.branches_on_time or diffusion.branches_on_time
        pairs = [(self._sde.given_drift, drift), (self._sde.given_diffusion, diffusion)]
        self._varying = [
            coefficient
            for coefficient, reads in pairs
            if reads.reads_time or (self._clocks is not None and not reads.is_additive)
        ]

    def _learn_of_noise(self, diffusion: Dependence) -> None:
        self.lipschitz, self.hides_slopes = diffusion.is_lipschitz, diffusion.hides_slopes
        self._is_traced, self._is_vector = diffusion.is_whole, len(self._shape) == 1
        self.additive = diffusion.is_additive
        self.entrywise = diffusion.is_entrywise and self._is_vector
        self.certain = self._classes_of(diffusion.is_additive, diffusion.is_entrywise)

    def _branches(self, name: str, coefficient: Coefficient) -> list[Dependence]:
        """Examine the code that runs at later times."""
        times = probed_times(self._t0, self.horizon, 1, self.quick_dates)[1:]
        x = self._example
        return [examined(name, coefficient, time_like(x, t), x) for t in times]

    def _take_the_word(self, stated: str) -> None:
        if (
            stated not in self.certain
            and stated not in self._probed_classes
            and self.differentiable
        ):
            found = narrowest(self._probed_classes)
            raise InputError(
                f"noise={stated!r}, but where paths go the diffusion is only {found}: pass "
                f"noise={found!r}, or leave it out."
            )
        self.certain = containing(stated) | ({"scalar"} & self.certain)
        if not self._is_traced:
            self.additive = stated == "additive"
            self.entrywise = stated == "diagonal" and self._is_vector

    def _classes_of(self, additive: bool, entrywise: bool) -> frozenset[str]:
        mixing, scalar = self._sde.mixing, self.noise_dim == 1
        independent = mixing is None or int(mixing.count_nonzero()) == len(mixing)
        belongs = {
            "additive": additive,
            "scalar": scalar,
            "diagonal": entrywise and independent,
            "commutative": additive or entrywise or scalar,
            "general": True,
        }
        return frozenset(name for name in belongs if belongs[name])

    @cached_property
    def classes(self) -> frozenset[str]:
        if self._sde.stated_noise:
            return self.certain
        if self._is_traced:
            # The trace has refuted the narrower classes, but cannot see terms cancel.
            commutes = "commutative" in self.certain or self._commutes
            return self.certain | {"commutative"} if commutes else self.certain
        return self._probed_classes

    @cached_property
    def seems_entrywise(self) -> bool:
        if self._is_traced or self.entrywise:
            return self.entrywise
        return self._is_vector and self._probe.is_entrywise()

    @cached_property
    def differentiable(self) -> bool:
        return not self.hides_slopes or self._probe.autograd_follows()

    @cached_property
    def timing(self) -> Timing:
        return self._scanned(CELLS)

    @cached_property
    def quick_dates(self) -> tuple[float, ...]:
        return self._scanned(QUICK_CELLS).dates

    @property
    def may_jump(self) -> bool:
        # The quick scan can miss a jump only where it cannot watch the comparisons with t.
        return self._reads_time_in_python or (self.reads_time and bool(self.quick_dates))

    def _scanned(self, cells: int) -> Timing:
        t0, T = self._t0, self.horizon
        timing = Timing(tuple(sorted({t for t in self._sde.stated_dates if t0 < t < T})))
        for coefficient in self._varying:
            states = torch.cat([self._example[:1], scattered(self._example)[-2:]])
            if self._clocks is not None:
                states = torch.where(self._clocks != 0, states[0], states)
                coefficient = partial(self._with_running, self._clocks, coefficient)
            timing |= scan_time(coefficient, states, t0, T, cells)
        return timing

    def _with_running(
        self, clocks: Tensor, coefficient: Coefficient, t: Tensor, x: Tensor
    ) -> Tensor:
        # A path's clock is a sum of rounded steps. These lag, so that it has surely passed a date.
        largest = x.abs() + clocks.abs() * (self.horizon - self._t0)
        lag = clocks.sign() * largest * torch.finfo(x.dtype).eps ** CLOCK_DIGITS
        return coefficient(t, x - lag + clocks * (t - self._t0))

    @cached_property
    def _probed_classes(self) -> frozenset[str]:
        classes = self._classes_of(self._probe.is_additive(), self._probe.is_entrywise())
        return classes | {"commutative"} if "commutative" in classes or self._commutes else classes

    @cached_property
    def _commutes(self) -> bool:
        return self.differentiable and self._probe.commutes()

    @cached_property
    def _probe(self) -> Probe:
        unknown = Structure()
        unknown.noise_dim, unknown.hides_slopes = self.noise_dim, self.hides_slopes
        sde, x0 = self._sde.with_structure(unknown, self._x0), self._x0.detach()
        return Probe(sde, starts(x0, self._shape.numel()), self._t0, self.horizon, self.quick_dates)


def _clocks(
    x0: Tensor, rates: Tensor, drift: Dependence, given: Tensor, diffusion: Dependence
) -> Tensor | None:
    """The rates of the coordinates that only tell the time, and 0 for the others, if there are any.

    Such a coordinate has one start, a constant drift and no noise.
    """
    if not drift.constant.any() or not diffusion.constant.any():
        return None
    is_silent = diffusion.constant & (given.numpy(force=True) == 0)
    is_clock = drift.constant & is_silent.reshape(len(rates), -1).all(1)
    is_clock &= (x0 == x0[0]).all(0).numpy(force=True)
    clocks = rates.detach() * torch.from_numpy(is_clock).to(rates)
    return clocks if clocks.any() else None
