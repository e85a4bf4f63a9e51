"""A brute-force attacker, which recounts the vote for every attack and uses no radius formula."""

from collections import Counter
from functools import cache
from itertools import combinations, combinations_with_replacement, product

INVENTED_LABEL = -0.5
"""A label that no head voted for, and that wins every tie."""


def compute_trust_set(near):
    return tuple(sum(row) >= len(near) // 2 for row in near)


def find_winner(votes, near=None):
    if near is not None:
        votes = [
            vote
            for vote, is_trusted in zip(votes, compute_trust_set(near), strict=True)
            if is_trusted
        ]
    counts = Counter(vote for vote in votes if vote != -1)
    return min(counts, key=lambda label: (-counts[label], label), default=-1)


@cache
def enumerate_trust_sets(near, lost):
    """Return every trust set that forged distances to the `lost` heads can produce."""
    pairs = [pair for pair in combinations(range(len(near)), 2) if lost.intersection(pair)]
    forged = [list(row) for row in near]
    trust_sets = set()
    for values in product([False, True], repeat=len(pairs)):
        for (i, j), value in zip(pairs, values, strict=True):
            forged[i][j] = forged[j][i] = value
        trust_sets.add(compute_trust_set(forged))
    return trust_sets


@cache
def enumerate_winners(clean_votes, lost_count, choices):
    """Return every winner after adding `lost_count` votes from `choices`."""
    combinations_of_votes = combinations_with_replacement(choices, lost_count)
    return {find_winner(clean_votes + forged_votes) for forged_votes in combinations_of_votes}


def enumerate_outcomes(votes, lost, n_classes, near=None):
    """Return every winner that an attacker who controls the `lost` heads can produce."""
    lost = frozenset(lost)
    choices = frozenset({-1, INVENTED_LABEL, *votes} if n_classes is None else range(-1, n_classes))
    unfiltered = [[True] * len(votes)]
    labels = set()
    for voters in (
        unfiltered if near is None else enumerate_trust_sets(tuple(map(tuple, near)), lost)
    ):
        clean_votes = sorted(vote for j, vote in enumerate(votes) if voters[j] and j not in lost)
        labels |= enumerate_winners(tuple(clean_votes), sum(voters[j] for j in lost), choices)
    return labels


def can_change(votes, lost, n_classes, near=None):
    return enumerate_outcomes(votes, lost, n_classes, near) != {find_winner(votes, near)}


def find_covering_heads(periods, head_count, coverage):
    return frozenset(j for p in periods for j in range(max(p, 0), min(p + coverage, head_count)))


@cache
def enumerate_attacks(threat, tau, head_count, coverage, lag):
    """Return the sets of heads that can be lost by poisoning `tau` periods."""
    timeline = range(1 - coverage, head_count + lag)
    if threat == "earliness":
        poisoned = [range(timeline.stop - tau, timeline.stop)]
    elif threat == "duration":
        poisoned = [range(first, first + tau) for first in timeline]
    else:
        poisoned = combinations(timeline, min(tau, len(timeline)))
    return {find_covering_heads(periods, head_count, coverage) for periods in poisoned}


@cache
def enumerate_group_attacks(threat, tau, source_count, period_count, group_count, coverage, lag):
    """Return the sets of heads that can be lost to `tau` periods and `source_count` sources."""
    heads = range(period_count * group_count)
    return {
        frozenset(j for j in heads if j // group_count in periods or j % group_count in lost_groups)
        for periods in enumerate_attacks(threat, tau, period_count, coverage, lag)
        for lost_groups in combinations(range(group_count), min(source_count, group_count))
    }
