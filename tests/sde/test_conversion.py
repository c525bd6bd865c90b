import math

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems


def run(diffusion, x0, scheme="heun", drift=lambda t, x: 0 * x, dtype="float64", **options):
    sde = kv.SDE(drift, diffusion, 1, **options)
    return kv.simulate(sde, scheme, x0=x0, T=1.0, steps=2, paths=2, seed=0, dtype=dtype)


ROUGH = {
    "a root": lambda t, x: x.relu().sqrt(),
    "an unguarded root": lambda t, x: x.sqrt(),
    "the root of a modulus": lambda t, x: x.abs().sqrt(),
    "a power": lambda t, x: 2 * x.relu() ** 0.75,
    "both ends of an interval": lambda t, x: (1 - x * x).clamp(min=0).sqrt(),
    "a jump": lambda t, x: 1 + (x > 0.5).to(x),
    "a small jump on a curve": lambda t, x: x.cos() + 0.01 * x.sign(),
    "for a while": lambda t, x: x.abs().sqrt() if t > 0.5 else 1 + 0 * x,
}
LIPSCHITZ = {
    "a kink": lambda t, x: 0.5 + torch.where(x > 0, x, -2 * x),
    "a root of a positive": lambda t, x: (1 + x * x).sqrt() * t.cos(),
    "a root far away": lambda t, x: 0.1 * (x + 5).sqrt(),
    "a jump far away": lambda t, x: 1 + (x > 50).to(x),
    "a jump in time": lambda t, x: x * (1 + (float(t) > 0.5)),
    "a steep ramp": lambda t, x: 1 + 1 / (1 + (100 * x).sigmoid()),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ROUGH)
def test_a_conversion_where_the_diffusion_is_rough_is_refused(name, dtype):
    with pytest.raises(kv.InputError, match="Choose euler"):
        run(ROUGH[name], 0.2, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LIPSCHITZ)
def test_a_conversion_where_paths_meet_no_roughness_is_made(name, dtype):
    assert run(LIPSCHITZ[name], 0.2, dtype=dtype).isfinite().all()


@pytest.mark.parametrize("scheme", ["euler", "milstein"])
def test_a_rough_stratonovich_equation_is_left_to_heun(scheme):
    with pytest.raises(kv.InputError, match="Choose heun"):
        run(ROUGH["a jump"], 0.2, scheme, calculus="stratonovich")
    run(ROUGH["a jump"], 0.2, "heun", calculus="stratonovich")


@pytest.mark.parametrize("model", [problems.cir, problems.heston])
def test_fellers_condition_decides_near_zero(model):
    model(speed=2.0, mean=0.04, volatility=0.39).setup().fitting("heun")
    with pytest.raises(kv.InputError, match="root or a jump"):
        model(speed=2.0, mean=0.04, volatility=0.41).setup().fitting("heun")


def test_mlmc_and_solve_refuse_it_too():
    cir = problems.cir()
    with pytest.raises(kv.InputError, match="Choose euler"):
        kv.mlmc(cir.sde, cir.payoff, x0=0.1, T=1.0, rmse=0.1, scheme="heun")
    with pytest.raises(kv.InputError, match="Choose euler"):
        kv.solve(kv.Kolmogorov(cir.sde, cir.payoff, 0.05, 0.2, 1.0), scheme="heun", steps=1)


def test_milstein_keeps_the_mean_of_a_root_that_reaches_zero(seed):
    """Its conversion cancels. Heun's scheme gives about 0.002 here."""
    sde = problems.cir(speed=0.2, mean=0.02).sde
    ends = kv.simulate(sde, "milstein", x0=0.01, T=5.0, steps=100, paths=40_000, seed=seed)
    error = float(ends.std()) / 200
    assert float(ends.mean()) == pytest.approx(0.02 - 0.01 / math.e, abs=5 * error)
