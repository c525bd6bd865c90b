"""Exit statuses. A crash must never look like a verdict."""

import gc
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from kolmoverify.errors import FULL_DISK, InputError, RankError, WriteError

BY_VERDICT = {"holds": 0, "refuted": 1, "inconclusive": 3}
WRONG_INPUT, CRASH, INTERRUPTED, CLOSED_PIPE = 2, 4, 130, 141

users_files: set[str] = set()
"""An exception that passes through one of these is the user's to mend."""


def run(work: Callable[[], int]) -> None:
    """Exit with the status that `work` returns, or with that of its failure."""
    if sys.stdout is None:  # closed, as a service may start us
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    # A file's name need not be UTF-8, and is printed as it came.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        _load_torch()
        status = work()
        sys.stdout.flush()  # so that a full disk shows here, and not as the process ends
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        status = INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        status = CLOSED_PIPE
    except (Exception, SystemExit) as error:
        message = _explain(error)
        print(f"Error: {message}" if message else traceback.format_exc(), file=sys.stderr)
        status = WRONG_INPUT if message and not isinstance(error, RankError) else CRASH
    _drop_unwritable_output()
    sys.exit(status)


def _drop_unwritable_output() -> None:
    """Python would try it again at exit, complain, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _load_torch() -> None:
    """Its objects never become garbage, and searching them takes a fifth of a short command."""
    if "torch" not in sys.modules:
        gc.disable()
        importlib.import_module("torch")
        gc.freeze()
        gc.enable()


def _explain(error: BaseException) -> str:
    if isinstance(error, InputError | RankError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename in users_files:
        return _at_line(error, error.filename, error.lineno, error.text)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in users_files]
    if frames:
        return _at_line(error, frames[-1].filename, frames[-1].lineno, frames[-1].line)
    if isinstance(error, OSError) and error.errno in FULL_DISK:
        return str(WriteError.about(error.filename or "the output", error))
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Choose another path."
    return ""


def _at_line(error: BaseException, file: str, number: int | None, line: str | None) -> str:
    cause = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
    lines = [f"{Path(file).name}, line {number}: {cause}", f"    {(line or '').strip()}"]
    return "\n".join(lines + getattr(error, "__notes__", []))
