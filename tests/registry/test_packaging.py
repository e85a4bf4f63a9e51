"""A deployment's metadata and files, as MLflow's tools and UI use them."""

import json
import logging

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import tempreg
from tests.lifecycle.support import (
    FEATURES,
    generate_stream,
    get_artifact_directory,
    list_versions,
    update_model,
)

FRAME = generate_stream(7)
URI = "models:/m@champion"


def test_deployment_has_metrics_params_and_description(registry):
    frame = FRAME.assign(kind=FRAME.kind.replace("cat", "../c@t"))
    validation_rows = frame.tail(90)
    update_model(frame, size=3, validation=validation_rows)
    (version,) = list_versions("m")
    logged_model = MlflowClient().get_logged_model(version.source.removeprefix("models:/"))
    metrics = {metric.key: metric.value for metric in logged_model.metrics}
    predictions = tempreg.load("m").predict(validation_rows)
    is_correct = predictions.prediction == validation_rows.kind
    is_certified = predictions.certified_periods > 0
    assert metrics["accuracy"] == is_correct.mean()
    assert metrics["share_certified_periods"] == is_certified.mean()
    assert metrics["recall/bee"] == is_correct[validation_rows.kind == "bee"].mean()
    assert metrics["precision/ant"] == is_correct[predictions.prediction == "ant"].mean()
    assert (
        metrics["certified_recall/___c_t.0"]
        == (is_correct & is_certified)[validation_rows.kind == "../c@t"].mean()
    )
    assert {"size": "3", "features": "x1,x2,x3", "head_versions": "1..3"}.items() <= (
        logged_model.params.items()
    )
    assert json.loads(logged_model.tags["mlflow.modelVersions"]) == [{"name": "m", "version": 1}]
    assert version.description.startswith("Predicts `kind` from `x1`, `x2`, `x3`.")
    assert "vote of 3 small models (heads), trained on 2023-04 to 2023-06" in version.description
    assert mlflow.get_run(version.run_id).info.run_name == "m update 2023-06"


def test_pyfunc_accepts_input_example_integers_and_model_config(registry, caplog, monkeypatch):
    update_model(FRAME, size=3)
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    model = mlflow.pyfunc.load_model(URI, model_config={"threads": 1, "precision": "full"})
    assert "mismatch" not in caplog.text
    predictor = model.get_raw_model()
    assert (predictor.ensemble.runtime.threads, predictor.ensemble.runtime.precision) == (1, "full")
    assert model.input_example.to_dict("records") == [dict.fromkeys(FEATURES, 0.0)]
    assert model.predict(model.input_example).equals(predictor.predict([[0, 0, 0]]))
    for rows in (
        FRAME[::-1],
        FRAME[FEATURES].astype(np.int64),
        FRAME[:1].assign(tags=[["a", "b"]]),
    ):
        assert model.predict(rows).equals(predictor.predict(rows))
    with pytest.raises(MlflowException, match="has no column 'x2'"):
        model.predict(FRAME[["x1"]])
    with pytest.raises(tempreg.InputError, match="--device"):
        mlflow.pyfunc.load_model(URI, model_config={"device": "tpu"})


def test_pyfunc_matches_predictor_for_detector_with_source_groups(registry):
    update_model(FRAME, size=3, positive="ant", source="vendor", source_groups=["v0", "v1", "v2"])
    assert "3 groups of sources" in list_versions("m")[0].description
    assert "Detects rows whose `kind` is `ant`" in list_versions("m")[0].description
    model = mlflow.pyfunc.load_model(URI)
    rows = FRAME[FEATURES]
    predictor = model.get_raw_model()
    assert list(model.predict(rows)) == model.metadata.get_output_schema().input_names()
    for params in ({}, {"threshold": 0.1, "score_bounds": "duration=1"}, {"min_sources": 1}):
        assert model.predict(rows, params).equals(predictor.predict(rows, **params))

    predictor.compute_outputs = lambda table: predictor.ensemble.create_abstentions(len(table))
    abstained_rows = model.predict(rows[:1], {"score_bounds": "periods=1"}).to_dict("records")
    assert json.loads(json.dumps(abstained_rows, allow_nan=False))[0]["score"] is None


def test_evaluate_scores_the_prediction_column(registry):
    update_model(FRAME, size=3)
    rows = FRAME.tail(90)[[*FEATURES, "kind"]]
    scored = rows.join(tempreg.load("m").predict(rows))
    with mlflow.start_run():
        result = mlflow.models.evaluate(
            data=scored, predictions="prediction", targets="kind", model_type="classifier"
        )
    assert result.metrics["accuracy_score"] == (scored.prediction == scored.kind).mean()


def test_sklearn_flavor_stores_both_estimators_with_cloudpickle(tmp_path):
    rows = FRAME[FEATURES]
    for estimator in (
        tempreg.TemporalAggregationClassifier(size=3).fit(rows, FRAME.kind, time=FRAME.date),
        tempreg.TrustedSourcesClassifier().fit(rows, FRAME.kind, sources=FRAME.vendor),
    ):
        path = str(tmp_path / type(estimator).__name__)
        options = {"serialization_format": "cloudpickle", "pip_requirements": []}
        mlflow.sklearn.save_model(estimator, path, **options)
        assert (mlflow.pyfunc.load_model(path).predict(rows) == estimator.predict(rows)).all()


def test_requirements_pin_wheel_by_content_digest(registry):
    update_model(FRAME, size=3)
    directory = get_artifact_directory("m", 1)
    requirements = (directory / "requirements.txt").read_text().split()
    (line,) = [line for line in requirements if "tempreg" in line]
    (wheel,) = directory.glob("wheels/*.whl")
    version = wheel.name.split("-")[1]
    assert "+g" in version
    assert line == f"--requirement=wheels/tempreg-{version}.txt"


def test_input_example_has_valid_value_for_each_feature_type(registry):
    frame = generate_stream(2)
    frame["vector"] = list(frame[FEATURES].to_numpy())
    update_model(frame, 2, size=2, features=["x1", "vector", "vendor"])
    model = mlflow.pyfunc.load_model("models:/m@champion")
    (row,) = model.input_example.to_dict("records")
    assert row == {"x1": 0, "vector": [0, 0, 0], "vendor": "category"}
    assert len(model.predict(model.input_example)) == 1
