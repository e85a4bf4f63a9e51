import numpy as np
import pytest
from scipy.optimize import minimize

from tempreg.data.features import Features
from tempreg.discrepancy.pairwise.comparison import compute_reference_weights
from tempreg.discrepancy.source_filter import filter_sources
from tempreg.errors import InputError
from tempreg.settings.filter import FilterOptions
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


def run_filter(parts, reference=None, **options):
    return filter_sources(
        merge_sources(parts),
        FilterOptions(source_filter="pairwise", **options),
        RuntimeOptions(threads=1),
        reference,
    )


@pytest.mark.parametrize("compare", ["joint", "matched"])
@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_only_corrupted_sources_are_dropped(input_type, compare):
    rng = np.random.default_rng(0)
    corrupted_sources = draw_corrupted_sources(rng, 400, input_type)
    result = run_filter(
        draw_honest_sources(rng, 3, 300, input_type)
        | {"large": draw_rows(rng, 1500, input_type)}
        | corrupted_sources,
        compare=compare,
    )
    assert set(result.dropped) == set(corrupted_sources)
    assert result.dropped["shifted"] == "near 0 of 6 other sources, and needs 3"
    assert result.weights.tolist() == [1] * 2400 + [0] * 1200
    assert result.note is None


def test_small_clean_sources_are_all_kept_with_a_warning():
    result = run_filter(draw_honest_sources(np.random.default_rng(1), 8, row_count=100))
    assert (result.weights, result.dropped) == (None, {})
    assert "too small to judge well: one that is up to 0.26" in result.note


def test_matched_keeps_specialist_that_joint_drops():
    rng = np.random.default_rng(2)
    parts = draw_honest_sources(rng, 4, 600) | {
        "specialist": draw_rows(rng, 600, shares=[5 / 8, 1 / 8, 1 / 8, 1 / 8])
    }
    assert set(run_filter(parts).dropped) == {"specialist"}
    assert not run_filter(parts, compare="matched").dropped


def test_matched_drops_source_with_only_rare_label():
    rng = np.random.default_rng(3)
    parts = {index: draw_rows(rng, 300, shares=[0.33, 0.33, 0.33, 0.01]) for index in "abcd"}
    parts["rare"] = draw_rows(rng, 300)[0], np.full(300, 3)
    assert set(run_filter(parts, compare="matched").dropped) == {"rare"}


def test_sources_with_shared_or_duplicate_items_are_kept():
    rng = np.random.default_rng(4)
    # So many dimensions that a scorer which had seen an item would remember its label.
    items = rng.normal(size=(400, 300)).astype(np.float32)
    labels = rng.integers(0, 4, 400)
    parts = {}
    for name, copies in zip("abcd", (1, 1, 1, 2), strict=True):
        rows = rng.permutation(np.tile(np.arange(400), copies))
        parts[name] = Features.from_embeddings(items[rows]), labels[rows]
    assert not run_filter(parts).dropped


def test_wrong_labels_are_detected_with_low_cardinality_features():
    rng = np.random.default_rng(5)

    def draw_source(shift):
        values = rng.integers(0, 2, 200)
        features = Features(
            np.empty((200, 0), np.float32), values.astype(np.uint64)[:, None], False
        )
        return features, (values + shift) % 2

    assert set(
        run_filter(
            {"a": draw_source(0), "b": draw_source(0), "c": draw_source(0), "d": draw_source(1)}
        ).dropped
    ) == {"d"}


def test_tiny_sources_are_pooled():
    rng = np.random.default_rng(6)
    tiny_sources = {
        f"tiny {index}": draw_corrupted_sources(rng, 10)["shifted"] for index in range(30)
    }
    result = run_filter(draw_honest_sources(rng, 3) | tiny_sources)
    assert set(result.dropped) == set(tiny_sources)
    assert result.dropped["tiny 0"].startswith("pooled with the other small sources")


def test_two_sources_are_kept_with_note():
    rng = np.random.default_rng(7)
    result = run_filter(
        draw_honest_sources(rng, 1) | {"bad": draw_corrupted_sources(rng)["shifted"]}
    )
    assert result.weights is None
    assert "Fewer than three" in result.note


def test_reference_identifies_honest_source_without_majority():
    rng = np.random.default_rng(8)
    corrupted_sources = draw_corrupted_sources(rng, 600)
    parts = draw_honest_sources(rng, 1, 600) | corrupted_sources
    result = run_filter(parts)
    assert not result.weights.any()
    assert "no trusted majority" in result.note

    reference = make_period(*draw_rows(rng, 300))
    result = run_filter(parts, reference)
    assert set(result.dropped) == set(corrupted_sources)
    assert result.note == "The source filter left out most of the rows: 1,800 of 2,400."
    assert "No source is near the reference" in run_filter(corrupted_sources, reference).note


def test_reference_weights_match_numerical_optimum():
    rng = np.random.default_rng(9)
    for penalty in (0.01, 1, 6, 100):
        distances = rng.random(6) / 2
        row_counts = rng.integers(50, 2000, 6)

        def compute_cost(shares, distances=distances, row_counts=row_counts, penalty=penalty):
            return shares @ distances + penalty * np.sqrt((shares**2 / row_counts).sum())

        simplex = {
            "bounds": [(0, 1)] * 6,
            "constraints": {"type": "eq", "fun": lambda a: a.sum() - 1},
        }
        optimum = minimize(compute_cost, np.full(6, 1 / 6), tol=1e-12, **simplex)
        shares = compute_reference_weights(distances, row_counts, penalty) * row_counts
        np.testing.assert_allclose(shares / shares.sum(), optimum.x, atol=1e-4)


def test_unmeasurable_source_gets_zero_weight():
    row_counts = np.array([100, 100])
    assert compute_reference_weights(np.array([np.inf, 0.9]), row_counts, 6).tolist() == [0, 1]
    assert compute_reference_weights(np.array([np.inf, np.inf]), row_counts, 6).tolist() == [0, 0]


def test_fixed_threshold_overrides_tolerance():
    rng = np.random.default_rng(10)
    parts = draw_honest_sources(rng, 4) | {"shuffled": draw_corrupted_sources(rng)["shuffled"]}
    assert not run_filter(parts, source_threshold="0.95").dropped
    assert not run_filter(parts, source_threshold="theory").dropped


@pytest.mark.parametrize("value", ["0", "nan", 1.5, "vc", [0.1]])
def test_invalid_threshold_error_lists_choices(value):
    with pytest.raises(
        InputError, match=r"--source-threshold .*'sampling', 'theory', or a distance"
    ):
        FilterOptions.from_options({"source_threshold": value})


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_tiny_source_does_not_break_honest_majority(row_count):
    rng = np.random.default_rng(11)
    parts = draw_honest_sources(rng, 2) | {
        "bad": draw_corrupted_sources(rng)["shifted"],
        "stray": draw_rows(rng, row_count),
    }
    assert set(run_filter(parts).dropped) == {"bad"}


@pytest.mark.parametrize("small_row_counts", [[2], [1, 1], [8], [60, 60]])
def test_small_sources_have_no_vote_and_are_never_trusted_alone(small_row_counts):
    rng = np.random.default_rng(12)
    tiny_sources = {
        f"tiny {index}": draw_rows(rng, row_count)
        for index, row_count in enumerate(small_row_counts)
    }
    result = run_filter(draw_conflicting_sources(rng, 300) | tiny_sources)
    assert not result.weights.any()
    assert result.dropped["large 0"] == "near 0 of 2 other sources, and needs 1"
    assert "no trusted majority: 3 of 3" in result.note


def test_smallest_unpooled_source_is_not_trusted_alone():
    rng = np.random.default_rng(13)
    result = run_filter(
        draw_conflicting_sources(rng, 300) | {"tiny": draw_rows(rng, 2)}, min_source_rows=2
    )
    assert not result.weights.any()
    assert result.dropped["tiny"].startswith("too small to be trusted")


def test_two_large_sources_can_reject_pool():
    rng = np.random.default_rng(14)
    tiny_sources = {
        f"tiny {index}": draw_corrupted_sources(rng, 10)["shifted"] for index in range(30)
    }
    result = run_filter(draw_honest_sources(rng, 2) | tiny_sources)
    assert set(result.dropped) == set(tiny_sources)
    assert "the two large ones are kept" in result.note
