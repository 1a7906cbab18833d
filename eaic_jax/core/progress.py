"""Progress bars, which appear on a terminal only, and only once the work has run for a while."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DELAY_SECONDS = 0.7
_nested = ContextVar("nested", default=False)


def _start(description: str, total: float | None) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(description, total=total)
    bar.start()
    return bar


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. Of nested bars, only the outermost shows."""
    if _nested.get() or sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    token = _nested.set(True)
    began, done, bar = time.monotonic(), 0.0, None

    def advance(amount: float) -> None:
        nonlocal done, bar
        done += amount
        if bar is None and time.monotonic() - began >= DELAY_SECONDS:
            bar = _start(description, total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        _nested.reset(token)
        if bar is not None:
            bar.stop()
