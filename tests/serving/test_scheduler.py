"""The server's scheduler, decoders and alias watcher, without HTTP. tests/system has the whole."""

import asyncio
import json
from contextlib import closing
from functools import partial
from io import BytesIO

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tempreg
from tempreg.data.features import Features
from tempreg.errors import InputError
from tempreg.registry.model import open_model
from tempreg.serving import alias_watcher
from tempreg.serving.alias_watcher import AliasWatcher
from tempreg.serving.batching import Batcher, Job
from tempreg.serving.buffers import BufferBudget, OverloadError
from tempreg.serving.decoder_pool import DecoderPool, ForkServer
from tempreg.serving.metrics import ServerMetrics
from tempreg.serving.protocol import JSON, RawRequest, TooLargeError, format_records
from tempreg.serving.scheduler import Scheduler
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.prediction import ServeOptions
from tests.lifecycle.support import (
    FEATURES,
    TEXT,
    generate_stream,
    get_artifact_directory,
    update_model,
)

FRAME = generate_stream(7, row_count=45)
PARQUET = "application/vnd.apache.parquet"
TEXT_SCHEMA = DatasetSchema(text=["a", "b"])


@pytest.fixture(scope="module")
def fork_server():
    with closing(ForkServer()) as server:
        server.wait_until_ready()
        yield server


def create_watcher(name):
    with open_model(name, "serve", {}) as model:
        return AliasWatcher(model, "champion", partial(tempreg.load, name))


def score_requests(watcher, fork_server, requests, wait_for_disconnect=None, **limits):
    """Score JSON objects or (body, content type) pairs at once. Return the results and metrics."""
    metrics = ServerMetrics(watcher)

    async def score_request(scheduler, request):
        body, content_type = (
            request if isinstance(request, tuple) else (json.dumps(request).encode(), JSON)
        )
        wait = (
            partial(wait_for_disconnect, metrics) if wait_for_disconnect else asyncio.Event().wait
        )
        result = await scheduler.score_request(body, content_type, wait)
        return result and json.loads(b"".join(result.body_parts))

    async def score_all():
        buffers = BufferBudget(10**8, 100)
        scheduler = Scheduler(watcher, metrics, buffers, fork_server, ServeOptions(**limits), 1)
        with closing(scheduler):
            calls = [score_request(scheduler, request) for request in requests]
            return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(score_all()), metrics.registry.get_sample_value


def test_small_and_large_requests_of_every_form_match_predictor(registry, fork_server):
    update_model(FRAME, size=3, features=[*FEATURES, "vendor"])
    watcher = create_watcher("m")
    for rows in (FRAME.head(4), generate_stream(1, row_count=2_500)):
        rows = rows[[*FEATURES, "vendor"]]
        expected = watcher.current.predictor.predict(rows).to_dict("records")
        requests = [
            {"dataframe_records": rows.to_dict("records"), "client_request_id": "1"},
            {"dataframe_split": rows.iloc[:, ::-1].to_dict("split")},
            {"inputs": rows.to_dict("list")},
            {"instances": rows.to_numpy().tolist()},
            (rows.to_csv(index=False).encode(), "text/csv"),
            (rows.to_parquet(), PARQUET),
            {"inputs": rows.assign(x1="12 kg").to_dict("list")},
            {"inputs": rows.to_dict("list"), "params": {"min_duration": 9}},
        ]
        (*results, unreadable, withheld), get_metric = score_requests(
            watcher, fork_server, requests
        )
        assert results == [{"predictions": expected, "model_name": "m", "model_version": "1"}] * 6
        assert "No value in column 'x1'" in str(unreadable)
        assert withheld["predictions"] == [row | {"prediction": None} for row in expected]
        assert get_metric("tempreg_rows_total") == 7 * len(rows)
        assert get_metric("tempreg_withheld_rows_total") == len(rows)
        row_count = sum(row["certified_duration"] == 1 for row in expected)
        labels = {"kind": "duration", "radius": "1"}
        assert get_metric("tempreg_certified_rows_total", labels) == 7 * row_count

    (result,), get_metric = score_requests(watcher, fork_server, [{"inputs": [[0, 0, 0, "new"]]}])
    assert "1 in column 'vendor'" in result["warnings"][0]
    assert get_metric("tempreg_unknown_categories_total", {"column": "vendor"}) == 1


def test_limits_and_disconnect_stop_the_computation(registry, fork_server):
    update_model(FRAME, size=3)
    watcher = create_watcher("m")
    request = {"inputs": [[1, 2, 3]] * 10_000}
    with_details = request | {"params": {"details": True}}
    (plain, refused), get_metric = score_requests(
        watcher, fork_server, [request, with_details], max_response_bytes=1_500_000
    )
    assert len(plain["predictions"]) == get_metric("tempreg_rows_total") == 10_000
    assert isinstance(refused, TooLargeError)
    assert "since details adds a score for every label (--max-response-bytes is" in str(refused)

    for option, limit in {"unpacked_bytes": 100_000, "request_rows": 9_999}.items():
        (refused,), _ = score_requests(watcher, fork_server, [request], **{f"max_{option}": limit})
        assert f"--max-{option.replace('_', '-')} is {limit:,}" in str(refused)

    async def disconnect_after_first_slice(metrics):
        while not metrics.registry.get_sample_value("tempreg_rows_total"):
            await asyncio.sleep(0)

    results, get_metric = score_requests(
        watcher, fork_server, [request], disconnect_after_first_slice
    )
    assert results == [None]
    assert get_metric("tempreg_rows_total") < 10_000


def test_decoder_survives_bodies_that_exceed_its_memory_and_time(fork_server):
    texts = pa.DictionaryArray.from_arrays(np.zeros(10_000, np.int32), ["a" * 100_000])
    body = BytesIO()
    parquet.write_table(
        pa.table({"a": texts, "b": texts}), body, compression="zstd", write_statistics=False
    )
    oversized = RawRequest(body.getvalue(), PARQUET, TEXT_SCHEMA, [])
    valid = RawRequest(b"a,b\nNA,007\n", "text/csv", TEXT_SCHEMA, [])

    async def decode_all():
        with closing(DecoderPool(fork_server, ServeOptions())) as pool:
            with pytest.raises(TooLargeError, match="--max-unpacked-bytes"):
                await pool.decode(oversized)
            with pytest.raises(InputError, match="Cannot read the request"):
                await pool.decode(RawRequest(b"PAR1", PARQUET, TEXT_SCHEMA, []))
            assert (await pool.decode(valid)).features.texts.tolist() == ["NA\n007"]
        with pytest.raises(TooLargeError, match="--max-request-seconds"):
            await DecoderPool(fork_server, ServeOptions(max_request_seconds=1e-9)).decode(valid)

    asyncio.run(decode_all())


def test_buffer_budget_evicts_oldest_reservations():
    async def reserve_all(sizes):
        budget = BufferBudget(max_bytes=100, max_count=3)

        async def reserve(size):
            async with budget.reserve(size, timeout_seconds=0.01):
                await asyncio.Event().wait()

        errors = await asyncio.gather(*map(reserve, sizes), return_exceptions=True)
        async with budget.reserve(100):  # Every reservation has been released.
            await asyncio.sleep(0.001)
        return list(map(type, errors))

    assert asyncio.run(reserve_all([60, 30, 20])) == [OverloadError, TimeoutError, TimeoutError]
    assert asyncio.run(reserve_all([0] * 4)) == [OverloadError, *[TimeoutError] * 3]


def test_texts_share_a_batch_only_if_encoder_is_batch_invariant(registry, monkeypatch):
    tickets = tempreg.generate_tickets(periods=3, rows_per_period=20)
    tempreg.update("t", tickets, **TEXT, size=3, until="2023-03", positive=tickets.team[0])
    watcher = create_watcher("t")
    predictor = watcher.current.predictor
    metrics = ServerMetrics(watcher)
    batcher = Batcher(metrics)
    texts = [*tickets.text[:6], None, 404, "退款", "\ud800"]
    jobs = []
    for text in [*texts, ["not", "one text"]]:
        body = json.dumps({"inputs": [{"text": text}]}).encode()
        request = RawRequest(body, JSON, predictor.manifest.pinned.recipe, [])
        jobs.append(Job(watcher.current, len(body), partial(request.decode, ServeOptions())))
        batcher.submit(jobs[-1])
    batcher.close()
    batcher.run_worker()
    assert isinstance(jobs.pop().result.exception(), InputError)
    assert [json.loads(job.result.result()[1]) for job in jobs] == [
        predictor.predict([text]).to_dict("records")[0] for text in texts
    ]
    assert metrics.registry.get_sample_value("tempreg_batches_total") == 1

    with monkeypatch.context() as patch:
        patch.setattr(alias_watcher, "get_gpu_name", lambda _: "a GPU")
        assert not alias_watcher._is_batch_invariant(predictor)

    def encode_batch_size(features):
        return Features.from_embeddings(np.full((len(features), 1), len(features)))

    monkeypatch.setattr(predictor, "encode_texts", encode_batch_size)
    assert not alias_watcher._is_batch_invariant(predictor)


def test_health_is_degraded_while_version_is_damaged_or_revoked(registry, monkeypatch):
    update_model(FRAME, size=3)
    watcher = create_watcher("m")
    get_metric = ServerMetrics(watcher).registry.get_sample_value

    def poll_health():
        watcher.poll()
        health = watcher.get_health()
        assert (health["status"] == "degraded") == get_metric("tempreg_degraded")
        return health["model_version"], health["problem"]

    tempreg.update("m", FRAME, until="2023-07")
    arrays_path = get_artifact_directory("m", 2) / "arrays.safetensors"
    intact_bytes = arrays_path.read_bytes()
    arrays_path.write_bytes(intact_bytes[:-1])
    version, problem = poll_health()
    assert version == "1"
    assert "Version 2 has the alias and did not load" in problem

    arrays_path.write_bytes(intact_bytes)
    monkeypatch.setattr(alias_watcher, "_RETRY_SECONDS", 0)
    assert poll_health() == ("2", None)

    tempreg.revoke("m", "2023-07", reason="test")
    assert "Version 2 was trained on rows that have since been revoked" in poll_health()[1]
    assert get_metric("tempreg_unsafe_version", {"cause": "revoked"}) == 1
    tempreg.rollback("m")
    assert poll_health() == ("1", None)
    assert get_metric("tempreg_unsafe_version", {"cause": "revoked"}) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"\xff", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "exactly one of"),
        (b'{"inputs": [], "instances": []}', "exactly one of"),
        (b'{"dataframe_split": []}', "dataframe_split must be"),
        (b'{"inputs": [[1, 2]], "params": {"min_duraton": 2}}', "Did you mean 'min_duration'"),
        (b'{"inputs": [[1, 2]], "params": {"min_duration": [2]}}', "--min-duration"),
        (b'{"inputs": [[1, 2]], "params": 3}', "must be an object"),
        (b'{"inputs": [[1, 2], [1, 2], [1, 2]]}', "--max-request-rows is 2"),
        (b"a,b\n1,2\n1,2\n1,2\n", "--max-request-rows is 2"),
        (b"a,b\n1,2,3\n", "Line 2"),
    ],
)
def test_invalid_body_error_names_the_cause(body, message):
    request = RawRequest(body, "text/csv" if body.startswith(b"a,b") else JSON, TEXT_SCHEMA, [])
    with pytest.raises(InputError, match=message):
        request.decode(ServeOptions(max_request_rows=2))


def test_missing_score_is_null():
    assert (
        format_records({"score": np.array([np.nan, 0.25])}) == b'{"score": null}, {"score": 0.25}'
    )
