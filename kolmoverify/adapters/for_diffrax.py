"""diffrax's solvers and paths. A solver runs in JAX, and calls back for our coefficients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch import Tensor

from kolmoverify.auditing import Sampler, sampler
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.sde import SDE, linearize
from kolmoverify.simulation import scalar

# JAX takes a second to compile a step for each shape, so states and noises are padded with zeros
# to a few sizes.
BATCH_SIZES = (128, 1024, 4096)
LEAST_WIDTH = 4

# The code states one order. The docstrings add the noise class, and orders for narrower classes.
_BY_CLASS = {"additive": 1.5, "commutative": 1.0, "general": 0.5}
DOCUMENTED: dict[str, dict[str, Any]] = {
    **{
        name: {} for name in ("Euler", "EulerHeun", "Heun", "Midpoint", "Ralston", "ReversibleHeun")
    },
    **{name: {"noise": "commutative"} for name in ("ItoMilstein", "StratonovichMilstein")},
    **{name: {"noise": "additive"} for name in ("SEA", "SRA1", "ShARK")},
    **{name: {"strong": _BY_CLASS} for name in ("GeneralShARK", "SPaRK")},
    "SlowRK": {"strong": {"commutative": 1.5, "general": 0.5}},
}


class _GivenNoise(diffrax.AbstractBrownianPath):
    dW: Any
    H: Any
    levy_area, t0, t1 = diffrax.SpaceTimeLevyArea, -np.inf, np.inf

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True, use_levy: bool = False) -> Any:
        return diffrax.SpaceTimeLevyArea(dt=t1 - t0, W=self.dW, H=self.H) if use_levy else self.dW


def _padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class _Solver:
    """It keeps the equation of the call in progress, so that one compiled step serves them all."""

    _sde: SDE
    _batch: Tensor
    """Only its shape, dtype and device matter."""

    def __init__(self, solver: Any) -> None:
        self.solver = solver
        self._step = jax.jit(jax.vmap(self._one_path, (None, None, 0, 0, 0, 0)))

    def _call_back(
        self, function: Callable[..., Tensor], shape: tuple[int, ...], t: Any, *states: Any
    ) -> Any:
        """One call serves all the paths under `vmap`. It gets plain buffers, since making JAX
        arrays inside a callback can deadlock JAX's own threads."""

        def on_buffers(context: Any, result: Any, times: Any, *buffers: Any) -> None:
            paths, d = self._batch.shape
            # Under a Jacobian, each path has several rows.
            times = np.asarray(times)[:paths].ravel()
            arrays = [np.asarray(each)[:paths, ..., :d].reshape(-1, d) for each in buffers]
            values = np.asarray(result).reshape(-1, *shape)
            values.fill(0.0)
            for time in np.unique(times):
                rows = np.flatnonzero(times == time)
                given = [torch.from_numpy(array[rows]).to(self._batch) for array in arrays]
                value = function(scalar(float(time), self._batch.device), *given)
                unpadded = values[tuple(map(slice, (len(values), *value.shape[1:])))]
                unpadded[rows] = value.numpy(force=True)

        result = jax.ShapeDtypeStruct(shape, states[0].dtype)
        return buffer_callback(on_buffers, result, vmap_method="broadcast_all")(t, *states)

    def _terms(self, dW: Any, H: Any) -> Any:
        vector, matrix = (len(dW),), (len(dW), len(dW))

        def slope(t: Tensor, x: Tensor, direction: Tensor) -> Tensor:
            return linearize(lambda y: self._sde.diffusion(t, y), x)[1](direction)

        def drift(t: Any, y: Any, args: Any) -> Any:
            return self._call_back(lambda t, x: self._sde.drift(t, x), vector, t, y)

        @jax.custom_jvp
        def diffusion(t: Any, y: Any) -> Any:
            return self._call_back(lambda t, x: self._sde.diffusion(t, x), matrix, t, y)

        diffusion.defjvp(
            lambda at, along: (diffusion(*at), self._call_back(slope, matrix, *at, along[1]))
        )
        noise = diffrax.ControlTerm(lambda t, y, args: diffusion(t, y), _GivenNoise(dW, H))
        return diffrax.MultiTerm(diffrax.ODETerm(drift), noise)

    def _one_path(self, t0: Any, t1: Any, y: Any, dW: Any, H: Any, state: Any) -> Any:
        terms = self._terms(dW, H)
        # An additive solver keeps no state, and its `init` only rejects what looks state-dependent.
        if state is None and not isinstance(self.solver, diffrax.AbstractSRK):
            state = self.solver.init(terms, t0, t1, y, None)
        moved, _, _, state, _ = self.solver.step(terms, t0, t1, y, None, state, made_jump=False)
        return moved, state

    def step(
        self, sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, state: Any = None
    ) -> Any:
        size = next((size for size in BATCH_SIZES if size >= len(x)), BATCH_SIZES[-1])
        width = LEAST_WIDTH * math.ceil(max(sde.dim, noise.dW.shape[1]) / LEAST_WIDTH)
        inputs = [v.numpy(force=True) for v in (x, noise.dW, vars(noise).get("H", noise.dW))]
        t0, t1 = np.array([float(t), float(t + h)], inputs[0].dtype)
        ends, states = [], []
        for number, start in enumerate(range(0, len(x), size)):
            self._sde, self._batch = sde, x[start : start + size]
            batch = [_padded(v[start : start + size], (size, width)) for v in inputs]
            with jax.enable_x64(True):
                result = self._step(t0, t1, *batch, state[number] if state else None)
                moved, batch_state = jax.block_until_ready(result)
            ends.append(np.asarray(moved)[: len(self._batch), : sde.dim])
            states.append(batch_state)
        return torch.from_numpy(np.concatenate(ends)).to(x), states


def _solver(kind: str, name: str) -> Scheme:
    solver = _Solver(getattr(diffrax, kind)())
    stateful = kind == "ReversibleHeun"

    def step(*arguments: Any) -> Any:
        return solver.step(*arguments) if stateful else solver.step(*arguments)[0]

    declared = {
        "strong": solver.solver.strong_order(None),
        "calculus": "ito"
        if isinstance(solver.solver, diffrax.AbstractItoSolver)
        else "stratonovich",
        "needs": ("H",) if isinstance(solver.solver, diffrax.AbstractSRK) else (),
        "init": (lambda sde, t, x: None) if stateful else None,
    }
    return scheme(step, name=name, **declared | DOCUMENTED[kind])


def _path(tree: bool, areas: bool, name: str) -> Sampler:
    levy_area = diffrax.SpaceTimeLevyArea if areas else diffrax.BrownianIncrement

    @jax.enable_x64(True)
    def start(times: np.ndarray, paths: int, m: int, seed: int) -> Any:
        shape, key = jax.ShapeDtypeStruct((paths, m), jnp.float64), jax.random.key(seed)
        if tree:
            tolerance = float(np.diff(times).min()) / 8
            motion = diffrax.VirtualBrownianTree(
                float(times[0]), float(times[-1]), tolerance, shape, key, levy_area
            )
        else:
            motion = diffrax.UnsafeBrownianPath(shape, key, levy_area)

        @jax.enable_x64(True)
        def path(s: float, t: float) -> dict[str, Any]:
            step = motion.evaluate(jnp.asarray(s), jnp.asarray(t), use_levy=True)
            return {"dW": step.W, "H": getattr(step, "H", None)}

        return path

    return sampler(start, provides=("H",) if areas else (), joins=tree, name=name)


CATALOGUE = {
    **{kind: functools.partial(_solver, kind) for kind in DOCUMENTED},
    **{
        kind + suffix: functools.partial(_path, kind == "VirtualBrownianTree", areas)
        for kind in ("VirtualBrownianTree", "UnsafeBrownianPath")
        for suffix, areas in (("", False), ("-space-time", True))
    },
}
