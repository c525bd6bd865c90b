"""Check an equation at its starting point, and find its noise class where paths go."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.sde.equation import SDE
from kolmoverify.sde.structure import Structure, containing

PILOT_STEPS = 8
PILOT_PATHS = 256
PILOT_ENTRIES = 2**17  # of the diffusion, over all pilot paths
# Wider than real paths, so that the rare ones stay within the probed region too.
PILOT_SPREAD = 2.0
ROUNDINGS = 1000  # by which two values may differ and count as equal


def prepare(sde: SDE, x0: Tensor, t0: float, T: float) -> SDE:
    """The equation with its structure attached, for starting points x0 of shape (n, d)."""
    # A count of paths unlike d and m shows up a result that only broadcasts.
    example = spread_rows(x0, 5 if sde.dim == 3 else 3)
    given = _check_coefficients(sde, torch.tensor(t0, dtype=torch.float64), example)
    m = given.shape[-1]
    sde = sde.with_structure(Structure(m), x0)
    paths = max(4, min(PILOT_PATHS, PILOT_ENTRIES // given[0].numel()))
    structure = _probe(sde, spread_rows(x0, paths), t0, T)
    if sde.stated_noise:
        if sde.stated_noise not in structure.classes and structure.differentiable:
            raise InputError(
                f"noise={sde.stated_noise!r}, but where paths go the diffusion is only "
                f"{structure.narrowest}: pass noise={structure.narrowest!r}, or leave it out."
            )
        stated = containing(sde.stated_noise) | ({"scalar"} & structure.classes)
        entrywise = structure.entrywise and sde.stated_noise != "general"
        structure = replace(structure, classes=stated, entrywise=entrywise)
    return sde.with_structure(replace(structure, dates=sde.stated_dates), x0)


def spread_rows(x: Tensor, count: int) -> Tensor:
    """`count` rows taken evenly from x, repeating them if there are fewer."""
    return x[torch.arange(count, device=x.device) * len(x) // count]


def _check_coefficients(sde: SDE, t: Tensor, x: Tensor) -> Tensor:
    def call(name: str, coefficient: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        argument = x.clone()
        with arguments.hint_at_constants():
            value = coefficient(t, argument)
        if not torch.equal(argument, x):
            raise InputError(f"{name} changed x in place: build a new tensor instead.")
        is_matrix = name == "diffusion" and getattr(value, "ndim", 0) == 3
        shape = (*x.shape, max(1, value.shape[2])) if is_matrix else tuple(x.shape)
        meaning = "(paths, d)" if name == "drift" else "(paths, d) or (paths, d, m)"
        arguments.returned(name, value, shape, meaning, x)
        finite = value.isfinite().flatten(1).all(1)
        if not finite.all():
            raise InputError(
                f"{name} is not finite at the start, t={t:g} and x={x[~finite][0].tolist()}: "
                f"start inside its domain, or guard the {name} there."
            )
        return value

    call("drift", sde.given_drift)
    given = call("diffusion", sde.given_diffusion)
    if sde.mixing is not None and len(sde.mixing) != given.shape[-1]:
        raise InputError(
            f"correlation is {len(sde.mixing)} x {len(sde.mixing)}, but the diffusion has "
            f"{given.shape[-1]} Brownian motions: give it one row and column for each."
        )
    return given


def _pilot(
    sde: SDE, x: Tensor, t0: float, T: float, normal: Callable[..., Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Rough paths with a tamed drift. They stay where the coefficients are finite."""
    h = (T - t0) / PILOT_STEPS
    last_good = x
    for t in t0 + h * torch.arange(PILOT_STEPS + 1, dtype=torch.float64):
        dW = normal(len(x), sde.structure.noise_dim) * (PILOT_SPREAD * h**0.5)
        move, shake = (sde.given_drift(t, x) * h).detach(), sde.diffuse(t, x, dW).detach()
        good = (move + shake).isfinite().all(1, keepdim=True)
        last_good = torch.where(good, x, last_good)
        if t > t0:
            yield t, last_good
        x = torch.where(good, x + move / (1 + move.abs() / (1 + x.abs())) + shake, last_good)


def _probe(sde: SDE, x0: Tensor, t0: float, T: float) -> Structure:
    generator = torch.Generator().manual_seed(0)
    tolerance = ROUNDINGS * torch.finfo(x0.dtype).eps
    m = sde.structure.noise_dim

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(x0)

    def close(left: Tensor, right: Tensor, floor: Tensor | float = 0.0) -> bool:
        """Entry by entry, since coordinates may differ in scale. NaN is no evidence."""
        size = (left.abs() + right.abs() + floor).nan_to_num(posinf=0.0)
        return not ((left - right).abs() > tolerance * (size + size.median(0).values)).any()

    def is_additive(t: Tensor, x: Tensor) -> bool:
        given = sde.given_diffusion(t, x)
        return close(given, sde.given_diffusion(t, x0)) and close(given, given[:1])

    def is_entrywise(t: Tensor, x: Tensor) -> bool:
        """Whether the diffusion is diagonal, and entry i ignores the other coordinates."""
        kept = normal(*x.shape) > 0
        here, mixed = sde.given_diffusion(t, x), sde.given_diffusion(t, x.where(kept, x.roll(1, 0)))
        if here.ndim == 3:
            if not close(here, torch.diag_embed(here.diagonal(0, 1, 2))):
                return False
            here, mixed = here.diagonal(0, 1, 2), mixed.diagonal(0, 1, 2)
        return close(here, mixed.where(kept, here))

    def commutes(t: Tensor, x: Tensor) -> bool:
        u, v = normal(len(x), m), normal(len(x), m)
        # Where terms cancel, both sides are only rounding, which is small beside the diffusion.
        shake = sde.diffuse(t, x, u).abs() / (T - t0) ** 0.5
        floor = shake + shake.amax(1, keepdim=True) / ROUNDINGS
        return close(sde.diffuse_twice(t, x, u, v), sde.diffuse_twice(t, x, v, u), floor)

    visited = list(_pilot(sde, x0, t0, T, normal))

    def everywhere(test: Callable[[Tensor, Tensor], bool]) -> bool:
        return all(test(t, x) for t, x in visited)

    additive = everywhere(is_additive)
    differentiable = additive or _autograd_follows(sde, *visited[0])
    separate = m == sde.dim and everywhere(is_entrywise)
    uncorrelated = sde.mixing is None or torch.equal(sde.mixing, torch.eye(m).to(x0))
    commutative = additive or separate or m == 1 or (differentiable and everywhere(commutes))
    found = {
        "additive": additive,
        "scalar": m == 1,
        "diagonal": separate and uncorrelated,
        "commutative": commutative,
        "general": True,
    }
    classes = frozenset(name for name, belongs in found.items() if belongs)
    entrywise = separate and sde.given_diffusion(*visited[0]).ndim == 2
    return Structure(m, classes, entrywise, differentiable, T)


def _autograd_follows(sde: SDE, t: Tensor, x: Tensor) -> bool:
    with torch.enable_grad():
        try:
            return sde.given_diffusion(t, x.detach().requires_grad_()).requires_grad
        except RuntimeError:  # as from x.numpy()
            return False
