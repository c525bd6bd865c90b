"""Keep a run's state in a file, and give it back to the same call. Only the first rank needs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.learning import storage
from kolmoverify.learning.labels import Labels, Level, Stream


class Checkpoints:
    """`identity` says which run a checkpoint belongs to. `found` is the header to resume from."""

    def __init__(self, path: Any, identity: dict[str, Any], labels: Labels) -> None:
        self.path, self.identity = None if path is None else Path(path), identity
        self.ranks = labels.ranks
        self.found: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        if self.path is None:
            return
        # Two problems with the same name and box differ in their labels.
        points = labels.box.sample(8).to(labels.device)
        self._probe = labels.values(points, Level(16), 2, Stream.PILOT, 0).cpu()
        self.found, self._tensors = self.ranks.on_first(self._read)

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not (self.path and self.path.exists()):
            return {}, {}
        header, tensors = storage.read(self.path, "checkpoint")
        changed = [k for k, value in self.identity.items() if header["identity"].get(k) != value]
        if changed or not torch.allclose(tensors["probe"], self._probe, atol=0, equal_nan=True):
            raise InputError(
                f"{self.path} is the checkpoint of a run with another "
                f"{' and '.join(changed) or 'problem'}: "
                "repeat that run's call to resume it, or delete the file."
            )
        return header, tensors

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> dict[str, Any]:
        """Fill the live tensors, once, and return the fields of the run's position."""
        if not self.found:
            return {}
        for name, tensor in state.items():
            tensor.copy_(self._tensors[name].view_as(tensor))
        position, self.found, self._tensors = self.found["position"], {}, {}
        return position

    def save(self, header: dict[str, Any], state: dict[str, Tensor]) -> None:
        if self.path is not None and self.ranks.rank == 0:
            header, state = header | {"identity": self.identity}, state | {"probe": self._probe}
            storage.write(self.path, "checkpoint", header, state)
