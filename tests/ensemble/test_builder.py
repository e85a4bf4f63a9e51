"""`update`, `backtest`, `attack` and the estimator build identical ensembles from the same rows."""

from typing import get_args

import numpy as np
import pytest

import tempreg
from tempreg.data.conversion import read_features
from tempreg.ensemble.builder import build_ensemble
from tempreg.evaluation.attack import retrainer
from tempreg.evaluation.backtest import replay
from tempreg.settings.learner import LearnerName
from tests.lifecycle.support import (
    FEATURES,
    NUMERIC,
    format_month,
    generate_stream,
    mark_months,
    shift_labels,
)

LEARNERS = get_args(LearnerName)
CLEAN = generate_stream(9, row_count=480).assign(vendor=lambda rows: rows.index % 4)
ROWS = shift_labels(CLEAN, (CLEAN.vendor == 3) | mark_months(CLEAN, 2, 3))
QUERIES = ROWS[mark_months(ROWS, 9)][FEATURES]


def capture_filtered_ensemble(monkeypatch, module, command):
    """Run a command, and return the first filtered vote that it builds for the last month."""
    ensembles = []

    def spy(*arguments, **options):
        ensembles.append(build_ensemble(*arguments, **options))
        return ensembles[-1]

    monkeypatch.setattr(module, "build_ensemble", spy)
    command()
    return next(ensemble for ensemble in ensembles if ensemble.distances is not None)


@pytest.mark.parametrize("learner", LEARNERS)
def test_every_interface_gives_the_same_votes_and_certificates(registry, monkeypatch, learner):
    ensemble_options = {
        "learner": learner,
        "size": 5,
        "coverage": 2,
        "lag": 1,
        "filter_periods": True,
    }
    options = NUMERIC | ensemble_options | {"source": "vendor"}
    tempreg.update("m", ROWS, **options, until=format_month(8))
    served = tempreg.load("m")
    assert any(slot.dropped for slot in served.manifest.slots)
    assert 0 < len(served.ensemble.voting_columns) < 5

    estimator = tempreg.TemporalAggregationClassifier(**ensemble_options, until=format_month(8))
    estimator.fit(ROWS[FEATURES], ROWS.kind, time=ROWS.date, sources=ROWS.vendor)
    attack = {"until": format_month(8), "attack": "delete", "earliness": 1}
    others = [
        estimator.ensemble_,
        capture_filtered_ensemble(
            monkeypatch, replay, lambda: tempreg.backtest(ROWS, **options, start=format_month(9))
        ),
        capture_filtered_ensemble(
            monkeypatch, retrainer, lambda: tempreg.attack(ROWS, **options, **attack)
        ),
    ]
    features = read_features(QUERIES, served.manifest.pinned.recipe)
    for other in others:
        assert [head.digest for head in other.heads] == [
            head.digest for head in served.ensemble.heads
        ]
        assert np.array_equal(other.distances, served.ensemble.distances)
        assert np.array_equal(
            other.compute_votes(features), served.ensemble.compute_votes(features)
        )
        assert np.array_equal(other.certify(features), served.ensemble.certify(features))
    assert np.array_equal(estimator.certify(QUERIES), served.predict(QUERIES))
