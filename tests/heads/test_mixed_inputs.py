"""Linear heads on an embedding beside measurements and categories."""

from dataclasses import replace

import numpy as np
import pytest

from tempreg.data.features import Features
from tempreg.ensemble.fitting import fit_head
from tempreg.heads.base import compute_votes
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import accuracy, clusters, period_data, table

WIDTH = 96


def fit_mixed_head(features, labels, **options):
    return fit_head(
        [period_data(features, labels)], Recipe(**{"learner": "lda"} | options), RuntimeOptions()
    ).head


def make_tickets(seed, rows=1500, useless=None):
    """Return the text's embeddings, the metadata, both together, and the team of each ticket."""
    text, team = clusters(rows, labels=6, columns=WIDTH, seed=seed, spread=4)
    rng = np.random.default_rng([seed, 1])
    if useless == "text":
        text = text.take(rng.permutation(rows))
    revealed_labels = rng.permutation(team) if useless == "metadata" else team
    opened = 1.7e9 + 1e5 * (revealed_labels % 2 + rng.normal(size=rows))
    amount = np.where(
        rng.random(rows) < 0.1 + 0.5 * (revealed_labels == 3), np.nan, rng.lognormal(size=rows)
    )
    form = np.where(rng.random(rows) < 0.5, revealed_labels, rng.integers(6, size=rows))
    customer = rng.integers(200, size=rows)
    metadata = table(np.column_stack([opened, amount]), 1 + np.column_stack([form, customer]))
    return text, metadata, metadata.with_embeddings(text.numbers / 50), team


@pytest.mark.parametrize("learner", ["lda", "logistic"])
@pytest.mark.parametrize(("useless", "gain"), [(None, 0.02), ("text", -0.01), ("metadata", -0.02)])
def test_both_together_beat_either_and_a_useless_one_costs_little(learner, useless, gain):
    (*previous, team) = make_tickets(0, useless=useless)
    (*new, truth) = make_tickets(1, 4000, useless)
    text, metadata, both = (
        accuracy(fit_mixed_head(old, team, learner=learner), rows, truth)
        for old, rows in zip(previous, new, strict=True)
    )
    assert both >= max(text, metadata) + gain


def test_predictive_category_is_not_outweighed_by_embedding():
    def rows(count, seed):
        text, labels = clusters(count, labels=25, columns=WIDTH, seed=seed, spread=5)
        rng = np.random.default_rng([seed, 1])
        form = np.where(rng.random(count) < 0.85, labels, rng.permutation(labels))
        return table(categories=1 + form[:, None]).with_embeddings(text.numbers), labels

    (old, labels) = rows(400, 0)
    (new, truth) = rows(3000, 1)
    alone = accuracy(
        fit_mixed_head(table(None, old.categories), labels), table(None, new.categories), truth
    )
    assert accuracy(fit_mixed_head(old, labels), new, truth) > alone - 0.01


def test_useless_metadata_costs_small_labels_no_votes():
    def rows(count, seed):
        rng = np.random.default_rng(seed)
        labels = rng.choice(6, count, p=[0.7, *[0.06] * 5])
        topics = np.where(rng.random(count) < 0.6, labels, rng.integers(6, size=count))
        numbers = 4 * np.eye(6, WIDTH)[topics] + rng.normal(size=(count, WIDTH))
        text = Features.from_embeddings(numbers.astype(np.float32))
        return text, table(rng.normal(size=(count, 1))).with_embeddings(text.numbers), labels

    (*previous, labels) = rows(600, 0)
    (*new, truth) = rows(4000, 1)
    alone, both = (
        accuracy(fit_mixed_head(old, labels), current.take(truth > 0), truth[truth > 0])
        for old, current in zip(previous, new, strict=True)
    )
    assert both >= alone - 0.02


def test_only_measurements_have_flags_and_a_missing_one_counts_as_the_mean():
    *_, both, team = make_tickets(0)
    head = fit_mixed_head(both, team)
    assert head.weights.shape == (WIDTH + 4, 6)
    numbers = both.numbers[[0, 0]]
    numbers[:, WIDTH] = np.nan, both.numbers[:, WIDTH].mean(dtype=float)
    missing, mean = head.compute_scores(
        replace(both.take(slice(2)), numbers=numbers, categories=both.categories[[0, 0]])
    )
    np.testing.assert_allclose(missing, mean, atol=1e-3)


@pytest.mark.parametrize("learner", ["lda", "logistic"])
def test_the_embeddings_scale_does_not_matter(learner):
    *_, both, team = make_tickets(0, 500)
    data = period_data(both, team)
    scores = []
    for factor in (1, 2**20):
        numbers = data.features.numbers * np.float32([factor] * WIDTH + [1, 1])
        scaled = replace(data, features=replace(data.features, numbers=numbers))
        head = fit_head([scaled], Recipe(learner=learner), RuntimeOptions()).head
        scores.append(head.compute_scores(scaled.features))
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_votes_follow_scores_with_and_without_missing_values():
    *_, both, team = make_tickets(0, 500)
    heads = [fit_mixed_head(both, team), fit_mixed_head(both, team % 2)]
    for rows in (both, both.take(~np.isnan(both.numbers).any(axis=1))):
        assert np.array_equal(
            compute_votes(heads, rows).T, [h.compute_scores(rows).argmax(1) for h in heads]
        )


def test_a_constant_block_leaves_the_other_as_it_is_alone():
    text, metadata, _, team = make_tickets(0, 500)
    pairs = [
        (text, table(np.ones((500, 1))).with_embeddings(text.numbers)),
        (metadata, metadata.with_embeddings(text.numbers * 0)),
    ]
    for pair in pairs:
        np.testing.assert_allclose(
            *(fit_mixed_head(rows, team).compute_scores(rows) for rows in pair), atol=0.01
        )


@pytest.mark.parametrize("options", [{}, {"positive": "0"}, {"learner": "logistic"}])
@pytest.mark.filterwarnings("error")
def test_no_values_raise_or_leave_weights_that_are_not_finite(options):
    extremes = np.array([0, 1, 1e-45, -1e-30, 1e19, 3e38, -3e38, np.nan], np.float32)
    rng = np.random.default_rng(0)
    for _ in range(25):
        embeddings = rng.choice(rng.choice(extremes[:-1], 2), size=(12, 3))
        metadata = table(
            rng.choice(rng.choice(extremes, 2), (12, 2)), rng.integers(3, size=(12, 1))
        )
        data = period_data(
            metadata.with_embeddings(embeddings), np.arange(12) % rng.integers(2, 13)
        )
        fit = fit_head([data], Recipe(**{"learner": "lda"} | options), RuntimeOptions())
        if fit.head is None:
            assert fit.reason == "values too extreme to fit"
        else:
            assert all(np.isfinite(array).all() for array in fit.head.to_arrays().values())
