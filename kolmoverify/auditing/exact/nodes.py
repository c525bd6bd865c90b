"""The random inputs of a few steps, as a table with one column per scalar input."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from kolmoverify.noise import INPUTS, Increments, Noise, wedge
from kolmoverify.simulation import scalar

NORMAL, LOGISTIC, SIGN, THREE = "normal", "logistic", "sign", "three"
# A is wedge(H, dW) plus the area of the Brownian bridge, which is logistic and not normal.
BRIDGE_AREA_VARIANCE = 1 / 12
FARTHEST = 4.5  # standard deviations
FAR_NODES = 4


@dataclass(frozen=True)
class Columns:
    """The scalar inputs of `steps` steps, step by step and then name by name."""

    names: tuple[str, ...]
    noise_dim: int
    steps: int = 1

    @classmethod
    def of(cls, inputs: Collection[str], noise_dim: int, steps: int = 1) -> "Columns":
        """For these inputs, and those that they are made from."""
        wanted = {*inputs, "dW", "H"} if "A" in inputs else set(inputs)
        return cls(tuple(name for name in INPUTS if name in wanted), noise_dim, steps)

    def __len__(self) -> int:
        return self.steps * sum(map(self.width, self.names))

    def width(self, name: str) -> int:
        m = self.noise_dim
        return m * (m - 1) // 2 if INPUTS[name].is_square else m

    @functools.cached_property
    def laws(self) -> np.ndarray:
        return self._by_column([INPUTS[name].law for name in self.names])

    @functools.cached_property
    def is_area(self) -> np.ndarray:
        """Whether a column is of size h, like a product of two increments."""
        return self._by_column([INPUTS[name].is_square for name in self.names]).astype(bool)

    def within(self, noises: Collection[int]) -> np.ndarray:
        """Whether a column belongs to these noises alone."""
        chosen = np.isin(np.arange(self.noise_dim), list(noises))
        first, second = np.triu_indices(self.noise_dim, 1)
        pairs = chosen[first] & chosen[second]
        parts = [pairs if INPUTS[name].is_square else chosen for name in self.names]
        return np.tile(np.concatenate(parts), self.steps)

    def _by_column(self, by_name: list) -> np.ndarray:
        return np.tile(np.repeat(by_name, [self.width(name) for name in self.names]), self.steps)


@dataclass(frozen=True, eq=False)
class Nodes:
    """`values` is (nodes, columns). Under its law, each column has mean 0 and variance 1."""

    columns: Columns
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Nodes":
        return Nodes(self.columns, self.values[rows])

    def values_of(self, name: str) -> np.ndarray:
        """The values of one input: (steps, nodes, its width)."""
        columns = self.columns
        start = sum(map(columns.width, columns.names[: columns.names.index(name)]))
        by_step = self.values.reshape(
            len(self), columns.steps, len(columns) // columns.steps
        ).swapaxes(0, 1)
        return by_step[..., start : start + columns.width(name)]

    @functools.cached_property
    def unit_steps(self) -> list[Increments]:
        """What a scheme sees in each step at h = 1. A dW that has no columns is zero."""
        return [self._inputs(step) for step in range(self.columns.steps)]

    def _inputs(self, step: int) -> Increments:
        m = self.columns.noise_dim
        inputs = {"dW": torch.zeros(len(self), m, dtype=torch.float64)}
        for name in self.columns.names:
            part = torch.from_numpy(self.values_of(name)[step])
            if INPUTS[name].is_square:
                upper = part.new_zeros(len(part), m, m)
                upper[(slice(None), *torch.triu_indices(m, m, 1))] = part
                part = upper - upper.mT
            variance = BRIDGE_AREA_VARIANCE if name == "A" else INPUTS[name].variance
            inputs[name] = part * variance**0.5
        if "A" in inputs:
            inputs["A"] = inputs["A"] + wedge(inputs["H"], inputs["dW"])
        return inputs


@dataclass(frozen=True, eq=False)
class Rule:
    """Nodes with several rows of weights, each of which estimates a mean.

    The rows are different exact rules that must agree or, if `is_random`, independent samples.
    """

    nodes: Nodes
    weights: np.ndarray
    is_random: bool = False


def noise_at(unit: Increments, h: float) -> Noise:
    """The inputs of a step of size 1, scaled to a step of size h."""
    return Noise(**{name: value * _growth(name, h) for name, value in unit.items()})


@functools.lru_cache(maxsize=1024)
def _growth(name: str, h: float) -> float:
    record = INPUTS[name]
    if record.law in (SIGN, THREE):
        return h if record.is_square else h**0.5
    return float(record.as_seen(scalar(h ** (record.power / 2)), scalar(h)))


def drawn(columns: Columns, count: int, generator: np.random.Generator) -> np.ndarray:
    """Independent values, each from its column's law."""
    values, laws = generator.standard_normal((count, len(columns))), columns.laws
    for law, draw in (
        (SIGN, lambda shape: generator.choice([-1.0, 1.0], shape)),
        (THREE, lambda shape: 3**0.5 * generator.choice([-1, 0, 0, 0, 0, 1], shape)),
        (LOGISTIC, lambda shape: generator.logistic(0, 3**0.5 / np.pi, shape)),
    ):
        values[:, laws == law] = draw((count, np.count_nonzero(laws == law)))
    return values


def in_general_position(columns: Columns, count: int, generator: np.random.Generator) -> np.ndarray:
    """Drawn values, with the normals of the first few nodes stretched out to the tails."""
    values, normal = drawn(columns, count, generator), columns.laws == NORMAL
    far = values[:FAR_NODES, normal]
    values[:FAR_NODES, normal] = far * FARTHEST / np.abs(far).max(1, keepdims=True)
    return values
