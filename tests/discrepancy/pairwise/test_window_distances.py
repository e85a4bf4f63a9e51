"""A filtered certificate rests on each distance being a function of its pair's rows alone."""

from dataclasses import replace

import numpy as np
import pytest

from tempreg.certifier import trust_set
from tempreg.data.features import Features
from tempreg.discrepancy.pairwise.comparison import compare_samples, compute_window_distances
from tempreg.discrepancy.sample import Sample
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions
from tests.discrepancy.populations import INPUT_TYPES, draw_rows, make_period

OPTIONS = [
    {},
    {"compare": "matched"},
    {"discrepancy": "flip"},
    {"discrepancy": "flip", "compare": "matched", "period_threshold": "theory"},
]


def compute_distances(windows, cached_distances=None, threads=1, **options):
    return np.array(
        compute_window_distances(
            windows, FilterOptions(**options), RuntimeOptions(threads=threads), cached_distances
        )
    )


def draw_clean_windows(rng, input_type, sizes=(150, 40, 1100, 150)):
    return [
        make_period(*draw_rows(rng, row_count, input_type, class_count=12)) for row_count in sizes
    ]


def draw_adversarial_windows(rng, input_type):
    features, labels = draw_rows(rng, 700, input_type)
    huge, tiny = (rng.choice([-size, size], features.numbers.shape) for size in (3e38, 1e-44))
    return [
        None,
        make_period(features, labels).take(slice(0)),
        make_period(features, labels).take(slice(1)),
        make_period(features, [f"{row % 600}!" for row in range(700)]),
        make_period(features, ["1"] * 700),
        make_period(features.take(np.zeros(700, np.intp)), labels),
        make_period(replace(features, numbers=features.numbers * np.nan), labels),
        make_period(replace(features, numbers=huge.astype(np.float32)), labels),
        make_period(replace(features, numbers=tiny.astype(np.float32)), labels),
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_distances_are_bitwise_independent_of_other_windows(input_type, options):
    rng = np.random.default_rng(1)
    honest_windows = draw_clean_windows(rng, input_type)
    expected = compute_distances(honest_windows, **options)
    assert np.isfinite(expected).all()

    all_windows = honest_windows + draw_adversarial_windows(rng, input_type)
    order = rng.permutation(len(all_windows))
    actual = compute_distances([all_windows[index] for index in order], threads=2, **options)
    indices = np.argsort(order)[: len(honest_windows)]
    np.testing.assert_array_equal(actual[:, indices][:, :, indices], expected)
    np.testing.assert_array_equal(actual, actual.swapaxes(1, 2))
    assert not np.isnan(actual).any()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_incremental_distances_match_full_run(options):
    honest_windows = draw_clean_windows(np.random.default_rng(2), "embeddings")
    full = compute_distances(honest_windows, **options)
    cached_distances = full[0].copy()
    cached_distances[-1] = cached_distances[:, -1] = np.nan
    np.testing.assert_array_equal(
        compute_distances(honest_windows, cached_distances, **options), full
    )


def test_cached_distances_are_reused_unless_window_is_missing():
    first, second, *_ = draw_clean_windows(np.random.default_rng(3), "embeddings")
    distances, thresholds = compute_distances([first, second, None], np.full((3, 3), 0.125))
    assert distances[0].tolist() == [0, 0.125, np.inf]
    assert thresholds[0, 1] == pytest.approx(0.2 + 3 * np.sqrt(0.25 / 150 + 0.25 / 40))


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_flooded_and_mislabelled_windows_are_untrusted(input_type, monkeypatch):
    monkeypatch.setattr("tempreg.discrepancy.pairwise.comparison.MAX_WINDOW_ROWS", 1000)
    rng = np.random.default_rng(4)
    honest_windows = [make_period(*draw_rows(rng, 300, input_type)) for _ in range(5)]
    features, labels = draw_rows(rng, 300, input_type)
    flood = make_period(draw_rows(rng, 30_000, input_type)[0], rng.integers(0, 300, 30_000))
    distances, thresholds = compute_distances(
        [*honest_windows, make_period(features, (labels + 1) % 4), flood]
    )
    assert trust_set(distances, thresholds).tolist() == [True] * 5 + [False] * 2
    assert thresholds[0, -1] == pytest.approx(0.2 + 3 * np.sqrt(0.25 / 300 + 0.25 / 1000))


def test_overflowing_embeddings_cannot_be_measured():
    features, labels = draw_rows(np.random.default_rng(5), 100)
    huge = Features.from_embeddings(features.numbers * np.float32(1e30))
    assert (
        compute_distances([make_period(features, labels), make_period(huge, labels)])[0, 0, 1]
        == np.inf
    )


def test_empty_input_gives_no_finite_distances():
    assert compute_distances([]).shape == (2, 0, 0)
    assert compute_distances([None, None])[0, 0, 1] == np.inf


@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_merged_product_matches_separate_products(input_type):
    honest_windows = draw_clean_windows(np.random.default_rng(6), input_type, (300, 400, 500))
    names = honest_windows[0].labels.names
    samples = [
        Sample.from_features(window.features, window.labels.remap_codes(names))
        for window in honest_windows
    ]
    merged = compare_samples(samples, FilterOptions(), RuntimeOptions()).distances
    np.testing.assert_allclose(merged, compute_distances(honest_windows)[0], atol=1e-12)
