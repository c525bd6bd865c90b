"""The files of one `train` command: the model, its checkpoint, its history and its plots."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kolmoverify import writing
from kolmoverify.errors import InputError, WriteError
from kolmoverify.learning import Solution, load, models
from kolmoverify.learning.pictures import error_plot, slice_plot
from kolmoverify.learning.record import INTERRUPTED
from kolmoverify.problems import Kolmogorov

COMPANIONS = ("history.csv", "error.png", "slices.png")


class Outputs:
    """Without `overwrite`, it replaces only what Ctrl-C made the same command write."""

    def __init__(self, model: Path, *, overwrite: bool) -> None:
        writing.require_replaceable(model)
        model = model.absolute()  # the problem's code may change the working directory
        self.model, self._overwrite = model, overwrite
        self.checkpoint = model.with_name(f"{model.name}.checkpoint")
        self._interrupted: Solution | None = None
        self._interrupted_content = b""

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Refuse now whatever would stop the writing later, and keep our other runs away."""
        writing.require_writable(self.model.parent)
        with writing.reserved(self.model):
            self._look_for_interrupted_model()
            taken = [p for p in (self.model, *_companions(self.model)) if os.path.lexists(p)]
            if taken and not (self._overwrite or self._interrupted):
                raise InputError(f"{taken[0]} exists: choose another --out, or pass --overwrite.")
            if self.checkpoint.exists():
                print(f"Resuming from {self.checkpoint}.", file=sys.stderr)
            yield

    def _look_for_interrupted_model(self) -> None:
        if self.checkpoint.exists():
            with contextlib.suppress(InputError):  # there is none, or it is no model
                solution = load(self.model)
                if solution.record.status == INTERRUPTED:
                    self._interrupted = solution
                    self._interrupted_content = self.model.read_bytes()

    def write_model(self, solution: Solution) -> Path:
        """Returns its path, which is another one if a file has appeared under its name."""
        content = models.encode(solution.as_model())
        try:
            with writing.Draft() as draft:
                if self._overwrite or self._holds_own_interrupted_model(solution):
                    draft.replace(self.model, content)
                    return self.model
                return draft.add(self.model, content)
        except WriteError as error:
            kept = f"The work is kept in {self.checkpoint}, where the same command finds it."
            raise InputError(f"{error} {kept}") from None

    def _holds_own_interrupted_model(self, solution: Solution) -> bool:
        if self._interrupted is None or not _holds(self.model, self._interrupted_content):
            return False
        before, now = self._interrupted.record, solution.record
        return (before.problem, before.recipe, before.seed) == (now.problem, now.recipe, now.seed)

    def write_companions(self, solution: Solution, problem: Kolmogorov, model: Path) -> list[Path]:
        """The history and the plots, beside the model that was written."""
        files = dict(zip(_companions(model), _contents(solution, problem), strict=True))
        ours = set(files) if self._overwrite else set()
        if self._interrupted is not None:
            earlier = zip(files, _contents(self._interrupted, problem), strict=True)
            ours.update(path for path, content in earlier if _holds(path, content))
        with writing.Draft() as draft:
            return [draft.add(path, content, ours) for path, content in files.items()]


def _companions(model: Path) -> list[Path]:
    return [model.with_name(f"{model.stem}-{part}") for part in COMPANIONS]


def _contents(solution: Solution, problem: Kolmogorov) -> list[bytes]:
    """In the order of COMPANIONS. Plotting is slow to load, so it waits for the training."""
    from kolmoverify.report import draw
    from kolmoverify.tables import as_csv

    history = as_csv(list(solution.record.history)).encode()
    return [history, draw(error_plot(solution)), draw(slice_plot(solution, problem))]


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
