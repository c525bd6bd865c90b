import itertools

import pytest
import torch

from kolmoverify.auditing.samplers import law_finding, statistics_of
from kolmoverify.noise import NEEDS, BrownianPaths, Coarsener, Noise, Normals


def increments(seed, steps, paths, h=1.0, needs=("A",), m=3):
    return BrownianPaths(Normals(seed), m, h).increments(range(steps), range(paths), needs)


def verdicts(drawn):
    steps = [{name: value[k] for name, value in drawn.items()} for k in range(len(drawn["dW"]))]
    return {
        check: law_finding(check, found).verdict for check, found in statistics_of(steps).items()
    }


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_fine_and_joined_steps_have_the_brownian_law(factor, seed):
    joined = Coarsener(factor).push(increments(seed, 2 * factor, 2**17, 1 / factor))
    assert set(verdicts(joined).values()) == {"holds"}


def test_the_law_check_rejects_a_flipped_area(seed):
    drawn = increments(seed, 2, 2**17)
    assert verdicts(drawn | {"A": -drawn["A"]})["area"] == "refuted"


def test_joining_matches_the_integrals_of_a_piecewise_linear_path(seed):
    dW = increments(seed, 7, 5, 1 / 7, ())["dW"]
    joined = Coarsener(7).push({"dW": dW, "H": 0 * dW, "A": dW.new_zeros(7, 5, 3, 3)})
    middle = dW.cumsum(0) - dW / 2
    iterated = torch.einsum("kpi,kpj->pij", middle, dW)
    torch.testing.assert_close(joined["H"][0], middle.mean(0) - dW.sum(0) / 2)
    torch.testing.assert_close(joined["A"][0], (iterated - iterated.mT) / 2)


@pytest.mark.parametrize("cuts", [(1,), (4, 8), (2, 3, 4, 13), tuple(range(1, 15))])
def test_chunks_do_not_change_a_bit(cuts, seed):
    fine, coarsener = increments(seed, 15, 4), Coarsener(5)
    pieces = [
        coarsener.push({name: value[a:b] for name, value in fine.items()})
        for a, b in itertools.pairwise((0, *cuts, 15))
    ]
    for name, whole in Coarsener(5).push(fine).items():
        assert torch.equal(torch.cat([piece[name] for piece in pieces if piece]), whole)


def test_an_input_does_not_depend_on_the_others(seed):
    everything = increments(seed, 3, 9, needs=NEEDS)
    for name in NEEDS:
        assert torch.equal(increments(seed, 3, 9, needs=(name,))[name], everything[name])


def test_discrete_inputs_have_their_laws(seed):
    h, paths = 0.25, 2**16
    drawn = increments(seed, 1, paths, h, ("Z", "two_point", "three_point", "V"))
    noise = Noise.of({name: value[0] for name, value in drawn.items()}, torch.tensor(h).double())
    assert noise.two_point.unique().tolist() == [-0.5, 0.5]
    assert noise.three_point.unique().tolist() == pytest.approx([-(0.75**0.5), 0, 0.75**0.5])
    assert (noise.three_point == 0).double().mean() == pytest.approx(2 / 3, abs=2.5 / paths**0.5)
    assert torch.equal(noise.V, -noise.V.mT)
    assert noise.V[:, 0, 1].unique().tolist() == [-h, h]
    columns = torch.cat(
        [noise.dW, noise.Z, noise.two_point, noise.three_point, noise.V[:, 0, 1:]], 1
    )
    assert (torch.corrcoef(columns.T) - torch.eye(14)).abs().max() < 5.5 / paths**0.5
    with pytest.raises(AttributeError, match=r"needs=\('H',\)"):
        _ = noise.H
