"""The rules as docs/certifier.md states them, in NumPy, for sizes too large for brute force."""

from itertools import combinations

import numpy as np

from tests.certifier.attacker import find_winner


def _search_max_size(survives, limit):
    """Return the largest size up to `limit` for which `survives` holds."""
    low = 0
    high = limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if survives(middle) else (low, middle - 1)
    return low


def _list_rivals(votes, winner, n_classes):
    """Return each rival's mask of votes, of shape (rivals, heads), and whether it wins ties."""
    if n_classes is None:
        unvoted = {-2}
    else:
        unvoted = set(sorted(set(range(min(n_classes, len(votes) + 1))) - set(votes))[:1])
    labels = np.array(sorted({*votes, *unvoted} - {winner, -1}))
    return labels[:, None] == votes, labels < winner


def _count_max_runs(gains, slack, coverage):
    """Add runs until their best placement, by dynamic programming, exceeds some slack."""
    sums = np.pad(gains, [(0, 0), (coverage, 0)]).cumsum(axis=1)
    run_gains = sums[:, coverage:] - sums[:, :-coverage]
    best = np.zeros_like(run_gains)
    run_count = -1
    while (best[:, -1] <= slack).all():
        earlier = np.pad(best, [(0, 0), (coverage, 0)])[:, :-coverage]
        best = np.maximum.accumulate(earlier + run_gains, axis=1)
        run_count = run_count + 1
    return run_count


def _compute_gains(votes, winner, n_classes):
    """Return each rival's gain from each head, and its slack."""
    rival_votes, tie = _list_rivals(votes, winner, n_classes)
    return 1 + (votes == winner) - rival_votes, (votes == winner).sum() - rival_votes.sum(
        axis=1
    ) - tie


def _compute_time_radii(gains, slack, coverage, lag):
    """Return the three radii, from each rival's gain from each period."""
    sums = np.pad(gains, [(0, 0), (1, 0)]).cumsum(axis=1)

    def survives(length):
        return (sums[:, length:] - sums[:, :-length] <= slack[:, None]).all(axis=0)

    suffix = _search_max_size(lambda length: survives(length)[-1], gains.shape[1])
    window = _search_max_size(lambda length: survives(length).all(), gains.shape[1])
    return suffix + lag, max(0, window - coverage + 1), _count_max_runs(gains, slack, coverage)


def certify_unfiltered(votes, n_classes, coverage, lag):
    votes = np.asarray(votes, np.int64)
    winner = find_winner(votes.tolist())
    if winner == -1:
        return -1, 0, 0, 0
    return winner, *_compute_time_radii(*_compute_gains(votes, winner, n_classes), coverage, lag)


def certify_grouped(votes, n_classes, coverage, lag, groups, lost_sources):
    winner = find_winner(votes.tolist())
    if winner == -1:
        return -1, 0, 0, 0, 0
    gains, slack = _compute_gains(votes, winner, n_classes)
    gains = gains.reshape(len(slack), -1, groups)
    largest_first = -np.sort(-gains.sum(axis=1))
    sources = (largest_first.cumsum(axis=1) <= slack[:, None]).all(axis=0).sum()
    if sources < lost_sources:
        return winner, 0, 0, 0, sources
    # Each choice of lost groups is like one more list of rivals.
    lost_gains = [
        gains[..., list(lost_groups)].sum(axis=2)
        for lost_groups in combinations(range(groups), lost_sources)
    ]
    remaining_gains = np.vstack([gains.sum(axis=2) - part for part in lost_gains])
    slacks = np.hstack([slack - part.sum(axis=1) for part in lost_gains])
    return winner, *_compute_time_radii(remaining_gains, slacks, coverage, lag), sources


def survives_filtered(votes, lost, n_classes, near):
    """Return whether the winner is certified against each row of `lost`, a mask of heads."""
    votes = np.asarray(votes, np.int64)
    quorum = len(votes) // 2
    winner = find_winner(votes.tolist(), near.tolist())
    lost_count = lost.sum(axis=1, keepdims=True)
    if winner == -1:
        return lost_count[:, 0] == 0
    rival_votes, tie = _list_rivals(votes, winner, n_classes)
    clean_near = ~lost @ near.astype(np.float32)
    sure = ~lost & (clean_near >= quorum)
    possible = ~lost & (clean_near + lost_count >= quorum)
    for_winner = (sure & (votes == winner)).sum(axis=1, keepdims=True)
    return (for_winner >= possible @ rival_votes.T.astype(np.float32) + lost_count + tie).all(
        axis=1
    )


def certify_filtered(votes, n_classes, coverage, lag, near):
    votes = np.asarray(votes, np.int64)
    head_count = len(votes)
    winner = find_winner(votes.tolist(), near.tolist())
    if winner == -1:
        return -1, 0, 0, 0
    rival_votes, tie = _list_rivals(votes, winner, n_classes)
    quorum_margins = near.sum(axis=1) - head_count // 2

    def survives(length):
        offsets = np.arange(head_count) - np.arange(head_count - length + 1)[:, None]
        return survives_filtered(votes, (offsets >= 0) & (offsets < length), n_classes, near)

    def survives_runs(tau):
        lost_count = min(head_count, tau * coverage)
        lead = ((votes == winner) & (quorum_margins >= lost_count)).sum() - lost_count
        return (
            lead >= (rival_votes & (quorum_margins >= -lost_count)).sum(axis=1) + lost_count + tie
        ).all()

    suffix = _search_max_size(lambda length: survives(length)[-1], head_count)
    window = _search_max_size(lambda length: survives(length).all(), head_count)
    return (
        winner,
        suffix + lag,
        max(0, window - coverage + 1),
        _search_max_size(survives_runs, head_count),
    )
