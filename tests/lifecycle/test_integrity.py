"""`verify` detects corruption, and no command uses a corrupt version."""

import json
import shutil

import mlflow
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tempreg.heads.linear import lda
from tests.lifecycle.support import (
    TEXT,
    count_versions,
    format_month,
    generate_stream,
    get_artifact_directory,
    run_cli,
    update_model,
)

FRAME = generate_stream()


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 9 // 10] ^= 1
    path.write_bytes(content)


@pytest.fixture
def model(registry):
    update_model(FRAME, size=3)


def test_intact_model_verifies_and_retrains_to_same_weights(model, capsys):
    exit_code, output, _ = run_cli(capsys, "verify m --retrain")
    assert exit_code == 0
    assert "3 retrained heads" in output


def test_weights_mismatch_is_not_reported_as_corruption(model, monkeypatch):
    fit = lda.fit
    monkeypatch.setattr(lda, "fit", lambda *args: [1.0001 * part for part in fit(*args)])
    result = tempreg.verify("m", retrain=True)
    assert result.faults[0] == "m_heads version 1: Retraining gives other weights."
    (remedy,) = result.remedies
    assert "library versions" in remedy


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("m", "arrays.safetensors"),
        ("m", "manifest.json"),
        ("m_heads", "arrays.safetensors"),
        ("m_data", "arrays.safetensors"),
        ("m_log", "event.json"),
    ],
)
@pytest.mark.parametrize(
    "corrupt_file", [flip_bit, lambda path: path.unlink()], ids=["flipped", "deleted"]
)
def test_verify_reports_corrupt_version(model, capsys, name, file, corrupt_file):
    corrupt_file(get_artifact_directory(name, 1) / file)
    exit_code, output, _ = run_cli(capsys, "verify m")
    assert exit_code == 3
    assert f"- {name} version 1: " in output


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("m", "period_end"),
        ("m_heads", "period_start"),
        ("m_data", "period_end"),
        ("m_log", "event"),
    ],
)
def test_verify_detects_edited_tag(model, name, tag):
    MlflowClient().set_model_version_tag(name, "1", tag, "2020-01")
    assert tempreg.verify("m").faults[0].startswith(f"{name} version 1: Its tag")


def test_tag_verifies_without_characters_that_older_python_omitted(registry):
    name = "\N{PINK HEART}\N{LATIN SMALL LETTER E WITH ACUTE}"
    update_model(FRAME.assign(kind=FRAME.kind.replace("ant", name)), size=3, positive=name)
    client = MlflowClient()
    assert client.get_model_version("m_heads", "1").tags["positive"] == name
    for tag, is_valid in [(name[1], True), (name[0], False), (f"{name}, v1", False)]:
        client.set_model_version_tag("m_heads", "1", "positive", tag)
        assert tempreg.verify("m").ok == is_valid


def test_verify_detects_missing_event(model):
    MlflowClient().delete_model_version("m_log", "2")
    assert "Events are missing from m_log." in tempreg.verify("m").faults


def test_corrupt_head_blocks_deployment_until_retrained(model):
    flip_bit(get_artifact_directory("m_heads", 3) / "arrays.safetensors")
    with pytest.raises(tempreg.IntegrityError, match="m_heads version 3"):
        update_model(FRAME, size=3, until=7)
    assert count_versions()[0] == 1
    MlflowClient().delete_model_version("m_heads", "3")
    assert update_model(FRAME, size=3, until=7).trained == (format_month(6),)
    assert tempreg.verify("m").ok


def test_head_with_key_tag_of_another_is_rejected(model):
    client = MlflowClient()
    client.set_model_version_tag(
        "m_heads", "1", "key", client.get_model_version("m_heads", "3").tags["key"]
    )
    with pytest.raises(tempreg.IntegrityError, match="Its tag key is"):
        update_model(FRAME, size=3, until=7)


def test_corrupt_deployment_fails_to_load_and_does_not_block_update(model):
    flip_bit(get_artifact_directory("m", 1) / "arrays.safetensors")
    for load in (lambda: tempreg.load("m"), lambda: mlflow.pyfunc.load_model("models:/m@champion")):
        with pytest.raises(tempreg.IntegrityError, match="digest"):
            load()
    assert update_model(FRAME, size=3, until=7).ok


@pytest.mark.parametrize(
    ("name", "version", "file"), [("m", 1, "manifest.json"), ("m_log", 3, "event.json")]
)
def test_newer_format_is_rejected(model, name, version, file):
    path = get_artifact_directory(name, version) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(tempreg.InputError, match=r"format 99.*Upgrade tempreg"):
        tempreg.status("m")


def test_copy_loads_and_verifies_standalone_and_is_not_pruned(model):
    client = MlflowClient()
    expected = tempreg.load("m").predict(FRAME)
    client.copy_model_version("models:/m/1", "production")
    update_model(FRAME, size=3, until=7)
    assert tempreg.prune("m", 1).doomed.deployments == ()
    for name in ("m_heads", "m_data", "m_log"):
        client.delete_registered_model(name)
    assert tempreg.load("production", 1).predict(FRAME).equals(expected)
    assert tempreg.verify("production").checked == {"deployment": 1}
    assert tempreg.verify("production").ok


def test_bundled_deployment_loads_in_another_registry_offline(
    registry, empty_database, monkeypatch
):
    tickets = generate_tickets(periods=2, rows_per_period=30)
    tempreg.update("t", tickets, **TEXT, size=2, until="2023-02", bundle_encoder=True)
    expected = tempreg.load("t").predict(tickets)
    target_directory = registry / "target"
    shutil.copytree(get_artifact_directory("t", 1), target_directory / "model")
    shutil.rmtree("mlruns")
    shutil.copy(empty_database, target_directory)
    monkeypatch.chdir(target_directory)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    mlflow.register_model(str(target_directory / "model"), "moved")
    assert mlflow.pyfunc.load_model("models:/moved/1").predict(tickets[["text"]]).equals(expected)
    assert tempreg.verify("moved").ok
    flip_bit(target_directory / "model/encoder/model.safetensors")
    assert "bundled encoder" in tempreg.verify("moved").faults[0]
