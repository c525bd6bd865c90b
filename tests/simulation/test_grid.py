import numpy as np
import pytest

from kolmoverify.simulation import Grid


def points(grid):
    return np.append(grid.times(), grid.T)


def test_dates_join_a_uniform_grid(seed):
    dates = np.random.default_rng(seed).uniform(2, 7, 9)
    grid = Grid.uniform(3.0, 6.0, 12, dates)
    expected = np.union1d(np.linspace(3, 6, 13), dates[(dates > 3) & (dates < 6)])
    np.testing.assert_allclose(points(grid), expected, rtol=1e-15)
    np.testing.assert_allclose(grid.sizes_of(), np.diff(expected), rtol=0, atol=1e-14)
    assert grid.nearest(expected - 3).tolist() == list(range(len(grid) + 1))


def test_a_date_within_rounding_of_a_point_is_that_point():
    late = np.nextafter(0.5, 1)
    grid = Grid.uniform(0.0, 1.0, 4, [0.5, late])
    assert grid.is_uniform and grid.times().tolist() == [0, 0.25, late, 0.75 + 2**-53]
    assert len(Grid.uniform(0.0, 1.0, 4, [0.5 + 1e-12])) == 5


def test_every_step_between_dates_is_refined():
    coarse = Grid.between(0.0, 1.0, 3, [0.1, 0.9])
    np.testing.assert_allclose(coarse.sizes_of(), [0.1, *[0.8 / 3] * 3, 0.1])
    np.testing.assert_allclose(points(coarse.refined(4))[::4], points(coarse))


@pytest.mark.parametrize("dates", [(), (0.123, 0.5, 0.77)])
@pytest.mark.parametrize(("fine", "coarse"), [(12, 4), (12, 5), (10**6, 10**6 - 1), (2**30, 2**9)])
def test_a_grid_refines_those_that_divide_it(fine, coarse, dates):
    grids = [Grid.uniform(0.0, 1.0, steps, dates) for steps in (fine, coarse)]
    assert grids[0].refines(grids[1]) == (fine % coarse == 0)
