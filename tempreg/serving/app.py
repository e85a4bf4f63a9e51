"""The server's routes: reading request bodies and sending responses."""

import logging
import time
from contextlib import suppress
from functools import partial
from importlib import metadata

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tempreg.errors import InputError
from tempreg.result import escape_control_characters
from tempreg.serving.alias_watcher import AliasWatcher
from tempreg.serving.buffers import BufferBudget, OverloadError
from tempreg.serving.metrics import ServerMetrics
from tempreg.serving.protocol import CONTENT_TYPES, JSON, TooLargeError, create_limit_error
from tempreg.serving.scheduler import Scheduler
from tempreg.settings.prediction import ServeOptions

VERSION_HEADER = "X-Model-Version"
_UPLOAD_SECONDS = 30
_DOWNLOAD_SECONDS = 300
_WRITE_BYTES = 1 << 16
_MAX_MESSAGE_LENGTH = 2_000
_ERROR_CODES = {500: "INTERNAL_ERROR", 503: "TEMPORARILY_UNAVAILABLE"}

_log = logging.getLogger(__name__)


class App:
    """MLflow's ``/invocations``, ``/ping``, ``/health`` and ``/version``, and ``/metrics``."""

    def __init__(
        self,
        watcher: AliasWatcher,
        scheduler: Scheduler,
        metrics: ServerMetrics,
        buffers: BufferBudget,
        limits: ServeOptions,
    ) -> None:
        self._watcher = watcher
        self._scheduler = scheduler
        self._metrics = metrics
        self._buffers = buffers
        self._limits = limits
        self.request_count = 0
        routes = [
            Route("/invocations", self._handle_invocation, methods=["POST"]),
            Route("/health", self._get_health),
            Route("/ping", self._get_health),
            Route("/version", PlainTextResponse(metadata.version("mlflow"))),
            Route("/metrics", self._get_metrics),
        ]
        self.asgi = Starlette(routes=routes)

    async def _handle_invocation(self, request: Request) -> Response:
        start_time = time.perf_counter()
        try:
            response = await self._score_request(request)
        except TooLargeError as error:
            response = _create_error_response(413, str(error))
        except InputError as error:
            response = _create_error_response(400, str(error))
        except OverloadError as error:
            response = _create_error_response(503, str(error))
        except TimeoutError:
            message = f"The body did not arrive within {_UPLOAD_SECONDS} seconds."
            response = _create_error_response(408, message)
        except ClientDisconnect:
            response = Response(status_code=499)  # Only the metrics see this status.
        except Exception:
            _log.exception("A request failed.")
            response = _create_error_response(500, "The request failed. See the server's log.")
        self.request_count += 1
        self._metrics.requests.labels(response.status_code).inc()
        self._metrics.request_seconds.observe(time.perf_counter() - start_time)
        return response

    async def _score_request(self, request: Request) -> Response:
        header = request.headers.get("content-type", "").lower().replace('"', "")
        content_type, *parameters = map(str.strip, header.split(";"))
        if content_type not in CONTENT_TYPES or set(parameters) - {"charset=utf-8", ""}:
            message = f"Send one of {', '.join(CONTENT_TYPES)}, with text in UTF-8."
            return _create_error_response(415, message)
        result = await self._scheduler.score_request(
            await self._read_body(request), content_type, partial(_wait_for_disconnect, request)
        )
        if result is None:
            raise ClientDisconnect
        headers = {VERSION_HEADER: str(result.version_number)}
        if sum(map(len, result.body_parts)) > _WRITE_BYTES:
            return _BudgetedResponse(result.body_parts, headers, self._buffers)
        return Response(b"".join(result.body_parts), headers=headers, media_type=JSON)

    async def _read_body(self, request: Request) -> bytes:
        self._check_body_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async with self._buffers.reserve(0, _UPLOAD_SECONDS) as reserve_bytes:
            async for chunk in request.stream():
                body += chunk
                self._check_body_size(len(body))
                reserve_bytes(len(chunk))
        return bytes(body)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_request_bytes:
            raise create_limit_error("The body is too large", "max_request_bytes", self._limits)

    async def _get_health(self, _: Request) -> Response:
        # Degraded is still 200: a supervisor's restart would lose the version that works.
        return JSONResponse(self._watcher.get_health())

    async def _get_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)


class _BudgetedResponse(Response):
    """A large response, which counts against `buffers` until the client has read it."""

    def __init__(self, parts: list[bytes], headers: dict[str, str], buffers: BufferBudget) -> None:
        self._parts = parts
        self._byte_count = sum(map(len, parts))
        self._buffers = buffers
        headers = headers | {"Content-Length": str(self._byte_count)}
        super().__init__(headers=headers, media_type=JSON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        with suppress(TimeoutError, OverloadError):  # uvicorn then closes the connection.
            async with self._buffers.reserve(self._byte_count, _DOWNLOAD_SECONDS):
                for part in self._parts:
                    for start in range(0, len(part), _WRITE_BYTES):
                        chunk = part[start : start + _WRITE_BYTES]
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                await send({"type": "http.response.body"})


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _create_error_response(status: int, message: str) -> Response:
    """Return an error in the format of MLflow's server. `message` may quote the request."""
    content = {
        "error_code": _ERROR_CODES.get(status, "BAD_REQUEST"),
        "message": escape_control_characters(message[:_MAX_MESSAGE_LENGTH]),
    }
    # An abandoned upload must not keep its file descriptor.
    return JSONResponse(content, status, {"Connection": "close"} if status in (408, 503) else None)
