import numpy as np
import pytest

from tempreg.data.period import Period
from tempreg.ensemble.schedule import Schedule
from tempreg.evaluation.backtest.metrics import BacktestCounts, LabelCounts, ModelCounts
from tempreg.evaluation.backtest.plan import PeriodSplit, Setting
from tempreg.evaluation.backtest.result import Recommendation
from tempreg.evaluation.backtest.selection import (
    RejectionReason,
    SelectedSetting,
    format_decision,
    format_options,
    generate_hints,
)
from tempreg.settings.evaluation import BacktestGrid
from tempreg.settings.recipe import Recipe


def select_setting(*votes, rows=(600, 400), metric=None):
    """Select among `votes`: pairs of correct and certified row counts, by block and label."""
    periods = Period.parse("2024-01", "month").through(Period.parse("2024-03", "month"))
    true_labels = [np.repeat([0, 1], rows)] * 2
    label_counts = LabelCounts(
        periods, ["a", "b"], ["A", "B b"], np.tile(rows, (3, 1)), true_labels
    )
    by_setting = {}
    for size, (correct, certified) in enumerate(votes, start=1):
        setting = Setting(Schedule(1, size), "lda", None, Recipe(learner="lda"), False)
        model_counts = by_setting[setting] = ModelCounts(label_counts)
        model_counts.correct[:] = correct
        model_counts.certified[:] = certified
    (pooled := ModelCounts(label_counts)).correct[:] = rows
    undefended = {setting.undefended_setting: pooled}
    threat = {"duration": 2}
    counts = BacktestCounts(
        label_counts, by_setting, undefended, pooled, "x", 1, None, threat, None, []
    )
    return SelectedSetting.from_counts(counts, metric)


def test_selects_on_validation_and_reports_on_holdout():
    selected = select_setting(
        ([550, 350], [[50, 50], [550, 350]]), ([550, 350], [[100, 100], [200, 150]])
    )
    recommendation = Recommendation.from_selection(selected, "")
    assert (recommendation.size, recommendation.chosen_on) == (2, "2024-02..2024-02")
    assert (recommendation.certified_accuracy, recommendation.accuracy) == (0.35, 0.9)
    assert (recommendation.biggest_class_accuracy, recommendation.pooled_accuracy) == (0.6, 1)
    cost, protection, _ = format_decision(selected)
    assert cost.startswith("On 2024-03")
    assert "a cost of 10.0 points" in cost
    assert "35.0% of rows whatever an attacker writes into any 2 months in a row" in protection


@pytest.mark.parametrize(
    ("correct", "certified", "reason"),
    [
        ([550, 350], [[0, 0], [500, 300]], RejectionReason.UNCERTIFIED),
        ([600, 10], [600, 0], RejectionReason.CONSTANT_ON_VALIDATION),
        ([[550, 350], [600, 0]], [500, 0], RejectionReason.CONSTANT_ON_HOLDOUT),
    ],
)
def test_rejects_uncertified_and_constant_settings(correct, certified, reason):
    selected = select_setting((correct, certified))
    assert selected.rejection_reason is reason
    assert "To deploy" not in format_decision(selected)[2]


def test_useful_setting_outranks_constant_one_with_larger_radii():
    selected = select_setting(([600, 0], [600, 0]), ([550, 350], [200, 100]))
    assert (selected.setting.schedule.size, selected.rejection_reason) == (2, None)


@pytest.mark.parametrize("metric", [None, "accuracy"])
def test_low_recall_on_rare_label_is_rejected_and_suggests_positive(metric):
    selected = select_setting(([9400, 3], [9400, 0]), rows=(9400, 600), metric=metric)
    assert (selected.metric, selected.rejection_reason) == (
        metric or "per_class",
        RejectionReason.CONSTANT_ON_VALIDATION,
    )
    assert "--positive 'B b'" in format_decision(selected)[2]
    assert "--positive 'B b'" in next(generate_hints(selected))


def test_interval_coverage_with_correlated_rows():
    split = PeriodSplit(Period("index", 0).through(Period("index", 39)))
    assert [len(span.periods) for span in (split.validation, split.holdout)] == [20, 20]
    is_covered = []
    for values in np.random.default_rng(0).normal(size=(200, 40)):

        def compute_mean(blocks, values=values):
            return values[np.isin(split.period_blocks, blocks)].mean()

        is_covered.append(
            abs(compute_mean(split.holdout.blocks)) <= split.estimate_margin(compute_mean)
        )
    assert 0.91 < np.mean(is_covered) < 0.99
    assert PeriodSplit(split.periods[:4]).estimate_margin(compute_mean) is None


def test_format_options_quotes_shell_arguments():
    options = {"label": "$(reboot)", "labels": ("-1", "a,b"), "balance": False, "source": None}
    assert format_options(options) == """--label '$(reboot)' '--labels=-1,"a,b"' --no-balance"""
    assert format_options({"features_except": ()}) == "--features-except ''"
    assert format_options({"query": "select $$hunter2$$"}) == "--query @query.sql"


def test_duplicate_threat_takes_larger_radius():
    grid = BacktestGrid(want=["Duration = 3", "earliness=10", "earliness=9"])
    assert grid.required_radii == {"earliness": 10, "duration": 3}
