import pytest
import torch

import kolmoverify as kv
from kolmoverify.simulation import gradients


def number(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@kv.scheme(init=lambda sde, t, x: sde.drift(t, x))
def two_step(sde, t, x, h, noise, earlier):
    drift = sde.drift(t, x)
    return x + (3 * drift - earlier) * h / 2 + sde.diffuse(t, x, noise.dW), drift


@pytest.mark.parametrize("scheme", ["euler", "milstein", "implicit-euler", "sriw1", two_step])
def test_gradients_match_differences_on_the_same_noise(scheme, seed, monkeypatch):
    monkeypatch.setattr(gradients, "GRAPH_ENTRIES", 2**11)  # several blocks

    def run(x0, rate, volatility):
        sde = kv.SDE(lambda t, x: rate * x.roll(1, 1).sin(), lambda t, x: volatility * x.cos(), 2)
        job = {"T": 1.0, "steps": 6, "paths": 5, "seed": seed, "save_at": [1.0, 0.0, 0.3, 1.0]}
        return kv.simulate(sde, scheme, x0=x0, differentiable=True, **job)

    inputs = number([0.3, 0.8]), number(0.7), number([0.2, 0.4])
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("compile", [True, False])
def test_each_tensor_counts_once_and_none_is_missed(compile, seed):
    raw, late, x0 = number(0.1), number(2.0), number([[1.0], [3.0]])
    rate = raw.exp()

    def drift(t, x):
        switched_on = late * (t >= 0.75) if compile else late if t >= 0.75 else 0
        return rate + raw + switched_on + torch.zeros_like(x)

    sde = kv.SDE(drift, lambda t, x: torch.ones_like(x), 1)
    job = {"x0": x0, "T": 1.0, "steps": 40, "paths": 2, "seed": seed, "compile": compile}
    ends = kv.simulate(sde, differentiable=True, **job)
    assert torch.equal(ends, kv.simulate(sde, **job))
    found = torch.autograd.grad(ends.mean(), [raw, rate, late, x0])
    expected = [1 + rate.item(), 1, 0.25, 0.5, 0.5]
    assert torch.cat([each.flatten() for each in found]).tolist() == pytest.approx(expected)


def test_a_start_may_list_tensors():
    spot, sde = number(2.0), kv.SDE(lambda t, x: x.flip(1), lambda t, x: 0 * x, 2)
    kv.simulate(sde, x0=[spot, 0.0], T=1.0, steps=1, paths=1, differentiable=True).sum().backward()
    assert spot.grad == 2


def test_a_network_in_the_drift_gets_the_gradient_of_a_plain_loop(seed):
    torch.manual_seed(seed)
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    sde = kv.SDE(lambda t, x: network(x), lambda t, x: torch.ones_like(x), 2)
    job = {"T": 1.0, "steps": 20, "paths": 7, "seed": seed, "dtype": "float32", "x0": 0.0}
    ends = kv.simulate(sde, differentiable=True, **job)
    brownian = kv.SDE(lambda t, x: 0 * x, sde.given_diffusion, 2)
    x = torch.zeros(7, 2)
    for dW in kv.simulate(brownian, save_at=torch.linspace(0, 1, 21), **job).diff(dim=1).unbind(1):
        x = x + network(x) / 20 + dW
    found, expected = (
        torch.autograd.grad(y.square().sum(), network.parameters()) for y in (ends, x)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
