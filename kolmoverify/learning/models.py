"""The model file. Each key is named here, so that renaming a field cannot change a file's meaning.

A new key needs a value for older files, in `migrations`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify import writing
from kolmoverify.errors import InputError
from kolmoverify.learning import storage
from kolmoverify.learning.error import Distance, Error
from kolmoverify.learning.migrations import Header
from kolmoverify.learning.network import ACTIVATIONS, Perceptron
from kolmoverify.learning.record import Training
from kolmoverify.problems.kolmogorov import Box


class Model(NamedTuple):
    """The parts of a solution: u is `centre` + `spread` times the sum of the networks."""

    box: Box
    networks: Sequence[Perceptron]
    centre: float
    spread: float
    error: Error
    record: Training


def save(model: Model, path: Any, *, overwrite: bool) -> None:
    content = encode(model)
    with writing.Draft() as draft:
        if overwrite:
            draft.replace(Path(path), content)
        elif not draft.create(Path(path), content):
            raise InputError(f"{path} exists: choose another path, or pass overwrite=True.")


def encode(model: Model) -> bytes:
    header = {
        "inputs": list(model.box.names),
        "has_time": model.box.has_time,
        "centre": model.centre,
        "spread": model.spread,
        "networks": [
            {"widths": list(each.widths), "activation": each.activation, "skip": each.skip}
            for each in model.networks
        ],
        "error": _error_header(model.error),
        "training": _training_header(model.record),
    }
    tensors = {"low": model.box.low, "high": model.box.high}
    for number, network in enumerate(model.networks):
        for depth, layer in enumerate(network.layers):
            tensors[_layer_name(number, depth)] = layer
    return storage.encode("model", header, tensors)


def read(path: Any) -> Model:
    header, tensors = storage.read(path, "model")
    with storage.refusing_damage(path):
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("it holds NaN or infinity")
        box = Box(tuple(header["inputs"]), tensors["low"], tensors["high"], header["has_time"])
        networks = [_network(each, n, tensors) for n, each in enumerate(header["networks"])]
        if {len(box.names)} != {len(box.low), len(box.high), *(n.widths[0] for n in networks)}:
            raise ValueError("its box and its networks have different inputs")
        return Model(
            box,
            networks,
            float(header["centre"]),
            float(header["spread"]),
            _error(header["error"]),
            _training(header["training"]),
        )


def _layer_name(network: int, depth: int) -> str:
    return f"networks.{network}.layers.{depth}"


def _network(header: Header, number: int, tensors: dict[str, Tensor]) -> Perceptron:
    if header["activation"] not in ACTIVATIONS:
        raise ValueError("its activation is unknown")
    with torch.device("meta"):  # the header's sizes allocate nothing before they are checked
        network = Perceptron(header["widths"], header["activation"], header["skip"])
    depths = range(len(network.layers))
    layers = {str(depth): tensors[_layer_name(number, depth)] for depth in depths}
    network.layers.load_state_dict(layers, assign=True)
    return network


def _distance_header(distance: Distance) -> Header:
    return {"estimate": distance.estimate, "low": distance.low, "high": distance.high}


def _distance(header: Header) -> Distance:
    return Distance(estimate=header["estimate"], low=header["low"], high=header["high"])


def _error_header(error: Error) -> Header:
    return _distance_header(error) | {
        "regression": _distance_header(error.regression),
        "bias": _distance_header(error.bias),
        "constant": error.constant,
        "affine": error.affine,
        "rarest": error.rarest,
        "narrowest": error.narrowest,
        "reason": error.reason,
    }


def _error(header: Header) -> Error:
    return Error(
        estimate=header["estimate"],
        low=header["low"],
        high=header["high"],
        regression=_distance(header["regression"]),
        bias=_distance(header["bias"]),
        constant=header["constant"],
        affine=header["affine"],
        rarest=header["rarest"],
        narrowest=header["narrowest"],
        reason=header["reason"],
    )


def _training_header(record: Training) -> Header:
    return {
        "problem": record.problem,
        "recipe": record.recipe,
        "scheme": record.scheme,
        "seed": record.seed,
        "status": record.status,
        "levels": list(record.levels),
        "steps": record.steps,
        "seconds": record.seconds,
        "error_seconds": record.error_seconds,
        "details": record.details,
        "history": list(record.history),
    }


def _training(header: Header) -> Training:
    return Training(
        problem=header["problem"],
        recipe=header["recipe"],
        scheme=header["scheme"],
        seed=header["seed"],
        status=header["status"],
        levels=header["levels"],
        steps=header["steps"],
        seconds=header["seconds"],
        error_seconds=header["error_seconds"],
        details=header["details"],
        history=header["history"],
    )
