"""`prune` and `forget` delete no version that is in use, and report all that they affect."""

import io
from datetime import UTC, datetime
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.registry.mlflow.artifacts import PendingVersion
from tempreg.registry.mlflow.connection import MlflowConnection
from tempreg.registry.mlflow.deletion import ArtifactReferences
from tempreg.registry.model import open_model
from tests.lifecycle.support import (
    format_month,
    generate_stream,
    get_artifact_directory,
    list_versions,
    run_cli,
    update_model,
)

FRAME = generate_stream(row_count=45)


@pytest.fixture
def client(registry):
    """A client of a registry whose versions 1 (months 2-3) and 2 (4-5) were champions."""
    for until in (3, 5):
        update_model(FRAME, until=until, size=2, id="key")
    return MlflowClient()


def find_data_version(month_number):
    """Return the number of the only version of m_data that has the rows of this month."""
    period = format_month(month_number)
    (match,) = (rows for rows in list_versions("m_data") if rows.tags.get("period_end") == period)
    return match.version


def test_prune_detects_copies_by_artifact_location(client):
    original = client.get_model_version("m", "1")
    client.create_registered_model("prod")

    def create_indirect_copy():
        client.copy_model_version("models:/m/1", "staging")
        copy = client.copy_model_version("models:/staging/1", "prod")
        client.delete_registered_model("staging")
        return copy

    for create_copy in (
        lambda: mlflow.register_model(original.source, "prod"),
        lambda: mlflow.register_model(get_artifact_directory("m", 1).as_uri(), "prod"),
        lambda: client.create_model_version("prod", f"runs:/{original.run_id}/m"),
        create_indirect_copy,
    ):
        number = create_copy().version
        result = tempreg.prune("m", 1)
        assert (result.doomed.deployments, result.copies) == ((), (f"prod version {number}",))
        client.delete_model_version("prod", number)
    assert tempreg.prune("m", 1).doomed.deployments == (1,)


def test_prune_retains_shared_heads_aliased_rows_and_ledgers(client):
    mlflow.register_model(client.get_model_version("m_heads", "1").source, "single")
    client.set_registered_model_alias("single", "live", "1")
    with open_model("m", "test", {}) as model:
        tags = {"key": "unknown", "kind": "sealed_rows"}
        ledger = model.feature_store.version_store.add_version(
            PendingVersion(lambda directory: (directory / "digests").touch(), tags, "", None)
        )
    update_model(FRAME, until=7, size=2)
    march_version = find_data_version(3)
    client.set_registered_model_alias("m_data", "audit", march_version)

    result = tempreg.prune("m", 1)
    assert result.aliases == (f"m_data@audit (version {march_version})", "single@live (version 1)")
    assert result.doomed.heads == (2, 3, 4)
    periods = [
        version.tags["period_end"]
        for version in list_versions("m_data")
        if version.tags["kind"] == "period"
    ]
    assert periods == [format_month(number) for number in (2, 3, 6, 7)]
    assert ledger.number not in result.doomed.data
    assert tempreg.load("single", "live").manifest.until == format_month(2)


def test_prune_requires_confirmation_for_former_champion_if_models_may_be_hidden(
    client, monkeypatch, capsys
):
    monkeypatch.setattr(MlflowConnection, "may_hide_models", True)
    for until in (6, 7):
        update_model(FRAME, until=until, size=2, promote=False)
    exit_code, output, _ = run_cli(capsys, "prune m --keep 1")
    assert (exit_code, "once promoted (version 1)" in output) == (3, True)
    assert [int(version.version) for version in list_versions("m")] == [1, 2, 4]
    assert tempreg.verify("m").ok
    assert "does not show you" in tempreg.forget("m", ["s0-m2-r1"]).format_plan()
    for answer, expected_count in (("no\n", 3), ("yes\n", 2)):
        monkeypatch.setattr("sys.stdin", terminal := io.StringIO(answer))
        terminal.isatty = lambda: True
        run_cli(capsys, "prune m --keep 1")
        assert len(list_versions("m")) == expected_count


def test_orphan_deletion_skips_artifacts_that_had_a_version(client):
    renamed_directory = get_artifact_directory("m", 2)
    deleted_directory = get_artifact_directory("m", 1)
    client.delete_model_version("m", "1")
    client.rename_registered_model("m", "renamed")
    experiment = client.get_experiment_by_name("tempreg-m").experiment_id
    orphan = Path(client.create_logged_model(experiment, "m").artifact_location)
    orphan.mkdir(parents=True)
    with open_model("m", "test", {}) as model:
        store = model.deployments.version_store
        for cutoff, expected_count in [
            (datetime(2000, 1, 1, tzinfo=UTC), 0),
            (datetime.max.replace(tzinfo=UTC), 1),
        ]:
            references = ArtifactReferences(model.connection)
            assert references.delete_orphaned_artifacts(store, cutoff) == expected_count
    assert renamed_directory.exists()
    assert deleted_directory.exists()
    assert not orphan.exists()


def test_forget_reports_broken_copies_and_aliases(client):
    mlflow.register_model(client.get_model_version("m", "1").source, "prod")
    for name in ("m", "m_heads", "prod"):
        client.set_registered_model_alias(name, "mine", "1")
    copy_directory = get_artifact_directory("prod", 1)
    receipt = tempreg.forget("m", ["s0-m2-r1"], confirm=True)
    assert receipt.copies == ("prod version 1",)
    assert "m@mine (version 1), m_heads@mine (version 1), prod@mine (version 1)" in str(receipt)
    assert (receipt.ok, copy_directory.exists()) == (True, False)


def test_forget_deletes_artifacts_of_versions_deleted_in_mlflow(client):
    data_version = find_data_version(2)
    tainted = [get_artifact_directory("m", 1), get_artifact_directory("m_data", data_version)]
    clean = get_artifact_directory("m_heads", 2)
    for name, number in (("m", 1), ("m_data", data_version), ("m_heads", 2)):
        client.delete_model_version(name, number)
    receipt = tempreg.forget("m", ["s0-m2-r1"], confirm=True)
    assert (receipt.ok, receipt.doomed.heads) == (True, (1,))
    assert receipt.leftovers == tuple(map(str, tainted))
    assert [path.exists() for path in (*tainted, clean)] == [False, False, True]


@pytest.mark.system
def test_forget_requires_update_if_ensemble_needs_deleted_rows(client):
    data_version = find_data_version(5)
    client.delete_model_version("m_data", data_version)
    with pytest.raises(tempreg.InputError, match="Run 'tempreg update'"):
        tempreg.forget("m", ["s0-m5-r1"], confirm=True)
    assert tempreg.update("m", FRAME, until=format_month(5)).intake.used == 44
    assert tempreg.forget("m", ["s0-m5-r1"], confirm=True).doomed.deployments == (2,)


def test_verify_reports_aliases_and_advises_deleting_only_damaged_files(client):
    client.set_registered_model_alias("m", "mine", "1")
    client.set_model_version_tag("m", "1", "period_end", "2020-01")
    get_artifact_directory("m_data", 1).rename("unmounted")
    result = tempreg.verify("m")
    assert (len(result.faults), result.aliases) == (3, ("m@mine (version 1)",))
    assert "delete" not in str(result).casefold()
    (get_artifact_directory("m_heads", 4) / "arrays.safetensors").write_bytes(b"")
    assert "delete m_heads version 4, whose" in str(tempreg.verify("m"))
