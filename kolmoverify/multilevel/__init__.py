"""Multilevel Monte Carlo."""

from kolmoverify.multilevel.estimator import mlmc
from kolmoverify.multilevel.ladder import Ladder, checked_payoff
from kolmoverify.multilevel.planning import Planner
from kolmoverify.multilevel.result import Estimate, Level

__all__ = ["Estimate", "Ladder", "Level", "Planner", "checked_payoff", "mlmc"]
