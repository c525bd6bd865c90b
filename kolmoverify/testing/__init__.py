"""Guard a scheme in a test suite: an assertion, and Hypothesis strategies for equations."""

from kolmoverify.testing.assertions import assert_holds
from kolmoverify.testing.strategies import generated_problem, problems, sdes

__all__ = ["assert_holds", "generated_problem", "problems", "sdes"]
