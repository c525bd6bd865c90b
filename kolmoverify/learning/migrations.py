"""Bring the header and the tensors of a stored file from one format version to the next."""

import math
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
    is_unknown = math.isinf(header["error"]["high"])
    reason = "the labels never varied or were not finite" if is_unknown else ""
    header["error"] |= {"rarest": 1.0, "narrowest": 1.0, "reason": reason}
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
    if call["thesis"] is None:
        plan |= _sizes_from_1(tensors)
    return header | {"call": call, "plan": plan | {"unit": 1.0}}, tensors


def _sizes_from_1(tensors: dict[str, Tensor]) -> Header:
    """The part of the default recipe's plan that the tensors' shapes hold."""
    depths = range(sum(name.startswith("network.layers.") for name in tensors) - 1)
    hidden = [tensors[f"network.layers.{depth}"] for depth in depths]
    widths = [hidden[0].shape[1] - 1, *map(len, hidden)]
    sizes = {"widths": widths, "refits_first_level": widths[0] <= 3}
    if "refit.mean" in tensors:
        sizes["refit_points"] = tensors["refit.mean"].shape[1]
    return sizes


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
