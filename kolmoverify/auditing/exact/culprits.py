"""Narrow a fault down to a few of many noises or coordinates."""

import bisect
from collections.abc import Callable, Sequence

MOST_CULPRITS = 4


def fewest_failing(count: int, fails: Callable[[Sequence[int]], bool]) -> list[int]:
    """A small set of the numbers below `count` that fails, given that all of them together do.

    The shortest failing run from 0 ends in a culprit. It is kept, and the search goes on below it.
    """
    kept: list[int] = []
    while count and len(kept) < MOST_CULPRITS and not (kept and fails(kept)):
        count = bisect.bisect_left(
            range(count - 1), True, key=lambda last: fails([*range(last + 1), *kept])
        )
        kept.insert(0, count)
    return kept
