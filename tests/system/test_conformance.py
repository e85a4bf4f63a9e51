"""One table with every value type gives identical features, whichever way it enters."""

import json
import threading
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import requests
import uvicorn
from mlflow.pyfunc.scoring_server import invocations
from pyarrow import feather, parquet

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.features import Features
from tempreg.data.schema import get_feature_types
from tempreg.encoders import Encoder
from tempreg.settings.dataset import DatasetSchema
from tests.system.servers import free_port, wait_for

pytestmark = pytest.mark.system

ROW_COUNT = 48
FEATURE_TYPES = {
    "count": "number",
    "shop": "category",
    "ratio": "number",
    "price": "number",
    "rate": "number",
    "is_new": "boolean",
    "created": "datetime",
    "birthday": "datetime",
    "wait": "duration",
    "amount": "number",
    "plan": "category",
    "vector": "embedding",
    "fields.size": "number",
    "fields.color": "category",
}
INPUTS = {"text": "text", "features": list(FEATURE_TYPES)}
TYPE_OPTIONS = {"categorical": ["shop", "plan", "fields.color"], "boolean_features": ["is_new"]}
ROLES = INPUTS | TYPE_OPTIONS | {"label": "label", "time": "time"}


def build_record(index):
    """Return a row of typed values. Each column but the embedding is null in some rows."""
    inputs = {
        "text": ["Where is my parcel?", 'A "refund", please\nnow', "退款 🙂", "NA"][index % 4],
        "count": index - 7,
        "shop": 2**60 + 1 + index % 3,
        "ratio": index / 7,
        "price": f"${1000 + index * 12.25:,.2f}",
        "rate": f"{index * 1.05:.2f}%",
        "is_new": index % 3 == 0,
        "created": pd.Timestamp("2022-03-04 05:06:07") + pd.Timedelta(hours=31 * index),
        "birthday": date(1990, 1, 1) + timedelta(days=100 * index),
        "wait": pd.Timedelta(seconds=4001 * index),
        "amount": Decimal(1999 + index) / 100,
        "plan": ["free", "007", "Team"][index % 3],
        "fields": {"size": index * 0.5, "color": ["red", "blue"][index % 2]},
    }
    if index % 16 < len(inputs):
        inputs[list(inputs)[index % 16]] = None
    time = f"2023-0{1 + index % 2}-{1 + index // 2:02}"
    return inputs | {"vector": [index / 3, -1.0, 0.25], "label": "abc"[index % 3], "time": time}


def format_json_value(value):
    return float(value) if isinstance(value, Decimal) else value.isoformat()


RECORDS = [build_record(index) for index in range(ROW_COUNT)]
JSON_RECORDS = json.loads(json.dumps(RECORDS, default=format_json_value))
TABLE = pa.Table.from_pylist(RECORDS)
FRAME = TABLE.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
FLAT_FRAME = TABLE.flatten().to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
FLAT_FRAME["vector"] = [json.dumps(record["vector"]) for record in RECORDS]
TABLES = {"DataFrame": FRAME, "objects": pd.DataFrame(RECORDS, dtype=object), "Arrow": TABLE}


def write_files():
    """Write the table in each format, as its usual library does. Return the file names."""
    FLAT_FRAME.to_csv("rows.csv", index=False)
    FLAT_FRAME.to_csv("rows.tsv.gz", sep="\t", index=False)
    Path("rows.json").write_text(json.dumps(JSON_RECORDS))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, JSON_RECORDS)))
    parquet.write_table(TABLE, "rows.parquet")
    feather.write_feather(TABLE, "rows.arrow")
    # A worksheet has no 64-bit integers, and pandas writes a duration as a bare number of days.
    as_text = dict.fromkeys(["shop", "wait"], "string")
    FLAT_FRAME.astype(as_text).to_excel("rows.xlsx", index=False, engine="xlsxwriter")
    return sorted(path.name for path in Path().glob("rows.*"))


def list_rows(features):
    """Return each row's text, the bits of its numbers, and its categories."""
    numbers = features.numbers.view(np.uint32).tolist()
    return list(zip(features.texts, numbers, features.categories.tolist(), strict=True))


@pytest.fixture
def capture_rows(monkeypatch):
    """Return a function that runs a call, and returns the rows that it passed to the encoder."""
    captured = []
    encode = Encoder.encode

    def record_and_encode(self, features):
        captured.append(features)
        return encode(self, features)

    def capture(function, *arguments, **options):
        captured.clear()
        function(*arguments, **options)
        return list_rows(Features.join(captured))

    monkeypatch.setattr(Encoder, "encode", record_and_encode)
    return capture


@contextmanager
def serve_in_thread(monkeypatch):
    """Yield a function that posts to `tempreg serve`, which runs in this process."""
    servers = []

    class RecordedServer(uvicorn.Server):
        def __init__(self, config):
            super().__init__(config)
            servers.append(self)

    def post(**request):
        response = requests.post(f"http://127.0.0.1:{port}/invocations", timeout=60, **request)
        assert response.ok, response.text

    monkeypatch.setattr(uvicorn, "Server", RecordedServer)
    port = free_port()
    thread = threading.Thread(target=tempreg.serve, args=["m"], kwargs={"port": port}, daemon=True)
    thread.start()
    try:
        wait_for(lambda: servers and servers[0].started)
        yield post
    finally:
        with suppress(IndexError):
            servers[0].should_exit = True
        thread.join()


def test_training_infers_the_same_types_and_features_from_every_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows_by_input = {}
    for name, data in (TABLES | {file: file for file in write_files()}).items():
        dataset = read_dataset(data, DatasetSchema(**ROLES))
        assert get_feature_types(dataset.schema) == FEATURE_TYPES, name
        features = Features.join([dataset[period].features for period in dataset.counts])
        rows_by_input[name] = list_rows(features)
    expected = rows_by_input["DataFrame"]
    assert len(expected) == ROW_COUNT
    assert [name for name, rows in rows_by_input.items() if rows != expected] == []


def test_every_way_to_predict_reads_the_features_of_training(registry, monkeypatch, capture_rows):
    options = {"size": 2, "until": "2023-02", "learner": "lda"}
    training_rows = capture_rows(tempreg.update, "m", FRAME, **ROLES, **options, promote=False)
    tempreg.promote("m", force=True, reason="test")
    predictor = tempreg.load("m")
    expected = [capture_rows(predictor.predict, record)[0] for record in RECORDS]
    assert sorted(expected) == sorted(training_rows)
    assert len({categories[0] for _, _, categories in expected}) == 4  # Three shops, and null.

    model = mlflow.pyfunc.load_model("models:/m@champion")
    assert len(model.predict(model.input_example)) == 1
    estimator = tempreg.TemporalAggregationClassifier(**INPUTS, **options, options=TYPE_OPTIONS)
    fitted_rows = capture_rows(estimator.fit, FRAME, FRAME.label, time=FRAME.time)
    assert sorted(fitted_rows) == sorted(training_rows)

    rows_by_input = {"Predictor, records": capture_rows(predictor.predict, RECORDS)}
    for name, table in TABLES.items():
        rows_by_input[f"Predictor, {name}"] = capture_rows(predictor.predict, table)
        rows_by_input[f"pyfunc, {name}"] = capture_rows(model.predict, table)
        if isinstance(table, pd.DataFrame):
            rows_by_input[f"estimator, {name}"] = capture_rows(estimator.predict, table)
    for file in write_files():
        rows_by_input[file] = capture_rows(tempreg.predict, "m", file, "predictions.jsonl")

    json_frame = pd.DataFrame(JSON_RECORDS, dtype=object)
    bodies = {
        "dataframe_records": JSON_RECORDS,
        "dataframe_split": json_frame.to_dict("split"),
        "inputs": json_frame.to_dict("list"),
        "instances": JSON_RECORDS,
    }
    schema = model.metadata.get_input_schema()
    with serve_in_thread(monkeypatch) as post:
        for key, rows in bodies.items():
            rows_by_input[f"HTTP, {key}"] = capture_rows(post, json={key: rows})
            rows_by_input[f"MLflow's server, {key}"] = capture_rows(
                invocations, json.dumps({key: rows}), "application/json", model, schema
            )
        rows_by_input["HTTP, one row at a time"] = [
            capture_rows(post, json={"inputs": record})[0] for record in JSON_RECORDS
        ]
        content_types = {"rows.csv": "text/csv", "rows.parquet": "application/vnd.apache.parquet"}
        for file, content_type in content_types.items():
            rows_by_input[f"HTTP, {file}"] = capture_rows(
                post, data=Path(file).read_bytes(), headers={"Content-Type": content_type}
            )
    assert [name for name, rows in rows_by_input.items() if rows != expected] == []
