"""Judge a scheme or a Brownian sampler."""

from kolmoverify.auditing.auditor import Audit, audit
from kolmoverify.auditing.convergence import Bench, Convergence
from kolmoverify.auditing.diagnosis import Diagnosis
from kolmoverify.auditing.samplers import Sampler, audit_sampler, sampler

__all__ = [
    "Audit",
    "Bench",
    "Convergence",
    "Diagnosis",
    "Sampler",
    "audit",
    "audit_sampler",
    "sampler",
]
