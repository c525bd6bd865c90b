import numpy as np
import pytest
import torch

from kolmoverify.auditing.samplers import law_finding, statistics_of
from kolmoverify.noise import NEEDS, BrownianPaths, Noise, Normals, join_steps
from kolmoverify.runtime import Runtime


def increments(seed, steps, paths, h=1.0, needs=("A",), m=3):
    normals = Normals(seed, torch.float64, Runtime.of(), compiled=True)
    return BrownianPaths(normals, m).increments(range(steps), h, range(paths), needs)


def joined_by(factor, fine):
    places = [k % factor for k in range(len(fine["dW"]))]
    shares, ends = [k / (k + 1) for k in places], [k == factor - 1 for k in places]
    return join_steps({}, fine, shares, ends)[1]


def verdicts(drawn):
    steps = [{name: value[k] for name, value in drawn.items()} for k in range(len(drawn["dW"]))]
    return {
        check: law_finding(check, found).verdict for check, found in statistics_of(steps).items()
    }


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_fine_and_joined_steps_have_the_brownian_law(factor, seed):
    joined = joined_by(factor, increments(seed, 2 * factor, 2**17, 1 / factor))
    assert set(verdicts(joined).values()) == {"holds"}


def test_the_law_check_rejects_a_flipped_area(seed):
    drawn = increments(seed, 2, 2**17)
    assert verdicts(drawn | {"A": -drawn["A"]})["area"] == "refuted"


def test_joining_matches_the_integrals_of_a_piecewise_linear_path(seed):
    dW = increments(seed, 7, 5, 1 / 7, ())["dW"]
    joined = joined_by(7, {"dW": dW, "H": 0 * dW, "A": dW.new_zeros(7, 5, 3, 3)})
    middle = dW.cumsum(0) - dW / 2
    iterated = torch.einsum("kpi,kpj->pij", middle, dW)
    torch.testing.assert_close(joined["H"][0], middle.mean(0) - dW.sum(0) / 2)
    torch.testing.assert_close(joined["A"][0], (iterated - iterated.mT) / 2)


def test_uneven_steps_join_to_the_brownian_law(seed):
    sizes = np.array([0.1, 0.6, 0.3, 0.95, 0.05])
    fine = increments(seed, 5, 2**17, sizes)
    joined = join_steps({}, fine, [0, 1 / 7, 0.7, 0, 0.95], [False, False, True, False, True])[1]
    assert set(verdicts(joined).values()) == {"holds"}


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
