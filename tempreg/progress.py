"""Progress bars on stderr. They are shown only inside `show_progress`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress bars for the work done inside the ``with`` block, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def track_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar of `total` steps by `step_count`."""
    display = _display.get()
    if display is None:
        yield lambda _: None
        return
    task = display.add_task(description, total=total)
    try:
        yield lambda step_count: display.advance(task, step_count)
    finally:
        display.remove_task(task)
