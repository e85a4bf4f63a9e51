"""Real servers on loopback. Each of MLflow's has a process group of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests

BIN = Path(sys.executable).parent
ENVIRONMENT = {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, limit=120):
    """Return the seconds until `condition` held."""
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < limit
        time.sleep(0.1)
    return time.monotonic() - start


class Server:
    """A command, by default one of ``mlflow``, that listens on a port."""

    def __init__(self, *arguments, log, program="mlflow"):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(log)
        self.command = [BIN / program, *arguments, "--host", "127.0.0.1", "--port", str(port)]

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log, process_group=0
            )
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException):
                if requests.get(f"{self.url}/health", timeout=5).ok:
                    return self
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(self.log.read_text())

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()

    __enter__ = start
    __exit__ = stop


@contextmanager
def start_postgres():
    """Yield the URI of a new PostgreSQL database."""
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not programs:
        pytest.skip("PostgreSQL is not installed (Debian: apt-get install postgresql)")
    user, port = (
        "postgres" if os.geteuid() == 0 else None,
        free_port(),
    )  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run(program, *arguments):
            command = [programs[-1].with_name(program), "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--auth=trust", "--username=tempreg", "--encoding=UTF8", "--no-sync")
        run(
            "pg_ctl",
            "start",
            "-l",
            f"{directory}/log",
            "-o",
            f"-h 127.0.0.1 -p {port} -k {directory} -F",
        )
        try:
            yield f"postgresql+psycopg2://tempreg@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")


@contextmanager
def object_store():
    """Yield the URL of a new server that speaks S3."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


@contextmanager
def tracking_server(directory):
    """Yield a running MLflow server with PostgreSQL and proxied artifacts."""
    with start_postgres() as database:
        store = [
            "--backend-store-uri",
            database,
            "--artifacts-destination",
            directory / "artifacts",
        ]
        with Server("server", *store, "--workers", "1", log=directory / "server.log") as server:
            server.database = database
            yield server
