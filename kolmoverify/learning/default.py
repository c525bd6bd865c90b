"""The default recipe. A network learns the coarsest level, from values and gradients. Then its
hidden layers are shared: every level's output layer is solved by least squares, and summed.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from kolmoverify import memory
from kolmoverify.learning.labels import MOST_ENTRIES, Labels, Level, NotFinite, Stream
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.pilot import REFIT_POINTS, Plan
from kolmoverify.learning.refit import level_coefficients
from kolmoverify.learning.soap import Soap
from kolmoverify.learning.tallies import Tally

BATCH, BATCHES_PER_DRAW = 512, 8
LABEL_WORK = 3e6  # per step: about as long as the network takes
RATE, WARM_UP_STEPS = 2.5e-2, 40
CACHED = 2**18  # inputs that go through the network at once
FEW_INPUTS = 3  # up to here, noise and not the network limits the accuracy
# Keep one loss from swamping the other where its labels are nearly free of noise.
VALUE_FLOOR, SLOPE_FLOOR = 1e-4, 1e-3


class DefaultRecipe:
    def __init__(self, labels: Labels, plan: Plan) -> None:
        self.labels, self.box = labels, labels.box
        self.plan = plan
        self.steps, self.centre, self.spread = plan.steps, plan.centre, plan.spread
        inputs = len(self.box.names)
        widths = [inputs, 32, 32] if inputs <= FEW_INPUTS else [inputs, 64, 64, 64]
        generator = torch.Generator().manual_seed(labels.seed)
        self.network = Perceptron(widths, "silu", True, generator).to(labels.device)
        self.optimiser = Soap(list(self.network.layers))
        self._middle, self._radius = (part.to(labels.device) for part in self.box.centre_and_radius)
        self._lattice = (self.box.sample(BATCH, labels.seed) - self.box.low) / (
            self.box.high - self.box.low
        )
        self._base, self._slopes = Level(plan.steps[0]), not plan.no_gradients
        self._samples = max(
            2, int(LABEL_WORK / (BATCH * labels.work(self._base, gradients=self._slopes)))
        )
        self._batches = max(
            1, min(BATCHES_PER_DRAW, MOST_ENTRIES // (BATCH * self._samples * inputs))
        )
        self._label_sums = torch.zeros(2, dtype=torch.float64, device=labels.device)
        self._drawn: tuple[int, list[Tensor]] = (-1, [])
        # In many dimensions the first level's residual is lost in noise, and only the others count.
        self._refits_base = inputs <= FEW_INPUTS
        self._refit_share = 0.55 if self._refits_base else 0.1 * (len(plan.steps) > 1)
        refitted = plan.levels[not self._refits_base :]
        count = max(REFIT_POINTS, 8 * inputs * bool(refitted))
        what, size = f"refitting the levels on {inputs:,} inputs", 80 * count * inputs
        memory.require(what, size, labels.device, "pass one level, as in levels=[64]")
        points = self.box.sample(count, labels.seed + 1).to(labels.device)
        self.tally = Tally(labels, points, refitted, Stream.REFIT)
        self._refit_inputs = self._standardised(points)

    @property
    def description(self) -> dict[str, Any]:
        reason = self.plan.no_gradients
        return {"gradient labels": f"no: {reason}" if reason else "yes"}

    @property
    def state(self) -> dict[str, Tensor]:
        parts = {
            "network": self.network.state_dict(),
            "soap": self.optimiser.state,
            "refit": self.tally.state,
            "labels": {"sums": self._label_sums},
        }
        return {f"{part}.{name}": v for part, values in parts.items() for name, v in values.items()}

    def step(self, number: int, progress: float) -> float | None:
        """Returns an estimate of the mean squared error on the first level, if it has one."""
        training = progress / (1 - self._refit_share)
        if training >= 1 and self._refit_share:
            self.tally.refine()
            return None
        z, values, value_noise, *slopes = self._batch(number)
        z.requires_grad_(bool(slopes))
        predicted = self.network(z)
        # The offset is left out here, and set at the end from the mean of all labels.
        misfit = (predicted - values).var()
        loss = misfit / (value_noise.mean() + VALUE_FLOOR)
        if slopes:
            found = torch.autograd.grad(predicted.sum(), z, create_graph=True)[0]
            # Maximum likelihood: each slope counts by the inverse of its variance.
            loss = loss + (found - slopes[0]).square().mean(0).sum() / (
                slopes[1].mean() + SLOPE_FLOOR
            )
        gradients = torch.autograd.grad(loss, self.optimiser.matrices)
        summary = torch.stack([loss, misfit - value_noise.mean(), values.mean()]).detach()
        self.labels.ranks.average([*gradients, summary])
        mean_loss, excess, _ = summary.tolist()  # the step's one wait for the device
        if not math.isfinite(mean_loss):
            raise NotFinite(f"the loss is {mean_loss}: the labels' tails are too heavy for float32")
        rate = RATE * min(1, (number + 1) / WARM_UP_STEPS) * max(0.0, 1 - training)
        self.optimiser.step(gradients, rate, number + 1)
        self._label_sums += torch.stack([summary[2], values.new_ones(())])
        return excess * self.spread**2

    def networks(self, *, final: bool) -> list[Perceptron]:
        while final and self.tally.levels and not self.tally.is_complete:
            self.tally.refine()
        network = copy.deepcopy(self.network).requires_grad_(False)
        z, (total, count) = self._refit_inputs, self._label_sums
        found = torch.cat([network(rows) for rows in z.split(max(BATCH, CACHED // z.shape[1]))])
        network.layers[-1][0, -1] += total / count.clamp(min=1) - found.mean()
        if self.tally.levels and self.tally.is_complete:
            targets = self.tally.mean / self.spread
            if self._refits_base:
                targets[0] -= self.centre / self.spread + network(z)
            by_level = level_coefficients(
                network.features(z), targets, self.tally.noise / self.spread**2
            )
            network.layers[-1].add_(by_level.sum(0).float())
        return [network]

    def _standardised(self, points: Tensor) -> Tensor:
        return ((self.box.lift(points) - self._middle) / self._radius).float()

    def _batch(self, number: int) -> list[Tensor]:
        draw, position = divmod(number, self._batches)
        if self._drawn[0] != draw:
            with self.labels.ranks.failing_together(NotFinite, f"draw {draw}"):
                self._drawn = (draw, self._draw(draw))
        return [part[position * BATCH : (position + 1) * BATCH] for part in self._drawn[1]]

    def _draw(self, draw: int) -> list[Tensor]:
        """Points, then the mean and its variance for the values and for any slopes."""
        labels, samples = self.labels, self._samples
        generator = labels.generator(draw)
        shifts = torch.rand(
            self._batches, 1, len(self.box.names), dtype=torch.float64, generator=generator
        )
        points = self.box.at((self._lattice + shifts).flatten(0, 1).frac_().to(labels.device))
        if self._slopes:
            lifted = self.box.lift(points)
            values, slopes = labels.with_gradients(
                lifted, self._base.steps, samples, Stream.TRAINING, draw
            )
            slopes = (slopes * (self._radius / self.spread)).float()
        else:
            values = labels.values(points, self._base, samples, Stream.TRAINING, draw)
        labels.require_finite(values, points, self._base)
        parts = [((values - self.centre) / self.spread).float()]
        # A rare infinite slope, as of sqrt at 0, costs only this draw its gradient labels.
        parts += [slopes] if self._slopes and slopes.sum().isfinite() else []
        drawn = [self._standardised(points)]
        for part in parts:
            mean = part.mean(1)
            drawn += [mean, (part - mean[:, None]).square_().mean(1) / (samples - 1)]
        return drawn
