"""Load a program onto a card and launch it on torch's stream, by NVIDIA's driver API."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from kolmoverify.fusion import gpu
from kolmoverify.fusion.graph import Unsupported
from kolmoverify.fusion.program import Program, Routine
from kolmoverify.runtime import Runtime


def _call(name: str, *arguments: Any) -> Any:
    """Each function of the bindings returns its status, and then any result."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise Unsupported("it needs `pip install cuda-bindings` for a GPU") from error
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Unsupported(f"{name} failed with {status!r}")
    return results[0] if results else None


@functools.cache
def _primary_context(card: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", card))


@contextmanager
def _on_card(card: int) -> Iterator[None]:
    """In the context that torch uses, which a new thread does not have yet."""
    _call("cuCtxPushCurrent", _primary_context(card))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


class CardFunction:
    """The kernel `run` of a PTX or cubin image, on a card. Its parameters are 64-bit words."""

    def __init__(self, image: bytes, card: int) -> None:
        self._card, terminated = card, np.frombuffer(image + b"\0", np.uint8)
        with _on_card(card):
            module = _call("cuModuleLoadData", terminated.ctypes.data)
            self._function = _call("cuModuleGetFunction", module, b"run")

    def launch(self, threads: int, parameters: Sequence[int]) -> None:
        """It joins torch's current stream, and does not wait."""
        words = np.array(parameters, np.int64)
        pointers = words.ctypes.data + words.itemsize * np.arange(len(words), dtype=np.uint64)
        grid, block = (-(-threads // gpu.THREADS_PER_BLOCK), 1, 1), (gpu.THREADS_PER_BLOCK, 1, 1)
        shared_bytes, stream = 0, torch.cuda.current_stream(self._card).cuda_stream
        launch = (*grid, *block, shared_bytes, stream, pointers.ctypes.data, 0)
        with _on_card(self._card):
            _call("cuLaunchKernel", self._function, *launch)


@functools.cache  # a module may still be running, so none is ever unloaded
def _function(program: Program, routines: tuple[Routine, ...], card: int) -> CardFunction:
    major, minor = torch.cuda.get_device_capability(card)
    return CardFunction(
        gpu.ptx(gpu.gpu_source(program, routines), 10 * major + minor).encode(), card
    )


class CudaKernel:
    """As `CpuKernel`, with one thread for each path."""

    # The driver assembles the code anew on each machine, so no test of ours has run it.
    checks_every_kernel = True

    def __init__(self, program: Program, routines: Sequence[Routine], runtime: Runtime) -> None:
        card = torch.cuda.current_device() if runtime.device.index is None else runtime.device.index
        self._function = _function(program, tuple(routines), card)

    def __call__(self, paths: int, arguments: Sequence[int], work: float) -> None:
        self._function.launch(paths, [paths, *arguments])
