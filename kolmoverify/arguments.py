"""Checks of the plain arguments that the public functions share."""

import math
import numbers
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kolmoverify import trees
from kolmoverify.errors import InputError

DTYPES = {"float32": torch.float32, "float64": torch.float64}
REAL_ONLY = "write the real and the imaginary part as two real coordinates."


def count(name: str, value: Any, *, least: int = 1, most: int = 2**62) -> int:
    """A whole number in [least, most]. Whole floats such as 1e6 are accepted."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= least):
        raise InputError(f"{name}={value!r}: pass a whole number of at least {least}.")
    if value > most:
        raise InputError(f"{name}={value!r} is past the limit: pass at most {most:,}.")
    return int(value)


def seed(value: Any) -> int:
    return count("seed", value, least=0, most=2**64 - 1)


def finite(name: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bool) or _is_complex(value) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{name}={value!r}: pass one finite number.")
    return number


def positive(name: str, value: Any) -> float:
    number = finite(name, value)
    if number <= 0:
        raise InputError(f"{name}={value!r}: pass a number above 0.")
    return number


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise InputError(f"{name}={value!r}: choose from {', '.join(options)}.")
    return value


def function(name: str, value: Any, signature: str) -> Any:
    if not callable(value):
        raise InputError(f"{name}={value!r}: pass a function of {signature}.")
    return value


def _is_complex(value: Any) -> bool:
    """Of a number, an array or a tensor. Converting one would drop its imaginary part."""
    return isinstance(value, complex) or "complex" in str(getattr(value, "dtype", ""))


def finite_tensor(name: str, value: Any, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    if any(map(_is_complex, trees.leaves(value))):
        raise InputError(f"{name} holds complex numbers: {REAL_ONLY}")
    try:
        # Named, or torch's default device would be taken.
        home = value.device if isinstance(value, torch.Tensor) else "cpu"
        tensor = torch.as_tensor(value, dtype=dtype, device=home).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}={value!r}: pass an array of real numbers ({error}).") from None
    if not tensor.isfinite().all():
        place = (~tensor.isfinite()).nonzero()[0].tolist()
        raise InputError(
            f"{name} holds {tensor[tuple(place)].item()} at index {place}: pass finite numbers."
        )
    return tensor


def dtype(value: Any) -> torch.dtype:
    name = getattr(value, "__name__", str(value)).removeprefix("torch.")
    return DTYPES[choice("dtype", name, DTYPES)]


def device(value: Any) -> torch.device:
    try:
        chosen = torch.device(value)
    except (RuntimeError, TypeError):
        raise InputError(f"device={value!r}: pass 'cpu', 'cuda' or 'cuda:N'.") from None
    choice("device", chosen.type, ("cpu", "cuda"))
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device={value!r}, but torch sees {torch.cuda.device_count()} CUDA devices: "
            "pass device='cpu', or install a CUDA build of torch on a machine with a GPU."
        )
    return chosen


def require_full_precision(x: torch.Tensor) -> None:
    """TF32 and autocast round products to about three digits. They leave float64 alone."""
    tf32 = x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    autocast = (x.is_cpu or x.is_cuda) and torch.is_autocast_enabled(x.device.type)
    if x.dtype == torch.float32 and (tf32 or autocast):
        raise InputError(
            f"dtype=float32 with {'TF32' if tf32 else 'autocast'} on would bias the paths: turn it "
            "off, or use float64."
        )


def listed(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) < 8 else (*names[:2], "...", names[-1]))


@contextmanager
def hint_at_constants() -> Iterator[None]:
    """Around calls of a user's function, since torch's own message gives no remedy."""
    try:
        yield
    except RuntimeError as error:
        if re.search("dtype|scalar type|same device", str(error)):
            error.add_note(
                "x is float64 unless dtype= says otherwise, and is on the job's device: convert "
                "your constants with .to(x)."
            )
        raise


def returned(name: str, value: Any, shape: tuple[int, ...], meaning: str, x: torch.Tensor) -> None:
    """Check the type, shape and dtype of what a user's function returned for the state x."""
    if not isinstance(value, torch.Tensor):
        raise InputError(
            f"{name} returned a {type(value).__name__}: return a torch tensor of shape {meaning}. "
            "For a constant, use torch.full_like or torch.zeros_like."
        )
    if value.shape != shape:
        raise InputError(
            f"{name} returned shape {tuple(value.shape)} for x of shape {tuple(x.shape)}: "
            f"return shape {meaning}, here {tuple(shape)}."
        )
    if value.is_complex():
        raise InputError(f"{name} returned {value.dtype}: {REAL_ONLY}")
    if value.dtype != x.dtype:
        raise InputError(
            f"{name} returned {value.dtype} for x of {x.dtype}: "
            "build its constants with dtype=x.dtype, or convert them with .to(x)."
        )
