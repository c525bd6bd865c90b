"""The models, and their exact oracles."""

from kolmoverify.problems.classics import (
    cir,
    clark_cameron,
    cubic_drift,
    forced_brownian_motion,
    heston,
    hyperbolic_sine,
    ornstein_uhlenbeck,
    rotation,
    two_brownian_motions,
)
from kolmoverify.problems.generic import Units, drawing, generic_problem
from kolmoverify.problems.geometric import gbm, gbm_two_noises, rainbow
from kolmoverify.problems.kolmogorov import Kolmogorov
from kolmoverify.problems.pdes import BUILT_IN_PDES
from kolmoverify.problems.problem import Problem

__all__ = [
    "BUILT_IN_PDES",
    "Kolmogorov",
    "Problem",
    "Units",
    "cir",
    "clark_cameron",
    "cubic_drift",
    "drawing",
    "forced_brownian_motion",
    "gbm",
    "gbm_two_noises",
    "generic_problem",
    "heston",
    "hyperbolic_sine",
    "ornstein_uhlenbeck",
    "rainbow",
    "rotation",
    "two_brownian_motions",
]
