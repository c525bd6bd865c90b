"""The cost of an ideal Monte Carlo run on geometric Brownian motion, from the exact variances."""

import functools
import itertools
import math

from kolmoverify.problems.gbm_formulas import GBMFormulas

Payoff = tuple[float, ...]

_level_variance = functools.cache(GBMFormulas.level_variance)
_bias = functools.cache(GBMFormulas.bias)


def cost_of_levels(model: GBMFormulas, payoff: Payoff, steps: list[int], rmse: float) -> float:
    """The fewest time steps that bring the variance to rmse^2 / 2 on these levels."""
    efforts = [model.variance(payoff, steps[0]) * steps[0]]
    efforts += [_level_variance(model, payoff, count) * 1.5 * count for count in steps[1:]]
    return 2 * (sum(map(math.sqrt, efforts)) / rmse) ** 2


def optimal_cost(
    model: GBMFormulas, payoff: Payoff, rmse: float, *, single_level: bool = False
) -> float:
    """With the fewest halvings that bring the bias to rmse / sqrt(2)."""
    last = next(n for n in itertools.count() if abs(_bias(model, payoff, 2**n)) <= rmse / 2**0.5)
    steps = [2**level for level in range(last + 1)]
    return cost_of_levels(model, payoff, steps[-1:] if single_level else steps, rmse)
