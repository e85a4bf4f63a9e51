"""A head depends only on its window, as every certificate assumes. Uses the real encoder."""

import shutil

import numpy as np
import pandas as pd
import pytest

import tempreg
from tempreg.data.conversion import read_features
from tempreg.encoders import Encoder
from tempreg.evaluation.tickets import generate_tickets
from tempreg.registry.model import open_model
from tempreg.settings.runtime import RuntimeOptions
from tests.lifecycle.support import TEXT, format_month, mark_months

pytestmark = pytest.mark.system

LAST_MONTH = 8
TICKETS = generate_tickets(periods=LAST_MONTH + 1, rows_per_period=60, vendors=3)
HISTORY = TICKETS[~mark_months(TICKETS, LAST_MONTH + 1)]
PROBES = TICKETS[mark_months(TICKETS, LAST_MONTH + 1)]
SETTINGS = {
    "plain": {"size": 8},
    "wide and late": {"size": 6, "coverage": 2, "lag": 1},
    "both filters": {"size": 8, "source": "vendor", "min_source_rows": 10, "filter_periods": True},
    "trees": {"size": 8, "learner": "trees"},
}


def inject_rows(number):
    """Add tie-winning and respelled labels, long texts, duplicates and fake sources."""
    month_rows = HISTORY[mark_months(HISTORY, number)]
    targets = PROBES.assign(date=month_rows.date.iloc[0])
    injected = [
        *(targets.assign(team="AAA invented", vendor=f"sybil {n}") for n in range(5)),
        *[month_rows.assign(team=month_rows.team.str.upper())] * 3,
        month_rows.head(2).assign(text="very long " * 5000, team="aab"),
    ]
    return pd.concat([HISTORY, *injected])


def delete_month(number):
    return HISTORY[~mark_months(HISTORY, number)]


def create_deployment(name, rows, settings):
    tempreg.update(name, rows, **TEXT, until=format_month(LAST_MONTH), promote=False, **settings)
    with open_model(name, "test", {}) as model:
        return model.deployments.read_deployment(model.resolve_version("challenger"))


@pytest.fixture(scope="module", params=SETTINGS)
def clean(request, tmp_path_factory, empty_database):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("locality"))
        patch.setattr("tempreg.heads.trees.learner.TREE_COUNT", 20)
        shutil.copy(empty_database, ".")
        yield SETTINGS[request.param], create_deployment("clean", HISTORY, SETTINGS[request.param])


@pytest.mark.parametrize(
    ("attack", "number"),
    [(inject_rows, 4), (inject_rows, LAST_MONTH), (delete_month, 1), (delete_month, LAST_MONTH)],
)
def test_changing_period_affects_only_heads_that_cover_it(clean, attack, number):
    settings, baseline = clean
    attacked = create_deployment(f"{attack.__name__}{number}", attack(number), settings)
    recipe = baseline.manifest.pinned.recipe
    probes = Encoder(recipe, RuntimeOptions()).encode(read_features(PROBES, recipe))

    unaffected = ~baseline.ensemble.mark_covering_columns(
        [baseline.manifest.pinned.parse_period(format_month(number))]
    )
    assert [slot.period for slot in attacked.manifest.slots] == [
        s.period for s in baseline.manifest.slots
    ]
    heads = baseline.ensemble.columns, attacked.ensemble.columns
    for is_unaffected, before, after in zip(unaffected, *heads, strict=True):
        if is_unaffected:
            for name, array in before.to_arrays().items():
                assert array.tobytes() == after.to_arrays()[name].tobytes()
            assert np.array_equal(before.vote(probes), after.vote(probes))
        else:
            assert after is None or after.digest != before.digest
    pairs = np.ix_([0, 1], unaffected, unaffected)
    assert baseline.distances[pairs].tobytes() == attacked.distances[pairs].tobytes()

    before, after = (
        tempreg.Predictor(d, RuntimeOptions()).predict(PROBES) for d in (baseline, attacked)
    )
    certified = (before.certified_duration >= 1) | (
        before.certified_earliness > LAST_MONTH - number
    )
    assert certified.mean() > 0.3
    assert before.prediction[certified].tolist() == after.prediction[certified].tolist()
