"""Starting and stopping the server, with its threads and child processes."""

import asyncio
import logging
import resource
import socket
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from typing import Unpack

import uvicorn

from tempreg.compute.parallel import get_thread_count
from tempreg.errors import InputError
from tempreg.formatting import format_count
from tempreg.lifecycle.predict import load
from tempreg.registry.model import open_model
from tempreg.result import Result
from tempreg.serving.alias_watcher import AliasWatcher
from tempreg.serving.app import App
from tempreg.serving.buffers import BufferBudget
from tempreg.serving.decoder_pool import ForkServer
from tempreg.serving.metrics import ServerMetrics
from tempreg.serving.scheduler import Scheduler
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import ServeKeywords
from tempreg.settings.prediction import ServeOptions

_MAX_WORKERS = 4
"""More threads would only wait for the GIL. A large request uses every core by itself."""
_MIN_BUFFER_BYTES = 256_000_000
_MAX_BUFFERED_REQUESTS = 2_048
_SHUTDOWN_SECONDS = 30
_SWITCH_SECONDS = 0.001
"""While a slice runs Python code, a small request waits this long each time it needs the GIL."""

_log = logging.getLogger(__name__)


class ServeResult(Result):
    """The state of a server when it was stopped."""

    name: str
    version: int
    requests: int

    def summary(self) -> str:
        """Report the number of requests and the loaded version."""
        requests = format_count(self.requests, "request")
        return f"Stopped after {requests}, with {self.name} version {self.version} loaded."


@document_options("serve")
def serve(name: str, **options: Unpack[ServeKeywords]) -> ServeResult:
    """Answer MLflow's scoring protocol over HTTP until interrupted, and follow the alias.

    Parameters
    ----------
    name : str
        The name of the registered model.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.serve("tickets", port=5001)
    """
    validate_options("serve", options)
    settings = ServeOptions.from_options(options)
    with open_model(name, "serve", options) as model, closing(ForkServer()) as fork_server:
        watcher = AliasWatcher(
            model, settings.alias, partial(load, name, **model.runtime.get_explicit_options())
        )
        fork_server.wait_until_ready()
        metrics = ServerMetrics(watcher)
        buffers = _create_buffer_budget(settings)
        worker_count = min(get_thread_count(model.runtime), _MAX_WORKERS)
        with _open_listener(settings) as listener:
            scheduler = Scheduler(watcher, metrics, buffers, fork_server, settings, worker_count)
            app = App(watcher, scheduler, metrics, buffers, settings)
            _log.info("Listening on %s, port %d.", settings.host, settings.port)
            with suppress(KeyboardInterrupt):
                asyncio.run(_run_server(app, listener, watcher, scheduler))
        return ServeResult(name=name, version=watcher.current.number, requests=app.request_count)


async def _run_server(
    app: App, listener: socket.socket, watcher: AliasWatcher, scheduler: Scheduler
) -> None:
    config = uvicorn.Config(
        app.asgi,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than the idle timeout of common load balancers.
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    stop = threading.Event()
    threading.Thread(target=watcher.poll_until, args=[stop], daemon=True).start()
    switch_seconds = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        await uvicorn.Server(config).serve([listener])
    finally:
        sys.setswitchinterval(switch_seconds)
        stop.set()
        scheduler.close()


def _create_buffer_budget(settings: ServeOptions) -> BufferBudget:
    max_bytes = 4 * max(settings.max_request_bytes, settings.max_response_bytes)
    max_count = _MAX_BUFFERED_REQUESTS
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (
        descriptor_limit != resource.RLIM_INFINITY
    ):  # Idle uploads must leave descriptors for others.
        max_count = min(max_count, descriptor_limit // 2)
    return BufferBudget(max(max_bytes, _MIN_BUFFER_BYTES), max_count)


def _open_listener(settings: ServeOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from error
    # Connections inherit this. Without it, each body waits 40 ms for its header's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
