"""The built-in Kolmogorov equations, each with an exact oracle."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr

from kolmoverify import arguments
from kolmoverify.problems import classics, geometric
from kolmoverify.problems.geometric import RAINBOW_RATE, RAINBOW_STRIKE, RAINBOW_T, lognormal
from kolmoverify.problems.kolmogorov import MAX_INPUTS, Kolmogorov
from kolmoverify.sde import SDE

TOY_RATE, TOY_VOLATILITY, TOY_PAYOFF = 0.125, 0.5, (0.0, 1.77, 0.0, -0.015)


def _integral(integrand: Callable[[float], Tensor], low: float, high: float, nodes: int) -> Tensor:
    """By the Gauss-Legendre rule, one node at a time so that memory stays small."""
    points, weights = np.polynomial.legendre.leggauss(nodes)
    terms = (
        w * integrand(low + (p + 1) / 2 * (high - low))
        for p, w in zip(points, weights, strict=True)
    )
    return sum(terms, torch.zeros(())) * (high - low) / 2


def toy() -> Kolmogorov:
    """A cubic payoff of geometric Brownian motion (Berner's thesis, 2018, section 5.1)."""

    def oracle(x: Tensor) -> Tensor:
        powers = enumerate(TOY_PAYOFF)
        return sum(
            (c * x[:, 0] ** j * math.exp((j * TOY_VOLATILITY) ** 2 / 2) for j, c in powers),
            0 * x[:, 0],
        )

    sde = geometric.gbm(TOY_RATE, TOY_VOLATILITY).sde
    return Kolmogorov(sde, geometric.toy_payoff, -6.0, 6.0, 1.0, {}, lognormal, oracle, "toy")


def rainbow(dim: int = 20) -> Kolmogorov:
    """A call on the best of `dim` correlated assets (the thesis, section 5.2)."""
    model = geometric.rainbow(arguments.count("dim", dim, most=MAX_INPUTS))
    own, shared = (math.sqrt(rate * RAINBOW_T) for rate in geometric.rainbow_variances(dim))
    shift = RAINBOW_RATE * RAINBOW_T - own**2 / 2

    def oracle(x: Tensor) -> Tensor:
        """Given m, the largest of the assets' own parts, it is a call on the shared part."""
        logs = x.log()
        low, high = float(logs.amax(1).min()) - 8 * own, float(logs.max()) + 8 * own

        def d1(m: float) -> Tensor:
            return x.new_tensor((m + shift - math.log(RAINBOW_STRIKE)) / shared + shared / 2)

        def slope_times_tail(m: float) -> Tensor:
            return math.exp(m + shift) * ndtr(d1(m)) * -log_ndtr((m - logs) / own).sum(1).expm1()

        at_low = math.exp(low + shift) * ndtr(d1(low)) - RAINBOW_STRIKE * ndtr(d1(low) - shared)
        return at_low + _integral(slope_times_tail, low, high, 64 + int(2 * (high - low) / own))

    assert model.payoff is not None
    return Kolmogorov(
        model.sde, model.payoff, 98.0, 102.0, RAINBOW_T, {}, lognormal, oracle, "rainbow"
    )


def black_scholes_100() -> Kolmogorov:
    """A discounted call on the best of 100 independent assets (Beck et al., arXiv 1806.00421)."""
    drift, discount = -0.05, math.exp(-0.05)
    volatility = 0.1 + torch.arange(1, 101, dtype=torch.float64) / 200

    def oracle(x: Tensor) -> Tensor:
        sigma = volatility.to(x)
        means = x.log() + drift - sigma**2 / 2

        def tail(m: float) -> Tensor:
            return math.exp(m) * -log_ndtr((m - means) / sigma).sum(1).expm1()

        return discount * _integral(tail, math.log(100), math.log(100) + 6, 64)

    def payoff(x: Tensor) -> Tensor:
        return discount * (x.max(1).values - 100).relu()

    sde = SDE(lambda t, x: drift * x, lambda t, x: volatility.to(x) * x, 100)
    return Kolmogorov(sde, payoff, 90.0, 110.0, 1.0, {}, lognormal, oracle, "black-scholes-100")


def capped_put(dim: int = 10) -> Kolmogorov:
    """min(max(1 - mean(x), 0), 1), where the mean moves with standard deviation 1/2."""
    spread = 0.5
    size = spread * math.sqrt(arguments.count("dim", dim, most=MAX_INPUTS))

    def put(gap: Tensor) -> Tensor:
        z = gap / spread
        return gap * ndtr(z) + spread * torch.exp(-z * z / 2) / math.sqrt(2 * math.pi)

    return Kolmogorov(
        SDE(lambda t, x: torch.zeros_like(x), lambda t, x: torch.full_like(x, size), dim),
        lambda x: (1 - x.mean(1)).clamp(0, 1),
        low=0.0,
        high=1.0,
        T=1.0,
        exact="euler",
        oracle=lambda x: put(1 - x.mean(1)) - put(-x.mean(1)),
        name="capped-put",
    )


def heat(dim: int = 10) -> Kolmogorov:
    """u_t = Laplacian of u, from u(0, x) = |x|^2."""
    dim = arguments.count("dim", dim, most=MAX_INPUTS)
    return Kolmogorov(
        SDE(lambda t, x: torch.zeros_like(x), lambda t, x: torch.full_like(x, 2**0.5), dim),
        lambda x: (x * x).sum(1),
        low=0.0,
        high=1.0,
        T=1.0,
        exact="euler",
        oracle=lambda x: (x * x).sum(1) + 2 * dim,
        name="heat",
    )


def heston() -> Kolmogorov:
    """An undiscounted call with strike 1, over the price and its variance."""
    speed, mean, volatility, correlation, rate = 2.0, 0.09, 0.3, -0.7, 0.05
    model = classics.heston(speed, mean, volatility, correlation, rate)

    def oracle(x: Tensor) -> Tensor:
        """Lewis's formula, from the characteristic function of the log-price at w - i/2."""
        forward = x[:, 0] * math.exp(rate)

        def integrand(w: float) -> Tensor:
            b = speed - correlation * volatility * (1j * w + 0.5)
            d = np.sqrt(b * b + volatility**2 * (w * w + 0.25))
            g, decay = (b - d) / (b + d), np.exp(-d)
            constant = (
                speed * mean * (b - d - 2 * np.log((1 - g * decay) / (1 - g))) / volatility**2
            )
            slope = (b - d) * (1 - decay) / (1 - g * decay) / volatility**2
            exponent = complex(constant) + complex(slope) * x[:, 1] + 1j * w * forward.log()
            return exponent.exp().real / (w * w + 0.25)

        total = _integral(integrand, 0, 4, 32) + _integral(integrand, 4, 80, 64)
        return forward - forward.sqrt() * total / math.pi

    assert model.payoff is not None
    return Kolmogorov(
        model.sde, model.payoff, [0.8, 0.04], [1.2, 0.16], 1.0, oracle=oracle, name="heston"
    )


def put_family() -> Kolmogorov:
    """The Black-Scholes put at zero rate over (t, x, sigma, K), as in Berner, Dablander and Grohs
    (NeurIPS 2020)."""

    def oracle(points: Tensor) -> Tensor:
        t, x, sigma, strike = points.T
        spread = (sigma * t.sqrt()).clamp(min=1e-300)
        z = (strike / x).log() / spread + spread / 2
        return strike * ndtr(z) - x * ndtr(z - spread)

    return Kolmogorov(
        SDE(lambda t, x: torch.zeros_like(x), lambda t, x, sigma: sigma * x, 1),  # type: ignore[arg-type, misc]
        lambda x, K: (K - x[:, 0]).relu(),
        low=9.0,
        high=10.0,
        T=(0.0, 1.0),
        parameters={"sigma": (0.1, 0.6), "K": (10.0, 12.0)},
        exact=lognormal,
        oracle=oracle,
        name="put",
    )


BUILT_IN_PDES: dict[str, Callable[..., Kolmogorov]] = {
    "toy": toy,
    "rainbow": rainbow,
    "black-scholes-100": black_scholes_100,
    "capped-put": capped_put,
    "heat": heat,
    "heston": heston,
    "put": put_family,
}
