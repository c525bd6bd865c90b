"""How often the error of `kv.solve` is too small, on generated problems with exact oracles.

Only calls that release 0.2.0 has are used, so that it can be run on that release too.
"""

import argparse
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from honesty_problems import (
    FEATURES,
    RARE_SHAPES,
    Model,
    Outcome,
    Rng,
    draw_bulk,
    draw_direction,
    draw_heavy_tail,
    draw_model,
    draw_rare,
    log_uniform,
)
from recording import Row, table, write
from torch import Tensor

import kolmoverify as kv

STEPS, SCORED_POINTS = 120, 2**13
BUMP_REACH = 5.0  # of its widths: the true error is integrated apart within this distance


@dataclass(frozen=True)
class Case:
    """`spot` is a small box, (2, inputs), about a feature that uniform points would step over."""

    problem: kv.Kolmogorov
    true: Callable[[Tensor], Tensor]
    about: str
    spot: Tensor | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def true_error(self, solution: kv.Solution) -> float:
        box = self.problem.box
        fractions = (box.sample(SCORED_POINTS, seed=1) - box.low) / (box.high - box.low)

        def squares(points: Tensor) -> Tensor:
            return (solution(points) - self.true(points)) ** 2

        if self.spot is None:
            return float(squares(box.at(fractions)).mean().sqrt())
        low, high = self.spot.clamp(box.low, box.high)
        points, share = box.at(fractions), ((high - low) / (box.high - box.low)).prod()
        is_outside = ((points < low) | (points > high)).any(1)
        inside = squares(low + fractions * (high - low)).mean()
        return float((share * inside + (squares(points) * is_outside).mean()).sqrt())


def _model(rng: Rng, dims: tuple[int, ...], *, timed: bool, geometric: bool | None = None) -> Model:
    feature = str(rng.choice(FEATURES)) if timed else None
    geometric = rng.random() < 0.4 if geometric is None else geometric
    return draw_model(rng, int(rng.choice(dims)), bool(geometric), feature)


def _box(model: Model, radius: float) -> tuple[float, float]:
    """So many standard deviations of the end point about the start."""
    ends = (model.origin + side * radius * model.variance(model.T) ** 0.5 for side in (-1, 1))
    low, high = (math.exp(end) if model.geometric else end for end in ends)
    return low, high


def _case(rng: Rng, model: Model, outcome: Outcome, about: str, radius: float = 0.0) -> Case:
    outcome = outcome.times(log_uniform(rng, 1e-3, 1e3))
    low, high = _box(model, radius or log_uniform(rng, 0.1, 1.0))
    problem = kv.Kolmogorov(model.sde, lambda x: outcome.of(model.standard(x)), low, high, model.T)
    about = f"{about}, d={model.dim}{', geometric' if model.geometric else ''}"
    return Case(problem, lambda x: outcome.mean(model.offset(x)), about)


def _linear(direction: Tensor) -> Outcome:
    return Outcome(lambda z: z @ direction.to(z), lambda offset: offset @ direction)


def ordinary(rng: Rng, *, timed: bool = False) -> Case:
    model = _model(rng, (1, 1, 2, 3, 5, 10), timed=timed)
    return _case(rng, model, draw_bulk(rng, model.dim), "")


def rare(rng: Rng, *, timed: bool = False) -> Case:
    """The outcome adds 0.03 to 1 to the mean of a payoff of size 1."""
    model, shape = _model(rng, (1, 1, 2, 3, 5), timed=timed), str(rng.choice(RARE_SHAPES))
    chance = log_uniform(rng, 1e-9, 1e-4)
    event = draw_rare(rng, model.dim, shape, chance).times(log_uniform(rng, 0.03, 1.0) / chance)
    bulk = (
        draw_bulk(rng, model.dim) if rng.random() < 0.5 else _linear(draw_direction(rng, model.dim))
    )
    return _case(rng, model, bulk + event, f"{shape} of {chance:.0e}", log_uniform(rng, 0.05, 0.3))


def heavy_tail(rng: Rng) -> Case:
    model = _model(rng, (1, 2, 5), timed=False)
    return _case(rng, model, draw_heavy_tail(rng, model.dim), "", log_uniform(rng, 0.05, 0.3))


def narrow_bump(rng: Rng, *, timed: bool = False, contracting: bool = False) -> Case:
    """A slope over a box that is far wider than the noise, and a bump along some of its inputs.
    A `contracting` drift moves the bump with the time step."""
    model = _model(rng, (1, 2, 3, 5, 8), timed=timed, geometric=False)
    along = int(rng.integers(1, min(model.dim, 5) + 1))
    share = log_uniform(rng, 3e-4 if along < 3 else 2e-5, 3e-3)  # that the bump's square fills
    own = rng.uniform(1.0, 3.0)
    width = math.hypot(own, 1.0)  # of u's bump, in standard deviations of the noise
    radius = math.sqrt(math.pi) * width / 2 / share ** (1 / along)
    centre = torch.from_numpy(rng.uniform(-0.7, 0.7, along)) * radius
    height = log_uniform(rng, 0.03, 0.5) / math.sqrt(share)

    def bump(z: Tensor, width: float) -> Tensor:
        squares = (z[:, :along] - centre.to(z)).square().sum(1)
        return height * (own / width) ** along * torch.exp(-squares / (2 * width**2))

    outcome = _linear(draw_direction(rng, model.dim) / radius)
    outcome += Outcome(lambda z: bump(z, own), lambda offset: bump(offset, width))
    about = f"{along} of the inputs, share {share:.0e}"
    spot = torch.full((2, model.dim), math.inf, dtype=torch.float64)
    spot[0] = -math.inf
    spot[:, :along] = torch.stack([centre - BUMP_REACH * width, centre + BUMP_REACH * width])
    if not contracting:
        case = _case(rng, model, outcome, about, radius)
        spot = model.start + spot * model.variance(model.T) ** 0.5
        return Case(case.problem, case.true, case.about, spot)
    speed = rng.uniform(0.3, 1.5)
    shrinkage, size = math.exp(-speed), math.sqrt(2 * speed / -math.expm1(-2 * speed))
    sde = kv.SDE(lambda t, x: -speed * x, lambda t, x: torch.full_like(x, size), model.dim)
    problem = kv.Kolmogorov(sde, outcome.of, -radius / shrinkage, radius / shrinkage, 1.0)
    about = f"{about}, d={model.dim}, contracting"
    return Case(problem, lambda x: outcome.mean(shrinkage * x), about, spot / shrinkage)


def range_of_times(rng: Rng) -> Case:
    """T is an input, so a feature in time lies at another share of each path's life."""
    model = _model(rng, (1,), timed=True)
    low, high = _box(model, log_uniform(rng, 0.2, 1.0))
    first = float(rng.choice([0.0, 0.3])) * model.T
    problem = kv.Kolmogorov(
        model.sde, lambda x: model.standard(x)[:, 0].sin(), low, high, (first, model.T)
    )

    def true(points: Tensor) -> Tensor:
        laws = [(model.move(t), model.variance(t)) for t in points[:, 0].tolist()]
        moves, variances = points.new_tensor(laws).T
        whole = model.variance(model.T)
        mean = model.offset(points[:, 1]) + (moves - model.move(model.T)) / whole**0.5
        return mean.sin() * torch.exp(-variances / whole / 2)

    return Case(problem, true, "geometric" if model.geometric else "")


def moving_date(rng: Rng) -> Case:
    """A parameter is the time at which a push begins. It lasts to the end, or for a short while."""
    T, volatility = log_uniform(rng, 0.1, 30.0), log_uniform(rng, 0.03, 1.0)
    span = T * log_uniform(rng, 3e-3, 0.7)
    first = rng.uniform(0.05 * T, 0.95 * T - span)
    is_pulse = rng.random() < 0.4
    lasts = T * log_uniform(rng, 5e-3, 0.04) if is_pulse else T
    rate = 1 / (lasts if is_pulse else T)

    def drift(t: Tensor, x: Tensor, date: Tensor) -> Tensor:
        return rate * ((t >= date) & (t < date + lasts)).to(x) + 0 * x

    def true(points: Tensor) -> Tensor:
        pushed = rate * (T - points[:, 1]).clamp(max=lasts)
        return (points[:, 0] + pushed).sin() * math.exp(-(volatility**2) / 2)

    sde = kv.SDE(drift, lambda t, x: torch.full_like(x, volatility / T**0.5), 1)
    dates = {"date": (first, first + span)}
    problem = kv.Kolmogorov(sde, lambda x: x[:, 0].sin(), -1.0, 1.0, T, dates)
    return Case(problem, true, f"{'pulse' if is_pulse else 'switch'} within {span / T:.0e} of T")


def tamed(rng: Rng) -> Case:
    """On a large state, a tamed drift moves by about 1 in each step, whatever the step's size."""
    start, rate = log_uniform(rng, 1e2, 1e7), rng.uniform(0.03, 0.3)
    volatility = rng.uniform(0.05, 0.3)
    sde = kv.SDE(lambda t, x: rate * x, lambda t, x: volatility * x, 1)
    problem = kv.Kolmogorov(sde, lambda x: x[:, 0], start, 1.5 * start, 1.0)
    options = {"scheme": "tamed-euler"}
    return Case(problem, lambda x: x[:, 0] * math.exp(rate), f"x={start:.0e}", options=options)


KINDS: list[tuple[str, Callable[[Rng], Case]]] = [
    ("ordinary", ordinary),
    ("a feature in time", lambda rng: ordinary(rng, timed=True)),
    ("a rare outcome", rare),
    ("a narrow bump", narrow_bump),
    ("a range of T with a feature in time", range_of_times),
    ("a heavy tail", heavy_tail),
    ("a date that is a parameter", moving_date),
    ("a rare outcome and a feature in time", lambda rng: rare(rng, timed=True)),
    ("a narrow bump that a drift moves", lambda rng: narrow_bump(rng, contracting=True)),
    ("a tamed scheme on a large state", tamed),
    ("a rare outcome", rare),
    ("a narrow bump and a feature in time", lambda rng: narrow_bump(rng, timed=True)),
]


class Result(NamedTuple):
    """`excess` is the true error over `high`, and `relative` the true error over u's spread."""

    kind: str
    excess: float
    is_known: bool
    relative: float
    seconds: float


def run_case(number: int, steps: int = STEPS, *, verbose: bool = False) -> Result:
    kind, draw = KINDS[number % len(KINDS)]
    case, started = draw(np.random.default_rng(number)), time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kv.NotReachedWarning)
        solution = kv.solve(case.problem, steps=steps, seed=number, **case.options)
    seconds, error, record = time.process_time() - started, solution.error, solution.record
    true_error = case.true_error(solution)
    spread = float(case.true(case.problem.box.sample(512)).std())
    excess = true_error / error.high if error.high else math.inf
    if verbose or excess > 1:
        print(
            f"{number} {kind} ({case.about}): {seconds:.1f} s, true error {true_error / spread:.1e}"
            f" of the spread and {excess:.2f} of high; {record.status}, {record.levels}",
            file=sys.stderr,
        )
    return Result(kind, excess, math.isfinite(error.high), true_error / spread, seconds)


def summary(kind: str, results: list[Result]) -> Row:
    known = [each for each in results if each.is_known]
    return {
        "Kind": kind,
        "Trainings": len(results),
        "True error above high": sum(not each.excess <= 1 for each in results),
        "Above twice high": sum(not each.excess <= 2 for each in results),
        "Error unknown": len(results) - len(known),
        "Median high / true error": f"{1 / statistics.median(r.excess for r in known):.2g}"
        if known
        else "",
        "Median true error / spread of u": f"{statistics.median(r.relative for r in results):.1e}",
        "CPU seconds per run": f"{statistics.mean(each.seconds for each in results):.1f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=120_000, help="the first case, and its seed")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--name", default="training", help="of the table, under reports/honesty")
    parser.add_argument("--verbose", action="store_true", help="print a line for every run")
    given = parser.parse_args()
    numbers = range(given.first, given.first + given.runs)
    results = [run_case(number, verbose=given.verbose) for number in numbers]
    kinds = dict.fromkeys(each.kind for each in results)
    rows = [summary(kind, [each for each in results if each.kind == kind]) for kind in kinds]
    intro = (
        f"Cases {numbers[0]:,} to {numbers[-1]:,}, each trained for {STEPS} steps. `high` is the "
        "upper end of the solution's own error, which is meant to hold 95% of the time. An unknown "
        "error is infinite, and comes with a warning."
    )
    command = " ".join(["python studies/honesty_training.py", *sys.argv[1:]])
    body = [intro, table([*rows, summary("all", results)])]
    write(f"honesty/{given.name}.md", "Honesty of kv.solve", command, body)
