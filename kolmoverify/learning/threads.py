"""Share the cores between a small network and its labels.

Threads that split a small product wait for each other at its end. If another program holds one of
their cores, each of thousands of such waits lasts a time slice. So the network gets one thread, and
the labels are drawn beside it, where nothing waits until a whole draw is needed.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Draws(Generic[T]):
    """Numbered draws. With `ahead`, the next one is made in another thread while one is in use."""

    def __init__(self, make: Callable[[int], T], *, ahead: bool) -> None:
        self._make, self._ahead = make, ahead
        self._current: dict[int, T] = {}
        self._coming: dict[int, Future[T]] = {}

    def __getitem__(self, number: int) -> T:
        if number not in self._current:
            coming = self._coming.pop(number, None)
            self.drop()
            self._current = {number: coming.result() if coming else self._make(number)}
            if self._ahead:
                pool = ThreadPoolExecutor(1, thread_name_prefix="kolmoverify-labels")
                self._coming = {number + 1: pool.submit(self._make, number + 1)}
                pool.shutdown(wait=False)
        return self._current[number]

    def drop(self) -> None:
        """Forget all draws, and let the other thread end. Then the labels are free to use."""
        wait(self._coming.values())
        self._current, self._coming = {}, {}
