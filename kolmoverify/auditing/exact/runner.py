"""Run a scheme for a few steps from a site, on given inputs, and learn what kind of step it is."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.auditing.exact import replay
from kolmoverify.auditing.exact.nodes import Columns, Nodes, drawn, noise_at
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.sde import SDE
from kolmoverify.simulation import Stepper, scalar

CHUNK = 2**22  # numbers in the diffusion matrices of one call
LEAST_ROWS = 16
TRIAL_NODES, TRIAL_ROOT = 4, 2.0**-3
SAME = 1e-12  # of one move
PATH_BY_PATH_COST = 40_000  # of one step of a solver that Python calls once per path


class Runner:
    """One scheme on one equation. What it finds out about the step, it finds out at `site`."""

    def __init__(self, stepper: Stepper, site: Site, longest: int) -> None:
        self.scheme, self.sde = stepper.scheme, stepper.sde
        self.noise_dim = self.sde.structure.noise_dim
        self._inputs = stepper.inputs
        self._generators: list[Any] = []
        steps = 1 if self.scheme.init is None else longest
        columns = Columns.of(self._inputs, self.noise_dim, steps)
        trial = Nodes(columns, drawn(columns, TRIAL_NODES, np.random.default_rng(0)))

        def ends(nodes: Nodes = trial, *, restart: bool = False) -> np.ndarray:
            return self.moves(site, nodes, TRIAL_ROOT, (steps,), restart=restart)

        self.draws = _differ(ends(), ends())
        """Whether the step draws random numbers of its own."""
        if self.draws:
            self._generators = replay.generators_of(self.scheme)
        first = ends()
        self.is_finite = bool(np.isfinite(first).any())
        self.is_repeatable = not (self.draws and _differ(first, ends()))
        self.remembers = steps > 1 and _differ(first, ends(restart=True))
        """Whether the state changes the steps. A cache, which `init` rebuilds, does not."""
        self.reads = self._inputs
        """The inputs that matter. A scheme on discrete inputs may ignore dW."""
        if self.scheme.needs and "A" not in self._inputs:
            values = trial.values.reshape(TRIAL_NODES, steps, -1).copy()
            values[..., : self.noise_dim] = 0
            if not _differ(first, ends(Nodes(columns, values.reshape(TRIAL_NODES, -1)))):
                self.reads = self.scheme.needs
        self.cost = self._cost(site, trial)
        """Of one step of one path, in numbers that its inputs and the coefficients hold."""

    def moves(
        self, site: Site, nodes: Nodes, root: float, ends: Sequence[int], *, restart: bool = False
    ) -> np.ndarray:
        """After each of `ends` steps of size root^2, in the site's units: (ends, nodes, points, d).

        With `restart`, every step is a first step.
        """
        chunks = [moves for _, moves in self.chunks(site, nodes, root, ends, restart=restart)]
        return np.concatenate(chunks, axis=1)

    def chunks(
        self, site: Site, nodes: Nodes, root: float, ends: Sequence[int], *, restart: bool = False
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """The same, for a few rows of the nodes at a time."""
        points, d = site.x.shape
        count = max(LEAST_ROWS, CHUNK // (d * self.noise_dim)) // points
        with replay.rewinding(self._generators):
            for start in range(0, len(nodes), count):
                rows = slice(start, start + count)
                part = nodes if len(nodes) <= count else nodes[rows]
                visited = self._run(self.sde, site, part, site.time_unit * root**2, restart)
                moved = np.stack([visited[end - 1].numpy() for end in ends])
                moves = moved.reshape(len(ends), -1, points, d) - site.x.numpy()
                yield rows, moves / site.space_unit

    def _run(self, sde: SDE, site: Site, nodes: Nodes, h: float, restart: bool) -> list[Tensor]:
        scheme, points = self.scheme, len(site.x)
        x, state, visited = site.x.repeat(len(nodes), 1), None, []
        for k, unit in enumerate(nodes.unit_steps):
            t = scalar(site.t + k * h)
            noise = noise_at(
                {name: unit[name].repeat_interleave(points, 0) for name in self._inputs}, h
            )
            if scheme.init is None:
                moved = scheme(sde, t, x, scalar(h), noise)
            else:
                if k == 0 or restart:
                    state = scheme.init(sde, t, x)
                moved, state = scheme(sde, t, x, scalar(h), noise, state)
            arguments.returned(scheme.name, moved, x.shape, "(paths, d)", x)
            x = moved.detach()
            visited.append(x)
        return visited

    def _cost(self, site: Site, trial: Nodes) -> int:
        if self.scheme.path_by_path:
            return PATH_BY_PATH_COST
        sizes = []

        def counted(coefficient: Any) -> Any:
            def call(t: Tensor, x: Tensor) -> Tensor:
                value = coefficient(t, x)
                sizes.append(value.numel())
                return value

            return call

        sde = self.sde.with_coefficients(
            counted(self.sde.given_drift), counted(self.sde.given_diffusion)
        )
        self._run(sde, site, trial, site.time_unit * TRIAL_ROOT**2, restart=False)
        steps = trial.columns.steps
        evaluated = sum(sizes) / (len(trial) * len(site.x))
        return int((evaluated + 2 * len(trial.columns)) / steps) + self.sde.dim


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return not np.allclose(first, second, rtol=0, atol=SAME, equal_nan=True)
