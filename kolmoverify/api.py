"""The public names, which `kolmoverify` offers at its top level."""

from kolmoverify.auditing import Audit, Sampler, audit, audit_sampler, sampler
from kolmoverify.evidence import Finding, Report, Verdict
from kolmoverify.problems import Problem
from kolmoverify.errors import BlowUpWarning, InputError, NotReachedWarning
from kolmoverify.multilevel import Estimate, mlmc
from kolmoverify.noise import Noise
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
    "Audit",
    "Sampler",
    "audit",
    "audit_sampler",
    "sampler",
    "Finding",
    "Report",
    "Verdict",
    "Problem",
    "theta_method",
    "Estimate",
    "scheme",
    "simulate",
    "simulate_coupled",
]
