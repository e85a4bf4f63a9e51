"""Certificates with source groups, against the brute-force attacker."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest

from tempreg.certifier import Certificates, certify, explain
from tempreg.errors import InputError
from tempreg.settings.base import TEMPORAL_THREATS
from tests.certifier import reference
from tests.certifier.attacker import (
    INVENTED_LABEL,
    can_change,
    enumerate_group_attacks,
    find_winner,
)
from tests.certifier.samples import generate_votes, list_rows

pytestmark = pytest.mark.usefixtures("instruction_set")


@cache
def build_small_case(period_count, group_count, lost_sources):
    """Return votes, arguments for `certify`, and the certificates found by brute force."""
    rng = np.random.default_rng([period_count, group_count, lost_sources])
    n_classes = rng.choice([3, None])
    coverage = int(rng.integers(1, 3))
    lag = int(rng.integers(2))
    votes = generate_votes(rng, 12, period_count * group_count, 3)

    def search_radius(row, threat):
        tau = 0
        while True:
            threat_arguments = (
                ("periods", 0, tau) if threat == "sources" else (threat, tau, lost_sources)
            )
            losses = enumerate_group_attacks(
                *threat_arguments, period_count, group_count, coverage, lag
            )
            if any(can_change(row, lost, n_classes) for lost in losses):
                return max(tau - 1, 0)
            tau += 1

    expected = [
        (
            find_winner(row),
            *(
                search_radius(row, threat) * (find_winner(row) >= 0)
                for threat in (*TEMPORAL_THREATS, "sources")
            ),
        )
        for row in votes.tolist()
    ]
    return votes, (n_classes, coverage, lag), expected


@pytest.mark.parametrize("lost_sources", [0, 1, 2])
@pytest.mark.parametrize(
    ("period_count", "group_count"), [(1, 1), (1, 5), (5, 1), (6, 2), (5, 3), (3, 6)]
)
def test_each_radius_is_exact(period_count, group_count, lost_sources):
    votes, arguments, expected = build_small_case(period_count, group_count, lost_sources)
    certificates = certify(votes, *arguments, groups=group_count, lost_sources=lost_sources)
    assert list_rows(certificates) == expected


@cache
def build_large_case(period_count, group_count, lost_sources, coverage):
    rng = np.random.default_rng([period_count, group_count, lost_sources, coverage])
    votes = generate_votes(rng, 35, period_count * group_count, int(rng.choice([2, 5, 41, 1000])))
    arguments = None, coverage, 2
    expected = [
        reference.certify_grouped(row, *arguments, group_count, lost_sources) for row in votes
    ]
    return votes, arguments, expected


@pytest.mark.parametrize("coverage", [1, 3])
@pytest.mark.parametrize(
    ("period_count", "group_count", "lost_sources"),
    [(7, 9, 0), (9, 7, 1), (21, 3, 0), (3, 21, 1), (12, 9, 0), (12, 5, 1), (40, 7, 2)],
)
def test_large_votes_match_reference(period_count, group_count, lost_sources, coverage):
    votes, arguments, expected = build_large_case(period_count, group_count, lost_sources, coverage)
    certificates = certify(votes, *arguments, groups=group_count, lost_sources=lost_sources)
    assert list_rows(certificates) == expected


@cache
def build_many_choices_case():
    votes = generate_votes(np.random.default_rng(0), 8, 9 * 24, 3)
    votes[0] = 1
    return votes, np.array([reference.certify_grouped(row, 3, 1, 1, 24, 2) for row in votes])


def test_radii_are_sound_above_256_group_choices():
    assert len(list(combinations(range(24), 2))) > 256
    votes, expected = build_many_choices_case()
    actual = np.array(list_rows(certify(votes, 3, lag=1, groups=24, lost_sources=2)))
    assert (actual <= expected).all()
    assert (actual >= expected - 1).all()
    assert actual[0].tolist() == [1, 5, 4, 4, 11]
    assert np.array_equal(actual[:, [0, 4]], expected[:, [0, 4]])


def test_explain_returns_shortest_window_of_whole_periods():
    votes, (n_classes, coverage, _), expected = build_small_case(5, 3, 0)
    for row, (label, _, duration, *_) in zip(votes.tolist(), expected, strict=True):
        explanation = explain(row, n_classes, coverage, groups=3)
        assert (explanation.label, len(explanation.periods)) == (label, duration + 1)
        assert explanation.heads.start == 3 * explanation.periods.start
        assert len(explanation.heads) % 3 == 0
        rival = INVENTED_LABEL if explanation.rival is None else explanation.rival
        attacked = [rival if j in explanation.heads else vote for j, vote in enumerate(row)]
        assert find_winner(attacked) == rival
        shorter = enumerate_group_attacks(
            "duration", len(explanation.heads) // 3 - 1, 0, 5, 3, 1, 0
        )
        assert not any(can_change(row, lost, n_classes) for lost in shorter)


def test_one_group_matches_ungrouped_vote():
    votes = generate_votes(np.random.default_rng(0), 200, 40, 41)
    ungrouped = certify(votes, 41, 2, 1)
    grouped = certify(votes, 41, 2, 1, groups=1)
    assert type(ungrouped) is Certificates
    assert list_rows(grouped) == [(*row, 0) for row in list_rows(ungrouped)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 4}, "does not divide the 6 heads"),
        ({"groups": 0}, "groups is 0"),
        ({"lost_sources": 1}, "Give groups"),
        ({"groups": 2, "lost_sources": -1}, "lost_sources is -1"),
        ({"groups": 2, "distances": np.zeros((6, 6)), "threshold": 1}, "not both"),
        ({"groups": 2, "distances": np.zeros((3, 3)), "threshold": 1}, "not both"),
    ],
)
def test_invalid_group_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        certify([[0] * 6], **options)
