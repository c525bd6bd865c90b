"""Standard normals addressed by (seed, stream, step, path, component)."""

from dataclasses import dataclass

import torch

from kolmoverify.noise.philox import WORD, box_muller, philox

STEPS_PER_COUNTER = 4
MAX_STEPS = 2**32
# Loading the kernel costs as much as drawing this many normals without it.
KERNEL_REPAYS_AFTER = 2**22
_CALL_OVERHEAD = 2**14

_drawn_on_cpu = 0


def _kernel_repays(size: int) -> bool:
    global _drawn_on_cpu
    _drawn_on_cpu += size + _CALL_OVERHEAD
    return _drawn_on_cpu > KERNEL_REPAYS_AFTER


@dataclass(frozen=True)
class Normals:
    """A table of independent normals, any part of which can be read on its own.

    The key is the seed, and the counter holds step // 4, path * width + component and the stream.
    `paths_last` changes only the order in memory: fused steps read along paths, eager ones along
    components.
    """

    seed: int
    dtype: torch.dtype = torch.float64
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    paths_last: bool = False

    def draw(
        self, stream: int, steps: range, paths: range, width: int, scale: float = 1.0
    ) -> torch.Tensor:
        """Normals of standard deviation `scale`, with shape (steps, paths, width)."""
        skipped = steps.start % STEPS_PER_COUNTER
        steps = range(steps.start - skipped, steps.stop)
        on_cpu = self.device.type == "cpu"
        if on_cpu and _kernel_repays(max(len(steps), STEPS_PER_COUNTER) * len(paths) * width):
            return self.from_kernel(stream, steps, paths, width, scale)[skipped:]
        return self.from_tensors(stream, steps, paths, width, scale)[skipped:]

    @property
    def key(self) -> tuple[int, int]:
        return self.seed & WORD, self.seed >> 32

    def from_tensors(
        self, stream: int, steps: range, paths: range, width: int, scale: float
    ) -> torch.Tensor:
        quads = torch.arange(steps.start // 4, (steps.stop + 3) // 4, device=self.device)[:, None]
        index = torch.arange(paths.start * width, paths.stop * width, device=self.device)
        words = philox(quads, index, stream, index >> 32, *self.key)
        normals = torch.stack([*box_muller(*words[:2]), *box_muller(*words[2:])], dim=1)
        return normals.view(-1, len(paths), width)[: len(steps)].to(self.dtype) * scale

    def from_kernel(
        self, stream: int, steps: range, paths: range, width: int, scale: float
    ) -> torch.Tensor:
        from kolmoverify.noise.kernel import fill
        from kolmoverify.threads import torch_threads

        rows = width if self.paths_last else 1
        out = torch.empty(len(steps), rows, len(paths) * width // rows, dtype=self.dtype)
        array = out.numpy()
        first = paths.start * width
        with torch_threads():
            fill(array, steps.start // 4, first, stream, *self.key, array.dtype.type(scale))
        return out.mT if self.paths_last else out.view(len(steps), len(paths), width)
