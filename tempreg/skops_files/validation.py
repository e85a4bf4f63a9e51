"""Bounds checks on a loaded estimator.

scikit-learn's compiled code follows stored indices and shapes unchecked, so one wrong value would
make ``predict`` crash, loop forever or read other memory. skops checks only types.
"""

from functools import singledispatch
from math import comb
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.interpolate import BSpline
from sklearn.cluster._kmeans import _BaseKMeans
from sklearn.compose import ColumnTransformer
from sklearn.ensemble._gb import BaseGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.binning import _BinMapper
from sklearn.ensemble._hist_gradient_boosting.common import PREDICTOR_RECORD_DTYPE
from sklearn.ensemble._hist_gradient_boosting.gradient_boosting import BaseHistGradientBoosting
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor
from sklearn.metrics._dist_metrics import DistanceMetric64, MinkowskiDistance64
from sklearn.neighbors import BallTree, KDTree
from sklearn.neighbors._base import NeighborsBase
from sklearn.neighbors._kd_tree import NodeData
from sklearn.preprocessing import FunctionTransformer, OrdinalEncoder
from sklearn.svm._base import BaseLibSVM, BaseSVC
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import TREE_LEAF, Tree
from sklearn.utils.validation import check_array

from tempreg.errors import IntegrityError
from tempreg.skops_files.traversal import iterate_references

_OWNERS = {
    Tree: (BaseDecisionTree, "tree_"),
    TreePredictor: (BaseHistGradientBoosting, "_predictors"),
    "_BSpline": (BSpline, "_delegate_to"),
}
"""Types that are validated through their owner, with that owner's class and attribute."""
_TRUSTED_PACKAGES = {"builtins", "functools", "numpy", "scipy", "sklearn"}
_BITSET_WORDS = 8
_MT19937_WORDS = 624
_PHILOX_WORDS = 4


class _ConstraintError(Exception):
    """An object violates the constraint in the message."""


def validate_estimator(estimator: Any) -> None:
    """Raise `IntegrityError` if compiled code could go out of bounds in any part of `estimator`."""
    references = list(iterate_references(estimator))
    objects = {id(value): value for _, _, value in references}.values()
    current = estimator
    try:
        for owner, attribute, current in references:
            _validate_owner(owner, attribute, current)
        for current in objects:
            _validate_methods(current)
            _validate_state(current)
        # This check predicts with `init_`, so it follows the checks of all parts.
        for current in objects:
            if isinstance(current, BaseGradientBoosting) and "estimators_" in vars(current):
                _validate_initial_scores(current)
    except Exception as error:
        cause = error if isinstance(error, _ConstraintError) else "has malformed attributes"
        raise IntegrityError(
            f"The stored estimator is damaged: its {type(current).__name__} {cause}."
        ) from error


def _require(condition: Any, constraint: str) -> None:
    if not np.all(condition):
        raise _ConstraintError(f"needs {constraint}")


def _require_range(name: str, indices: Any, start: Any, stop: int) -> None:
    _require((start <= indices) & (indices < stop), f"valid `{name}` indices below {stop}")


def _require_shape(name: str, array: Any, *shape: int) -> None:
    is_array = isinstance(array, np.ndarray) or sparse.issparse(array)
    _require(is_array and array.shape == shape, f"`{name}` of shape {shape}")


def _require_type(name: str, value: Any, expected_type: type) -> None:
    _require(isinstance(value, expected_type), f"`{name}` of type {expected_type.__name__}")


def _get_package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _validate_owner(owner: Any, attribute: str, value: Any) -> None:
    """Reject a tree that another estimator could call with fewer features than it indexes."""
    expected = _OWNERS.get(type(value)) or _OWNERS.get(type(value).__name__)
    if expected and _get_package(owner) in _TRUSTED_PACKAGES:
        owner_type, owner_attribute = expected
        is_owned = isinstance(owner, owner_type) and attribute == owner_attribute
        _require(is_owned, f"to be the `{owner_attribute}` of a {owner_type.__name__}")


def _validate_methods(value: Any) -> None:
    """Reject an attribute that shadows a method, which could be the one that checks `X`."""
    if _get_package(value) == "sklearn":
        for name in getattr(value, "__dict__", ()):
            _require(not callable(getattr(type(value), name, None)), f"its own method `{name}`")


@singledispatch
def _validate_state(value: Any) -> None:
    """Check one object. Types with no registered function pass no index to compiled code."""


def _validate_splits(
    is_split: NDArray[np.bool_], nodes: NDArray[np.void], fields: tuple[str, str, str], width: int
) -> None:
    """Check a binary tree's `fields`: left child, right child and a feature below `width`."""
    *child_fields, feature_field = fields
    _require(nodes.ndim == 1 and len(nodes), "a root node")
    splits = np.flatnonzero(is_split)
    for field in child_fields:  # A child follows its parent, so every path ends.
        _require_range(field, nodes[field][splits], splits + 1, len(nodes))
    _require_range(feature_field, nodes[feature_field][splits], 0, width)


@_validate_state.register(BaseDecisionTree)
def _validate_decision_tree(estimator: Any) -> None:
    if "tree_" not in vars(estimator):
        return
    tree = estimator.tree_
    width = estimator.n_features_in_
    _require_type("tree_", tree, Tree)
    _require(tree.n_features == width, f"n_features_in_={tree.n_features}")
    _require(tree.n_outputs > 0 and tree.max_n_classes > 0, "a value for each node")
    if (is_categorical := getattr(estimator, "is_categorical_", None)) is not None:
        _require_shape("is_categorical_", is_categorical, width)
    nodes = tree.__getstate__()["nodes"]
    fields = ("left_child", "right_child", "feature")
    _validate_splits(nodes["left_child"] != TREE_LEAF, nodes, fields, width)


@_validate_state.register(BaseGradientBoosting)
def _validate_gradient_boosting(estimator: Any) -> None:
    if "estimators_" not in vars(estimator):
        return
    width = estimator.n_features_in_
    for tree in estimator.estimators_.flat:
        _require_type("estimators_", tree, BaseDecisionTree)
        _require(tree.tree_.n_features == width, f"trees with n_features={width}")


def _validate_initial_scores(estimator: Any) -> None:
    """Check the array to whose columns the trees of one stage add their scores."""
    scores = estimator._raw_predict_init(np.ones((2, estimator.n_features_in_), np.float32))
    _require_shape("init_", scores, 2, estimator.estimators_.shape[1])


@_validate_state.register(BaseHistGradientBoosting)
def _validate_histogram_boosting(estimator: Any) -> None:
    if "_predictors" not in vars(estimator):
        return
    width = estimator.n_features_in_
    _require(not getattr(estimator, "_in_fit", False), "a finished fit")
    if estimator._preprocessor is not None:
        _validate_preprocessor(estimator._preprocessor, width)
    _require_type("_bin_mapper", estimator._bin_mapper, _BinMapper)
    is_categorical = estimator._bin_mapper.is_categorical_
    _require_shape("is_categorical_", is_categorical, width)
    for predictor in (tree for iteration in estimator._predictors for tree in iteration):
        _require_type("_predictors", predictor, TreePredictor)
        nodes = predictor.nodes
        # Compiled code reads the fields by position.
        _require(nodes.dtype.names == PREDICTOR_RECORD_DTYPE.names, "the standard node fields")
        is_split = nodes["is_leaf"] == 0
        _validate_splits(is_split, nodes, ("left", "right", "feature_idx"), width)
        bitsets = predictor.raw_left_cat_bitsets
        _require_shape("raw_left_cat_bitsets", bitsets, len(bitsets), _BITSET_WORDS)
        category_splits = nodes[is_split & (nodes["is_categorical"] != 0)]
        _require_range("bitset_idx", category_splits["bitset_idx"], 0, len(bitsets))
        _require(is_categorical[category_splits["feature_idx"]], "a bitset for each category split")


def _validate_preprocessor(preprocessor: Any, width: int) -> None:
    """Check that the transformer of a histogram model's categories outputs all `width` columns."""
    _require_type("_preprocessor", preprocessor, ColumnTransformer)
    (_, encoder, is_categorical), (_, converter, is_numeric), *_ = preprocessor.transformers_
    _require_type("encoder", encoder, OrdinalEncoder)
    _require_type("numerical", converter, FunctionTransformer)
    function = converter.func
    _require(function.func is check_array and not function.args, "check_array for its numbers")
    for mask in (is_categorical, is_numeric):
        _require_shape("transformers_", mask, width)
        _require(mask.dtype == np.bool_, "boolean column masks")
    _require(is_categorical != is_numeric, "one transformer for each column")


@_validate_state.register(KDTree)
@_validate_state.register(BallTree)
def _validate_neighbor_tree(tree: Any) -> None:
    points, indices, nodes, bounds, _, _, node_count, *_, metric, weights = tree.__getstate__()
    row_count, width = points.shape
    _require(node_count > 0, "a root node")
    _require_shape("idx_array", indices, row_count)
    _require_range("idx_array", indices, 0, row_count)
    _require_shape("node_data", nodes, node_count)
    _require(nodes.dtype.names == NodeData.names, "the standard node fields")
    _require_shape("node_bounds", bounds, 2 if isinstance(tree, KDTree) else 1, node_count, width)
    if weights is not None:
        _require_shape("sample_weight", weights, row_count)
    starts = nodes["idx_start"]
    ends = nodes["idx_end"]
    _require_range("idx_start", starts, 0, row_count + 1)
    _require_range("idx_end", ends, starts, row_count + 1)
    splits = np.flatnonzero(nodes["is_leaf"] == 0)
    left = 2 * splits + 1
    _require_range("node_data", left + 1, 0, node_count)
    _require(ends[left] <= starts[left + 1], "disjoint child nodes")
    is_nested = (starts[splits] <= starts[left]) & (ends[left + 1] <= ends[splits])
    _require(is_nested, "child nodes within their parent")
    _require_type("dist_metric", metric, DistanceMetric64)
    if isinstance(metric, MinkowskiDistance64):
        _require(len(metric.__getstate__()[1]) in (0, width), f"{width} metric weights or none")


@_validate_state.register(NeighborsBase)
def _validate_neighbors(estimator: Any) -> None:
    if "_fit_X" not in vars(estimator):
        return
    row_count = estimator.n_samples_fit_
    _require(row_count > 0, "a training row")
    _require_shape("_fit_X", estimator._fit_X, row_count, estimator.n_features_in_)
    if "classes_" in vars(estimator) and not estimator.outputs_2d_:
        _require_shape("_y", estimator._y, row_count)
        _require_range("_y", estimator._y, 0, len(estimator.classes_))


@_validate_state.register(BaseLibSVM)
def _validate_svm(estimator: Any) -> None:
    if "support_vectors_" not in vars(estimator):
        return
    _require("_impl" not in vars(estimator), "its class's `_impl`")
    (vector_count,) = estimator.support_.shape
    (class_count,) = estimator._n_support.shape
    if isinstance(estimator, BaseSVC):
        _require(class_count > 1, "two classes")
        _require_range("_n_support", estimator._n_support, 0, vector_count + 1)
        _require(estimator._n_support.sum() == vector_count, f"{vector_count} support vectors")
    else:
        _require_shape("_n_support", estimator._n_support, 2)
    if callable(estimator.kernel) or estimator.kernel == "precomputed":
        _require(not estimator._sparse, "a dense kernel matrix")
        _require_range("support_", estimator.support_, 0, estimator.shape_fit_[0])
    else:
        width = estimator.n_features_in_
        _require_shape("support_vectors_", estimator.support_vectors_, vector_count, width)
    coefficients = estimator._dual_coef_
    _require_shape("_dual_coef_", coefficients, class_count - 1, vector_count)
    if estimator._sparse:
        _require(estimator.support_vectors_.format == "csr", "`support_vectors_` in CSR format")
        _require_shape("_dual_coef_.data", coefficients.data, (class_count - 1) * vector_count)
    pair_count = comb(class_count, 2)
    _require_shape("_intercept_", estimator._intercept_, pair_count)
    has_probabilities = estimator._probA.size or getattr(estimator, "_effective_probability", False)
    for name in ("_probA", "_probB"):
        _require_shape(name, getattr(estimator, name), pair_count if has_probabilities else 0)


@_validate_state.register(_BaseKMeans)
def _validate_k_means(estimator: Any) -> None:
    if (centers := vars(estimator).get("cluster_centers_")) is not None:
        _require_shape("cluster_centers_", centers, max(len(centers), 1), estimator.n_features_in_)


@_validate_state.register(sparse.sparray)
@_validate_state.register(sparse.spmatrix)
def _validate_sparse_matrix(matrix: Any) -> None:
    if hasattr(matrix, "indptr"):  # The other formats' constructors check their indices.
        _require(np.diff(matrix.indptr.astype(np.float64)) >= 0, "an ascending `indptr`")
        matrix.check_format(full_check=True)


@_validate_state.register(BSpline)
def _validate_spline(spline: Any) -> None:
    state = getattr(spline, "_delegate_to", spline)
    (knot_count,) = state.t.shape
    _require_range("k", state.k, 0, knot_count // 2)
    _require(np.diff(state.t) >= 0, "ascending knots")
    _require(len(state.c) >= knot_count - state.k - 1, "a coefficient for each basis function")


@_validate_state.register(np.random.RandomState)
@_validate_state.register(np.random.Generator)
def _validate_random_state(rng: Any) -> None:
    is_generator = isinstance(rng, np.random.Generator)
    state = rng.bit_generator.state if is_generator else rng.get_state(legacy=False)
    _require_range("pos", state["state"].get("pos", 0), 0, _MT19937_WORDS + 1)
    _require_range("buffer_pos", state.get("buffer_pos", 0), 0, _PHILOX_WORDS + 1)
