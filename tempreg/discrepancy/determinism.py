"""Running many small linear algebra tasks in parallel, with deterministic results."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from tempreg.compute.parallel import get_thread_count, map_in_threads
from tempreg.progress import track_progress
from tempreg.settings.runtime import RuntimeOptions

_get_thread_controller = cache(ThreadpoolController)
_blas_lock = threading.RLock()


@contextmanager
def use_deterministic_blas() -> Iterator[None]:
    """Limit BLAS to one thread, since the summation order depends on the thread count.

    The limit is process-wide, so callers hold a lock. They check for overflow, which is silenced.
    """
    with (
        _blas_lock,
        _get_thread_controller().limit(limits=1, user_api="blas"),
        np.errstate(all="ignore"),
    ):
        yield


def map_deterministically[T, R](
    function: Callable[[T], R], items: Iterable[T], runtime: RuntimeOptions, description: str
) -> list[R]:
    """Return ``function(item)`` for each item. The results do not depend on `runtime`'s threads."""
    items = list(items)
    worker_count = get_thread_count(runtime)
    results = []
    quiet_function = np.errstate(all="ignore")(function)  # Each thread has its own error state.
    with use_deterministic_blas(), track_progress(description, len(items)) as advance:
        for result in map_in_threads(quiet_function, items, worker_count, lookahead=len(items)):
            results.append(result)
            advance(1)
    return results
