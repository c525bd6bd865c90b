"""Progress of long work, on standard error. Short work, nested tasks and later ranks show none."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

from kolmoverify.ranks import Ranks

QUIET_SECONDS = 2.0
LOG_EVERY_SECONDS = 10.0

_inside_task = ContextVar("inside_task", default=False)


def _display(label: str, stack: ExitStack) -> Callable[[float], None]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        bar = stack.enter_context(Progress(console=console, transient=True, redirect_stdout=False))
        row = bar.add_task(escape(label), total=1.0)
        return lambda share: bar.update(row, completed=share)

    last_line = time.monotonic()

    def log(share: float) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= LOG_EVERY_SECONDS:
            last_line = time.monotonic()
            print(f"{label}: {share:.0%}", file=sys.stderr, flush=True)

    return log


@contextmanager
def task(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the finished share of the work, from 0 to 1."""
    if _inside_task.get() or Ranks.current().rank:
        yield lambda share: None
        return
    started = time.monotonic()
    show: Callable[[float], None] | None = None

    def update(share: float) -> None:
        nonlocal show
        if time.monotonic() - started >= QUIET_SECONDS:
            show = show or _display(label, stack)
            show(share)

    with ExitStack() as stack:
        stack.callback(_inside_task.reset, _inside_task.set(True))
        yield update
