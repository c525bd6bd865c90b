"""A quick sample of the honesty study."""

import importlib
from pathlib import Path

import pytest

STUDIES = Path(__file__).parents[2] / "studies"


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    return importlib.import_module("honesty_mlmc")


def test_no_run_is_reached_and_wrong(study, seed):
    """A case of each of six kinds. The bound on the cost keeps a hard draw short."""
    numbers = [25 * seed + place for place in (0, 4, 14, 18, 22, 24)]
    results = [study.run_case(number, max_cost=2e7) for number in numbers]
    assert not any(each.is_wrong for each in results)
    assert sum(each.reached for each in results) >= 2


def test_a_run_without_the_search_is_caught(study, monkeypatch, seed):
    from kolmoverify.multilevel import Run

    monkeypatch.setattr(Run, "_count_rare_outcomes", lambda run: None)
    rare = [25 * (seed + turn) + place for turn in range(8) for place in range(4, 9)]
    assert any(study.run_case(number, max_cost=1e6).is_wrong for number in rare)
