"""The level sampler, and the tilts of its noise."""

import json

import pytest
import torch
from scipy.stats import norm

import kolmoverify as kv
from kolmoverify.evidence import Moments
from kolmoverify.multilevel import Grids, LevelSampler, Tilt, reader, search_tails
from kolmoverify.multilevel.trial_tilts import TrialTilts
from kolmoverify.schemes import BUILT_IN
from kolmoverify.simulation import Setup
from tests.multilevel.helpers import GBM, brownian, first

GRIDS = Grids(0.0, 1.0, dates=[0.3])


def sampler(sde, payoff, seed, scheme=BUILT_IN["euler"], **options):
    return LevelSampler(Setup.of(sde, 0.0, 1.0), scheme, reader(payoff, 1.0), seed, **options)


def surveying(noise_dim):
    trials = TrialTilts(GRIDS[2], noise_dim)
    return Tilt.mixing([(1, trials.plain()), (1, trials.survey()), (0.5, trials.scaled())])


def test_twins_cancel_what_is_odd_and_each_path_has_its_start(seed):
    starts = torch.arange(5.0).double()[:, None]
    twins = sampler(brownian(), first, seed, antithetic=True)
    torch.testing.assert_close(twins.terms(GRIDS.level(2), range(3, 8), 0, starts), first(starts))


def test_a_payoff_cannot_hide_a_path_that_blew_up(seed):
    starts = torch.tensor([[1.0], [torch.inf]]).double()
    terms = sampler(GBM, lambda x: first(x) > 0, seed).terms(GRIDS.level(2), range(2), 0, starts)
    assert terms.isnan().tolist() == [False, True]


def test_a_tilted_path_does_not_depend_on_its_batch(seed):
    plain, tilt = sampler(brownian(), first, seed), surveying(1)
    whole, part = (plain.terms(GRIDS.level(2), range(a, 40), 0, tilt=tilt) for a in (0, 25))
    torch.testing.assert_close(whole[25:], part)


def test_weights_restore_the_plain_law(seed):
    def payoff(x):
        return (x.sum(1) > 4 * 2**0.5) / norm.sf(4) + x[:, 0] ** 2

    tilt, paths = surveying(2), range(20_000)
    (samples,) = sampler(brownian(2), payoff, seed).blocks(GRIDS.level(2), paths, 0, tilt=tilt)
    weighted, unweighted = Moments.of(samples.term()), Moments.of(samples.fine)
    assert abs(weighted.mean - 2) < 5 * weighted.standard_error < 1
    assert abs(unweighted.mean - 2) > 5 * unweighted.standard_error
    assert samples.weights.max() <= 1 / tilt.plain_share


def test_tilted_areas_join_exactly(seed):
    """This step gives W, its integral and its Lévy area without error, so all grids must agree."""

    @kv.scheme(needs=("H", "A"))
    def exact(sde, t, x, h, noise):
        dW = noise.dW
        integral = h * (x[:, 0] + dW[:, 0] / 2 + noise.H[:, 0])
        area = noise.A[:, 0, 1] + (x[:, 0] * dW[:, 1] - x[:, 1] * dW[:, 0]) / 2
        return x + torch.column_stack([dW, integral, area])

    sde = kv.SDE(lambda t, x: 0 * x, lambda t, x: x.new_ones(len(x), 4, 2), dim=4)
    blocks = sampler(sde, first, seed, exact).blocks(
        GRIDS.level(6, 2), range(64), 0, tilt=surveying(2)
    )
    torch.testing.assert_close(*next(blocks).ends)


def test_a_search_from_many_starts_gives_a_tilt_that_can_be_stored(seed):
    rare = sampler(brownian(), lambda x: first(x) + 1e7 * (first(x) > 5.5), seed, antithetic=True)
    starts = torch.linspace(-0.1, 0.1, 16).double()[:, None]
    tails = search_tails(rare, GRIDS.level(1), 1e-3, 0, starts)
    tilt = Tilt.from_header(json.loads(json.dumps(tails.tilt.header())))
    terms = Moments.of(rare.terms(GRIDS.level(1), range(10_000), 1, tilt=tilt))
    assert abs(terms.mean - 1e7 * norm.sf(5.5)) < 5 * terms.standard_error < 0.05


@pytest.mark.parametrize("mean", [3.0, 1e9])
def test_moments_of_a_large_block_keep_their_digits(mean, seed):
    values = torch.randn(2**17, generator=torch.Generator().manual_seed(seed)).double() + mean
    found, deviation = Moments.of(values), values - values.mean()
    sums = [float((deviation**power).sum()) for power in (2, 3, 4)]
    assert [found.m2, found.m3, found.m4] == pytest.approx(sums, abs=1e-5 * len(values))


def test_moments_along_rows_merge_like_those_of_each(seed):
    values = torch.randn(3, 50, generator=torch.Generator().manual_seed(seed)).double()
    merged = Moments.along(values[:, :20]) + Moments.along(values[:, 20:])
    for row, sample in enumerate(values):
        alone = Moments.of(sample)
        assert (merged.mean[row], merged.m4[row]) == pytest.approx((alone.mean, alone.m4))
