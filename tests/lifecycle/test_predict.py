"""`predict` and `load` with malformed rows, revoked rows and read-only stores."""

import json
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tempreg
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tests.lifecycle.support import FEATURES, generate_stream, update_model

ROWS = generate_stream(1, 12, seed=1)[FEATURES]


@pytest.fixture
def model(registry):
    update_model(generate_stream(3), until=3, size=3)


def test_json_values_pass_through_and_malformed_line_has_no_prediction(model):
    extra_fields = {"tags": ["a"], "meta": {"k": 1}, "ids": [2**53 + 1], "big": 2**70, "flag": True}
    record = {"x1": 3, "x2": 0.5, "x3": None} | extra_fields
    Path("in.jsonl").write_text(f'{json.dumps(record)}\n{{"x1": 3,\n{json.dumps(record)}\n')
    result = tempreg.predict("m", "in.jsonl", "out.jsonl")
    first, malformed, last = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert first == last
    assert json.dumps({key: first[key] for key in record}) == json.dumps(record)
    assert first["prediction"] == "ant"
    assert (malformed["prediction"], malformed["certified_periods"]) == (None, 0)
    assert (result.rows, result.malformed, result.unanswered) == (3, 1, 1)
    assert "line 2 of" in str(result)

    cells = {"x1": [b"3", b"\xff"], "x2": [0, 0], "x3": [0, 0], "blob": [b"\xff\x00", b""]}
    parquet.write_table(pa.table(cells), "in.parquet")
    assert tempreg.predict("m", "in.parquet", "out.parquet").malformed == 1
    written = parquet.read_table("out.parquet", columns=[*cells, "prediction"])
    assert written.to_pydict() == cells | {"prediction": ["ant", None]}
    assert tempreg.predict("m", pa.table(cells)[1:], "out.parquet").unanswered == 1


def test_unreadable_cells_are_counted_and_unreadable_column_is_rejected(model, monkeypatch):
    monkeypatch.setattr("tempreg.io.chunk.CHUNK_ROWS", 5)
    ROWS.assign(x2=["0.05 AUD/MWh"] * 10 + ["", "1"]).to_csv("some.csv", index=False)
    result = tempreg.predict("m", "some.csv", "out.csv")
    assert (result.rows, result.unreadable) == (12, {"x2": 10})
    assert "10 in column 'x2'" in str(result)

    unreadable_rows = ROWS.assign(x2="0.05 AUD/MWh")
    unreadable_rows.to_csv("all.csv", index=False)
    with pytest.raises(tempreg.InputError, match=r"'x2' of .*all\.csv.*AUD"):
        tempreg.predict("m", ["some.csv", "all.csv"], "refused.csv")
    assert not Path("refused.csv").exists()
    with pytest.raises(tempreg.InputError, match="'x2'"):
        tempreg.load("m").predict(unreadable_rows)

    pyfunc_model = mlflow.pyfunc.load_model("models:/m@champion")
    with pytest.raises(mlflow.MlflowException, match="'x2'"):
        pyfunc_model.predict(unreadable_rows)
    assert pyfunc_model.predict(ROWS.astype(str).to_dict("list")).equals(pyfunc_model.predict(ROWS))
    with pytest.raises(mlflow.MlflowException, match="number of rows is ambiguous"):
        pyfunc_model.predict({"x1": ["1"], "x2": ["1", "2"], "x3": "0"})


def test_revoked_rows_cause_warning_if_model_has_event_log(model):
    mlflow.MlflowClient().copy_model_version("models:/m/1", "copy")
    tempreg.revoke("m", "2023-02", reason="poisoned")
    warning = r"revoked, in the heads for 2023-02\..*overstate.*tempreg promote m"
    with pytest.warns(UserWarning, match=warning) as caught:
        tempreg.load("m")
    assert str(caught[0].message) in str(tempreg.predict("m", ROWS, "out.csv"))
    tempreg.promote("m")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert tempreg.load("m").columns == tempreg.load("copy", 1).columns


def test_predict_succeeds_with_read_only_store(model):
    with closing(sqlite3.connect(mlflow.get_tracking_uri().removeprefix("sqlite:///"))) as store:
        store.execute(
            "CREATE TRIGGER closed BEFORE INSERT ON runs BEGIN SELECT RAISE(FAIL, 'read only'); END"
        )
    assert "not logged to MLflow: read only." in str(tempreg.predict("m", ROWS, "out.csv"))
    assert pd.read_csv("out.csv").prediction.notna().sum() == len(ROWS)


def test_int96_timestamps_are_utc_and_do_not_overflow(tmp_path):
    times = pa.array(["2023-03-01 02:00:00Z", "9999-12-31 00:00:00Z", "0001-01-01 00:00:00Z"])
    table = pa.table({"at": times.cast(pa.timestamp("us", "UTC"))})
    path = tmp_path / "spark.parquet"
    parquet.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    for all_columns in (False, True):
        (chunk,) = read_chunks(path, ReadOptions(["at"], all_columns))
        assert pa.table(chunk.columns).equals(table)
