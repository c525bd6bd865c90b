"""A scheme's transition operator on a periodic equation in one dimension, as a small matrix.

It maps a function f of the state to E f(next state). Functions are trigonometric in x, and
polynomial in whatever else the scheme carries. The mean is a Gauss rule over the step's inputs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import trees
from kolmoverify.auditing.exact import sparse_grids
from kolmoverify.auditing.exact.bases import Circle, Polynomials, tensor_rule
from kolmoverify.auditing.exact.nodes import Columns, Nodes, drawn, noise_at
from kolmoverify.noise import Increments
from kolmoverify.simulation import Stepper, scalar

DEGREES = (0, 7, 5, 4)  # of the polynomials, by how many numbers the state holds
HARMONICS = (16, 12, 9, 8)
MOST_GAUSS_NODES, LEAST_GAUSS_NODES, MOST_ROWS = 10, 5, 100_000
WARM_STEPS, WARM_PATHS = 8, 8
VANISHING = 2.0**-60  # a step size
AT_REST = 1e-13  # a number in the state that strays less than this is a function of x
PERIODIC = 1e-10  # between the means from x and x + 2 pi
LATER = 0.5  # a time that is not the start, where a multistep method may do something else


class Inapplicable(Exception):
    """The scheme has no such matrix."""


class Operator:
    """For steps of size h. `coarseness` lowers every resolution by so much, to show their error."""

    def __init__(self, stepper: Stepper, h: float, coarseness: int = 0) -> None:
        self._stepper, self._h = stepper, h
        self._columns = Columns.of(stepper.inputs, stepper.sde.structure.noise_dim)
        self._spread = self._warm_spread()
        self._varies = self._spread > AT_REST
        count = int(np.count_nonzero(self._varies))
        if count >= len(DEGREES):
            raise Inapplicable(f"its state holds over {len(DEGREES) - 1} numbers")
        self.circle = Circle(HARMONICS[count] - 2 * coarseness)
        self._polynomials = Polynomials(count, max(0, DEGREES[count] - coarseness))
        self._nodes, self._weights = self._rule(coarseness)

    def require_periodic(self) -> None:
        """A step that truncates x, or draws its own numbers, differs from turn to turn."""
        x = self._repeated(self.circle.points[:, None])
        near, far = (self._mean_basis(0.0, y, self._start(y)) for y in (x, x + 2 * np.pi))
        if not np.allclose(near, far, rtol=0, atol=PERIODIC):
            raise Inapplicable("its step is not periodic")

    def after(self, steps: int, functions: np.ndarray) -> np.ndarray:
        """E f(X) after so many steps from each of the circle's points, with a fresh state.

        Each column of `functions` holds the coefficients of one f.
        """
        constant = np.eye(len(self._polynomials.fit), 1)
        coefficients = _power_times(self.matrix(), steps - 1, np.kron(functions, constant))
        x = self._repeated(self.circle.points[:, None])
        return self._mean_basis(0.0, x, self._start(x)) @ coefficients

    def matrix(self) -> np.ndarray:
        """From the coefficients of f to those of E f(next state)."""
        points, offsets = self.circle.points, self._polynomials.points
        x = self._repeated(points.repeat(len(offsets))[:, None])
        like = self._resting(x)
        strays = self._repeated(np.tile(offsets, (len(points), 1))).numpy()
        numbers = _numbers(like, len(x))
        numbers[:, self._varies] += strays * self._spread[self._varies]
        means = self._mean_basis(LATER, x, _with_numbers(like, numbers))
        return np.kron(self.circle.fit, self._polynomials.fit) @ means

    def _mean_basis(self, t: float, x: Tensor, state: Any) -> np.ndarray:
        """The mean of each basis function after one step, for each start: (starts, basis)."""
        starts = len(x) // len(self._nodes)
        unit = self._nodes.unit_steps[0]
        inputs = {name: value.tile(starts, *[1] * (value.ndim - 1)) for name, value in unit.items()}
        moved, state = self._step(t, self._h, x, state, inputs)
        strays = self._strays(moved, state)[:, self._varies] / self._spread[self._varies]
        shape = (starts, len(self._nodes), -1)
        in_x = self.circle.at(moved.numpy()[:, 0]).reshape(shape) * self._weights[:, None]
        return (in_x.swapaxes(1, 2) @ self._polynomials.at(strays).reshape(shape)).reshape(
            starts, -1
        )

    def _repeated(self, rows: np.ndarray) -> Tensor:
        """Each row once per node of the rule."""
        return torch.from_numpy(rows.repeat(len(self._nodes), 0))

    def _rule(self, coarseness: int) -> tuple[Nodes, np.ndarray]:
        laws, starts = (
            self._columns.laws,
            (len(self.circle.points) + 4 * coarseness) * len(self._polynomials.points),
        )
        for size in range(MOST_GAUSS_NODES, LEAST_GAUSS_NODES - 1, -1):
            if starts * np.prod([len(sparse_grids.gauss(law, size)) for law in laws]) <= MOST_ROWS:
                rules = [np.transpose(sparse_grids.gauss(law, size - coarseness)) for law in laws]
                nodes, weights = tensor_rule([(nodes, weights) for nodes, weights in rules])
                return Nodes(self._columns, nodes), weights
        raise Inapplicable("it has too many random inputs")

    def _warm_spread(self) -> np.ndarray:
        """How far each number in the state strays from its resting value, on a few paths."""
        if self._stepper.scheme.init is None:
            return np.zeros(0)
        generator = np.random.default_rng(0)
        x = torch.from_numpy(Circle(WARM_PATHS).points[:, None])
        state = self._start(x)
        for k in range(WARM_STEPS):
            inputs = Nodes(self._columns, drawn(self._columns, len(x), generator)).unit_steps[0]
            x, state = self._step(k * self._h, self._h, x, state, inputs)
        return np.sqrt(np.mean(self._strays(x, state) ** 2, axis=0))

    def _strays(self, x: Tensor, state: Any) -> np.ndarray:
        """A state that holds an earlier x is not periodic, but its distance from rest is."""
        resting = self._resting(x)
        if _form(resting) != _form(state):
            raise Inapplicable("its state is not made of arrays with one row per path")
        return _numbers(state, len(x)) - _numbers(resting, len(x))

    def _resting(self, x: Tensor) -> Any:
        """The state after a vanishing step. It has its final form, which `init`'s may not."""
        if self._stepper.scheme.init is None:
            return ()
        at_rest = Nodes(self._columns, np.zeros((len(x), len(self._columns)))).unit_steps[0]
        return self._step(0.0, VANISHING, x, self._start(x), at_rest)[1]

    def _start(self, x: Tensor) -> Any:
        init = self._stepper.scheme.init
        return () if init is None else init(self._stepper.sde, scalar(0.0), x)

    def _step(
        self, t: float, h: float, x: Tensor, state: Any, unit: Increments
    ) -> tuple[Tensor, Any]:
        scheme = self._stepper.scheme
        noise = noise_at({name: unit[name] for name in self._stepper.inputs}, h)
        given = (self._stepper.sde, scalar(t), x, scalar(h), noise)
        moved, state = (scheme(*given), ()) if scheme.init is None else scheme(*given, state)
        return moved.detach(), state


def _power_times(matrix: np.ndarray, power: int, vectors: np.ndarray) -> np.ndarray:
    """It squares the matrix only while that is cheaper than applying it over and over."""
    while power > len(matrix) / 4:
        power, is_odd = divmod(power, 2)
        vectors = matrix @ vectors if is_odd else vectors
        matrix = matrix @ matrix
    for _ in range(power):
        vectors = matrix @ vectors
    return vectors


def _is_per_path(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0


def _form(state: Any) -> list[Any]:
    """What must be the same in all warm states: shapes of arrays, and anything else itself."""
    return [leaf.shape if _is_per_path(leaf) else repr(leaf) for leaf in trees.leaves(state)]


def _numbers(state: Any, paths: int) -> np.ndarray:
    """(paths, numbers)."""
    arrays = [torch.as_tensor(leaf).detach() for leaf in trees.leaves(state) if _is_per_path(leaf)]
    if not all(len(array) == paths and array.is_floating_point() for array in arrays):
        raise Inapplicable("its state is not made of float arrays with one row per path")
    return np.hstack(
        [np.zeros((paths, 0)), *(array.reshape(paths, -1).numpy() for array in arrays)]
    )


def _with_numbers(like: Any, numbers: np.ndarray) -> Any:
    taken = 0

    def filled(leaf: Any) -> Any:
        nonlocal taken
        if not _is_per_path(leaf):
            return leaf
        start, taken = taken, taken + int(np.prod(leaf.shape[1:]))
        array = numbers[:, start:taken].reshape(leaf.shape).copy()
        return torch.from_numpy(array) if isinstance(leaf, Tensor) else array

    return trees.mapped(filled, like)
