"""States at which to look at an equation. They are the same in every call, on every device."""

import numpy as np
import torch
from torch import Tensor

GOLDEN_ANGLE = 2.399963  # its multiples never fall into a pattern


def time_like(x: Tensor, t: float | np.ndarray) -> Tensor:
    """A time, or several, as the stepping loop passes it with these states."""
    return torch.tensor(t, dtype=torch.float64, device="cpu").to(x.device)


def spread_rows(x: Tensor, count: int) -> Tensor:
    """`count` rows taken evenly from x, repeating them if there are fewer."""
    if len(x) == 1:
        return x.repeat(count, 1)
    return x[torch.arange(count, device=x.device) * len(x) // count]


def scattered(x: Tensor) -> Tensor:
    """Each entry moved by up to half of itself, which keeps its sign, or up from zero."""
    shares = np.sin(GOLDEN_ANGLE * np.arange(1, x.numel() + 1)).reshape(x.shape) / 2
    entries = x.numpy(force=True)
    return torch.from_numpy(np.where(entries == 0, 0.5 + shares, entries * (1 + shares))).to(x)


class ProbeNoise:
    """Standard normals like x, from a generator of their own."""

    def __init__(self, x: Tensor) -> None:
        self._like, self._generator = x, np.random.default_rng(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._generator.standard_normal(shape)).to(self._like)
