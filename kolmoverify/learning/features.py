"""The narrow features that a training has found, with all that it keeps for them."""

from collections.abc import Callable

import torch
from torch import Tensor

from kolmoverify.learning.bumps import Bumps
from kolmoverify.learning.focus import FLAT, Focus
from kolmoverify.learning.search import MOST_FEATURES, WIDENING
from kolmoverify.learning.soap import Soap

# Of the network's steps. The early search leaves time to learn a feature, and the later one sees
# smaller ones, as the rest of the box fits better by then.
SEARCHES_AT = (0.15, 0.45)


class Features:
    """Its tensors have room for the most features, so a checkpoint always fits into them."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._centres, self._widths = torch.zeros(
            2, MOST_FEATURES, inputs, dtype=torch.float64, device=device
        )
        self._count, self._searches = torch.zeros(2, dtype=torch.int64, device="cpu")
        self.bumps = Bumps(MOST_FEATURES, inputs).to(device)
        self.optimiser = Soap([self.bumps.learned], rotates=False)

    def __len__(self) -> int:
        return int(self._count)

    @property
    def focus(self) -> Focus:
        return Focus(self._centres[: len(self)], self._widths[: len(self)])

    @property
    def state(self) -> dict[str, Tensor]:
        own = {
            "focus.centres": self._centres,
            "focus.widths": self._widths,
            "count": self._count,
            "searches": self._searches,
        }
        return own | self.bumps.state_dict() | self.optimiser.state

    def take_a_turn(self, progress: float) -> bool:
        """Whether to search now. Each search is offered once, until one has found something."""
        due = sum(progress >= share for share in SEARCHES_AT)
        if len(self) or due <= self._searches:
            return False
        self._searches.fill_(due)
        return True

    def adopt(self, focus: Focus, heights: Tensor, to_network: Callable[[Tensor], Tensor]) -> None:
        """`to_network` maps fractions of the box to the network's inputs."""
        self._count.fill_(len(focus))
        self._centres[: len(focus)], self._widths[: len(focus)] = focus.centres, focus.widths
        # The network's time is a square root, so the widths are measured there anew.
        reach = focus.widths / WIDENING
        low, high = (focus.centres - reach).clamp(min=0), (focus.centres + reach).clamp(max=1)
        deviations = (to_network(high) - to_network(low)) * reach / (high - low)
        steepness = torch.where(focus.widths < FLAT, 1 / deviations, 0.0)
        self.bumps.place(to_network(focus.centres), steepness, heights)
