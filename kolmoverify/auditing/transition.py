"""Weak errors of whole paths without sampling, from the transition operator.

It is evidence where the conditions of one step are not enough: for a scheme with state, whose
errors may grow slowly, and for weak orders above those that they cover.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from kolmoverify.auditing.exact.bases import Circle
from kolmoverify.auditing.exact.operators import Inapplicable, Operator
from kolmoverify.auditing.exact.taylor import HIGHEST_WEAK
from kolmoverify.evidence import Basis, Finding, Plot, Role, Series, Verdict
from kolmoverify.schemes import Scheme
from kolmoverify.sde import NOISE_CLASSES, SDE
from kolmoverify.simulation import Setup, Stepper, scalar

NAME = "weak: periodic equation"
STEPS = 2 ** np.arange(4, 14)  # to time 1
STARTS = np.linspace(-np.pi, np.pi, 8, endpoint=False)
ROUNDING = 4e-16  # per step
RESOLVED = 30.0  # times its own error, so that a slope over one halving is right to 0.1
SLOPES = 3  # the last ones decide
MET, SHORT = 0.15, 0.35  # of a slope below the claim. Orders are half a unit apart
# An error of lower order and a hundredth of the size takes over after a hundred steps or so.
DEEP_STEPS, NEGLIGIBLE = 512, 1e-9


@dataclass(frozen=True)
class PeriodicEquation:
    """dX = drift sin(X + phase) dt + (level + swing cos(X)) dW."""

    drift: float
    phase: float
    level: float
    swing: float

    @classmethod
    def drawn(cls, seed: int, *, additive: bool) -> "PeriodicEquation":
        low, high = (0.4, 0.5, 0.7, 0.2), (0.7, 1.2, 0.9, 0.3)
        drift, phase, level, swing = (
            np.random.default_rng(seed).uniform(low, high).round(2).tolist()
        )
        return cls(drift, phase, level, 0.0 if additive else swing)

    def __str__(self) -> str:
        noise = f"({self.level} + {self.swing} cos X)" if self.swing else self.level
        return f"dX = {self.drift} sin(X + {self.phase}) dt + {noise} dW"

    def a(self, t: Tensor, x: Tensor) -> Tensor:
        return self.drift * (x + self.phase).sin()

    def b(self, t: Tensor, x: Tensor) -> Tensor:
        return self.level + self.swing * x.cos() if self.swing else torch.full_like(x, self.level)

    def means(self, circle: Circle) -> np.ndarray:
        """Of the test functions at time 1, as coefficients: the generator's exponential."""
        x, derivative = torch.from_numpy(circle.points[:, None]), circle.derivative
        a, b = (coefficient(scalar(0.0), x).numpy() for coefficient in (self.a, self.b))
        slopes = circle.at(circle.points) @ derivative
        generator = circle.fit @ (a * slopes + b**2 / 2 * slopes @ derivative)
        return expm(generator) @ _test_functions(circle)


@dataclass(frozen=True)
class WeakErrors:
    """The largest over the starts and test functions at each of `STEPS`, and its own error."""

    errors: np.ndarray
    blurs: np.ndarray

    @classmethod
    def of(cls, stepper: Stepper, equation: PeriodicEquation) -> "WeakErrors":
        def errors(steps: int, coarseness: int) -> np.ndarray:
            operator = Operator(stepper, 1 / steps, coarseness)
            # The truth is taken on the same circle, so that what the circle cuts off cancels.
            circle = operator.circle
            means = circle.fit @ operator.after(steps, _test_functions(circle))
            return circle.at(STARTS) @ (means - equation.means(circle))

        with np.errstate(all="ignore"):
            fine, coarse = (np.array([errors(int(n), each) for n in STEPS]) for each in (0, 1))
            blurs = np.abs(fine - coarse).max((1, 2)) + ROUNDING * STEPS
        return cls(np.abs(fine).max((1, 2)), blurs)

    @property
    def resolved(self) -> np.ndarray:
        """The finest unbroken run of levels whose errors are known well."""
        levels = np.flatnonzero(self.errors > RESOLVED * self.blurs)
        return np.split(levels, np.flatnonzero(np.diff(levels) > 1) + 1)[-1]

    @property
    def slopes(self) -> np.ndarray:
        """Over the last halvings that are resolved."""
        return -np.diff(np.log2(self.errors[self.resolved]))[-SLOPES:]

    def judge(self, order: float) -> Verdict:
        slopes = self.slopes
        if len(slopes) < SLOPES:
            is_exact = np.all(self.errors + self.blurs < NEGLIGIBLE)
            return Verdict.HOLDS if is_exact else Verdict.INCONCLUSIVE
        finest = self.resolved[-1]
        if STEPS[finest] < DEEP_STEPS and self.errors[finest] > NEGLIGIBLE:
            return Verdict.INCONCLUSIVE
        if slopes.min() >= order - MET:
            return Verdict.HOLDS
        # A slope that still rises may belong to a step that is tamed or split while h is large.
        is_short = slopes.max() <= order - SHORT and slopes[-1] <= slopes[0] + MET / SLOPES
        return Verdict.REFUTED if is_short else Verdict.INCONCLUSIVE


def findings(scheme: Scheme, seed: int) -> list[Finding]:
    """For a scheme that the conditions of one step cannot settle alone."""
    beyond_one_step = (scheme.order("weak", NOISE_CLASSES) or 0) > HIGHEST_WEAK
    finding = weak_order(scheme, seed) if scheme.init is not None or beyond_one_step else None
    return [finding] if finding else []


def weak_order(scheme: Scheme, seed: int) -> Finding | None:
    """Judges the weak order that is claimed for one noise, or is None if it cannot.

    An undecided result is only a note, since other evidence may still decide.
    """
    equation = PeriodicEquation.drawn(seed, additive=scheme.classes == ("additive",))
    setup = Setup.of(SDE(equation.a, equation.b, 1), 0.0, T=1.0)
    order = scheme.order("weak", setup.sde.structure.classes)
    if order is None or scheme.models or scheme.path_by_path:
        return None
    stepper = setup.stepper(scheme, compile=False)
    try:
        Operator(stepper, 1 / STEPS[0]).require_periodic()
        found = WeakErrors.of(stepper, equation)
    except Inapplicable:
        return None
    verdict, slopes = found.judge(order), found.slopes
    role = Role.NOTE if verdict is Verdict.INCONCLUSIVE else Role.CLAIM
    statement = f"Weak order {order:g} on a periodic equation"
    reason = f"On {equation}, the weak error of whole paths is computed without sampling. "
    if len(slopes) < SLOPES:
        reason += f"It is at most {(found.errors + found.blurs)[-1]:.1g}, and no slope is resolved."
        return Finding(NAME, statement, verdict, reason, role, Basis.EXACT)
    finest = found.resolved[-1]
    reason += f"Its slope is {slopes[-1]:.2f} at h = 1/{STEPS[finest]}, "
    reason += f"where it is {found.errors[finest]:.2g}."
    plots = (_plot(found, order),)
    return Finding(
        NAME, statement, verdict, reason, role, Basis.EXACT, float(slopes[-1]), plots=plots
    )


def _test_functions(circle: Circle) -> np.ndarray:
    """The coefficients of cos x, sin x, cos 2x and sin 2x, as columns."""
    angles = circle.points[:, None] * [1, 2]
    return circle.fit @ np.hstack([np.cos(angles), np.sin(angles)])


def _plot(found: WeakErrors, order: float) -> Plot:
    h, errors = 1 / STEPS[found.resolved], found.errors[found.resolved]
    series = (
        Series("the scheme", h, errors),
        Series.guide(f"order {order:g}", h, (h[0], errors[0]), order),
    )
    error = "largest error in E sin kX or E cos kX"
    return Plot("Weak error on a periodic equation", "step size h", error, series)
