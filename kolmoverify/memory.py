"""Refuse what cannot fit, before it is allocated: the system may promise it and kill us later."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from kolmoverify.errors import InputError

ALWAYS_FITS = 2**26
OWN_GROUPS, GROUPS_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require(what: str, size: float, place: torch.device, remedy: str) -> None:
    if size > ALWAYS_FITS and size > (free := free_bytes(place)):
        raise InputError(
            f"{what} needs {size / 1e9:.3g} GB, and {max(0, free) / 1e9:.3g} GB are free: {remedy}."
        )


def free_bytes(place: torch.device) -> int:
    if place.type != "cpu":
        cached = torch.cuda.memory_reserved(place) - torch.cuda.memory_allocated(place)
        return torch.cuda.mem_get_info(place)[0] + cached
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    amounts = [psutil.virtual_memory().available // neighbours]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        amounts += [cap // neighbours - used.rss for cap in _container_caps()]
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                amounts.append(cap - taken)
    return min(amounts)


def _container_caps() -> Iterator[int]:
    """Those of this process's control groups and their parents, as Docker and Slurm set them."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        file = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents) if file else ():
            cap = GROUPS_ROOT / controller / folder / str(file)
            if os.access(cap, os.R_OK) and (text := cap.read_text().strip()).isdigit():
                yield int(text)
