"""No attack within a row's radii changes the repr of its prediction, or breaks its score bounds."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest

import tempreg
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.ensemble.builder import assemble_ensemble
from tempreg.ensemble.ensemble import Slot
from tempreg.ensemble.predictions import build_prediction_columns
from tempreg.ensemble.schedule import Schedule
from tempreg.heads.base import DETECTOR_LABELS
from tempreg.heads.linear.head import LinearHead
from tempreg.io.normalization import normalize_label
from tempreg.settings.prediction import PredictOptions
from tempreg.settings.recipe import Recipe

ROW = Features.from_embeddings(np.zeros((1, 1), np.float32))


def make_head(spellings, vote, labels=None):
    return LinearHead(
        labels=labels or tuple(map(normalize_label, spellings)),
        spellings=spellings,
        weights=np.zeros((1, len(spellings)), np.float32),
        bias=np.eye(len(spellings), dtype=np.float32)[vote],
        categories=np.empty(0, np.uint64),
        category_weights=np.empty((0, len(spellings)), np.float32),
    )


def make_heads(*label_sets, labels=None):
    """Return an abstention, and a head for each vote among each set of spellings."""
    heads = [make_head(names, vote, labels) for names in label_sets for vote in range(len(names))]
    return [*heads, None]


def make_detector_heads(*negatives):
    return make_heads(*((negative, "") for negative in negatives), labels=DETECTOR_LABELS)


MODELS = {
    "spelling": (None, make_heads(("Bill", "tax"), ("BILL", "tax"), ("!new", "bill"))),
    "type": (None, make_heads(("1", "2"), ("1", "2.0", "other"))),
    "text detector": ("spam", make_detector_heads("ham", "Ham", "not spam")),
    "integer detector": ("1", make_detector_heads("2", "0", "not 1")),
}


def make_ensemble(heads, positive=None, groups=None, coverage=1, lag=0, is_near=None):
    width = groups or 1
    periods = [tuple(heads[start : start + width]) for start in range(0, len(heads), width)]
    slots = [
        Slot(Period("index", index), groups=slot_heads)
        if groups
        else Slot(Period("index", index), *slot_heads)
        for index, slot_heads in enumerate(periods)
    ]
    distances = None if is_near is None else np.array([~is_near, np.full(is_near.shape, 0.5)])
    recipe = Recipe(positive=positive, source_groups=groups)
    return assemble_ensemble(slots, recipe, Schedule(coverage, len(slots), lag), 0.5, distances)


def predict_row(ensemble, **options):
    values = map(int, ensemble.labels) if ensemble.integer_labels else ensemble.spellings
    names = np.array([*values, None], object)
    columns = build_prediction_columns(
        ensemble, ensemble.compute_outputs(ROW), PredictOptions(**options), names
    )
    return {name: column[0] for name, column in columns.items()}


def list_compromised_masks(ensemble, threat, radius, lost_sources):
    """Return a mask of the columns that each maximal attack of `radius` owns."""
    first = ensemble.slots[0].period - ensemble.coverage + 1
    periods = first.through(ensemble.slots[-1].period + ensemble.lag)
    poisoned_sets = {
        "earliness": [periods[::-1][:radius]],
        "duration": [periods[start : start + radius] for start in range(len(periods))],
        "periods": combinations(periods, min(radius, len(periods))),
        "sources": [[]],
    }[threat]
    width = ensemble.group_count or 1
    source_count = min(lost_sources + radius * (threat == "sources"), width)
    column_groups = np.arange(len(ensemble.columns)) % width
    return [
        ensemble.mark_covering_columns(poisoned) | np.isin(column_groups, sources)
        for poisoned, sources in product(poisoned_sets, combinations(range(width), source_count))
    ]


@pytest.mark.parametrize("structure", ["plain", "groups", "filter"])
@pytest.mark.parametrize("model", MODELS)
def test_no_attack_within_radii_changes_prediction_repr(model, structure):
    positive, candidates = MODELS[model]
    attack_count = 0
    for seed in range(25):
        rng = np.random.default_rng(seed)
        size = rng.integers(2, 4) if structure == "groups" else rng.integers(4, 8)
        options = {
            "positive": positive,
            "groups": 4 if structure == "groups" else None,
            "coverage": 1 + (seed % 5 == 0),
            "lag": seed % 2,
        }
        # Most heads agree on the label, but not all of those on how to show it.
        weights = rng.dirichlet(np.full(len(candidates), 0.3))
        indices = rng.choice(len(candidates), size * (options["groups"] or 1), p=weights)
        heads = [candidates[index] for index in indices]
        is_near = rng.random((size, size)) < 0.95 if structure == "filter" else None
        is_near = None if is_near is None else is_near & is_near.T
        clean = make_ensemble(heads, is_near=is_near, **options)
        lost_sources = int(structure == "groups" and seed % 3 == 0)
        expected = predict_row(clean, lost_sources=lost_sources)
        masks = {
            tuple(mask)
            for threat in ("earliness", "duration", "periods", "sources")
            if (radius := expected.get(f"certified_{threat}"))
            for mask in list_compromised_masks(
                clean, threat, radius, lost_sources * (threat != "sources")
            )
        }
        for mask, forged_head in product(map(np.array, sorted(masks)), candidates):
            forged = [
                forged_head if is_compromised else head
                for head, is_compromised in zip(heads, mask, strict=True)
            ]
            is_forged_near = None
            if is_near is not None:
                is_forged_near = np.where(mask | mask[:, None], rng.random() < 0.7, is_near)
            actual = predict_row(make_ensemble(forged, is_near=is_forged_near, **options))
            assert repr(actual["prediction"]) == repr(expected["prediction"]), (seed, mask)
            attack_count += 1
    assert attack_count > 100


def test_unanimous_heads_keep_spelling_type_and_radius():
    for positive, head, prediction, radius in (
        (None, make_head(("Bill", "tax"), 0), "Bill", 5),
        (None, make_head(("1", "2"), 0), 1, 5),
        ("1", make_head(("0", ""), 0, DETECTOR_LABELS), 0, 6),
        ("spam", make_head(("not spam", ""), 0, DETECTOR_LABELS), "not spam", 6),
        ("spam", make_head(("ham", ""), 0, DETECTOR_LABELS), "ham", 5),
    ):
        result = predict_row(make_ensemble([head] * 12, positive))
        assert (result["prediction"], result["certified_periods"]) == (prediction, radius)


def test_changeable_rows_include_spelling_changes():
    ensemble = make_ensemble([make_head((text, "tax"), 0) for text in ["Bill"] * 3 + ["BILL"] * 2])
    is_compromised = np.eye(5, dtype=np.bool_)
    assert ensemble.mark_changeable_rows(ensemble.compute_votes(ROW), is_compromised[0]).all()
    assert not ensemble.mark_changeable_rows(ensemble.compute_votes(ROW), is_compromised[4]).any()
    assert "3 for 'Bill'" in ensemble.label_disputes[0]


@pytest.mark.parametrize("threat", ["earliness", "duration", "periods", "sources"])
def test_score_bounds_with_lost_sources_match_brute_force(threat):
    ensemble = make_ensemble([make_detector_heads("0")[0]] * 35, "1", groups=7, lag=1)
    scores = np.random.default_rng(0).random((20, 35))
    for radius, lost_sources in product(range(3), range(3)):
        options = PredictOptions(score_bounds=f"{threat}={radius}", lost_sources=lost_sources)
        actual = build_prediction_columns(ensemble, scores, options, np.array([0, 1, None]))
        masks = list_compromised_masks(ensemble, threat, radius, lost_sources)
        lows, highs = (
            [np.sort(np.where(mask, extreme, scores))[:, 17] for mask in masks]
            for extreme in (0, 1)
        )
        assert np.array_equal(actual["score_low"], np.min(lows, axis=0))
        assert np.array_equal(actual["score_high"], np.max(highs, axis=0))


def make_rows(period_labels):
    x = np.tile(np.linspace(-1, 1, 40), len(period_labels))
    y = np.concatenate(
        [np.resize(np.repeat(labels, 40 // len(labels)), 40) for labels in period_labels]
    )
    return pd.DataFrame({"x": x, "y": y, "t": np.repeat(np.arange(len(period_labels)), 40)})


@pytest.mark.system
@pytest.mark.parametrize(
    ("first", "later", "options", "expected"),
    [
        (["BILL", "TAX"], ["Bill", "Tax"], {}, ["Bill", "Tax"]),
        (["0", "1", "x"], ["0", "1"], {}, [0, 1]),
        (["0", "1"], ["0", "1", "x"], {}, ["0", "1", "x"]),
        (["0", "1", "2"], ["0", "1"], {"positive": "1"}, [0, 1]),
    ],
)
def test_first_run_does_not_affect_labels_after_its_periods_leave_vote(
    registry, first, later, options, expected
):
    rows = make_rows([first, later, later, later])
    columns = {"features": "x", "label": "y", "time": "t", "period": "index", "learner": "lda"}
    tempreg.update("m", rows[:40], until=0, size=3, promote=False, **columns, **options)
    assert tempreg.update("m", rows, until=3).ok
    assert list(map(repr, tempreg.load("m").labels)) == list(map(repr, expected))
