import math

import numpy as np
import pytest
import torch

import kolmoverify as kv

MATRIX = torch.tensor([[1.0, 0.5], [0.0, 2.0]], dtype=torch.float64)


def prepared(diffusion, dim=2, **options):
    sde = kv.SDE(lambda t, x: 0 * x, diffusion, dim, **options)
    return kv.Problem(sde).setup().sde


def through_numpy(function, x):
    return torch.from_numpy(function(x.detach().numpy()))


def filled(t, x):
    out = torch.zeros(len(x), 2, 2, dtype=x.dtype)
    out[:, 0, 0], out[:, 1, 1] = x[:, 0], x[:, 1].sin()
    return out


@pytest.mark.parametrize(
    ("diffusion", "certain"),
    [
        (lambda t, x: 1 + 0 * x, "additive"),
        (lambda t, x: (x @ (0 * MATRIX) + t).cos(), "additive"),
        (lambda t, x: MATRIX.expand(len(x), 2, 2) * t, "additive"),
        (lambda t, x: x @ MATRIX.diag().diag(), "diagonal"),
        (lambda t, x: torch.eye(2).to(x) * x[:, :, None] * t, "diagonal"),
        (lambda t, x: torch.stack([x[:, 0].lgamma(), x[:, 1] ** 2], 1), "diagonal"),
        (filled, "diagonal"),
        (lambda t, x: x @ MATRIX, "general"),
        (lambda t, x: x * x.softmax(1), "general"),
        # No probe would see these.
        (lambda t, x: 0.1 + (x - 1e9).relu(), "diagonal"),
        (lambda t, x: x + (x.flip(1) - 1e9).relu(), "general"),
        (lambda t, x: 1 + t * x.flip(1), "general"),
        (lambda t, x: torch.diag_embed(x) + t, "general"),
        (lambda t, x: 1 + torch.zeros((), requires_grad=True) * x, "diagonal"),
        # Nothing is certain once a value has left torch.
        (lambda t, x: x if t > 5 else 1 + 0 * x, "general"),
        (lambda t, x: 1 + 0 * x + torch.Tensor([x[0, 0] > 1e9]), "general"),
        (lambda t, x: through_numpy(np.ones_like, x), "general"),
    ],
)
def test_a_trace_proves_the_noise_class(diffusion, certain):
    assert kv.sde.structure.narrowest(prepared(diffusion).structure.certain) == certain


@pytest.mark.parametrize(
    "far_out",
    [
        lambda x: (x - 1000).relu(),
        lambda x: (x.detach() - 1000).relu(),
        lambda x: through_numpy(lambda y: np.maximum(y - 1000, 0), x),
    ],
)
def test_a_slope_that_no_probe_saw_is_kept(far_out):
    sde = prepared(lambda t, x: 0.1 + far_out(x), dim=1)
    x, t = torch.tensor([[1.0], [1002.0]], dtype=torch.float64), torch.tensor(0.5)
    expected = torch.tensor([[0.0], [2.1]], dtype=torch.float64)
    ones = torch.ones_like(x)
    torch.testing.assert_close(sde.ito_correction(t, x), expected / 2)
    torch.testing.assert_close(sde.diffuse_twice(t, x, ones, ones), expected)
    torch.testing.assert_close(sde.iterate(t, x, ones[:, None]), expected)


@pytest.mark.parametrize(
    "diffusion",
    [lambda t, x: x.sin() * x.detach().cos(), lambda t, x: x.detach() if t > 0.5 else x],
)
def test_a_slope_that_autograd_is_seen_to_miss_is_refused(diffusion):
    sde = kv.SDE(lambda t, x: 0 * x, diffusion, 1)
    with pytest.raises(kv.InputError, match="autograd cannot follow"):
        kv.simulate(sde, "heun", x0=1.0, T=1.0, steps=2, paths=2)


def test_a_diffusion_that_reads_x_for_a_while_gets_its_correction(seed):
    def diffusion(t, x):
        return 2 * x if 0.26 < t < 0.36 else torch.full_like(x, 0.2)

    sde = kv.SDE(lambda t, x: 0 * x, diffusion, dim=1, calculus="stratonovich")
    ends = kv.simulate(sde, x0=1.0, T=1.0, steps=200, paths=10_000, seed=seed)
    assert float(ends.mean()) == pytest.approx(math.exp(0.2), abs=5 * float(ends.std()) / 100)
    assert kv.Problem(sde).setup().sde.structure.narrowest == "scalar"


@pytest.mark.parametrize("scale", [torch.exp, math.exp], ids=["traced", "not traced"])
def test_milstein_on_diagonal_noise_costs_d_and_not_d_squared(scale):
    calls = []

    def diffusion(t, x):
        return x.sin() * scale(-t)

    sde, x = prepared(diffusion, dim=3000), torch.ones(2, 3000, dtype=torch.float64)
    sde.iterate = lambda *given: calls.append(given)
    correction = sde.ito_correction(torch.zeros((), dtype=torch.float64), x)
    assert "diagonal" in sde.structure.classes and not calls
    torch.testing.assert_close(correction, x.sin() * x.cos() / 2)


def test_the_shortcut_for_diagonal_noise_is_left_where_it_stops_holding():
    sde = prepared(lambda t, x: math.cos(t) * x + (x.flip(1) - 1e6).relu(), dim=6)
    x = torch.full((2, 6), 2e6, dtype=torch.float64)
    assert sde.structure.seems_entrywise
    torch.testing.assert_close(sde.ito_correction(torch.tensor(0.0), x), (2 * x - 1e6) / 2)


MIXING = {
    "a norm of all": lambda t, x: -x / (1 + x.norm()),
    "a mean field": lambda t, x: x.mean(0) - x,
    "the first row": lambda t, x: x[0] + 0 * x,
    "only far out": lambda t, x: (x.max() - 1e9).relu() - x,
    "only later": lambda t, x: t * x.roll(1, 0),
    "in a later branch": lambda t, x: x.mean(0) - x if t > 0.5 else -x,
    "through NumPy": lambda t, x: through_numpy(lambda y: y / (1 + np.linalg.norm(y)), x),
    "by a branch": lambda t, x: x if (x > 0).all() else -x,
    "by their count": lambda t, x: x / len(x),
    "by an operation without a rule": lambda t, x: x.sort(0).values,
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("x0", [0.0, 1.0])
def test_a_coefficient_that_mixes_paths_is_refused(name, x0):
    for coefficients in ((MIXING[name], lambda t, x: x), (lambda t, x: x, MIXING[name])):
        with pytest.raises(kv.InputError, match="mixes paths"):
            kv.simulate(kv.SDE(*coefficients, dim=2), x0=x0, T=1.0, steps=2, paths=4)


def guarded(t, x):
    assert (x > 0).all()
    return x.log()


def masked(t, x):
    out = torch.zeros_like(x)
    out[x > 1] = x[x > 1]
    return out


@pytest.mark.parametrize(
    "drift",
    [
        lambda t, x: (MATRIX @ x.T).T,
        lambda t, x: (x @ x.T).diagonal()[:, None] * x,
        lambda t, x: torch.linalg.solve(MATRIX, x.T).T,
        lambda t, x: (MATRIX.to_sparse() @ x.T).T,
        lambda t, x: torch.vmap(lambda row: row / row.norm())(x),
        lambda t, x: torch.fft.ifft(torch.fft.fft(x)).real,
        lambda t, x: torch.nn.functional.layer_norm(x.float(), [2]).double(),
        lambda t, x: x + torch.randn_like(x),
        guarded,
        masked,
    ],
)
def test_a_coefficient_that_keeps_paths_apart_is_accepted(drift):
    sde = kv.SDE(drift, lambda t, x: 0 * x, dim=2)
    assert kv.simulate(sde, x0=[1.0, 2.0], T=0.1, steps=2, paths=4).isfinite().all()


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("drift", "x0"),
    [
        (lambda t, x: x, np.array([0.6 + 0.8j])),
        (lambda t, x: x, [torch.tensor(1j)]),
        (lambda t, x: x, np.complex64(1j)),
        (lambda t, x: 1j * x, 1.0),
        (lambda t, x: torch.tensor([1 + 1j]).to(x) * x, 1.0),
    ],
)
def test_complex_numbers_are_refused(drift, x0):
    with pytest.raises(kv.InputError, match="two real coordinates"):
        kv.simulate(kv.SDE(drift, lambda t, x: x, 1), x0=x0, T=1.0, steps=2, paths=4)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("scheme", ["heun", "milstein", "implicit-euler"])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_derivatives_are_taken_in_any_mode_of_autograd(mode, scheme, compile):
    def ends():
        scale = torch.tensor([0.5, 0.7], dtype=torch.float64)
        sde = kv.SDE(lambda t, x: -scale * x**3, lambda t, x: scale * t.cos() * x.sin(), 2)
        return kv.simulate(sde, scheme, x0=1.0, T=1.0, steps=4, paths=8, seed=0, compile=compile)

    with mode():
        found = ends()
    torch.testing.assert_close(found, ends())


def test_torchs_default_device_and_dtype_change_nothing():
    def found():
        sde = kv.SDE(
            lambda t, x: x.flip(1) * (t >= 0.5),
            lambda t, x: (1 + x.roll(1, 1) ** 2).sqrt(),
            dim=2,
            correlation=[[1, 0.5], [0.5, 1]],
        )
        setup = kv.Problem(sde, [1.0, 2.0]).setup()
        setup.fitting("heun")
        return setup.sde.structure.dates, setup.sde.structure.classes, setup.x0.device

    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"):
            unusual = found()
    finally:
        torch.set_default_dtype(torch.float32)
    assert unusual == found() == ((0.5,), {"general"}, torch.device("cpu"))
