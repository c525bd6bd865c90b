"""The public names, which `kolmoverify` offers at its top level."""

from kolmoverify.auditing import Audit, Sampler, audit, audit_sampler, sampler
from kolmoverify.errors import (
    BlowUpWarning,
    InputError,
    NotReachedWarning,
    OutsideBoxWarning,
    TrainingError,
)
from kolmoverify.evidence import Finding, Report, Verdict
from kolmoverify.learning import Solution, Thesis, load, solve
from kolmoverify.multilevel import Estimate, mlmc
from kolmoverify.noise import Noise
from kolmoverify.problems import Kolmogorov, Problem
from kolmoverify.ranks import distributed
from kolmoverify.schemes import Scheme, scheme, theta_method
from kolmoverify.sde import SDE
from kolmoverify.simulation import (
    PathFunctional,
    affine_flows,
    asian,
    barrier,
    lookback,
    observed,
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
    "Kolmogorov",
    "Noise",
    "NotReachedWarning",
    "OutsideBoxWarning",
    "PathFunctional",
    "Problem",
    "Report",
    "Sampler",
    "Scheme",
    "Solution",
    "Thesis",
    "TrainingError",
    "Verdict",
    "affine_flows",
    "asian",
    "audit",
    "audit_sampler",
    "barrier",
    "distributed",
    "load",
    "lookback",
    "mlmc",
    "observed",
    "sampler",
    "scheme",
    "simulate",
    "simulate_coupled",
    "solve",
    "theta_method",
]
