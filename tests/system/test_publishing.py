"""Publishing from one real server to another."""

import re

import mlflow
import pytest

import tempreg
from tests.lifecycle.support import generate_stream, list_versions, update_model
from tests.system.servers import tracking_server

pytestmark = pytest.mark.system


def test_a_copy_on_another_server_stands_alone(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    frame = generate_stream()
    update_model(frame, name="origin", size=3)
    expected = tempreg.load("origin").predict(frame)
    with tracking_server(tmp_path) as other:
        login = other.url.replace("://", "://team:hunter2@")
        published = tempreg.publish("origin", to=login, as_name="main.risk.copy")
        revocation = tempreg.revoke("origin", "2023-06", reason="spam")
        assert revocation.published == (f"main.risk.copy version 1 at {other.url}",)
        runs = mlflow.search_runs(experiment_names=["tempreg-origin"]).to_csv()
        assert "hunter2" not in f"{published} {runs} {tempreg.status('origin', everything=True)}"

        monkeypatch.setenv("MLFLOW_TRACKING_URI", other.url)
        assert tempreg.load("main.risk.copy").predict(frame).equals(expected)
        assert tempreg.predict("main.risk.copy", frame, "out.csv").warnings == ()
        assert tempreg.verify("main.risk.copy").ok
        calls = set(re.findall(r"/api/[23].0/mlflow/([\w/-]+)", other.log.read_text()))
        assert "model-versions/create" in calls
        assert [call for call in calls if "search" in call] == []

        assert len(list(tmp_path.glob("artifacts/**/arrays.safetensors"))) == 1
        copy = mlflow.pyfunc.load_model("models:/main.risk.copy@champion")
        assert copy.predict(frame).equals(expected)
        logged = mlflow.get_logged_model(list_versions("main.risk.copy")[0].source.split("/")[1])
        assert "recall/ant" in {metric.key for metric in logged.metrics}
        assert logged.params["head_versions"] == "1..3"
