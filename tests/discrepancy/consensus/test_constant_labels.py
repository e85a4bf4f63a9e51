"""A source that gives one label to every input is rejected, and similar honest ones are not."""

import numpy as np
import pytest

from tempreg.data.features import Features
from tempreg.discrepancy.source_filter import filter_sources
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.discrepancy.populations import draw_rows, merge_sources

SEEDS = range(2)


def annotate_items(seed, accuracy, shares, item_count=400):
    """Return uninformative inputs, their true labels, and six annotators' labels for them."""
    rng = np.random.default_rng(seed)
    inputs = Features.from_embeddings(rng.normal(size=(item_count, 4)).astype(np.float32))
    truth = rng.choice(len(shares), item_count, p=shares)
    parts = {}
    for index in range(6):
        random_labels = rng.choice(len(shares), item_count, p=shares)
        labels = np.where(rng.random(item_count) < accuracy, truth, random_labels)
        parts[f"honest{index}"] = inputs, labels
    return inputs, truth, parts


def label_as_zero(inputs):
    return inputs, np.zeros(len(inputs), int)


def run_filter(parts, recipe=None):
    return filter_sources(merge_sources(parts), recipe or Recipe(), RuntimeOptions(threads=1))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("accuracy", "shares"), [(0.2, [0.2] * 5), (0.45, [0.6, 0.3, 0.1])])
def test_constant_sources_are_rejected_among_weak_annotators(seed, accuracy, shares):
    inputs, _, parts = annotate_items(seed, accuracy, shares)
    result = run_filter(parts | dict.fromkeys(["a", "b"], label_as_zero(inputs)))
    assert set(result.dropped) == {"a", "b"}
    assert result.dropped["a"].startswith("labels 400 of its 400 rows as '0'")


def test_format_2_rules_keep_constant_source():
    inputs, _, parts = annotate_items(0, 0.3, [0.2] * 5)
    parts["constant"] = label_as_zero(inputs)
    assert set(run_filter(parts).dropped) == {"constant"}
    assert not run_filter(parts, Recipe().with_format_2_rules()).dropped


@pytest.mark.parametrize("seed", SEEDS)
def test_specialists_are_kept_and_note_names_weak_agreement(seed):
    inputs, truth, parts = annotate_items(seed, 0.3, [0.2] * 5)
    _, reported_labels = parts.pop("honest0")
    parts["expert"] = label_as_zero(inputs.take(truth == 0))
    parts["reporter"] = label_as_zero(inputs.take(reported_labels == 0))
    result = run_filter(parts)
    assert not result.dropped
    assert "sources agree too little on the same inputs" in result.note


@pytest.mark.parametrize("seed", SEEDS)
def test_small_sources_without_rare_label_are_kept(seed):
    inputs, _, parts = annotate_items(seed, 0.8, [0.96, 0.04])
    _, labels = parts.pop("honest0")
    for rows in np.split(np.arange(400), 16):
        parts[f"small{rows[0]}"] = inputs.take(rows), labels[rows]
    assert not run_filter(parts).dropped


def test_copying_inputs_of_specialist_does_not_reject_it():
    rng = np.random.default_rng(0)
    shared_inputs, labels = draw_rows(rng, 300)
    parts = {f"honest{index}": (shared_inputs, labels) for index in range(4)}
    inputs, _ = parts["specialist"] = draw_rows(rng, 40, shares=[1, 0, 0, 0])
    copied_labels = np.r_[labels, rng.integers(1, 4, size=40)]
    parts["copier"] = Features.join([shared_inputs, inputs]), copied_labels
    assert "specialist" not in run_filter(parts).dropped
