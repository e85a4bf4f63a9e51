"""A certificate against sources, through the registry."""

import numpy as np
import pandas as pd
import pytest

import tempreg
from tests.lifecycle.support import (
    FEATURES,
    count_versions,
    format_month,
    generate_stream,
    mark_months,
    shift_labels,
    update_model,
)

ROWS = generate_stream(7, row_count=200).assign(
    vendor=lambda rows: "v" + (rows.index % 5).astype(str)
)
GROUPS = {"source": "vendor", "source_groups": [f"v{n}" for n in range(5)], "size": 3}
QUERIES = ROWS[mark_months(ROWS, 7)]


def test_poisoned_source_cannot_change_certified_prediction(registry):
    result = update_model(ROWS, **GROUPS, require="sources=1:0.5")
    assert result.ok
    assert (result.deployment.live, result.deployment.highest["sources"]) == (15, 2)
    assert count_versions()[1] == 3  # A period is still one version.
    assert tempreg.verify("m", retrain=True).ok
    model = tempreg.load("m")
    clean = model.predict(QUERIES)
    withheld = model.predict(QUERIES, min_sources=2).prediction.isna()
    assert withheld.equals(clean.certified_sources < 2)
    earliness = model.predict(QUERIES, lost_sources=1).certified_earliness
    assert (earliness <= clean.certified_earliness).all()
    assert (earliness < clean.certified_earliness).any()

    poisoned_rows = shift_labels(ROWS, ROWS.vendor == "v2")
    update_model(
        pd.concat([poisoned_rows, *[poisoned_rows[poisoned_rows.vendor == "v2"]] * 9]),
        **GROUPS,
        name="poisoned",
    )
    changed = tempreg.load("poisoned").predict(QUERIES).prediction != clean.prediction
    assert changed.any()
    assert not changed[clean.certified_sources >= 1].any()

    audit = {"data": QUERIES, "output": "audit.csv"}
    tempreg.revoke("poisoned", source="v2", reason="lies", **audit)
    exposed = pd.read_csv("audit.csv").could_have_changed.to_numpy()
    assert exposed[changed].all()
    assert exposed.mean() < 0.3
    assert tempreg.promote("poisoned").ok
    assert len(tempreg.load("poisoned").ensemble.heads) == 12


def test_detector_with_hashed_groups_matches_estimator(registry):
    rows = ROWS.assign(vendor=ROWS.index % 20)
    options = {"source_groups": 3, "size": 3, "positive": "cat"}
    update_model(rows, source="vendor", **options)
    served = tempreg.load("m").predict(QUERIES, score_bounds="sources=1")
    is_certified = (served.score_low > 0.5) | (served.score_high <= 0.5)
    assert is_certified.equals(served.certified_sources >= 1)
    estimator = tempreg.TemporalAggregationClassifier(
        **options, until=format_month(6), learner="lda"
    )
    estimator.fit(rows[FEATURES], rows.kind, time=rows.date, sources=rows.vendor)
    assert np.array_equal(estimator.certify(QUERIES[FEATURES], score_bounds="sources=1"), served)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (GROUPS | {"filter_periods": True}, "not both"),
        ({"source_groups": 3}, "Name it with --source"),
        (GROUPS | {"source_groups": 1}, "from 2 to"),
        (GROUPS | {"source_groups": ["a", "A"]}, "different sources"),
        ({"require": "sources=1:0.5"}, "Add --source-groups"),
    ],
)
def test_invalid_source_group_options_are_rejected(registry, options, message):
    with pytest.raises(tempreg.InputError, match=message):
        update_model(ROWS, **options)
    assert count_versions() == [0, 0, 0, 0]
