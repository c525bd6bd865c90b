import math

import numpy as np
import pytest
import torch

from kolmoverify.fusion import LANES, Unsupported, solve_linear, until_settled
from kolmoverify.fusion.rolling import RolledWriter
from tests.fusion.helpers import compiled, routine_of

M = torch.tensor([[1.0, 0.0, 2.0], [0.5, -1.0, 0.0], [0.0, 0.3, 1.0]], dtype=torch.float64)


def written_in_place(t, h, x):
    out = torch.zeros_like(x)
    out[:, 0] = x[:, 2]
    out[:, 1:] += t
    out[:, 2].mul_(x[:, 0])
    return out


def by_autograd(t, h, x):
    y = x.detach().requires_grad_()
    value = (y.tanh() * y.sigmoid() + y.relu() ** 3 + y.norm(dim=1, keepdim=True)).sum()
    return torch.autograd.grad(value, y)[0]


FUSED = {
    "arithmetic": lambda t, h, x: (2 - x) / (3 + x * x) * h - t + x.abs().sqrt() ** 3,
    "matrices": lambda t, h, x: x @ M.to(x) + (torch.diag_embed(x) @ x[:, :, None])[..., 0],
    "einsum": lambda t, h, x: torch.einsum("pi,ij,pj->pi", x, M.to(x), x),
    "reductions": lambda t, h, x: (
        x * x.sum(1, keepdim=True) - x.amax(1)[:, None] + x.mean(-1)[:, None]
    ),
    "rearranging": lambda t, h, x: torch.cat([x[:, 1:], x[:, :1]], 1).flip(1) * x[:, [2, 2, 0]],
    "branches": lambda t, h, x: (
        torch.where((x > 0.5) & ~(x > t), x, x.clamp(-1, 1).sign()) + (x < 0) * x * h
    ),
    "extremes": lambda t, h, x: torch.maximum(x, -x.roll(1, 1)) + x.clamp(min=0.2),
    "library calls": lambda t, h, x: x.atan() + x.abs() ** 0.3 + x.cosh(),
    "h as a number": lambda t, h, x: x * math.sqrt(h),
    "in place": written_in_place,
    "autograd": by_autograd,
    "torch.func": lambda t, h, x: torch.func.jvp(lambda y: 2 * y.sin() + 1, (x,), (x,))[1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUSED)
def test_the_fused_step_matches_the_eager_one(name, dtype, seed):
    x = torch.randn(20 * LANES, 3, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    t, h = torch.tensor([0.75, 0.25], dtype=torch.float64)
    tolerance = 50 * torch.finfo(dtype).eps
    torch.testing.assert_close(
        compiled(FUSED[name], x), FUSED[name](t, h, x), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("name", ["sin", "cos", "exp", "log", "tanh"])
def test_elementary_functions_are_right_to_a_few_ulps(name, seed):
    random = np.random.default_rng(seed)
    special = [0.0, np.inf, -np.inf, np.nan, 1.0, 5e-324, 709.7, 709.9, -745.0, np.pi, np.pi / 2]
    spread = random.choice([-1, 1], 2**15) * 10 ** random.uniform(-300, 12, 2**15)
    x = np.concatenate([spread, random.uniform(-30, 30, 2**15 - len(special)), special])
    found = compiled(lambda t, h, x: getattr(x, name)(), torch.from_numpy(x)[:, None])[:, 0].numpy()
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(float).eps, atol=5e-324)


REFUSED = {
    "reads a value": lambda t, h, x: x * math.sin(t),
    "through numpy": lambda t, h, x: x * torch.as_tensor(np.where(t.numpy() > 9, 2.0, 1.0)),
    "list of tensors": lambda t, h, x: x * torch.tensor([(t > 9).double(), 1.0, 1.0]),
    "its own random": lambda t, h, x: x + torch.randn_like(x),
    "depends on another": lambda t, h, x: x - x.mean(0),
    "uses lgamma": lambda t, h, x: x.lgamma(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_step_that_would_be_frozen_wrongly_is_refused(reason):
    with pytest.raises(Unsupported, match=reason):
        compiled(REFUSED[reason], torch.ones(LANES, 3, dtype=torch.float64))


WIDE = {
    "neighbours": lambda t, h, x: x.roll(1, 1) - (x * t).sin() * h,
    "reversed": lambda t, h, x: torch.cat([x[:, 1:].flip(1).exp(), x[:, :1]], 1),
    "shared sums": lambda t, h, x: x.tanh() - x.cos().mean(1, keepdim=True) * x.amax(1)[:, None],
    "shared masks": lambda t, h, x: torch.where((up := x > 0) & up.roll(1, 1), x.exp(), -x),
    "triangle": lambda t, h, x: x @ torch.arange(90.0**2).view(90, 90).cos().tril().to(x) / 9,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", WIDE)
def test_a_wide_step_is_rolled_and_matches_the_eager_one(name, dtype, seed):
    x = torch.randn(3 * LANES, 90, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    t, h = torch.tensor([0.75, 0.25], dtype=torch.float64)
    routine = routine_of(WIDE[name], x)
    assert 2 * RolledWriter(routine, LANES).size < len(routine.nodes)
    tolerance = 50 * torch.finfo(dtype).eps
    found = compiled(WIDE[name], x)
    torch.testing.assert_close(found, WIDE[name](t, h, x), rtol=tolerance, atol=tolerance)


def test_each_path_loops_until_it_settles():
    def halve_until_small(t, h, x):
        return until_settled(lambda y: (y / 2, y[:, :1] > 2), x, most=6)

    x = torch.arange(1.0, 8 * LANES + 1, dtype=torch.float64)[:, None].repeat(1, 2)
    expected = (x / 2 ** x.log2().ceil().clamp(min=1)).masked_fill(x > 64, math.nan)
    torch.testing.assert_close(compiled(halve_until_small, x), expected, equal_nan=True)


def test_a_traced_linear_solve_pivots(seed):
    def solved(t, h, x):
        return solve_linear(M.flip(0) + torch.diag_embed(x * 1e-14), x)

    x = torch.randn(LANES, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(compiled(solved, x), solved(0, 0, x), rtol=1e-12, atol=1e-12)
