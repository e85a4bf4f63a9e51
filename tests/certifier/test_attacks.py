"""Certificates against the brute-force attacker."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempreg.certifier import certify, could_change, explain
from tempreg.settings.base import TEMPORAL_THREATS
from tests.certifier.attacker import (
    INVENTED_LABEL,
    can_change,
    enumerate_attacks,
    enumerate_outcomes,
    find_covering_heads,
    find_winner,
)
from tests.certifier.samples import build_filter_options, list_rows

pytestmark = pytest.mark.usefixtures("instruction_set")
seeded_settings = settings(derandomize=True, database=None, deadline=None, max_examples=100)
coverages = st.integers(1, 4)
lags = st.integers(0, 2)


@st.composite
def draw_votes(draw, max_head_count):
    """Draw a row biased toward one label, and the number of classes or None."""
    class_count = draw(st.integers(2, 4))
    majority_label = st.just(draw(st.integers(0, class_count - 1)))
    head_count = max_head_count - draw(st.integers(0, max_head_count - 1))
    votes = [draw(majority_label)] * head_count
    changes = st.dictionaries(st.integers(0, head_count - 1), st.integers(-1, class_count - 1))
    for head, vote in draw(changes).items():
        votes[head] = vote
    return votes, draw(st.sampled_from([class_count, None]))


@st.composite
def draw_filtered_votes(draw):
    votes, n_classes = draw(draw_votes(6))
    near = ~np.eye(len(votes), dtype=bool)
    heads = st.integers(0, len(votes) - 1)
    for i, j in draw(st.lists(st.tuples(heads, heads), max_size=12)):
        near[i, j] = near[j, i] = False
    return votes, n_classes, near.tolist()


@pytest.mark.parametrize(
    ("votes", "n_classes", "coverage", "expected"),
    [
        ([0] * 6, 2, 1, (0, 3, 3, 3)),
        ([1] * 6, 2, 1, (1, 2, 2, 2)),
        ([0] * 6, None, 1, (0, 2, 2, 2)),
        ([2] * 7 + [0, 1], 3, 1, (2, 4, 2, 2)),
        ([1] * 9, 2, 3, (1, 4, 2, 1)),
        ([1, 1, 1, 1, -1, -1], 2, 1, (1, 2, 1, 1)),
        ([0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0], 2, 1, (0, 5, 5, 4)),
        ([-1] * 4, 2, 1, (-1, 0, 0, 0)),
        ([0], 2, 1, (0, 0, 0, 0)),
        ([0] * 6, 2, 10**12, (0, 3, 0, 0)),
    ],
)
def test_worked_examples(votes, n_classes, coverage, expected):
    assert list_rows(certify([votes], n_classes, coverage)) == [expected]


def test_lag_adds_no_earliness_when_all_heads_abstain():
    assert list_rows(certify([[0, 1], [-1, -1]], 2, lag=500)) == [(0, 501, 0, 0), (-1, 0, 0, 0)]


@seeded_settings
@given(draw_votes(13), coverages, lags)
def test_radii_are_sound_and_tight(case, coverage, lag):
    votes, n_classes = case
    [(label, *radii)] = list_rows(certify([votes], n_classes, coverage, lag))
    assert label == find_winner(votes)

    def is_breakable(threat, tau):
        losses = enumerate_attacks(threat, tau, len(votes), coverage, lag)
        return any(can_change(votes, lost, n_classes) for lost in losses)

    if label == -1:
        assert radii == [0, 0, 0]
        return
    for threat, radius in zip(TEMPORAL_THREATS, radii, strict=True):
        assert not is_breakable(threat, radius), threat
        assert is_breakable(threat, radius + 1), threat


@seeded_settings
@given(draw_filtered_votes(), st.integers(1, 2), lags)
def test_filtered_radii_survive_forged_distances(case, coverage, lag):
    votes, n_classes, near = case
    [(label, *radii)] = list_rows(
        certify([votes], n_classes, coverage, lag, **build_filter_options(near))
    )
    assert label == find_winner(votes, near)
    for threat, radius in zip(TEMPORAL_THREATS, radii, strict=True):
        for lost in enumerate_attacks(threat, radius, len(votes), coverage, lag):
            assert not can_change(votes, lost, n_classes, near), threat


def test_filtered_radii_are_below_radii_of_trusted_votes_alone():
    # Heads 0 to 3 are mutually near, and each needs the other three for its quorum.
    near = np.zeros((7, 7), bool)
    near[:4, :4] = ~np.eye(4, dtype=bool)
    votes = [0, 0, 0, 0, 1, 1, 1]
    assert list_rows(certify([[0, 0, 0, 0, -1, -1, -1]], 2)) == [(0, 3, 2, 2)]
    assert can_change(votes, {0}, 2, near.tolist())
    assert list_rows(certify([votes], 2, **build_filter_options(near))) == [(0, 3, 0, 0)]


def test_empty_trust_set_abstains():
    isolated_options = build_filter_options(np.zeros((5, 5), bool))
    assert list_rows(certify([[1] * 5], 2, lag=3, **isolated_options)) == [(-1, 0, 0, 0)]
    assert could_change([[1] * 5], [False] * 5, **isolated_options).tolist() == [False]
    assert could_change([[1] * 5], [True] + [False] * 4, **isolated_options).tolist() == [True]


@pytest.mark.parametrize("n_classes", [3, None])
def test_could_change_is_exact_for_every_row_and_loss(n_classes):
    rows = list(product(range(-1, 3), repeat=4))
    for mask in product([False, True], repeat=4):
        lost = np.flatnonzero(mask).tolist()
        expected = [can_change(votes, lost, n_classes) for votes in rows]
        assert could_change(rows, mask, n_classes).tolist() == expected


@seeded_settings
@given(draw_filtered_votes())
def test_could_change_is_sound_under_forged_distances(case):
    votes, n_classes, near = case
    heads = range(len(votes))
    for lost in [*combinations(heads, 1), *combinations(heads, 2)]:
        lost_mask = np.isin(heads, lost)
        if not could_change([votes], lost_mask, n_classes, **build_filter_options(near))[0]:
            assert not can_change(votes, lost, n_classes, near)


@seeded_settings
@given(draw_votes(10), coverages)
def test_explain_returns_minimal_successful_attack(case, coverage):
    votes, n_classes = case
    label, rival, heads, periods = explain(votes, n_classes, coverage)
    attacked = [
        (INVENTED_LABEL if rival is None else rival) if j in heads else v
        for j, v in enumerate(votes)
    ]
    assert label == find_winner(votes) != find_winner(attacked) == attacked[heads[0]]
    assert find_covering_heads(periods, len(votes), coverage) >= set(heads)
    cheaper = enumerate_attacks("duration", len(periods) - 1, len(votes), coverage, 0)
    shorter = enumerate_attacks("duration", len(heads) - 1, len(votes), 1, 0)
    newer = [range(j, j + len(heads)) for j in range(heads.start + 1, len(votes) - len(heads) + 1)]
    for lost in [*cheaper, *shorter, *newer]:
        assert enumerate_outcomes(votes, lost, n_classes) == {label}


def _satisfies_theorem(votes, n_classes, clean_heads, lost_count):
    winner = find_winner(votes)
    clean_votes = [votes[j] for j in clean_heads]
    rivals = set(range(n_classes)) - {winner}
    return all(
        clean_votes.count(winner) >= clean_votes.count(z) + lost_count + (winner > z)
        for z in rivals
    )


@seeded_settings
@given(draw_votes(30), coverages)
def test_radii_are_at_least_wang_and_feizi_bounds(case, coverage):
    votes = [max(vote, 0) for vote in case[0]]
    head_count = len(case[0])
    [(_, earliness, duration, _)] = list_rows(certify([votes], 4, coverage))
    for tau in range(1, head_count + 1):
        assert _satisfies_theorem(votes, 4, range(head_count - tau), tau) == (tau <= earliness)
        window_length = tau + coverage - 1
        clean_sets = [
            [*range(start), *range(start + window_length, head_count)]
            for start in range(head_count)
        ]
        if all(
            _satisfies_theorem(votes, 4, clean_set, min(window_length, head_count))
            for clean_set in clean_sets
        ):
            assert tau <= duration
