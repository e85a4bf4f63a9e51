"""A detector of one rare label, from the first update to its certified scores."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import tempreg
from tempreg.ensemble.metrics import compute_pr_auc, compute_roc_placements
from tests.lifecycle.support import (
    FEATURES,
    format_month,
    generate_stream,
    get_weight_digests,
    mark_months,
    run_cli,
    update_model,
)

ROWS = generate_stream(8, row_count=300)
IMBALANCED_ROWS = ROWS.assign(kind=np.where(ROWS.x1 + ROWS.index % 7 / 2 > 5.3, "Fraud", "ok"))
QUERIES = IMBALANCED_ROWS[mark_months(IMBALANCED_ROWS, 8)]


def test_scores_rank_positive_label_and_threshold_is_overridable(registry, capsys):
    summary = str(update_model(IMBALANCED_ROWS, positive="Fraud"))
    assert all(word in summary for word in ("PR-AUC", "certified against", "false-positive rate"))
    model = tempreg.load("m")
    predictions = model.predict(QUERIES)
    assert predictions.score.nunique() > 250
    assert roc_auc_score(QUERIES.kind == "Fraud", predictions.score) > 0.95
    assert (
        predictions.prediction.tolist() == np.where(predictions.score > 0.5, "Fraud", "ok").tolist()
    )

    strict = model.predict(QUERIES, threshold=0.9, score_bounds="duration=2")
    assert strict.score.equals(predictions.score)
    assert (strict.prediction == "Fraud").equals(predictions.score > 0.9)
    is_certified = (strict.score_low > 0.9) | (strict.score_high <= 0.9)
    assert is_certified.equals(strict.certified_duration >= 2)
    served = mlflow.pyfunc.load_model("models:/m@champion")
    params = {"threshold": 0.9, "score_bounds": "duration=2"}
    pd.testing.assert_frame_equal(served.predict(QUERIES[FEATURES], params), strict)
    QUERIES.to_csv("new.csv", index=False)
    _, out, _ = run_cli(capsys, "predict m --data new.csv --output out.csv --threshold 0.9")
    assert f"It flags {(predictions.score > 0.9).sum()} " in out

    before = get_weight_digests()
    result = tempreg.update("m", IMBALANCED_ROWS, until=format_month(6), threshold=0.1)
    assert (result.ok, result.trained, get_weight_digests()) == (True, (), before)
    assert (tempreg.load("m").predict(QUERIES).prediction == "Fraud").equals(
        predictions.score > 0.1
    )
    assert tempreg.verify("m", retrain=True).ok

    estimator = tempreg.TemporalAggregationClassifier(
        size=5, until=format_month(6), positive="Fraud", learner="lda"
    )
    estimator.fit(IMBALANCED_ROWS[FEATURES], IMBALANCED_ROWS.kind, time=IMBALANCED_ROWS.date)
    assert np.array_equal(estimator.certify(QUERIES[FEATURES]), predictions)
    assert np.array_equal(estimator.predict_proba(QUERIES[FEATURES])[:, 0], predictions.score)


@pytest.mark.parametrize("learner", ["lda", "logistic"])
def test_head_score_is_independent_of_other_heads_and_rows(learner):
    def compute_scores(rows, queries):
        options = {"size": 5, "until": format_month(6), "positive": "Fraud", "learner": learner}
        model = tempreg.TemporalAggregationClassifier(**options)
        model.fit(rows[FEATURES], rows.kind, time=rows.date)
        return model._compute_outputs(queries[FEATURES])

    deleted = compute_scores(IMBALANCED_ROWS[~mark_months(IMBALANCED_ROWS, 6)], QUERIES[7:8])
    assert np.array_equal(deleted[0, :4], compute_scores(IMBALANCED_ROWS, QUERIES)[7, :4])
    assert np.isnan(deleted[0, 4])


def test_negative_label_is_inferred_by_vote_or_declared(registry):
    numbered = ROWS.assign(kind=ROWS.kind.map({"ant": 0, "bee": 1, "cat": 2}))
    update_model(numbered, size=3, positive=2, name="rest")
    assert set(tempreg.load("rest").predict(QUERIES).prediction) == {"2", "not 2"}
    update_model(numbered.query("kind > 0"), size=3, positive=2, name="two")
    assert set(tempreg.load("two").predict(QUERIES).prediction) == {1, 2}
    result = update_model(
        pd.concat([IMBALANCED_ROWS, ROWS[mark_months(ROWS, 6)]]), positive="fraud", name="disputed"
    )
    assert "disagree on the negative label" in str(result)
    assert tempreg.load("disputed").labels[0] != "not fraud"
    tempreg.update("disputed", IMBALANCED_ROWS, negative="fine", until=result.deployment.period_end)
    assert tempreg.load("disputed").labels == ["fine", "fraud"]
    with pytest.raises(tempreg.InputError, match="Did you mean 'Fraud'"):
        update_model(IMBALANCED_ROWS, positive="Frauds")


def test_gate_has_threshold_for_each_detector_metric(registry):
    gate_options = {
        "min_pr_auc": 0.99,
        "min_recall": 1,
        "max_false_positive_rate": 0.001,
        "min_certified_recall": "periods=3:0.1",
    }
    violations = update_model(
        IMBALANCED_ROWS, positive="Fraud", threshold=0.8, **gate_options
    ).gate.decision.objections
    for name in ("PR-AUC is", "recall of the", "false-positive rate is", "certified recall at"):
        assert sum(name in violation for violation in violations) == 1


def test_gate_refuses_detector_with_inverted_ranking(registry):
    update_model(IMBALANCED_ROWS, positive="Fraud", size=1)
    inverted = IMBALANCED_ROWS.assign(x1=-IMBALANCED_ROWS.x1)
    assert (
        "ROC-AUC"
        in tempreg.update("m", inverted, until=format_month(7)).gate.decision.objections[0]
    )


def test_classifier_on_rare_label_suggests_detector(registry):
    noise = ROWS.assign(kind=np.where(ROWS.index % 20, "ok", "fraud"))
    assert "--positive LABEL" in str(update_model(noise, size=3))
    with pytest.raises(tempreg.InputError, match="--threshold is for a detector"):
        tempreg.load("m").predict(QUERIES, threshold=0.2)
    for option in ({"threshold": 0.2}, {"min_pr_auc": 0.5}):
        with pytest.raises(tempreg.InputError, match="--positive"):
            tempreg.update("m", noise, until=format_month(6), **option)


def test_pr_auc_and_roc_auc_match_sklearn_with_ties():
    rng = np.random.default_rng(0)
    scores = rng.integers(9, size=500) / 8
    is_positive = rng.random(500) < scores / 3
    assert compute_pr_auc(scores, is_positive) == pytest.approx(
        average_precision_score(is_positive, scores)
    )
    assert compute_roc_placements(scores, is_positive).mean() == pytest.approx(
        roc_auc_score(is_positive, scores)
    )
