"""The replay against a naive reference: a new ensemble for each setting and period."""

import numpy as np
import pytest

from tempreg.certifier import Certificates
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.pairwise.comparison import compute_window_distances
from tempreg.ensemble import fitting
from tempreg.ensemble.ensemble import Ensemble, Slot
from tempreg.ensemble.fitting import fit_head
from tempreg.errors import InputError
from tempreg.settings.base import TEMPORAL_THREATS
from tempreg.settings.runtime import RuntimeOptions
from tests.evaluation.backtest.streams import generate_stream, get_only_setting, run_replay


def get_only_undefended(counts):
    (model_counts,) = counts.undefended.values()
    return model_counts


def compute_accuracy(model_counts):
    return model_counts.correct.sum() / model_counts.label_counts.by_block.sum()


def certify_naively(dataset, label_counts, setting, is_filtered):
    """Return the certificates and true labels of all test rows, as indices into the labels."""
    recipe = dataset.schema
    heads = {}
    certified = []
    true_labels = []
    for period in label_counts.split.periods:
        ends = (period - setting.lag - setting.size).through(period - setting.lag - 1)
        windows = [[dataset[p] for p in (end - setting.coverage + 1).through(end)] for end in ends]
        for end, window in zip(ends, windows, strict=True):
            if end not in heads:
                heads[end] = fit_head(window, recipe, RuntimeOptions()).head
        joined = [heads[e] and PeriodData.join(w) for e, w in zip(ends, windows, strict=True)]
        distances = (
            compute_window_distances(joined, recipe, RuntimeOptions())
            if is_filtered
            else (None, None)
        )
        slots = [Slot(end, heads[end]) for end in ends]
        ensemble = Ensemble(slots, setting.coverage, setting.lag, recipe.labels, *distances)
        label, *radii = ensemble.certify(dataset[period].features)
        label_indices = np.array([*map(label_counts.labels.index, ensemble.labels), -1])
        certified.append([label_indices[label], *radii])
        true_labels.append(dataset[period].labels.remap_codes(label_counts.labels))
    return Certificates(*np.concatenate(certified, axis=1)), np.concatenate(true_labels)


@pytest.mark.parametrize(
    "options",
    [
        {"coverage": [1, 2], "size": [2, 7], "lag": [0, 2], "start": 1},
        {"size": 6, "labels": ["c", "b", "a", "new"]},
        {"size": [5, 7], "lag": [1, 2], "filter_periods": True, "start": 9},
    ],
)
def test_counts_match_naive_reference(options):
    frame = generate_stream(20).query("period != 6")
    frame.loc[frame.period == 3, "label"] = "a"
    frame.loc[frame.period == 11, "label"] = frame.label.map({"a": "b", "b": "c", "c": "a"})
    frame.loc[(frame.period >= 15) & (frame.x > 2), "label"] = "new"
    dataset, counts = run_replay(frame, want=["earliness=2", "duration=1"], **options)
    all_tests = counts.split.all_tests
    for setting, model_counts in counts.by_setting.items():
        schedule = setting.schedule
        expected, true_labels = certify_naively(
            dataset, counts.label_counts, schedule, "filter_periods" in options
        )
        taus = np.arange(schedule.size + schedule.lag + 1)[:, None]
        for threat in TEMPORAL_THREATS:
            robust = (expected.label == true_labels) & (getattr(expected, threat) >= taus)
            per_class = [
                robust[:, true_labels == label].mean(axis=1) for label in np.unique(true_labels)
            ]
            np.testing.assert_allclose(
                model_counts.compute_robust_fractions(threat, all_tests), robust.mean(axis=1)
            )
            np.testing.assert_allclose(
                model_counts.compute_robust_per_class(threat, all_tests), np.mean(per_class, axis=0)
            )
        is_certified = (
            (expected.label == true_labels) & (expected.earliness >= 2) & (expected.duration >= 1)
        )
        assert model_counts.certified.sum() == is_certified.sum()
    assert is_certified.any()
    for setting, model_counts in counts.undefended.items():
        coverage = setting.schedule.coverage
        correct_counts = [
            count_correct_naively(dataset, p, coverage) for p in counts.label_counts.split.periods
        ]
        assert model_counts.correct_by_period.tolist() == correct_counts


def count_correct_naively(dataset, period, coverage):
    """Count the correct predictions of the newest head that can be fitted before `period`."""
    head = None
    data = dataset[period]
    for end in min(dataset.counts).through(period - 1):
        window = [dataset[p] for p in (end - coverage + 1).through(end)]
        head = fit_head(window, dataset.schema, RuntimeOptions()).head or head
    return np.sum(head.vote(data.features) == data.labels.remap_codes(head.labels))


def test_undefended_model_persists_over_gap_longer_than_vote():
    frame = generate_stream(12).query("period < 3 or period > 9").copy()
    frame.loc[frame.period == 2, "label"] = "a"
    dataset, counts = run_replay(frame, size=2, start=10)
    correct_counts = [
        count_correct_naively(dataset, p, 1) for p in counts.label_counts.split.periods
    ]
    assert get_only_undefended(counts).correct_by_period.tolist() == correct_counts
    assert correct_counts[0] > 90
    assert get_only_setting(counts).correct_by_period[0] == 0


def test_period_is_excluded_from_training():
    frame = generate_stream(8)
    frame["label"] += frame.period.astype(str)
    _, counts = run_replay(frame, size=[1, 3], coverage=[1, 2])
    assert not any(
        t.correct.any()
        for t in [*counts.by_setting.values(), *counts.undefended.values(), counts.pooled]
    )


def test_each_head_is_fitted_once(monkeypatch):
    fitted = []
    fit = fitting.fit_head

    def record_fit(window, **options):
        if options["recipe"].learner == "lda":
            fitted.append(tuple(data.period.ordinal for data in window))
        return fit(window, **options)

    monkeypatch.setattr(fitting, "fit_head", record_fit)
    run_replay(generate_stream(10), coverage=[1, 2], size=[2, 3], lag=[0, 1], start=8)
    assert sorted(fitted) == sorted(w for end in range(4, 9) for w in [(end,), (end - 1, end)])


def test_source_filter_applies_to_vote_and_not_to_baselines():
    frame = generate_stream(4, row_count=1500)
    frame["vendor"] = np.where(frame.index % 5 < 2, "Mallory", frame.index % 5)
    frame.loc[(frame.vendor == "Mallory") & (frame.period < 3), "label"] = "c"
    _, counts = run_replay(frame, source="vendor", size=1, start=3)
    assert (
        compute_accuracy(get_only_setting(counts))
        > max(compute_accuracy(get_only_undefended(counts)), compute_accuracy(counts.pooled)) + 0.05
    )
    assert "Sources left out of the 1 heads: 'Mallory' from 1." in counts.notes


def test_reference_defends_against_malicious_majority():
    frame = generate_stream(3, row_count=1200)
    frame["vendor"] = frame.index % 3
    frame.loc[(frame.vendor > 0) & (frame.period < 2), "label"] = "c"
    _, counts = run_replay(
        frame, generate_stream(1, row_count=400, seed=1), source="vendor", size=1
    )
    assert (
        compute_accuracy(get_only_setting(counts))
        > 0.75
        > 0.5
        > compute_accuracy(get_only_undefended(counts))
    )


def test_since_and_until_match_truncated_input():
    frame = generate_stream(12)
    _, bounded = run_replay(frame, size=5, since=3, until=9)
    _, truncated = run_replay(frame.query("3 <= period <= 9"), size=5)
    assert [p.ordinal for p in bounded.label_counts.split.periods] == [7, 8, 9]
    assert np.array_equal(
        get_only_setting(bounded).radius_counts, get_only_setting(truncated).radius_counts
    )


def test_distant_period_adds_no_intermediate_periods():
    frame = generate_stream(6)
    frame.loc[0, "period"] = -(10**9)
    frame.loc[1, "period"] = 10**9
    _, counts = run_replay(frame, size=3, filter_periods=True)
    assert (
        get_only_setting(counts).correct_by_period[-1]
        == 0
        < get_only_setting(counts).correct_by_period[-2]
    )


def test_abstentions_are_noted_and_all_abstaining_raises():
    frame = generate_stream(4)
    frame.loc[frame.period == 1, "label"] = "a"
    assert run_replay(frame, size=2)[1].notes[1:] == ["1 of 3 heads abstain: only one label."]
    assert "before the first rows, in 0" in run_replay(frame, size=3)[1].notes[1]
    with pytest.raises(InputError, match=r"Every head abstains \(fewer than 1,000 rows\)"):
        run_replay(frame, min_rows=1000)
