"""Heads of trees: the kernel against the libraries that grew them, and against damaged arrays."""

import pickle
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import xgboost
from safetensors.numpy import load, save

from tempreg.errors import InputError
from tempreg.heads.trees.head import LEAF, TreeHead
from tempreg.heads.trees.learner import (
    TreeLearner,
    compute_log_prior,
    convert_boosted_trees,
    convert_forest_tree,
    grow_random_forest,
    train_booster,
)
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.heads.windows import period_data, table

CPU = RuntimeOptions(device="cpu")
LEARNER = TreeLearner(Recipe(features=("x",), label="y", time="t"))


def make_irregular_table(rows, labels, seed=0, categories=2):
    """Numbers of very different scales, a fifth of them missing, and some categories."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    named = rng.integers(9, size=(rows, categories))
    x[:, 3] = x[:, 3].round()
    x[rng.random(x.shape) < 0.2] = np.nan
    y = (np.nan_to_num(x, nan=2).sum(axis=1) + named.sum(axis=1) / 4).astype(int) % labels
    return table(x * [1, 1e-20, 1e30, 1], named), y


def prepare_window(labels):
    """Rows without categories, whose inputs in training differ on purpose."""
    data = period_data(*make_irregular_table(700, labels, categories=0))
    inputs, rows = LEARNER.prepare_rows(data, np.random.default_rng(1).uniform(0.5, 2, len(data)))
    return data, inputs, rows


@pytest.fixture(scope="module")
def heads():
    """One of large trees and one of small, which the kernel descends in different ways."""
    data = period_data(*make_irregular_table(400, 2))
    inputs, rows = LEARNER.prepare_rows(data, np.ones(len(data)))
    category_values = (
        map(convert_forest_tree, grow_random_forest(rows, 5)),
        convert_boosted_trees(train_booster(rows, 5, CPU), 2),
    )
    return [inputs.build_head(data.labels, list(trees), np.zeros(2)) for trees in category_values]


@pytest.mark.parametrize(("labels", "depth"), [(2, 4), (3, 9)])
def test_boosted_trees_score_as_xgboost_does(instruction_set, labels, depth):
    data, inputs, rows = prepare_window(labels)
    booster = train_booster(rows, 8, CPU, max_depth=depth, min_child_weight=0)
    head = inputs.build_head(
        data.labels, [*convert_boosted_trees(booster, labels)], compute_log_prior(rows)
    )
    start = np.zeros((len(data), 1 if labels == 2 else labels))
    expected_scores = booster.predict(
        xgboost.DMatrix(rows.bins, base_margin=start), output_margin=True
    )
    actual = head.compute_scores(data.features) - compute_log_prior(rows)
    np.testing.assert_allclose(actual[:, 1] if labels == 2 else actual, expected_scores, atol=1e-5)


def test_a_forest_votes_as_scikit_learn_does(instruction_set):
    data, inputs, rows = prepare_window(5)
    some = rows._replace(bins=rows.bins[:400], y=rows.y[:400], weights=rows.weights[:400])
    forest = list(grow_random_forest(some, 7))
    head = inputs.build_head(data.labels, [*map(convert_forest_tree, forest)], np.zeros(5))
    expected_scores = np.zeros((len(data), 5))
    for tree in forest:
        shares = tree.predict_proba(rows.bins)
        expected_scores[np.arange(len(data)), shares.argmax(axis=1)] += np.diff(np.sort(shares))[
            :, -1
        ]
    np.testing.assert_allclose(head.compute_scores(data.features), expected_scores, atol=1e-5)
    assert np.array_equal(
        head.vote(data.features), head.compute_scores(data.features).argmax(axis=1)
    )


def test_the_librarys_tree_is_not_kept_alive():
    [fitted] = grow_random_forest(prepare_window(5)[2], 1)
    assert all(array.base is None for array in convert_forest_tree(fitted))


def test_a_score_depends_on_its_head_and_row_alone(heads, instruction_set):
    features, _ = make_irregular_table(2222, 2, seed=5)
    together = TreeHead.stack(heads, RuntimeOptions(threads=2)).compute_positive_scores(features)
    for head, column in zip(heads, together.T, strict=True):
        alone = TreeHead.stack([head], RuntimeOptions(threads=1))
        for rows in (slice(None), slice(3, 4), slice(1000, 1100), slice(0)):
            assert np.array_equal(
                alone.compute_positive_scores(features.take(rows))[:, 0], column[rows]
            )


def test_the_stored_arrays_keep_their_meaning():
    arrays = {
        "columns": np.array([1, 1], np.uint32),
        "categories": np.array([7], np.uint64),
        "category_inputs": np.array([[3]], np.float32),
        "tree_sizes": np.array([3, 3, 3], np.int32),
        "tests": np.array([0, LEAF, LEAF, 1, LEAF, LEAF, 2, LEAF, LEAF], np.int32),
        "values": np.array([1, 0, 1, 1, 0, 10, 2, 5, 100], np.float32),
        "targets": np.array([1, 1, 1, 1, 1, 1, 1, 0, 1], np.uint16),
        "bias": np.array([0.5, 0], np.float32),
    }
    head = TreeHead.from_arrays("ab", "AB", arrays)
    scores = head.compute_scores(table([[1], [2], [np.nan], [0]], [[7], [8], [7], [0]]))
    assert scores.tolist() == [[0.5, 100], [5.5, 11], [0.5, 110], [5.5, 0]]


def test_a_head_survives_storage_and_pickling(heads):
    features, _ = make_irregular_table(50, 2, seed=2)
    for head in heads:
        stored = TreeHead.from_arrays(head.labels, head.spellings, load(save(head.to_arrays())))
        for copy in (stored, pickle.loads(pickle.dumps(head))):
            assert copy.digest == head.digest
            assert np.array_equal(copy.compute_scores(features), head.compute_scores(features))


def test_voting_imports_no_library_of_trees():
    code = (
        "import sys, tempreg.heads.factory; print({'xgboost', 'sklearn', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_rows_with_other_columns_are_refused(heads):
    with pytest.raises(InputError, match="other columns"):
        heads[0].vote(make_irregular_table(5, 2, categories=1)[0])


def test_damaged_arrays_are_refused_or_harmless(heads):
    rng = np.random.default_rng(0)
    (features, _) = make_irregular_table(80, 2)
    refused = 0
    odd = np.array([-(2**31), -2, -1, 0, 1, 2, 3, 30, 2**15, 2**16 - 1, 2**31 - 1])
    for attempt in range(1500):
        head = heads[attempt % 2]
        arrays = head.to_arrays()
        array = arrays[name := rng.choice(list(arrays))].copy()
        if attempt % 5 == 0:
            array = array[: rng.integers(len(array))]
        elif array.dtype.kind == "f":
            array.flat[rng.integers(array.size)] = rng.choice([np.nan, np.inf, -3e38])
        else:
            array.flat[rng.integers(array.size)] = rng.choice(odd).astype(array.dtype)
        try:
            damaged = TreeHead(head.labels, head.spellings, arrays | {name: array})
        except TypeError, ValueError:
            refused += 1
            continue
        with suppress(InputError):
            assert np.isfinite(damaged.compute_scores(features)).all()
    assert 400 < refused < 1400
