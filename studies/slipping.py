"""Four right schemes, written with explicit indices, and slips of the kinds that people make.

A slip replaces one piece of a scheme's source. What it changes is derived by hand, from the
Itô-Taylor expansion.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch

import kolmoverify as kv


def euler(sde, t, x, h, noise):
    a, b, dW = sde.drift(t, x), sde.diffusion(t, x), noise.dW
    d, m = b.shape[1:]
    moved = x + a * h
    for j in range(m):
        moved = moved + b[:, :, j] * dW[:, j, None]
    return moved[:, :d]


def milstein(sde, t, x, h, noise):
    a, b, dW = sde.drift(t, x), sde.diffusion(t, x), noise.dW
    d, m = b.shape[1:]
    identity = torch.eye(m, dtype=x.dtype)
    I = (dW[:, :, None] * dW[:, None, :] - h * identity) / 2 + noise.A
    moved = x + a * h + torch.einsum("pij,pj->pi", b, dW)
    for j in range(m):
        shift = b[:, :, j] * h.sqrt()
        slope = (sde.diffusion(t, x + shift) - sde.diffusion(t, x - shift)) / (2 * h.sqrt())
        moved = moved + torch.einsum("pik,pk->pi", slope, I[:, j, :])
    return moved[:, :d]


def trapezoidal(sde, t, x, h, noise):
    a = sde.drift(t, x)
    shake = sde.diffuse(t + h / 2, x, noise.dW)
    guess = x + a * h + shake
    return x + (a + sde.drift(t + h, guess)) * h / 2 + shake


def two_step(sde, t, x, h, noise, earlier):
    a = sde.drift(t, x)
    moved = x + (3 * a - earlier) * h / 2 + sde.diffuse(t, x, noise.dW)
    return moved, a


def first_drift(sde, t, x):
    return sde.drift(t, x)


CLAIMS = {
    euler: {"strong": 0.5, "weak": 1.0},
    milstein: {"strong": 1.0, "weak": 1.0, "needs": ("A",)},
    trapezoidal: {"strong": 1.0, "weak": 2.0, "noise": "additive"},
    two_step: {"strong": 0.5, "weak": 1.0, "init": first_drift},
}
LIMIT, ORDER, NOTHING = "the limit", "an order", "nothing"


class Slip(NamedTuple):
    step: Callable
    right: str
    wrong: str
    changes: str

    def scheme(self) -> kv.Scheme:
        source = inspect.getsource(self.step)
        assert source.count(self.right) == 1, self
        namespace = {"torch": torch, "uncorrelated": uncorrelated}
        exec(source.replace(self.right, self.wrong), namespace)
        return kv.scheme(namespace[self.step.__name__], **CLAIMS[self.step])


def uncorrelated(sde, t, x):
    """The diffusion as the user gave it, without the correlation of the noises."""
    given = sde.given_diffusion(t, x)
    return given if given.ndim == 3 else torch.diag_embed(given)


A, B, COLUMN = "sde.drift(t, x)", "sde.diffusion(t, x)", "b[:, :, j]"
SLIPS = {
    "transposes": [
        Slip(euler, COLUMN, "(b.mT if d == m else b)[:, :, j]", LIMIT),
        Slip(euler, COLUMN, "b.reshape(-1, m, d)[:, j]", LIMIT),
        Slip(euler, COLUMN, "b.flip(2)[:, :, j]", LIMIT),
        Slip(euler, COLUMN, "(b.tril() if d == m else b)[:, :, j]", LIMIT),
        Slip(euler, COLUMN, "((b + b.mT) / 2 if d == m > 4 else b)[:, :, j]", LIMIT),
        Slip(milstein, "I[:, j, :]", "I[:, :, j]", ORDER),
        Slip(milstein, "noise.A", "noise.A.triu()", ORDER),
        Slip(milstein, "noise.A", "noise.A.triu() + noise.A.triu().mT", ORDER),
        Slip(milstein, "slope, I", "slope.mT if d == m else slope, I", ORDER),
        Slip(milstein, COLUMN, "(b.mT if d == m else b)[:, :, j]", ORDER),
        Slip(milstein, "h * identity", "h * identity.mT", NOTHING),
    ],
    "index ranges": [
        Slip(euler, "range(m)", "range(1, m)", LIMIT),
        Slip(euler, "range(m)", "range(max(1, m - 1))", LIMIT),
        Slip(euler, "range(m)", "range(min(d, m))", LIMIT),
        Slip(euler, "range(m)", "range(min(m, 5))", LIMIT),
        Slip(euler, "range(m)", "range(0, m, 2)", LIMIT),
        Slip(euler, "dW[:, j, None]", "dW[:, j - 1, None]", LIMIT),
        Slip(euler, "dW[:, j, None]", "dW[:, j % 4, None]", LIMIT),
        Slip(euler, "a * h", "a * h * (torch.arange(d) < 5)", LIMIT),
        Slip(milstein, "range(m)", "range(min(d, m))", ORDER),
        Slip(milstein, "range(m)", "range(min(m, 4))", ORDER),
        Slip(milstein, "I[:, j, :]", "I.triu()[:, j, :]", ORDER),
        Slip(milstein, "noise.A", "noise.A.triu(-1).tril(1)", ORDER),
        Slip(milstein, "h * identity", "h", LIMIT),
        Slip(two_step, "moved, a", "moved, earlier", LIMIT),
        Slip(two_step, "moved, a", "moved, a.roll(1, 1)", LIMIT),
    ],
    "dropped correlation": [
        Slip(euler, B, "uncorrelated(sde, t, x)", LIMIT),
        Slip(euler, COLUMN, "(b * torch.eye(d) if d == m else b)[:, :, j]", LIMIT),
        Slip(
            euler, "noise.dW", "noise.dW if sde.mixing is None else noise.dW @ sde.mixing.T", LIMIT
        ),
        Slip(milstein, COLUMN, "uncorrelated(sde, t, x)[:, :, j]", ORDER),
        Slip(milstein, "I[:, j, :]", "(I * identity)[:, j, :]", ORDER),
        Slip(
            trapezoidal,
            "a * h + shake",
            "a * h + (uncorrelated(sde, t, x) @ noise.dW[..., None])[..., 0]",
            ORDER,
        ),
    ],
    "clocks": [
        Slip(euler, A, "sde.drift(0 * t, x)", LIMIT),
        Slip(euler, A, "sde.drift(h, x)", LIMIT),
        Slip(euler, A, "sde.drift(t.abs(), x)", LIMIT),
        Slip(euler, A, "sde.drift(t.clamp(max=10), x)", LIMIT),
        Slip(euler, B, "sde.diffusion(t % 1, x)", LIMIT),
        Slip(euler, B, "sde.diffusion(t.round(decimals=2), x)", LIMIT),
        Slip(euler, A, "sde.drift(t + h.sqrt(), x)", ORDER),
        Slip(milstein, "sde.diffusion(t, x + shift)", "sde.diffusion(t + h, x + shift)", NOTHING),
        Slip(trapezoidal, "t + h, guess", "t, guess", ORDER),
        Slip(trapezoidal, "t + h / 2", "t", ORDER),
        Slip(trapezoidal, "t + h / 2", "t + h", ORDER),
        Slip(euler, A, "sde.drift(t + h, x)", NOTHING),
        Slip(two_step, A, "sde.drift(t - h, x)", NOTHING),
    ],
    "clamps": [
        Slip(euler, "moved[:, :d]", "moved.clamp(min=0)", LIMIT),
        Slip(euler, "moved[:, :d]", "moved.clamp(-1000, 1000)", LIMIT),
        Slip(euler, "a * h", "a.clamp(-100, 100) * h", LIMIT),
        Slip(euler, B, "sde.diffusion(t, x.abs())", LIMIT),
        Slip(euler, COLUMN, "b[:, :, j].abs()", LIMIT),
        Slip(euler, COLUMN, "b[:, :, j] * (b[:, :, j].abs() > 1e-3)", LIMIT),
        Slip(euler, "noise.dW", "noise.dW.clamp(-3 * h.sqrt(), 3 * h.sqrt())", LIMIT),
        Slip(euler, "a * h", "a * h.clamp(min=1e-4)", LIMIT),
        Slip(milstein, "I[:, j, :]", "I[:, j, :].clamp(-h, h)", LIMIT),
        Slip(milstein, "(2 * h.sqrt())", "(2 * h.sqrt() + 1e-3)", ORDER),
        Slip(trapezoidal, "t + h, guess", "t + h, guess.clamp(x - h.sqrt(), x + h.sqrt())", ORDER),
        Slip(euler, "noise.dW", "noise.dW.clamp(-1, 1)", NOTHING),
    ],
}
