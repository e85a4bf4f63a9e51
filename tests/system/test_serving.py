"""MLflow's own ways to serve give what Python gives."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import requests

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tests.lifecycle.support import FEATURES, TEXT, generate_stream, update_model
from tests.system.servers import BIN, ENVIRONMENT, Server

pytestmark = pytest.mark.system

TEXTS = ["Where is my parcel?", None, "", 404, 2.5, "NA", "=1+1", "退款 🙂"]


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def to_records(frame):
    return json.loads(frame.to_json(orient="records"))


@pytest.fixture
def tickets(registry):
    tempreg.update(
        "t", generate_tickets(periods=5, rows_per_period=60), **TEXT, size=5, until="2023-05"
    )
    return tempreg.load("t")


def start_mlflow_server(name):
    return Server(
        "models", "serve", "-m", f"models:/{name}@champion", "--env-manager", "local", log="log"
    )


def post_request(server, body):
    response = requests.post(f"{server.url}/invocations", json=body, timeout=60)
    assert response.ok, response.text
    return parse_strict_json(response.text)["predictions"]


def test_http_answers_as_python_does(tickets):
    rows = [{"text": text} for text in TEXTS]
    expected = to_records(tickets.predict(TEXTS))
    with start_mlflow_server("t") as server:
        assert post_request(server, {"dataframe_records": rows}) == expected
        assert (
            post_request(
                server, {"dataframe_split": {"columns": ["text"], "data": [[t] for t in TEXTS]}}
            )
            == expected
        )
        words = [text for text in TEXTS if isinstance(text, str)]
        assert post_request(server, {"inputs": {"text": words}}) == to_records(
            tickets.predict(words)
        )
        with ThreadPoolExecutor(8) as clients:
            alone = clients.map(
                lambda row: post_request(server, {"dataframe_records": [row]})[0], rows * 5
            )
            assert list(alone) == expected * 5

        params = {"min_duration": 2, "details": True}
        answers = post_request(server, {"dataframe_records": rows, "params": params})
        assert answers == to_records(tickets.predict(TEXTS, **params))
        assert [a["prediction"] is None for a in answers] == [
            a["certified_duration"] < 2 for a in answers
        ]
        assert {a["prediction"] is None for a in answers} == {True, False}


def test_http_takes_integers_and_nulls_for_numbers(registry):
    update_model(
        generate_stream().assign(kind=lambda rows: rows.kind.str.len() * (rows.kind != "ant")),
        size=3,
    )
    rows = [
        dict(zip(FEATURES, values, strict=True))
        for values in ([3, 0, 0], [None, 2.5, 0], [None] * 3)
    ]
    with start_mlflow_server("m") as server:
        for some in (rows, rows[:1], rows[2:]):
            for params in ({}, {"min_earliness": 9}):
                answers = post_request(server, {"dataframe_records": some, "params": params})
                assert answers == to_records(tempreg.load("m").predict(some, **params))


def predict_with_mlflow(programs):
    Path("in.json").write_text(json.dumps({"dataframe_records": [{"text": t} for t in TEXTS]}))
    command = "models predict -m models:/t@champion -i in.json -o out.json --env-manager local"
    environment = os.environ | ENVIRONMENT | {"PATH": f"{programs}{os.pathsep}{os.defpath}"}
    subprocess.run([programs / "mlflow", *command.split()], env=environment, check=True)
    return parse_strict_json(Path("out.json").read_text())["predictions"]


def test_mlflow_models_predict_answers_as_python_does(tickets):
    assert predict_with_mlflow(BIN) == to_records(tickets.predict(TEXTS))


@pytest.mark.slow
def test_a_model_installs_in_a_fresh_environment_from_its_own_requirements(tickets):
    (requirements,) = Path("mlruns").rglob("wheels/../requirements.txt")
    # What MLflow's virtualenv manager does, less downloading a Python.
    python = Path("env/bin/python").absolute()
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    install = [python, "-m", "pip", "install", "--quiet", "--requirement", "requirements.txt"]
    subprocess.run(install, cwd=requirements.parent, check=True)
    assert predict_with_mlflow(python.parent) == to_records(tickets.predict(TEXTS))


@pytest.mark.slow
def test_a_spark_udf_returns_every_column_and_null_for_a_withheld_label(tickets, monkeypatch):
    pyspark = pytest.importorskip("pyspark.sql")
    import mlflow

    update_model(generate_stream().assign(kind=lambda rows: (rows.kind == "ant") * 7))
    texts = [text for text in TEXTS if not isinstance(text, int | float)]
    update_model(
        generate_stream(),
        name="d",
        positive="ant",
        source="vendor",
        source_groups=["v0", "v1", "v2"],
    )
    numbers = generate_stream(1, seed=1)[FEATURES].astype({"x1": int})
    frames = {"t": pd.DataFrame({"text": texts}, dtype=object), "m": numbers, "d": numbers}
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", str(BIN / "python"))
    settings = {
        "driver.host": "127.0.0.1",
        "driver.bindAddress": "127.0.0.1",
        "ui.enabled": "false",
    }
    builder = pyspark.SparkSession.builder.master("local[1]")
    with builder.config(map={f"spark.{k}": v for k, v in settings.items()}).getOrCreate() as spark:
        for name, frame in frames.items():
            rows = spark.createDataFrame(frame).coalesce(1)
            predictor = tempreg.load(name)
            strongest = int(predictor.predict(frame).certified_duration.max())
            for params in ({}, {"min_duration": strongest}):
                udf = mlflow.pyfunc.spark_udf(
                    spark, f"models:/{name}@champion", env_manager="local", params=params
                )
                answers = rows.select(udf(*frame).alias("answer")).select("answer.*").collect()
                expected = predictor.predict(frame, **params).to_dict("records")
                assert [row.asDict() for row in answers] == expected
            assert {row["prediction"] is None for row in expected} == {True, False}

        params = {"threshold": 0.2, "score_bounds": "sources=1"}
        columns = "prediction string, certified_sources int, score_low double, score_high double"
        udf = mlflow.pyfunc.spark_udf(spark, "models:/d@champion", columns, "local", params)
        answers = rows.select(udf().alias("answer")).select("answer.*").toPandas()
        assert to_records(answers) == to_records(predictor.predict(frame, **params)[list(answers)])
