import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from tempreg.data.features import Features
from tempreg.discrepancy.consensus.predictions import SharedInputVote, SourceAnnotations
from tempreg.discrepancy.decisions import reports_majority_dropped
from tempreg.discrepancy.source_filter import filter_sources
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.settings.filter import FilterOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.discrepancy.populations import (
    INPUT_TYPES,
    draw_conflicting_sources,
    draw_corrupted_sources,
    draw_honest_sources,
    draw_rows,
    make_period,
    merge_sources,
)


def run_filter(parts, threads=1):
    data = merge_sources(parts) if isinstance(parts, dict) else parts
    return filter_sources(data, FilterOptions(), RuntimeOptions(threads=threads))


def draw_shifted_source(rng, row_count):
    return draw_corrupted_sources(rng, row_count)["shifted"]


def draw_crowd(rng, accuracies, item_count=300, answer_count=60):
    """Workers label shared questions, whose inputs say nothing about the answer."""
    inputs = Features.from_embeddings(rng.normal(size=(item_count, 8)).astype(np.float32))
    truth = rng.integers(0, 2, item_count)
    parts = {}
    for name, accuracy in accuracies.items():
        item_indices = rng.permutation(item_count)[: answer_count if accuracy > 0.6 else item_count]
        parts[name] = (
            inputs.take(item_indices),
            truth[item_indices] ^ (rng.random(len(item_indices)) > accuracy),
        )
    return parts


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_corrupted_sources_are_dropped_and_specialists_kept(input_type):
    rng = np.random.default_rng(0)
    features, labels = draw_rows(rng, 900, input_type)
    topic = np.argsort(np.nan_to_num(features.numbers[:, 1]))[:300]
    specialists = {
        "mostly one label": draw_rows(rng, 300, input_type, shares=[0.7, 0.1, 0.1, 0.1]),
        "only one label": draw_rows(rng, 300, input_type, shares=[0, 0, 1, 0]),
        "one topic": (features.take(topic), labels[topic]),
    }
    corrupted_sources = draw_corrupted_sources(rng, 300, input_type)
    result = run_filter(
        draw_honest_sources(rng, 3, 300, input_type) | specialists | corrupted_sources
    )
    assert set(result.dropped) == set(corrupted_sources)
    assert result.weights.tolist() == [1] * 1800 + [0] * 900
    assert result.note is None


def test_reason_reports_counts_of_flipped_rare_class():
    rng = np.random.default_rng(1)
    parts = {f"v{index}": draw_rows(rng, 400, shares=[0.4, 0.3, 0.25, 0.05]) for index in range(10)}
    flipped_counts = {name: (parts[name][1] == 3).sum() for name in ("v0", "v1", "v2", "v3")}
    parts |= {name: (parts[name][0], parts[name][1] % 3) for name in flipped_counts}
    dropped = run_filter(parts).dropped
    assert set(dropped) == set(flipped_counts)
    for name, reason in dropped.items():
        match = re.match(r"labels \d+% of its rows that look like '3' as '0' \((\d+) of", reason)
        assert abs(int(match[1]) - flipped_counts[name]) <= 3


def test_the_only_supplier_of_a_label_is_kept():
    rng = np.random.default_rng(2)
    parts = {f"v{index}": draw_rows(rng, 300, shares=[0.4, 0.3, 0.3, 0]) for index in range(5)}
    assert not run_filter(parts | {"only": draw_rows(rng, 300, shares=[0, 0, 0, 1])}).dropped


def test_shared_inputs_detect_random_labels_on_uninformative_features():
    workers = {f"good {index}": 0.9 for index in range(40)} | {
        f"bad {index}": 0.5 for index in range(3)
    }
    result = run_filter(draw_crowd(np.random.default_rng(3), workers))
    assert set(result.dropped) == {"bad 0", "bad 1", "bad 2"}
    assert re.search("others call|others gave the same input", result.dropped["bad 0"])


def test_shared_input_vote_is_plurality_of_other_sources():
    rng = np.random.default_rng(4)
    inputs, sources = np.nonzero(rng.random((200, 6)) < 0.5)
    labels = rng.integers(0, 2, len(inputs))
    trusted = np.arange(6) > 0
    features = Features.from_embeddings(np.zeros((len(inputs), 1), np.float32))
    annotations = SourceAnnotations.from_rows(features, labels, sources, inputs.astype(np.uint64))
    predictions = SharedInputVote(annotations).predict(trusted)
    expected = {}
    for row in range(len(inputs)):
        others = labels[(inputs == inputs[row]) & (sources != sources[row]) & trusted[sources]]
        if 2 * others.sum() != len(others):
            expected[row] = int(2 * others.sum() > len(others))
    assert (
        dict(zip(annotations.rows[predictions.rows], predictions.predicted, strict=True))
        == expected
    )


def test_copying_inputs_of_honest_source_does_not_reject_it():
    rng = np.random.default_rng(5)
    features, labels = draw_rows(rng, 2000)
    parts = {}
    for index in range(5):  # Neighbours overlap, so agreement is usually high.
        rows = np.arange(200 * index, 200 * index + 600) % 1000
        parts[f"honest {index}"] = features.take(rows), labels[rows]
    parts["victim"] = features.take(np.arange(1000, 1060)), labels[1000:1060]
    for index in range(2):
        rows = np.r_[0:1000, 1000:1060]
        parts[f"framer {index}"] = features.take(rows), (labels[rows] + (rows >= 1000)) % 4
    assert "victim" not in run_filter(parts).dropped


def test_small_sources_outvote_floods_and_note_reports_dropped_rows():
    rng = np.random.default_rng(6)
    floods = {f"flood {index}": draw_shifted_source(rng, 2000) for index in range(2)}
    result = run_filter(draw_honest_sources(rng, 60, row_count=20) | floods)
    assert set(result.dropped) == set(floods)
    assert result.note.startswith("The source filter left out most of the rows: 4,000 of 5,200.")
    assert reports_majority_dropped(result.note)


@pytest.mark.parametrize("row_count", [1, 10])
def test_bad_rows_split_among_many_sources_are_dropped(row_count):
    rng = np.random.default_rng(7)
    tiny_sources = {
        f"tiny {index}": draw_shifted_source(rng, row_count) for index in range(600 // row_count)
    }
    result = run_filter(draw_honest_sources(rng, 4) | tiny_sources)
    assert set(result.dropped) == set(tiny_sources)
    assert not reports_majority_dropped(result.note)


def test_small_sources_are_evaluated_individually():
    rng = np.random.default_rng(8)
    corrupted_sources = {f"bad {index}": draw_shifted_source(rng, 15) for index in range(15)}
    assert set(
        run_filter(draw_honest_sources(rng, 40, row_count=15) | corrupted_sources).dropped
    ) == set(corrupted_sources)


def draw_random_sources(rng, count, row_count):
    drawn = [draw_rows(rng, row_count) for _ in range(count)]
    return {f"v{index}": (X, rng.permutation(y)) for index, (X, y) in enumerate(drawn)}


@pytest.mark.parametrize(
    ("draw_sources", "cause"),
    [
        (lambda rng: draw_random_sources(rng, 8, 300), "the inputs predict the labels too weakly"),
        (lambda rng: draw_honest_sources(rng, 200, row_count=2), "too few rows can be checked"),
        (lambda rng: draw_conflicting_sources(rng, 300), "no trusted majority"),
        (
            lambda rng: (
                draw_honest_sources(rng, 2)
                | {index: draw_shifted_source(rng, 300) for index in "ab"}
            ),
            "no trusted majority",
        ),
        (
            lambda rng: draw_honest_sources(rng, 1) | {"bad": draw_shifted_source(rng, 300)},
            "Fewer than three",
        ),
    ],
)
def test_inconclusive_evidence_keeps_all_sources_with_note(draw_sources, cause):
    result = run_filter(draw_sources(np.random.default_rng(9)))
    assert result.dropped == {}
    assert result.weights is None
    assert cause in result.note


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_filter_tolerates_extreme_values_and_many_labels(input_type):
    rng = np.random.default_rng(10)
    features, labels = draw_rows(rng, 300, input_type)
    huge = rng.choice(np.float32([-3e38, 3e38]), features.numbers.shape)
    parts = draw_honest_sources(rng, 6, 300, input_type) | {
        "huge": (replace(features, numbers=huge), labels),
        "labels": (draw_rows(rng, 1500, input_type)[0], np.arange(10, 1510)),
        "shifted": draw_corrupted_sources(rng, 300, input_type)["shifted"],
    }
    assert {"labels", "shifted"} <= set(run_filter(parts).dropped) <= {"huge", "labels", "shifted"}


@pytest.mark.parametrize("column_count", [0, 2])
def test_wrong_labels_are_detected_with_low_cardinality_features(column_count):
    rng = np.random.default_rng(11)

    def draw_source(shift):
        values = rng.integers(1, 3, 200).astype(np.uint64)
        return Features(np.zeros((200, column_count), np.float32), values[:, None], False), (
            values + shift
        ) % 2

    assert set(run_filter({index: draw_source(index == "d") for index in "abcd"}).dropped) == {"d"}


def test_degenerate_windows_raise_nothing_and_keep_rows():
    for rng in map(np.random.default_rng, range(40)):
        row_count = rng.integers(3, 30)
        features, labels = draw_rows(
            rng, row_count, rng.choice(INPUT_TYPES), class_count=rng.integers(1, 4)
        )
        features = features.take(rng.integers(0, rng.integers(1, row_count), row_count))
        result = run_filter(make_period(features, labels, rng.integers(0, 6, row_count)))
        assert result.weights is None or result.weights.any()


def test_reasons_are_independent_of_threads_and_row_order():
    rng = np.random.default_rng(12)
    data = merge_sources(draw_honest_sources(rng, 4) | draw_corrupted_sources(rng))
    first = run_filter(data)
    second = run_filter(data.take(rng.permutation(len(data))), threads=2)
    assert first.dropped == second.dropped != {}


def test_memory_is_linear_at_the_limit_on_sources():
    rng = np.random.default_rng(13)
    features, labels = draw_rows(rng, 30_000, class_count=40)
    data = make_period(features, labels, np.arange(30_000) // 3)
    tracemalloc.start()
    try:
        assert not run_filter(data).dropped
        assert tracemalloc.get_traced_memory()[1] < 10_000**2 / 2
    finally:
        tracemalloc.stop()


def test_pairwise_option_selects_filter_and_stored_recipe_keeps_its_filter():
    assert FilterOptions.from_options({"period_tolerance": 0.3}).source_filter == "consensus"
    assert FilterOptions.from_options({"compare": "joint"}).source_filter == "pairwise"
    stored = PinnedRecipe.from_recipe(Recipe(source="vendor"), None).model_dump(mode="json")
    assert PinnedRecipe.model_validate(stored).recipe.source_filter == "consensus"
    del stored["recipe"]["source_filter"]
    assert PinnedRecipe.model_validate(stored).recipe.source_filter == "pairwise"
