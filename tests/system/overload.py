"""Expensive requests against a local `tempreg serve`, beside one-row requests of another client."""

import json
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.lifecycle.support import generate_stream, update_model

MAX_MEMORY_BYTES = 2_000_000_000
JSON = "application/json"
PARQUET = "application/vnd.apache.parquet"
ROW = [0.5, 0.5, "v0"]
COLUMNS = ["x1", "x2", "vendor"]


class ExpensiveRequest(NamedTuple):
    body: bytes
    content_type: str = JSON


@dataclass
class Measurements:
    latencies: list[float] = field(default_factory=list)
    """Seconds, of each one-row request."""
    statuses: Counter = field(default_factory=Counter)
    """Of the one-row requests."""
    peak_bytes: int = 0
    outcomes: dict[str, set] = field(default_factory=dict)
    """The statuses and error messages of each expensive request."""


def create_model(name):
    """Register "labels", with 1,000 invented labels, or "estimator", which rejects nulls."""
    frame = generate_stream(3)
    if name == "labels":
        flood = generate_stream(1, row_count=2_000, seed=1)
        labels = [f"invented label {index % 1_000}" for index in range(len(flood))]
        update_model(
            pd.concat([frame, flood.assign(kind=labels)]), 3, name, size=3, features=COLUMNS
        )
    else:
        scaler = make_column_transformer((StandardScaler(), COLUMNS[:2]))
        learner = make_pipeline(scaler, LogisticRegression())
        update_model(frame, 3, name, size=3, features=COLUMNS, learner=learner)


def _build_json_request(rows, **params):
    return ExpensiveRequest(json.dumps({"inputs": rows, "params": params}).encode())


def _build_parquet_request(vendors, group_count=1):
    numbers = np.zeros(len(vendors), np.int32)
    table = pa.table([numbers, numbers, vendors], names=COLUMNS)
    body = BytesIO()
    with parquet.ParquetWriter(body, table.schema, compression="zstd", write_statistics=False) as w:
        for _ in range(group_count):
            w.write_table(table)
    return ExpensiveRequest(body.getvalue(), PARQUET)


def build_expensive_requests():
    """Return bodies within the default --max-request-bytes, by what makes each expensive."""
    dictionary = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["a" * 100_000])
    long_list = pa.ListArray.from_arrays([0, 30_000_000], np.zeros(30_000_000, np.int8))
    wide_header = ",".join([*COLUMNS, *(f"c{index}" for index in range(40_000))])
    wide_record = dict(zip(COLUMNS, ROW, strict=True)) | dict.fromkeys(range(600_000), 0)
    return {
        "Parquet dictionary": _build_parquet_request(dictionary),
        "Parquet row runs": _build_parquet_request(pa.repeat("v0", 1_000_000), group_count=5),
        "Parquet list run": _build_parquet_request(long_list),
        "Parquet compression": _build_parquet_request(pa.array(["a" * 150_000_000])),
        "wide CSV": ExpensiveRequest((wide_header + "\n1" * 10_000).encode(), "text/csv"),
        "wide JSON": _build_json_request([wide_record]),
        "JSON of empty lists": _build_json_request([[0, 0, [[]] * 1_900_000]]),
        "rows with a null": _build_json_request([[1, None, "v0"]] * 10_000),
        "details": _build_json_request([ROW] * 10_000, details=True),
    }


def _send_request(address, request):
    connection = HTTPConnection(*address, timeout=300)
    connection.request("POST", "/invocations", request.body, {"Content-Type": request.content_type})
    return connection


def _get_outcome(address, request):
    with closing(_send_request(address, request)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response).get("message", "")


def _open_stalled_connections(address, stack):
    """Open idle uploads, uploads that stop before their last byte, and unread responses."""
    header = f"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: {JSON}\r\n"
    for body_bytes, count in {0: 300, 7_900_000: 40}.items():
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection(address))
            with suppress(ConnectionError):  # The server may evict it.
                connection.sendall(f"{header}Content-Length: {body_bytes + 1}\r\n\r\n".encode())
                connection.sendall(bytes(body_bytes))
    for _ in range(2):
        request = _build_json_request([ROW] * 500, details=True)
        stack.enter_context(closing(_send_request(address, request)))


def _measure_memory(process_id):
    """Return the bytes of a process and its descendants, counting shared pages once."""
    directory = Path(f"/proc/{process_id}")
    try:
        kibibytes = int((directory / "smaps_rollup").read_text().split("\nPss:")[1].split()[0])
        child_ids = (directory / f"task/{process_id}/children").read_text().split()
    except OSError, IndexError:  # It has exited.
        return 0
    return 1024 * kibibytes + sum(map(_measure_memory, child_ids))


def run_overload(server, requests, round_count=1, client_count=4):
    """Send each of `requests` `round_count` times. Kill the server beyond `MAX_MEMORY_BYTES`."""
    address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
    measurements = Measurements()
    one_row = _build_json_request([ROW])

    def sample_memory():
        while not all(future.done() for _, future in futures):
            memory_bytes = _measure_memory(server.process.pid)
            measurements.peak_bytes = max(measurements.peak_bytes, memory_bytes)
            if memory_bytes > MAX_MEMORY_BYTES:
                server.stop()
            time.sleep(0.05)

    with ExitStack() as stack, ThreadPoolExecutor(client_count) as pool:
        futures = [("stalled", pool.submit(_open_stalled_connections, address, stack))]
        for name, request in [*requests.items()] * round_count:
            futures.append((name, pool.submit(_get_outcome, address, request)))
        with ThreadPoolExecutor(1) as sampler:
            sampler.submit(sample_memory)
            while not all(future.done() for _, future in futures):
                start_time = time.perf_counter()
                measurements.statuses[_get_outcome(address, one_row)[0]] += 1
                measurements.latencies.append(time.perf_counter() - start_time)
                time.sleep(0.02)
        futures[0][1].result()
        for name, future in futures[1:]:
            measurements.outcomes.setdefault(name, set()).add(future.result())
    return measurements
