"""A bound on the memory and the connections of requests that are not being computed."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial


class OverloadError(Exception):
    """The server has no capacity for a request now. The client may retry."""


class BufferBudget:
    """The uploads, queued bodies and unsent responses of one event loop.

    Beyond `max_bytes` or `max_count` the oldest are evicted, so that a client who keeps them open
    cannot block new requests.
    """

    def __init__(self, max_bytes: int, max_count: int) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._sizes: dict[asyncio.Timeout, int] = {}
        """The bytes of each reservation, oldest first."""
        self._total_bytes = 0

    @asynccontextmanager
    async def reserve(
        self, size: int, timeout_seconds: float | None = None
    ) -> AsyncIterator[Callable[[int], None]]:
        """Reserve `size` bytes for the block, and yield a function that reserves more.

        The block is interrupted with `TimeoutError`, or with `OverloadError` if it is evicted.
        """
        timeout = asyncio.timeout(timeout_seconds)
        try:
            async with timeout:
                self._sizes[timeout] = 0
                self._add_bytes(timeout, size)
                yield partial(self._add_bytes, timeout)
        except TimeoutError:
            if timeout in self._sizes:
                raise
            raise OverloadError(
                f"The server buffers at most {self._max_count:,} requests and {self._max_bytes:,} "
                "bytes, and this request was the oldest. Try again shortly."
            ) from None
        finally:
            self._total_bytes -= self._sizes.pop(timeout, 0)

    def _add_bytes(self, timeout: asyncio.Timeout, size: int) -> None:
        if timeout in self._sizes:
            self._sizes[timeout] += size
            self._total_bytes += size
        while self._total_bytes > self._max_bytes or len(self._sizes) > self._max_count:
            oldest = next(iter(self._sizes))
            self._total_bytes -= self._sizes.pop(oldest)
            if not oldest.expired():
                oldest.reschedule(0)
