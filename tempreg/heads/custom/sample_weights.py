"""Passing row weights to the classifier inside a pipeline, a search or a calibrator."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import clone, config_context
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE, RFECV
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from tempreg.process_state import share_between_threads

WEIGHT_PARAMETER = "sample_weight"


def find_weight_parameters(estimator: Any) -> set[str]:
    """Return the arguments of ``estimator.fit`` by which row weights reach its classifier.

    The set is empty if there is no such route. Transformers are not weighted.
    """
    match estimator:
        case Pipeline(steps=[*transformers, (name, classifier)]):
            if any(hasattr(step, "fit_resample") for _, step in transformers):
                return set()  # The classifier gets other rows than those that were weighted.
            return {f"{name}__{parameter}" for parameter in find_weight_parameters(classifier)}
        case BaseSearchCV():
            return _find_common_parameters(_iterate_candidates(estimator))
        case CalibratedClassifierCV() if estimator.estimator is not None:
            parameters = find_weight_parameters(estimator.estimator)
            return parameters and parameters | {WEIGHT_PARAMETER}
        case RFE() if not isinstance(estimator, RFECV):
            return find_weight_parameters(estimator.estimator)
        case VotingClassifier() | StackingClassifier():
            members = [member for _, member in estimator.estimators if member != "drop"]
            if getattr(estimator, "final_estimator", None) is not None:
                members.append(estimator.final_estimator)
            return _find_common_parameters(members) & {WEIGHT_PARAMETER}
    return {WEIGHT_PARAMETER} if has_fit_parameter(estimator, WEIGHT_PARAMETER) else set()


def fit_weighted(
    estimator: Any,
    X: Any,
    y: NDArray[Any],
    weights: NDArray[np.float64],
    parameters: Iterable[str],
    **arguments: Any,
) -> Any:
    """Fit `estimator`, with `weights` scaled to a mean of 1 as each of `parameters`."""
    weight_arguments = dict.fromkeys(parameters, weights / weights.mean())
    # With metadata routing enabled, a pipeline would reject arguments named step__parameter.
    with config_context(enable_metadata_routing=False), _ignore_calibrator_warning():
        return estimator.fit(X, y, **weight_arguments, **arguments)


@share_between_threads
@contextmanager
def _ignore_calibrator_warning() -> Iterator[None]:
    """Silence a calibrator, which does not know that its pipeline is weighted by another name."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Since .* does not appear to accept sample_weight")
        yield


def _find_common_parameters(estimators: Iterable[Any]) -> set[str]:
    return set.intersection(*map(find_weight_parameters, estimators))


def _iterate_candidates(search: Any) -> Iterator[Any]:
    """Yield a search's estimator, and a copy for each step that its grid can substitute."""
    yield search.estimator
    grids = getattr(search, "param_grid", None) or getattr(search, "param_distributions", [])
    for grid in [grids] if isinstance(grids, dict) else grids:
        for name, values in grid.items():
            for value in values if isinstance(values, list | tuple) else ():
                if hasattr(value, "fit"):
                    yield clone(search.estimator).set_params(**{name: value})
