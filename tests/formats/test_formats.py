"""A registry of every stored format verifies, predicts the same and updates."""

import json
import zipfile
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.registry.event_log import Event
from tempreg.registry.records.base import FORMAT_VERSION


def restore_registry(format_version):
    zipfile.ZipFile(Path(__file__).with_name(f"format-{format_version}.zip")).extractall()
    client = MlflowClient()
    for name, model in json.loads(Path("models.json").read_text()).items():
        client.create_registered_model(name)
        for version in map(str, range(1, max(map(int, model["tags"])) + 1)):
            source = str(Path(name, version).absolute())
            client.create_model_version(name, source, tags=model["tags"].get(version))
            if version not in model["tags"]:
                client.delete_model_version(name, version)
        for alias, version in model["aliases"].items():
            client.set_registered_model_alias(name, alias, version)


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_stored_registry_verifies_predicts_and_updates(registry, format_version):
    restore_registry(format_version)
    names = [file.name.removesuffix("-expected.csv") for file in Path().glob("*-expected.csv")]
    assert {"table", "text"} <= set(names)
    for name in names:
        assert tempreg.verify(name).faults == ()
        assert tempreg.status(name).champion.until == "2023-05"
        tempreg.predict(name, f"{name}.csv", "out.csv", precision="full")
        actual, expected = (pd.read_csv(file) for file in ("out.csv", f"{name}-expected.csv"))
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-12)  # Only scores are floats.
        model = mlflow.pyfunc.load_model(f"models:/{name}@champion")
        assert len(model.predict(pd.read_csv(f"{name}.csv").head(3))) == 3

        result = tempreg.update(name, f"{name}.csv", until="2023-06", promote=False)
        assert (result.trained, result.intake.differences) == (("2023-06",), {})
        assert result.intake.went_missing == 0


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    else:
        assert actual == expected


@pytest.mark.parametrize("format_version", range(2, FORMAT_VERSION + 1))
def test_events_are_written_with_their_stored_keys(tmp_path, format_version):
    zipfile.ZipFile(Path(__file__).with_name(f"format-{format_version}.zip")).extractall(tmp_path)
    paths = list(tmp_path.glob("*_log/*/event.json"))
    assert paths
    for path in paths:
        expected = json.loads(path.read_text())["content"]
        Event.read(path).write(path)
        assert_contains(json.loads(path.read_text())["content"], expected)
