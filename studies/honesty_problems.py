"""The parts that the honesty study draws its problems from, each with an exact oracle.

Every model has a normal law, in x or in log x, so any mixture of these parts has one too. Only
calls that release 0.2.0 has are used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.special import ndtr

import kolmoverify as kv

Rng = np.random.Generator
FEATURES = ("window", "switch", "cycle", "bump")
RARE_SHAPES = (
    "half-space",
    "two-sided",
    "multi-modal",
    "any coordinate",
    "corner",
    "slab",
    "shell",
)


def log_uniform(rng: Rng, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


@dataclass(frozen=True)
class Profile:
    """A function of time that is not negative, and its integral from 0."""

    at: Callable[[Tensor], Tensor]
    integral: Callable[[float], float]


FLAT = Profile(lambda t: 1.0, lambda t: t)


def draw_profile(rng: Rng, feature: str, T: float) -> Profile:
    """Its mean over [0, T] is about 1, and the grids that halve T step over it."""
    if feature == "window":
        width = T * log_uniform(rng, 1e-3, 2e-2)
        opens = rng.uniform(0, T - width)
        return Profile(
            lambda t: ((t >= opens) & (t < opens + width)).double() * (T / width),
            lambda t: min(max(t - opens, 0), width) * T / width,
        )
    if feature == "switch":
        date = T * (1 - log_uniform(rng, 5e-3, 0.5))
        return Profile(
            lambda t: (t >= date).double() * (T / (T - date)),
            lambda t: max(t - date, 0) * T / (T - date),
        )
    if feature == "cycle":
        speed = 2 * math.pi * int(rng.choice([16, 32, 48, 64, 96, 128])) / T
        return Profile(
            lambda t: 1 - torch.cos(speed * t), lambda t: t - math.sin(speed * t) / speed
        )
    centre, width = T * rng.uniform(0.1, 0.9), T * log_uniform(rng, 2e-3, 1e-2)
    height = T / (width * math.sqrt(2 * math.pi))
    return Profile(
        lambda t: height * torch.exp(-(((t - centre) / width) ** 2) / 2),
        lambda t: T * float(stats.norm.cdf(t, centre, width)),
    )


@dataclass(frozen=True)
class Model:
    """Independent coordinates with dX = a(t) dt + b(t) dW, or if `geometric` dX / X the same.

    a is `rate` times the profile `pushed`, and b^2 is `volatility`^2 times the mean of 1 and the
    profile `shaken`. The position is x, or log x, and has a normal law.
    """

    dim: int
    T: float
    start: float
    geometric: bool
    rate: float
    volatility: float
    pushed: Profile = FLAT
    shaken: Profile = FLAT

    @property
    def sde(self) -> kv.SDE:
        def size(x: Tensor) -> Tensor:
            return x if self.geometric else torch.ones_like(x)

        return kv.SDE(
            lambda t, x: self.rate * self.pushed.at(t) * size(x),
            lambda t, x: self.volatility * ((1 + self.shaken.at(t)) / 2) ** 0.5 * size(x),
            self.dim,
        )

    def position(self, x: Tensor) -> Tensor:
        """A coarse Euler step can take a geometric state below 0, which counts as far down."""
        return x.clamp(min=1e-12 * self.start).log() if self.geometric else x

    def variance(self, t: float) -> float:
        return self.volatility**2 * (t + self.shaken.integral(t)) / 2

    def move(self, t: float) -> float:
        """Of the position's mean."""
        correction = self.variance(t) / 2 if self.geometric else 0.0
        return self.rate * self.pushed.integral(t) - correction

    @property
    def origin(self) -> float:
        return math.log(self.start) if self.geometric else self.start

    def standard(self, x: Tensor) -> Tensor:
        """The end point in units in which it is a standard normal, for paths from `start`."""
        return (self.position(x) - self.origin - self.move(self.T)) / self.variance(self.T) ** 0.5

    def offset(self, starts: Tensor) -> Tensor:
        """The mean of `standard` for paths from these starts. Its variance is still 1."""
        return (self.position(starts) - self.origin) / self.variance(self.T) ** 0.5


def draw_model(rng: Rng, dim: int, geometric: bool, feature: str | None = None) -> Model:
    T, scale = log_uniform(rng, 0.1, 30.0), log_uniform(rng, 1e-2, 1e3)
    unit = log_uniform(rng, 0.1, 0.6) if geometric else scale
    start = scale if geometric else scale * rng.uniform(-3, 3)
    profiles = {}
    if feature is not None:
        profiles[str(rng.choice(["pushed", "shaken"]))] = draw_profile(rng, feature, T)
    rate = unit * rng.choice([-1, 1]) * rng.uniform(0.5, 1.0) / T
    return Model(dim, T, start, geometric, float(rate), unit / math.sqrt(T), **profiles)


@dataclass(frozen=True)
class Outcome:
    """A function of d standard normals z, and its mean when z has the means `offset`, (n, d)."""

    of: Callable[[Tensor], Tensor]
    mean: Callable[[Tensor], Tensor]

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(lambda z: self.of(z) + other.of(z), lambda o: self.mean(o) + other.mean(o))

    def times(self, size: float) -> "Outcome":
        return Outcome(lambda z: size * self.of(z).double(), lambda o: size * self.mean(o))

    def expectation(self, dim: int) -> float:
        return float(self.mean(torch.zeros(1, dim, dtype=torch.float64)))


def draw_direction(rng: Rng, dim: int) -> Tensor:
    """One coordinate, all alike, or any."""
    choices = (np.eye(dim)[rng.integers(dim)], np.ones(dim), rng.normal(size=dim))
    direction = torch.from_numpy(choices[rng.integers(3)] * rng.choice([-1, 1]))
    return direction / direction.norm()


def _along(z: Tensor, direction: Tensor) -> Tensor:
    return z @ direction.to(z)


def half_space(direction: Tensor, distance: float) -> Outcome:
    return Outcome(
        lambda z: (_along(z, direction) > distance).double(),
        lambda o: ndtr(_along(o, direction) - distance),
    )


def draw_bulk(rng: Rng, dim: int) -> Outcome:
    """An ordinary payoff, with a standard deviation of 1/2 to 1."""
    direction, strike = draw_direction(rng, dim), rng.uniform(-1, 0.2)

    def call_value(offset: Tensor) -> Tensor:
        gap = _along(offset, direction) - strike
        return gap * ndtr(gap) + torch.exp(-(gap**2) / 2) / math.sqrt(2 * math.pi)

    wave = Outcome(
        lambda z: _along(z, direction).sin(), lambda o: _along(o, direction).sin() / math.e**0.5
    )
    call = Outcome(lambda z: (_along(z, direction) - strike).relu(), call_value)
    return (wave, call, half_space(direction, strike / 2))[rng.integers(3)]


def draw_heavy_tail(rng: Rng, dim: int) -> Outcome:
    """A lognormal payoff with mean 1, most of whose variance lies 4 to 7 deviations out."""
    direction, sigma = draw_direction(rng, dim), rng.uniform(2.0, 3.5)
    return Outcome(
        lambda z: torch.exp(sigma * _along(z, direction) - sigma**2 / 2),
        lambda o: torch.exp(sigma * _along(o, direction)),
    )


def draw_rare(rng: Rng, dim: int, shape: str, chance: float) -> Outcome:
    """An event of about this chance. Where it has several parts, they differ in size."""
    distance, direction = stats.norm.isf(chance), draw_direction(rng, dim)
    if shape == "half-space":
        return half_space(direction, distance)
    if shape in ("two-sided", "multi-modal"):
        total = half_space(direction, distance)
        for _ in range(1 if shape == "two-sided" else int(rng.integers(2, 4))):
            towards = -direction if shape == "two-sided" else draw_direction(rng, dim)
            size = log_uniform(rng, 0.1, 10.0)
            total += half_space(towards, stats.norm.isf(chance / size)).times(size)
        return total
    if shape == "any coordinate":
        each = stats.norm.isf(chance / dim)
        return Outcome(
            lambda z: z.amax(1) > each, lambda o: -torch.log1p(-ndtr(o - each)).sum(1).expm1()
        )
    if shape == "corner":
        some = rng.choice(dim, min(dim, int(rng.integers(2, 4))), replace=False).tolist()
        each = stats.norm.isf(chance ** (1 / len(some)))
        return Outcome(
            lambda z: z[:, some].amin(1) > each, lambda o: ndtr(o[:, some] - each).prod(1)
        )
    if shape == "slab":
        beyond = half_space(direction, distance + rng.uniform(0.2, 1.0))
        return half_space(direction, distance) + beyond.times(-1.0)
    square = stats.chi2.isf(chance, dim)
    return Outcome(
        lambda z: z.square().sum(1) > square,
        lambda o: torch.from_numpy(stats.ncx2.sf(square, dim, o.square().sum(1).numpy())),
    )
