import pytest

from tests.system.servers import tracking_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with tracking_server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(params=["sqlite", "server"])
def store(request, tmp_path, monkeypatch):
    """Each kind of store in turn: the server, or None for a SQLite file that is yet to be made."""
    monkeypatch.chdir(tmp_path)
    running = request.getfixturevalue("server") if request.param == "server" else None
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", running.url if running else f"sqlite:///{tmp_path}/mlflow.db"
    )
    return running
