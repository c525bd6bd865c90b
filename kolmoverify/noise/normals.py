"""Standard normals addressed by (seed, stream, step, path, component)."""

from dataclasses import dataclass

import torch

from kolmoverify.fusion import Feed
from kolmoverify.noise import kernel
from kolmoverify.noise.philox import WORD, four_normals

MAX_STEPS = 2**30
MAX_NORMALS_PER_PATH = 2**34  # in one stream: the counter has 32 bits for the group
# Compiling the kernel costs as much as drawing this many normals without it.
KERNEL_REPAYS_AFTER = 2**20
_CALL_OVERHEAD = 2**14

_drawn_on_cpu = 0


def _kernel_repays(size: int) -> bool:
    global _drawn_on_cpu
    _drawn_on_cpu += size + _CALL_OVERHEAD
    return _drawn_on_cpu > KERNEL_REPAYS_AFTER


@dataclass(frozen=True)
class Normals:
    """A table of independent normals, any part of which can be read on its own.

    A path's normals are numbered step * width + component, and come in groups of four. The key is
    the seed, and the counter holds the group, the path and the stream.
    """

    seed: int
    dtype: torch.dtype = torch.float64
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    def draw(
        self, stream: int, steps: range, paths: range, width: int, scale: float = 1.0
    ) -> torch.Tensor:
        """Normals of standard deviation `scale`, (steps, paths, width), contiguous along paths."""
        start, stop = steps.start * width, steps.stop * width
        groups = range(start // 4, (stop + 3) // 4)
        compiled = self.device.type == "cpu" and _kernel_repays(4 * len(groups) * len(paths))
        table = (self.from_kernel if compiled else self.from_tensors)(stream, groups, paths, scale)
        rows = table.flatten(0, 1)[start % 4 :][: stop - start]
        return rows.unflatten(0, (len(steps), width)).mT

    def feed(self, stream: int, steps: range, paths: range, width: int, scale: float) -> Feed:
        """The same normals as `draw`, left for a fused step to make as it goes."""
        return kernel.feed(self.key, stream, steps, paths, width, scale, self.dtype)

    @property
    def key(self) -> tuple[int, int]:
        return self.seed & WORD, self.seed >> 32

    def from_tensors(self, stream: int, groups: range, paths: range, scale: float) -> torch.Tensor:
        group = torch.arange(groups.start, groups.stop, device=self.device)[:, None]
        path = torch.arange(paths.start, paths.stop, device=self.device)
        return torch.stack(four_normals(group, path, stream, self.key), 1).to(self.dtype) * scale

    def from_kernel(self, stream: int, groups: range, paths: range, scale: float) -> torch.Tensor:
        return kernel.draw(self.key, stream, groups, paths, scale, self.dtype)
