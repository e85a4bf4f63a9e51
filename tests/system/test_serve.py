"""`tempreg serve` over HTTP, while the model changes under it."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest
import requests
from mlflow import MlflowClient
from prometheus_client.parser import text_string_to_metric_families

import tempreg
from tests.lifecycle.support import (
    FEATURES,
    TEXT,
    generate_stream,
    get_artifact_directory,
    update_model,
)
from tests.system import overload
from tests.system.servers import Server, wait_for

pytestmark = pytest.mark.system


def create_server(name, *options):
    return Server("serve", name, *options, log="log", program="tempreg")


def get_health(server):
    return requests.get(f"{server.url}/health", timeout=30).json()


def get_samples(server):
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.parametrize("seconds", [4, pytest.param(60, marks=pytest.mark.slow)])
def test_eight_clients_across_two_promotions_and_a_rollback(registry, seconds):
    tickets = tempreg.generate_tickets(periods=7, rows_per_period=30)
    tempreg.update("t", tickets, **TEXT, size=5, until="2023-05")
    for until in ("2023-06", "2023-07"):
        tempreg.update("t", tickets, until=until, promote=False)
    texts = tickets.text.sample(48, random_state=0).tolist()
    done = threading.Event()
    expected = {}
    for version in "123":
        predictor = tempreg.load("t", version)
        expected[version] = [predictor.predict([t], details=True).to_dict("records") for t in texts]
    assert expected["1"] != expected["2"] != expected["3"]

    def client(number):
        versions = []
        with requests.Session() as session:
            while not done.is_set():
                row = (number * 6 + len(versions)) % len(texts)
                body = {"dataframe_records": [{"text": texts[row]}], "params": {"details": True}}
                reply = session.post(f"{server.url}/invocations", json=body, timeout=60)
                assert reply.ok, reply.text
                versions.append(version := reply.json()["model_version"])
                assert reply.headers["X-Model-Version"] == version
                assert reply.json()["predictions"] == expected[version][row]
        return versions

    changes = [
        ("2", lambda: tempreg.promote("t", version=2, force=True, reason="test")),
        ("3", lambda: tempreg.promote("t", version=3, force=True, reason="test")),
        ("2", lambda: tempreg.rollback("t")),
    ]
    with create_server("t") as server, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        try:
            time.sleep(seconds / 4)
            for version, change in changes:
                change()
                waited = wait_for(lambda: get_health(server)["model_version"] == version)  # noqa: B023
                print(f"Version {version} answered after {waited:.1f} s.")
                time.sleep(seconds / 4)
        finally:
            done.set()
        answered = [client.result() for client in clients]
        counts = get_samples(server)
    total = sum(map(len, answered))
    print(f"{total:,} requests in {counts['tempreg_batches_total',]:,.0f} batches.")
    assert all(
        [version for version, _ in groupby(client_results)] == list("1232")
        for client_results in answered
    )
    assert counts["tempreg_requests_total", "200"] == total
    assert counts["tempreg_request_duration_seconds_count",] == total
    assert counts["tempreg_batches_total",] <= total


def test_limits_errors_health_and_stopping(registry):
    update_model(generate_stream(), size=3)
    tempreg.update("m", generate_stream(), until="2023-07", promote=False)
    (get_artifact_directory("m", 2) / "arrays.safetensors").write_bytes(b"")
    with create_server("m", "--max-request-bytes", "500", "--max-request-rows", "3") as server:

        def post(**request):
            return requests.post(f"{server.url}/invocations", timeout=30, **request)

        as_json = {"Content-Type": "application/json"}
        row = dict.fromkeys(FEATURES, 1)
        assert post(data=b" " * 501, headers=as_json).status_code == 413
        assert post(data=iter([b" " * 501]), headers=as_json).status_code == 413
        assert post(json={"inputs": [row] * 4}).status_code == 413
        assert post(data="x1").status_code == 415
        assert "no column 'x3'" in post(json={"inputs": {"x1": 1, "x2": 1}}).json()["message"]
        assert post(json={"dataframe_records": []}).json()["predictions"] == []
        assert requests.get(f"{server.url}/version").text[0].isdigit()

        MlflowClient().set_registered_model_alias("m", "champion", "2")
        wait_for(lambda: get_health(server)["status"] == "degraded")
        assert "arrays.safetensors is missing or damaged" in get_health(server)["problem"]
        assert post(json={"inputs": [row]}).json()["model_version"] == "1"
        counts = get_samples(server)
        assert (counts["tempreg_degraded",], counts["tempreg_requests_total", "413"]) == (1, 3)

        server.signal(signal.SIGINT)
        assert server.process.wait(60) == 0
    assert "Stopped after 7 requests" in server.log.read_text()

    MlflowClient().set_registered_model_alias("m", "champion", "1")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(tempreg.InputError, match=r"Cannot listen on 127\.0\.0\.1"),
    ):
        tempreg.serve("m", port=taken.getsockname()[1])


def test_expensive_requests_are_bounded_and_one_row_requests_succeed(registry):
    overload.create_model("labels")
    with create_server("labels") as server:
        measurements = overload.run_overload(server, overload.build_expensive_requests())
    assert set(measurements.statuses) == {200}
    assert 0 < measurements.peak_bytes < overload.MAX_MEMORY_BYTES
    expected_limits = {
        "Parquet dictionary": "--max-unpacked-bytes",
        "Parquet row runs": "--max-request-rows",
        "Parquet list run": "--max-unpacked-bytes",
        "Parquet compression": "--max-unpacked-bytes",
        "details": "--max-response-bytes",
    }
    for name, ((status, message),) in measurements.outcomes.items():
        if name in expected_limits:
            assert (status, expected_limits[name] in message) == (413, True), message
        assert status in (200, 400, 413), message
