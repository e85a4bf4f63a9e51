"""Distances between the sources of rows that are already in memory."""

from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from tempreg.data.categorical import CategoricalColumn, parse_names
from tempreg.data.features import Features
from tempreg.data.limits import MAX_SOURCES
from tempreg.discrepancy.pairwise.comparison import compare_samples
from tempreg.discrepancy.sample import Sample
from tempreg.encoders import Encoder
from tempreg.errors import InputError
from tempreg.estimators.inputs import check_targets, convert_rows, infer_positional_schema
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.keywords import DiscrepancyMatrixKeywords
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions


@dataclass(frozen=True, eq=False)
class SourceColumn:
    """A column of sources, and the caller's original value for each."""

    names: CategoricalColumn
    index: pd.Index
    """The values, sorted."""
    order: NDArray[np.intp]
    """The index in `names` of each value in `index`."""

    @classmethod
    def from_values(cls, sources: Any, row_count: int) -> Self:
        """Parse `sources`, which must have `row_count` values."""
        if np.shape(sources) != (row_count,):
            raise InputError(
                f"`sources` has shape {np.shape(sources)}. "
                f"Give one source for each of the {row_count:,} rows."
            )
        values = pd.Series(sources)
        names = parse_names(values).take(slice(None))
        if len(names.names) > MAX_SOURCES:
            raise InputError(
                f"There are {len(names.names):,} sources, and the limit is {MAX_SOURCES:,}. "
                "Group them."
            )
        distinct_values = values.iloc[np.unique(names.codes, return_index=True)[1]]
        order = np.argsort(pd.factorize(distinct_values, sort=True, use_na_sentinel=False)[0])
        return cls(names, pd.Index(distinct_values.iloc[order], name="source"), order)


def read_arrays(
    estimator: BaseEstimator,
    X: Any,
    y: Any,
    recipe: Recipe,
    encoder: Encoder,
    *,
    reset: bool = True,
) -> tuple[Features, CategoricalColumn]:
    """Return the encoded features and the labels of `X` and `y`, row for row."""
    is_float32_matrix = (
        type(X) is np.ndarray and X.dtype == np.float32 and X.ndim == 2 and not recipe.text
    )
    if is_float32_matrix and X.size and np.isfinite(np.einsum("ij->", X)):
        # Copying a large matrix would take a fifth of the time.
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        features = replace(Features.from_embeddings(X), embedded=bool(recipe.embedding_width))
    else:
        features = convert_rows(estimator, X, recipe, reset=reset)
    labels = parse_names(check_targets(X, y)).take(slice(None))
    return encoder.encode(features), labels


@document_options("discrepancy_matrix")
def discrepancy_matrix(
    X: Any,
    y: Any,
    sources: Any,
    *,
    embeddings: bool = False,
    return_thresholds: bool = False,
    **options: Unpack[DiscrepancyMatrixKeywords],
) -> Any:
    """Estimate the largest gap between a classifier's accuracies on each pair of sources.

    Parameters
    ----------
    X : array of shape (rows, features), DataFrame, or list of texts
        NaN is missing. A DataFrame's columns are typed as ``tempreg update`` types them.
    y, sources : array of shape (rows,)
        Each row's label and source. Small sources are not pooled here.
    embeddings : bool, default False
        The columns share one scale, rather than each having its own.
    return_thresholds : bool, default False
        Also return the distances below which two sources are near, for `trust_set`.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Returns
    -------
    distances : DataFrame of shape (sources, sources)
        Symmetric, from 0 to 1, and +inf for a pair that cannot be measured.
    thresholds : DataFrame of shape (sources, sources)
        Only with `return_thresholds`.

    Examples
    --------
    >>> tempreg.discrepancy_matrix(X, y, sources, compare="matched")
    """
    validate_options("discrepancy_matrix", options)
    recipe = infer_positional_schema(X, Recipe.from_options(options), embeddings=embeddings)
    runtime = RuntimeOptions.from_options(options)
    source_column = SourceColumn.from_values(sources, len(check_targets(X, y)))
    features, labels = read_arrays(BaseEstimator(), X, y, recipe, Encoder(recipe, runtime))
    samples = Sample.from_features(features, labels.codes).split_by_group(source_column.names.codes)
    comparison = compare_samples([samples[index] for index in source_column.order], recipe, runtime)
    distances, thresholds = (
        pd.DataFrame(matrix, source_column.index, source_column.index, copy=False)
        for matrix in (comparison.distances, comparison.thresholds)
    )
    return (distances, thresholds) if return_thresholds else distances
