"""Sharing the processor between requests, so that large ones do not delay small ones.

A request is first tried under tight limits, in a batch with others. If it exceeds one, it is
decoded in a child process and computed in slices, on other threads, between the small requests.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.heads.custom.row_errors import RetryTimeoutError
from tempreg.serving.alias_watcher import AliasWatcher, LoadedVersion
from tempreg.serving.batching import Batcher, Job, build_records
from tempreg.serving.buffers import BufferBudget, OverloadError
from tempreg.serving.decoder_pool import DecoderPool, ForkServer
from tempreg.serving.metrics import ServerMetrics
from tempreg.serving.protocol import (
    JSON,
    DecodedRequest,
    RawRequest,
    TooLargeError,
    create_limit_error,
    format_response,
)
from tempreg.settings.prediction import PredictOptions, ServeOptions

_SMALL_BODY_BYTES = 1 << 17
_SMALL_LIMITS = {"max_request_rows": 32, "max_unpacked_bytes": 1 << 20, "max_request_seconds": 1}
_MAX_SMALL_REQUESTS = 256
_MAX_LARGE_REQUESTS = 8
# A slice ends at whichever of these three comes first.
_SLICE_ROWS = 1024
_SLICE_CHARACTERS = 1 << 16
_SLICE_RESPONSE_BYTES = 1 << 20
_MAX_SMALL_COST = 1 / 16
"""In slices. No text costs more than this, since the encoder truncates it."""
_SLICE_RETRY_SECONDS = 2
_YIELD_SECONDS = 0.05
"""How long a slice waits for the small requests to finish."""

_log = logging.getLogger(__name__)


class ScoringResult(NamedTuple):
    """A response body, and the number of the version that computed all of it."""

    version_number: int
    body_parts: list[bytes]


class Scheduler:
    """Computes the requests of one event loop, on `worker_count` threads for small requests."""

    def __init__(
        self,
        watcher: AliasWatcher,
        metrics: ServerMetrics,
        buffers: BufferBudget,
        fork_server: ForkServer,
        limits: ServeOptions,
        worker_count: int,
    ) -> None:
        self._watcher = watcher
        self._metrics = metrics
        self._buffers = buffers
        self._limits = limits
        self._small_limits = limits.replace(
            **{name: min(limit, getattr(limits, name)) for name, limit in _SMALL_LIMITS.items()}
        )
        self._small_decoders = DecoderPool(fork_server, self._small_limits)
        self._small_count = 0
        self._no_small_requests = threading.Event()
        self._no_small_requests.set()
        self._batcher = Batcher(metrics)
        for _ in range(worker_count):
            threading.Thread(target=self._batcher.run_worker, daemon=True).start()
        self._large_decoders = DecoderPool(fork_server, limits)
        self._large_semaphore = asyncio.Semaphore(_MAX_LARGE_REQUESTS)
        # Each request queues one slice at a time, so the executor takes them round-robin.
        self._slice_executor = ThreadPoolExecutor(max(worker_count // 2, 1))

    async def score_request(
        self,
        body: bytes,
        content_type: str,
        wait_for_disconnect: Callable[[], Coroutine[Any, Any, None]],
    ) -> ScoringResult | None:
        """Return the response, or None if `wait_for_disconnect` returns before it is computed."""
        version = self._watcher.current
        predictor = version.predictor
        schema = predictor.manifest.pinned.recipe
        raw_request = RawRequest(body, content_type, schema, predictor.known_categories)
        if len(body) <= _SMALL_BODY_BYTES:
            with suppress(TooLargeError, RetryTimeoutError):
                return await self._score_small_request(version, raw_request)
        scoring = asyncio.create_task(self._score_large_request(version, raw_request))
        disconnect = asyncio.create_task(wait_for_disconnect())
        try:
            await asyncio.wait([scoring, disconnect], return_when=asyncio.FIRST_COMPLETED)
            return scoring.result() if scoring.done() else None
        finally:
            scoring.cancel()
            disconnect.cancel()

    def close(self) -> None:
        """Stop the threads and the idle decoders."""
        self._batcher.close()
        self._slice_executor.shutdown(wait=False, cancel_futures=True)
        self._small_decoders.close()
        self._large_decoders.close()

    async def _score_small_request(
        self, version: LoadedVersion, raw_request: RawRequest
    ) -> ScoringResult:
        """Raise `TooLargeError`, after little work, unless the request is small."""
        decoded_file = None
        if raw_request.content_type != JSON:  # Only for JSON does the size bound the work.
            async with self._buffers.reserve(len(raw_request.body)):
                decoded_file = await self._small_decoders.decode(raw_request)

        def decode_request() -> DecodedRequest:
            request = decoded_file or raw_request.decode(self._small_limits)
            if _estimate_row_costs(version, request).sum() > _MAX_SMALL_COST:
                raise TooLargeError
            return request

        if self._small_count >= _MAX_SMALL_REQUESTS:
            raise OverloadError(
                f"{_MAX_SMALL_REQUESTS} requests are being computed. Try again shortly."
            )
        job = Job(version, len(raw_request.body), decode_request)
        self._small_count += 1
        self._no_small_requests.clear()
        try:
            self._batcher.submit(job)
            request, records = await asyncio.wrap_future(job.result)
        finally:
            self._small_count -= 1
            if not self._small_count:
                self._no_small_requests.set()
        self._check_response_size(len(records), request.options)
        return self._build_result(version, request, [records])

    async def _score_large_request(
        self, version: LoadedVersion, raw_request: RawRequest
    ) -> ScoringResult:
        async with self._buffers.reserve(len(raw_request.body)):
            await self._large_semaphore.acquire()
        try:
            request = await self._large_decoders.decode(raw_request)
            return self._build_result(
                version, request, await self._compute_slices(version, request)
            )
        finally:
            self._large_semaphore.release()

    async def _compute_slices(self, version: LoadedVersion, request: DecodedRequest) -> list[bytes]:
        """Return the records of each slice. The slices depend on `request` alone, not on load."""
        row_count = len(request.features)
        min_response_bytes = row_count * version.get_min_record_bytes(request.options)
        self._check_response_size(min_response_bytes, request.options)
        costs = _estimate_row_costs(version, request)
        slice_indices = (costs.cumsum() - costs).astype(int)
        start_indices = np.flatnonzero(np.diff(slice_indices)) + 1
        loop = asyncio.get_running_loop()
        slice_records: list[bytes] = []
        total_seconds = 0.0
        for start, stop in pairwise([0, *start_indices, row_count]):
            if total_seconds > self._limits.max_request_seconds:
                cause = f"Computing the request took too long, after {start:,} rows"
                raise create_limit_error(cause, "max_request_seconds", self._limits)
            features = request.features.take(slice(start, stop))
            records, seconds = await loop.run_in_executor(
                self._slice_executor, self._compute_slice, version, features, request.options
            )
            slice_records.append(records)
            total_seconds += seconds
            self._check_response_size(sum(map(len, slice_records)), request.options)
        return slice_records

    def _compute_slice(
        self, version: LoadedVersion, features: Features, options: PredictOptions
    ) -> tuple[bytes, float]:
        """Return the records for `features`, and the seconds that they took."""
        self._no_small_requests.wait(_YIELD_SECONDS)
        start_time = time.perf_counter()
        outputs = version.compute_outputs(features, _SLICE_RETRY_SECONDS)
        records = build_records(version, outputs, options, self._metrics)
        return records, time.perf_counter() - start_time

    def _check_response_size(self, byte_count: int, options: PredictOptions) -> None:
        if byte_count > self._limits.max_response_bytes:
            cause = f"The response would have at least {byte_count:,} bytes"
            if options.details:
                cause += ", since details adds a score for every label"
            raise create_limit_error(cause, "max_response_bytes", self._limits)

    def _build_result(
        self, version: LoadedVersion, request: DecodedRequest, records: list[bytes]
    ) -> ScoringResult:
        fields: dict[str, object] = {
            "model_name": self._watcher.name,
            "model_version": str(version.number),
        }
        if warnings := request.unreadable.describe():
            fields["warnings"] = warnings
            self._metrics.count_cells(request.unreadable)
            _log.warning(" ".join(warnings))
        return ScoringResult(version.number, format_response(records, fields))


def _estimate_row_costs(version: LoadedVersion, request: DecodedRequest) -> NDArray[np.float64]:
    """Return the fraction of a slice that each row takes."""
    response_cost = version.get_min_record_bytes(request.options) / _SLICE_RESPONSE_BYTES
    costs = np.full(len(request.features), max(1 / _SLICE_ROWS, response_cost))
    if (texts := request.features.texts) is not None:
        text_costs = [min(len(text) / _SLICE_CHARACTERS, _MAX_SMALL_COST) for text in texts]
        np.maximum(costs, text_costs, out=costs)
    return costs
