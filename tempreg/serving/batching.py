"""Computing the queued small requests in one pass. No request is delayed to fill a batch."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.serving.alias_watcher import LoadedVersion
from tempreg.serving.metrics import ServerMetrics
from tempreg.serving.protocol import DecodedRequest, format_records
from tempreg.settings.prediction import PredictOptions

_MAX_BATCH_BYTES = 1 << 15
"""The total size of the bodies that share a batch."""
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class Job:
    """A small request. Its `result` is the decoded request and its JSON records."""

    version: LoadedVersion
    body_bytes: int
    decode_request: Callable[[], DecodedRequest]
    result: Future[tuple[DecodedRequest, bytes]] = field(default_factory=Future)


class Batcher:
    """A queue of jobs, for threads that each call `run_worker`."""

    def __init__(self, metrics: ServerMetrics) -> None:
        self._metrics = metrics
        self._queue: deque[Job] = deque()
        self._condition = threading.Condition()
        self._is_closed = False

    def submit(self, job: Job) -> None:
        """Add `job` to the queue."""
        with self._condition:
            self._queue.append(job)
            self._condition.notify()

    def run_worker(self) -> None:
        """Compute batches until the queue is closed and empty."""
        while jobs := self._take_batch():
            self._compute_batch(jobs)

    def close(self) -> None:
        """Make the workers return once the queue is empty."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _take_batch(self) -> list[Job]:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closed)
            if not self._queue:
                return []
            jobs = [self._queue.popleft()]
            version = jobs[0].version
            batch_bytes = jobs[0].body_bytes
            while version.can_batch and self._queue and self._queue[0].version is version:
                if (batch_bytes := batch_bytes + self._queue[0].body_bytes) > _MAX_BATCH_BYTES:
                    break
                jobs.append(self._queue.popleft())
            return jobs

    def _compute_batch(self, jobs: Sequence[Job]) -> None:
        """Compute jobs of one version. An error fails only the job that causes it."""
        version = jobs[0].version
        requests = []
        for job in jobs:
            if job.result.set_running_or_notify_cancel():
                with _forward_errors(job):
                    requests.append((job, job.decode_request()))
        self._metrics.batches.inc()
        shared = _compute_shared_outputs(version, [request.features for _, request in requests])
        for index, (job, request) in enumerate(requests):
            with _forward_errors(job):
                outputs = (
                    shared[index]
                    if shared
                    else version.compute_outputs(request.features, _RETRY_SECONDS)
                )
                records = build_records(version, outputs, request.options, self._metrics)
                job.result.set_result((request, records))


def build_records(
    version: LoadedVersion, outputs: NDArray[Any], options: PredictOptions, metrics: ServerMetrics
) -> bytes:
    """Return the JSON records for the heads' `outputs`, and count them in `metrics`."""
    columns = version.predictor.build_columns(outputs, options)
    metrics.count_rows(columns)
    return format_records(columns)


def _compute_shared_outputs(
    version: LoadedVersion, parts: list[Features]
) -> list[NDArray[Any]] | None:
    """Return each part's outputs from one pass, or None if each must be computed separately."""
    if len(parts) > 1:
        with suppress(Exception):  # Computed separately, only the request that causes it fails.
            end_indices = np.cumsum([len(part) for part in parts])[:-1]
            return np.split(
                version.compute_outputs(Features.join(parts), _RETRY_SECONDS), end_indices
            )
    return None


@contextmanager
def _forward_errors(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.result.set_exception(error)
