"""Run a scheme for a few steps from a site, on given inputs, and learn what kind of step it is."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from kolmoverify import arguments
from kolmoverify.auditing.exact import replay
from kolmoverify.auditing.exact.nodes import Columns, Nodes, drawn, noise_at
from kolmoverify.auditing.exact.sites import Site
from kolmoverify.simulation import Stepper, scalar

CHUNK = 2**21  # numbers in the largest array of one call
TRIAL_NODES, TRIAL_ROOT = 4, 2.0**-3
SAME = 1e-12  # of one move
SECONDS_PER_NUMBER = 1e-8  # of an input or a coordinate, outside the step
SECONDS_PER_LONE_STEP = 2e-4  # of a solver that takes one path at a time
DEARER = 3.0  # than the compiler's prices, which are for float32 and plain arithmetic


class Runner:
    """One scheme on one equation. What it finds out about the step, it finds out at `site`."""

    def __init__(self, stepper: Stepper, site: Site, longest: int) -> None:
        self.scheme, self.sde = stepper.scheme, stepper.sde
        self.noise_dim = self.sde.structure.noise_dim
        self._inputs = stepper.inputs
        self._generators: list[Any] = []
        load, prices = stepper.workload(site.time_unit), stepper.compiler.prices
        numbers = len(Columns.of(self._inputs, self.noise_dim)) + self.sde.dim
        self._rows_per_call = CHUNK // max(load.widest, 2 * numbers)
        per_path = load.eager_seconds(prices, paths=1) - load.eager_seconds(prices, paths=0)
        self.seconds = DEARER * per_path + SECONDS_PER_NUMBER * numbers
        """Of one step of one path, by a model that reads no clock."""
        if self.scheme.path_by_path:
            self.seconds = SECONDS_PER_LONE_STEP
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
        count = max(1, self._rows_per_call // points)
        with replay.rewinding(self._generators):
            for start in range(0, len(nodes), count):
                rows = slice(start, start + count)
                part = nodes if len(nodes) <= count else nodes[rows]
                visited = self._run(site, part, site.time_unit * root**2, restart)
                moved = np.stack([visited[end - 1].numpy() for end in ends])
                moves = moved.reshape(len(ends), -1, points, d) - site.x.numpy()
                yield rows, moves / site.space_unit

    def _run(self, site: Site, nodes: Nodes, h: float, restart: bool) -> list[Tensor]:
        scheme, sde, points = self.scheme, self.sde, len(site.x)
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


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    return not np.allclose(first, second, rtol=0, atol=SAME, equal_nan=True)
