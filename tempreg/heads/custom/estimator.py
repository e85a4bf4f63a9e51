"""Heads that are fitted clones of a custom scikit-learn classifier or pipeline."""

import hashlib
import json
import logging
import math
import threading
from base64 import b64decode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.model_selection._search import BaseSearchCV
from sklearn.utils.validation import check_random_state, has_fit_parameter

from tempreg import skops_files
from tempreg.data.categorical import index_classes, parse_names
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.errors import InputError, TempregError
from tempreg.formatting import format_count
from tempreg.heads.base import CannotFitError, FloatArray
from tempreg.heads.custom.input_probe import InputProbe
from tempreg.heads.custom.inputs import EstimatorColumns, UserRows, build_estimator_input
from tempreg.heads.custom.row_errors import REMEDY, predict_rows
from tempreg.heads.custom.sample_weights import (
    WEIGHT_PARAMETER,
    find_weight_parameters,
    fit_weighted,
)
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tempreg.skops_files.traversal import iterate_references

_MIN_PROBABILITY = 1e-12
_RELOAD_TEST_ROWS = 32
_NOT_A_CLASSIFIER = "The estimator predicts values that are not in y. Give a classifier."

_log = logging.getLogger(__name__)
_global_random_lock = threading.RLock()


class EstimatorHead:
    """A fitted classifier. A stored one is loaded only to vote, and only if its types are allowed.

    Attributes
    ----------
    metadata
        What is stored beside it: ``columns``, the ``classes`` that it was given for its labels,
        a detector's ``base_log_odds``, and its libraries' ``versions``.
    """

    def __init__(
        self,
        labels: Sequence[str],
        spellings: Sequence[str],
        metadata: Mapping[str, Any],
        estimator: Any = None,
        content: bytes | None = None,
    ) -> None:
        self.labels = tuple(labels)
        self.spellings = tuple(spellings)
        self.metadata = metadata
        self.estimator = estimator
        self._content = content
        self._probe: InputProbe | None = None

    @cached_property
    def digest(self) -> str:
        """A digest of the classifier as it is stored."""
        stored = b"".join(array.tobytes() for array in self.to_arrays().values())
        return hashlib.sha256(json.dumps(self.labels).encode() + stored).hexdigest()[:32]

    def compute_scores(self, features: Features) -> FloatArray:
        """Return each label's probability, of shape (rows, labels)."""
        probabilities: FloatArray = self._call_estimator("predict_proba", features)
        label_indices = self._get_label_indices(self.estimator.classes_)
        if (label_indices < 0).any():
            raise InputError(_NOT_A_CLASSIFIER)
        return probabilities[:, label_indices.argsort()]

    def vote(self, features: Features) -> NDArray[np.int16]:
        """Return an index into `labels` for each row, or -1 where the prediction is no label."""
        votes = self._get_label_indices(self._call_estimator("predict", features))
        if features.original is not None and (votes < 0).any():
            raise InputError(_NOT_A_CLASSIFIER)
        return votes.astype(np.int16)

    def compute_positive_scores(self, features: Features) -> NDArray[np.float64]:
        """Return a detector's score, which is one half for a row as risky as its window's mean."""
        log_odds = _compute_log_odds(self.compute_scores(features)[:, 1])
        return np.asarray(np.nan_to_num(expit(log_odds - self.metadata["base_log_odds"]), nan=0.5))

    def fill_outputs(
        self,
        predict: Callable[[Features], NDArray[Any]],
        features: Features,
        outputs: NDArray[Any],
    ) -> Exception | None:
        """Write `predict`'s output for each row that the estimator accepts. Return its last error.

        Whether a row is accepted depends on that row and this head alone.
        """
        if features.original is not None:  # A scikit-learn caller expects the estimator's errors.
            outputs[:] = predict(features)
            return None
        if self._probe is None:
            categorical_names = EstimatorColumns(*self.metadata["columns"]).categorical
            self._probe = InputProbe(self.estimator, self.vote, categorical_names, features)
        is_rejected = self._probe.find_rejected_rows(features)
        error = predict_rows(predict, features, np.flatnonzero(~is_rejected), outputs)
        return error or (ValueError("missing or unknown value") if is_rejected.any() else None)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the classifier as a skops file, and its metadata as JSON."""
        if self._content is None:
            self._content = skops_files.dump(self.estimator)
            versions = skops_files.get_library_versions(self._content)
            self.metadata = {**self.metadata, "versions": versions}
        parts = {"about": json.dumps(self.metadata).encode(), "skops": self._content}
        return {name: np.frombuffer(content, np.uint8) for name, content in parts.items()}

    @classmethod
    def from_arrays(
        cls, labels: Sequence[str], spellings: Sequence[str], arrays: Mapping[str, NDArray[Any]]
    ) -> Self:
        """Rebuild a head from the result of `to_arrays`, without loading the classifier."""
        metadata = json.loads(arrays["about"].tobytes())
        return cls(labels, spellings, metadata, content=arrays["skops"].tobytes())

    @classmethod
    def stack(
        cls, heads: Sequence[Self], runtime: RuntimeOptions | None = None
    ) -> _SequentialHeadBatch:
        """Load the heads, to vote one after another."""
        for head in heads:
            head.load_estimator(runtime.allow_types if runtime else ())
        return _SequentialHeadBatch(heads)

    def load_estimator(self, allowed_types: Sequence[str]) -> None:
        """Load the stored classifier, unless it is loaded."""
        if self.estimator is None and self._content is not None:
            versions = self.metadata["versions"]
            self.estimator = skops_files.load(self._content, versions, allowed_types)

    def _call_estimator(self, method: str, features: Features) -> Any:
        self.load_estimator(())
        X = build_estimator_input(features, EstimatorColumns(*self.metadata["columns"]))
        return getattr(self.estimator, method)(X)

    def _get_label_indices(self, values: Any) -> NDArray[np.int32]:
        return parse_names(values).take(slice(None)).remap_codes(self.metadata["classes"])


@dataclass(frozen=True)
class _SequentialHeadBatch:
    heads: Sequence[EstimatorHead]

    def vote(self, features: Features) -> NDArray[np.int16]:
        votes = np.full((len(features), len(self.heads)), -1, np.int16)
        if error := self._fill_outputs("vote", features, votes):
            _log_row_errors(error, votes < 0)
        return votes

    def compute_positive_scores(self, features: Features) -> NDArray[np.float64]:
        scores = np.full((len(features), len(self.heads)), np.nan)
        if error := self._fill_outputs("compute_positive_scores", features, scores):
            _log_row_errors(error, np.isnan(scores))
        return scores

    def _fill_outputs(
        self, method: str, features: Features, outputs: NDArray[Any]
    ) -> Exception | None:
        error = None
        if len(features):
            for head, column in zip(self.heads, outputs.T, strict=True):
                error = head.fill_outputs(getattr(head, method), features, column) or error
        return error


def _log_row_errors(error: Exception, has_no_vote: NDArray[np.bool_]) -> None:
    rows = format_count(int(has_no_vote.any(axis=1).sum()), "row")
    _log.warning(
        f"Your estimator raised {type(error).__name__} on {rows}, so some or all heads cast no "
        f"vote there. {REMEDY}"
    )


@dataclass(frozen=True)
class EstimatorLearner:
    """Fits a clone of `estimator` to each window, seeded by `seed` and the window's period."""

    estimator: Any
    recipe: Recipe
    seed: int = 0
    is_stored: bool = False
    """Whether a head must survive storing and loading, as a registered model's must."""
    is_thread_safe = False  # Some of scikit-learn's solvers share one random stream.
    uses_gpu = False

    def __post_init__(self) -> None:
        if self.recipe.positive is not None and not hasattr(self.estimator, "predict_proba"):
            raise InputError(
                "A detector needs an estimator with predict_proba. "
                "Wrap this one in CalibratedClassifierCV."
            )

    @classmethod
    def from_stored(cls, stored: CustomEstimator, recipe: Recipe, runtime: RuntimeOptions) -> Self:
        """Return the learner of the estimator that a recipe holds."""
        estimator = skops_files.load(b64decode(stored.skops), stored.versions, runtime.allow_types)
        return cls(estimator, recipe, is_stored=True)

    def fit(
        self, data: PeriodData, weights: NDArray[np.float64], runtime: RuntimeOptions
    ) -> EstimatorHead:
        """Fit a head. A clone that fails abstains, or one period's rows could block every fit."""
        names = data.labels.names
        user_rows = data.features.original
        # Labels are numbered, as every library accepts, unless the user's own values are at hand.
        values = np.arange(len(names))
        classes = list(map(str, values))
        arguments = {}
        if isinstance(user_rows, UserRows) and user_rows.y is not None:
            if self.recipe.positive is None:
                values = np.array([*map(index_classes(user_rows.y).get, names)], user_rows.y.dtype)
                classes = list(names)
            if user_rows.sources is not None and self.filters_sources:
                arguments["sources"] = user_rows.sources
        if self.recipe.source and self.filters_sources:
            arguments.setdefault("sources", data.sources.codes)

        columns = EstimatorColumns.from_schema(self.recipe)
        spellings = [data.labels.spellings[name] for name in names]
        metadata: dict[str, Any] = {"columns": list(columns), "classes": classes}
        rng = np.random.default_rng([self.seed, data.period.ordinal % 2**64])
        head = EstimatorHead(names, spellings, metadata, _clone_with_seeds(self.estimator, rng))
        with _seed_global_random_state(rng):
            try:
                X = build_estimator_input(data.features, columns, is_fitting=True)
                y = values[data.labels.codes]
                if np.ptp(weights) and self._weight_parameters:
                    fit_weighted(
                        head.estimator, X, y, weights, self._weight_parameters, **arguments
                    )
                else:
                    head.estimator.fit(X, y, **arguments)
                if self.recipe.positive is not None:
                    base_rate = head.compute_scores(data.features)[:, 1].mean()
                    metadata["base_log_odds"] = float(_compute_log_odds(base_rate))
            except Exception as error:
                raise CannotFitError(f"the estimator raised {type(error).__name__}") from error
            return _reload_head(head, data.features, runtime) if self.is_stored else head

    @property
    def filters_sources(self) -> bool:
        """Whether the estimator takes `sources`, as `TrustedSourcesClassifier` does."""
        return bool(has_fit_parameter(self.estimator, "sources"))

    @cached_property
    def _weight_parameters(self) -> set[str]:
        """The arguments of ``fit`` that take row weights. Logs one warning if there is none."""
        if self.recipe.uses_format_2_rules:
            has_weights = has_fit_parameter(self.estimator, WEIGHT_PARAMETER)
            return {WEIGHT_PARAMETER} if has_weights else set()
        if not (parameters := find_weight_parameters(self.estimator)):
            _log.warning(
                f"{type(self.estimator).__name__} cannot pass sample_weight to its classifier, so "
                "the row weights from --reference are not applied: every row that is kept counts "
                "equally. Use a classifier whose fit takes sample_weight."
            )
        return parameters


def _clone_with_seeds(estimator: Any, rng: np.random.Generator) -> Any:
    estimator = clone(estimator)
    names = sorted(n for n in estimator.get_params() if n.split("__")[-1] == "random_state")
    seeds = rng.integers(2**31, size=len(names))
    return estimator.set_params(**dict(zip(names, seeds.tolist(), strict=True)))


@contextmanager
def _seed_global_random_state(rng: np.random.Generator) -> Iterator[None]:
    """Seed the stream of the parts that ``get_params`` omits, such as a shuffling splitter.

    Otherwise their draws would depend on how many the previous period's fit has made.
    """
    global_rng = check_random_state(None)
    with _global_random_lock:
        state = global_rng.get_state(legacy=False)
        global_rng.seed(rng.integers(2**31))
        try:
            yield
        finally:
            global_rng.set_state(state)


def _reload_head(head: EstimatorHead, features: Features, runtime: RuntimeOptions) -> EstimatorHead:
    """Return `head` as it loads from storage, or raise `CannotFitError` if it would not vote.

    A fitted estimator's types can depend on its rows, so this is checked for every head.
    """
    _clear_search_timings(head.estimator)
    try:
        loaded_head = EstimatorHead.from_arrays(head.labels, head.spellings, head.to_arrays())
        loaded_head.load_estimator(runtime.allow_types)
    except Exception as error:
        # A reason is stored, and another library's message could quote a row.
        cause = str(error).rstrip(".") if isinstance(error, TempregError) else type(error).__name__
        raise CannotFitError(f"the fitted estimator cannot be stored: {cause}") from error
    sample = features.take(slice(None, None, math.ceil(len(features) / _RELOAD_TEST_ROWS)))
    expected_votes, votes = np.full((2, len(sample)), -1, np.int16)
    row_error = head.fill_outputs(head.vote, sample, expected_votes)
    if (expected_votes < 0).all():
        failure = row_error or InputError(_NOT_A_CLASSIFIER)
        raise CannotFitError("the fitted estimator predicts none of its own rows") from failure
    row_error = loaded_head.fill_outputs(loaded_head.vote, sample, votes)
    if not np.array_equal(votes, expected_votes):
        failure = row_error or InputError("Its stored state does not determine its predictions.")
        raise CannotFitError("the fitted estimator predicts differently once stored") from failure
    return loaded_head


def _clear_search_timings(estimator: Any) -> None:
    """Zero the durations that a search records, so that equal rows give an equal digest."""
    for _, _, search in iterate_references(estimator):
        if isinstance(search, BaseSearchCV) and hasattr(search, "cv_results_"):
            search.refit_time_ = 0.0
            for name, column in search.cv_results_.items():
                if name.endswith(("_fit_time", "_score_time")):
                    column[:] = 0


def _compute_log_odds(probabilities: Any) -> Any:
    return logit(np.clip(np.float64(probabilities), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
