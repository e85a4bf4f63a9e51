"""Custom scikit-learn classifiers as the heads of a registered model."""

import sys
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import tempreg
from tempreg import skops_files
from tests.lifecycle.support import (
    FEATURES,
    NUMERIC,
    NUMERIC_FLAGS,
    count_versions,
    format_month,
    generate_stream,
    get_weight_digests,
    mark_months,
    run_cli,
    update_model,
)

ROWS = generate_stream(7, row_count=60).assign(
    shade=lambda rows: rows.kind.str[0].where(rows.index % 3 > 0)
)
QUERIES = ROWS[mark_months(ROWS, 7)]
MODULE = """
from sklearn.linear_model import LogisticRegression

class Mine(LogisticRegression):
    pass

def make():
    return Mine()
"""


def create_pipeline():
    encode = (
        OneHotEncoder(handle_unknown="ignore"),
        make_column_selector(dtype_include="category"),
    )
    columns = make_column_transformer((StandardScaler(), FEATURES), encode)
    return make_pipeline(columns, RandomForestClassifier(5))


def test_pipeline_supports_update_verify_revoke_forget_and_serving(registry):
    options = {"features": [*FEATURES, "shade"], "id": "key", "size": 3}
    assert update_model(ROWS, until=5, learner=create_pipeline(), **options).ok
    assert update_model(ROWS, until=5, learner=create_pipeline(), **options).trained == ()
    before = get_weight_digests()
    assert tempreg.update("m", ROWS, until=format_month(6)).trained == (format_month(6),)
    assert tempreg.verify("m", retrain=True).ok
    predictions = tempreg.load("m").predict(QUERIES)
    assert (predictions.prediction == QUERIES.kind).mean() > 0.85
    served = mlflow.pyfunc.load_model("models:/m@champion").predict(QUERIES[options["features"]])
    assert np.array_equal(served, predictions)

    assert tempreg.forget("m", ["s0-m5-r0"], confirm=True).ok
    assert get_weight_digests()[format_month(4)] == before[format_month(4)]
    assert get_weight_digests()[format_month(5)] != before[format_month(5)]
    assert tempreg.revoke("m", format_month(4), reason="spam").challenger.live == 2
    assert tempreg.status("m").settings["learner"] == "Pipeline"
    with pytest.raises(tempreg.InputError, match="contradicts the stored recipe"):
        tempreg.update("m", ROWS, until=format_month(6), learner=LogisticRegression())


def test_detector_accepts_boosted_trees_with_categories(registry):
    trees = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=3)
    update_model(ROWS, size=3, features=[*FEATURES, "shade"], learner=trees, positive="bee")
    predictions = tempreg.load("m").predict(QUERIES)
    assert ((predictions.prediction == "bee") == (QUERIES.kind == "bee")).mean() > 0.85


@pytest.mark.parametrize("options", [{}, {"positive": "bee"}])
def test_row_on_which_estimator_raises_gets_no_vote(registry, caplog, options):
    rows = ROWS.copy()
    rows.loc[QUERIES.index[[3, 40]], FEATURES[0]] = np.nan  # The gate scores this period.
    assert update_model(rows, until=7, size=4, learner=LogisticRegression(), **options).ok
    assert "raised ValueError on 2 rows" in caplog.text
    caplog.clear()
    assert tempreg.verify("m").ok
    model = mlflow.pyfunc.load_model("models:/m@champion")
    assert "raised" not in caplog.text

    predictions, expected = (
        model.predict(table.loc[QUERIES.index, FEATURES]) for table in (rows, ROWS)
    )
    is_unanswered = predictions.prediction.isna()
    assert np.flatnonzero(is_unanswered).tolist() == [3, 40]
    assert not predictions.certified_periods[is_unanswered].any()
    pd.testing.assert_frame_equal(
        predictions[~is_unanswered], expected[~is_unanswered], check_dtype=False
    )
    assert tempreg.predict("m", rows.loc[QUERIES.index], "out.parquet").unanswered == 2


def test_head_abstains_only_on_rows_with_unseen_category(registry):
    rows = ROWS.assign(shade=np.where(ROWS.index % 2, "dark", "light"))
    queries = rows[mark_months(rows, 7)]
    rows.loc[mark_months(rows, 6), "shade"] = "dark"
    strict = create_pipeline().set_params(columntransformer__onehotencoder__handle_unknown="error")
    update_model(rows, until=6, size=3, features=[*FEATURES, "shade"], learner=strict)
    votes = tempreg.load("m").compute_votes(queries)
    assert (votes[:, :2] >= 0).all()
    assert ((votes[:, 2] < 0) == (queries.shade == "light")).all()


def test_only_allowed_types_are_imported(registry, monkeypatch, capsys):
    (registry / "my_heads.py").write_text(MODULE)
    monkeypatch.syspath_prepend(registry)
    ROWS.to_csv("rows.csv", index=False)
    flags = NUMERIC_FLAGS.replace("--learner lda", "")
    command_line = f"update m --data rows.csv {flags} --size 2 --until 2023-05"
    code, _, error = run_cli(capsys, f"{command_line} --learner my_heads:make")
    assert (code, count_versions()) == (2, [0, 0, 0, 0])
    assert "--allow-types my_heads.Mine" in error
    assert run_cli(capsys, f"{command_line} --learner my_heads:make --allow-types my_heads")[0] == 0

    del sys.modules["my_heads"]
    assert tempreg.status("m").champion
    with pytest.raises(tempreg.InputError, match=r"my_heads\.Mine"):
        tempreg.load("m", allow_types="my_head").predict(QUERIES)
    assert "my_heads" not in sys.modules
    monkeypatch.setenv("TEMPREG_ALLOW_TYPES", "my_heads.Mine")
    assert len(tempreg.load("m").predict(QUERIES)) == len(QUERIES)

    monkeypatch.setattr(skops_files, "_get_installed_version", lambda _: "0.1.0")
    with pytest.raises(tempreg.InputError, match=r"scikit-learn .*, and 0\.1\.0 is installed"):
        tempreg.load("m").predict(QUERIES)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": "forest"}, "give one of lda"),
        ({"learner": "no_such_module:make"}, "on PYTHONPATH"),
        ({"learner": "builtins:dict"}, "needs a scikit-learn classifier"),
        ({"learner": make_pipeline(FunctionTransformer(lambda X: X), LinearSVC())}, "no lambdas"),
        ({"learner": LinearSVC(), "positive": "ant"}, "predict_proba"),
    ],
)
def test_invalid_learner_is_rejected_before_any_write(registry, options, message):
    with pytest.raises(tempreg.InputError, match=message):
        update_model(ROWS, **options)
    assert count_versions() == [0, 0, 0, 0]


class TensorClassifier(LogisticRegression):
    """Holds a tensor once it has more than 100 rows."""

    def fit(self, X, y):
        self.table_ = torch.zeros(1) if len(X) > 100 else None
        return super().fit(X, y)


def generate_with_large_period(number):
    large_rows = generate_stream(7, row_count=150, seed=1)
    return pd.concat(
        [ROWS[~mark_months(ROWS, number)], large_rows[mark_months(large_rows, number)]]
    )


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (TensorClassifier(), r"TensorClassifier holds torch tensors.*estimators?\.md\.$"),
        (LogisticRegression(C=-1), "raised InvalidParameterError: The 'C' parameter"),
        (LinearRegression(), "Give a classifier"),
    ],
)
def test_estimator_that_makes_no_head_is_refused_before_any_write(registry, learner, message):
    with pytest.raises(tempreg.InputError, match=message):
        update_model(
            generate_stream(2, row_count=150),
            until=2,
            size=2,
            learner=learner,
            allow_types=__name__,
        )
    assert count_versions() == [0, 0, 0, 0]


def test_unstorable_period_abstains_and_blocks_no_update(registry):
    rows = generate_with_large_period(3)
    assert update_model(rows, until=3, size=3, learner=TensorClassifier(), allow_types=__name__).ok
    assert tempreg.update("m", rows, until=format_month(4), allow_types=__name__).ok
    predictor = tempreg.load("m", allow_types=__name__)
    assert "holds torch tensors" in predictor.manifest.slots[1].reason
    assert (predictor.compute_votes(QUERIES) >= 0).all(axis=0).tolist() == [True, False, True]


@pytest.mark.system
def test_period_that_builds_kd_tree_updates_and_verifies(registry):
    rows = generate_with_large_period(3)
    update_model(rows, until=2, size=2, learner=KNeighborsClassifier(51))
    assert tempreg.update("m", rows, until=format_month(3)).deployment.live == 2
    assert tempreg.verify("m", retrain=True).ok


@pytest.mark.system
def test_rebuild_checks_explicit_options_and_estimator_but_not_stored_options(registry):
    update_model(ROWS, until=2, size=1, shrinkage=0.5, promote=False)
    version_counts = count_versions()
    with pytest.raises(tempreg.InputError, match=r"--regularization .* logistic, .* is lda\."):
        tempreg.rebuild("m", regularization=2)
    with pytest.raises(tempreg.InputError, match="makes no head of any period"):
        tempreg.rebuild("m", learner=LogisticRegression(C=-1))
    assert count_versions() == version_counts
    assert tempreg.rebuild("m", learner="logistic", regularization=2).ok
    assert tempreg.update("m", ROWS, until=format_month(3), regularization=2, promote=False).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": "trees", "shrinkage": 0.5}, "--shrinkage .* lda, and the learner is trees"),
        ({"learner": "lda", "regularization": 5}, "--regularization .* the learner is lda"),
        ({"learner": None, "regularization": 5}, "the learner is lda or trees"),
        ({"learner": LinearSVC(), "balance": False}, "--balance .* the learner is LinearSVC"),
    ],
)
def test_option_of_another_learner_is_refused_by_every_command(registry, options, message):
    arguments = NUMERIC | options
    classifier = tempreg.TemporalAggregationClassifier(options=options)
    for command in (
        partial(tempreg.update, "m", ROWS, **arguments),
        partial(tempreg.train, "m", ROWS, **arguments),
        partial(tempreg.backtest, ROWS, **arguments),
        partial(tempreg.attack, ROWS, **arguments),
        partial(classifier.fit, ROWS[FEATURES], ROWS.kind),
    ):
        with pytest.raises(tempreg.InputError, match=message):
            command()
