"""The outcome of a multilevel Monte Carlo run."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from kolmoverify.evidence import quantile
from kolmoverify.multilevel.ladder import Rung
from kolmoverify.multilevel.run import Run
from kolmoverify.multilevel.tails import rarest

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class LevelRow:
    """`mean`, `variance` and `kurtosis` are those of the term in the sum: the payoff on the
    coarsest level that is `used`, and otherwise its difference from the level below.

    `telescoping` is the gap, in standard errors, between this level's coarse payoff and the fine
    payoff of the level below, which must have the same mean.
    """

    steps: int
    used: bool
    samples: int
    mean: float
    variance: float
    kurtosis: float
    payoff_mean: float
    payoff_variance: float
    telescoping: float
    blown_up: int
    cost: int


@dataclass(frozen=True, repr=False)
class Estimate:
    """`error` is the estimated root mean squared error, made of `standard_error` and `bias`.

    `cost` counts time steps, and `samples` paths, pilots and checks included. The means of the
    level differences fall like steps^-alpha, their variances like steps^-beta, and the cost of a
    sample grows like steps^gamma. A rate that the levels do not resolve is None.

    An outcome with a chance below `rarest` may have been missed, if scaling the noise does not make
    it common. `tilted` says whether rare outcomes were found, and weighed by importance sampling.
    """

    value: float
    error: float
    reached: bool
    reason: str
    standard_error: float
    bias: float
    samples: int
    cost: int
    seconds: float
    alpha: float | None
    beta: float | None
    gamma: float
    telescopes: bool
    levels: tuple[LevelRow, ...]
    rmse: float
    seed: int
    rarest: float
    tilted: bool

    def table(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame([asdict(level) for level in self.levels])

    def __repr__(self) -> str:
        rates = {"alpha": self.alpha, "beta": self.beta, "gamma": self.gamma}
        shown = ", ".join(
            f"{k} {'unresolved' if v is None else f'{v:.2f}'}" for k, v in rates.items()
        )
        status = "reached" if self.reached else f"NOT reached: {self.reason}"
        weighed = "Rare outcomes were found and weighed. " if self.tilted else ""
        return (
            f"{self.value:.8g} with error {self.error:.2g} (rmse={self.rmse:g} {status})\n"
            f"{self.samples:,} samples, {self.cost:,} steps, {self.seconds:.2f} s; {shown}\n"
            f"{weighed}An outcome rarer than {self.rarest:.1g} may have been missed.\n"
            + self.table().to_string(index=False, float_format="{:.3g}".format)
        )


def summarise(run: Run, seconds: float) -> Estimate:
    ladder, planner = run.ladder, run.planner
    rungs, coarsest = ladder.rungs, planner.coarsest
    levels, unit = [], run.limits.unit
    for number, rung in enumerate(rungs):
        term = rung.fine if number in (0, coarsest) else rung.difference
        row = LevelRow(
            steps=len(rung.level.fine),
            used=number >= coarsest,
            samples=term.count,
            mean=unit * term.mean,
            variance=unit * unit * term.variance,
            kurtosis=term.kurtosis,
            payoff_mean=unit * rung.fine.mean,
            payoff_variance=unit * unit * rung.fine.variance,
            telescoping=_telescoping(rungs[number - 1], rung) if number else 0.0,
            blown_up=rung.blown_up,
            cost=rung.cost,
        )
        levels.append(row)
    # Twice the usual bound, since payoffs are skewed and the finest levels have few samples.
    telescopes = all(level.telescoping < 2 * quantile() for level in levels[coarsest + 1 :])
    obstacle = str(run.obstacle or "")
    if not telescopes:
        obstacle = obstacle or (
            "a step size gives one mean as the fine path and another as the coarse: check that the "
            "scheme and the payoff keep no hidden state"
        )
    alpha, beta = ladder.mean_decay, ladder.variance_decay
    cost_ratio = rungs[-1].level.cost / rungs[-2].level.cost
    return Estimate(
        value=unit * planner.value,
        error=unit * math.hypot(math.sqrt(planner.variance), run.bias),
        reached=not obstacle,
        reason=obstacle,
        standard_error=unit * math.sqrt(planner.variance),
        bias=unit * run.bias,
        samples=run.spent.paths + sum(rung.paths for rung in rungs),
        cost=run.cost,
        seconds=seconds,
        alpha=alpha.rate if alpha else None,
        beta=beta.rate if beta else None,
        gamma=math.log(cost_ratio) / math.log(ladder.refinement),
        telescopes=telescopes,
        levels=tuple(levels),
        rmse=unit * run.limits.rmse,
        seed=run.sampler.seed,
        rarest=rarest(run.plain_paths),
        tilted=ladder.tilt is not None,
    )


def _telescoping(below: Rung, rung: Rung) -> float:
    # Pooled, as a sample with few rare outcomes understates its own variance.
    pooled = (below.fine + rung.coarse).variance
    spread = pooled * (1 / below.fine.count + 1 / rung.coarse.count)
    return abs(below.fine.mean - rung.coarse.mean) / math.sqrt(spread) if spread > 0 else 0.0
