"""The default recipe. A network learns the coarsest level, from values and gradients. Then its
hidden layers are shared: every level's output layer is solved by least squares, and summed.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify.learning.budget import FIT_SHARE, Clock
from kolmoverify.learning.features import Features
from kolmoverify.learning.labels import Labels, NotFinite, Stream
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.plan import Plan
from kolmoverify.learning.record import Position
from kolmoverify.learning.refit import output_layer_change
from kolmoverify.learning.search import Findings, residuals_of, search_box
from kolmoverify.learning.soap import Soap
from kolmoverify.learning.tallies import Tally
from kolmoverify.learning.threads import Draws

RATE, WARM_UP_STEPS = 2.5e-2, 40
# Keep one loss from swamping the other where its labels are nearly free of noise.
VALUE_FLOOR, SLOPE_FLOOR = 1e-4, 1e-3
LEAST_MASS = 1.0  # a feature gets half of the points, so it must hold half of the squared error


class Targets(NamedTuple):
    """The mean labels at some points, and those points' weights, which add up to about 1. `noise`
    is the variance of such a mean, averaged over the box."""

    means: Tensor
    weights: Tensor
    noise: Tensor


class Batch(NamedTuple):
    """Standardised points, with the targets for u there and perhaps for its gradient."""

    z: Tensor
    values: Targets
    slopes: Targets | None = None


class DefaultRecipe:
    def __init__(self, labels: Labels, plan: Plan, clock: Clock) -> None:
        self.labels, self.box, self.plan, self._clock = labels, labels.box, plan, clock
        self._fit = fit = plan.fit
        self.centre, self.spread = fit.centre * plan.sampling.unit, fit.spread * plan.sampling.unit
        inputs, device, levels = labels.inputs, labels.device, labels.levels(plan.steps)
        generator = torch.Generator("cpu").manual_seed(labels.seed)
        self.network = Perceptron(fit.widths, "silu", True, generator).to(device)
        self.optimiser = Soap(list(self.network.layers))
        self._middle, self._radius = (part.to(device) for part in self.box.centre_and_radius)
        self._lattice = self.box.fractions(fit.batch, labels.seed).to(device)
        self._first_level = levels[0]
        self._draws = Draws(self._draw, ahead=device.type == "cpu" and labels.runtime.threads > 1)
        self._label_sums = self._middle.new_zeros(2)  # of weighted labels, and of their weights

        self._features = Features(inputs, device)
        self._uniform = self.box.fractions(fit.refit_points, labels.seed + 1).to(device)
        refitted = levels if fit.refits_first_level else levels[1:]
        self.tally = Tally(labels, self.box.at(self._uniform), refitted, Stream.REFIT)
        self._follow_the_focus()

    @property
    def description(self) -> dict[str, Any]:
        reason = self._fit.no_gradients
        found = {"narrow features": len(self.focus)} if len(self.focus) else {}
        return {"gradient labels": f"no: {reason}" if reason else "yes"} | found

    @property
    def state(self) -> dict[str, Tensor]:
        parts = {
            "network": self.network.state_dict(),
            "soap": self.optimiser.state,
            "refit": self.tally.state,
            "labels": {"sums": self._label_sums},
            "features": self._features.state,
        }
        return {f"{part}.{name}": v for part, values in parts.items() for name, v in values.items()}

    def restore(self, fill: Callable[[dict[str, Tensor]], Position]) -> Position:
        position = fill(self.state)
        self._follow_the_focus()
        return position

    def step(self, number: int, progress: float) -> Tensor | None:
        fit = self._fit
        training = progress / (1 - fit.refit_share)
        if training >= 1:
            self.pause()
            self.tally.refine(fit.round_work)
            return None
        draw, place = divmod(number, fit.batches_per_draw)
        if place == 0 and fit.search_points and self._features.take_a_turn(training):
            self._search_the_box()
        batch = self._draws[draw][place]
        loss, misfit = self._loss(batch)
        layers = self.optimiser.matrices
        learned = [*layers, self._features.bumps.learned] if len(self.focus) else layers
        gradients = torch.autograd.grad(loss, learned)
        means, weights, noise = batch.values
        summary = torch.stack([loss, misfit - noise, weights @ means, weights.sum()]).detach()
        self.labels.ranks.average([*gradients, summary])
        rate = RATE * min(1, (number + 1) / WARM_UP_STEPS) * (1 - training)
        self.optimiser.step(gradients[: len(layers)], rate, number + 1)
        if len(self.focus):
            self._features.optimiser.step(gradients[len(layers) :], rate, number + 1)
        self._label_sums += summary[2:]
        return summary[:2]

    def pause(self) -> None:
        self._draws.drop()

    def explain(self, number: int) -> None:
        draw = number // self._fit.batches_per_draw
        points = self._points(draw)[0].flatten(0, 1)
        with self.labels.ranks.failing_together(NotFinite, f"draw {draw}"):
            self.labels.require_finite(self._labels(points, draw)[0], points, self._first_level)
        raise NotFinite("the loss is not finite: the labels' tails are too heavy for float32")

    @torch.no_grad()
    def networks(self, *, final: bool) -> list[Perceptron]:
        tally = self.tally
        if final and tally.levels:
            while not tally.is_complete and not self._is_late():
                tally.refine(self._fit.round_work)
        network = self._with_offset()
        if tally.levels and tally.is_complete:
            z, targets = self._standardised(tally.points), tally.mean / self._fit.spread
            if self._fit.refits_first_level:
                targets[0] -= self._fit.centre / self._fit.spread + self._plus_bumps(network, z)
            noise = tally.noise / self._fit.spread**2
            network.layers[-1].add_(output_layer_change(network, z, tally.weights, targets, noise))
        return [network, self._features.bumps.folded()] if len(self.focus) else [network]

    def _plus_bumps(self, network: Perceptron, z: Tensor) -> Tensor:
        return network(z) + self._features.bumps(z) if len(self.focus) else network(z)

    def _is_late(self) -> bool:
        return self.labels.ranks.on_first(lambda: self._clock.is_nearly_over)

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Also the mean squared misfit of the values."""
        z = batch.z.detach().requires_grad_(batch.slopes is not None)
        predicted = self._plus_bumps(self.network, z)
        # The offset is left out here, and set at the end from the mean of all labels.
        means, weights, noise = batch.values
        gaps = predicted - means
        misfit = weights @ (gaps - weights @ gaps / weights.sum()).square()
        loss = misfit / (noise + VALUE_FLOOR)
        if batch.slopes is not None:
            means, weights, noise = batch.slopes
            found = torch.autograd.grad(predicted.sum(), z, create_graph=True)[0]
            # Maximum likelihood: each slope counts by the inverse of its variance.
            loss = loss + (found - means).square().sum(1) @ weights / (noise + SLOPE_FLOOR)
        return loss, misfit

    @torch.no_grad()
    def _with_offset(self) -> Perceptron:
        """A copy of the network whose mean over the box is that of all labels so far."""
        network, tally = copy.deepcopy(self.network).requires_grad_(False), self.tally
        found = self._plus_bumps(network, self._standardised(tally.points)).double()
        total, weight = self._label_sums
        mean = total / weight.clamp(min=torch.finfo(weight.dtype).tiny)
        network.layers[-1][0, -1] += mean - tally.weights @ found / tally.weights.sum()
        return network

    def _standardised(self, points: Tensor) -> Tensor:
        return ((self.box.lift(points) - self._middle) / self._radius).float()

    def _search_the_box(self) -> None:
        labels, fit, network = self.labels, self._fit, self._with_offset()
        self.pause()

        def predict(points: Tensor) -> Tensor:
            return fit.centre + fit.spread * network(self._standardised(points)).double()

        def search() -> Findings:
            residuals = residuals_of(predict, labels, self._first_level, Stream.FIT_SEARCH)
            fractions = labels.uniform(fit.search_points, Stream.FIT_SEARCH)
            return search_box(residuals, fractions, LEAST_MASS, is_late)

        def is_late() -> bool:
            return self._clock.is_past(FIT_SHARE)

        findings = labels.on_first_rank(search)
        focus, heights = findings.focus.to(labels.device), -findings.peaks / fit.spread
        self._features.adopt(focus, heights, lambda at: self._standardised(self.box.at(at)))
        self._follow_the_focus()

    def _follow_the_focus(self) -> None:
        """The search comes before the refit, so no samples are lost when the points move."""
        self.focus = self._features.focus
        fractions, weights = self.focus.mixed(self._uniform)
        self.tally.points, self.tally.weights = self.box.at(fractions), weights / len(weights)

    def _points(self, draw: int) -> tuple[Tensor, Tensor]:
        """Shape (batches, points, inputs), with their weights. Each batch shifts the lattice."""
        shape = (self._fit.batches_per_draw, 1, self.labels.inputs)
        generator = self.labels.generator(draw)
        shifts = torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu")
        fractions, weights = self.focus.mixed((self._lattice + shifts.to(self._lattice)).frac_())
        return self.box.at(fractions), weights

    def _labels(self, points: Tensor, draw: int) -> tuple[Tensor, Tensor | None]:
        job = (self._first_level, self._fit.samples, Stream.TRAINING, draw)
        if self._fit.no_gradients:
            return self.labels.values(points, *job), None
        return self.labels.with_gradients(self.box.lift(points), *job)

    def _draw(self, draw: int) -> list[Batch]:
        """Nothing here waits for the device. A label that is not finite shows in the loss."""
        fit, (points, weights) = self._fit, self._points(draw)
        shape, weights = weights.shape, (weights / fit.batch).float()
        points = points.flatten(0, 1)
        values, slopes = self._labels(points, draw)
        mean, noise = _mean_and_noise(((values - fit.centre) / fit.spread).float())
        z = self._standardised(points).unflatten(0, shape)
        columns: list[Any] = [z, _by_batch(mean, weights, noise.view(shape))]
        if slopes is not None:
            mean, noise = _mean_and_noise((slopes * (self._radius / fit.spread)).float())
            # A rare infinite slope, as of sqrt at 0, costs only its point the gradient label.
            noise = noise.mean(1).view(shape)
            weights = weights.where(noise.isfinite(), 0.0)
            mean, noise = (each.nan_to_num(0.0, 0.0, 0.0) for each in (mean, noise))
            columns.append(_by_batch(mean, weights, noise))
        return [Batch(*parts) for parts in zip(*columns, strict=True)]


def _by_batch(means: Tensor, weights: Tensor, noise: Tensor) -> list[Targets]:
    """The weights and the noise have the shape (batches, points)."""
    parts = (means.unflatten(0, weights.shape), weights, (noise * weights).sum(1))
    return [Targets(*each) for each in zip(*parts, strict=True)]


def _mean_and_noise(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Over the second axis. The noise is the variance of that mean."""
    mean = samples.mean(1)
    return mean, (samples - mean[:, None]).square_().mean(1) / (samples.shape[1] - 1)
