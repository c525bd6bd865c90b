"""The exception and the warnings that users meet."""

import errno

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """The call is wrong. The message names the argument, its value and the remedy."""


class TrainingError(InputError):
    """A label or loss was not finite, or the checkpoint could not be written. `solution` is the
    last good state, if training had begun."""

    def __init__(self, message: str, solution: object = None) -> None:
        super().__init__(message)
        self.solution = solution


class WriteError(InputError, OSError):
    """A file could not be written, as on a full disk. What was there before is still whole."""

    @classmethod
    def about(cls, place: object, cause: OSError) -> "WriteError":
        is_full = cause.errno in FULL_DISK
        remedy = "Free some space, or choose another path" if is_full else "Choose another path"
        error = cls(f"{place} could not be written: {cause.strerror}. {remedy}.")
        error.errno = cause.errno
        return error


class RankError(RuntimeError):
    """Another process of the same `torchrun` job can no longer be reached."""


class OutsideBoxWarning(RuntimeWarning):
    """A solution was asked about points where it was not trained."""


class BlowUpWarning(RuntimeWarning):
    """Some paths reached infinity or NaN. They are still in the result."""


class NotReachedWarning(RuntimeWarning):
    """A requested accuracy was not reached."""
