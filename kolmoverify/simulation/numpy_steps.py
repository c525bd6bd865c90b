"""Let a scheme that is written in NumPy run in the torch loop."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.noise import INPUTS, Increments, Noise
from kolmoverify.schemes import Scheme
from kolmoverify.sde import SDE


def _to_numpy(tensor: Tensor) -> np.ndarray:
    is_plain = tensor.is_cpu and not tensor.requires_grad
    return tensor.numpy(force=not is_plain)  # forcing takes longer than a small operation


def _to_tensor(array: Any, like: Tensor) -> Tensor:
    """Through NumPy, whose calls take a fraction of the time of torch's."""
    kind = np.float64 if like.dtype == torch.float64 else np.float32
    tensor = torch.from_numpy(np.array(array, kind, order="C"))
    return tensor if like.is_cpu else tensor.to(like.device)


class NumpySDE:
    """The methods of an `SDE`, taking and returning NumPy arrays."""

    def __init__(self, sde: SDE, like: Tensor) -> None:
        self._sde, self._like = sde, like
        self.dim = sde.dim
        # A step reads the coefficients at the same few times.
        self._time = functools.lru_cache(maxsize=4)(self._as_time)

    def _as_time(self, t: float) -> Tensor:
        time = torch.from_numpy(np.array(t))
        return time if self._like.is_cpu else time.to(self._like.device)

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        method = getattr(self._sde, name)

        def on_arrays(t: float, *arrays: np.ndarray) -> np.ndarray:
            tensors = [_to_tensor(array, self._like) for array in arrays]
            return _to_numpy(method(self._time(float(t)), *tensors))

        setattr(self, name, on_arrays)
        return on_arrays


def advance_on_arrays(
    scheme: Scheme,
    sde: SDE,
    clock: Tensor,
    x: Tensor,
    state: Any,
    increments: Increments,
    is_kept: np.ndarray,
) -> tuple[Tensor, Any, Tensor]:
    """The last x and state, and x after each step that is kept. `clock` has the steps' t and h.

    A whole chunk is converted at once, since converting takes longer than a small step.
    """
    on_arrays, moved, kept = NumpySDE(sde, x), _to_numpy(x), []
    inputs = {}
    for name, held in increments.items():
        sizes = clock[1].to(held).view(-1, *[1] * (held.ndim - 1))
        inputs[name] = _to_numpy(INPUTS[name].as_seen(held, sizes).contiguous())
    with np.errstate(all="ignore"):
        for k, (t, h) in enumerate(clock.T.tolist()):
            drawn = Noise(**{name: value[k] for name, value in inputs.items()})
            if scheme.init is None:
                moved = scheme.step(on_arrays, t, moved, h, drawn)
            else:
                moved, state = scheme.step(on_arrays, t, moved, h, drawn, state)
            moved = np.asarray(moved, inputs["dW"].dtype)
            if is_kept[k]:
                kept.append(moved.copy())
    states = torch.from_numpy(np.stack([*kept, moved])).to(x.device)
    return states[-1], state, states[:-1]


def on_tensors(scheme: Scheme) -> Scheme:
    """The same scheme, taking and returning tensors. Its state stays as it is."""

    def step(sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, *state: Any) -> Any:
        arrays = Noise(**{name: _to_numpy(value) for name, value in vars(noise).items()})
        with np.errstate(all="ignore"):  # blow-ups are counted at the end
            result = scheme(NumpySDE(sde, x), float(t), _to_numpy(x), float(h), arrays, *state)
        moved, *rest = result if isinstance(result, tuple) else (result,)
        if not isinstance(moved, np.ndarray):
            raise InputError(
                f"{scheme.name} returned a {type(moved).__name__}: with array='numpy', return a "
                "NumPy array of shape (paths, d)."
            )
        tensor = _to_tensor(moved, x)
        return (tensor, *rest) if rest else tensor

    def init(sde: SDE, t: Tensor, x: Tensor) -> Any:
        assert scheme.init is not None
        return scheme.init(NumpySDE(sde, x), float(t), _to_numpy(x))

    return replace(scheme, step=step, init=scheme.init and init, array="torch")
