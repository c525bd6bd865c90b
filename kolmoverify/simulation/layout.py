"""How a sweep is cut into blocks of paths and chunks of steps, so that its memory stays fixed."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from kolmoverify import memory
from kolmoverify.fusion import LANES, padded, threads_repay
from kolmoverify.simulation.stepper import NODES_PER_NORMAL

if TYPE_CHECKING:
    from kolmoverify.simulation.sweep import Sweep

CHUNK_ENTRIES = 2**20  # of noise or state, held at once on a CPU
# An eager step wants many paths per call; a fused one wants many steps.
EAGER_CHUNK_STEPS, FUSED_CHUNK_STEPS, DEVICE_CHUNK_STEPS = 4, 64, 16
FED_CHUNK_STEPS = 8
FED_FACTOR = 64  # a fed chunk holds nothing, and ends only to show progress
# A chunk, its coarser grids and the temporaries of drawing it take about a quarter of this.
DEVICE_BYTES_PER_ENTRY, MOST_DEVICE_ENTRIES = 512, 2**27


class Layout(NamedTuple):
    """Blocks are padded to a `multiple` of paths. A `fed` step makes its noise as it goes."""

    paths: int
    steps: int
    multiple: int
    fed: bool = False


def lay_out(sweep: "Sweep", noise_width: int, paths: int, shares: int, record: bool) -> Layout:
    """Also compiles the steps that these paths repay, however many ranks share them."""
    x0, own = sweep.x0, -(-paths // shares)
    width = max(noise_width, x0.shape[1])
    # The least chunk, and about as much again in each of a few temporaries.
    what, least = f"a step with {width:,} numbers per path", 8 * LANES * 4 * width * x0.itemsize
    memory.require(what, least, x0.device, "use fewer dimensions, or no areas")
    widest = max(stepper.workload(sweep.span / steps).widest for stepper, steps in sweep.tracks)

    def plan(block: int) -> list[bool]:
        return [stepper.plan(sweep.span / n, n, paths, block) for stepper, n in sweep.tracks]

    if not x0.is_cpu:
        entries = min(MOST_DEVICE_ENTRIES, memory.free_bytes(x0.device) // DEVICE_BYTES_PER_ENTRY)
        most = entries // max(width * min(sweep.finest, DEVICE_CHUNK_STEPS), widest)
        # Each width is compiled for itself, so there are few of them.
        size = 2 ** min(max(1, most).bit_length() - 1, (own - 1).bit_length())
        return Layout(size, _chunk_steps(entries // width // size), size if any(plan(size)) else 1)

    fused = plan(LANES)
    fed = fused == [True] and sweep.needs(sweep.finest) == {"dW"} and not record and sweep.is_even
    fed = fed and threads_repay(NODES_PER_NORMAL * noise_width * sweep.finest * own)
    if all(fused):
        most = CHUNK_ENTRIES // width // max(4, min(sweep.finest, FUSED_CHUNK_STEPS))
        most = max(most, 4 * LANES * torch.get_num_threads())
    else:
        most = CHUNK_ENTRIES // max(width, widest) // EAGER_CHUNK_STEPS
    most = max(most, CHUNK_ENTRIES // width // FED_CHUNK_STEPS) if fed else most
    # An odd count of vectors keeps the rows from competing for the same cache sets.
    size = min((most // LANES | 1) * LANES, padded(own))
    steps = _chunk_steps(CHUNK_ENTRIES // width * (FED_FACTOR if fed else 1) // size)
    return Layout(size, steps, LANES if any(fused) else 1, fed)


def _chunk_steps(about: int) -> int:
    return 2 ** max(2, round(math.log2(max(1, about))))
