"""Write files so that a crash, a full disk or another program never costs anyone a file."""

import contextlib
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from kolmoverify.errors import InputError, WriteError


class Draft:
    """A block of writes that take effect together, when the block ends without an error.

    Each file is first written whole under a name that no other process uses, and then renamed.
    """

    def __init__(self) -> None:
        self._partials: dict[Path, Path] = {}  # by the name that each will get
        self._leftovers: set[Path] = set()

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        try:
            if failure is None:
                self._rename_all()
        finally:
            for path in self._leftovers:
                path.unlink(missing_ok=True)

    def replace(self, path: Path, content: bytes) -> None:
        """Write `path`, over any file there. A symbolic link keeps pointing at the file."""
        require_replaceable(path)
        target = path.resolve() if path.is_symlink() else path
        self._partials[target] = self._write_partial(target, content)

    def create(self, path: Path, content: bytes) -> bool:
        """Write `path` only if nothing has that name. Returns whether it was free."""
        partial = self._write_partial(path, content)
        if is_free := self._take(path):
            self._partials[path] = partial
        return is_free

    def add(self, path: Path, content: bytes, ours: Collection[Path] = ()) -> Path:
        """Write under the name that `claim` gives, and return it."""
        partial = self._write_partial(path, content)
        name = self.claim(path, ours)
        self._partials[name] = partial
        return name

    def claim(self, path: Path, ours: Collection[Path] = ()) -> Path:
        """The first name of `numbered(path)` that is free, or is one of `ours` to replace."""
        unused = (name for name in numbered(path) if name not in self._partials)
        return next(name for name in unused if name in ours or self._take(name))

    def _take(self, path: Path) -> bool:
        """Looking for the name and taking it are one step, so two processes cannot both succeed."""
        with explained(path):
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                return False
        self._leftovers.add(path)
        return True

    def _write_partial(self, path: Path, content: bytes) -> Path:
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        with explained(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("xb") as file:
                self._leftovers.add(partial)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        return partial

    def _rename_all(self) -> None:
        for path, partial in self._partials.items():
            self._leftovers.discard(path)
            with explained(path):
                if path.is_file():  # a private file stays private
                    shutil.copymode(path, partial)
                partial.replace(path)


def numbered(path: Path) -> Iterator[Path]:
    """points.csv, points-2.csv, points-3.csv and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """The system's own error often names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise WriteError.about(path, error) from None


def require_replaceable(path: Path) -> None:
    """A rename would put a plain file in the place of a device or a pipe."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder, a device or a pipe: name a file.")


def require_writable(folder: Path) -> None:
    """So that a wrong path or a full disk stops a command before its work, and not after."""
    with explained(folder):
        existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"?")


@contextlib.contextmanager
def reserved(path: Path, patience: float = 0.0) -> Iterator[None]:
    """Keep our other runs away from `path`, after waiting up to `patience` seconds for them.

    The system frees the lock of a process that dies, so a killed run blocks nothing.
    """
    import filelock  # it loads asyncio, which `--help` need not wait for

    lock_file = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_file)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(patience)
    except filelock.Timeout:
        raise InputError(
            f"{path} is in use by another run: wait for that to end, or choose another path."
        ) from None
    except OSError as error:
        raise WriteError.about(path, error) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes it on release instead
            lock_file.unlink()
        lock.release()
