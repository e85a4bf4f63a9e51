"""The median and its bounds, against the brute-force attacker, and against the radii."""

import tracemalloc
from functools import cache
from math import inf, isnan, nan

import numpy as np
import pandas as pd
import pytest

from tempreg.certifier import certify, certify_scores
from tempreg.errors import InputError
from tempreg.settings.base import TEMPORAL_THREATS
from tests.certifier.attacker import (
    compute_trust_set,
    enumerate_group_attacks,
    enumerate_trust_sets,
)
from tests.certifier.samples import build_filter_options, generate_distances, list_rows, mark_near

pytestmark = pytest.mark.usefixtures("instruction_set")


def generate_scores(rng, row_count, head_count):
    """Return scores with and without ties, with infinities, and with heads that abstain."""
    scores = rng.normal(size=(row_count, head_count)).astype(np.float32).astype(np.float64)
    scores[::2] = scores[::2].round()
    for value in [inf, -inf, nan]:
        mask = rng.random(scores.shape) < rng.choice([0, 0, 0.1, 0.3], (row_count, 1))
        scores[mask] = value
    scores[0] = nan
    return scores


def compute_median(scores):
    valid_scores = sorted(score for score in scores if not isnan(score))
    return valid_scores[(len(valid_scores) - 1) // 2] if valid_scores else nan


def compute_median_range(row, losses, near=None):
    """Return the minimum and maximum median over `losses` and all forged distances."""
    medians = [
        compute_median(forged if j in lost else score for j, score in enumerate(row) if voters[j])
        for lost in losses
        for voters in ([[True] * len(row)] if near is None else enumerate_trust_sets(near, lost))
        for forged in [-inf, inf]
    ]
    medians = [score for score in medians if not isnan(score)] or [nan]
    return min(medians), max(medians)


@cache
def build_small_cases(period_count, group_count):
    rng = np.random.default_rng([period_count, group_count])
    scores = generate_scores(rng, 9, period_count * group_count)
    cases = []
    for threat in TEMPORAL_THREATS:
        for tau, sources in [(0, 0), (1, 0), (2, 0), (3, 0), (9, 0), (0, 1), (1, 1), (2, 2)]:
            coverage = int(rng.integers(1, 4))
            lag = int(rng.integers(3))
            losses = enumerate_group_attacks(
                threat, tau, sources, period_count, group_count, coverage, lag
            )
            options = {threat: tau, "sources": sources, "coverage": coverage, "lag": lag}
            expected = [
                (compute_median(row), *compute_median_range(row, losses)) for row in scores.tolist()
            ]
            cases.append((options, expected))
    return scores, cases


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("period_count", "group_count"), [(1, 1), (2, 1), (9, 1), (12, 1), (1, 5), (6, 5)]
)
def test_bounds_are_exact(period_count, group_count, dtype):
    scores, cases = build_small_cases(period_count, group_count)
    for options, expected in cases:
        bounds = certify_scores(scores.astype(dtype), groups=group_count, **options)
        np.testing.assert_array_equal(list_rows(bounds), expected, str(options))


@pytest.mark.parametrize("threat", TEMPORAL_THREATS)
def test_filtered_bounds_survive_forged_distances(threat):
    rng = np.random.default_rng(0)
    for _ in range(6):
        scores = generate_scores(rng, 6, 7)
        near = mark_near(generate_distances(rng, 7), 0.9)
        bounds = certify_scores(scores, **{threat: 1}, **build_filter_options(near))
        np.testing.assert_array_equal(
            bounds.score, [compute_median(row) for row in scores[:, compute_trust_set(near)]]
        )
        losses = enumerate_group_attacks(threat, 1, 0, 7, 1, 1, 0)
        hashable_near = tuple(map(tuple, near.tolist()))
        for row, (_, low, high) in zip(scores.tolist(), list_rows(bounds), strict=True):
            min_median, max_median = compute_median_range(row, losses, hashable_near)
            assert low <= min_median <= max_median <= high


@pytest.mark.parametrize(
    ("period_count", "group_count", "sources", "is_filtered"),
    [
        *(
            (period_count, None, 0, is_filtered)
            for period_count in [25, 63, 64]
            for is_filtered in [False, True]
        ),
        (7, 9, 0, False),
        (12, 9, 1, False),
        (9, 24, 2, False),
        (16384, None, 0, False),
    ],
)
def test_bounds_match_radii_at_any_threshold(period_count, group_count, sources, is_filtered):
    rng = np.random.default_rng(period_count)
    row_count = 70 if period_count < 100 else 3
    scores = generate_scores(rng, row_count, period_count * (group_count or 1))[1:]
    near = mark_near(generate_distances(rng, period_count), 0.9) if is_filtered else None
    for threat, coverage in zip(TEMPORAL_THREATS * 2, [1, 2, 1, 3, 1, 2], strict=True):
        tau = int(rng.integers(1, period_count // 6 + 2))
        options = {
            "coverage": coverage,
            "lag": 1,
            "groups": group_count,
            **build_filter_options(near),
        }
        score, low, high = certify_scores(scores, **{threat: tau}, sources=sources, **options)
        for threshold in [low, high, np.nextafter(low, -inf), np.nextafter(high, -inf)]:
            threshold = np.nan_to_num(threshold)
            votes = np.where(np.isnan(scores), -1, scores > threshold[:, None])
            certificates = certify(votes, 2, lost_sources=sources, **options)
            certified = getattr(certificates, threat) >= tau
            assert np.array_equal(certificates.label == 1, score > threshold)
            assert np.array_equal(certified & (certificates.label == 1), low > threshold)
            assert np.array_equal(certified & (certificates.label == 0), high <= threshold)


def test_bounds_are_independent_of_dtype_and_strides():
    scores = generate_scores(np.random.default_rng(0), 70, 9).astype(np.float16).astype(float)
    expected = certify_scores(scores, duration=2)
    unaligned = np.zeros(scores.nbytes + 1, np.uint8)[1:].view(float).reshape(scores.shape)
    unaligned[:] = scores
    for converted in [
        np.asfortranarray(scores),
        scores[::-1, ::-1].copy()[::-1, ::-1],
        unaligned,
        *(scores.astype(dtype) for dtype in [">f8", np.float16, object]),
        scores.tolist(),
        pd.DataFrame(scores),
    ]:
        np.testing.assert_array_equal(certify_scores(converted, duration=2), expected)
    assert list_rows(certify_scores([[3, 1, 2]], periods=1)) == [(2, 1, 3)]
    assert list_rows(certify_scores(np.empty((0, 3)), periods=1)) == []


def test_only_the_outputs_are_allocated():
    scores = np.broadcast_to(np.arange(5, dtype=np.float32), (200_000, 5))
    tracemalloc.start()
    bounds = certify_scores(scores, duration=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [set(column[::97]) for column in bounds] == [{2}, {1}, {3}]
    assert peak < 1.1 * 3 * bounds.score.nbytes


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ([0.5], {}, r"for one row, \[scores\]"),
        ([[0.5, None]], {}, "row 0, head 1 is None"),
        ([["0.5"]], {}, "Give real numbers"),
        ([[1j]], {}, "Give real numbers"),
        ([[0.5]], {"duration": 1, "periods": 1}, "only one of"),
        ([[0.5]], {"duration": 1.5}, "duration is 1.5"),
        ([[0.5]], {"sources": 1}, "sources is 1.*Give groups"),
        ([[0.5]], {"threshold": 0.5}, "both distances and a threshold"),
    ],
)
def test_invalid_scores_and_options_are_rejected(scores, options, message):
    with pytest.raises(InputError, match=message):
        certify_scores(scores, **options)
