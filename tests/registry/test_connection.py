"""Process-wide settings, timeouts and the attribution of errors."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import mlflow
import pytest
from mlflow.store.artifact import http_artifact_repo

import tempreg
from tempreg.registry.mlflow.artifacts import ArtifactDirectory
from tempreg.registry.mlflow.connection import (
    MlflowConnection,
    allow_transfer,
    connect,
    use_temporary_registry,
)
from tempreg.registry.mlflow.runs import start_standalone_run

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
LOGGER = logging.getLogger("mlflow")


def get_process_state():
    return dict(os.environ), LOGGER.level


def test_overlapping_connections_keep_and_restore_settings():
    expected = get_process_state()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(connect())
        second.enter_context(connect())
        first.close()
        assert (os.environ[TIMEOUT], LOGGER.level) == ("15", logging.CRITICAL)
        assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "2"
    assert get_process_state() == expected


def test_longest_active_transfer_sets_timeout():
    with connect(), ExitStack() as large, ExitStack() as small:
        large.enter_context(allow_transfer(10**9))
        small.enter_context(allow_transfer(10**7))
        assert os.environ[TIMEOUT] == "1015"
        large.close()
        assert os.environ[TIMEOUT] == "25"
        small.close()
        assert os.environ[TIMEOUT] == "15"


@pytest.mark.parametrize("timeout", ["3", "15"])
def test_user_settings_are_kept(monkeypatch, timeout):
    monkeypatch.setenv(TIMEOUT, timeout)
    monkeypatch.setattr(LOGGER, "level", LOGGER.level)
    with connect(), allow_transfer(10**9):
        assert os.environ[TIMEOUT] == timeout
        LOGGER.setLevel(logging.ERROR)
    assert (os.environ[TIMEOUT], LOGGER.level) == (timeout, logging.ERROR)


def test_proxied_transfers_get_timeout_for_their_size(tmp_path, monkeypatch):
    repository_type = http_artifact_repo.HttpArtifactRepository
    timeouts = []
    entries = [mlflow.entities.FileInfo("large", False, 10**8)]
    for method in ("log_artifact", "_download_file"):
        monkeypatch.setattr(
            repository_type, method, lambda *_, **__: timeouts.append(os.environ[TIMEOUT])
        )
    monkeypatch.setattr(repository_type, "list_artifacts", lambda _, path: [] if path else entries)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(10**8)
    with connect() as connection:
        artifacts = ArtifactDirectory(
            connection, "http://127.0.0.1/api/2.0/mlflow-artifacts/artifacts/1", None
        )
        artifacts.upload(tmp_path)
        with artifacts.open(["large", "missing"]), artifacts.open():
            assert os.environ[TIMEOUT] == "15"
    assert timeouts == ["115"] * 3


def test_unrelated_os_error_is_not_attributed_to_registry(registry):
    expected_error = pytest.raises(tempreg.TempregError, match=r"I/O error: .*missing\.csv")
    with expected_error as caught, start_standalone_run("backtest", {}) as run:
        Path("missing.csv").read_text()
    assert "registry" not in str(caught.value)
    assert mlflow.get_run(run.id).info.status == "FAILED"


def upload_files(artifacts):
    artifacts.upload(Path.cwd())


def read_manifest(artifacts):
    with artifacts.open() as directory:
        (directory / "manifest.json").read_text()


def create_database(artifacts):
    MlflowConnection(f"sqlite:///{artifacts.location}/mlflow.db").client.search_experiments()


@pytest.mark.parametrize("operation", [upload_files, read_manifest, create_database])
def test_os_error_of_store_is_attributed_to_registry(registry, operation):
    (not_a_directory := registry / "file").touch()
    with pytest.raises(tempreg.TempregError, match="registry at sqlite"), connect() as connection:
        operation(ArtifactDirectory(connection, str(not_a_directory / "artifacts"), None))


def test_temporary_registry_does_not_affect_other_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    expected_uri = str(MlflowConnection())
    expected_state = get_process_state()
    with use_temporary_registry(), ThreadPoolExecutor(1) as pool:
        assert (
            pool.submit(lambda: str(MlflowConnection())).result()
            == expected_uri
            != str(MlflowConnection())
        )
        assert get_process_state() == expected_state
        with start_standalone_run("update", {}) as run:
            run.log_text("text", "summary.txt")
        assert Path.cwd() == tmp_path
    assert list(tmp_path.iterdir()) == []
