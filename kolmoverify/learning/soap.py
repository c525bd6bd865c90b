"""SOAP: Adam in the eigenbasis of each layer's gradient statistics.

On small regression networks it reaches in hundreds of steps what Adam reaches in thousands.
Reference: Vyas et al., "SOAP: Improving and stabilizing Shampoo using Adam", 2024.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.95, 0.99
REFRESH_STEPS = 20
MOST_ROTATED = 512  # a longer side keeps its own basis: its eigenvectors would cost too much


class Soap:
    """Without `rotates` it is Adam, for numbers that have nothing in common."""

    def __init__(self, matrices: Sequence[Tensor], *, rotates: bool = True) -> None:
        self.matrices, self._longest = matrices, MOST_ROTATED if rotates else 0
        self.state: dict[str, Tensor] = {}
        for number, matrix in enumerate(matrices):
            self.state[f"{number}.mean"] = torch.zeros_like(matrix)
            self.state[f"{number}.square"] = torch.zeros_like(matrix)
            for side in self._sides(matrix):
                identity = torch.eye(matrix.shape[side], dtype=matrix.dtype, device=matrix.device)
                self.state[f"{number}.{side}.gram"] = 0 * identity
                self.state[f"{number}.{side}.basis"] = identity

    def _sides(self, matrix: Tensor) -> list[int]:
        return [side for side in (0, 1) if 1 < matrix.shape[side] <= self._longest]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float, count: int) -> None:
        """`count` numbers the steps from 1."""
        for number, (matrix, gradient) in enumerate(zip(self.matrices, gradients, strict=True)):
            mean, square = self.state[f"{number}.mean"], self.state[f"{number}.square"]
            both = torch.stack([gradient, mean.lerp_(gradient, 1 - MOMENTUM)])
            bases = {side: self.state[f"{number}.{side}.basis"] for side in self._sides(matrix)}
            for side, basis in bases.items():
                gram, factor = self.state[f"{number}.{side}.gram"], gradient.T if side else gradient
                gram.addmm_(factor, factor.T, beta=MEMORY)
                if count % REFRESH_STEPS == 0:
                    # A bad step is only noticed later, and must not fail here first.
                    basis.copy_(torch.linalg.eigh(gram.double().nan_to_num_())[1])
                both = both @ basis if side else basis.T @ both
            # The squares lag when the basis turns, so the move is capped at that of a sign step.
            move = (
                (both[1] / square.lerp_(both[0] ** 2, 1 - MEMORY).sqrt().add_(1e-20))
                .mul_(_debias(count))
                .clamp_(-1, 1)
            )
            for side, basis in bases.items():
                move = move @ basis.T if side else basis @ move
            matrix.sub_(move, alpha=rate)


def _debias(count: int) -> float:
    return (1 - MEMORY**count) ** 0.5 / (1 - MOMENTUM**count)
