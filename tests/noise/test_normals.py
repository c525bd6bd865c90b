import math

import numpy as np
import pytest
import torch
from scipy import stats

from kolmoverify.evidence import quantile
from kolmoverify.noise import Normals
from kolmoverify.noise.philox import direction, philox, radius
from kolmoverify.runtime import Runtime

Z = quantile(1e-6)


def normals_of(seed, dtype=torch.float64, compiled=True):
    return Normals(seed, dtype, Runtime.of(), compiled)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_published_answers(counter, key, expected):
    words = philox(*torch.tensor(counter), *key)
    assert " ".join(f"{int(word):08x}" for word in words) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("first_path", [0, 5 * 2**32 - 3001])
def test_kernel_and_tensors_give_the_same_bits(dtype, first_path, seed):
    request = (2**32 - 1, range(5, 45), range(first_path, first_path + 3001), 3, 0.37)
    assert torch.equal(*(normals_of(2**63 + seed, dtype, c).draw(*request) for c in (True, False)))


def test_any_part_of_the_table_can_be_read_alone(seed):
    normals = normals_of(seed)
    whole = normals.draw(3, range(11), range(100), 3)
    assert torch.equal(normals.draw(3, range(5, 10), range(37, 54), 3), whole[5:10, 37:54])


@pytest.fixture(scope="module")
def sample(seed):
    return normals_of(seed).draw(0, range(64), range(2**18), 1)[..., 0]


def normal_moment(power):
    return 0 if power % 2 else math.prod(range(1, power, 2))


def moments_fit(sample):
    def error(power):
        return math.sqrt((normal_moment(2 * power) - normal_moment(power) ** 2) / sample.numel())

    return all(abs((sample**k).mean() - normal_moment(k)) < Z * error(k) for k in range(1, 7))


def tails_fit(sample):
    counts = [((sign * sample > x).sum().item(), x) for x in (1, 2, 3, 4, 4.5) for sign in (1, -1)]
    return all(
        stats.binomtest(n, sample.numel(), stats.norm.sf(x)).pvalue > 1e-6 for n, x in counts
    )


def independent(left, right):
    """No correlation between the values, nor between their squares."""
    pairs = [(left, right), ((left**2 - 1) / 2**0.5, (right**2 - 1) / 2**0.5)]
    return all(abs((u * v).mean()) < Z / left.numel() ** 0.5 for u, v in pairs)


def test_moments(sample):
    assert moments_fit(sample)
    assert not moments_fit(1.003 * sample)


def test_tails(sample):
    assert tails_fit(sample)
    assert not tails_fit(sample.clamp(-4.4, 4.4))


def test_independence_across_paths_steps_streams_and_seeds(sample, seed):
    for lag in (1, 2, 3, 4):
        assert independent(sample[lag:], sample[:-lag])
        assert independent(sample[:, lag:], sample[:, :-lag])
    assert independent(sample, normals_of(seed).draw(1, range(64), range(2**18), 1)[..., 0])
    assert independent(sample, normals_of(seed + 1).draw(0, range(64), range(2**18), 1)[..., 0])
    assert not independent(sample[1:], sample[1:].sign() * sample[:-1].flip(0).roll(1, 1).abs())
    assert not independent(sample[1:], sample[:-1].sign() * sample[1:].abs())


def radius_moments(powers):
    """Exactly, over all 2^31 words. Those that round to the same float are taken together."""
    totals = np.zeros(len(powers))
    blocks = [(start, 1) for start in range(0, 2**24, 2**22)]
    blocks += [
        (2**e + half * 2 ** (e - 1), 2 ** (e - 23)) for e in range(24, 31) for half in (0, 1)
    ]
    for start, spacing in blocks:
        words = start + spacing * torch.arange(2**22)
        # Words round to the nearest float, which is the trapezoidal rule.
        ends = radius(torch.tensor([start, min(start + spacing * 2**22, 2**31 - 1)])).double()
        values = radius(words).double()
        for i, power in enumerate(powers):
            edge = (ends[1] ** power - ends[0] ** power) / 2 if spacing > 1 else 0
            totals[i] += spacing * float((values**power).sum() + edge)
    return totals / 2**31


def test_resolution_and_cut_off_bias_no_moment_by_as_much_as_a_trillion_paths_could_see():
    powers = (2, 4, 6)
    x, y = (part.double() for part in direction(torch.arange(2**23)))
    for power, radial in zip(powers, radius_moments(powers), strict=True):
        moment = radial * float((x**power + y**power).mean()) / 2
        sampling_error = math.sqrt((normal_moment(2 * power) - normal_moment(power) ** 2) / 1e12)
        assert abs(moment - normal_moment(power)) < sampling_error


def test_each_normal_is_within_float32_rounding_and_the_tail_reaches_6_66(seed):
    words = torch.randint(2**31, (2**20,), generator=torch.Generator().manual_seed(seed))
    words = torch.cat([words, torch.arange(1000)])
    exact = -2 * ((words.double() + 0.5) / 2**31).log()
    assert ((radius(words).double() ** 2 - exact).abs() < 4e-7 * (1 + exact)).all()
    assert torch.hypot(*(part.double() for part in direction(2 * words))).sub(1).abs().max() < 2e-7
    assert radius(torch.tensor([0, 2**31 - 1])).tolist() == pytest.approx([6.6604, 0], abs=1e-4)
