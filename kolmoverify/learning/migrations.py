"""Bring the header and the tensors of a stored file from one format version to the next."""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Header: TypeAlias = dict[str, Any]
Content: TypeAlias = tuple[Header, dict[str, Tensor]]

_PROBE_TOLERANCE = 1e-5
_NUMBER = re.compile(r"(?<![\w.])(?:inf|[\d.]+(?:e[-+]?\d+)?)")


def _model_from_1(header: Header, tensors: dict[str, Tensor]) -> Content:
    return header, tensors


def _checkpoint_from_1(header: Header, tensors: dict[str, Tensor]) -> Content:
    call = dict(header.pop("identity"))
    call["thesis"] = _thesis_from_text(call.pop("recipe"))
    # The labels of a few paths were the only mark of the problem.
    labels = tensors.pop("probe").flatten().nan_to_num(0.0, 0.0, 0.0)
    allowed = _PROBE_TOLERANCE * labels.abs().max()
    tensors["fingerprint.labels"] = torch.cat([allowed[None], labels])[None]
    plan = header.get("plan") or {}
    if not plan and call["scheme"] != "exact" and not call["levels"]:
        # Release 0.1.0 stored no plan, so it is unknown which levels these sums are of.
        tensors = {name: each for name, each in tensors.items() if not name.startswith("refit.")}
    return header | {"call": call, "plan": plan}, tensors


def _thesis_from_text(text: str) -> Header | None:
    """Version 1 has "None", or the settings as in "Thesis(steps=(4, 16), rate=0.01)"."""
    if text == "None":
        return None
    _, *parts = re.split(r"(\w+)=", text)
    settings: Header = {}
    for name, value in zip(parts[::2], parts[1::2], strict=True):
        numbers = [float(number) for number in _NUMBER.findall(value)]
        is_list = name in ("steps", "batches", "widths", "correction_widths")
        settings[name] = numbers if is_list else numbers[0]
    return settings


MIGRATIONS: dict[tuple[str, int], Callable[[Header, dict[str, Tensor]], Content]] = {
    ("model", 1): _model_from_1,
    ("checkpoint", 1): _checkpoint_from_1,
}
"""By the kind of file and the version that it has. Each step changes its arguments freely."""
