"""Measure a solution's error, from fresh paths and without an oracle.

At each point, (solution - mean label)^2 less the variance of that mean is an unbiased estimate of
the squared error. A search of the box adds points where the error is concentrated, with weights
that keep the sum a mean over the box. The time-step bias is extrapolated from levels finer than any
that was trained on.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kolmoverify.learning.error import Distance, Error
from kolmoverify.learning.focus import Focus
from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.plan import Plan
from kolmoverify.learning.search import residuals_of, search_box
from kolmoverify.learning.solution import Solution
from kolmoverify.learning.tallies import LEAST_SAMPLES, Tally
from kolmoverify.multilevel import Size, bias_rate, decay, fails_to_fall, rarest, remainder

# Wider than the normal 1.96, since squared errors are skewed: the aim is 95% coverage.
DEVIATIONS = 2.4
# The bias left after a level, over that level's mean, lies between its values at these orders.
SLOWEST_ORDER, ORDER_MARGIN = 0.5, 0.5
OUTLIER_SHARE = 0.25  # of the uniform points: at most so many more
LEAST_MASS = 0.1  # of a feature, over the rest of the squared error
ROUNDS_PER_LEVEL = 4  # at least, so that the samples can go where they are needed
LOOK_AT_THE_BIAS = 0.25  # after this share of the work
FINER_LEVEL_SHARE = 0.25  # of the work, for the fewest samples on a finer level
ROUNDING = 1e-12  # of a label: all that is left between the levels of an exact scheme, and it grows
NEGLIGIBLE = 1e-6  # of the error
POINTS_PER_COLUMN = 3  # that an affine fit by least squares needs


class Points(NamedTuple):
    """A sum with the `weights` is a mean over the box. The first `uniform` points are uniform,
    and `searched` points were looked at to choose the others."""

    points: Tensor
    weights: Tensor
    uniform: int
    searched: int


class Measurement:
    """`refine` adds samples until the caller's budget is spent, and `error` sums them up.

    `focus` holds the narrow features that are known already.
    """

    def __init__(
        self,
        labels: Labels,
        plan: Plan,
        solution: Solution,
        focus: Focus,
        is_late: Callable[[], bool],
    ) -> None:
        self.labels, self._plan, self._check, self._solution = labels, plan, plan.check, solution
        self._chosen = labels.on_first_rank(lambda: self._choose_points(focus.to("cpu"), is_late))
        self._trained, self._steps = len(plan.steps), list(plan.steps)
        if not labels.is_exact:
            believed = plan.check.least_steps
            self._steps = sorted({*plan.steps, believed, 2 * believed})
        self._doublings = len(self._steps) - 1  # the first level from which the bias is judged
        points = self._chosen.points.to(labels.device)
        self.tally = Tally(labels, points, labels.levels(self._steps), Stream.ERROR)
        self.tally.weights = self._chosen.weights.to(labels.device)

    @property
    def share_done(self) -> float:
        return self.tally.work / self._check.work

    def refine(self, share_done: float) -> None:
        """One round of samples. `share_done` may come from the clock."""
        tally = self.tally
        if tally.is_complete and LOOK_AT_THE_BIAS <= share_done < 1 - FINER_LEVEL_SHARE:
            self._follow_the_bias()
        work = self._check.work / ROUNDS_PER_LEVEL / len(tally.levels)
        tally.refine(min(self._plan.fit.round_work, work))

    def error(self) -> Error:
        tally, check, unit = self.tally, self._check, self._plan.sampling.unit
        mean, noise, trained = tally.mean, tally.noise, self._trained
        values, value_noise = mean[:trained].sum(0), noise[:trained].sum(0)
        plain_paths = check.plain_paths + self._plain_paths()
        if values.min() == values.max() and not (noise.any() or mean[trained:].any()):
            return Error.unknown(
                f"the labels never varied, and an outcome rarer than {rarest(plain_paths):.1g} "
                "may be of any size"
            )
        if not self.labels.is_exact and fails_to_fall(self._sizes()):
            return Error.unknown(
                f"the differences between levels do not fall up to {self._steps[-1]:,} steps: "
                "allow more time, or choose another scheme"
            )
        gap = self._predict(tally.points) - values
        totals, biases = [], []
        for factor in self._bias_factors():
            bias = mean[trained:].sum(0) + factor * mean[-1]
            bias_noise = noise[trained:].sum(0) + ((1 + factor) ** 2 - 1) * noise[-1]
            totals.append(self._distance(gap - bias, value_noise + bias_noise))
            biases.append(self._distance(bias, bias_noise))
        # An outcome that no plain path met has at most this chance, whatever its size.
        missed = unit * check.unweighed * rarest(plain_paths)
        total = _union([*totals, Distance(0.0, totals[0].low, totals[0].high + missed)])
        if total.high == 0:
            return Error.unknown("its square is too small for float64: scale the payoff up")
        # The rim of a bump grows too, as seen from afar, but stays far too small to matter.
        if unit * check.farthest > NEGLIGIBLE * totals[0].high:
            return Error.unknown(
                "the payoff grows as fast as its outcomes get rare, so its mean may be infinite: "
                "cap the payoff"
            )
        constant, affine = self._baselines(values, value_noise)
        return Error(
            total.estimate,
            total.low,
            total.high,
            regression=self._distance(gap, value_noise),
            bias=_union(biases),
            constant=constant,
            affine=affine,
            rarest=rarest(plain_paths),
            narrowest=rarest(self._chosen.searched),
        )

    def beats_a_constant(self) -> bool:
        """Whether the solution is nearer to the labels than their mean is. The labels' noise adds
        the same to both distances, so this is known long before either is resolved."""
        tally = self.tally
        weights = tally.weights / tally.weights.sum()
        values = tally.mean.sum(0) + self._bias_factors()[0] * tally.mean[-1]
        own = weights @ (values - self._predict(tally.points)).square()
        return bool(own < weights @ (values - weights @ values).square())

    def _predict(self, points: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        return self._solution.unchecked(points, dtype) / self._plan.sampling.unit

    def _choose_points(self, known: Focus, is_late: Callable[[], bool]) -> Points:
        """Three sets: uniform points, the search's outliers, and points about the features.

        The outliers stand for themselves and the uniform points for all other searched points.
        Where the features' points lie densely they take over from both, by the balance heuristic
        of Veach and Guibas (1995).
        """
        labels, check = self.labels, self._check
        searched = check.points if is_late() else max(check.points, check.search_points)
        fractions = labels.uniform(searched, Stream.ERROR_SEARCH)
        outliers, focus = torch.zeros(0, dtype=torch.int64, device="cpu"), known
        if searched > check.points:
            level = labels.level(check.search_steps)
            residuals = residuals_of(
                lambda points: self._predict(points, torch.float32),
                labels,
                level,
                Stream.ERROR_SEARCH,
            )
            findings = search_box(residuals, fractions, LEAST_MASS, is_late)
            outliers, focus = findings.outliers, known + findings.focus
        # The searches take fewer time steps than the finest level, where a feature lies elsewhere.
        if not labels.is_exact:
            focus = focus.with_surroundings()

        is_plain = torch.ones(searched, dtype=torch.bool, device="cpu")
        is_plain[outliers] = False
        uniform = fractions[: check.points][is_plain[: check.points]]
        order = torch.randperm(len(outliers), generator=labels.generator(0), device="cpu")
        picked = fractions[outliers[order[: int(OUTLIER_SHARE * check.points)]]]
        # Each set of points, with the number of draws that it stands for.
        sets = [(uniform, searched - len(outliers)), (picked, len(outliers))]
        if len(focus):
            near = focus.near_features(labels.uniform(check.points, Stream.ERROR))
            sets.append((near, check.points))
        chosen = torch.cat([points for points, _ in sets])
        draws = torch.cat([p.new_full((len(p),), count / max(1, len(p))) for p, count in sets])
        weights = draws / (searched + focus.density(chosen, check.points))
        return Points(labels.box.at(chosen), weights, len(uniform), searched)

    def _follow_the_bias(self) -> None:
        """A difference that shows says nothing of the bias until a finer one is smaller."""
        if self.labels.is_exact:
            return
        sizes, finest = self._sizes(), self._steps[-1]
        is_open = fails_to_fall(sizes) if len(sizes) > 1 else sizes[0].is_resolved
        level = self.labels.level(2 * finest, finest)
        work = LEAST_SAMPLES * len(self.tally.points) * self.labels.work(level)
        is_affordable = work <= FINER_LEVEL_SHARE * self._check.work
        if is_open and is_affordable and 2 * finest <= self._check.most_steps:
            self._steps.append(2 * finest)
            self.tally.extend(level)

    def _sizes(self) -> list[Size]:
        """The RMS of the last one or two differences between a grid and its double."""
        sizes, rounding = [], ROUNDING * float(self.tally.mean[0].abs().max())
        for number in range(self._doublings, len(self._steps))[-2:]:
            square, deviation = self._mean_square(self.tally.mean[number], self.tally.noise[number])
            size = math.sqrt(max(0.0, square))
            deviation = max(rounding, math.sqrt(size**2 + deviation) - size)
            sizes.append(Size(self._steps[number], size, deviation))
        return sizes

    def _bias_factors(self) -> list[float]:
        """The bias after the last level over its mean, at the claimed order and at the extremes."""
        if self.labels.is_exact:
            return [0.0]
        claimed, slowest, sizes = self.labels.weak_order, SLOWEST_ORDER, self._sizes()
        if all(size.is_resolved for size in sizes):
            slowest = bias_rate(decay(sizes), SLOWEST_ORDER)
        return [remainder(order, 2) for order in (claimed, slowest, claimed + ORDER_MARGIN)]

    def _plain_paths(self) -> float:
        """On grids that are fine enough to reach the tails. A mirror image is not counted."""
        fine = [steps >= self._check.tail_steps for steps in self._steps]
        samples = float(self.tally.count[fine].sum()) * self._chosen.uniform
        tilt = self._plan.sampling.tilt
        return samples if tilt is None else samples * tilt.plain_share

    def _mean_square(self, gap: Tensor, noise: Tensor) -> tuple[float, float]:
        """The mean of the true gap's square over the box, and that estimate's deviation."""
        weights, squares = self.tally.weights, gap**2 - noise
        mean = weights @ squares
        observed = (weights * (squares - mean)).square().sum()
        # A lone large label adds as much to the noise as to the square, and so hides from that.
        by_noise = 2 * (weights * noise).square().sum()
        return float(mean), float(torch.maximum(observed, by_noise).sqrt())

    def _distance(self, gap: Tensor, noise: Tensor) -> Distance:
        (mean, deviation), unit = self._mean_square(gap, noise), self._plan.sampling.unit
        low = unit * math.sqrt(max(0, mean - DEVIATIONS * deviation))
        high = unit * math.sqrt(max(mean, 0) + DEVIATIONS * deviation)
        return Distance(unit * math.sqrt(mean) if low else high, low, high)

    def _baselines(self, values: Tensor, noise: Tensor) -> list[float]:
        """The errors of the best constant and of the best affine fit."""
        box, points = self.labels.box, self.tally.points
        weights = self.tally.weights / self.tally.weights.sum()
        z = 2 * (points - box.low.to(points)) / (box.high - box.low).to(points) - 1
        if POINTS_PER_COLUMN * z.shape[1] > self._chosen.uniform:
            z = z @ self._best_direction(points, z)[:, None]
        design = torch.nn.functional.pad(z, (1, 0), value=1.0)
        targets = torch.stack([values, self._predict(points)], 1)
        targets, mean_noise, errors = targets - weights @ targets, float(weights @ noise), []
        for columns in (design[:, :1], design):
            # Uniform points are nearly orthogonal, so the normal equations are accurate.
            weighted = columns.T * weights
            fitted = columns @ torch.linalg.solve(weighted @ columns, weighted @ targets)
            freedom = 1 - columns.shape[1] / self._chosen.uniform
            labelled, learned = (weights @ (targets - fitted).square() / freedom).tolist()
            square = labelled - mean_noise
            if square < mean_noise:
                # Noise swamps the labels' residual, so the solution is the better picture of u,
                # as far as the labels allow it.
                deviation = labelled * math.sqrt(2 / self._chosen.uniform)
                square = max(learned, square - DEVIATIONS * deviation)
            errors.append(self._plan.sampling.unit * math.sqrt(square))
        return errors

    def _best_direction(self, points: Tensor, z: Tensor) -> Tensor:
        """Of the solution's best affine fit, where there are too many inputs for least squares.

        By parts, the slope 3 E[f z] of that fit is 3/2 E[(1 - z^2) df/dz], which has little noise.
        """
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            (slopes,) = torch.autograd.grad(self._predict(points).sum(), points)
        box = self.labels.box
        direction = self.tally.weights @ (slopes * (1 - z**2)) * (box.high - box.low).to(z)
        return direction / direction.norm() if direction.any() else torch.ones_like(direction)


def _union(distances: list[Distance]) -> Distance:
    """With the estimate of the first."""
    low, high = min(each.low for each in distances), max(each.high for each in distances)
    return Distance(distances[0].estimate if low else high, low, high)
