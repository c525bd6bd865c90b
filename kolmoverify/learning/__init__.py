"""Train a solution of a Kolmogorov equation, estimate its error, and store it."""

from kolmoverify.learning.metrics import metrics
from kolmoverify.learning.solution import Solution, load
from kolmoverify.learning.solving import solve
from kolmoverify.learning.thesis import Thesis

__all__ = ["Solution", "Thesis", "load", "metrics", "solve"]
