"""Multilevel Monte Carlo, and the level sampler that it shares with the trainer."""

from kolmoverify.multilevel.estimator import mlmc
from kolmoverify.multilevel.levels import Grids, Level
from kolmoverify.multilevel.limits import Limits
from kolmoverify.multilevel.payoffs import Payoff, Reader, checked_payoff, reader
from kolmoverify.multilevel.rates import Decay, Size, bias_rate, decay, fails_to_fall, remainder
from kolmoverify.multilevel.result import Estimate
from kolmoverify.multilevel.run import Run
from kolmoverify.multilevel.sampler import LevelSampler, Samples
from kolmoverify.multilevel.stalling import steps_that_keep_the_drift
from kolmoverify.multilevel.steering import mirrored
from kolmoverify.multilevel.tails import Tails, rarest, search_tails
from kolmoverify.multilevel.tilts import Tilt

__all__ = [
    "Decay",
    "Estimate",
    "Grids",
    "Level",
    "LevelSampler",
    "Limits",
    "Payoff",
    "Reader",
    "Run",
    "Samples",
    "Size",
    "Tails",
    "Tilt",
    "bias_rate",
    "checked_payoff",
    "decay",
    "fails_to_fall",
    "mirrored",
    "mlmc",
    "rarest",
    "reader",
    "remainder",
    "search_tails",
    "steps_that_keep_the_drift",
]
