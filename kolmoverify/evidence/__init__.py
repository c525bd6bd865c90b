"""Moments, fits, verdicts and findings."""

from kolmoverify.evidence.findings import Basis, Finding, Plot, Report, Role, Series, verdict_of
from kolmoverify.evidence.groups import GROUPS, GroupedMeans, Jackknife
from kolmoverify.evidence.moments import Moments
from kolmoverify.evidence.rates import ErrorCurve, Judgement, Rate
from kolmoverify.evidence.verdicts import RATE_PER_CHECK, Interval, Verdict, quantile

__all__ = [
    "GROUPS",
    "RATE_PER_CHECK",
    "Basis",
    "ErrorCurve",
    "Finding",
    "GroupedMeans",
    "Interval",
    "Jackknife",
    "Judgement",
    "Moments",
    "Plot",
    "Rate",
    "Report",
    "Role",
    "Series",
    "Verdict",
    "quantile",
    "verdict_of",
]
