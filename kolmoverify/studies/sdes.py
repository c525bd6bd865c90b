"""Moment bounds, the Feynman-Kac formula, and the equation as a regression."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from kolmoverify import problems
from kolmoverify.errors import BlowUpWarning
from kolmoverify.evidence import Basis, Finding, Jackknife, Judgement, Plot, Series
from kolmoverify.problems import pdes
from kolmoverify.problems.gbm_formulas import GBMFormulas
from kolmoverify.sde import SDE
from kolmoverify.simulation import simulate
from kolmoverify.studies import toy
from kolmoverify.studies.comparing import (
    agrees,
    bounded,
    equals,
    exact_order,
    sample_mean,
    sampled_at_most,
)
from kolmoverify.studies.study import Study, claim, control, thesis

STUDY = Study("sdes", "Stochastic differential equations and the Kolmogorov equation")
SAMPLED = Basis.SAMPLING


@STUDY.claim(thesis("Lemma 3.1.1 and equation 3.19"), "p >= 2, and adapted integrands")
def integral_inequalities(seed: int) -> Iterator[Finding]:
    t, steps, powers = 2.0, 256, np.array([2, 4])
    # X_1 is a Brownian motion, and X_2 the integral of cos(X_1) against it.
    sde = SDE(
        lambda t, x: 0 * x, lambda t, x: torch.stack([1 + 0 * x[:, :1], x[:, :1].cos()], 1), 2
    )
    grid = torch.linspace(0, t, steps + 1)
    paths = simulate(sde, x0=0.0, T=t, steps=steps, paths=2**13, seed=seed, save_at=grid).numpy()
    largest = np.abs(paths).max(1)[..., None] ** powers
    integrand = np.stack([np.ones_like(paths[..., 0]), np.cos(paths[..., 0])], -1)[:, :-1, :, None]
    right = t ** (powers / 2) * (np.abs(integrand) ** powers).mean(1)
    ratio = sample_mean(np.stack([largest, right]).transpose(0, 2, 3, 1)).map(
        lambda rows: rows[:, 0] / rows[:, 1]
    )
    yield claim(
        "E max |int H dB|^p <= p^p t^(p/2 - 1) int E|H|^p ds",
        sampled_at_most(ratio, np.tile(powers**powers, 2)),
        SAMPLED,
    )
    yield control("the factor p^p can be left out", sampled_at_most(ratio, np.ones(4)), SAMPLED)

    terms = np.vstack([np.ones(16), np.random.default_rng(seed).exponential(size=(99, 16))])[
        ..., None
    ]
    total, power_sum = terms.sum(1) ** powers, (terms**powers).sum(1)
    statement = (
        "(sum of n terms)^q <= n^(q - 1) times the sum of q-th powers, and likewise for int G ds"
    )
    yield claim(statement, bounded(total, 16.0 ** (powers - 1) * power_sum))
    yield control("the exponent can be q - 1.1", bounded(total, 16.0 ** (powers - 1.1) * power_sum))


def second_moment_bound(growth: float, x0: float, T: float, h: float = 0.0) -> float:
    """On 1 + E|X_t|^2, for coefficients of size at most growth (1 + |x|); h is Euler's step."""
    return (1 + x0**2) * math.exp((3 * growth + 2 * growth**2 * (1 + h)) * T)


@STUDY.claim(
    thesis("Lemmas 3.1.3 and 3.4.2; the constant is derived here"),
    "the coefficients grow at most linearly",
)
def moment_bounds(seed: int) -> Iterator[Finding]:
    cases = list(itertools.product((-1, 0.1, 1), (0.1, 1), (0.1, 1, 100), (None, 1, 4, 64)))
    found = [1 + GBMFormulas(a, b, x0).expectation((0, 0, 1), steps) for a, b, x0, steps in cases]

    def within(share: float) -> Judgement:
        return bounded(
            found,
            [
                second_moment_bound(share * max(abs(a), b), x0, 1.0, 1 / (n or math.inf))
                for a, b, x0, n in cases
            ],
        )

    yield claim(
        "Second moments of the solution and of Euler's scheme are bounded, uniformly in the step",
        within(1.0),
    )
    yield control("the bound holds with half the coefficients' growth", within(0.5))
    higher = [
        GBMFormulas(0.5, 0.5, x0).expectation((0,) * p + (1,), n)
        / (1 + x0**p)
        / math.exp(p * p / 2)
        for p in (4, 6)
        for x0 in (0.1, 100)
        for n in (1, 16, 4096)
    ]
    yield claim(
        "On GBM the higher moments are at most C (1 + |x|^p), with one C for all steps and starts",
        bounded(higher, 1.0),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BlowUpWarning)
        ends = simulate(problems.cubic_drift().sde, x0=5.0, T=1.0, steps=10, paths=256, seed=seed)
    # The drift -x^3 only pulls inwards, so the true solution obeys the bound of a drift of size 1.
    moment = float(ends.square().nan_to_num(math.inf).clamp(max=1e300).mean())
    yield control(
        "Euler's stay bounded for the drift -x^3 too",
        bounded(1 + moment, second_moment_bound(1.0, 5.0, 1.0, 0.1)),
        SAMPLED,
    )


def _residual(
    u: Callable[[Tensor], Tensor],
    drift: Callable[[Tensor], Tensor],
    spread: Callable[[Tensor], Tensor],
    sign: int,
    points: Tensor,
) -> Judgement:
    """Of sign u_t = tr(b b^T Hess u) / 2 + a . grad u, at points (t, x)."""
    left, right = [], []
    for point in points:
        slope, curvature = (
            torch.autograd.functional.jacobian(u, point),
            torch.autograd.functional.hessian(u, point),
        )
        b = spread(point[1:])
        left.append(float(sign * slope[0]))
        right.append(float((b @ b.T * curvature[1:, 1:]).sum() / 2 + drift(point[1:]) @ slope[1:]))
    return equals(left, right)


def _mean_payoff(problem: problems.Kolmogorov, sde: SDE, paths: int, seed: int) -> Jackknife:
    ends = simulate(sde, problem.exact, x0=100.0, T=problem.T, steps=1, paths=paths, seed=seed)
    return sample_mean(problem.payoff(ends))


@STUDY.claim(thesis("Theorem 3.2.1 and Remark 3.2.2"), "a classical solution of polynomial growth")
def feynman_kac(seed: int) -> Iterator[Finding]:
    points = torch.rand(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))

    def toy_residual(half: float, sign: int) -> Judgement:
        def u(z: Tensor) -> Tensor:
            t = z[0] if sign > 0 else 1 - z[0]
            terms = [
                c * z[1] ** j * torch.exp(half * (j * pdes.TOY_VOLATILITY) ** 2 * t)
                for j, c in enumerate(pdes.TOY_PAYOFF)
                if c
            ]
            return torch.stack(terms).sum()

        return _residual(
            u,
            lambda x: pdes.TOY_RATE * x,
            lambda x: pdes.TOY_VOLATILITY * x[:, None],
            sign,
            points[:, :2] * torch.tensor([1, 6]),
        )

    yield claim(
        "The toy problem's mean payoff solves the Kolmogorov equation", toy_residual(0.5, 1)
    )
    yield claim(
        "Backwards in time it solves the equation with the sign reversed", toy_residual(0.5, -1)
    )
    yield control("it does with 0.55 for 1/2 in its exponent", toy_residual(0.55, 1))

    b, Q = torch.tensor([[[1.0, 2.0], [0.0, 0.5]], [[1.0, 0.3], [0.3, 0.2]]], dtype=torch.float64)
    ends = simulate(
        SDE(lambda t, x: 0 * x, lambda t, x: b.expand(len(x), 2, 2), 2),
        x0=0.0,
        T=1.0,
        steps=1,
        paths=2**17,
        seed=seed,
    )
    simulated = sample_mean(((ends @ Q) * ends).sum(1))
    statement = "For a constant diffusion b, the mean of x^T Q x grows by t tr(Q b b^T)"
    yield claim(statement, agrees(simulated, float((Q @ b @ b.T).trace()), 0.05), SAMPLED)
    yield control(
        "it grows by t tr(Q b^T b)", agrees(simulated, float((Q @ b.T @ b).trace()), 0.05), SAMPLED
    )

    for problem, wrong, how in (
        (pdes.rainbow(), torch.eye(20), "independent"),
        (pdes.black_scholes_100(), torch.ones(100, 100), "perfectly correlated"),
    ):
        sde, oracle = problem.sde, problem.oracle
        assert oracle is not None
        exact = float(oracle(torch.full((1, sde.dim), 100.0, dtype=torch.float64)))
        other = SDE(sde.given_drift, sde.given_diffusion, sde.dim, correlation=wrong)
        yield claim(
            f"On {problem.name}, the mean payoff equals the solution by quadrature",
            agrees(_mean_payoff(problem, sde, 2**17, seed), exact, 0.03),
            SAMPLED,
        )
        yield control(
            f"it does with {how} assets",
            agrees(_mean_payoff(problem, other, 2**14, seed), exact, 0.03),
            SAMPLED,
        )


@STUDY.claim(
    thesis("Proposition 3.3.1"), "the start is uniform on the box, and independent of the noise"
)
def equation_as_regression(seed: int) -> Iterator[Finding]:
    problem, paths, size = pdes.capped_put(2), 2**20, 0.1
    assert problem.oracle is not None
    x = torch.rand(paths, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    labels = problem.payoff(simulate(problem.sde, x0=x, T=1.0, steps=1, paths=paths, seed=seed))
    # Each has mean square 1.
    directions = torch.stack(
        [torch.ones(paths), 12**0.5 * (x[:, 0] - 0.5), 2**0.5 * (3 * math.pi * x[:, 1]).cos()]
    )

    def is_minimiser(centre: Tensor) -> Judgement:
        rise = (centre + size * directions - labels) ** 2 - (centre - labels) ** 2
        return agrees(sample_mean(rise), [size**2] * 3, 0.1)

    yield claim(
        "Moving u by s g raises the risk by s^2 |g|^2, so u is the only minimiser",
        is_minimiser(problem.oracle(x)),
        SAMPLED,
    )
    yield control(
        "the payoff of the mean path is the minimiser", is_minimiser(problem.payoff(x)), SAMPLED
    )


@STUDY.claim(
    thesis("Proposition 3.4.5"),
    "Lipschitz coefficients, and a payoff with a gradient of polynomial growth",
)
def regression_on_euler_data(seed: int) -> Iterator[Finding]:
    problem, starts, paths = pdes.toy(), np.array([2.0, 4.0, 6.0]), 2**18
    labels = [
        problem.payoff(simulate(problem.sde, x0=x, T=1.0, steps=2, paths=paths, seed=seed))
        for x in starts
    ]
    means = sample_mean(torch.stack(labels))
    yield claim(
        "The regression function of Euler's labels is Euler's own mean payoff",
        agrees(means, toy.solution(2)(starts), 0.05),
        SAMPLED,
    )
    yield control("it is u", agrees(means, toy.solution()(starts), 0.05), SAMPLED)
    steps, grid = 2 ** np.arange(0, 21), np.linspace(-toy.EDGE, toy.EDGE, 241)
    gaps = [np.abs((toy.solution(int(n)) - toy.solution())(grid)).max() for n in steps]
    series = (
        Series("exact", steps, gaps),
        *(Series.guide(f"slope -{p:g}", steps, (1, 2 * gaps[0]), -p) for p in (0.5, 1)),
    )
    plot = Plot(
        "Distance of Euler's regression function from u",
        "time steps",
        "largest distance on the box",
        series,
    )
    yield claim(
        "It is within C / sqrt(N) of u, and in fact within C / N",
        exact_order(gaps, 1 / steps, 1.0),
        plots=(plot,),
    )
    yield control("it is within C / N^1.1", exact_order(gaps, 1 / steps, 1.1))


if __name__ == "__main__":
    STUDY.main()
