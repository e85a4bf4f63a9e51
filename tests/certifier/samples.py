"""Generators of seeded votes and distances."""

import numpy as np


def generate_votes(rng, row_count, head_count, class_count):
    """Return rows from unanimous to random, with runners-up, abstentions and a window of noise."""
    frequent_labels = rng.integers(0, class_count, (3, row_count, 1))
    cumulative_shares = np.sort(rng.beta(1.5, 0.6, (3, row_count, 1)), axis=0)
    draws = rng.random((row_count, head_count))
    noise = rng.integers(0, class_count, (row_count, head_count))
    votes = np.select(list(draws < cumulative_shares), list(frequent_labels), noise)
    start = rng.integers(0, head_count, (row_count, 1))
    length = rng.integers(-head_count // 2, head_count // 2 + 1, (row_count, 1))
    votes = np.where(
        (start <= np.arange(head_count)) & (np.arange(head_count) < start + length), noise, votes
    )
    abstention_rates = rng.choice([0, 0.05, 0.3, 1], (row_count, 1), p=[0.7, 0.15, 0.12, 0.03])
    votes[rng.random((row_count, head_count)) < abstention_rates] = -1
    return votes


def generate_distances(rng, head_count):
    """Return distances that grow with the time between heads, with some outliers."""
    positions = np.linspace(0, rng.uniform(0, 1.5), head_count) + rng.normal(0, 0.1, head_count)
    positions += rng.choice([0, 1, 9], head_count, p=[0.88, 0.08, 0.04])
    return abs(positions[:, None] - positions)


def mark_near(distances, threshold):
    return (distances < threshold) & ~np.eye(len(distances), dtype=bool)


def build_filter_options(near):
    """Return the options of `certify` under which exactly these pairs are near."""
    return {} if near is None else {"distances": np.where(near, 0.0, 1.0), "threshold": 0.5}


def list_rows(certificates):
    return list(zip(*(column.tolist() for column in certificates), strict=True))
