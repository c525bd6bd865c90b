"""The method of Berner's thesis (2018, chapter 5): one network per level, each trained by Adam."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kolmoverify import arguments, memory
from kolmoverify.errors import InputError
from kolmoverify.learning.focus import Focus
from kolmoverify.learning.labels import Labels, NotFinite, Stream
from kolmoverify.learning.network import Perceptron
from kolmoverify.learning.plan import Plan
from kolmoverify.learning.record import Position
from kolmoverify.multilevel import Level

MAX_WEIGHTS, MAX_LAYERS = 10**9, 1000


@dataclass(frozen=True)
class Thesis:
    """The defaults are the thesis' settings for its toy problem. `batches` and `steps` are by
    level, and the learning rate is multiplied by `decay` every `decay_steps`."""

    steps: tuple[int, ...] = (64, 256, 1024)
    batches: tuple[int, ...] = (4096, 1024, 256)
    widths: tuple[int, ...] = (512, 512, 1024, 512, 512)
    correction_widths: tuple[int, ...] = (128, 128, 256, 128, 128)
    rate: float = 1e-6
    decay: float = 0.5
    decay_steps: int = 5000
    clip: float = 0.3
    margin: float = 0.2
    momentum: float = 0.9

    def __post_init__(self) -> None:
        for name, least in (("batches", 2), ("widths", 1), ("correction_widths", 1)):
            sizes = getattr(self, name)
            if not (hasattr(sizes, "__len__") and len(sizes) <= MAX_LAYERS):
                raise InputError(f"{name}={sizes!r}: pass a tuple of up to {MAX_LAYERS:,} sizes.")
            for size in sizes:
                arguments.count(name, size, least=least)
        for name in ("rate", "decay"):
            arguments.positive(name, getattr(self, name))
        arguments.count("decay_steps", self.decay_steps)
        if arguments.finite("margin", self.margin) < 0:
            raise InputError(f"margin={self.margin!r} would leave out the edges: pass 0 or more.")
        if not 0 <= arguments.finite("momentum", self.momentum) < 1:
            raise InputError(f"momentum={self.momentum!r}: pass 0 or more, and less than 1.")
        if self.clip != math.inf and arguments.finite("clip", self.clip) <= 0:
            raise InputError(f"clip={self.clip!r}: pass a number above 0, or math.inf for none.")

    @classmethod
    def for_inputs(cls, inputs: int) -> "Thesis":
        """The toy problem's settings for one input, and otherwise the rainbow's."""
        if inputs == 1:
            return cls()
        rainbow = {"widths": (128, 1024, 8192, 1024, 128), "correction_widths": (64, 512, 64)}
        return cls(**rainbow, rate=1e-4, decay=0.1, decay_steps=4000)  # type: ignore[arg-type]

    @property
    def normals_per_step(self) -> int:
        """For each Brownian motion."""
        return sum(batch * steps for batch, steps in zip(self.batches, self.steps, strict=True))

    def single_level(self) -> "Thesis":
        """The baseline: the finest level alone, with the same number of normals."""
        batch = self.normals_per_step // self.steps[-1]
        return replace(self, steps=self.steps[-1:], batches=(batch,))


class ThesisRecipe:
    """Ranks share each batch, and normalise by their own part of it."""

    def __init__(self, labels: Labels, settings: Thesis, plan: Plan) -> None:
        self.labels, self.settings, self.steps, self.plan = labels, settings, settings.steps, plan
        self.centre, self.spread, self.focus = 0.0, plan.sampling.unit, Focus.none(labels.inputs)
        self.description: dict[str, Any] = {"batches": list(settings.batches)}
        self._generator = torch.Generator("cpu").manual_seed(labels.seed)
        hidden = [settings.widths] + [settings.correction_widths] * (len(self.steps) - 1)
        self._require_room(hidden)
        with torch.device("cpu"):  # where the generator is, so that a seed means one network
            self.levels = nn.ModuleList(map(self._build, hidden))
        self.levels.to(labels.device, torch.float32)
        self.optimiser = torch.optim.Adam(self.levels.parameters(), settings.rate, fused=True)
        for weight in self.levels.parameters():  # up front, so that a checkpoint has a place to go
            zeros = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            self.optimiser.state[weight] = zeros | {"step": weight.new_zeros(())}

    @property
    def state(self) -> dict[str, Tensor]:
        moments = enumerate(self.optimiser.state.values())
        adam = {f"adam.{i}.{name}": value for i, each in moments for name, value in each.items()}
        return dict(self.levels.state_dict()) | adam

    def restore(self, fill: Callable[[dict[str, Tensor]], Position]) -> Position:
        return fill(self.state)

    def step(self, number: int, progress: float) -> Tensor:
        settings, box = self.settings, self.labels.box
        self.optimiser.zero_grad()
        middle, losses = box.centre_and_radius[0].to(self.labels.device), []
        for network, (points, values, _) in zip(self.levels, self._batches(number), strict=True):
            losses.append(
                (network((box.lift(points) - middle).float()) - values.float()).square().mean()
            )
        loss = torch.stack(losses)
        loss.sum().backward()
        loss = loss.detach().sum()
        self.labels.ranks.average(
            [loss, *(w.grad for w in self.levels.parameters() if w.grad is not None)]
        )
        nn.utils.clip_grad_value_(self.levels.parameters(), settings.clip)
        self.optimiser.param_groups[0]["lr"] = settings.rate * settings.decay ** (
            number // settings.decay_steps
        )
        self.optimiser.step()
        return loss[None]

    def pause(self) -> None:
        """Nothing runs in the background."""

    def explain(self, number: int) -> None:
        with self.labels.ranks.failing_together(NotFinite, f"step {number}"):
            for points, values, level in self._batches(number):
                self.labels.require_finite(values, points, level)
        raise NotFinite("the loss is not finite: rescale the payoff, or lower the rate")

    def networks(self, *, final: bool) -> list[Perceptron]:
        return [self._folded(network) for network in self.levels]

    def _require_room(self, hidden: list[tuple[int, ...]]) -> None:
        inputs, settings = len(self.labels.box.names), self.settings
        layers = [pair for widths in hidden for pair in itertools.pairwise((inputs, *widths))]
        weights = sum(rows * columns for rows, columns in layers)
        what = f"widths={settings.widths} with {weights:,} weights"
        if weights > MAX_WEIGHTS:
            raise InputError(f"{what} is past the limit: keep to {MAX_WEIGHTS:,}.")
        values = sum(n * (inputs + sum(w)) for n, w in zip(settings.batches, hidden, strict=True))
        # Weights, gradients, Adam's moments, the last good state and a checkpoint's copies; then
        # the activations.
        size = 4 * (13 * weights + 5 * values / self.labels.ranks.count)
        what = f"{what} and batches={settings.batches}"
        memory.require(what, size, self.labels.device, "choose smaller ones")

    def _batches(self, number: int) -> Iterator[tuple[Tensor, Tensor, Level]]:
        """The points and the labels of each level."""
        labels, box, generator = self.labels, self.labels.box, self.labels.generator(number + 1)
        # The margin widens x alone, since a time or a parameter may not go past its range.
        margin = torch.zeros_like(box.low)
        margin[labels.family.x] = self.settings.margin
        for index, level in enumerate(labels.levels(self.steps)):
            size = max(2, -(-self.settings.batches[index] // self.labels.ranks.count))
            fractions = torch.rand(
                size, len(margin), dtype=torch.float64, generator=generator, device="cpu"
            )
            points = (box.at(fractions) + (2 * fractions - 1) * margin).to(labels.device)
            draw = number * len(self.steps) + index
            yield points, labels.values(points, level, 1, Stream.TRAINING, draw), level

    def _build(self, widths: tuple[int, ...]) -> nn.Sequential:
        sizes, layers = [len(self.labels.box.names), *widths], []
        for inputs, outputs in itertools.pairwise(sizes):
            normalise = nn.BatchNorm1d(outputs, eps=1e-3, momentum=1 - self.settings.momentum)
            layers += [self._linear(inputs, outputs, bias=False), normalise, nn.ELU()]
        return nn.Sequential(*layers, self._linear(sizes[-1], 1, bias=True))

    def _linear(self, inputs: int, outputs: int, *, bias: bool) -> nn.Module:
        """Variance scaling: a normal cut at two deviations, with variance 1 / inputs."""
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=bias)
        deviation = inputs**-0.5 / 0.8796
        nn.init.trunc_normal_(
            layer.weight, 0, deviation, -2 * deviation, 2 * deviation, self._generator
        )
        if bias:
            nn.init.zeros_(layer.bias)
        return layer

    @torch.no_grad()
    def _folded(self, network: Any) -> Perceptron:
        """With the running statistics of batch normalisation folded into the weights."""
        linears, normalisers = network[::3], network[1::3]
        plain = Perceptron([linear.in_features for linear in linears], "elu", skip=False)
        plain = plain.to(self.labels.device).requires_grad_(False)
        for layer, linear, norm in zip(plain.layers, linears, normalisers, strict=False):
            gain = norm.weight / (norm.running_var + norm.eps).sqrt()
            layer[:, :-1], layer[:, -1] = (
                gain[:, None] * linear.weight,
                norm.bias - gain * norm.running_mean,
            )
        plain.layers[-1][:, :-1], plain.layers[-1][:, -1] = linears[-1].weight, linears[-1].bias
        plain.layers[0][:, :-1] *= self.labels.box.centre_and_radius[1].to(plain.layers[0])
        return plain
