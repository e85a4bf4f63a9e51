"""The kernels against the NumPy reference, on both sides of every internal size boundary."""

from functools import cache

import numpy as np
import pytest

from tempreg.certifier import certify, could_change, explain
from tests.certifier import reference
from tests.certifier.samples import (
    build_filter_options,
    generate_distances,
    generate_votes,
    list_rows,
    mark_near,
)

pytestmark = pytest.mark.usefixtures("instruction_set")

# Lanes have 8 bits up to 63 heads and 16 up to 16,383. Transposition tiles are 4, 8 or 16 wide.
SMALL_HEAD_COUNTS = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33]
HEAD_COUNTS = [*SMALL_HEAD_COUNTS, 62, 63, 64, 65, 127, 128, 129, 257]
CLASS_COUNTS = [2, 3, 41, 128, 129, 32768, 32769, 2**31 - 1]


@cache
def build_case(head_count, is_filtered, variant):
    """Return votes, arguments for `certify`, the near matrix and the expected certificates."""
    rng = np.random.default_rng([head_count, is_filtered, variant])
    class_count = int(rng.choice(CLASS_COUNTS[:4] if variant == 0 else CLASS_COUNTS))
    votes = generate_votes(rng, 67 if head_count < 64 else 17, head_count, class_count)
    coverage = (
        rng.choice([2, 3, 5, head_count // 7 + 1, head_count // 2 + 1, head_count])
        if variant
        else 1
    )
    arguments = rng.choice([class_count, None]), int(coverage), int(rng.integers(3))
    if not is_filtered:
        expected = [reference.certify_unfiltered(row, *arguments) for row in votes]
        return votes, arguments, None, expected
    near = mark_near(generate_distances(rng, head_count), 0.9)
    expected = [reference.certify_filtered(row, *arguments, near) for row in votes]
    return votes, arguments, near, expected


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize("head_count", HEAD_COUNTS)
def test_head_counts_match_reference(head_count, is_filtered):
    for variant in range(3):
        votes, arguments, near, expected = build_case(head_count, is_filtered, variant)
        assert list_rows(certify(votes, *arguments, **build_filter_options(near))) == expected


@pytest.mark.parametrize("order", ["C", "F"])
def test_row_counts_match_reference(order):
    votes, arguments, _, expected = build_case(24, False, 0)
    for row_count in range(len(votes)):
        assert list_rows(certify(votes[:row_count].copy(order), *arguments)) == expected[:row_count]


@pytest.mark.parametrize("max_label", [127, 128, 255, 256, 32767, 32768, 65535, 65536, 2**31 - 1])
def test_large_label_in_later_block_widens_lanes(max_label):
    votes = generate_votes(np.random.default_rng(0), 200, 9, 4)
    votes[:130][votes[:130] == 3] = 2
    narrow = certify(votes)
    wide = certify(np.where(votes == 3, max_label, votes))
    assert max_label in wide.label
    assert list_rows(wide) == list_rows(
        narrow._replace(label=np.where(narrow.label == 3, max_label, narrow.label))
    )


@cache
def build_many_heads_case(head_count, coverage):
    votes = generate_votes(np.random.default_rng(head_count), 3, head_count, 5)
    votes[0] = 4
    return votes, [reference.certify_unfiltered(row, 5, coverage, 0) for row in votes]


@pytest.mark.parametrize("head_count", [16383, 16384, 32767, 32768, 65535])
def test_large_head_counts_match_reference(head_count):
    votes, expected = build_many_heads_case(head_count, head_count // 20)
    assert list_rows(certify(votes, 5, head_count // 20)) == expected


@pytest.mark.parametrize("head_count", [62, 63, 64, 16383, 16384, 65535])
def test_unanimous_votes_do_not_overflow_lanes(head_count):
    half = (head_count - 1) // 2
    for coverage in [1, 2, half, half + 1, head_count]:
        expected = (1, half, max(0, half - coverage + 1), half // coverage)
        assert list_rows(certify(np.ones((1, head_count), np.int8), 2, coverage)) == [expected]


@cache
def build_noisy_suffix_case(head_count):
    """Return votes with many weak rivals, mostly in the newest heads, and their certificates."""
    rng = np.random.default_rng(head_count)
    noisy = rng.random((40, head_count)) < np.where(
        np.arange(head_count) < 0.6 * head_count, 0.1, 1
    )
    votes = np.where(
        noisy, rng.integers(0, head_count // 3, (40, head_count)), rng.integers(0, 9, (40, 1))
    )
    return votes, [reference.certify_unfiltered(row, None, 1, 0) for row in votes]


@pytest.mark.parametrize("head_count", [63, 365])
def test_many_rivals_in_suffix_match_reference(head_count):
    votes, expected = build_noisy_suffix_case(head_count)
    assert list_rows(certify(votes)) == expected


def test_counting_by_label_and_by_sorting_agree_at_every_number_of_heads():
    rng = np.random.default_rng(0)
    for head_count in [*range(1, 140), 513, 1200]:
        votes = generate_votes(rng, 33, head_count, 7)
        counted_by_label = certify(votes)
        counted_by_sorting = certify(np.where(votes < 0, -1, votes + 100))
        assert np.array_equal(counted_by_label[1:], counted_by_sorting[1:])
        assert np.array_equal(
            np.where(counted_by_label.label < 0, -1, counted_by_label.label + 100),
            counted_by_sorting.label,
        )


def test_tens_of_thousands_of_rivals():
    # The lead after any loss must reach 2: a rival's one vote, and the tie.
    votes = np.r_[np.full(40_000, 10**6), np.arange(25_535)]
    assert list_rows(certify([votes], coverage=3)) == [(10**6, 32_767, 19_997, 6_666)]


@pytest.mark.parametrize("is_filtered", [False, True])
@pytest.mark.parametrize("head_count", [1, 2, 17, 63, 64])
def test_could_change_and_explain_match_reference(head_count, is_filtered):
    votes, (n_classes, coverage, _), near, expected = build_case(head_count, is_filtered, 1)
    rng = np.random.default_rng(head_count)
    losses = rng.random((8, head_count)) < np.array([0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 1])[:, None]
    changed = np.array(
        [could_change(votes, lost, n_classes, **build_filter_options(near)) for lost in losses]
    )
    for row, row_changed, (label, _, duration, _) in zip(votes, changed.T, expected, strict=True):
        explanation = explain(row, n_classes, coverage, **build_filter_options(near))
        assert (explanation.label, max(0, len(explanation.heads) - coverage)) == (label, duration)
        window = np.isin(range(head_count), explanation.heads)
        assert could_change([row], window, n_classes, **build_filter_options(near))[0]
        if is_filtered:
            assert (row_changed != reference.survives_filtered(row, losses, n_classes, near)).all()
