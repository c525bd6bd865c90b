"""The MLMC jobs of the honesty study. Case n is drawn from the seed n."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from honesty_problems import (
    FEATURES,
    RARE_SHAPES,
    Model,
    Outcome,
    Rng,
    draw_bulk,
    draw_heavy_tail,
    draw_model,
    draw_rare,
    log_uniform,
)
from scipy.stats import norm

import kolmoverify as kv


@dataclass(frozen=True)
class Case:
    """The arguments of `kv.mlmc`, and the true value. `payoff` builds the payoff, which an older
    release may be unable to. A case is `solvable` if its scheme and dtype can reach the target."""

    about: str
    sde: kv.SDE
    payoff: Callable[[], Any]
    x0: float
    T: float
    rmse: float
    truth: float
    options: dict[str, Any] = field(default_factory=dict)
    solvable: bool = True


def _on_model(rng: Rng, about: str, model: Model, outcome: Outcome, rmse: float) -> Case:
    """The outcome in a drawn unit, about a drawn constant."""
    unit = log_uniform(rng, 1e-3, 1e3)
    constant = unit * float(rng.choice([0.0, 100.0]))
    return Case(
        f"{about}, d = {model.dim}{', geometric' if model.geometric else ''}",
        model.sde,
        lambda: lambda x: constant + unit * outcome.of(model.standard(x)),
        model.start,
        model.T,
        unit * rmse,
        constant + unit * outcome.expectation(model.dim),
        {"scheme": str(rng.choice(["euler", "heun", "milstein"], p=[0.8, 0.1, 0.1]))},
    )


def _any_model(rng: Rng, dims: list[int], feature: str | None = None) -> Model:
    dim = int(rng.choice(dims))
    return draw_model(rng, dim, dim <= 3 and rng.random() < 0.4, feature)


def _beside_a_bulk(rng: Rng, about: str, model: Model, rare: Outcome) -> Case:
    """The rare part adds 5 to 20 times the rmse to the mean, with or without an ordinary payoff."""
    rmse = log_uniform(rng, 0.01, 0.05)
    outcome = rare.times(
        rng.choice([-1, 1]) * rng.uniform(5, 20) * rmse / rare.expectation(model.dim)
    )
    if rng.random() < 0.6:
        outcome += draw_bulk(rng, model.dim)
    return _on_model(rng, about, model, outcome, rmse)


def _rare_on(rng: Rng, model: Model, about: str = "") -> Case:
    shape, chance = str(rng.choice(RARE_SHAPES)), log_uniform(rng, 1e-9, 3e-3)
    rare = draw_rare(rng, model.dim, shape, chance)
    return _beside_a_bulk(rng, f"{about}{shape} of chance {chance:.0e}", model, rare)


def features_in_time(rng: Rng) -> Case:
    feature = str(rng.choice(FEATURES))
    model = _any_model(rng, [1, 1, 2, 5], feature)
    return _on_model(rng, feature, model, draw_bulk(rng, model.dim), log_uniform(rng, 0.005, 0.02))


def rare_outcomes(rng: Rng) -> Case:
    return _rare_on(rng, _any_model(rng, [1, 1, 2, 3, 5]))


def rare_in_many_dimensions(rng: Rng) -> Case:
    return _rare_on(rng, _any_model(rng, [10, 10, 20, 20, 50, 100]))


def rare_with_features_in_time(rng: Rng) -> Case:
    feature = str(rng.choice(FEATURES, p=[0.4, 0.4, 0.1, 0.1]))
    return _rare_on(rng, _any_model(rng, [1, 1, 2, 4], feature), f"{feature} and ")


def heavy_tails(rng: Rng) -> Case:
    model = _any_model(rng, [1, 1, 3, 12])
    return _beside_a_bulk(rng, "lognormal", model, draw_heavy_tail(rng, model.dim))


def far_barriers(rng: Rng) -> Case:
    """A payment that is lost if the path ever gets far, by the reflection principle."""
    model, side = _any_model(rng, [1, 1, 3]), float(rng.choice([-1, 1]))
    spread = math.sqrt(model.variance(model.T))
    move = side * model.move(model.T) / spread
    distance = rng.uniform(3.0, 5.5) + move
    chance = norm.sf(distance - move) + math.exp(2 * move * distance) * norm.sf(distance + move)
    position = model.origin + side * distance * spread
    level = {"upper" if side > 0 else "lower": math.exp(position) if model.geometric else position}
    size = log_uniform(rng, 1.0, 1e4)
    return Case(
        f"barrier of chance {chance:.0e}{', geometric' if model.geometric else ''}",
        model.sde,
        lambda: kv.barrier(lambda x: torch.full_like(x[:, 0], size), **level),
        model.start,
        model.T,
        size * chance / rng.uniform(5, 15),
        size * (1 - chance),
    )


def fixing_dates(rng: Rng) -> Case:
    """A call, or a far digital, on the mean position over some dates, written in three ways."""
    feature = str(rng.choice(FEATURES[:2])) if rng.random() < 0.3 else None
    model, count = _any_model(rng, [1], feature), int(rng.choice([3, 5, 12, 12, 24, 52]))
    way = str(rng.choice(["stated", "observed", "left to be found"]))
    is_even = way == "left to be found" or rng.random() < 0.5
    shares = np.arange(1, count + 1) / count if is_even else np.sort(rng.random(count))
    dates = (model.T * shares).tolist()
    centre = model.origin + np.mean([model.move(t) for t in dates])
    variances = np.array([model.variance(t) for t in dates])
    spread = math.sqrt(np.minimum.outer(variances, variances).mean())
    distance = rng.uniform(3.5, 5.0) if rng.random() < 0.3 else None
    times = torch.tensor(dates, dtype=torch.float64)

    def of_mean(mean: torch.Tensor) -> torch.Tensor:
        z = (mean[:, 0] - centre) / spread
        return z.relu() if distance is None else z > distance

    def update(sde: Any, t: Any, x: Any, h: Any, x_next: Any, total: torch.Tensor) -> torch.Tensor:
        is_fixing = ((t + h - times).abs() < 1e-9 * model.T).any()
        return total + is_fixing * (model.position(x_next) - centre)

    def payoff() -> Any:
        if way == "observed":
            return kv.observed(dates, lambda x: of_mean(model.position(x).mean(1)))
        stated = {"dates": dates} if way == "stated" else {}
        return kv.PathFunctional(
            torch.zeros_like, update, lambda x, total: of_mean(centre + total / count), **stated
        )

    truth = norm.pdf(0) if distance is None else norm.sf(distance)
    rmse = truth / (rng.uniform(40, 100) if distance is None else rng.uniform(5, 15))
    about = f"{count} dates, {way}{'' if distance is None else ', far digital'}"
    return Case(about, model.sde, payoff, model.start, model.T, rmse, truth)


def taming(rng: Rng) -> Case:
    """Tamed Euler moves by at most 1 in a step, and has a bias of about move^2 / steps."""
    start, T, growth = log_uniform(rng, 1.0, 1e9), log_uniform(rng, 0.1, 10), rng.uniform(0.05, 0.3)
    model = Model(1, T, start, True, growth / T, rng.uniform(0.1, 0.3) / math.sqrt(T))
    move = start * math.expm1(growth)
    rmse = move / rng.uniform(10, 50)
    return Case(
        f"a move of {move:.0e}",
        model.sde,
        lambda: lambda x: x[:, 0],
        start,
        T,
        rmse,
        start + move,
        {"scheme": "tamed-euler"},
        solvable=move**2 / rmse < 2**17,
    )


def float32(rng: Rng) -> Case:
    """A move of 1 from a large start. A step is lost once it nears the spacing of the floats."""
    start, volatility = float(2 ** rng.integers(0, 24)), log_uniform(rng, 1e-3, 1.0)
    rmse, spacing = log_uniform(rng, 1e-3, 1e-2), start * 2.0**-23
    return Case(
        f"a start of {start:.0e} and noise of {volatility:.0e}",
        Model(1, 1.0, start, False, 1.1, volatility).sde,
        lambda: lambda x: x[:, 0] - start,
        start,
        1.0,
        rmse,
        1.1,
        {"dtype": torch.float32},
        solvable=32 * spacing < rmse,
    )


def infinite_means(rng: Rng) -> Case:
    model, power = _any_model(rng, [1, 1, 2]), rng.uniform(0.5, 0.7)
    size = log_uniform(rng, 1e-4, 1.0)
    model = Model(model.dim, model.T, model.start, False, model.rate, model.volatility)
    return Case(
        f"{size:.0e} exp({power:.2f} z^2)",
        model.sde,
        lambda: lambda x: size * torch.exp(power * model.standard(x)[:, 0] ** 2),
        model.start,
        model.T,
        log_uniform(rng, 0.01, 0.3),
        math.inf,
        solvable=False,
    )


# Each kind, and how many of every 25 cases are of it.
KINDS = {
    features_in_time: 4,
    rare_outcomes: 5,
    rare_in_many_dimensions: 2,
    rare_with_features_in_time: 3,
    heavy_tails: 2,
    far_barriers: 2,
    fixing_dates: 3,
    taming: 1,
    float32: 2,
    infinite_means: 1,
}
_ROTATION = [kind for kind, count in KINDS.items() for _ in range(count)]


def draw_case(number: int) -> tuple[str, Case]:
    """The name of its kind, and the case."""
    kind = _ROTATION[number % len(_ROTATION)]
    return kind.__name__.replace("_", " "), kind(np.random.default_rng(number))
