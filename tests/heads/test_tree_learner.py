"""What the learners of trees learn, and that it depends on their window alone."""

import numpy as np
import pytest

from tempreg.ensemble.fitting import fit_head, fit_heads
from tempreg.heads.trees import learner as tree_learner
from tempreg.heads.trees.head import TreeHead
from tempreg.heads.trees.learner import BaselineTreeLearner, TreeLearner
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import accuracy, period_data, table

CPU = RuntimeOptions(device="cpu")
CLASSIFIER = Recipe(features=("x",), label="y", time="t", learner="trees")
DETECTOR = CLASSIFIER.replace(positive="1")
each_kind = pytest.mark.parametrize(
    "learner",
    [TreeLearner(CLASSIFIER), TreeLearner(DETECTOR), BaselineTreeLearner(CLASSIFIER)],
    ids=["forest", "detector", "pooled"],
)


def fit_tree_head(learner, features, y):
    data = period_data(features, y)
    return learner.fit(data, np.ones(len(data)), CPU)


def make_numeric_task(rng):
    x = rng.normal(size=(600, 2))
    return table(np.exp(15 * x)), (x[:, 0] > 0.5) | (abs(x[:, 1]) > 1)


def make_missing_value_task(rng):
    x = rng.normal(size=(600, 2))
    y = rng.random(600) < 0.4
    x[y, 0] = np.nan
    return table(x), y


def make_categorical_task(rng):
    """Beside a column of customers who have two or three rows each, and tell nothing."""
    named = rng.integers([12, 250], size=(600, 2))
    return table(categories=named), np.isin(named[:, 0], [0, 3, 4, 9])


@each_kind
@pytest.mark.parametrize(
    "draw", [make_numeric_task, make_missing_value_task, make_categorical_task]
)
def test_trees_learn_each_feature_type(learner, draw):
    (features, y), (fresh, truth) = (draw(np.random.default_rng(seed)) for seed in (0, 1))
    assert (
        accuracy(fit_tree_head(learner, features, y.astype(int)), fresh, truth.astype(int)) > 0.96
    )


def test_category_encoding_does_not_leak_labels():
    rng = np.random.default_rng(0)
    data = period_data(table(categories=np.arange(2000)[:, None] // 2), rng.integers(2, size=2000))
    _, rows = TreeLearner(DETECTOR).prepare_rows(data, np.ones(len(data)))
    assert abs(np.corrcoef(rows.bins[:, 1], rows.y)[0, 1]) < 0.1


@each_kind
def test_heavier_rows_win(learner):
    x = np.arange(300) % 3
    data = period_data(table(x[:, None]), np.arange(300) // 3 % 2)
    favoured = data.features.numbers[:, 0] == 1
    head = learner.fit(data, np.where(data.labels.codes == favoured, 5.0, 1), CPU)
    assert head.vote(table([[0], [1], [2]])).tolist() == [0, 1, 0]


@pytest.mark.parametrize("learner", [TreeLearner(DETECTOR), BaselineTreeLearner(DETECTOR)])
@pytest.mark.parametrize("negatives", [200, 4000])
def test_a_detector_scores_as_if_both_labels_were_equally_common(learner, negatives):
    x = np.r_[np.repeat([0, 0, 0, 1], negatives // 4), np.repeat([0, 1, 1, 1], 50)]
    head = fit_tree_head(learner, table(x[:, None]), np.repeat([0, 1], [negatives, 200]))
    scores = TreeHead.stack([head]).compute_positive_scores(table([[0], [1]]))
    np.testing.assert_allclose(scores[:, 0], [0.25, 0.75], atol=0.02)


@pytest.mark.parametrize("recipe", [CLASSIFIER, DETECTOR])
def test_a_head_is_the_same_on_any_thread_and_after_any_other(recipe, monkeypatch):
    monkeypatch.setattr(tree_learner, "TREE_COUNT", 20)
    rng = np.random.default_rng(0)
    windows = [
        [period_data(table(rng.normal(size=(rows, 6)), x % 7), x[:, 0] % 2)]
        for rows in (900, 200, 500, 50)
        for x in [rng.integers(99, size=(rows, 2))]
    ]
    in_turn = [fit_head(window, recipe, CPU).head.digest for window in windows]
    at_once = fit_heads(windows[::-1], recipe, RuntimeOptions(device="cpu", threads=3))
    assert [fit.head.digest for fit in at_once][::-1] == in_turn


def test_a_flood_is_sampled_and_its_rare_labels_are_kept_whole(monkeypatch):
    monkeypatch.setattr(tree_learner, "MAX_FOREST_ROWS", 300)
    y = np.repeat([0, 1, 2, 3], [3000, 1000, 19, 1])
    data = period_data(table(np.arange(len(y))[:, None]), y)
    _, rows = TreeLearner(CLASSIFIER).prepare_rows(data, np.ones(len(y)))
    assert np.bincount(rows.y).tolist() == [140, 140, 19, 1]
    np.testing.assert_allclose(np.bincount(rows.y, rows.weights) / 300, np.bincount(y) / len(y))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("learner", [TreeLearner(CLASSIFIER), BaselineTreeLearner(CLASSIFIER)])
def test_extreme_values_and_a_label_for_each_row_are_fitted_exactly(learner, monkeypatch):
    monkeypatch.setattr(tree_learner, "TREE_COUNT", 3)
    largest = np.finfo(np.float32).max
    min_accuracy = np.finfo(np.float32).smallest_subnormal
    odd = [
        largest,
        -largest,
        np.nextafter(largest, 0),
        min_accuracy,
        2 * min_accuracy,
        -min_accuracy,
        0,
        np.nan,
    ]
    x = np.r_[odd, 1 + np.arange(70) * 2.0**-23]
    features = table(np.c_[x, np.full(len(x), np.nan)])
    assert accuracy(fit_tree_head(learner, features, range(len(x))), features, range(len(x))) == 1


@pytest.mark.parametrize("recipe", [CLASSIFIER, DETECTOR])
def test_a_window_with_nothing_to_learn_from_abstains(recipe):
    features = table([[1, np.nan]] * 20, np.c_[np.full(20, 5), np.arange(20)])
    fit = fit_head([period_data(features, np.arange(20) % 2)], recipe, CPU)
    assert fit.reason == "the same features in every row"
