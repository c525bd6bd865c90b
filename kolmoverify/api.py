"""The public names, which `kolmoverify` offers at its top level."""

from kolmoverify.errors import BlowUpWarning, InputError, NotReachedWarning
from kolmoverify.multilevel import Estimate, mlmc
from kolmoverify.noise import Noise
from kolmoverify.schemes import Scheme, scheme
from kolmoverify.sde import SDE
from kolmoverify.simulation import (
    PathFunctional,
    asian,
    barrier,
    lookback,
    simulate,
    simulate_coupled,
)

__all__ = [
    "SDE",
    "BlowUpWarning",
    "InputError",
    "Noise",
    "NotReachedWarning",
    "PathFunctional",
    "Scheme",
    "asian",
    "barrier",
    "lookback",
    "mlmc",
    "Estimate",
    "scheme",
    "simulate",
    "simulate_coupled",
]
