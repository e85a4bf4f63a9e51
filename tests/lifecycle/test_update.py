"""The update, train, deploy and promote commands."""

import json
import logging
import os
import random

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tests.lifecycle.support import (
    NUMERIC,
    NUMERIC_FLAGS,
    TEXT,
    count_versions,
    format_month,
    generate_stream,
    get_alias_version,
    get_weight_digests,
    list_versions,
    mark_months,
    run_cli,
    run_cli_json,
    shift_labels,
    update_model,
)

COLUMNS = ["prediction", "certified_earliness", "certified_duration", "certified_periods"]


def test_text_model_predicts_same_through_every_interface(registry, capsys):
    tickets = generate_tickets(periods=6, rows_per_period=60)
    tickets.to_parquet("all.parquet")
    june = tickets[mark_months(tickets, 6)]
    june.to_csv("june.csv", index=False)

    command_line = "update t --data all.parquet --text text --label team --time date --size 5"
    code, out, _ = run_cli(capsys, f"{command_line} --until 2023-05")
    assert code == 0
    assert "Trained 5 heads. The vote has 5 of its 5 heads." in out
    assert "Its strongest predictions survive 2 poisoned months, whichever they are." in out
    heads = list_versions("t_heads")
    assert [head.tags["period_start"] for head in heads] == [format_month(n) for n in range(1, 6)]
    assert all(len(head.tags["encoder_revision"]) == 40 for head in heads)

    assert run_cli(capsys, "predict t --data june.csv --output out.csv")[0] == 0
    written = pd.read_csv("out.csv")
    assert list(written.columns) == [*june.columns, *COLUMNS]
    assert written.text.tolist() == june.text.tolist()
    assert (written.prediction == written.team).mean() > 0.7
    native_predictions = tempreg.load("t").predict(june.text.tolist())
    pyfunc_predictions = mlflow.pyfunc.load_model("models:/t@champion").predict(june[["text"]])
    assert written[COLUMNS].to_numpy().tolist() == native_predictions.to_numpy().tolist()
    assert pyfunc_predictions.to_numpy().tolist() == native_predictions.to_numpy().tolist()
    head_predictions = mlflow.pyfunc.load_model("models:/t_heads/5").predict(june[["text"]])
    assert (head_predictions.prediction == june.team).mean() > 0.6

    code, result = run_cli_json(capsys, "update t --data june.csv --until 2023-06")
    assert (code, result["trained"], result["intake"]["encoded"]) == (0, ["2023-06"], ["2023-06"])
    assert get_alias_version(name="t") == 2
    assert [list_versions("t")[1].tags[f"period_{end}"] for end in ("start", "end")] == [
        "2023-02",
        "2023-06",
    ]
    before = count_versions("t")
    assert run_cli(capsys, "update t --data june.csv --until 2023-06")[0] == 0
    assert count_versions("t") == before

    stored = b"".join(
        path.read_bytes() for path in (registry / "mlruns").rglob("*") if path.is_file()
    )
    assert not any(text.encode() in stored for text in tickets.text)
    assert not list((registry / "mlruns").rglob("*.p*k*l*"))


def test_update_without_new_rows_loads_no_encoder(registry, monkeypatch):
    tickets = generate_tickets(periods=2, rows_per_period=30)
    tempreg.update("t", tickets, **TEXT, size=2, until="2023-02")
    monkeypatch.setattr("tempreg.encoders.embedder.Embedder", None)
    assert tempreg.update("t", tickets, until="2023-02").ok


def test_train_deploy_promote_match_update(registry):
    frame = generate_stream()
    update_model(frame, name="whole")
    assert len(tempreg.train("m", frame, **NUMERIC, size=5, until=format_month(6)).trained) == 5
    assert count_versions()[:2] == [0, 5]
    assert tempreg.deploy("m").deployment.version == get_alias_version("challenger") == 1
    with pytest.raises(tempreg.InputError, match="no version or alias 'champion'"):
        tempreg.load("m")
    assert tempreg.promote("m").ok
    assert get_weight_digests() == get_weight_digests("whole")
    with pytest.raises(tempreg.InputError, match="trained until 2023-06, not 2023-07"):
        tempreg.deploy("m", until=format_month(7))


def test_wide_window_needs_only_new_file(registry):
    frame = generate_stream()
    update_model(frame[~mark_months(frame, 7, 8)], coverage=3, size=3)
    assert tempreg.update("m", frame[mark_months(frame, 7)], until=format_month(7)).trained == (
        format_month(7),
    )
    update_model(frame, until=7, name="whole", coverage=3, size=3)
    assert get_weight_digests() == get_weight_digests("whole")
    assert list_versions("m_heads")[-1].tags["period_start"] == format_month(5)


def test_changing_size_and_lag_reuses_heads(registry):
    frame = generate_stream()
    update_model(frame, size=4)
    assert tempreg.update("m", frame, until=format_month(6), size=3, lag=1).trained == ()
    assert list(get_weight_digests()) == [format_month(3), format_month(4), format_month(5)]
    assert tempreg.load("m").predict(frame).certified_earliness.max() == 2

    # Older periods were sealed without their features, so only the same rows can supply them.
    with pytest.raises(tempreg.InputError, match="lacks 90 of the 90 rows"):
        tempreg.update(
            "m", shift_labels(frame, mark_months(frame, 1)), until=format_month(6), size=5
        )
    assert tempreg.update("m", frame, until=format_month(6), size=5).trained == (
        format_month(1),
        format_month(2),
    )


def test_only_since_ingests_rows_before_first_period(registry):
    frame = generate_stream()
    update_model(frame[~mark_months(frame, 1, 2, 3)], size=3)
    result = tempreg.train("m", frame, until=format_month(6), size=5)
    assert (result.trained, result.intake.too_old) == ((), 270)
    assert tempreg.train("m", frame, until=format_month(6), since=format_month(1)).trained == tuple(
        map(format_month, [1, 2, 3])
    )


def test_changes_to_sealed_periods_are_only_reported(registry):
    frame = generate_stream()
    update_model(frame[~mark_months(frame, 3)])
    before = get_weight_digests()
    counts = count_versions()
    changed = shift_labels(frame, mark_months(frame, 4) & (frame.index % 9 == 0)).drop(
        frame[mark_months(frame, 5)].index[:7]
    )
    result = tempreg.update("m", changed, until=format_month(6))
    differences = {p: (d.new, d.absent) for p, d in result.intake.differences.items()}
    assert differences == {
        format_month(3): (90, 0),
        format_month(4): (10, 10),
        format_month(5): (0, 7),
    }
    assert "tempreg amend" in str(result)
    assert (get_weight_digests(), count_versions()) == (before, counts)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"coverage": 2}, "--coverage 2 contradicts the stored recipe, which has 1"),
        ({"period": "week"}, "--period week contradicts the stored recipe, which has month"),
        ({"learner": "logistic"}, "has lda. Leave it out, or change it with 'tempreg rebuild'"),
        ({"labels": ["ant", "bee", "cat"]}, "--labels ant,bee,cat contradicts .* none"),
        ({"reference": generate_stream(1, seed=5)}, "--reference has the digest .* has none"),
    ],
)
def test_conflicting_recipe_error_names_both_values(registry, option, message):
    update_model(generate_stream(), size=2)
    before = count_versions()
    with pytest.raises(tempreg.InputError, match=message):
        tempreg.update("m", generate_stream(), until=format_month(7), **option)
    assert count_versions() == before


def test_repeated_options_do_not_conflict(registry):
    update_model(generate_stream(), size=2)
    assert update_model(generate_stream(), until=7, size=2, label=" KIND", coverage=1).trained == (
        format_month(7),
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("update m --data s.csv --features x1 --label knid --time date", "Did you mean 'kind'"),
        ("update m --data s.csv --features x1 --label kind --time vendor", "--time"),
        (f"update m --data empty.csv {NUMERIC_FLAGS}", "empty.csv"),
        (f"update m --data nowhere.csv {NUMERIC_FLAGS}", "nowhere.csv"),
        (f"update m --data s.csv {NUMERIC_FLAGS}", "holds no rows. The rows run from 2023-01"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --until 2024-07", "Use --until 2023-08"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --until 2999-01", "2999-01 is not over yet"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --until June", "Write it like 2017-12"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --size 0", "--size 0"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --force", "--force needs a --reason"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --require early=3", "as in earliness=3:0.4"),
        (f"update m --data s.csv {NUMERIC_FLAGS} --sise 3", "--size"),
        (f"update m' --data s.csv {NUMERIC_FLAGS}", "cannot name a model"),
        ("update m --data s.csv", "--text"),
        ("predict m --data s.csv --output o.csv", "There is no model 'm'"),
        ("deploy m", "There is no model 'm'"),
        ("promote m", "There is no model 'm'"),
        ("status m", "There is no model 'm'"),
        ("verify m", "There is no model 'm'"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, line, message
):
    monkeypatch.chdir(tmp_path)
    generate_stream().to_csv("s.csv", index=False)
    (tmp_path / "empty.csv").touch()
    code, out, err = run_cli(capsys, line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.csv", "s.csv"]


def test_predict_overwrites_no_input_file_or_column(registry):
    update_model(generate_stream(), size=2)
    generate_stream().to_csv("rows.csv", index=False)
    with pytest.raises(tempreg.InputError, match="among the inputs"):
        tempreg.predict("m", "*.csv", "./rows.csv")
    tempreg.predict("m", "rows.csv", "out.csv")
    with pytest.raises(tempreg.InputError, match="already has a column 'prediction'"):
        tempreg.predict("m", "out.csv", "again.csv")
    assert not (registry / "again.csv").exists()


def test_short_history_suggests_shorter_period(registry):
    result = update_model(generate_stream(2), until=2, size=12)
    assert result.deployment.highest["duration"] == 0
    assert "--period week" in str(result)


def test_command_logs_run_with_parameters_metrics_and_lineage(registry):
    frame = generate_stream()
    frame.loc[3, "kind"] = None
    frame.to_csv("s.csv", index=False)
    update_model("s.csv")
    client = MlflowClient()
    run = client.get_run(list_versions("m")[0].run_id)
    assert run.info.status == "FINISHED"
    assert (run.data.params["size"], run.data.params["learner"]) == ("5", "lda")
    assert (run.data.metrics["rows_used"], run.data.metrics["rows_set_aside"]) == (450, 1)
    assert run.data.metrics["accuracy"] > 0.8
    (lineage,) = run.inputs.dataset_inputs
    assert json.loads(lineage.dataset.source)["uri"].endswith("s.csv")
    rejected_rows = pd.read_csv(client.download_artifacts(run.info.run_id, "set_aside.csv"))
    assert rejected_rows.line.tolist() == [5]


def test_library_prints_nothing_and_preserves_global_state(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def capture_global_state():
        loggers = [logging.getLogger(name) for name in ("", "mlflow", "alembic", "mine")]
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            [(logger.level, logger.disabled, list(logger.handlers)) for logger in loggers],
            {name for name in os.environ if name.startswith("MLFLOW")},
        )

    before = capture_global_state()
    update_model(generate_stream(), size=2)  # This one also creates the database.
    assert capture_global_state() == before
    assert capfd.readouterr() == ("", "")
    with mlflow.start_run() as caller_run:
        tempreg.update("m", generate_stream(), until=format_month(7))
        assert mlflow.active_run() is caller_run
    assert mlflow.get_run(caller_run.info.run_id).data.params == {}
    assert (
        mlflow.get_run(list_versions("m")[-1].run_id).data.tags["mlflow.parentRunId"]
        == caller_run.info.run_id
    )


def test_integer_labels_are_predicted_as_integers(registry):
    frame = generate_stream().assign(
        kind=lambda rows: rows.kind.map({"ant": 2, "bee": 10, "cat": -1})
    )
    update_model(frame, size=3)
    predictions = tempreg.load("m").predict(frame[["x1", "x2", "x3"]].to_numpy()).prediction
    assert predictions.dtype == np.int64
    assert (predictions == frame.kind).mean() > 0.85


@pytest.mark.slow
def test_huffpost_accuracy_on_december_2017(registry, real_data):
    news = pd.read_parquet(real_data / "huffpost.parquet")
    options = {"text": "headline", "label": "category", "time": "date", "size": 24}
    assert len(tempreg.update("news", news, **options, until="2017-11").trained) == 24
    december = news[news.date.astype(str).str.startswith("2017-12")]
    assert (tempreg.load("news").predict(december).prediction == december.category).mean() >= 0.55


def test_summary_starts_with_warning_if_most_rows_are_dropped(registry):
    frame = generate_stream(2, row_count=900)
    frame = shift_labels(frame, frame.vendor != "v0")
    result = update_model(
        frame, 1, size=1, source="vendor", reference=generate_stream(1, row_count=300, seed=5)
    )
    assert next(result.deployment.format_lines()).startswith(
        "Warning, 2023-01: The source filter left out most of the rows: 600 of 900."
    )
