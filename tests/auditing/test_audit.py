import functools
import math

import numpy as np
import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems
from kolmoverify.auditing import budget
from kolmoverify.schemes import BUILT_IN


@functools.cache
def audited(name, seed):
    # The reliability study audits the implicit steps on every class.
    noise = "scalar" if name in ("theta", "implicit-euler") else None
    notes = name in (
        "euler",
        "milstein",
        "implicit-euler",
        "tamed-euler",
        "full-truncation",
        "sra1",
    )
    return kv.audit(name, seed=seed, noise=noise, notes=notes)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_schemes_hold(name, seed):
    assert audited(name, seed).verdict == "holds", audited(name, seed).reason


def test_notes_give_the_known_answers(seed):
    euler, implicit, tamed = (
        audited(name, seed) for name in ("euler", "implicit-euler", "tamed-euler")
    )
    region = euler["stability"].plots[0].series[0]
    np.testing.assert_allclose(
        region.high, np.maximum(0, 1 - (1 + np.array(region.x)) ** 2), atol=1e-9
    )
    assert implicit["stability"].estimate == 1
    assert euler["superlinear drift"].estimate > 0.9
    assert implicit["superlinear drift"].estimate == tamed["superlinear drift"].estimate == 0
    assert euler["positivity"].estimate > 0
    assert "as rounding explains" in euler["float32"].reason
    assert euler["level variances"].estimate == pytest.approx(1, abs=0.25)
    assert audited("milstein", seed)["level variances"].estimate == pytest.approx(2, abs=0.25)
    assert len(euler["work and precision"].plots[0].series) == 3


def euler(sde, t, x, h, dW):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, dW)


@kv.scheme(strong=1.0, weak=1.0, noise="scalar", array="numpy")
def in_numpy(sde, t, x, h, noise):
    b = sde.diffusion(t, x)[:, :, 0]
    change = sde.diffusion(t, x + b * np.sqrt(h))[:, :, 0] - b
    return euler(sde, t, x, h, noise.dW) + change * (noise.dW**2 - h) / (2 * np.sqrt(h))


@kv.scheme(strong=1.0, noise="diagonal")
def with_autograd(sde, t, x, h, noise):
    y = x.detach().requires_grad_()
    b = sde.diffusion(t, y).diagonal(0, 1, 2)
    slope = torch.autograd.grad(b.sum(), y)[0] if b.requires_grad else 0 * y
    return euler(sde, t, x, h, noise.dW) + b * slope * (noise.dW**2 - h) / 2


@kv.scheme(strong=0.5, weak=1.0, noise="scalar", init=lambda sde, t, x: sde.drift(t, x))
def two_step(sde, t, x, h, noise, earlier):
    drift = sde.drift(t, x)
    return x + (3 * drift - earlier) * h / 2 + sde.diffuse(t, x, noise.dW), drift


@kv.scheme(weak=1.0, noise="scalar", needs=("two_point",))
def coin_flips(sde, t, x, h, noise):
    return euler(sde, t, x, h, noise.two_point)


@kv.scheme(weak=2.0, needs=("three_point", "V"))
def discrete_platen(sde, t, x, h, noise):
    return BUILT_IN["platen"](sde, t, x, h, kv.Noise(dW=noise.three_point, V=noise.V))


@kv.scheme(weak=1.0, noise="scalar", needs=("Z",))
def extra_normals(sde, t, x, h, noise):
    return euler(sde, t, x, h, 0.6 * noise.dW + 0.8 * noise.Z * math.sqrt(h))


@kv.scheme(strong=0.5, noise="scalar")
def balanced(sde, t, x, h, noise):
    move = euler(sde, t, x, h, noise.dW) - x
    return x + move / (1 + 0.5 * noise.dW.abs())


@kv.scheme(strong=0.5, weak=1.0, noise="scalar")
def truncated(sde, t, x, h, noise):
    radius, reach = 10 / h**0.25, (4 * h * h.log().abs()).sqrt() + h.sqrt()
    y = x.clamp(-radius, radius)
    return x + sde.drift(t, y) * h + sde.diffuse(t, y, noise.dW.clamp(-reach, reach))


@kv.scheme(strong=0.5, noise="scalar")
def tamed_by_a_fractional_power(sde, t, x, h, noise):
    drift = sde.drift(t, x)
    return x + drift * h / (1 + h**0.75 * drift.abs()) + sde.diffuse(t, x, noise.dW)


@kv.scheme(weak=1.0, noise="scalar")
def own_coin_flips(sde, t, x, h, noise):
    return euler(sde, t, x, h, noise.dW.sign() * h.sqrt())


@kv.scheme(noise="scalar")
def clipped_noise(sde, t, x, h, noise):
    return euler(sde, t, x, h, noise.dW.clamp(-3 * h.sqrt(), 3 * h.sqrt()))


WRITTEN = [
    own_coin_flips,
    in_numpy,
    with_autograd,
    two_step,
    coin_flips,
    discrete_platen,
    extra_normals,
    balanced,
    truncated,
    tamed_by_a_fractional_power,
]


@pytest.mark.parametrize("scheme", WRITTEN, ids=lambda scheme: scheme.name)
def test_schemes_as_people_write_them_hold(scheme, seed):
    result = kv.audit(scheme, seed=seed, notes=scheme in (in_numpy, two_step, coin_flips))
    assert result.verdict == "holds", result.reason
    if scheme is extra_normals:
        assert result["strong: scalar noise"].estimate == 0


@pytest.mark.parametrize(
    ("scheme", "claim"),
    [
        (two_step, {"strong": 1.0}),
        (clipped_noise, {"weak": 1.0}),
        (balanced, {"strong": 1.0}),
        (coin_flips, {"strong": 0.5}),
        (coin_flips, {"weak": 1.5}),
        (in_numpy, {"strong": 2.5}),
    ],
)
def test_and_their_overstated_orders_are_refuted(scheme, claim, seed):
    assert kv.audit(scheme, seed=seed, notes=False, stop_early=True, **claim).verdict == "refuted"


@pytest.mark.parametrize(("order", "verdict"), [(0.5, "refuted"), (1.0, "holds")])
def test_an_unsettled_weak_slope_is_followed_to_smaller_steps(order, verdict, seed):
    @kv.scheme(weak=1.0, init=lambda sde, t, x: 0 * x)
    def biased(sde, t, x, h, noise, state):
        return x + noise.dW + h * (h**2 + 0.07 * h**order), state

    motion = kv.Problem(kv.SDE(lambda t, x: 0 * x, lambda t, x: 0 * x + 1, 1), regular=True)
    assert kv.audit(biased, sde=motion, battery=False, notes=False, seed=seed).verdict == verdict


def test_a_weak_only_scheme_is_said_not_to_couple(seed, monkeypatch):
    def own_noise(sde, t, x, h, noise):
        return euler(sde, t, x, h, torch.randn_like(noise.dW) * h.sqrt())

    monkeypatch.setattr(budget, "ALLOWANCE", 0.5)
    result = kv.audit(own_noise, sde=problems.ornstein_uhlenbeck(), battery=False, seed=seed)
    assert result.verdict == "inconclusive" and "needs=" in result.reason
    assert "do not couple" in result["level variances"].reason
    assert "random numbers of its own" in result["independence"].reason


def test_whole_paths_recognise_a_stratonovich_limit(seed):
    @kv.scheme(strong=0.5, noise="scalar", init=lambda sde, t, x: x)
    def heun(sde, t, x, h, noise, state):
        return BUILT_IN["heun"](sde, t, x, h, noise), state

    assert "converges to the Stratonovich solution" in kv.audit(heun, seed=seed, notes=False).reason


def test_a_fault_that_one_step_never_meets_is_caught_on_whole_paths(seed):
    def late(sde, t, x, h, noise):
        return torch.where(
            t > 0.8, euler(sde, t, x, h, noise.dW), BUILT_IN["milstein-area"](sde, t, x, h, noise)
        )

    assert (
        kv.audit(
            kv.scheme(late, strong=1.0, noise="scalar", needs="A"), seed=seed, notes=False
        ).verdict
        == "refuted"
    )


def test_a_blow_up_blocks_holds(seed):
    def fragile(sde, t, x, h, noise):
        return euler(sde, t, x, h, noise.dW) + 0 * (6 - x).log()

    result = kv.audit(fragile, noise="scalar", seed=seed, notes=False)
    assert result.verdict == "inconclusive"
    assert "blow up" in result.reason


def test_unclaimed_orders_are_measured(seed):
    result = kv.audit(BUILT_IN["euler"].step, noise="scalar", seed=seed, notes=False)
    assert result.verdict == "holds"
    assert [result[f"{kind}: scalar noise"].estimate for kind in ("strong", "weak")] == [0.5, 1.0]


def test_beating_the_general_order_on_a_structured_problem_holds(seed):
    options = {"sde": problems.ornstein_uhlenbeck(), "battery": False, "notes": False}
    assert kv.audit("euler", strong=0.5, seed=seed, **options).verdict == "holds"


def test_an_exact_sampler_holds_at_any_order(seed):
    model = kv.SDE(lambda t, x: 0.1 * x, lambda t, x: 0.4 * x, 1)

    @kv.scheme(strong=3.0, weak=3.0, sde=model, positive=True)
    def exact(sde, t, x, h, noise):
        return x * torch.exp(0.02 * h + 0.4 * noise.dW)

    result = kv.audit(exact, seed=seed)
    assert result.verdict == "holds", result.reason
    assert "up to rounding" in result["strong: your equation"].reason


def test_a_positivity_claim_is_judged(seed):
    result = kv.audit(
        BUILT_IN["euler"].claiming(positive=True, noise="scalar"), seed=seed, notes=False
    )
    assert result.verdict == result["positivity"].verdict == "refuted"


OWN = {
    "stiff": kv.Problem(
        kv.SDE(lambda t, x: -100 * (x - t.cos()), lambda t, x: 1 + 0.5 * x.sin(), 1)
    ),
    "badly scaled": kv.Problem(problems.heston().sde, [1e6, 0.09], payoff=lambda x: x[:, 0] > 1e6),
    "far from zero": problems.rainbow(3),
    "a coordinate at rest, up to rounding": kv.SDE(
        lambda t, x: torch.stack([-x[:, 0], x.sum(1) - x[:, 0] - x[:, 1]], 1),
        lambda t, x: x * torch.tensor([0.5, 0.0]),
        2,
    ),
    "many dimensions": problems.rainbow(12),
    "NumPy coefficients": kv.SDE(
        lambda t, x: torch.from_numpy(np.cos(x.numpy())), lambda t, x: x * math.cos(t), 1
    ),
}


@pytest.mark.parametrize("name", OWN)
def test_on_a_users_own_equation(name, seed):
    options = {"sde": OWN[name], "battery": False, "seed": seed}
    result = kv.audit("euler", **options)
    assert result.verdict == "holds", result.reason
    assert kv.audit("euler", strong=1.0, notes=False, **options).verdict == "refuted"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("switch", "verdict"),
    [
        (lambda x: 2 * x.sign(), "inconclusive"),
        (lambda x: 0.03 * x.sign(), "inconclusive"),
        (lambda x: (3 * x).tanh(), "holds"),
        (lambda x: x.abs(), "holds"),
    ],
    ids=["jump", "small jump", "smooth", "kink"],
)
def test_a_jump_in_the_drift_denies_order_one(switch, verdict, tied, seed):
    model = kv.SDE(lambda t, x: -x.sin() - switch(x - 1.2), lambda t, x: torch.ones_like(x), 1)

    def euler(sde, t, x, h, noise):
        return x + sde.drift(t, x) * h + noise.dW

    scheme = kv.scheme(euler, strong=1.0, noise="additive", sde=model if tied else ())
    result = kv.audit(scheme, sde=None if tied else model, battery=False, notes=False, seed=seed)
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize("name", ["euler", "milstein", "heun", "platen"])
def test_noise_that_vanishes_at_the_start_refutes_nothing(name, seed):
    model = kv.Problem(kv.SDE(lambda t, x: 1 - x, lambda t, x: x.sin() / 2, 1), x0=0.0)
    result = kv.audit(name, sde=model, battery=False, notes=False, seed=seed)
    assert result.verdict == "holds", result.reason


@pytest.mark.parametrize(
    ("name", "diffusion"),
    [
        ("sra1", lambda t, x: t.sqrt() + 0 * x),
        ("sriw1", lambda t, x: 0.3 + 0.5 * (x - 0.8).abs()),
    ],
)
def test_a_kink_is_not_blamed_on_the_scheme(name, diffusion, seed):
    model = kv.SDE(lambda t, x: -x, diffusion, 1)

    def verdict(regular):
        problem = kv.Problem(model, regular=regular)
        return kv.audit(name, sde=problem, battery=False, notes=False, seed=seed).verdict

    assert (verdict(None), verdict(True)) == ("inconclusive", "refuted")


def test_a_jump_in_time_joins_the_grids_and_costs_no_order(seed):
    model = kv.SDE(lambda t, x: -x, lambda t, x: x * torch.where(t < 0.37, 0.2, 0.4), 1)
    assert kv.audit("heun", sde=model, battery=False, notes=False, seed=seed).verdict == "holds"


def test_heavy_tails_do_not_excuse_a_smooth_equation(seed):
    wild = kv.SDE(lambda t, x: 0.1 * x, lambda t, x: x, 1)
    for each in range(seed, seed + 8):
        result = kv.audit("euler", sde=wild, battery=False, notes=False, seed=each)
        assert result.verdict == "holds", result.reason


def test_an_equation_outside_the_theorems_only_informs(seed):
    options = {
        "sde": kv.Problem(problems.cir().sde, 0.1),
        "noise": "scalar",
        "notes": False,
        "seed": seed,
    }
    beside_battery = kv.audit("euler", **options)
    assert (beside_battery.verdict, beside_battery["strong: your equation"].role) == (
        "holds",
        "note",
    )
    assert kv.audit("euler", battery=False, **options).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "euler", "strong": 0.6}, "multiple of 0.5"),
        ({"scheme": "euler", "noise": "diag"}, "choose from additive"),
        ({"scheme": "sra1", "sde": problems.gbm(), "battery": False}, "has scalar noise"),
        ({"scheme": "euler", "sde": 3}, "kv.SDE or a kv.Problem"),
        ({"scheme": lambda sde, t, x, h, noise: x * torch.nan}, "returned NaN"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(kv.InputError, match=message):
        kv.audit(**arguments)
