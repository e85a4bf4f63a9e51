"""Temporary changes to state that all threads of the process share."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps

type Override = Callable[[], AbstractContextManager[None]]


def share_between_threads(override: Override) -> Override:
    """Reference-count a context manager that saves, changes and restores process-wide state.

    The first caller enters `override`, and the last one to leave exits it. Otherwise a second
    thread would save the first one's temporary value, and restore that.
    """
    lock = threading.Lock()
    stack = ExitStack()
    holder_count = 0

    @wraps(override)
    @contextmanager
    def hold_override() -> Iterator[None]:
        nonlocal holder_count
        with lock:
            if not holder_count:
                stack.enter_context(override())
            holder_count += 1
        try:
            yield
        finally:
            with lock:
                holder_count -= 1
                if not holder_count:
                    stack.close()

    return hold_override
