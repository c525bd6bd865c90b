"""Check an equation for one job, and find its structure. What takes time is found on demand."""

from functools import cached_property

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.sde.checking import checked
from kolmoverify.sde.equation import SDE
from kolmoverify.sde.probing import Probe, starts
from kolmoverify.sde.states import scattered, spread_rows
from kolmoverify.sde.structure import Structure, containing, narrowest
from kolmoverify.sde.timing import CELLS, Timing, scan_time

QUICK_CELLS = 2**10


def prepare(sde: SDE, x0: Tensor, t0: float, T: float) -> SDE:
    """The equation with its structure attached, for starting points x0 of shape (n, d)."""
    return sde.with_structure(FoundStructure(sde, x0, t0, T), x0)


class FoundStructure(Structure):
    def __init__(self, sde: SDE, x0: Tensor, t0: float, T: float) -> None:
        # A count of paths unlike d and m shows up a result that only broadcasts.
        self._example = spread_rows(x0, 5 if sde.dim == 3 else 3).detach()
        _, drift = checked("drift", sde.given_drift, t0, self._example)
        given, diffusion = checked("diffusion", sde.given_diffusion, t0, self._example)
        self._sde, self._x0, self._t0, self._shape = sde, x0, t0, given.shape[1:]
        self.noise_dim, self.horizon = given.shape[-1], T
        if sde.mixing is not None and len(sde.mixing) != self.noise_dim:
            raise InputError(
                f"correlation is {len(sde.mixing)} x {len(sde.mixing)}, but the diffusion has "
                f"{self.noise_dim} Brownian motions: give it one row and column for each."
            )
        coefficients = [(sde.given_drift, drift), (sde.given_diffusion, diffusion)]
        self._reading_time = [function for function, reads in coefficients if reads.reads_time]
        self.reads_time, self.diffusion_reads_time = bool(self._reading_time), diffusion.reads_time
        self.lipschitz, self.hides_slopes = diffusion.is_lipschitz, diffusion.hides_slopes
        self._is_traced, self._is_vector = diffusion.is_whole, given.ndim == 2
        self.additive = diffusion.is_additive
        self.entrywise = diffusion.is_entrywise and self._is_vector
        self.certain = self._classes_of(diffusion.is_additive, diffusion.is_entrywise)
        if sde.stated_noise:
            self._take_the_word(sde.stated_noise)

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

    def _scanned(self, cells: int) -> Timing:
        t0, T = self._t0, self.horizon
        timing = Timing(tuple(sorted({t for t in self._sde.stated_dates if t0 < t < T})))
        for function in self._reading_time:
            states = torch.cat([self._example[:1], scattered(self._example)[-2:]])
            timing |= scan_time(function, states, t0, T, cells)
        return timing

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
