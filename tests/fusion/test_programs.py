import numpy as np
import pytest

from kolmoverify.fusion import operations
from tests.fusion.programs import OPERATIONS, faults

LENGTH = 12


def programs(seed):
    """Between them they hold every operation once."""
    names = np.random.default_rng(seed).permutation(list(OPERATIONS))
    return [part.tolist() for part in np.array_split(names, len(names) // LENGTH)]


def all_faults(seed):
    return [f for k, names in enumerate(programs(seed)) for f in faults(names, [seed, k])]


def test_compiled_programs_equal_eager_ones_with_special_values(seed, monkeypatch):
    used = set()

    def noting(name, rule):
        return lambda *operands: used.add(name) or rule(*operands)

    for rules in (operations.POINTWISE, operations.ALONG_AXES):
        for name, rule in rules.items():
            monkeypatch.setitem(rules, name, noting(name, rule))
    assert all_faults(seed) == []
    assert {*operations.POINTWISE, *operations.ALONG_AXES} - used == set()


@pytest.mark.parametrize(
    ("name", "rule", "operation"),
    [
        ("mul", lambda x, y: y if y.number == 0 else x * y, "times constants"),
        ("maximum", lambda x, y: (x < y).select(y, x), "maximum"),
        ("pow", lambda x, y: operations.exp(y * operations.log(x)), "pow"),
    ],
)
def test_a_rule_that_is_wrong_only_at_special_values_is_caught(
    name, rule, operation, seed, monkeypatch
):
    monkeypatch.setitem(operations.POINTWISE, name, rule)
    assert faults([operation] * 6, seed)


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(100))
def test_many_programs(batch, seed):
    assert all_faults(1000 * seed + batch) == []
