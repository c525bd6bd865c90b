"""Hypothesis strategies for equations of a given noise class."""

import math
from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from torch import Tensor

from kolmoverify.problems import Problem, generic_problem
from kolmoverify.sde import NOISE_CLASSES, SDE

QUARTERS = st.integers(-4, 4)


def generated_problem(noise: str, dim: int, noise_dim: int, quarters: list[int]) -> Problem:
    """The problem whose coefficients are these multiples of 1/4. Missing ones are zero."""
    remaining = iter(quarters)

    def draw(*shape: int) -> Tensor:
        numbers = [next(remaining, 0) / 4 for _ in range(math.prod(shape))]
        return torch.tensor(numbers, dtype=torch.float64).view(shape)

    problem = replace(generic_problem(noise, dim, noise_dim, draw), regular=True)
    recipe = f"kolmoverify.testing.generated_problem({noise!r}, {dim}, {noise_dim}, {quarters})"
    return _Generated(**vars(problem), recipe=recipe)


@dataclass(frozen=True, eq=False, repr=False)
class _Generated(Problem):
    recipe: str = ""

    def __repr__(self) -> str:
        return self.recipe

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(self.recipe)  # type: ignore[attr-defined]


def problems(
    noise: str = "general",
    *,
    min_dim: int = 1,
    max_dim: int = 3,
    min_noise_dim: int = 1,
    max_noise_dim: int = 3,
) -> st.SearchStrategy[Problem]:
    """Smooth, Lipschitz, time-dependent equations of this class, each with a start and T = 1.

    They shrink towards fewer dimensions and zero coefficients, and print as the call that builds
    them again.
    """
    if noise not in NOISE_CLASSES:
        raise InvalidArgument(f"noise={noise!r}: choose from {', '.join(NOISE_CLASSES)}.")
    shapes = [
        (d, m)
        for d in range(max(1, min_dim), max_dim + 1)
        for m in range(max(1, min_noise_dim), max_noise_dim + 1)
        if m == {"scalar": 1, "diagonal": d}.get(noise, m)
    ]
    if not shapes:
        raise InvalidArgument(
            f"no {noise} equation has {min_dim} <= d <= {max_dim} and {min_noise_dim} <= m <= "
            f"{max_noise_dim}: scalar noise needs m = 1, and diagonal noise m = d."
        )

    @st.composite
    def generated(draw: st.DrawFn) -> Problem:
        d, m = draw(st.sampled_from(sorted(shapes, key=sum)))
        quarters: list[int] = []

        def record(*shape: int) -> Tensor:
            quarters.extend(draw(QUARTERS) for _ in range(math.prod(shape)))
            return torch.zeros(shape, dtype=torch.float64)

        generic_problem(noise, d, m, record)
        while quarters and not quarters[-1]:
            quarters.pop()
        return generated_problem(noise, d, m, quarters)

    return generated()


def sdes(noise: str = "general", **bounds: int) -> st.SearchStrategy[SDE]:
    """The equations of `problems`, without their starting points."""
    return problems(noise, **bounds).map(lambda problem: problem.sde)
