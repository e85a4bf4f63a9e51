"""Many sources, or many rows with many labels, are compared in pieces of a bounded size."""

import tracemalloc

import numpy as np
import pytest

from tempreg.discrepancy.pairwise import estimates, scorers
from tempreg.discrepancy.pairwise.comparison import compare_samples, mark_pairs_with_last
from tempreg.discrepancy.sample import Sample
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions
from tests.discrepancy.populations import INPUT_TYPES, draw_rows


def draw_samples(source_count, row_count, input_type="embeddings", class_count=4):
    features, labels = draw_rows(
        np.random.default_rng(0), source_count * row_count, input_type, class_count
    )
    return Sample.from_features(features, labels.astype(np.int32)).split_by_group(
        np.arange(len(labels)) // row_count
    )


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("input_type", INPUT_TYPES)
@pytest.mark.parametrize("compare", ["joint", "matched"])
@pytest.mark.parametrize("requested_pairs", [None, mark_pairs_with_last(8)])
def test_groups_and_threads_change_no_distance(input_type, compare, requested_pairs, monkeypatch):
    def compute_distances(threads):
        options = FilterOptions(compare=compare), RuntimeOptions(threads=threads)
        return compare_samples(
            draw_samples(8, 60, input_type), *options, periods=True, requested_pairs=requested_pairs
        ).distances

    expected = compute_distances(1)
    monkeypatch.setattr(scorers, "MAX_GROUP_SAMPLES", 3)
    assert np.array_equal(compute_distances(2), expected)
    assert np.isfinite(expected[-1]).all()


def test_peak_memory_is_near_size_of_result_matrices(monkeypatch):
    monkeypatch.setattr(scorers, "MAX_GROUP_SAMPLES", 100)
    samples = draw_samples(400, 6, class_count=2)
    peak = measure_peak_bytes(
        lambda: compare_samples(samples, FilterOptions(), RuntimeOptions(threads=1))
    )
    assert peak < 4 * 8 * len(samples) ** 2


def test_sources_with_large_scorers_make_smaller_groups(monkeypatch):
    monkeypatch.setattr(scorers, "MAX_GROUP_BYTES", 2**17)
    assert scorers.split_into_groups(draw_samples(20, 100)) == [slice(0, 20)]
    assert len(scorers.split_into_groups(draw_samples(20, 100, class_count=100))) > 2


def test_flip_subsamples_many_rows_and_labels(monkeypatch):
    monkeypatch.setattr(estimates, "MAX_FLIP_CELLS", 50_000)
    samples = draw_samples(2, 20_000, class_count=100)
    options = FilterOptions(discrepancy="flip")
    peak = measure_peak_bytes(lambda: compare_samples(samples, options, RuntimeOptions(threads=1)))
    assert peak < 40_000 * 100 * 4
    other = Sample(samples[1].table, (samples[1].labels + 1) % 100, samples[1].rows)
    near, far = compare_samples([*samples, other], options, RuntimeOptions(threads=1)).distances[
        0, 1:
    ]
    assert near + 0.2 < far <= 1
