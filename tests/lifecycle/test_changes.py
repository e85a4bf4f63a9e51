"""`forget`, `prune`, `relabel` and `rebuild`."""

import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.digests import digest_ids
from tempreg.encoders.cache import FeatureCache
from tempreg.evaluation.tickets import generate_tickets
from tempreg.registry.model import open_model
from tempreg.registry.records.row_digests import is_in
from tests.lifecycle.support import (
    TEXT,
    count_versions,
    format_month,
    generate_stream,
    get_alias_version,
    get_weight_digests,
    list_versions,
    mark_months,
    run_cli,
    update_model,
)

FRAME = generate_stream(10)


def read_all_files(*directories):
    files = (path for root in directories for path in Path(root).rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files)


def test_forget_deletes_only_the_erased_feature_vectors(registry, monkeypatch):
    monkeypatch.setenv("TEMPREG_CACHE", str(registry / "cache"))
    tickets = generate_tickets(periods=4, rows_per_period=40).drop_duplicates("text")
    tickets["key"] = tickets.index
    erased_rows = tickets[mark_months(tickets, 2, 3)].iloc[::9]
    validation = pd.concat([erased_rows.head(2), tickets[mark_months(tickets, 1)]])
    validation = validation[["text", "team"]]
    tempreg.update(
        "t", tickets, **TEXT, id="key", size=3, until=format_month(3), validation=validation
    )
    tempreg.update("t", tickets, until=format_month(4), size=4)
    with open_model("t", "test", {}) as model:
        pinned = model.state.pinned
        dataset = read_dataset(tickets, pinned.recipe)
        cache = FeatureCache(model.get_encoder(pinned))
        periods = [cache.encode(dataset[period]) for period in dataset.counts]
    vectors = np.concatenate([data.features.numbers for data in periods])
    ids = np.concatenate([data.ids for data in periods])
    is_erased = is_in(ids, digest_ids(erased_rows.key.tolist()))
    # An interrupted update leaves files that no version references.
    experiment = MlflowClient().get_experiment_by_name("tempreg-t").experiment_id
    orphan = MlflowClient().create_logged_model(experiment, "t_data").artifact_location
    Path(orphan).mkdir(parents=True)
    Path(orphan, "arrays.safetensors").write_bytes(vectors.tobytes())

    receipt = tempreg.forget("t", erased_rows.key, confirm=True)
    assert (receipt.ok, receipt.found, receipt.cache_entries) == (True, len(erased_rows), 2)
    assert receipt.update.trained == (format_month(2), format_month(3))
    stored_bytes = read_all_files("mlruns", os.environ["TEMPREG_CACHE"])
    assert [vector.tobytes() in stored_bytes for vector in vectors] == (~is_erased).tolist()
    assert [int(version.version) for version in list_versions("t")] == [3]
    assert get_alias_version(name="t") == 3
    assert tempreg.verify("t").ok

    result = tempreg.update("t", tickets, until=format_month(4))
    assert result.trained == ()
    assert result.intake.excluded == len(erased_rows)
    assert result.intake.differences == {}


def test_forget_shows_plan_and_requires_confirmation(registry, capsys, monkeypatch):
    update_model(FRAME, size=3, id="key")
    Path("ids.txt").write_text("s0-m5-r1\ns0-m7-r1\n")
    counts_before = count_versions()
    exit_code, output, _ = run_cli(capsys, "forget m --ids ids.txt")
    assert exit_code == 3
    assert "holds 1 of 2 ids, in 2023-05.\nTo delete: 1 deployment (version 1); 1 head" in output

    def respond_to_prompt(text):
        monkeypatch.setattr("sys.stdin", terminal := io.StringIO(text))
        terminal.isatty = lambda: True
        return run_cli(capsys, "forget m --ids ids.txt")[0]

    assert (respond_to_prompt("no\n"), count_versions()) == (3, counts_before)
    assert respond_to_prompt("yes\n") == 0
    counts_after = count_versions()
    assert run_cli(capsys, "forget m --ids ids.txt --yes")[0] == 0
    assert count_versions() == counts_after
    assert tempreg.update("m", FRAME, until=format_month(7)).intake.used == 89


def test_forget_deletes_nothing_until_gate_promotes(registry):
    update_model(FRAME, size=3, id="key")
    tempreg.promote("m", min_accuracy=1)
    assert not tempreg.forget("m", ["s0-m5-r1"], confirm=True).ok
    assert tempreg.load("m").manifest.slots[1].rows == 90
    assert tempreg.forget("m", ["s0-m5-r1"], confirm=True, force=True, reason="the law").ok
    assert tempreg.load("m").manifest.slots[1].rows == 89
    assert len(list_versions("m")) == 1


def test_forget_requires_id_column(registry):
    update_model(FRAME, size=2)
    with pytest.raises(tempreg.InputError, match="without --id"):
        tempreg.forget("m", ["1"], confirm=True)


def test_prune_retains_versions_required_by_aliases_and_next_update(registry):
    update_model(FRAME, until=3, size=2, coverage=2)
    tempreg.promote("m", alias="audit")
    for until in (5, 7, 9):
        tempreg.update("m", FRAME, until=format_month(until))
    counts_before = count_versions()
    assert tempreg.prune("m", 1, dry_run=True).doomed.deployments == (2, 3)
    assert count_versions() == counts_before
    tempreg.prune("m", 1)
    head_periods = [version.tags["period_end"] for version in list_versions("m_heads")]
    assert head_periods == [format_month(number) for number in (2, 3, 8, 9)]
    directories = {file.parent for file in registry.glob("mlruns/*/models/*/artifacts/*")}
    assert len(directories) == sum(count_versions())
    assert tempreg.verify("m", retrain=True).ok
    result = tempreg.update("m", FRAME[mark_months(FRAME, 10)], until=format_month(10))
    assert result.deployment.live == 2
    assert tempreg.load("m", "audit").manifest.until == format_month(3)


def test_relabel_merges_and_retires_without_retraining(registry, capsys):
    update_model(FRAME, labels=["cat", "bee", "ant"])
    assert run_cli(capsys, "relabel m ant=Insect bee=Insect")[0] == 0
    assert count_versions()[1] == 5
    predictions = tempreg.load("m").predict(FRAME).prediction
    assert (predictions == FRAME.kind.replace({"ant": "Insect", "bee": "Insect"})).mean() > 0.9
    counts_before = count_versions()
    assert run_cli(capsys, "relabel m ant=Insect bee=Insect")[0] == 0
    assert count_versions() == counts_before

    renamed_rows = FRAME.assign(kind=FRAME.kind.replace({"ant": "insect"}))[mark_months(FRAME, 7)]
    options = {"until": format_month(7), "labels": ["cat", "bee", "ant"], "allow_partial": True}
    assert tempreg.update("m", renamed_rows, **options).intake.used == 90
    with pytest.raises(tempreg.InputError, match="fewer than two labels"):
        tempreg.relabel("m", retire="cat")
    with pytest.raises(tempreg.InputError, match="Did you mean 'cat'"):
        tempreg.relabel("m", {"catt": "dog"})
    assert tempreg.relabel("m", {"bee": "bee"}, retire="cat", force=True, reason="split").ok
    assert set(tempreg.load("m").predict(FRAME).prediction) - {None} == {"Insect", "bee"}


def test_declared_labels_only_grow_and_update_reports_recent_labels(registry):
    frame = FRAME[(FRAME.kind != "cat") | mark_months(FRAME, 7, 8, 9)]
    update_model(frame, labels=["ant", "bee"])
    result = tempreg.update("m", frame, until=format_month(7), labels=["ant", "bee", "cat"])
    assert result.deployment.young_labels == {"cat": format_month(9)}
    assert tempreg.update("m", frame, until=format_month(9)).deployment.young_labels == {}
    assert (tempreg.load("m").predict(FRAME).prediction == "cat").mean() > 0.25
    with pytest.raises(tempreg.InputError, match="may only grow"):
        tempreg.update("m", frame, until=format_month(9), labels=["ant", "cat"])


def test_rejected_rebuild_keeps_champion_and_recipe(registry):
    update_model(FRAME, size=3)
    tempreg.promote("m", min_accuracy=1)
    assert not tempreg.rebuild("m", learner="logistic").ok
    assert (get_alias_version(), tempreg.status("m").settings["learner"]) == (1, "lda")
    assert tempreg.promote("m", min_accuracy=0).ok
    assert tempreg.update("m", FRAME, until=format_month(7)).trained == (format_month(7),)
    update_model(FRAME, until=7, size=3, learner="logistic", name="expected")
    assert get_weight_digests() == get_weight_digests("expected")
    counts_before = count_versions()
    assert (tempreg.rebuild("m", learner="logistic").ok, count_versions()) == (True, counts_before)


def test_rebuild_with_new_encoder_uses_only_sealed_rows(registry):
    tickets = generate_tickets(periods=4, rows_per_period=30)
    backdated = tickets[mark_months(tickets, 2)].assign(team="planted")
    tempreg.update("t", tickets, **TEXT, size=4, until=format_month(4))
    tempreg.revoke("t", format_month(3), reason="spam")
    with pytest.raises(tempreg.InputError, match="Give --data"):
        tempreg.rebuild("t", pooling="first")
    with pytest.raises(
        tempreg.InputError, match="lacks 1 of the 30 rows that were sealed for 2023-01"
    ):
        tempreg.rebuild("t", tickets[1:], pooling="first")
    assert tempreg.rebuild("t", pd.concat([tickets, backdated]), pooling="first").ok
    expected_rows = tickets[~mark_months(tickets, 3)]
    tempreg.update(
        "expected", expected_rows, **TEXT, size=4, until=format_month(4), pooling="first"
    )
    assert get_weight_digests("t") == get_weight_digests("expected")
