"""sdeint's solvers and area samplers. Its orders are those that its documentation states."""

import contextlib
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sdeint
import torch
from torch import Tensor

from kolmoverify.auditing import Sampler, sampler
from kolmoverify.auditing.exact.windows import LONG, SHORT, SINGLE
from kolmoverify.fusion import KINDS, LANES, Unsupported, kernel_for, trace
from kolmoverify.fusion.program import Call, Cells, Load, Program, Save, Scalar, bits_of
from kolmoverify.noise import Noise
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.schemes.milstein import iterated_integrals
from kolmoverify.sde import SDE
from kolmoverify.simulation import scalar

SOLVED_STEPS = {*SINGLE.ends, *SHORT.ends, *LONG.ends}  # those that the order conditions read
# Its default of 1e-4 stops after one Newton step once h is small, which blurs the terms read there.
ROOT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _Record:
    """The start of the paths, and their inputs so far."""

    t0: float
    x0: np.ndarray
    dW: list[np.ndarray]
    J: list[np.ndarray]


class _Paths:
    """One number for every path. sdeint takes one path per call, but it computes on arrays of any
    objects, so arrays of these take all paths through its code at once."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    def _combine(self, operation: Callable[[Any, Any], Tensor], other: Any) -> "_Paths":
        return _Paths(
            operation(self.values, other.values if isinstance(other, _Paths) else float(other))
        )

    __add__ = __radd__ = functools.partialmethod(_combine, operator.add)
    __mul__ = __rmul__ = functools.partialmethod(_combine, operator.mul)
    __sub__ = functools.partialmethod(_combine, operator.sub)
    __truediv__ = functools.partialmethod(_combine, operator.truediv)


def _objects(tensor: Tensor) -> np.ndarray:
    entries = [_Paths(column) for column in tensor.flatten(1).unbind(1)]
    return np.array(entries, object).reshape(tensor.shape[1:])


def _tensor(objects: np.ndarray) -> Tensor:
    return torch.stack([entry.values for entry in objects], dim=1)


def _integrals(noise: Noise, h: Tensor, calculus: str) -> Tensor:
    return iterated_integrals(noise, h if calculus == "ito" else 0 * h)


def _one_step(function: str, calculus: str, strong: float, name: str) -> Scheme:
    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise) -> Tensor:
        given = {"dW": _objects(noise.dW)[None]}
        if strong == 1:
            given["I" if calculus == "ito" else "J"] = _objects(_integrals(noise, h, calculus))[
                None
            ]
        path = getattr(sdeint, function)(
            lambda y, time: _objects(sde.drift(scalar(time, x.device), _tensor(y))),
            lambda y, time: _objects(sde.diffusion(scalar(time, x.device), _tensor(y))),
            _objects(x),
            np.array([float(t), float(t + h)]),
            **given,
        )
        return _tensor(path[-1])

    return scheme(
        step, strong=strong, calculus=calculus, needs=("A",) if strong == 1 else (), name=name
    )


def _at_one_point(
    coefficient: Callable[[Tensor, Tensor], Tensor], x: Tensor
) -> Callable[[np.ndarray, float], np.ndarray]:
    """A coefficient as sdeint calls it, compiled if possible: it is called a million times."""

    def eagerly(y: np.ndarray, t: float) -> np.ndarray:
        return coefficient(scalar(t, x.device), x.new_tensor(y)[None])[0].numpy(force=True)

    points = x[:1].detach().repeat(LANES, 1)
    like = coefficient(scalar(0.0, x.device), points).detach()
    # The kernel's tables have a row for each entry, and a column for each of its paths.
    value, state = (each.movedim(0, -1).contiguous().numpy(force=True) for each in (like, points))
    value_cells, state_cells = (
        Cells(area, KINDS[x.dtype], table.size // LANES)
        for area, table in enumerate((value, state))
    )
    value_address, state_address, time = map(Scalar.argument, range(3))
    statements = (
        Load(state_cells, state_address),
        Call(0, (value_cells, state_cells), (time,)),
        Save(value_cells, value_address),
    )
    try:
        routine = trace(
            lambda clock, buffers: [coefficient(clock[0], buffers[1])], [0.0], [like, points]
        )
        program = Program(statements, (value_cells, state_cells), 3)
        kernel = kernel_for(program, [routine], Runtime.of())
    except Unsupported:
        return eagerly
    addresses = value.ctypes.data, state.ctypes.data

    # Its root finder asks for some points twice, and paths are solved again as they grow.
    @functools.lru_cache(maxsize=2**16)
    def compiled(t: float, *y: float) -> np.ndarray:
        state[:, 0] = y
        kernel(LANES, (*addresses, bits_of(t)), 1)
        return value[..., 0].copy()

    return lambda y, t: compiled(t, *y.tolist())


def _two_step(name: str) -> Scheme:
    """It can be neither stepped nor batched. So the noise is kept, and each path is solved from
    its start. Only the SOLVED_STEPS and the last step give meaningful states."""

    @functools.lru_cache(maxsize=1)
    def coefficients(sde: SDE, dtype: torch.dtype, device: torch.device) -> list[Any]:
        x = torch.ones(1, sde.dim, dtype=dtype, device=device)
        return [_at_one_point(coefficient, x) for coefficient in (sde.drift, sde.diffusion)]

    def init(sde: SDE, t: Tensor, x: Tensor) -> _Record:
        return _Record(float(t), x.numpy(force=True), [], [])

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, record: _Record) -> Any:
        record.dW.append(noise.dW.numpy(force=True).copy())
        record.J.append(_integrals(noise, h, "stratonovich").numpy(force=True))
        is_last = t + 1.5 * h > sde.structure.horizon
        if len(record.dW) not in SOLVED_STEPS and not is_last:
            return x, record
        times = record.t0 + float(h) * np.arange(len(record.dW) + 1)
        dW, J = np.stack(record.dW, axis=1), np.stack(record.J, axis=1)
        drift, diffusion = coefficients(sde, x.dtype, x.device)
        ends = np.full(x.shape, np.nan)
        for path, y0 in enumerate(record.x0):
            # Where its solver gives up, the path counts as blown up.
            with contextlib.suppress(RuntimeError):
                states = sdeint.stratKP2iS(
                    drift, diffusion, y0, times, dW=dW[path], J=J[path], rtol=ROOT_TOLERANCE
                )
                ends[path] = states[-1]
        return torch.from_numpy(ends).to(x), record

    declared = scheme(
        step,
        strong=1.0,
        calculus="stratonovich",
        needs=("A",),
        init=init,
        name=name,
    )
    return replace(declared, path_by_path=True)


def _areas(function: str, name: str) -> Sampler:
    def start(times: np.ndarray, paths: int, m: int, seed: int) -> Any:
        generator = np.random.default_rng(seed)

        def path(s: float, t: float) -> dict[str, np.ndarray]:
            dW = sdeint.deltaW(paths, m, t - s, generator)
            integrals = getattr(sdeint, function)(dW, t - s, generator=generator)[1]
            return {"dW": dW, "A": (integrals - integrals.swapaxes(1, 2)) / 2}

        return path

    return sampler(start, provides=("A",), joins=False, name=name)


CATALOGUE = {
    "itoEuler": functools.partial(_one_step, "itoEuler", "ito", 0.5),
    "stratHeun": functools.partial(_one_step, "stratHeun", "stratonovich", 0.5),
    "itoSRI2": functools.partial(_one_step, "itoSRI2", "ito", 1.0),
    "stratSRS2": functools.partial(_one_step, "stratSRS2", "stratonovich", 1.0),
    "stratKP2iS": _two_step,
    **{
        function: functools.partial(_areas, function)
        for function in ("Ikpw", "Jkpw", "Iwik", "Jwik")
    },
}
