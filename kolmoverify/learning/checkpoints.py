"""Keep a run's state in a file, and give it back to the same call. Only the first rank uses it.

Each key of the header is named here. A new key needs a value for older files, in `migrations`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kolmoverify import writing
from kolmoverify.errors import InputError
from kolmoverify.learning import fingerprints, storage
from kolmoverify.learning.migrations import Header
from kolmoverify.learning.record import Position, Stage
from kolmoverify.learning.thesis import Thesis
from kolmoverify.problems import Kolmogorov
from kolmoverify.runtime import Runtime
from kolmoverify.schemes import resolve

FINGERPRINT = "fingerprint."  # starts the names of its tensors


class Call(NamedTuple):
    """The arguments of `solve` that decide the result. `scheme` is None for the problem's own."""

    problem: Kolmogorov
    seed: int
    seconds: float | None
    steps: int | None
    error: float | None
    levels: Sequence[int] | None
    scheme: Any
    thesis: Thesis | None


@contextlib.contextmanager
def open_checkpoints(path: Any, runtime: Runtime) -> Iterator["Checkpoints"]:
    """No other run can use the file during the block. With None for `path`, nothing is kept."""
    if path is None:
        yield Checkpoints(None, runtime)
        return
    if not isinstance(path, str | os.PathLike) or not Path(path).name:
        raise InputError(f"checkpoint={path!r}: pass the path of a file.")
    file = Path(path).absolute()  # the problem's code may change the working directory
    with contextlib.ExitStack() as held:
        runtime.ranks.on_first(lambda: held.enter_context(writing.reserved(file)))
        yield Checkpoints(file, runtime)


class Checkpoints:
    """`resumed` is the stage to go on from and `seed` that run's seed, or None for a new run."""

    def __init__(self, path: Path | None, runtime: Runtime) -> None:
        self.path, self._runtime = path, runtime
        self.resumed: Stage | None = None
        self.seed: int | None = None
        self._call: Header = {}
        self._fingerprint: dict[str, Tensor] = {}
        self._state: dict[str, Tensor] = {}
        if path is not None and runtime.ranks.on_first(path.exists):
            self._read(path)

    def _read(self, path: Path) -> None:
        header, tensors = self._runtime.ranks.on_first(lambda: storage.read(path, "checkpoint"))
        with storage.refusing_damage(path):
            self._call, self.resumed = header["call"], _stage(header)
            self.seed = int(self._call["seed"])
        for name, tensor in tensors.items():
            part = self._fingerprint if name.startswith(FINGERPRINT) else self._state
            part[name.removeprefix(FINGERPRINT)] = tensor

    def belong_to(self, call: Call) -> None:
        """Say which call this is. The checkpoint of another call or problem is refused."""
        if self.path is not None:
            self._runtime.ranks.on_first(lambda: self._belong_to(call))

    def _belong_to(self, call: Call) -> None:
        is_exact = call.scheme is None and call.problem.exact is not None
        scheme = call.problem.exact if is_exact else call.scheme or "euler"
        header = _call_header(call, "exact" if is_exact else resolve(scheme).name)
        if self.resumed:
            self._refuse_any(
                [
                    f"{name}={self._call.get(name)}" if name != "thesis" else "another recipe"
                    for name, value in header.items()
                    if self._call.get(name) != value
                ]
            )
        fingerprint = fingerprints.take(
            call.problem, scheme, call.seed, self._runtime, mirror=call.thesis is None
        )
        if changed := fingerprints.differences(self._fingerprint, fingerprint):
            self._refuse_any([f"another problem (it differs in its {changed[0]})"])
        self._call, self._fingerprint = header, fingerprint

    def _refuse_any(self, differences: list[str]) -> None:
        if differences:
            raise InputError(
                f"{self.path} is the checkpoint of a run with {' and '.join(differences)}: "
                "repeat that run's call to resume it, or delete the file."
            )

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> Position:
        """Fill the live tensors, and say how far the run had come. Only the first run resumes.

        A tensor that is newer than the file's format keeps the value that it starts with.
        """
        if self.resumed is None:
            return Position()
        with storage.refusing_damage(self.path):
            for name in state.keys() & self._state.keys():
                state[name].copy_(self._state[name].view_as(state[name]))
        position, self.resumed, self._state = self.resumed.position, None, {}
        return position

    def save(self, stage: Stage, state: Mapping[str, Tensor]) -> None:
        """If this fails, as on a full disk, all ranks raise, and the last checkpoint stays."""
        if (path := self.path) is not None:
            self._runtime.ranks.on_first(lambda: self._write(path, stage, state))

    def _write(self, path: Path, stage: Stage, state: Mapping[str, Tensor]) -> None:
        header = _stage_header(stage) | {"call": self._call}
        marks = {FINGERPRINT + name: tensor for name, tensor in self._fingerprint.items()}
        with writing.Draft() as draft:
            draft.replace(path, storage.encode("checkpoint", header, {**state, **marks}))


def _call_header(call: Call, scheme_name: str) -> Header:
    return {
        "seed": call.seed,
        "seconds": call.seconds,
        "steps": call.steps,
        "error": call.error,
        "levels": None if call.levels is None else list(call.levels),
        "scheme": scheme_name,
        "thesis": None if call.thesis is None else _thesis_header(call.thesis),
    }


def _thesis_header(settings: Thesis) -> Header:
    return {
        "steps": list(map(int, settings.steps)),
        "batches": list(map(int, settings.batches)),
        "widths": list(map(int, settings.widths)),
        "correction_widths": list(map(int, settings.correction_widths)),
        "rate": float(settings.rate),
        "decay": float(settings.decay),
        "decay_steps": int(settings.decay_steps),
        "clip": float(settings.clip),
        "margin": float(settings.margin),
        "momentum": float(settings.momentum),
    }


def _stage_header(stage: Stage) -> Header:
    position = stage.position
    return {
        "plan": stage.plan,
        "budget": {"seconds": stage.seconds, "steps": stage.steps},
        "spent": stage.spent,
        "position": {
            "step": position.step,
            "seconds": position.seconds,
            "progress": position.progress,
            "history": position.history,
        },
    }


def _stage(header: Header) -> Stage:
    position = header["position"]
    return Stage(
        plan=header["plan"],
        seconds=header["budget"]["seconds"],
        steps=header["budget"]["steps"],
        spent=header["spent"],
        position=Position(
            step=position["step"],
            seconds=position["seconds"],
            progress=position["progress"],
            history=position["history"],
        ),
    )
