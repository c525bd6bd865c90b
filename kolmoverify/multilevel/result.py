"""The outcome of a multilevel Monte Carlo run."""

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from kolmoverify.evidence import quantile
from kolmoverify.multilevel.planning import Planner
from kolmoverify.multilevel.rates import mean_decay, variance_decay

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Level:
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

    `cost` counts time steps, and `samples` paths, pilot runs included. The means of the level
    differences fall like steps^-alpha, their variances like steps^-beta, and the cost of a sample
    grows like steps^gamma. A rate that the levels do not resolve is None.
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
    levels: tuple[Level, ...]
    rmse: float
    seed: int

    def table(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame([asdict(level) for level in self.levels])

    def __repr__(self) -> str:
        rates = {"alpha": self.alpha, "beta": self.beta, "gamma": self.gamma}
        shown = ", ".join(
            f"{k} {'unresolved' if v is None else f'{v:.2f}'}" for k, v in rates.items()
        )
        status = "reached" if self.reached else f"NOT reached: {self.reason}"
        return (
            f"{self.value:.8g} with error {self.error:.2g} (rmse={self.rmse:g} {status})\n"
            f"{self.samples:,} samples, {self.cost:,} steps, {self.seconds:.2f} s; {shown}\n"
            + self.table().to_string(index=False, float_format="{:.3g}".format)
        )


def summarise(planner: Planner, obstacle: str, rmse: float, seconds: float) -> Estimate:
    rungs, coarsest = planner.rungs, planner.coarsest
    levels = []
    for number, rung in enumerate(rungs):
        term = rung.fine if number in (0, coarsest) else rung.difference
        gap = 0.0
        if number:
            below = rungs[number - 1].fine
            # Pooled, as a sample with few rare outcomes understates its own variance.
            spread = (below + rung.coarse).variance * (1 / below.count + 1 / rung.coarse.count)
            gap = abs(below.mean - rung.coarse.mean) / math.sqrt(spread) if spread > 0 else 0.0
        statistics = (term.count, term.mean, term.variance, term.kurtosis)
        payoff = (rung.fine.mean, rung.fine.variance)
        used = number >= coarsest
        levels.append(Level(rung.steps, used, *statistics, *payoff, gap, rung.blown_up, rung.cost))
    # Twice the usual bound, since payoffs are skewed and the finest levels have few samples.
    telescopes = all(level.telescoping < 2 * quantile() for level in levels[coarsest + 1 :])
    if not telescopes:
        obstacle = obstacle or (
            "a step size gives one mean as the fine path and another as the coarse: check that the "
            "scheme and the payoff keep no hidden state"
        )
    alpha, beta = mean_decay(rungs), variance_decay(rungs)
    finest, before = rungs[-1], rungs[-2]
    cost_ratio = (finest.steps + finest.coarse_steps) / (before.steps + before.coarse_steps)
    return Estimate(
        value=sum(term.mean for term in planner.terms) if finest.is_finite else math.nan,
        error=math.hypot(math.sqrt(planner.variance), planner.bias),
        reached=not obstacle,
        reason=obstacle,
        standard_error=math.sqrt(planner.variance),
        bias=planner.bias,
        samples=sum(rung.fine.count for rung in rungs),
        cost=planner.ladder.cost,
        seconds=seconds,
        alpha=alpha.rate if alpha else None,
        beta=beta.rate if beta else None,
        gamma=math.log(cost_ratio) / math.log(finest.steps / before.steps),
        telescopes=telescopes,
        levels=tuple(levels),
        rmse=rmse,
        seed=planner.ladder.seed,
    )
