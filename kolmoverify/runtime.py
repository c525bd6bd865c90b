"""Where and how a job runs. A public function makes one `Runtime`, and passes it down."""

import functools
import multiprocessing
import os
import secrets
from dataclasses import dataclass, replace
from typing import Any

import torch

from kolmoverify import arguments
from kolmoverify.errors import InputError
from kolmoverify.ranks import Ranks

SEED_BITS = 53  # so that a recorded seed survives JSON and spreadsheets

_IMPORTING_PROCESS = os.getpid()


@dataclass(frozen=True)
class Runtime:
    """`compile` is True, False, or None to compile where the job repays it. Compiled code on a CPU
    uses up to `threads` threads."""

    device: torch.device
    compile: bool | None
    ranks: Ranks
    threads: int

    @classmethod
    def of(cls, device: Any = "cpu", compile: bool | None = None) -> "Runtime":
        """From a user's arguments, with the ranks of the enclosing `distributed` block."""
        if compile not in (None, True, False):
            raise InputError(f"compile={compile!r}: pass True, False, or None to let it decide.")
        _keep_forks_safe()
        return cls(arguments.device(device), compile, Ranks.current(), torch.get_num_threads())

    def compiling(self, compile: bool | None) -> "Runtime":
        return replace(self, compile=compile)

    def on_cpu(self) -> "Runtime":
        return replace(self, device=torch.device("cpu"))

    def seed(self, given: Any, bits: int = SEED_BITS) -> int:
        """The given seed, or for None a new one of that many bits, the same on every rank."""
        if given is not None:
            return arguments.seed(given)
        return self.ranks.gather(_new_seed(bits), "a new seed")[0]


@functools.cache
def _keep_forks_safe() -> None:
    """Once a job has started torch's threads, a forked child would wait for them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))


def _new_seed(bits: int) -> int:
    """From torch's global generator, so that `torch.manual_seed` makes a script repeatable."""
    seed = int(torch.randint(2**bits, (), device="cpu"))
    # Forked workers inherit that generator's state, and would all draw the same seeds.
    is_worker = os.getpid() != _IMPORTING_PROCESS or multiprocessing.parent_process() is not None
    return seed ^ secrets.randbits(bits) if is_worker else seed
