"""What a command logs to MLflow."""

import hashlib
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.cli import main
from tempreg.data.dataset import read_dataset
from tempreg.registry.mlflow.runs import start_standalone_run
from tests.data.samples import TICKETS, make_ticket_table
from tests.lifecycle.support import (
    NUMERIC_FLAGS,
    generate_stream,
    get_artifact_directory,
    list_versions,
    update_model,
)

FRAME = generate_stream(4, row_count=30)
UPDATE = f"update m {NUMERIC_FLAGS} --size 2 --until 2023-02"


def test_absolute_and_relative_inputs_are_logged_together(registry):
    for name in ("a.csv", "b.csv"):
        make_ticket_table().to_csv(name)
    with start_standalone_run("update", {}) as run:
        run.log_dataset(read_dataset([Path.cwd() / "a.csv", "b.csv"], TICKETS))
        (logged,) = run.connection.client.get_run(run.id).inputs.dataset_inputs
    assert json.loads(logged.dataset.source) == {"uri": str(Path.cwd())}


@pytest.mark.system
def test_only_digest_of_query_is_stored_or_printed(registry, tmp_path_factory, capsys):
    with closing(sqlite3.connect("rows.sqlite")) as database:
        FRAME.to_sql("rows", database, index=False)
    query = "SELECT * FROM rows /* $$dummy123$$ */"
    query_path = tmp_path_factory.mktemp("query") / "rows.sql"
    query_path.write_text(query, encoding="utf-8-sig")
    source = ["--data", "sqlite:///rows.sqlite", "--query", f"@{query_path}"]
    for command in (
        UPDATE,
        "predict m --output out.csv",
        f"backtest {NUMERIC_FLAGS} --size 2 --coverage 1 --until 2023-04",
    ):
        assert main([*command.split(), *source]) == 0
    assert "dummy123" not in "".join(capsys.readouterr())
    paths = [path for path in registry.rglob("*") if path.is_file()]
    assert [path for path in paths if b"dummy123" in path.read_bytes()] == []
    run = mlflow.get_run(list_versions("m")[0].run_id)
    expected = hashlib.sha256(query.encode()).hexdigest()
    assert run.data.params["query_digest"] == expected
    assert json.loads(run.inputs.dataset_inputs[0].dataset.source)["query_digest"] == expected


def test_missing_query_file_is_invalid_input(capsys):
    assert main([*UPDATE.split(), "--data", "sqlite://", "--query", "@missing.sql"]) == 2
    assert "--query @missing.sql: cannot read" in capsys.readouterr().err


def test_long_values_are_truncated_to_mlflow_limits(registry, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")
    update_model(FRAME, until=2, size=2)
    reason = "See\0 the incident report. " * 400
    tempreg.revoke("m", "2023-02", reason=reason)
    (event,) = [version for version in list_versions("m_log") if version.tags["event"] == "revoke"]
    assert len(event.description) <= 5000
    assert "\0" not in event.description
    assert (
        json.dumps(reason)[1:-2]
        in (get_artifact_directory("m_log", event.version) / "event.json").read_text()
    )


def test_published_copy_has_metrics_after_runs_are_collected(registry):
    update_model(FRAME, until=2, size=2)
    client = MlflowClient()

    def get_metrics(name):
        model = client.get_logged_model(list_versions(name)[0].source.removeprefix("models:/"))
        return {metric.key: metric.value for metric in model.metrics or []}

    expected = get_metrics("m")
    with closing(sqlite3.connect("mlflow.db")) as database, database:  # As `mlflow gc` does.
        database.execute("DELETE FROM logged_model_metrics")
    tempreg.publish("m", as_name="live")
    assert "accuracy" in expected
    assert get_metrics("live") == expected


@pytest.mark.parametrize("experiment_name", ["Default", "chosen"])
def test_project_run_gets_outcome_and_results(registry, monkeypatch, experiment_name):
    client = MlflowClient()
    experiment_id = "0" if experiment_name == "Default" else client.create_experiment("chosen")
    FRAME.to_csv("rows.csv", index=False)

    def run_project(command):
        run_id = client.create_run(experiment_id).info.run_id
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
        monkeypatch.setattr(sys, "argv", ["tempreg", *command.split()])
        exit_code = main()
        tags = client.get_run(run_id).data.tags
        assert tags["tempreg_exit_code"] == str(exit_code)
        return run_id, tags

    run_id, tags = run_project(f"{UPDATE} --data rows.csv --min-accuracy 1")
    assert (tags["tempreg_outcome"], tags["tempreg_exit_code"]) == ("refused", "3")
    run = client.get_run(tags.get("tempreg_run_id", run_id))
    assert run.data.metrics["promoted"] == 0
    if experiment_name == "Default":
        assert client.get_experiment(run.info.experiment_id).name == "tempreg-m"
        assert run.data.tags["mlflow.parentRunId"] == run_id
    else:
        assert run.info.run_id == run_id

    assert run_project("status m")[1]["tempreg_outcome"] == "succeeded"
    assert run_project("status unknown")[1]["tempreg_outcome"] == "invalid_input"
    (get_artifact_directory("m_log", list_versions("m_log")[-1].version) / "event.json").write_text(
        ""
    )
    _, tags = run_project("status m")
    assert (tags["tempreg_outcome"], tags["tempreg_exit_code"]) == ("failed", "3")
