"""Standard normals addressed by (seed, stream, step, path, component)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kolmoverify.noise import kernel
from kolmoverify.noise.kernel import GROUP, PATHS_PER_WORD
from kolmoverify.noise.philox import WORD, four_normals, radius, random_words
from kolmoverify.runtime import Runtime

MAX_STEPS = 2**30
MAX_NORMALS_PER_PATH = 2**34  # in one stream: the counter has 32 bits for the group
CACHED_COUNTERS = 2**15  # on a CPU, the tensors of this many stay in the cache


@dataclass(frozen=True)
class Normals:
    """A table of independent normals, any part of which can be read on its own.

    A path's normals are numbered step * width + component, and come in groups of four. The key is
    the seed, and the counter holds the group, the path and the stream. They are made by a kernel
    if `compiled`, and else by tensor operations, with the same bits.
    """

    seed: int
    dtype: torch.dtype
    runtime: Runtime
    compiled: bool = False

    @property
    def key(self) -> tuple[int, int]:
        return self.seed & WORD, self.seed >> 32

    def draw(
        self, stream: int, steps: range, paths: range, width: int, scale: float | np.ndarray = 1.0
    ) -> Tensor:
        """Normals of shape (steps, paths, width), contiguous along paths. `scale` is their standard
        deviation, or that of each step."""
        start, stop = steps.start * width, steps.stop * width
        groups = range(start // GROUP, -(-stop // GROUP))
        scales = np.atleast_1d(scale)
        is_even = bool((scales == scales[0]).all())
        table = self._table(stream, groups, paths, float(scales[0]) if is_even else 1.0)
        rows = table.flatten(0, 1)[start % GROUP :][: stop - start]
        normals = rows.unflatten(0, (len(steps), width)).mT
        if is_even:
            return normals
        return normals.mul_(torch.from_numpy(scales).to(normals, non_blocking=True)[:, None, None])

    def _table(self, stream: int, groups: range, paths: range, scale: float) -> Tensor:
        """Of shape (groups, 4, paths)."""
        if self.compiled and paths[0] // PATHS_PER_WORD == paths[-1] // PATHS_PER_WORD:
            return kernel.draw(self.key, stream, groups, paths, scale, self.dtype, self.runtime)
        device = self.runtime.device
        table = torch.empty(len(groups), GROUP, len(paths), dtype=self.dtype, device=device)
        group, path = (torch.arange(r.start, r.stop, device=device) for r in (groups, paths))
        at_once = max(1, CACHED_COUNTERS // len(paths)) if table.is_cpu else len(groups)
        for part, numbers in zip(table.split(at_once), group.split(at_once), strict=True):
            words = random_words(numbers[:, None], (path, path >> 32), stream, self.key)
            normals = four_normals([radius(word) for word in words[::2]], words)
            part.copy_(torch.stack(normals, dim=1))
        return table.mul_(scale)
