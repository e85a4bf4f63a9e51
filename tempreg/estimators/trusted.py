"""A scikit-learn classifier that leaves out the sources whose labels the others contradict."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from tempreg.discrepancy.decisions import reports_majority_dropped
from tempreg.discrepancy.source_filter import evaluate_sources
from tempreg.encoders import Encoder
from tempreg.errors import InputError
from tempreg.estimators.discrepancy_matrix import SourceColumn, read_arrays
from tempreg.estimators.inputs import check_targets, infer_positional_schema
from tempreg.heads.custom.sample_weights import find_weight_parameters, fit_weighted
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions


def _create_method_check(method: str) -> Callable[[TrustedSourcesClassifier], bool]:
    return lambda self: self.estimator is None or hasattr(self.estimator, method)


class TrustedSourcesClassifier(MetaEstimatorMixin, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Fit any classifier to the rows of the trusted sources alone.

    Parameters
    ----------
    estimator
        It gets the trusted rows of `X` as they are. By default, logistic regression on
        standardised columns, or on the TF-IDF of texts.
    source_filter : {"consensus", "pairwise"}, default "consensus"
        How sources are tested. consensus drops those whose labels the others contradict.
        pairwise drops those that are far from most others.
    discrepancy, compare, source_tolerance, source_threshold, min_source_rows
        The pairwise rule's options; giving one selects that rule. None takes the default.
    reference_penalty
        With a `reference`, a larger value spreads the weight over more sources.
    embeddings
        The columns of `X` share one scale, rather than each having its own.
    encoder, device, threads
        The model by which the filter reads texts, and the hardware that it uses.

    Attributes
    ----------
    trusted_ : Series of bool, by source
    scores_ : Series of float, by source
        From 0 to 1; higher is worse. It is the share of a source's labels that the others
        contradict beyond the usual, or the distance to the median source or to the reference.
    reasons_ : dict of str, by source
        Why each of the untrusted sources was left out.
    weights_ : Series of float, by source
        The weight of each of its rows.
    note_ : str or None
        A caveat on the decisions, such as that the sources are too small to judge well.
    estimator_, classes_
        The fitted clone of `estimator`, and its classes.
    """

    __metadata_request__fit: ClassVar = {"sources": True, "reference": True}

    def __init__(
        self,
        estimator: Any = None,
        *,
        source_filter: str | None = None,
        discrepancy: str | None = None,
        compare: str | None = None,
        source_tolerance: float | None = None,
        source_threshold: str | float | None = None,
        min_source_rows: int | None = None,
        reference_penalty: float | None = None,
        embeddings: bool = False,
        encoder: str | None = None,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.source_filter = source_filter
        self.discrepancy = discrepancy
        self.compare = compare
        self.source_tolerance = source_tolerance
        self.source_threshold = source_threshold
        self.min_source_rows = min_source_rows
        self.reference_penalty = reference_penalty
        self.embeddings = embeddings
        self.encoder = encoder
        self.device = device
        self.threads = threads

    def fit(
        self, X: Any, y: Any, sources: Any = None, reference: tuple[Any, Any] | None = None
    ) -> Self:
        """Evaluate the sources, and fit the estimator to the trusted ones.

        Parameters
        ----------
        X : array of shape (rows, features), DataFrame, or list of texts
        y, sources : array of shape (rows,)
            Each row's label and source. Without `sources` nothing is left out, with a warning.
        reference : (X, y), optional
            Trusted rows. Sources are then weighted by their distance to these. An estimator that
            takes no `sample_weight` gets a matching share of each source's rows.
        """
        options = self.get_params(deep=False)
        recipe = infer_positional_schema(
            X, Recipe.from_options(options), embeddings=self.embeddings
        )
        runtime = RuntimeOptions.from_options(options)
        encoder = Encoder(recipe, runtime)
        features, labels = read_arrays(self, X, y, recipe, encoder)
        if sources is None:
            warnings.warn("fit got no `sources`, so no row is left out.", stacklevel=2)
            sources = np.zeros(len(features), np.int8)
        source_column = SourceColumn.from_values(sources, len(features))
        reference_arrays = reference and read_arrays(self, *reference, recipe, encoder, reset=False)
        result = evaluate_sources(
            features, labels, source_column.names, recipe, runtime, reference_arrays
        )
        if not result.weights.any():
            raise InputError(
                f"{result.decisions.note} Try source_filter='consensus', or "
                "a `reference` of trusted rows."
            )

        estimator = (
            _create_default_estimator(recipe) if self.estimator is None else clone(self.estimator)
        )
        weights = result.weights[source_column.names.codes]
        self.estimator_ = _fit_trusted_rows(
            estimator, X, check_targets(X, y), weights, source_column.names.codes
        )
        self.classes_ = self.estimator_.classes_
        self.weights_ = pd.Series(result.weights[source_column.order], source_column.index)
        self.scores_ = pd.Series(result.scores[source_column.order], source_column.index)
        self.trusted_ = self.weights_ > 0
        self.note_ = result.decisions.note
        reasons = zip(source_column.index, map(result.get_reason, source_column.order), strict=True)
        self.reasons_ = {source: reason for source, reason in reasons if reason}
        if reports_majority_dropped(self.note_):
            warnings.warn(str(self.note_), stacklevel=2)
        return self

    def predict(self, X: Any) -> Any:
        """Return the fitted estimator's labels, of shape (rows,)."""
        return self._call_estimator("predict", X)

    @available_if(_create_method_check("predict_proba"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        """Return the fitted estimator's probabilities, of shape (rows, classes)."""
        return self._call_estimator("predict_proba", X)

    @available_if(_create_method_check("decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Any:
        """Return the fitted estimator's scores."""
        return self._call_estimator("decision_function", X)

    def _call_estimator(self, method: str, X: Any) -> Any:
        check_is_fitted(self)
        return getattr(self.estimator_, method)(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = (
            self.estimator is None or get_tags(self.estimator).input_tags.allow_nan
        )
        return tags


def _create_default_estimator(schema: DatasetSchema) -> Any:
    preprocessor = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    if schema.text:
        preprocessor = TfidfVectorizer()
    elif schema.features:
        preprocessor = make_column_transformer(
            (preprocessor, make_column_selector(dtype_include="number")),
            remainder=OneHotEncoder(handle_unknown="ignore"),
        )
    return make_pipeline(preprocessor, LogisticRegression(max_iter=1000))


def _fit_trusted_rows(
    estimator: Any,
    X: Any,
    y: NDArray[Any],
    weights: NDArray[np.float64],
    sources: NDArray[np.int32],
) -> Any:
    if (weights == 1).all():
        return estimator.fit(X, y)
    rows = np.flatnonzero(weights)
    if (weights[rows] < 1).any() and (parameters := find_weight_parameters(estimator)):
        return fit_weighted(estimator, _safe_indexing(X, rows), y[rows], weights[rows], parameters)
    # A source of weight w gives every (1 / w)th row.
    ranks = pd.Series(sources).groupby(sources).cumcount().to_numpy()
    rows = np.flatnonzero(np.ceil((ranks + 1) * weights) > np.ceil(ranks * weights))
    return estimator.fit(_safe_indexing(X, rows), y[rows])
