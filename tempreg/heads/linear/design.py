"""A window's centred and scaled design matrix, and the conversion of a solution to a head.

Every statistic here comes from the one window, and is summed in row order without BLAS.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.heads.base import FloatArray
from tempreg.heads.linear.head import (
    LinearHead,
    build_inputs,
    compute_category_keys,
    find_key_indices,
    get_embedding_width,
)

MAX_CATEGORIES = 1024
"""The maximum number of categories of one head, over all its columns."""
MAX_CATEGORY_CELLS = 2**26
"""The maximum of rows times categories, which bounds the memory of the matrix."""


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """``matrix = (raw[:, is_varying] - center) / scale``; raw is inputs, then categories."""

    matrix: NDArray[np.float32]
    is_varying: NDArray[np.bool_]
    """Which raw columns are not constant. The others get no weight."""
    center: FloatArray
    scale: FloatArray
    fill_values: FloatArray
    """The imputed value of each measurement. Empty for embeddings."""
    categories: NDArray[np.uint64]
    embedding_columns: int
    """How many leading raw columns are an embedding."""

    @classmethod
    def from_features(
        cls, features: Features, row_weights: NDArray[np.float64], standardize: bool
    ) -> Self:
        """Fit the imputation, the scaling and the vocabulary to `features`.

        Measurements get unit deviation, and so do embeddings if `standardize`; else all their
        dimensions share the scale that makes the mean variance 1. Indicators are unscaled.
        """
        normalized_weights = row_weights / row_weights.sum()
        raw = build_inputs(features)
        embedding_column_count = get_embedding_width(features)
        fill_values = _fill_missing(
            raw[:, embedding_column_count:], features.numbers[:, embedding_column_count:]
        )
        keys = compute_category_keys(features)
        categories = _build_vocabulary(keys)
        if len(categories):
            raw = np.concatenate([raw, _encode_one_hot(categories, keys)], axis=1)

        is_varying = (raw != raw[0]).any(axis=0)
        varying_columns = raw if is_varying.all() else raw.compress(is_varying, axis=1)
        center = np.einsum("i,ij->j", normalized_weights, varying_columns).astype(raw.dtype)
        matrix = np.subtract(varying_columns, center, out=_allocate_aligned(*varying_columns.shape))

        numbers = matrix[:, : is_varying[: features.numbers.shape[1]].sum()]
        variance = np.einsum("i,ij,ij->j", normalized_weights.astype(raw.dtype), numbers, numbers)
        if len(embedding := variance[: is_varying[:embedding_column_count].sum()]):
            # Some encoders have constant dimensions, whose rounding noise must not be amplified.
            mean_variance = embedding.sum() / len(embedding)
            embedding[:] = (
                np.maximum(embedding, 1e-6 * mean_variance) if standardize else mean_variance
            )
        scale = np.ones_like(center)
        scale[: len(variance)] = np.sqrt(variance)
        matrix /= scale
        return cls(
            matrix, is_varying, center, scale, fill_values, categories, embedding_column_count
        )

    @property
    def widths(self) -> tuple[int, int]:
        """How many columns of `matrix` are an embedding, and how many after them measurements."""
        embedding, rest = np.split(self.is_varying, [self.embedding_columns])
        return int(embedding.sum()), int(rest[: len(self.fill_values)].sum())

    def build_head(
        self, labels: CategoricalColumn, weights: FloatArray, bias: FloatArray
    ) -> LinearHead:
        """Return the head that scores raw rows as ``matrix @ weights + bias`` scores these."""
        raw = np.zeros((len(self.is_varying), len(bias)))
        raw[self.is_varying] = weights.astype(np.float64) / self.scale[:, None]
        bias = bias - np.einsum("i,ij->j", self.center, raw[self.is_varying])
        measurement_count = len(self.fill_values)
        table = raw[self.embedding_columns :]
        table[measurement_count : 2 * measurement_count] += (
            self.fill_values[:, None] * table[:measurement_count]
        )
        inputs, categories = np.split(
            raw.astype(self.center.dtype), [len(raw) - len(self.categories)]
        )
        spellings = tuple(labels.spellings[name] for name in labels.names)
        return LinearHead(
            labels.names, spellings, inputs, bias.astype(inputs.dtype), self.categories, categories
        )


def _allocate_aligned(row_count: int, column_count: int) -> NDArray[np.float32]:
    """Return a matrix that starts on a cache line, since how a BLAS rounds depends on that."""
    buffer = np.empty(row_count * column_count + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: row_count * column_count].reshape(
        row_count, column_count
    )


def _fill_missing(inputs: FloatArray, numbers: NDArray[np.float32]) -> FloatArray:
    """Impute each column's mean for its missing values in `inputs`, and return the means."""
    values = inputs[:, : numbers.shape[1]]
    is_missing = np.isnan(numbers)
    means = values.sum(axis=0) / np.maximum((~is_missing).sum(axis=0), 1)
    # Rounded as the values are, so that a constant column stays exactly constant.
    fill_values: FloatArray = means.astype(np.float32).astype(np.float64)
    if is_missing.any():  # Embeddings are not copied, and on a Ray worker they are read-only.
        np.copyto(values, fill_values, where=is_missing)
    return fill_values


def _build_vocabulary(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the commonest keys, sorted. One that occurs once could only be memorised."""
    distinct, counts = np.unique(keys, return_counts=True)
    vocabulary_size = min(
        MAX_CATEGORIES, MAX_CATEGORY_CELLS // len(keys), np.count_nonzero(counts > 1)
    )
    return np.sort(distinct[np.argsort(-counts, kind="stable")[:vocabulary_size]])


def _encode_one_hot(categories: NDArray[np.uint64], keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    indicators = np.zeros((len(keys), len(categories) + 1), np.bool_)
    np.put_along_axis(indicators, find_key_indices(categories, keys), True, axis=1)
    return indicators[:, :-1]
