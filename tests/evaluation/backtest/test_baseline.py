import numpy as np
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.ensemble.baseline import PooledBaseline
from tempreg.ensemble.builder import MemoryHeadStore
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.evaluation.backtest.streams import COLUMNS, generate_stream


def create_baseline(frame, embedded=True, **options):
    if embedded:
        frame = frame.assign(vector=list(frame[["x", "y"]].to_numpy()))
        options["features"] = "vector"
    dataset = read_dataset(frame, Recipe.from_options(COLUMNS | options))
    rows = {str(period): dataset[period] for period in dataset.counts}
    baseline = PooledBaseline(MemoryHeadStore(rows.get, dataset.schema, RuntimeOptions()))
    return baseline, list(dataset.counts), dataset


def compute_accuracy(model, data):
    return np.mean(model.certify(data.features).label == model.encode_labels(data.labels))


def test_tabular_baseline_uses_trees_for_any_learner():
    frame = generate_stream(3, row_count=300)
    frame["label"] = (np.sin(2 * frame.x) > 0).astype(int)
    baseline, periods, dataset = create_baseline(frame, embedded=False, learner="lda", balance=True)
    assert (
        compute_accuracy(
            baseline.build_ensemble(str, periods, None, periods[1]), dataset[periods[2]]
        )
        > 0.9
    )
    assert baseline.describe(None) == "boosted trees on all earlier periods"


@pytest.mark.parametrize("options", [{}, {"positive": "c"}])
def test_span_is_short_under_drift_and_ignores_later_rows(options):
    frame = generate_stream(14)
    angle = frame.period * 0.7
    frame = frame.assign(
        x=frame.x * np.cos(angle) - frame.y * np.sin(angle),
        y=frame.x * np.sin(angle) + frame.y * np.cos(angle),
    )
    baseline, periods, _ = create_baseline(frame, **options)
    assert baseline.choose_span(str, periods, periods[9]) == 1
    assert max(window.end for window in baseline.store.fits) == periods[8]
    assert baseline.describe(1) == "logistic regression on the last period"


def test_last_model_is_kept_over_gaps_and_unusable_periods():
    frame = generate_stream(9).query("period < 3 or period > 6").copy()
    frame.loc[frame.period == 2, "label"] = "a"
    baseline, periods, dataset = create_baseline(frame)
    first, second = baseline.replay_periods(str, periods, 1, periods[-2:])
    assert first.heads == baseline.build_ensemble(str, periods, 1, periods[1]).heads != second.heads
    assert compute_accuracy(first, dataset[periods[-2]]) > 0.7


def test_long_span_refits_less_often_and_excludes_test_period():
    baseline, periods, _ = create_baseline(generate_stream(24, row_count=30))
    models = baseline.replay_periods(str, periods, None, periods[14:])
    ends = {fit.head: window.end.ordinal for window, fit in baseline.store.fits.items()}
    assert [ends[model.heads[0]] for model in models] == [13, 14, 14, 16, 16, 18, 18, 20, 20, 22]
