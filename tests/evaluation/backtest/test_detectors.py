import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from tempreg.ensemble.metrics import choose_threshold, compute_rates
from tempreg.errors import InputError
from tempreg.evaluation.backtest.selection import RejectionReason, SelectedSetting
from tests.evaluation.backtest.streams import generate_stream, get_only_setting, run_replay

DETECTOR = {"positive": "c", "size": 5, "start": 6}


def test_threshold_meets_target_rate_and_ignores_holdout():
    frame = generate_stream(10, row_count=300)
    _, counts = run_replay(frame, false_positive_rate=0.1, **DETECTOR)
    for model_counts in (get_only_setting(counts), counts.pooled):
        assert (
            0.09
            < model_counts.compute_metric("false_positive_rate", counts.split.validation.blocks)
            <= 0.1
        )
    frame.loc[frame.period >= 8, "y"] += 1
    _, shifted = run_replay(frame, false_positive_rate=0.1, **DETECTOR)
    assert get_only_setting(shifted).threshold == get_only_setting(counts).threshold


@pytest.mark.parametrize("options", [{"coverage": 2, "lag": 1}, {"filter_periods": True}])
def test_certified_curves_match_radii(options):
    threats = ["earliness=2", "periods=1"]
    _, counts = run_replay(generate_stream(8), want=threats, threshold=0.6, **DETECTOR, **options)
    model_counts = get_only_setting(counts)
    blocks = counts.split.all_tests.blocks
    worst_case_scores = counts.label_counts.concatenate_blocks(
        model_counts.worst_case_scores, blocks
    )
    recall = compute_rates(
        worst_case_scores, counts.label_counts.mark_positives(blocks), 0.6
    ).recall
    assert (
        recall
        == model_counts.compute_metric("certified_recall", blocks)
        < model_counts.compute_metric("recall", blocks)
    )


@pytest.mark.parametrize("seed", range(3))
def test_detector_of_random_labels_is_not_recommended(seed):
    frame = generate_stream(10)
    frame["label"] = np.random.default_rng(seed).permutation(frame.label.to_numpy())
    selected = SelectedSetting.from_counts(run_replay(frame, want="periods=0", **DETECTOR)[1])
    assert selected.rejection_reason in (
        RejectionReason.CONSTANT_ON_VALIDATION,
        RejectionReason.CONSTANT_ON_HOLDOUT,
    )


def test_holdout_without_positive_rows_raises():
    with pytest.raises(InputError, match="cannot be evaluated on period 7"):
        run_replay(generate_stream(8).query("period < 7 or label != 'c'"), **DETECTOR)


def test_thresholds_have_few_digits_and_respect_target_rate():
    scores = np.arange(1000) / 997
    is_positive = np.zeros(1000, bool)
    assert choose_threshold(scores, is_positive, 0.05) == 0.952
    assert choose_threshold(np.full(1000, 0.25), is_positive, 0.05) == 0.25
    assert choose_threshold(scores, ~is_positive, 0.05) is None


@pytest.mark.parametrize("encoding", ["scores", "commas", "labels", "flags"])
def test_current_predictions_align_with_rows(tmp_path, encoding):
    frame = generate_stream(8).sample(frac=1, random_state=0)
    scores = (100 * frame.y).round(2)
    flagged = frame.y > 1
    frame["served"] = {
        "scores": scores,
        "commas": scores.astype(str).str.replace(".", ","),
        "labels": flagged.map({True: " C", False: "a"}),
        "flags": flagged.astype(int),
    }[encoding]
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    _, counts = run_replay(path, current_predictions="served", **DETECTOR)
    metrics = dict(counts.current.compute_metrics(counts.split.all_tests))
    is_test_row = frame.period >= 6
    is_positive = (frame.label == "c")[is_test_row]
    if encoding in ("scores", "commas"):
        assert metrics["pr_auc"] == pytest.approx(
            average_precision_score(is_positive, scores[is_test_row])
        )
    else:
        assert (metrics["recall"], metrics["pr_auc"]) == (
            flagged[is_test_row][is_positive].mean(),
            None,
        )


def test_too_many_missing_current_predictions_raise():
    frame = generate_stream(8)
    frame["served"] = frame.label.where(frame.period == 7)
    with pytest.raises(InputError, match="empty in 120 of the 240 test rows"):
        run_replay(frame, current_predictions="served", start=6)
