"""Stores that were moved, copied, opened read-only or configured only as a registry."""

import shlex
import shutil
import subprocess
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.registry.relocation import DATABASE_TAG, relocate_store
from tests.lifecycle.support import (
    format_month,
    generate_stream,
    get_artifact_directory,
    update_model,
)

FRAME = generate_stream(row_count=45)


@pytest.fixture
def project(tmp_path, monkeypatch, empty_database):
    (project := tmp_path / "project").mkdir()
    shutil.copy(empty_database, project)
    monkeypatch.chdir(project)
    update_model(FRAME, until=3, size=2)
    return project


def read_all_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def delete_database_tag():
    client = MlflowClient()
    client.delete_experiment_tag(
        client.get_experiment_by_name("tempreg-m").experiment_id, DATABASE_TAG
    )


@pytest.mark.parametrize("copied_part", ["directory", "database", "untagged database"])
def test_copied_store_is_refused_until_relocated(project, monkeypatch, copied_part):
    copy = project.with_name("my copy")
    if copied_part == "untagged database":
        delete_database_tag()
    shutil.copytree(
        project, copy, ignore=lambda *_: [] if copied_part == "directory" else ["mlruns"]
    )
    expected_files = read_all_files(project)
    monkeypatch.chdir(copy)
    with pytest.raises(tempreg.InputError, match=f"points at the files in {project}/mlruns"):
        tempreg.prune("m", 1)
    relocate_store(Path("mlflow.db"))
    update_model(FRAME, until=5, size=2)
    assert tempreg.prune("m", 1).doomed.deployments == (1,)
    assert tempreg.verify("m").ok
    assert read_all_files(project) == expected_files
    monkeypatch.chdir(project)
    assert tempreg.verify("m").ok


def test_suggested_command_repairs_moved_store(project, monkeypatch):
    monkeypatch.chdir(moved := project.rename(project.with_name("it's moved")))
    with pytest.raises(tempreg.InputError, match="moved or copied") as caught:
        tempreg.verify("m")
    subprocess.run(shlex.split(str(caught.value).partition("run: ")[2]), check=True)
    assert tempreg.verify("m").ok
    assert get_artifact_directory("m", 1).is_relative_to(moved)
    assert len(mlflow.pyfunc.load_model("models:/m@champion").predict(FRAME)) == len(FRAME)
    assert not project.exists()


def test_database_separate_from_artifacts_is_accepted(project, monkeypatch):
    database = (project / "mlflow.db").rename(project.with_name("apart.db"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    assert update_model(FRAME, until=4, size=2).ok


@pytest.mark.parametrize(
    ("variable", "uri"),
    [
        ("MLFLOW_REGISTRY_URI", "sqlite:///{}/mlflow.db"),
        ("MLFLOW_TRACKING_URI", "sqlite:///file:{}/mlflow.db?mode=ro&uri=true"),
    ],
    ids=["registry only", "read-only"],
)
def test_reading_writes_nothing(project, monkeypatch, variable, uri):
    expected_files = read_all_files(project.parent)
    monkeypatch.chdir(project.parent)
    monkeypatch.setenv(variable, uri.format(project))
    assert tempreg.load("m").manifest.until == tempreg.status("m").champion.until == format_month(3)
    assert tempreg.verify("m", retrain=True).ok
    assert read_all_files(project.parent) == expected_files
