"""Fitting tree heads: sampling, hyperparameters, and the calls to XGBoost and scikit-learn."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.tree import ExtraTreeClassifier
from xgboost import Booster

from tempreg.compute.hardware import get_gpu_name
from tempreg.data.rows import PeriodData
from tempreg.heads.base import CannotFitError, FloatArray
from tempreg.heads.trees.binning import Tree, TreeInputs
from tempreg.heads.trees.head import TreeHead
from tempreg.settings.learner import MAX_TREE_COLUMNS
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

TREE_COUNT = 100
"""In a forest, or for each label that is boosted."""
MAX_CELLS = 2**23
"""Rows times columns. A larger window is sampled, as is one with more rows than these limits."""
MAX_FOREST_ROWS = 2**15
MAX_BOOSTED_ROWS = 2**21
"""Counting each row once for each label."""
MAX_BOOSTED_LABELS = 64
"""Boosting grows trees for each label, so more labels get a forest."""
_COLUMN_SHARE = 0.3
_WIDE_TABLE_BINS = 16
"""Every node searches every bin of every column, which on a wide table is most of the time."""


@dataclass(frozen=True)
class TreeLearner:
    """The learner trees: boosted ones for a detector, and else extremely randomised ones.

    One window has few rows, so both are tuned for low variance.
    """

    options: Recipe
    is_thread_safe = True
    filters_sources = False

    @property
    def uses_gpu(self) -> bool:
        """Only boosting can, and only with a build of XGBoost that has CUDA."""
        return self._uses_boosting(class_count=2) and HAS_CUDA

    def fit(
        self, data: PeriodData, weights: NDArray[np.float64], runtime: RuntimeOptions
    ) -> TreeHead:
        """Fit a head. Its bits do not depend on the number of threads."""
        inputs, rows = self.prepare_rows(data, weights)
        no_bias = np.zeros(rows.class_count)
        if not self._uses_boosting(rows.class_count):
            return inputs.build_head(
                data.labels,
                [*map(convert_forest_tree, grow_random_forest(rows, TREE_COUNT))],
                no_bias,
            )
        trees = convert_boosted_trees(self.fit_booster(rows, runtime), rows.class_count)
        # A detector's scores leave out the window's base rate.
        bias = compute_log_prior(rows) if self.options.positive is None else no_bias
        return inputs.build_head(data.labels, [*trees], bias)

    def prepare_rows(self, data: PeriodData, weights: FloatArray) -> tuple[TreeInputs, BinnedRows]:
        """Weight, sample and bin a window's rows."""
        features = data.features
        y = data.labels.codes
        seed = int(data.digest[:15], 16)
        if self.options.balance:
            weights = weights / np.bincount(y, weights)[y]
        class_count = len(data.labels.names)
        max_row_count = min(
            MAX_BOOSTED_ROWS // class_count
            if self._uses_boosting(class_count)
            else MAX_FOREST_ROWS,
            MAX_CELLS // (features.numbers.shape[1] + features.categories.shape[1]),
        )
        if len(y) > max_row_count:
            is_kept, weights = _subsample_rows(y, weights, max_row_count, seed)
            features = features.take(is_kept)
            y = y[is_kept]
        weights = weights / weights.mean()
        inputs = TreeInputs.from_features(features, y, weights, seed)
        codes = np.nan_to_num(inputs.bins, nan=-1)
        if (codes == codes[0]).all():
            raise CannotFitError("the same features in every row")
        return inputs, BinnedRows(inputs.bins, y, weights, class_count, seed)

    def fit_booster(self, rows: BinnedRows, runtime: RuntimeOptions) -> Booster:
        """Boost trees on prepared rows."""
        return train_booster(
            rows,
            TREE_COUNT,
            runtime,
            colsample_bynode=_COLUMN_SHARE,
            **self._get_hyperparameters(rows),
        )

    def _uses_boosting(self, class_count: int) -> bool:
        return self.options.positive is not None

    def _get_hyperparameters(self, rows: BinnedRows) -> dict[str, float]:
        return {"max_depth": 4, "eta": 0.1, "max_delta_step": 0.5} | _compute_penalties(
            rows, max_penalty=30
        )


class BaselineTreeLearner(TreeLearner):
    """Boosted trees with settings for all of history: what a team would deploy without a vote."""

    def _uses_boosting(self, class_count: int) -> bool:
        return class_count <= MAX_BOOSTED_LABELS

    def _get_hyperparameters(self, rows: BinnedRows) -> dict[str, float]:
        hyperparameters: dict[str, float] = {"max_depth": 6}
        if rows.bins.shape[1] > MAX_TREE_COLUMNS:
            hyperparameters["max_bin"] = _WIDE_TABLE_BINS
        if rows.class_count > 2:
            return hyperparameters | {"eta": 0.2, "min_child_weight": 0.1}
        return hyperparameters | {"eta": 0.05} | _compute_penalties(rows, max_penalty=100)


def _compute_penalties(rows: BinnedRows, max_penalty: float) -> dict[str, float]:
    """Penalise small leaves, but less where the rarer class has so few rows that all are small."""
    penalty = min(1 + float(np.bincount(rows.y, rows.weights).min()) / 10, max_penalty)
    return {"reg_lambda": penalty, "min_child_weight": penalty / max_penalty}


def _subsample_rows(
    y: NDArray[np.int32], weights: FloatArray, max_row_count: int, seed: int
) -> tuple[NDArray[np.bool_], FloatArray]:
    """Select about `max_row_count` rows, weighted so that each class keeps its total.

    Only the common classes are subsampled, and none is lost.
    """
    counts = np.bincount(y)
    sorted_counts = np.sort(counts)
    quota = (
        (max_row_count - (sorted_counts.cumsum() - sorted_counts))
        // np.arange(len(sorted_counts), 0, -1)
    ).max(initial=1)
    order = np.lexsort((np.random.default_rng(seed).random(len(y)), y))
    is_kept = np.empty(len(y), np.bool_)
    is_kept[order] = np.arange(len(y)) - (counts.cumsum() - counts).repeat(counts) < quota
    weight_factors = np.bincount(y, weights) / np.bincount(y[is_kept], weights[is_kept])
    return is_kept, weights[is_kept] * weight_factors[y[is_kept]]


MAX_LEAVES = 1024
MAX_DEPTH = 32
HAS_CUDA = bool(xgboost.build_info()["USE_CUDA"])


class BinnedRows(NamedTuple):
    """The training data of the trees."""

    bins: NDArray[np.float32]
    y: NDArray[np.int32]
    """Every class below `class_count` occurs."""
    weights: FloatArray
    """Positive, with mean 1."""
    class_count: int
    seed: int


def grow_random_forest(rows: BinnedRows, tree_count: int) -> Iterator[ExtraTreeClassifier]:
    """Yield extremely randomised trees one by one, since each holds nodes times classes values."""
    # scikit-learn warns if most labels occur once. Taking every row twice changes no tree.
    row_indices = (
        np.arange(len(rows.y)).repeat(2) if 2 * rows.class_count > len(rows.y) else slice(None)
    )
    bins = rows.bins[row_indices]
    y = rows.y[row_indices]
    weights = rows.weights[row_indices]
    rng = np.random.RandomState()  # Making one takes longer than growing a small tree.
    for seed in np.random.default_rng(rows.seed).integers(2**31, size=tree_count).tolist():
        rng.seed(seed)
        tree = ExtraTreeClassifier(max_leaf_nodes=MAX_LEAVES, max_depth=MAX_DEPTH, random_state=rng)
        yield tree.fit(bins, y, weights)


def convert_forest_tree(fitted: ExtraTreeClassifier) -> Tree:
    """Return a tree whose leaves add the margin of their majority class over the runner-up."""
    tree = fitted.tree_
    shares = tree.value[:, 0]
    second, first = np.partition(shares, -2, axis=1)[:, -2:].T
    return Tree(  # Of copies, since a view would keep every label's shares in memory.
        tree.children_left.copy(),
        tree.children_right.copy(),
        tree.feature.copy(),
        np.floor(tree.threshold),
        tree.missing_go_to_left.copy(),
        shares.argmax(axis=1),
        first - second,
    )


def train_booster(
    rows: BinnedRows, round_count: int, runtime: RuntimeOptions, **hyperparameters: Any
) -> xgboost.Booster:
    """Fit XGBoost to the log-odds minus the log-prior, on one thread so that sums repeat."""
    on_gpu = HAS_CUDA and get_gpu_name(runtime)
    device = runtime.device.replace("auto", "cuda") if on_gpu else "cpu"
    hyperparameters |= {"device": device, "nthread": 1, "seed": rows.seed % 2**31}
    prior = compute_log_prior(rows)
    if rows.class_count == 2:
        hyperparameters["objective"] = "binary:logistic"
        base_margin = np.full(len(rows.y), prior[1] - prior[0])
    else:
        hyperparameters |= {"objective": "multi:softprob", "num_class": rows.class_count}
        base_margin = np.tile(prior, (len(rows.y), 1))
    matrix = xgboost.DMatrix(
        rows.bins, rows.y, weight=rows.weights, base_margin=base_margin, nthread=1
    )
    return xgboost.train(hyperparameters, matrix, round_count)


def compute_log_prior(rows: BinnedRows) -> FloatArray:
    """Return the logarithm of each label's share of the weight."""
    return np.log(np.bincount(rows.y, rows.weights) / len(rows.y))


def convert_boosted_trees(booster: xgboost.Booster, class_count: int) -> Iterator[Tree]:
    """Yield the trees of an XGBoost model, from its documented JSON form."""
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    for tree, label in zip(model["trees"], model["tree_info"], strict=True):
        # That is a leaf's value, or the number below which a row goes left.
        conditions = np.array(tree["split_conditions"], np.float64)
        yield Tree(
            np.array(tree["left_children"]),
            np.array(tree["right_children"]),
            np.array(tree["split_indices"]),
            np.ceil(conditions) - 1,
            np.array(tree["default_left"]),
            np.full(len(conditions), 1 if class_count == 2 else label),
            conditions,
        )
