"""A sample of the two mutation studies."""

import random
from dataclasses import replace

import pytest

import kolmoverify as kv
from kolmoverify.schemes import BUILT_IN
from studies import mutating, slipping


@pytest.mark.parametrize("form", mutating.FORMS)
def test_a_changed_coefficient_is_refuted(form, seed):
    """Every mutant of this scheme breaks an order condition."""
    smallest = [each for each in mutating.mutants(BUILT_IN["milstein-area"]) if each.dim == 10]
    mutant = random.Random(f"{seed} {form}").choice(smallest)
    result = kv.audit(mutating.FORMS[form](mutant), seed=seed, notes=False, stop_early=True)
    assert result.verdict == "refuted", mutant.change
    assert result.diagnosis.term


def test_a_small_wrong_term_is_not_taken_for_truncation(seed):
    """A stage at the wrong time leaves a tiny multiple of (dW^2 - h) / sqrt(h)."""
    late = [each for each in mutating.mutants(BUILT_IN["sriw1"]) if "`1.01 * t + h`" in each.change]
    result = kv.audit(replace(late[0], dim=10).tied(), seed=seed, notes=False, stop_early=True)
    assert result.verdict == "refuted", result.reason


@pytest.mark.parametrize("kind", ["transposes", "clocks"])
def test_a_structural_slip_is_refuted(kind, seed):
    slip = slipping.SLIPS[kind][0]
    assert kv.audit(slip.scheme(), seed=seed, notes=False, stop_early=True).verdict == "refuted"
