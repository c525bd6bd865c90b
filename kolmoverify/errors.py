"""The exception and the warnings that users meet."""


class InputError(ValueError):
    """The call is wrong. The message names the argument, its value and the remedy."""


class BlowUpWarning(RuntimeWarning):
    """Some paths reached infinity or NaN. They are still in the result."""


class NotReachedWarning(RuntimeWarning):
    """A requested accuracy was not reached."""
