"""The public names, which `kolmoverify` offers at its top level."""

from kolmoverify.auditing import Audit, Sampler, audit, audit_sampler, sampler
from kolmoverify.errors import BlowUpWarning, InputError, NotReachedWarning
from kolmoverify.evidence import Finding, Report, Verdict
from kolmoverify.multilevel import Estimate, mlmc
from kolmoverify.noise import Noise
from kolmoverify.problems import Problem
from kolmoverify.schemes import Scheme, scheme, theta_method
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
    "Audit",
    "BlowUpWarning",
    "Estimate",
    "Finding",
    "InputError",
    "Noise",
    "NotReachedWarning",
    "PathFunctional",
    "Problem",
    "Report",
    "Sampler",
    "Scheme",
    "Verdict",
    "asian",
    "audit",
    "audit_sampler",
    "barrier",
    "lookback",
    "mlmc",
    "sampler",
    "scheme",
    "simulate",
    "simulate_coupled",
    "theta_method",
]
