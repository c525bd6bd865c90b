"""The sizes by which labels are divided, so that any units are safe."""

import math

from kolmoverify.learning.labels import Labels, Stream
from kolmoverify.learning.probes import LEAST_POINTS, SHARE_PER_LEVEL, Probe
from kolmoverify.learning.sizing import Means

WIDEST_UNSCALED = 1e30  # variances are squared again, and must stay far within float64
ALIKE = 1e6  # the largest of payoffs that are alike, over their median
MANY_POINTS, MANY_ENTRIES = 2**14, 2**18
DWARFED = 10.0  # the labels' spread on many points, over that on a few


def unit_of(labels: Labels, points: int) -> float:
    """A power of two near the payoffs, if they are huge or tiny. One step cannot blow up."""
    starts = labels.box.sample(points, labels.seed).to(labels.device)
    sizes = labels.values(starts, labels.level(1), 1, Stream.PILOT, 0).abs().cpu()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return 1.0
    median = float(sizes.median())
    # The rim of a narrow feature is tiny too, but it spans many orders of magnitude.
    are_alike = len(sizes) >= LEAST_POINTS / 2 and sizes.max() < ALIKE * median
    are_tiny = median < 1 / WIDEST_UNSCALED and are_alike
    return 2.0 ** math.floor(math.log2(median)) if are_tiny or median > WIDEST_UNSCALED else 1.0


def centre_and_spread(labels: Labels, probe: Probe, means: Means) -> tuple[float, float]:
    """Of u. If it is flat but for a narrow feature, a probe's few points see only that feature's
    rim, and many more are needed."""
    centre, level = float(probe.means.mean()), labels.level(probe.steps)
    wanted = min(MANY_POINTS, MANY_ENTRIES // labels.inputs)
    count = means.affordable(SHARE_PER_LEVEL, labels.work(level), LEAST_POINTS, wanted)
    points = labels.box.at(labels.uniform(count, Stream.PILOT)).to(labels.device)
    gaps = (labels.values(points, level, 1, Stream.PILOT, 1) - centre).nan_to_num(0.0, 0.0, 0.0)
    overall = float(gaps.square().mean().sqrt())
    if overall > DWARFED * math.hypot(probe.spread, probe.variance**0.5):
        return centre, overall
    return centre, probe.spread or abs(centre) or 1.0
