"""Publishing, between SQLite files. tests/system has the same between two servers."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.errors import InputError, TempregError
from tempreg.registry.mlflow.versions import VersionStore
from tests.lifecycle.support import (
    FEATURES,
    generate_stream,
    get_alias_version,
    get_artifact_directory,
    list_versions,
    mark_months,
    run_cli,
    update_model,
)

FRAME = generate_stream(7, row_count=45)


@pytest.fixture
def model(registry):
    update_model(FRAME, size=3, id="key")


@pytest.fixture
def target_uri(tmp_path_factory, empty_database):
    return f"sqlite:///{shutil.copy(empty_database, tmp_path_factory.mktemp('other'))}"


def test_copy_loads_without_original_or_search_requests(model, target_uri, monkeypatch, capsys):
    expected = tempreg.load("m").predict(FRAME)
    exit_code, output, _ = run_cli(
        capsys, f"publish m --to {target_uri} --as main.risk.m --alias live"
    )
    assert exit_code == 0
    assert "models:/main.risk.m@live" in output
    assert not tempreg.publish("m", to=target_uri, as_name="main.risk.m", alias="live").new

    shutil.rmtree("mlruns")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", target_uri)
    for method_name in (
        "search_model_versions",
        "search_registered_models",
        "search_logged_models",
    ):
        monkeypatch.setattr(MlflowClient, method_name, lambda *_, **__: pytest.fail("It searched."))
    assert tempreg.load("main.risk.m", "live").predict(FRAME).equals(expected)
    assert tempreg.predict("main.risk.m", FRAME[FEATURES], "out.csv", version=1).warnings == ()
    assert tempreg.verify("main.risk.m").checked == {"deployment": 1}
    with pytest.raises(InputError, match="Run 'tempreg publish' first"):
        tempreg.load("main.risk.m")
    (get_artifact_directory("main.risk.m", 1) / "arrays.safetensors").write_bytes(b"")
    assert tempreg.verify("main.risk.m").aliases == ("main.risk.m@live (version 1)",)


def test_revoke_and_forget_report_copies_of_deleted_versions(model, target_uri, monkeypatch):
    tempreg.publish("m", to=target_uri)
    tempreg.update("m", FRAME, until="2023-07")
    tempreg.publish("m", as_name="live")
    first_copy = f"m version 1 at {target_uri}"
    second_copy = f"live version 1 at sqlite:///{Path.cwd()}/mlflow.db"

    receipt = tempreg.forget("m", FRAME.key[mark_months(FRAME, 4)][:1], confirm=True)
    assert receipt.published == (first_copy,)
    assert first_copy in str(receipt)
    with monkeypatch.context() as patch:
        patch.setattr(VersionStore, "log_metrics", lambda *_: open("/"))  # noqa: PTH123, SIM115
        with pytest.raises(TempregError):
            tempreg.publish("m", as_name="crashed")
    revocation = tempreg.revoke("m", "2023-05", reason="spam")
    assert revocation.published[:2] == (first_copy, second_copy)
    assert revocation.published[2].startswith("any unfinished copy of version 2 in crashed")
    assert second_copy in str(revocation)
    with pytest.raises(InputError, match="since been revoked"):
        tempreg.publish("m", as_name="live")
    assert len(list_versions("live")) == 1


def test_trained_models_and_copies_cannot_share_name(model):
    with pytest.raises(InputError, match="takes no copies"):
        tempreg.publish("m")
    with pytest.raises(InputError, match="takes a registry's URI"):
        tempreg.publish("m", to="production")
    tempreg.publish("m", as_name="live")
    with pytest.raises(InputError, match="holds published copies"):
        update_model(FRAME, name="live")
    assert list_versions("live_data") == []

    (get_artifact_directory("live", 1) / "manifest.json").write_text("{}")
    assert tempreg.publish("m", as_name="live").new
    assert get_alias_version(name="live") == 2
    with pytest.raises(InputError, match="no tags or aliases"):
        tempreg.publish("m", to="uc:http://127.0.0.1:1")


@pytest.mark.parametrize("uri", ["databricks-uc", "databricks://team", "uc:none", "azureml://none"])
def test_unsupported_registry_is_rejected_by_uri(uri, monkeypatch):
    monkeypatch.setattr(MlflowClient, "__init__", lambda *_, **__: pytest.fail("It connected."))
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    for command in (lambda: update_model(FRAME), lambda: tempreg.status("m")):
        with pytest.raises(InputError, match="tempreg publish m --to"):
            command()
