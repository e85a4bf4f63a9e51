"""Parallel maps on threads or Ray. Each item gets one thread, so results are reproducible."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain, pairwise
from operator import length_hint
from typing import Any

from tempreg.compute.hardware import get_gpu_name
from tempreg.errors import InputError, TempregError
from tempreg.settings.runtime import RuntimeOptions


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int, lookahead: int | None = None
) -> Iterator[R]:
    """Yield `function` of each of `items`, in order.

    Items may be large, so only `lookahead` are fetched ahead of the results: by default, one more
    than there are threads.
    """
    if min(thread_count, length_hint(items, 2)) < 2:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        for future in prefetch_items(
            (pool.submit(function, item) for item in items), lookahead or thread_count + 1
        ):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_pipelined[T, P, R](
    prepare: Callable[[T], P], finish: Callable[[T, P], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Yield ``finish(item, prepare(item))`` for each of `items`.

    Items are prepared concurrently. They are finished in order, and none after one that failed.
    Neither step waits for the caller to fetch the next result.
    """

    def process_item(task: tuple[T, tuple[Future[None], Future[None]]]) -> R:
        item, (previous, current) = task
        try:
            prepared = prepare(item)
            previous.result()
            result = finish(item, prepared)
        except BaseException as error:
            current.set_exception(error)
            raise
        current.set_result(None)
        return result

    start: Future[None] = Future()
    start.set_result(None)
    completions = pairwise(chain([start], iter(Future, None)))
    return map_in_threads(
        process_item, zip(items, completions, strict=False), thread_count, thread_count - 1
    )


def prefetch_items[T](items: Iterable[T], lookahead: int) -> Iterator[T]:
    """Yield `items`, keeping exactly the next `lookahead` of them fetched."""
    buffer: deque[T] = deque()
    for item in items:
        buffer.append(item)
        if len(buffer) > lookahead:
            yield buffer.popleft()
    while buffer:
        yield buffer.popleft()


def get_thread_count(runtime: RuntimeOptions) -> int:
    """Return ``--threads``, or else the cores allowed, which ``OMP_NUM_THREADS`` may lower."""
    core_count = os.process_cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return runtime.threads or min(
        core_count, (int(limit) if limit.isdecimal() else 0) or core_count
    )


def map_local[T, R](
    function: Callable[[T], R], items: Iterable[T], runtime: RuntimeOptions
) -> Iterator[R]:
    """Yield the single-threaded `function` of each item: on threads, or serially on a GPU.

    This is faster than multithreaded matrix products, and independent of the thread count.
    """
    return map_in_threads(
        function, items, 1 if get_gpu_name(runtime) else get_thread_count(runtime)
    )


def map_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], runtime: RuntimeOptions
) -> Iterator[R]:
    """Yield the pure `function` of each item, in order, from threads or from Ray's workers."""
    if runtime.engine == "ray":
        return map_on_cluster(function, items, runtime)
    return map_local(function, items, runtime)


def map_distributed[T, R](
    function: Callable[[T], R], items: Iterable[T], runtime: RuntimeOptions
) -> Iterator[R]:
    """Like `map_parallel`, for a multithreaded `function`, which runs serially when local."""
    return (
        map(function, items)
        if runtime.engine == "local"
        else map_parallel(function, items, runtime)
    )


def map_on_cluster[T, R](
    function: Callable[[T], R], items: Iterable[T], runtime: RuntimeOptions
) -> Iterator[R]:
    """Yield `function` of each of `items`, in order. Ray retries a task whose worker dies.

    It joins a running cluster, and never starts one.
    """
    ray = _connect_to_cluster()
    if runtime.threads and runtime.threads > max(n["Resources"].get("CPU", 0) for n in ray.nodes()):
        raise InputError(f"No node of the cluster has {runtime.threads} cores. Lower --threads.")
    task_resources, slot_count = _plan_resources(ray.cluster_resources(), runtime)
    # Without max_calls=0, Ray ends a GPU worker after each task, and its encoder with it.
    task = ray.remote(max_calls=0, **task_resources)(lambda function, item: function(item))
    function_reference = ray.put(function)
    try:
        for result in prefetch_items(
            (task.remote(function_reference, item) for item in items), 2 * slot_count
        ):
            # Arrays arrive as read-only views that hold on to the cluster's shared memory.
            yield copy.deepcopy(ray.get(result))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise TempregError(
            f"The Ray cluster failed ({type(error).__name__}). Check its logs, and run again."
        ) from error


def _connect_to_cluster() -> Any:
    if not find_spec("ray"):
        raise InputError("--engine ray needs Ray. Install tempreg with its extra: .[ray]")
    import ray

    if not ray.is_initialized():
        try:
            ray.init("auto", configure_logging=False, log_to_driver=False)
        except ConnectionError, ValueError:
            raise InputError(
                "--engine ray found no cluster. Set RAY_ADDRESS, or run 'ray start --head'."
            ) from None
    return ray


def _plan_resources(
    cluster: dict[str, float], runtime: RuntimeOptions
) -> tuple[dict[str, int], int]:
    """Return what one task reserves, and how many tasks the cluster runs at once."""
    core_count = runtime.threads or 1
    gpu_count = int(cluster.get("GPU", 0))
    slot_count = int(cluster.get("CPU", 0)) // core_count
    if gpu_count and runtime.device != "cpu":
        return {"num_cpus": core_count, "num_gpus": 1}, gpu_count
    return {"num_cpus": core_count}, max(
        slot_count, 1
    )  # One that scales on demand may have none yet.
