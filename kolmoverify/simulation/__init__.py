"""Step coupled paths in blocks, on any device."""

from kolmoverify.simulation.block import Block
from kolmoverify.simulation.course import Track
from kolmoverify.simulation.flows import affine_flows
from kolmoverify.simulation.functionals import (
    Observed,
    PathFunctional,
    PathPayoff,
    asian,
    barrier,
    given_time,
    lookback,
    observed,
)
from kolmoverify.simulation.grid import Grid
from kolmoverify.simulation.paths import simulate, simulate_coupled
from kolmoverify.simulation.setup import Setup
from kolmoverify.simulation.stepper import Carry, Stepper, scalar
from kolmoverify.simulation.sweep import Sweep

__all__ = [
    "Block",
    "Carry",
    "Grid",
    "Observed",
    "PathFunctional",
    "PathPayoff",
    "Setup",
    "Stepper",
    "Sweep",
    "Track",
    "affine_flows",
    "asian",
    "barrier",
    "given_time",
    "lookback",
    "observed",
    "scalar",
    "simulate",
    "simulate_coupled",
]
