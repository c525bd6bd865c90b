"""The speed grid's rows for the other Python calls, and for ten times the work."""

import copy
import functools
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from grid_simulation import lattice
from recording import Contest, Entry, Row, best_of, growth_row, seconds

import kolmoverify as kv
from kolmoverify import problems

TRAINING_SECONDS = 10


def mlmc_rows() -> Iterator[Row]:
    equation = lattice(3)
    drift, diffusion = equation.bound(torch)

    def payoff(x: torch.Tensor) -> torch.Tensor:
        return (x.mean(1) - 0.9).relu()

    @torch.inference_mode()
    def by_hand(levels: list[tuple[int, int]]) -> float:
        """Told the levels and their samples, so it has no pilot."""
        total = 0.0
        for number, (steps, samples) in enumerate(levels):
            for paths in map(len, np.array_split(np.empty((samples, 0)), -(-samples // 2**15))):
                fine = coarse = torch.ones(paths, 3, dtype=torch.float64)
                h, before = 1 / steps, 0.0
                for step in range(steps):
                    dW = torch.empty(paths, 3).normal_(std=h**0.5).double()
                    fine = fine + drift(fine) * h + diffusion(fine) * dW
                    if number and step % 2:
                        coarse = (
                            coarse + drift(coarse) * (2 * h) + diffusion(coarse) * (before + dW)
                        )
                    before = dW
                total += float((payoff(fine) - (payoff(coarse) if number else 0)).sum()) / samples
        return total

    for rmse, bound in ((3e-3, "per-step overhead"), (5e-5, "")):
        run = functools.partial(kv.mlmc, equation.sde(), payoff, x0=1.0, T=1.0, rmse=rmse, seed=0)
        levels = [(level.steps, level.samples) for level in run().levels if level.used]
        ours = Entry("kolmoverify", lambda run=run: run().value)
        loop = Entry("torch loop", functools.partial(by_hand, levels))
        yield Contest(f"`kv.mlmc`, lattice, d = 3, rmse {rmse:g}", ours, [loop], bound).row()


def audit_rows() -> Iterator[Row]:
    cases = {"`kv.audit('milstein')`": functools.partial(kv.audit, "milstein")}
    for d in (2, 30):
        own = kv.Problem(problems.generic_problem("diagonal", d, d).sde, regular=True)
        cases[f"`kv.audit('euler')` on one equation, d = {d}"] = functools.partial(
            kv.audit, "euler", sde=own, battery=False, notes=False
        )
    for case, run in cases.items():
        yield {"Case": case, "Seconds": f"{seconds(run):.3g}"}


def _adam_loop(problem: kv.Kolmogorov) -> Callable[[torch.Tensor], torch.Tensor]:
    """The usual loop, with standardised inputs and labels, antithetic pairs and a falling rate."""
    d, nn = problem.sde.dim, torch.nn
    network = nn.Sequential(
        nn.Linear(d, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 1)
    )
    optimiser = torch.optim.Adam(network.parameters(), fused=True)

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        x = torch.rand(1024, d)
        shake = problem.sde.given_diffusion(0.0, x) * torch.randn(1024, d)
        return 2 * x - 1, (problem.payoff(x + shake) + problem.payoff(x - shake)) / 2

    started, (spread, centre) = time.perf_counter(), torch.std_mean(batch()[1])
    while (share := (time.perf_counter() - started) / TRAINING_SECONDS) < 1:
        z, labels = batch()
        optimiser.param_groups[0]["lr"] = 3e-3 * (1 - share)
        optimiser.zero_grad()
        (network(z)[:, 0] - (labels - centre) / spread).square().mean().backward()
        optimiser.step()
    return lambda x: centre + spread * network(2 * x.float() - 1)[:, 0].detach()


def training_rows() -> Iterator[Row]:
    for d in (1, 30, 1000):
        problem = problems.BUILT_IN_PDES["heat"](d)
        points, ours = (
            problem.box.sample(2048, seed=5),
            kv.solve(problem, seconds=TRAINING_SECONDS, seed=0),
        )
        own, loop = (
            float((f(points) - problem.oracle(points)).square().mean().sqrt())
            for f in (ours, _adam_loop(problem))
        )
        yield {
            "Case": f"`kv.solve`, heat, d = {d:,}, seconds={TRAINING_SECONDS}",
            "Seconds": f"{ours.record.seconds:.3g}",
            "Other comparison": f"error {own:.2g}; an Adam loop has {loop:.2g}",
        }


def solution_rows() -> Iterator[Row]:
    problem = problems.BUILT_IN_PDES["rainbow"](5)
    solution = kv.solve(problem, steps=50)
    network, points = copy.deepcopy(solution.networks[0]).double(), problem.box.sample(10**6)

    @torch.inference_mode()
    def by_hand(rows: torch.Tensor, batch: int) -> float:
        values = torch.cat([network((x - 100) / 2) for x in rows.split(batch)])
        return solution.centre + solution.spread * float(values.mean())

    for count, bound in ((10, "per-step overhead"), (10**6, "matrix product")):
        rows = points[:count]
        ours = Entry("kolmoverify", lambda rows=rows: float(solution(rows).mean()))
        loops = [Entry("torch loop", functools.partial(by_hand, rows, n)) for n in (4096, 10**6)]
        yield Contest(f"`solution(points)`, {count:,} rows", ours, loops, bound).row()
    times = best_of({"few": lambda: solution(points[: 10**5]), "many": lambda: solution(points)})
    yield growth_row("`solution(points)`, 10^6 rows", times["many"], times["few"])


def growth_rows() -> Iterator[Row]:
    def run(d: int, scheme: str, paths: int, steps: int) -> Callable[[], object]:
        job = {"x0": 1.0, "T": 1.0, "steps": steps, "paths": paths}
        return functools.partial(kv.simulate, lattice(d).sde(), scheme, **job)

    for d, scheme, paths, steps in ((1, "euler", 10**7, 20), (20, "sriw1", 10**4, 100)):
        runs = {"base": run(d, scheme, paths, steps)}
        runs[f"{10 * paths:,} paths, {steps:,} steps"] = run(d, scheme, 10 * paths, steps)
        runs[f"{paths:,} paths, {10 * steps:,} steps"] = run(d, scheme, paths, 10 * steps)
        times = best_of(runs, rounds=5)
        base = times.pop("base")
        yield from (growth_row(f"`{scheme}`, d = {d}, {job}", t, base) for job, t in times.items())
