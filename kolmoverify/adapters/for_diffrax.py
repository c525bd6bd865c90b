"""diffrax's solvers and paths. A solver runs in JAX, and calls back for our coefficients."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from kolmoverify.auditing import Sampler, sampler
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.sde import SDE, linearize

jax.config.update("jax_enable_x64", True)
# A callback that waits for its arguments can otherwise deadlock JAX's own threads.
jax.config.update("jax_cpu_enable_async_dispatch", False)

BATCH_SIZES = (32, 1024)  # few, since JAX compiles once for each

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


def _call_back(
    function: Callable[..., Tensor], shape: tuple[int, ...], t: Any, *states: Any
) -> Any:
    """One call serves all the paths under `vmap`."""

    def on_arrays(times: Any, *arrays: Any) -> np.ndarray:
        times = np.asarray(times).ravel()
        flat = [torch.tensor(np.asarray(array)).reshape(len(times), -1) for array in arrays]
        out = np.empty((len(times), *shape), np.asarray(arrays[0]).dtype)
        for time in np.unique(times):
            rows = times == time
            out[rows] = (
                function(torch.tensor(float(time), dtype=torch.float64), *(v[rows] for v in flat))
                .detach()
                .numpy()
            )
        return out.reshape(*arrays[0].shape[:-1], *shape)

    result = jax.ShapeDtypeStruct(shape, states[0].dtype)
    return jax.pure_callback(on_arrays, result, t, *states, vmap_method="broadcast_all")


class _Solver:
    """`sde` is the equation of the call in progress, so that one compiled step serves them all."""

    sde: SDE

    def __init__(self, solver: Any) -> None:
        self.solver = solver
        self._step = jax.jit(jax.vmap(self._one_path, (None, None, 0, 0, 0, 0)))

    def _terms(self, d: int, dW: Any, H: Any) -> Any:
        shape = (d, len(dW))

        def slope(t: Tensor, x: Tensor, direction: Tensor) -> Tensor:
            return linearize(lambda y: self.sde.diffusion(t, y), x)[1](direction)

        @jax.custom_jvp
        def diffusion(t: Any, y: Any) -> Any:
            return _call_back(lambda t, x: self.sde.diffusion(t, x), shape, t, y)

        diffusion.defjvp(
            lambda at, along: (diffusion(*at), _call_back(slope, shape, *at, along[1]))
        )
        drift = diffrax.ODETerm(
            lambda t, y, args: _call_back(lambda t, x: self.sde.drift(t, x), (d,), t, y)
        )
        noise = diffrax.ControlTerm(lambda t, y, args: diffusion(t, y), _GivenNoise(dW, H))
        return diffrax.MultiTerm(drift, noise)

    def _one_path(self, t0: Any, t1: Any, y: Any, dW: Any, H: Any, state: Any) -> Any:
        terms = self._terms(len(y), dW, H)
        # An additive solver keeps no state, and its `init` only rejects what looks state-dependent.
        if state is None and not isinstance(self.solver, diffrax.AbstractSRK):
            state = self.solver.init(terms, t0, t1, y, None)
        moved, _, _, state, _ = self.solver.step(terms, t0, t1, y, None, state, made_jump=False)
        return moved, state

    def step(
        self, sde: SDE, t: Tensor, x: Tensor, h: Tensor, noise: Noise, state: Any = None
    ) -> Any:
        self.sde = sde
        size = next((size for size in BATCH_SIZES if size >= len(x)), BATCH_SIZES[-1])
        inputs = [v.numpy() for v in (x, noise.dW, vars(noise).get("H", noise.dW))]
        t0, t1 = np.array([float(t), float(t + h)], inputs[0].dtype)
        results = []
        for number, start in enumerate(range(0, len(x), size)):
            rows = np.arange(start, start + size).clip(max=len(x) - 1)
            result = self._step(
                t0, t1, *(v[rows] for v in inputs), state[number] if state else None
            )
            results.append(jax.block_until_ready(result))
        moved = torch.from_numpy(np.concatenate([moved for moved, _ in results])[: len(x)])
        return moved, [state for _, state in results]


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

    def start(times: np.ndarray, paths: int, m: int, seed: int) -> Any:
        shape, key = jax.ShapeDtypeStruct((paths, m), jnp.float64), jax.random.key(seed)
        if tree:
            tolerance = float(np.diff(times).min()) / 8
            motion = diffrax.VirtualBrownianTree(
                float(times[0]), float(times[-1]), tolerance, shape, key, levy_area
            )
        else:
            motion = diffrax.UnsafeBrownianPath(shape, key, levy_area)

        def path(s: float, t: float) -> dict[str, Any]:
            step = motion.evaluate(jnp.asarray(s), jnp.asarray(t), use_levy=True)
            return {"dW": step.W, "H": getattr(step, "H", None)}

        return path

    return sampler(start, provides=("H",) * areas, joins=tree, name=name)


CATALOGUE = {
    **{kind: functools.partial(_solver, kind) for kind in DOCUMENTED},
    **{
        kind + "-space-time" * areas: functools.partial(_path, kind == "VirtualBrownianTree", areas)
        for kind in ("VirtualBrownianTree", "UnsafeBrownianPath")
        for areas in (False, True)
    },
}
