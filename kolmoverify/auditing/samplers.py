"""Audit a Brownian sampler: the joint law of dW, H and A, independence, and joined steps."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kolmoverify import arguments, progress
from kolmoverify.errors import InputError
from kolmoverify.evidence import (
    RATE_PER_CHECK,
    Basis,
    Finding,
    Interval,
    Report,
    Role,
    Verdict,
    quantile,
)
from kolmoverify.noise import Increments, join, shape_of, wedge

NOISE_DIM = 3
GRIDS = {
    "equal steps": np.linspace(0, 1, 5),
    "steps that grow and shrink": np.array([0, 0.01, 0.05, 0.7, 0.8, 2.8]),
    "steps of 1e-4 from t = 4096": 4096 + 1e-4 * np.arange(5),
    "steps of 1e-9": 1e-9 * np.arange(5),
}
JOIN_TOLERANCE = 1e-5  # float32 rounding, relative to the size of each input
COARSEST_RESOLUTION = 0.15

# A statistic, and the mean that it must have. Inputs are scaled to a step of size 1.
Statistic = tuple[str, Tensor, float]


@dataclass(frozen=True, eq=False)
class Sampler:
    """See `sampler`."""

    start: Callable[..., Callable[[float, float], Any]] = field(repr=False)
    name: str
    provides: tuple[str, ...] = ()
    joins: bool = True


def sampler(
    start: Callable[..., Any] | None = None,
    /,
    *,
    provides: Iterable[str] = (),
    joins: bool = True,
    name: str | None = None,
) -> Any:
    """Declare a function (times, paths, m, seed) -> path as a Brownian sampler.

    `path(s, t)` returns a mapping with "dW" and all in `provides` ("H", "A"), as tensors or
    arrays shaped as in `Noise`. It is asked for the steps between `times`, in order. With `joins`
    it is then asked for two steps at once, and must agree with itself.
    """
    offered = tuple(arguments.choice("provides", each, ("H", "A")) for each in provides)

    def declare(start: Callable[..., Any]) -> Sampler:
        arguments.function("sampler", start, "(times, paths, m, seed)")
        return Sampler(start, name or start.__name__, offered, joins)

    return declare if start is None else declare(start)


def audit_sampler(sampler: Sampler, *, seed: int = 0, paths: int = 2**16) -> Report:
    """Each check is a z-test of a mean that is known exactly, and states its resolution."""
    if not isinstance(sampler, Sampler):
        raise InputError(f"sampler={sampler!r}: pass a function under @kv.sampler.")
    started, seed = time.perf_counter(), arguments.seed(seed)
    paths = arguments.count("paths", paths, least=1024, most=2**22)
    checks: dict[str, list[Statistic]] = {}
    gaps = []
    with progress.task(f"Auditing {sampler.name}") as show:
        for number, (grid, times) in enumerate(GRIDS.items()):
            path = sampler.start(times, paths, NOISE_DIM, (seed * len(GRIDS) + number) % 2**31)
            steps = [_query(sampler, path, s, t, paths) for s, t in itertools.pairwise(times)]
            units = [_unit(step, h) for step, h in zip(steps, np.diff(times), strict=True)]
            for check, statistics in statistics_of(units).items():
                checks.setdefault(check, []).extend(
                    (f"with {grid}, {n}", v, m) for n, v, m in statistics
                )
            if sampler.joins:
                whole = _unit(_query(sampler, path, times[1], times[3], paths), times[3] - times[1])
                joined = join(steps[1], steps[2], (times[2] - times[1]) / (times[3] - times[1]))
                for name, value in _unit(joined, times[3] - times[1]).items():
                    gaps.append((float((value - whole[name]).square().mean().sqrt()), name, grid))
            show((number + 1) / len(GRIDS))
    findings = [law_finding(check, statistics) for check, statistics in checks.items()]
    if sampler.joins:
        findings.append(_joining(gaps))
    return Report(f"Audit of {sampler.name}", tuple(findings), seed, time.perf_counter() - started)


def _query(sampler: Sampler, path: Any, s: float, t: float, paths: int) -> Increments:
    answer, inputs = path(float(s), float(t)), {}
    for name in ("dW", *sampler.provides):
        shape = (paths, *shape_of(name, NOISE_DIM))
        found = tuple(answer[name].shape) if hasattr(answer, "keys") and name in answer else None
        if found != shape:
            raise InputError(
                f"{sampler.name} gave {name} of shape {found}: return {{{name!r}: ...}} of shape "
                f"{shape}."
            )
        inputs[name] = _on_the_host(answer[name])
    return inputs


def _on_the_host(values: Any) -> Tensor:
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
    return torch.from_numpy(array.astype(np.float64))


def _unit(step: Increments, h: float) -> Increments:
    return {name: value / (h if name == "A" else h**0.5) for name, value in step.items()}


STATEMENTS = {
    "increments": "dW is normal, with the elapsed time as its variance",
    "space-time area": "H is normal with variance h / 12, and independent of dW",
    "area": "A has the right mean and variance, given dW and H",
    "area's shape": "A has the exact law beyond its variance",
    "independence": "Steps, components and paths are independent",
}


def statistics_of(steps: list[Increments]) -> dict[str, list[Statistic]]:
    """For consecutive steps, each scaled to size 1."""
    checks: dict[str, list[Statistic]] = {}
    for number, step in enumerate(steps, start=1):
        for check, name, values, mean in _within_a_step(step):
            checks.setdefault(check, []).append(
                (f"{name} in step {number}", values.flatten(), mean)
            )
    checks["independence"] = list(_between(steps))
    return checks


def _within_a_step(step: Increments) -> Iterator[tuple[str, str, Tensor, float]]:
    W = step["dW"]
    normals = {"increments": ("dW / sqrt(h)", W)}
    if "H" in step:
        normals["space-time area"] = ("H / sqrt(h / 12)", step["H"] * 12**0.5)
        yield "space-time area", "the correlation of H and dW", step["H"] * W * 12**0.5, 0.0
    for check, (name, z) in normals.items():
        yield check, f"the variance of {name}", z**2, 1.0
        yield check, f"the mean of {name}", z, 0.0
        for frequency in (1.0, 2.5):
            yield (
                check,
                f"E cos({frequency:g} {name})",
                (frequency * z).cos(),
                np.exp(-(frequency**2) / 2),
            )
            yield check, f"E sin({frequency:g} {name})", (frequency * z).sin(), 0.0
    if "A" in step:
        A, length = step["A"][:, 0, 1], W[:, 0] ** 2 + W[:, 1] ** 2
        yield "area", "the variance of A_12 / h", A**2, 0.25
        yield "area", "the mean of A_12 / h", A, 0.0
        yield "area", "the size of A + A^T", (step["A"] + step["A"].mT).abs().amax((1, 2)), 0.0
        yield "area", "the variance of A_12 over its value given dW", 12 * A**2 / (1 + length), 1.0
        yield (
            "area",
            "E A_12 A_13 dW_2 dW_3, smoothed",
            A * step["A"][:, 0, 2] * W[:, 1].sin() * W[:, 2].sin(),
            1 / (12 * np.e),
        )
        if "H" in step:
            yield (
                "area",
                "the regression of A on H dW^T - dW H^T",
                6 * A * wedge(step["H"], W)[:, 0, 1],
                1.0,
            )
        for frequency in (3.0, 6.0):  # Lévy's formula
            yield (
                "area's shape",
                f"E cos({frequency:g} A_12 / h)",
                (frequency * A).cos(),
                1 / np.cosh(frequency / 2),
            )


def _between(steps: list[Increments]) -> Iterator[Statistic]:
    def pair(name: str, left: Tensor, right: Tensor) -> Iterator[Statistic]:
        left, right = (v / v.square().mean().sqrt().clamp(min=1e-300) for v in (left, right))
        yield f"the correlation of {name}", (left * right).flatten(), 0.0
        sizes = [v.abs().clamp(max=3) for v in (left, right)]
        yield (
            f"the covariance of the sizes of {name}",
            ((sizes[0] - sizes[0].mean()) * (sizes[1] - sizes[1].mean())).flatten(),
            0.0,
        )

    for name in steps[0]:
        values = [step[name][:, 0, 1:2] if name == "A" else step[name] for step in steps]
        for (i, early), (j, late) in itertools.combinations(enumerate(values, start=1), 2):
            yield from pair(f"{name} in steps {i} and {j}", early, late)
        yield from pair(f"{name} on neighbouring paths", values[0][:-1:2], values[0][1::2])
        if name != "A":
            yield from pair(f"two components of {name}", values[0][:, 0], values[0][:, 1])


def law_finding(check: str, statistics: list[Statistic]) -> Finding:
    # Half as much again as the normal bound, since these statistics are skewed.
    bound = 1.5 * quantile(RATE_PER_CHECK / len(statistics))
    rows = []
    for name, values, required in statistics:
        mean, error = float(values.mean()), float(values.std()) / len(values) ** 0.5
        rows.append((name, mean, required, error))
    failed = [row for row in rows if not abs(row[1] - row[2]) <= bound * row[3] + JOIN_TOLERANCE]
    # Every practical area sampler is an approximation, so its shape only informs.
    role = Role.NOTE if check == "area's shape" else Role.CLAIM
    if failed:
        name, mean, required, error = failed[0]
        reason = f"{name[0].upper()}{name[1:]} is {mean:.4g}, and must be {required:.4g}."
        interval = Interval.around(mean, quantile(0.05) * error)
        details = tuple(f"{n}: {m:.4g}, must be {r:.4g}" for n, m, r, _ in failed[:20])
        return Finding(
            check,
            STATEMENTS[check],
            Verdict.REFUTED,
            reason,
            role,
            Basis.SAMPLING,
            mean,
            interval,
            details,
        )
    resolution = bound * max(error for *_, error in rows)
    verdict = Verdict.HOLDS if resolution <= COARSEST_RESOLUTION else Verdict.INCONCLUSIVE
    remedy = "" if verdict is Verdict.HOLDS else " It takes more paths to decide."
    reason = f"All {len(rows)} statistics are right to within {resolution:.1g}.{remedy}"
    return Finding(check, STATEMENTS[check], verdict, reason, role)


def _joining(gaps: list[tuple[float, str, str]]) -> Finding:
    rules = {
        "dW": "dW = dW1 + dW2",
        "H": "equal halves must give H = (H1 + H2) / 2 + (dW1 - dW2) / 4",
        "A": "A = A1 + A2 + (dW1 dW2^T - dW2 dW1^T) / 2",
    }
    statement = "Two steps join into the one that spans them"
    for gap, name, grid in gaps:
        if not gap <= JOIN_TOLERANCE:
            reason = (
                f"With {grid}, the joined {name} is off by {gap:.2g} for a step of size 1: "
                f"{rules[name]}."
            )
            return Finding(
                "joining", statement, Verdict.REFUTED, reason, basis=Basis.EXACT, estimate=gap
            )
    reason = f"They agree to {max(gaps)[0]:.1g}."
    return Finding("joining", statement, Verdict.HOLDS, reason, basis=Basis.EXACT)
