"""How many steps are read together."""

from dataclasses import dataclass

PERIOD = 5
"""The steps of a window repeat their inputs after this many. So the probed steps of the short and
the long window have the same neighbours, and a fault shows alike in both."""


@dataclass(frozen=True)
class Window:
    """`steps` steps from a fresh state.

    An error counts as made anew in each step if it follows the inputs of the step `probed`, or
    grows in the mean after `warm` steps. That leaves out a cruder start, and noise that the state
    holds back for a step or two. sqrt(h) starts at 2^-first_level, to stay within the site's unit.
    """

    steps: int
    probed: int
    warm: int
    first_level: int

    @property
    def ends(self) -> tuple[int, ...]:
        """The step counts after which moments are taken."""
        return (self.warm, self.steps) if self.warm else (self.steps,)


SINGLE = Window(steps=1, probed=0, warm=0, first_level=1)
# An even number of steps follows the warm ones, so that an error of alternating sign cancels.
SHORT = Window(steps=6, probed=3, warm=4, first_level=2)
LONG = Window(steps=6 + 2 * PERIOD, probed=3 + PERIOD, warm=10, first_level=3)
