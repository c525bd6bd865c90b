"""Every private name of torch that the package uses.

A release of torch may drop any of them. Nothing is traced or compiled then, and all else works.
"""

import pkgutil
from typing import Any

from torch import Tensor

MISSING: list[str] = []
"""The names that this torch lacks. If there is one, no `Recorder` may be entered."""


def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        MISSING.append(name.replace(":", "."))
        return None


_DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode") or object
_is_zero_tensor = _find("torch:Tensor._is_zerotensor")
_is_view = _find("torch:Tensor._is_view")
_transforms_active = _find("torch._C:_are_functorch_transforms_active")


class Recorder(_DispatchMode):
    """While it is entered, every operation on tensors goes through its `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would spend a second importing it


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is a derivative that autograd knows to be zero, which has no data."""
    return _is_zero_tensor is not None and _is_zero_tensor(tensor)


def is_view(tensor: Tensor) -> bool:
    return _is_view is not None and _is_view(tensor)


def may_be_transformed() -> bool:
    """False only if it is certain that no transform of `torch.func` is running."""
    return _transforms_active is None or _transforms_active()
