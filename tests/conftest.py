import gc
import os
import shutil
import sqlite3
from pathlib import Path

import _tempreg
import pytest
import sqlalchemy

# Each collection walks the many objects that importing MLflow and torch makes.
gc.set_threshold(100_000)

# Nothing leaves the machine, and no test touches the user's own store.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    SPARK_LOCAL_IP="127.0.0.1",
)
for variable in ("TRACKING_URI", "REGISTRY_URI", "RUN_ID", "EXPERIMENT_ID", "EXPERIMENT_NAME"):
    os.environ.pop(f"MLFLOW_{variable}", None)


@sqlalchemy.event.listens_for(sqlalchemy.Engine, "connect")
def _disable_sqlite_sync(connection, _):
    """Skip fsync, which matters only after a power failure."""
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous = OFF")


@pytest.fixture(scope="session", autouse=True)
def _isolate_feature_cache(tmp_path_factory):
    os.environ["TEMPREG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes over a second to create its tables, so tests copy them."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("template") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def registry(tmp_path, monkeypatch, empty_database):
    """An empty SQLite store in the current directory, which is where MLflow looks by default."""
    shutil.copy(empty_database, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def real_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real data sets are not beside the checkout")
    return directory


@pytest.fixture(scope="module", params=_tempreg.list_instruction_sets())
def instruction_set(request):
    """Run a test once for each instruction set that this processor has."""
    _tempreg.use_instruction_set(request.param)
    yield request.param
    _tempreg.use_instruction_set(_tempreg.list_instruction_sets()[-1])
