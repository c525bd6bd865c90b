"""`mlmc`: an expected payoff to a requested root mean squared error."""

import time
import warnings
from typing import Any

import torch

from kolmoverify import arguments, progress
from kolmoverify.errors import NotReachedWarning
from kolmoverify.multilevel.ladder import Ladder, Payoff
from kolmoverify.multilevel.planning import Planner
from kolmoverify.multilevel.rates import BIAS_LEVELS
from kolmoverify.multilevel.result import Estimate, summarise
from kolmoverify.noise import MAX_STEPS
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import quickest_form
from kolmoverify.sde import SDE
from kolmoverify.simulation import PathFunctional, Setup


def mlmc(
    sde: SDE,
    payoff: Payoff,
    *,
    x0: Any,
    T: float,
    rmse: float,
    scheme: Any = "euler",
    seed: int = 0,
    t0: float = 0.0,
    first_steps: int = 1,
    refinement: int = 2,
    max_steps: int = 2**20,
    max_cost: float = 1e11,
    single_level: bool = False,
    dtype: Any = torch.float64,
    device: Any = "cpu",
    compile: bool | None = None,
) -> Estimate:
    """Estimate the expected payoff by multilevel Monte Carlo.

    Args:
        payoff: (paths, d) -> (paths,) at time T, or a `PathFunctional` such as `asian(...)`.
        rmse: the target for the root mean squared error, bias included.
        first_steps, refinement: level l has first_steps * refinement^l steps. Coarse levels that
            are unstable, or that do not pay, are left out of the sum.
        max_steps, max_cost: limits on the steps of one path and of all paths together. A target
            beyond them returns early with `reached` false and a `NotReachedWarning`.
        single_level: plain Monte Carlo on the finest level, for comparison.

    >>> gbm = SDE(lambda t, x: 0 * x, lambda t, x: 0.2 * x, dim=1)
    >>> estimate = mlmc(gbm, lambda x: (x[:, 0] - 1).relu(), x0=1.0, T=1.0, rmse=1e-3)
    >>> estimate.reached, round(estimate.value, 2)
    (True, 0.08)
    """
    started = time.perf_counter()
    rmse, seed = arguments.positive("rmse", rmse), arguments.seed(seed)
    first_steps = arguments.count("first_steps", first_steps)
    refinement = arguments.count("refinement", refinement, least=2)
    least_steps = first_steps * refinement**BIAS_LEVELS
    max_steps = arguments.count("max_steps", max_steps, least=least_steps, most=MAX_STEPS)
    max_cost = arguments.positive("max_cost", max_cost)
    functional = payoff if isinstance(payoff, PathFunctional) else None
    if functional is None:
        arguments.function("payoff", payoff, "x")
    setup = Setup.of(sde, x0, T, t0, dtype, Runtime.of(device, compile))
    stepper = setup.stepper(quickest_form(setup.fitting(scheme), setup.sde), functional)
    ladder = Ladder(setup, stepper, payoff, seed, first_steps, refinement)
    planner = Planner(
        ladder, rmse, max_cost=max_cost, max_steps=max_steps, single_level=single_level
    )
    with progress.task("Multilevel Monte Carlo") as show:
        obstacle = planner.run(show)
    estimate = summarise(planner, obstacle, rmse, time.perf_counter() - started)
    if not estimate.reached:
        message = f"rmse={rmse:g} was not reached: {estimate.reason}."
        warnings.warn(message, NotReachedWarning, stacklevel=2)
    return estimate
