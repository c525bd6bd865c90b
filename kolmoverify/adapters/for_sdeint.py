"""sdeint's solvers and area samplers. Its orders are those that its documentation states."""

import contextlib
import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import sdeint
import torch
from torch import Tensor

from kolmoverify.auditing import Sampler, sampler
from kolmoverify.fusion import LANES, Unsupported, fuse
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.schemes.milstein import iterated_integrals
from kolmoverify.sde import SDE
from kolmoverify.simulation import scalar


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
            lambda y, time: _objects(sde.drift(scalar(time), _tensor(y))),
            lambda y, time: _objects(sde.diffusion(scalar(time), _tensor(y))),
            _objects(x),
            np.array([float(t), float(t + h)]),
            **given,
        )
        return _tensor(path[-1])

    return scheme(step, strong=strong, calculus=calculus, needs=("A",) * (strong == 1), name=name)


def _at_one_point(
    coefficient: Callable[[Tensor, Tensor], Tensor], x: Tensor
) -> Callable[..., np.ndarray]:
    """A coefficient as sdeint calls it, compiled if possible: it is called a million times."""
    point = x[:1].repeat(LANES, 1)
    like = coefficient(scalar(0.0), point)
    try:
        kernel = fuse(
            lambda t, h, carry, inputs: [coefficient(t, inputs[0])], 0.0, 1.0, [like], [point]
        )
    except Unsupported:
        return lambda y, t: coefficient(scalar(t), torch.tensor(y)[None])[0].numpy()
    state, value = point.T.contiguous()[None], like.movedim(0, -1).contiguous()[None]
    state_array, value_array = state.numpy(), value.numpy()

    def evaluate(y: np.ndarray, t: float) -> np.ndarray:
        state_array[0, :, 0] = y
        kernel.launcher([value, state, value], (0, float(t), 1.0), 1, LANES)
        return value_array[0, ..., 0].copy()

    return evaluate


def _two_step(name: str) -> Scheme:
    """It can be neither stepped nor batched. So the noise is kept until the last step, and each
    path is solved then: only end points are meaningful."""

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, kept: list[Any]) -> Any:
        kept.append((float(t), noise.dW, _integrals(noise, h, "stratonovich")))
        if t + 1.5 * h < sde.structure.horizon:
            return x, kept
        times = np.linspace(kept[0][0], float(t + h), len(kept) + 1)
        dW, J = (torch.stack([step[part] for step in kept], dim=1).numpy() for part in (1, 2))
        drift, diffusion = _at_one_point(sde.drift, x), _at_one_point(sde.diffusion, x)
        ends = np.full(x.shape, np.nan)
        for path, y0 in enumerate(x.numpy()):
            # Where its solver gives up, the path counts as blown up.
            with contextlib.suppress(RuntimeError):
                ends[path] = sdeint.stratKP2iS(drift, diffusion, y0, times, dW=dW[path], J=J[path])[
                    -1
                ]
        return torch.from_numpy(ends), kept

    declared = scheme(
        step,
        strong=1.0,
        calculus="stratonovich",
        needs=("A",),
        init=lambda sde, t, x: [],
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
