"""Decoding request bodies in child processes, whose memory and time the kernel limits.

A few hundred bytes of Parquet can expand to gigabytes, and its metadata may be forged, so no check
in advance bounds the cost. A child also holds no GIL that other requests need, and can be stopped.
"""

import asyncio
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from tempreg.errors import InputError
from tempreg.serving.protocol import DecodedRequest, RawRequest, TooLargeError, create_limit_error
from tempreg.settings.prediction import ServeOptions

_PROCESS_COUNT = 2
_MEMORY_FACTOR = 8
"""How many times `max_unpacked_bytes` a child may allocate."""
_MIN_MEMORY_BYTES = 64_000_000
_LENGTH_BYTES = 8

type _Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ForkServer:
    """A process that has imported the decoders, and forks a child for each socket that it is sent.

    `multiprocessing` would run the caller's main script again in each child.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._control, remote_control = socket.socketpair()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            # The default allocator reserves address space, which would count against the limit.
            "ARROW_DEFAULT_MEMORY_POOL": "system",
        }
        program = f"from {__name__} import _run_fork_server; _run_fork_server()"
        with remote_control:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=remote_control.fileno(),
                env=environment,
                start_new_session=True,  # Open requests must survive the terminal's SIGINT.
            )

    def wait_until_ready(self) -> None:
        """Block until the process has finished its imports."""
        if not self._control.recv(1):
            raise RuntimeError(f"The decoder process exited with code {self._process.wait()}.")

    def fork_child(self) -> socket.socket:
        """Return a socket to a new child, which exits when the socket is closed."""
        if self._process.poll() is not None:
            self._control.close()
            self._start()
        connection, remote_connection = socket.socketpair()
        with remote_connection:
            socket.send_fds(self._control, [b"\0"], [remote_connection.fileno()])
        return connection

    def close(self) -> None:
        """Stop the process."""
        self._control.close()
        self._process.kill()
        self._process.wait()


class DecoderPool:
    """Child processes that decode requests under one set of `limits`. Idle ones are reused."""

    def __init__(self, fork_server: ForkServer, limits: ServeOptions) -> None:
        self._fork_server = fork_server
        self._limits = limits
        self._semaphore = asyncio.Semaphore(_PROCESS_COUNT)
        self._idle_connections: list[_Connection] = []

    async def decode(self, request: RawRequest) -> DecodedRequest:
        """Decode `request` in a child. Cancelling the call stops that child."""
        try:
            async with self._semaphore, asyncio.timeout(self._limits.max_request_seconds):
                result = await self._call_child(request)
        except TimeoutError:
            cause = "Decoding the request took too long"
            raise create_limit_error(cause, "max_request_seconds", self._limits) from None
        except EOFError, ConnectionError:
            cause = f"The request could not be decoded in {_get_memory_limit(self._limits):,} bytes"
            raise create_limit_error(cause, "max_unpacked_bytes", self._limits) from None
        if isinstance(result, Exception):
            raise result
        return result

    async def _call_child(self, request: RawRequest) -> DecodedRequest | Exception:
        reader, writer = await self._acquire_connection()
        try:
            writer.write(pickle.dumps((request, self._limits)))
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            result: DecodedRequest | Exception = pickle.loads(await reader.readexactly(length))
        except BaseException:
            writer.transport.abort()
            raise
        self._idle_connections.append((reader, writer))
        return result

    async def _acquire_connection(self) -> _Connection:
        while self._idle_connections:
            reader, writer = self._idle_connections.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        return await asyncio.open_unix_connection(sock=self._fork_server.fork_child())

    def close(self) -> None:
        """Stop the idle children."""
        while self._idle_connections:
            self._idle_connections.pop()[1].close()


def _get_memory_limit(limits: ServeOptions) -> int:
    return max(_MEMORY_FACTOR * limits.max_unpacked_bytes, _MIN_MEMORY_BYTES)


def _run_fork_server() -> None:
    """Fork a child for each socket that arrives on stdin, until the server closes it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the children.
    # A service manager signals every process, while the server still finishes its open requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pa.set_io_thread_count(1)
    pa.array([0.0], from_pandas=True).to_numpy()  # Each child inherits the imports that this makes.
    control = socket.socket(fileno=sys.stdin.fileno())
    control.sendall(b"\0")
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _run_child(connection)
                finally:
                    os._exit(0)


def _run_child(connection: socket.socket) -> None:
    """Decode requests until `connection` is closed or a limit is exceeded."""
    threading.Thread(target=_exit_on_hangup, args=[connection], daemon=True).start()
    baseline_bytes = _get_data_segment_bytes()
    stream = connection.makefile("rwb")
    while True:
        request, limits = pickle.load(stream)
        with _limit_resources(limits, baseline_bytes):
            result = _decode_or_return_error(request, limits)
        message = pickle.dumps(result)
        stream.writelines([len(message).to_bytes(_LENGTH_BYTES), message])
        stream.flush()
        del request, result, message


def _exit_on_hangup(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _get_data_segment_bytes() -> int | None:
    """Return what counts against RLIMIT_DATA, or None where the kernel does not enforce it."""
    if sys.platform != "linux":
        return None
    return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()


@contextmanager
def _limit_resources(limits: ServeOptions, baseline_bytes: int | None) -> Iterator[None]:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if baseline_bytes is not None:
        max_bytes = baseline_bytes + _get_memory_limit(limits)
        if soft_limit == resource.RLIM_INFINITY or max_bytes < soft_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, hard_limit))
    # SIGALRM also ends a call that holds the GIL, which `_exit_on_hangup` needs.
    signal.setitimer(signal.ITIMER_REAL, limits.max_request_seconds + 1)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


def _decode_or_return_error(
    request: RawRequest, limits: ServeOptions
) -> DecodedRequest | Exception:
    """Return the result or a picklable error. Raise `MemoryError`, which ends the child."""
    try:
        return request.decode(limits)
    except Exception as error:
        cause: BaseException | None = error
        while cause:  # The readers report a failed allocation as a damaged file.
            if isinstance(cause, MemoryError):
                raise cause from None
            cause = cause.__context__
        if isinstance(error, InputError):
            return (TooLargeError if isinstance(error, TooLargeError) else InputError)(str(error))
        return RuntimeError(traceback.format_exc())
