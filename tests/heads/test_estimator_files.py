"""Damaged estimator files are refused on loading, before compiled code follows their indices."""

import io
import json
from functools import partial
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer
from sklearn.random_projection import SparseRandomProjection
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.validation import check_array

from tempreg import skops_files
from tempreg.errors import InputError, IntegrityError
from tempreg.skops_files.validation import validate_estimator

pytestmark = pytest.mark.filterwarnings("ignore")
Y = np.arange(90) % 3
X = np.eye(3)[Y] + np.random.default_rng(0).normal(size=(90, 3))
CATEGORICAL_X = pd.DataFrame({"x": X[:, 0], "c": pd.Categorical(Y)})
TREE = partial(DecisionTreeClassifier, max_depth=2)
BOOSTING = partial(GradientBoostingClassifier, n_estimators=1)
HISTOGRAM = partial(HistGradientBoostingClassifier, max_iter=1)
KD_TREE = partial(KNeighborsClassifier, algorithm="kd_tree")
BALL_TREE = partial(KNeighborsClassifier, algorithm="ball_tree", p=3)
BRUTE_FORCE = partial(KNeighborsClassifier, algorithm="brute")


def fit_estimator(factory):
    return factory().fit(CATEGORICAL_X if factory is HISTOGRAM else X, Y)


def load_file(content):
    return skops_files.load(content, {}, ())


def edit_schema(estimator, edit):
    """Return the file of `estimator` after `edit` has changed its schema and its members."""
    with ZipFile(io.BytesIO(skops_files.dump(estimator))) as source:
        members = {name: source.read(name) for name in source.namelist()}
    schema = json.loads(members.pop("schema.json"))
    edit(schema, members)
    with ZipFile(content := io.BytesIO(), "w") as target:
        for name, member in (members | {"schema.json": json.dumps(schema)}).items():
            target.writestr(name, member)
    return content.getvalue()


def edit_array(estimator, path, edit):
    """Return the file of `estimator` with `edit` applied to the array at the dotted `path`."""

    def replace_member(node, members):
        for key in path.split("."):
            children = node["content"]
            while isinstance(children, dict) and "__loader__" in children:
                children = children["content"]
            node = children[int(key) if key.isdigit() else key]
        array = np.load(io.BytesIO(members[node["file"]]))
        np.save(member := io.BytesIO(), edit(array))
        members[node["file"]] = member.getvalue()

    return edit_schema(estimator, replace_member)


def set_first(value, field=...):
    def edit(array):
        array[field][0] = value
        return array

    return edit


def drop_last(array):
    return array[..., :-1].copy()


@pytest.mark.parametrize(
    ("factory", "path", "edit", "message"),
    [
        (TREE, "tree_.nodes", set_first(10**6, "left_child"), "left_child"),
        (TREE, "tree_.nodes", set_first(0, "right_child"), "right_child"),
        (TREE, "tree_.nodes", set_first(-1, "right_child"), "right_child"),
        (TREE, "tree_.nodes", set_first(3, "feature"), "feature"),
        (TREE, "tree_.values", drop_last, "ValueError"),
        (HISTOGRAM, "_predictors.0.0.nodes", set_first(99, "left"), "left"),
        (HISTOGRAM, "_predictors.0.0.nodes", set_first(0, "right"), "right"),
        (HISTOGRAM, "_predictors.0.0.nodes", set_first(2, "feature_idx"), "feature_idx"),
        (HISTOGRAM, "_predictors.0.0.nodes", set_first(1, "feature_idx"), "a bitset for each"),
        (HISTOGRAM, "_predictors.0.0.nodes", set_first(9, "bitset_idx"), "bitset_idx"),
        (HISTOGRAM, "_predictors.0.0.nodes", lambda nodes: nodes[:0], "a root node"),
        (HISTOGRAM, "_predictors.0.0.raw_left_cat_bitsets", drop_last, "raw_left_cat_bitsets"),
        (HISTOGRAM, "_bin_mapper.is_categorical_", drop_last, "is_categorical_"),
        (HISTOGRAM, "is_categorical_", np.zeros_like, "one transformer for each column"),
        (KD_TREE, "_tree.1", set_first(90), "idx_array"),
        (KD_TREE, "_tree.2", set_first(91, "idx_end"), "idx_end"),
        (KD_TREE, "_tree.2", drop_last, "node_data"),
        (KD_TREE, "_tree.2", np.zeros_like, "node_data"),
        (KD_TREE, "_tree.3", drop_last, "node_bounds"),
        (BALL_TREE, "_tree.2", set_first(-1, "idx_start"), "idx_start"),
        (BALL_TREE, "_tree.11.1", lambda _: np.ones(2), "metric weights"),
        (BRUTE_FORCE, "_y", set_first(3), "_y"),
        (BRUTE_FORCE, "_fit_X", drop_last, "_fit_X"),
        (SVC, "_n_support", set_first(-1), "_n_support"),
        (SVC, "support_", drop_last, "support vectors"),
        (SVC, "support_vectors_", drop_last, "support_vectors_"),
        (SVC, "_dual_coef_", drop_last, "_dual_coef_"),
        (SVC, "_intercept_", drop_last, "_intercept_"),
        (SVC, "_probA", lambda _: np.ones(1), "_probA"),
        (partial(KMeans, 2), "cluster_centers_", drop_last, "cluster_centers_"),
        (SplineTransformer, "bsplines_.0.0.c", lambda c: c[:1], "coefficient"),
    ],
)
def test_damaged_array_is_refused(factory, path, edit, message):
    estimator = fit_estimator(factory)
    assert type(load_file(edit_array(estimator, path, np.copy))) is type(estimator)
    with pytest.raises(IntegrityError, match=message):
        load_file(edit_array(estimator, path, edit))


@pytest.mark.parametrize(
    ("factory", "attribute", "value", "message"),
    [
        (TREE, "n_features_in_", 1, "n_features_in_=3"),
        (TREE, "_validate_X_predict", partial(check_array), "its own method"),
        (BOOSTING, "n_features_in_", 1, "trees with n_features=1"),
        (BOOSTING, "init_", DummyClassifier().fit(X, np.arange(90) % 4), "init_"),
        (HISTOGRAM, "_in_fit", True, "a finished fit"),
        (SVC, "kernel", "precomputed", "support_"),
    ],
)
def test_inconsistent_attribute_is_refused(factory, attribute, value, message):
    estimator = fit_estimator(factory)
    vars(estimator).update({attribute: value, "shape_fit_": (3, 3)})
    with pytest.raises(IntegrityError, match=message):
        load_file(skops_files.dump(estimator))


def test_tree_outside_its_estimator_is_refused():
    pipeline = make_pipeline(fit_estimator(TREE).tree_)
    with pytest.raises(IntegrityError, match="`tree_` of a BaseDecisionTree"):
        load_file(skops_files.dump(pipeline))


@pytest.mark.parametrize(("name", "value"), [("indices", 3), ("indices", -1), ("indptr", 99)])
def test_sparse_index_out_of_bounds_is_refused(name, value):
    projection = SparseRandomProjection(2, density=0.99, random_state=0).fit(X)
    getattr(projection.components_, name)[1] = value
    with pytest.raises(IntegrityError, match="its csr"):
        load_file(skops_files.dump(projection))


def test_random_state_position_out_of_bounds_is_refused():
    def set_position(schema, _):
        state = schema["content"]["content"]["_random_state"]["content"]["content"]["state"]
        state["content"]["pos"]["content"] = "9999"

    network = MLPClassifier(1, max_iter=1, random_state=0).fit(X, Y)
    with pytest.raises(IntegrityError, match="damaged"):
        load_file(edit_schema(network, set_position))


def test_trusted_function_cannot_be_called_on_loading():
    def convert_to_call(schema, _):
        arguments = schema["content"]["args"]
        schema["content"]["func"] |= {
            "__loader__": "ConstructorFromReduceNode",
            "content": arguments,
        }

    with pytest.raises(InputError, match=r"could run code: sklearn\.utils\.validation"):
        load_file(edit_schema(partial(check_array), convert_to_call))


def test_truncated_file_is_refused():
    with pytest.raises(IntegrityError, match="BadZipFile"):
        load_file(skops_files.dump(fit_estimator(TREE))[:-30])


def test_traversal_does_not_create_namespace_of_partial():
    """That would change the digest of every histogram model with categories."""
    function = partial(check_array)
    skops_files.dump(function)
    validate_estimator(function)
    assert function.__reduce__()[2][-1] is None
