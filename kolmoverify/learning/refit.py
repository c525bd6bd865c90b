"""Each level's regression on the network's last features, by least squares."""

import torch
from torch import Tensor

from kolmoverify.learning.network import Perceptron

RANK_CUT = 1e-5  # directions smaller than this, relative to the largest, are float32 rounding
SHRINK = 2.0
POINTS_PER_INPUT = 8  # that it takes to refit each input and its square


def output_layer_change(
    network: Perceptron, z: Tensor, weights: Tensor, targets: Tensor, noise: Tensor
) -> Tensor:
    """What to add to the output layer, for targets and their variances (levels, points)."""
    features = torch.nn.functional.pad(network.features(z).double(), (0, 1), value=1.0)
    if POINTS_PER_INPUT * z.shape[1] <= len(z):
        return _coefficients(features, weights, targets, noise).float()
    # The hidden features and the constant stay free. The inputs and their squares each keep the
    # network's own proportions, and may also move all together.
    layer, hidden, inputs = network.layers[-1][0].double(), network.widths[-1], z.shape[1]
    directions = torch.block_diag(
        torch.eye(hidden).to(layer),
        *(
            torch.stack([own, torch.ones_like(own) / inputs], 1)
            for own in layer[hidden:-1].chunk(2)
        ),
        layer.new_ones(1, 1),
    )
    return (directions @ _coefficients(features @ directions, weights, targets, noise)).float()


def _coefficients(design: Tensor, weights: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
    """Summed over the levels. The fit is made in the design's principal directions, and each
    coefficient is shrunk by its own noise, so that a level adds only what it has resolved."""
    roots = weights.sqrt()
    basis, sizes, back = torch.linalg.svd(design * roots[:, None], full_matrices=False)
    kept = sizes > RANK_CUT * sizes[0]
    basis, sizes, back = basis[:, kept] * roots[:, None], sizes[kept], back[kept]
    fitted, variance = targets @ basis, noise @ basis**2
    trusted = (1 - SHRINK * variance / fitted**2).nan_to_num().clamp(min=0)
    return (fitted * trusted / sizes).sum(0) @ back
