"""Run Numba's parallel loops on as many threads as torch uses."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numba
import torch

# Numba's fallback thread pool aborts when two Python threads enter it at once.
_pool = threading.Lock()


@contextmanager
def torch_threads() -> Iterator[None]:
    threads = torch.get_num_threads()
    with _pool:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        try:
            yield
        finally:
            # Starting Numba's OpenMP pool resets the count that torch shares with it.
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
