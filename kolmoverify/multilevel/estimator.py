"""`mlmc`: an expected payoff to a requested root mean squared error."""

import math
import time
import warnings
from typing import Any

import torch
from torch import Tensor

from kolmoverify import arguments, progress
from kolmoverify.errors import InputError, NotReachedWarning
from kolmoverify.multilevel.levels import Grids
from kolmoverify.multilevel.limits import Limits, Refuted
from kolmoverify.multilevel.payoff_dates import dates_of
from kolmoverify.multilevel.payoffs import Payoff, reader
from kolmoverify.multilevel.planning import BIAS_LEVELS
from kolmoverify.multilevel.result import Estimate, summarise
from kolmoverify.multilevel.rounding import in_float64
from kolmoverify.multilevel.run import Run
from kolmoverify.multilevel.sampler import LevelSampler
from kolmoverify.noise import MAX_STEPS
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import Scheme, quickest_form
from kolmoverify.sde import SDE
from kolmoverify.simulation import PathPayoff, Setup

USUAL_EXPONENT = 64
COMPARED_PATHS, PATHS_BESIDE = 64, 1024


def mlmc(
    sde: SDE,
    payoff: Payoff,
    *,
    x0: Any,
    T: float,
    rmse: float,
    scheme: Any = "euler",
    seed: int | None = None,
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
        payoff: (paths, d) -> (paths,) at time T, or a payoff of the path such as `asian(...)` or
            `observed(...)`. It gets the end time if it names `t`.
        rmse: the target for the root mean squared error, bias included.
        seed: by default a new one, which the result records.
        first_steps, refinement: level l has first_steps * refinement^l steps, or more to hold the
            dates. Coarse levels that are unstable, or that do not pay, are left out of the sum.
        max_steps, max_cost: limits on the steps of one path and of all paths together. A target
            beyond them returns early with `reached` false and a `NotReachedWarning`.
        single_level: plain Monte Carlo on the finest level, for comparison.

    >>> gbm = SDE(lambda t, x: 0 * x, lambda t, x: 0.2 * x, dim=1)
    >>> estimate = mlmc(gbm, lambda x: (x[:, 0] - 1).relu(), x0=1.0, T=1.0, rmse=1e-3, seed=0)
    >>> estimate.reached, round(estimate.value, 2)
    (True, 0.08)
    """
    started = time.perf_counter()
    rmse = arguments.positive("rmse", rmse)
    first_steps = arguments.count("first_steps", first_steps)
    refinement = arguments.count("refinement", refinement, least=2)
    least = first_steps * refinement**BIAS_LEVELS
    max_steps = arguments.count("max_steps", max_steps, least=least, most=MAX_STEPS)
    max_cost = arguments.positive("max_cost", max_cost)
    runtime = Runtime.of(device, compile)
    setup, seed = Setup.of(sde, x0, T, t0, dtype, runtime), runtime.seed(seed)
    chosen, structure = quickest_form(setup.fitting(scheme), setup.sde), setup.sde.structure
    unit = _unit(rmse)
    sampler, exact = _sampler(setup, payoff, chosen, seed, unit), None
    if setup.x0.dtype == torch.float32:
        exact = _sampler(*in_float64(setup, payoff), chosen, seed, unit)
    own = dates_of(payoff, setup)
    grids = Grids(setup.t0, setup.T, (*structure.dates, *own.dates), first_steps)
    if (needed := grids.steps(refinement**BIAS_LEVELS)) > max_steps:
        raise InputError(f"max_steps={max_steps:,} is too few for the dates: pass {needed:,}.")
    _require_separate_paths(sampler, grids)
    least_steps = max(structure.least_steps, own.least_steps)
    limits = Limits(rmse / unit, least_steps, max_steps, max_cost, single_level, unit)
    run = Run(sampler, grids, limits, refinement, exact)
    with progress.task("Multilevel Monte Carlo") as show:
        run.finish(show)
    if own.are_hidden:
        run.obstacle = Refuted(
            "the payoff's update takes t out of torch, where no scan shows when it acts: "
            "list those times in PathFunctional(..., dates=), or pass dates=[] if there are none"
        )
    estimate = summarise(run, time.perf_counter() - started)
    if not estimate.reached:
        message = f"rmse={rmse:g} was not reached: {estimate.reason}."
        warnings.warn(message, NotReachedWarning, stacklevel=2)
    return estimate


def _unit(rmse: float) -> float:
    """A power of 2 to measure the payoff in, so that its fourth power stays a float."""
    _, exponent = math.frexp(rmse)
    return 1.0 if abs(exponent) < USUAL_EXPONENT else math.ldexp(1.0, exponent - 1)


def _sampler(setup: Setup, payoff: Payoff, scheme: Scheme, seed: int, unit: float) -> LevelSampler:
    path = payoff if isinstance(payoff, PathPayoff) else None
    return LevelSampler(setup, scheme, reader(payoff, setup.T, unit), seed, path=path)


def _require_separate_paths(sampler: LevelSampler, grids: Grids) -> None:
    """A path's payoff must not depend on the paths that run beside it."""

    def payoffs(first: int) -> Tensor:
        values = sampler.terms(
            grids.level(1), range(first, PATHS_BESIDE + COMPARED_PATHS), stream=0
        )
        return values[-COMPARED_PATHS:].nan_to_num()

    def differ(left: Tensor, right: Tensor) -> bool:
        digits = torch.finfo(sampler.setup.x0.dtype).eps ** 0.5
        is_other = (left - right).abs() > digits * left.abs().max()
        return bool(is_other.sum() > COMPARED_PATHS / 4)  # a rounding can flip a few digitals

    together, alone = payoffs(0), payoffs(PATHS_BESIDE)
    # A scheme or a payoff with its own random numbers differs from itself too.
    if differ(together, alone) and not differ(alone, payoffs(PATHS_BESIDE)):
        raise InputError(
            "payoff gives a path another value when other paths run beside it: reduce over the "
            "coordinates only, as in x.amax(1) or x.mean(1), and never over axis 0."
        )
