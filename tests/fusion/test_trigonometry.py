import numpy as np
import pytest
import torch

from tests.fusion.helpers import compiled


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_huge_arguments_are_reduced_exactly(name, seed):
    random = np.random.default_rng(seed)
    x = random.choice([-1, 1], 4096) * 10 ** random.uniform(9, 308.2, 4096)
    x[::3] = random.normal(size=len(x[::3]))  # in the same vectors as the huge ones
    found = compiled(lambda t, h, x: getattr(x, name)(), torch.from_numpy(x)[:, None])[:, 0]
    # The reduced argument is a float64 up to pi, from a product that is rounded twice.
    np.testing.assert_allclose(found, getattr(np, name)(x), rtol=0, atol=4 * np.finfo(float).eps)


@pytest.mark.parametrize(("name", "first_peak"), [("sin", np.pi / 2), ("cos", 0.0)])
def test_a_peak_is_met_and_never_passed(name, first_peak):
    offsets = np.concatenate([[0], np.geomspace(1e-17, 1e-4, 63)])
    x = torch.from_numpy(first_peak + np.pi * np.arange(-8, 8)[:, None] + offsets)
    found = compiled(lambda t, h, x: getattr(x, name)(), x.view(-1, 1)).view(x.shape).abs()
    assert (found[:, 0] == 1).all() and (found <= 1).all()
