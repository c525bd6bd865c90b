"""The container of models and checkpoints: a safetensors file with a JSON header and a checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from kolmoverify.errors import InputError
from kolmoverify.learning.migrations import MIGRATIONS, Header

VERSION = 2
FIRST_WITH_CHECKSUM = 2


def encode(kind: str, header: Header, tensors: Mapping[str, Tensor]) -> bytes:
    """The content of a file. `kind` is "model" or "checkpoint"."""
    plain = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {
        "format": f"kolmoverify-{kind}",
        "version": str(VERSION),
        "header": json.dumps(header),
    }
    return safetensors.torch.save(plain, metadata | {"checksum": _checksum(metadata, plain)})


def read(path: Any, kind: str) -> tuple[Header, dict[str, Tensor]]:
    """The header and the tensors of a file of any version, in the form of the newest."""
    metadata, tensors = _open(path, kind)
    with refusing_damage(path):
        version = int(metadata["version"])
        if version > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads up to {VERSION}: "
                "upgrade kolmoverify."
            )
        has_checksum = version >= FIRST_WITH_CHECKSUM or "checksum" in metadata
        if has_checksum and metadata["checksum"] != _checksum(metadata, tensors):
            raise ValueError("its content does not match its checksum")
        header = json.loads(metadata["header"])
        for older in range(version, VERSION):
            header, tensors = MIGRATIONS[kind, older](header, tensors)
    return header, tensors


@contextlib.contextmanager
def refusing_damage(path: Any) -> Iterator[None]:
    """Around code that takes a file's content apart."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged ({cause}): copy or make it again.") from None


def _open(path: Any, kind: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file: give the path of a kolmoverify {kind}.")
    if not os.access(path, os.R_OK):  # safetensors would say that there is no such file
        raise InputError(f"{path} may not be read: change its permissions.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"kolmoverify-{kind}":
                found = metadata.get("format", "another program's file")
                raise InputError(f"{path} is not a kolmoverify {kind}: its format is {found}.")
            # Copies are aligned in memory, which keeps products the same to the last bit.
            names = file.keys()
            return metadata, {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is cut short, or is not a kolmoverify {kind} ({error}): copy or make it again."
        ) from None


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in ("format", "version", "header"):
        digest.update(f"{metadata[key]}\n".encode())
    for name, tensor in sorted(tensors.items()):
        dtype = str(tensor.dtype).removeprefix("torch.")
        digest.update(f"{name} {dtype} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
