"""The parts of scikit-learn's estimators that load by default, besides those that skops trusts.

A type belongs here only if no state can make it run code, and `validation` checks every index that
compiled code follows in it. SciPy's distributions do not: their ``__setstate__`` calls ``exec``.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from types import ModuleType

_NAMES_BY_LOADER = {
    "ObjectNode": {
        "scipy.interpolate._bsplines": "BSpline _BSpline",
        "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
        "sklearn.compose._column_transformer": "make_column_selector",
        "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
        "sklearn.gaussian_process._gpc": "_BinaryGaussianProcessClassifierLaplace",
        "sklearn.metrics._dist_metrics": "BrayCurtisDistance64 CanberraDistance64 "
        "ChebyshevDistance64 EuclideanDistance64 HammingDistance64 ManhattanDistance64 "
        "MinkowskiDistance64",
        "sklearn.metrics._scorer": "_CurveScorer _MultimetricScorer _PassthroughScorer _Scorer",
        "sklearn.model_selection._search_successive_halving": "HalvingGridSearchCV "
        "HalvingRandomSearchCV",
        "sklearn.multiclass": "_ConstantPredictor",
        "sklearn.neighbors._ball_tree": "BallTree",
        "sklearn.neighbors._kd_tree": "KDTree",
        "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
        "sklearn.utils._metadata_requests": "MetadataRequest MethodMetadataRequest",
    },
    "FunctionNode": {
        "numpy": "max mean median min",
        "sklearn.feature_selection._mutual_info": "mutual_info_classif",
        "sklearn.feature_selection._univariate_selection": "chi2 f_classif",
        "sklearn.utils.validation": "check_array",
    },
    "TypeNode": {"builtins": "object", "numpy": "floating integer number"},
    "DictNode": {"sklearn.utils._bunch": "Bunch"},
    "DTypeNode": {"numpy": "dtype"},
    "PartialNode": {"functools": "partial"},  # Its function is checked as a node of its own.
    "SparseMatrixNode": {
        "scipy.sparse._coo": "coo_array coo_matrix",
        "scipy.sparse._csc": "csc_array csc_matrix",
        "scipy.sparse._csr": "csr_array csr_matrix",
    },
    "TreeNode": {"sklearn.tree._tree": "Tree"},
    "TupleNode": {"sklearn.impute._iterative": "_ImputerTriplet"},
}


@cache
def get_trusted_loaders() -> Mapping[str, set[str]]:
    """Return, by qualified name, the skops loaders through which a type or function is trusted."""
    from sklearn.gaussian_process import kernels
    from sklearn.metrics import get_scorer, get_scorer_names
    from sklearn.model_selection import _split

    loaders = defaultdict[str, set[str]](set)
    for loader, modules in _NAMES_BY_LOADER.items():
        for module, names in modules.items():
            for name in names.split():
                loaders[f"{module}.{name}"].add(loader)
    for name in _iterate_classes(kernels, "diag"):
        loaders[name].add("ObjectNode")
    for name in _iterate_classes(_split, "get_n_splits"):
        loaders[name] |= {"ObjectNode", "TypeNode"}  # RepeatedKFold holds the class KFold.
    for scorer in map(get_scorer, get_scorer_names()):
        function = scorer._score_func
        loaders[f"{function.__module__}.{function.__name__}"].add("FunctionNode")
    return dict(loaders)


def _iterate_classes(module: ModuleType, method: str) -> Iterator[str]:
    """Yield the qualified name of each class of `module` that has `method`."""
    for name, value in vars(module).items():
        if isinstance(value, type) and hasattr(value, method):
            yield f"{module.__name__}.{name}"
