"""Progress bars, which appear on a terminal only, and only once the work has run for a while."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

DELAY_SECONDS = 0.7
_nested = ContextVar("nested", default=False)


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. Of nested bars, only the outermost shows."""
    if _nested.get() or sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(description, total=total)
    # A timer, because a long compilation or epoch may pass before the first advance.
    timer = threading.Timer(DELAY_SECONDS, bar.start)
    timer.start()
    token = _nested.set(True)
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        _nested.reset(token)
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
