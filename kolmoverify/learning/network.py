"""The trained function: a sum of plain perceptrons on the standardised box."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

# The hidden layers take these in turn. "normal" makes a sum of normal bumps from two layers.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], ...]] = {
    "silu": (nn.functional.silu,),
    "elu": (nn.functional.elu,),
    "normal": (torch.square, torch.exp),
}


class Perceptron(nn.Module):
    """`widths` runs from the inputs to the last hidden layer. With `skip`, the output layer also
    sees each input and its square, which spares a neuron per input in high dimensions."""

    def __init__(
        self,
        widths: Sequence[int],
        activation: str,
        skip: bool,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.widths, self.activation, self.skip = tuple(widths), activation, skip
        shapes = [*itertools.pairwise(widths), (widths[-1] + 2 * skip * widths[0], 1)]
        place = None if generator is None else generator.device
        # The last column of each layer is its bias.
        self.layers = nn.ParameterList(
            torch.zeros(outputs, inputs + 1, dtype=torch.float32, device=place)
            for inputs, outputs in shapes
        )
        for layer in list(self.layers)[:-1] if generator else ():
            layer.data.normal_(std=(2 / (layer.shape[1] + 1)) ** 0.5, generator=generator)

    def features(self, z: Tensor) -> Tensor:
        """What the output layer sees. All is computed in the dtype of z."""
        hidden, activations = z, itertools.cycle(ACTIVATIONS[self.activation])
        for layer in list(self.layers)[:-1]:
            layer = layer.to(z.dtype)
            hidden = next(activations)(torch.addmm(layer[:, -1], hidden, layer[:, :-1].T))
        return torch.cat([hidden, z, z * z - 1 / 3], dim=1) if self.skip else hidden

    def forward(self, z: Tensor) -> Tensor:
        output = self.layers[-1][0].to(z.dtype)
        return self.features(z) @ output[:-1] + output[-1]
