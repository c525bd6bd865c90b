"""Wrong schemes that a small battery passes, and right ones that large steps make look wrong."""

import math

import pytest
import torch

import kolmoverify as kv
from kolmoverify import problems


def euler(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + sde.diffuse(t, x, noise.dW)


def keeps_the_diagonal_of_a_square_matrix(sde, t, x, h, noise):
    b = sde.diffusion(t, x)
    b = b.diagonal(0, 1, 2).diag_embed() if b.shape[1] == b.shape[2] else b
    return x + sde.drift(t, x) * h + (b * noise.dW[:, None]).sum(2)


def stops_after_three_noises(sde, t, x, h, noise):
    return x + sde.drift(t, x) * h + (sde.diffusion(t, x) * noise.dW[:, None])[..., :3].sum(2)


def stops_the_clock_at_one(sde, t, x, h, noise):
    return euler(sde, t.clamp(max=1), x, h, noise)


def clips_the_drift(sde, t, x, h, noise):
    return x + sde.drift(t, x).clamp(-10, 10) * h + sde.diffuse(t, x, noise.dW)


def clips_the_state(sde, t, x, h, noise):
    y = x.clamp(-500, 500)
    return x + euler(sde, t, y, h, noise) - y


@pytest.mark.parametrize(
    "step",
    [
        keeps_the_diagonal_of_a_square_matrix,
        stops_after_three_noises,
        stops_the_clock_at_one,
        clips_the_drift,
        clips_the_state,
    ],
)
def test_slips_that_need_another_shape_time_or_scale(step, seed):
    result = kv.audit(step, strong=0.5, weak=1.0, seed=seed, notes=False, stop_early=True)
    assert result.verdict == result["limit"].verdict == "refuted"


def test_a_refuted_wide_class_does_not_vouch_for_narrow_ones(seed):
    result = kv.audit(clips_the_drift, strong=0.5, noise="commutative", seed=seed, notes=False)
    assert result["strong: scalar noise"].verdict == "refuted"
    assert result.holds_for == ()


@pytest.mark.parametrize(
    "level",
    [lambda h: h**-0.25, lambda h: 2 * h.log().abs().sqrt() + 2],
    ids=["power", "logarithm"],
)
def test_truncating_at_a_level_that_grows_holds(level, seed):
    def truncated(sde, t, x, h, noise):
        y = x.clamp(-level(h), level(h))
        return x + euler(sde, t, y, h, noise) - y

    result = kv.audit(truncated, strong=0.5, weak=1.0, noise="scalar", seed=seed, notes=False)
    assert result.verdict == "holds", result.reason


def test_state_does_not_hide_a_fault_of_three_per_cent(seed):
    @kv.scheme(strong=1.0, weak=1.0, noise="scalar", init=lambda sde, t, x: torch.zeros_like(x))
    def step(sde, t, x, h, noise, state):
        correction = sde.ito_correction(t, x) * (noise.dW**2 - h)
        return euler(sde, t, x, h, noise) + 1.03 * correction, state

    assert kv.audit(step, seed=seed, notes=False, stop_early=True).verdict == "refuted"


def test_nine_dimensions_do_not_hide_an_overstated_order(seed):
    model = kv.SDE(lambda t, x: x, lambda t, x: 0.1 * x, dim=9)
    overstated = kv.scheme(euler, strong=1.0, weak=1.0, sde=model)
    assert kv.audit(overstated, seed=seed, notes=False).verdict == "refuted"


def mean_reverting(dim):
    return kv.SDE(lambda t, x: -x, lambda t, x: torch.ones_like(x), dim=dim)


def test_nine_dimensions_do_not_hide_too_much_noise(seed):
    @kv.scheme(weak=1.0, noise="additive", needs=("two_point",), sde=mean_reverting(9))
    def step(sde, t, x, h, noise):
        return x - x * h + 1.1 * noise.two_point

    assert kv.audit(step, seed=seed, notes=False).verdict == "refuted"


def test_a_wrong_limit_is_blamed_and_no_order_holds(seed):
    @kv.scheme(strong=1.0, weak=1.0, noise="additive", sde=mean_reverting(16))
    def step(sde, t, x, h, noise):
        return x - x * h + 1.05 * noise.dW

    result = kv.audit(step, seed=seed, notes=False)
    assert result.reason.startswith("It converges to the right solution: refuted")
    for kind in ("strong", "weak"):
        finding = result[f"{kind}: your equation"]
        assert finding.verdict != "holds" and "limit" in finding.reason


@pytest.mark.parametrize(("name", "cycles"), [("platen", 12), ("heun", 64), ("heun", 128)])
def test_fast_seasons_refute_no_right_scheme(name, cycles, seed):
    model = kv.SDE(lambda t, x: (2 * math.pi * cycles * t).sin() - x, lambda t, x: 0.3 * x, dim=1)
    result = kv.audit(name, sde=model, battery=False, seed=seed, notes=False)
    assert result.verdict == "holds", result.reason


@pytest.mark.parametrize("threshold", [0.05, 0.005])
def test_an_error_constant_that_changes_with_h_refutes_nothing(threshold, seed):
    @kv.scheme(strong=0.5, weak=1.0, noise="scalar", needs=("Z",))
    def splits_large_steps(sde, t, x, h, noise):
        early = noise.dW / 2 + h.sqrt() / 2 * noise.Z
        halfway = euler(sde, t, x, h / 2, kv.Noise(dW=early))
        split = euler(sde, t + h / 2, halfway, h / 2, kv.Noise(dW=noise.dW - early))
        is_large = sde.drift(t, x).norm(dim=1, keepdim=True) * h > threshold
        return torch.where(is_large, split, euler(sde, t, x, h, noise))

    result = kv.audit(splits_large_steps, seed=seed, notes=False)
    assert result.verdict == "holds", result.reason


def test_rounding_in_many_stages_refutes_nothing(seed):
    stages = 8

    def chebyshev_flow(f, t, x, h):
        slope = f(t, x)
        before, now = x, x + h / stages**2 * slope
        for j in range(1, stages):
            before, now = (
                now,
                2 * now - before + 2 * h / stages**2 * f(t + h * (j / stages) ** 2, now),
            )
        return now + (1 / 3 + 1 / (6 * stages**2)) * h * (f(t + h, now) - slope)

    @kv.scheme(weak=2.0, noise="scalar")
    def strang(sde, t, x, h, noise):
        def b(y):
            return sde.diffusion(t + h / 2, y)[:, :, 0]

        y, dW, root = chebyshev_flow(sde.drift, t, x, h / 2), noise.dW, h.sqrt()
        up, down = b(y + b(y) * root), b(y - b(y) * root)
        y = y + (up + down + 2 * b(y)) * dW / 4 + (up - down) * (dW * dW - h) / (4 * root)
        return chebyshev_flow(sde.drift, t + h / 2, y, h / 2)

    result = kv.audit(strang, seed=seed, notes=False)
    assert result.verdict == "holds", result.reason


def test_a_problem_may_start_late(seed):
    late = kv.Problem(kv.SDE(lambda t, x: t.cos() - x, lambda t, x: 0.3 * x, 1), 1.0, 4.0, t0=3.0)
    options = {"sde": late, "battery": False, "notes": False, "seed": seed}
    assert kv.audit("euler", **options).verdict == "holds"
    assert kv.audit(stops_the_clock_at_one, **options).verdict == "refuted"


def test_the_plot_under_a_refutation_shows_its_problem_and_its_unit(seed):
    def corrects_only_in_one_dimension(sde, t, x, h, noise):
        correction = sde.ito_correction(t, x) * (noise.dW**2 - h)
        return euler(sde, t, x, h, noise) + (correction if sde.dim == 1 else 0)

    options = {"strong": 1.0, "noise": "scalar", "notes": False}
    result = kv.audit(corrects_only_in_one_dimension, seed=seed, **options)
    finding = result["strong: scalar noise"]
    (plot,) = finding.plots
    assert plot.series[0].label == f"errors: {result.diagnosis.problem}" == "errors: rotation"
    assert any("rotation, the plot's unit" in line for line in finding.details)


def test_differences_are_not_called_errors(seed):
    options = {"sde": problems.ornstein_uhlenbeck(), "battery": False, "notes": False}
    (plot,) = kv.audit("sra1", seed=seed, **options)["strong: Ornstein-Uhlenbeck"].plots
    assert plot.title.startswith("Difference") and plot.series[0].label.startswith("differences")
