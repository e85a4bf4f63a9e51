"""A window's rows as bin indices to grow trees on, and the conversion of trees to a head.

Libraries see only each input's bin, so no scale, skew or outlier matters to them. Every statistic
here comes from the one window, and is summed in an order that no number of threads changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.heads.base import FloatArray
from tempreg.heads.linear.head import compute_category_keys, find_key_indices
from tempreg.heads.trees.head import LEAF, TreeHead

BIN_COUNT = 255
MAX_CATEGORIES = 2**14
"""The maximum number of categories of one head, over all its columns."""
MAX_LABEL_CODES = 4
"""With more classes, a category's class distribution is projected to this many dimensions."""
_FOLD_COUNT = 5
_PRIOR_ROWS = 20
"""A category counts as having this many more rows, with the whole window's mix of labels."""
_MAX_FLOAT32 = np.finfo(np.float32).max


class Tree(NamedTuple):
    """A tree as libraries describe it. Each array has an item for each node, the root first."""

    left: NDArray[np.integer[Any]]
    """-1 at a leaf."""
    right: NDArray[np.integer[Any]]
    input_index: NDArray[np.integer[Any]]
    last_left_bin: FloatArray
    is_missing_left: NDArray[Any]
    label: NDArray[np.integer[Any]]
    value: FloatArray
    """What a leaf adds to the score of its label."""


@dataclass(frozen=True, eq=False)
class TreeInputs:
    """The binned inputs of some rows. `TreeHead` says what the inputs are."""

    bins: NDArray[np.float32]
    """Shape (rows, inputs), column by column in memory. NaN is missing."""
    edges: NDArray[np.float32]
    """Shape (inputs, BIN_COUNT + 1). Bin ``b`` is above edge ``b``, and not above the next."""
    arrays: dict[str, NDArray[Any]]
    """The arrays by which a head makes the same inputs."""

    @classmethod
    def from_features(
        cls, features: Features, y: NDArray[np.int32], weights: FloatArray, seed: int
    ) -> Self:
        """Fit the inputs to some rows, whose weights have a mean of 1."""
        categories, category_inputs, encoded = _encode_categories(features, y, weights, seed)
        bins = np.asfortranarray(np.concatenate([features.numbers, encoded], axis=1))
        edges = np.array([_bin_column(column) for column in bins.T])
        columns = np.array([features.numbers.shape[1], features.categories.shape[1]], np.uint32)
        arrays: dict[str, NDArray[Any]] = {
            "columns": columns,
            "categories": categories,
            "category_inputs": category_inputs,
        }
        return cls(bins, edges, arrays)

    def build_head(
        self, labels: CategoricalColumn, trees: Sequence[Tree], bias: FloatArray
    ) -> TreeHead:
        """Return the head that scores raw rows as `trees` score their bins."""
        tests, values, targets = zip(*map(self._convert_nodes, trees), strict=True)
        arrays: dict[str, NDArray[Any]] = {
            "tree_sizes": np.array([*map(len, tests)], np.int32),
            "tests": np.concatenate(tests).astype(np.int32),
            "values": np.concatenate(values).astype(np.float32),
            "targets": np.concatenate(targets).astype(np.uint16),
            "bias": bias.astype(np.float32),
        }
        spellings = [labels.spellings[name] for name in labels.names]
        return TreeHead(labels.names, spellings, self.arrays | arrays)

    def _convert_nodes(self, tree: Tree) -> list[NDArray[Any]]:
        """Return a tree's tests, values and targets, with each node's two children side by side."""
        splits = np.flatnonzero(tree.left >= 0)
        tests = np.full(len(tree.left), LEAF)
        values = tree.value.copy()
        targets = tree.label.copy()
        edge = tree.last_left_bin[splits].clip(-1, BIN_COUNT - 1).astype(np.intp) + 1
        tests[splits] = 2 * tree.input_index[splits] + (tree.is_missing_left[splits] == 0)
        values[splits] = self.edges[tree.input_index[splits], edge]
        targets[splits] = 1 + 2 * np.arange(len(splits))
        order = np.append(0, np.stack([tree.left[splits], tree.right[splits]], axis=1))
        return [tests[order], values[order], targets[order]]


def _bin_column(column: NDArray[np.float32]) -> NDArray[np.float32]:
    """Replace each value by its bin, and return the bins' edges."""
    is_present = ~np.isnan(column)
    values, codes, counts = np.unique(column[is_present], return_inverse=True, return_counts=True)
    starts = np.arange(1, len(values))
    if len(values) > BIN_COUNT:  # Then bins hold about equal numbers of rows.
        starts = 1 + np.flatnonzero(
            np.diff((counts.cumsum() - counts // 2 - 1) * BIN_COUNT // len(codes))
        )
    column[is_present] = starts.searchsorted(np.arange(len(values)), "right")[codes]
    below = values[starts - 1]
    above = values[starts]
    middle = below / 2 + above / 2
    edges = np.full(BIN_COUNT + 1, _MAX_FLOAT32)
    edges[0] = -np.inf
    edges[1 : len(starts) + 1] = np.where((below < middle) & (middle < above), middle, below)
    return edges


def _encode_categories(
    features: Features, y: NDArray[np.int32], weights: FloatArray, seed: int
) -> tuple[NDArray[np.uint64], NDArray[np.float32], NDArray[np.float32]]:
    """Return the known categories, the inputs for each, and those of these rows.

    A category's inputs are its rank by frequency, and how its labels differ from the window's.
    For these rows the latter come from other folds, or trees would read a row's own label there.
    """
    keys = compute_category_keys(features)
    distinct, counts = np.unique(keys, return_counts=True)
    # A category in every row tells nothing, and one in a single row could only be memorised.
    counts[counts == len(y)] = 0
    most_frequent = np.argsort(-counts, kind="stable")[: min(MAX_CATEGORIES, (counts > 1).sum())]
    if not len(most_frequent):
        return distinct[:0], np.empty((0, 1), np.float32), np.zeros(keys.shape, np.float32)
    vocabulary = np.sort(distinct[most_frequent])
    ranks = len(most_frequent) - np.argsort(most_frequent)
    # One more index, whose inputs stay zero, represents all unknown categories.
    category_indices = find_key_indices(vocabulary, keys) % (len(vocabulary) + 1)
    cells = category_indices * _FOLD_COUNT + (np.arange(len(y)) % _FOLD_COUNT)[:, None]

    def sum_out_of_fold(amounts: FloatArray) -> FloatArray:
        """Sum by category: outside each fold in turn, and then over all rows."""
        size = (len(vocabulary) + 1) * _FOLD_COUNT
        sums = np.bincount(cells.ravel(), amounts.repeat(keys.shape[1]), size).reshape(
            -1, _FOLD_COUNT
        )
        return np.asarray(sums.sum(axis=1, keepdims=True) - np.pad(sums, [(0, 0), (0, 1)]))

    total_weights = sum_out_of_fold(weights) + _PRIOR_ROWS
    tables = [np.broadcast_to(np.append(ranks, 0)[:, None], total_weights.shape)]
    for code in _create_label_codes(int(y.max()) + 1, seed):
        tables.append(
            sum_out_of_fold(weights * (code[y] - np.average(code[y], weights=weights)))
            / total_weights
        )
    table = np.stack(tables, axis=2).astype(np.float32)
    table[-1] = 0
    return (
        vocabulary,
        table[:-1, -1],
        table[category_indices, cells % _FOLD_COUNT].reshape(len(y), -1),
    )


def _create_label_codes(class_count: int, seed: int) -> FloatArray:
    """Return a few numbers for each class, whose means encode a class distribution."""
    if class_count - 1 <= MAX_LABEL_CODES:
        return np.eye(class_count)[1:]
    return np.random.default_rng(seed).normal(size=(MAX_LABEL_CODES, class_count))
