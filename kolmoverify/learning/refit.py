"""Each level's regression on the network's last features, by least squares."""

import torch
from torch import Tensor

RANK_CUT = 1e-5  # directions smaller than this, relative to the largest, are float32 rounding
SHRINK = 2.0


def level_coefficients(features: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
    """Coefficients (levels, features + 1) for targets and their variances (levels, points).

    The fit is made in the features' principal directions, and each coefficient is shrunk by its
    own noise, so that a level adds only what it has resolved.
    """
    design = torch.nn.functional.pad(features.double(), (0, 1), value=1.0)
    basis, sizes, back = torch.linalg.svd(design, full_matrices=False)
    kept = sizes > RANK_CUT * sizes[0]
    basis, sizes, back = basis[:, kept], sizes[kept], back[kept]
    fitted, variance = targets @ basis, noise @ basis**2
    trusted = (1 - SHRINK * variance / fitted**2).nan_to_num().clamp(min=0)
    return fitted * trusted / sizes @ back
