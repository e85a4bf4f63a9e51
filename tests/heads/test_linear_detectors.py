"""Linear heads for one label against the rest."""

import numpy as np
import pytest
from safetensors.numpy import load, save
from scipy.special import softmax

from tempreg.ensemble.fitting import fit_head
from tempreg.ensemble.metrics import compute_pr_auc
from tempreg.heads.base import DETECTOR_LABELS
from tempreg.heads.linear.head import LinearHead, LinearHeadBatch
from tempreg.heads.linear.learner import MAX_SUBCLASSES
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import clusters, period_data, table


def fit_detector_head(features, labels, **options):
    recipe = Recipe(positive="0", learner="lda", **options)
    return fit_head([period_data(features, labels)], recipe, RuntimeOptions()).head


def compute_head_scores(head, features):
    return LinearHeadBatch([head]).compute_positive_scores(features)[:, 0]


def test_subclasses_separate_positive_label_between_them():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=900)
    features = table((np.array([0, -6, 6])[labels] + rng.normal(size=900))[:, None])
    with_kinds, without = (
        compute_pr_auc(
            compute_head_scores(fit_detector_head(features, options), features), labels == 0
        )
        for options in (labels, labels.clip(max=1))
    )
    assert without < 0.5 < 0.99 < with_kinds


@pytest.mark.parametrize("balance", [False, True])
def test_a_score_is_the_probability_if_both_labels_were_equally_common(balance):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 20_000, p=[0.05, 0.76, 0.19])
    centers = np.array([0, -2, 1])
    index = np.array([[-1.5], [0], [1]])
    features = table((centers[labels] + rng.normal(size=len(labels)))[:, None])
    expected = softmax(-((index - centers) ** 2) / 2 + np.log([1, 0.8, 0.2]), axis=1)[:, 0]
    scores = compute_head_scores(fit_detector_head(features, labels, balance=balance), table(index))
    np.testing.assert_allclose(scores, expected, atol=0.03)


def test_head_with_subclasses_has_two_labels_and_round_trips():
    features, labels = clusters(labels=5, spread=3)
    head = fit_detector_head(features, labels)
    assert (head.labels, len(head.bias)) == (DETECTOR_LABELS, 5)
    scores = compute_head_scores(head, features)
    np.testing.assert_allclose(
        softmax(head.compute_scores(features), axis=1)[:, 1], scores, atol=1e-5
    )
    assert np.array_equal(head.vote(features), scores > 0.5)
    loaded = LinearHead.from_arrays(head.labels, head.spellings, load(save(head.to_arrays())))
    assert np.array_equal(compute_head_scores(loaded, features), scores)


def test_a_scores_bits_do_not_depend_on_other_heads_or_rows():
    features, labels = clusters(600, labels=20, spread=3)
    rows = table(features.numbers[:, :3], labels[:, None] // 4).with_embeddings(features.numbers)
    heads = [fit_detector_head(rows, labels % subclasses) for subclasses in (20, 2, 11)]
    together = LinearHeadBatch(heads).compute_positive_scores(rows)
    assert np.array_equal(together.T, [compute_head_scores(head, rows) for head in heads])
    singly = [
        LinearHeadBatch(heads).compute_positive_scores(rows.take(slice(i, i + 1)))
        for i in range(20)
    ]
    assert np.array_equal(np.concatenate(singly), together[:20])


@pytest.mark.filterwarnings("error")
def test_any_row_gets_a_score_from_0_to_1():
    head = fit_detector_head(*clusters())
    features, _ = clusters(50)
    features.numbers[:] = np.sign(features.numbers) * np.logspace(0, 38, 50)[:, None]
    scores = compute_head_scores(head, features)
    assert (scores.min(), scores.max()) == (0, 1)


@pytest.mark.parametrize(("rows_each", "columns"), [(1, 2), (6, MAX_SUBCLASSES + 1)])
def test_any_number_of_other_labels_makes_a_head_of_bounded_size(rows_each, columns):
    features, _ = clusters(6000)
    assert (
        len(fit_detector_head(features, (np.arange(6000) // rows_each - 50).clip(0)).bias)
        == columns
    )
