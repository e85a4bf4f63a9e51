"""The sources' annotations, and the labels that the trusted sources predict for those rows."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from tempreg.data.features import Features
from tempreg.discrepancy.decisions import MIN_MAJORITY_SIZE
from tempreg.discrepancy.sample import MAX_COPIES, MAX_LABELS
from tempreg.heads.linear.design import DesignMatrix

FOLD_COUNT = 5
COMMON_SHARE = 0.01
"""An input in a larger fraction of the rows is a common value, which is spread over all folds."""
MIN_LARGE_SOURCE_ROWS = 100
"""A source with fewer rows is small."""


SHRINKAGE = 0.5
"""The fraction by which the columns' correlations are shrunk toward 0."""
MIN_LABEL_ROWS = 10
"""A label that is rare in trusted sources is padded to this many rows from untrusted ones."""
MAX_VALUE = 2.5
"""Scaled values are clipped to this, so that no source can dominate a column."""
MAX_CORRELATED_COLUMNS = 2048
"""With more columns than this, they are treated as independent."""

_SCALE_ROWS = 1024
_COVARIANCE_ROWS = 8192
_BLOCK_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class SourceAnnotations:
    """The source, input and label of each row of a window, and each source's voting weight."""

    rows: NDArray[np.intp]
    """The row indices in the window."""
    labels: NDArray[np.intp]
    sources: NDArray[np.intp]
    inputs: NDArray[np.intp]
    """Equal for rows with the same input."""
    folds: NDArray[np.intp]
    """Ascending. Rows with the same input share a fold, unless it is a common value."""
    row_counts: NDArray[np.intp]
    """Shape (sources,): the number of these rows from each source."""
    votes: NDArray[np.float64]
    """Shape (sources,): each source's weight in a majority."""

    @classmethod
    def from_rows(
        cls,
        features: Features,
        labels: NDArray[np.int32],
        sources: NDArray[np.int32],
        keys: NDArray[np.uint64],
    ) -> Self:
        """Collect the rows in an order that depends only on `keys`, the hashes of their inputs.

        A text that a source repeats is one piece of evidence. Equal measurements are not copies:
        with few distinct values they are all the evidence that there is.
        """
        rows = np.lexsort((labels, sources, keys))
        is_new = [
            np.r_[True, column[rows[1:]] != column[rows[:-1]]] for column in (keys, sources, labels)
        ]
        is_kept = np.logical_or.reduce(is_new) | (not features.embedded)
        rows = rows[is_kept]
        inputs = np.cumsum(is_new[0][is_kept]) - 1
        is_common = np.bincount(inputs)[inputs] > max(COMMON_SHARE * len(rows), MAX_COPIES)
        folds = np.where(is_common, np.arange(len(rows)), inputs) % FOLD_COUNT
        order = np.argsort(folds, kind="stable")
        row_counts = np.bincount(sources[rows])
        votes = compute_source_votes(row_counts)
        rows = rows[order]
        columns = labels[rows].astype(np.intp), sources[rows].astype(np.intp)
        return cls(rows, *columns, inputs[order], folds[order], row_counts, votes)

    @property
    def row_weights(self) -> NDArray[np.float64]:
        """Shape (rows,): each source's votes divided by its row count. At most 1."""
        return (self.votes / self.row_counts)[self.sources]

    def is_minority(self, sources: NDArray[np.bool_]) -> bool:
        """Return whether the marked `sources` have less than half of all votes."""
        return bool(2 * self.votes[sources].sum() < self.votes.sum())

    def select_worst_minority(self, suspicions: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Mark the sources with the largest positive `suspicions`, up to a minority of votes."""
        order = np.argsort(-suspicions, kind="stable")
        is_selected = np.empty(len(order), np.bool_)
        is_selected[order] = 2 * np.cumsum(self.votes[order]) < self.votes.sum()
        return is_selected & (suspicions > 0)


def compute_source_votes(row_counts: NDArray[np.intp]) -> NDArray[np.float64]:
    """Give each source a vote for each row, up to the size of the median large source.

    A source thus gains nothing by flooding or by splitting its rows among many names, and small
    sources count in proportion to their rows.
    """
    large_counts = np.sort(row_counts[row_counts >= MIN_LARGE_SOURCE_ROWS])
    has_median = len(large_counts) >= MIN_MAJORITY_SIZE
    max_votes = large_counts[(len(large_counts) - 1) // 2] if has_median else MIN_LARGE_SOURCE_ROWS
    return np.asarray(np.minimum(row_counts, max_votes), np.float64)


def encode_pairs(
    first: NDArray[np.integer[Any]], second: NDArray[np.integer[Any]]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return a code for each row's pair, in the pairs' order, and a row that has each code."""
    keys = first.astype(np.int64) * (second.max(initial=0) + 1) + second
    _, rows, codes = np.unique(keys, return_index=True, return_inverse=True)
    return codes, rows


@dataclass(frozen=True, eq=False)
class ConsensusPredictions:
    """The trusted sources' predictions for some rows. Each array has one entry for each row."""

    rows: NDArray[np.intp]
    """The row indices in `SourceAnnotations`."""
    predicted: NDArray[np.intp]
    """The label that the trusted sources would give."""
    is_plausible: NDArray[np.bool_]
    """Whether the row's label is plausible to the trusted sources."""
    random_rates: NDArray[np.float64]
    """The probability that a random label would be plausible."""
    margins: NDArray[np.float64]
    """The predicted label's score minus the score of the row's label."""


class SharedInputVote:
    """Predicts each input that several sources labelled by the plurality of the other sources."""

    def __init__(self, annotations: SourceAnnotations) -> None:
        source_inputs, first = encode_pairs(annotations.inputs, annotations.sources)
        self._rows = np.flatnonzero(np.bincount(annotations.inputs[first])[annotations.inputs] > 1)
        self._labels = annotations.labels[self._rows]
        self._sources = annotations.sources[self._rows]
        self._inputs = annotations.inputs[self._rows]
        self._source_inputs = source_inputs[self._rows]
        # A source has one vote on an input, however often it sends it.
        self._vote_shares = 1 / np.bincount(source_inputs)[self._source_inputs]
        self._input_labels, self._input_label_rows = encode_pairs(self._inputs, self._labels)

    def predict(self, trusted: NDArray[np.bool_]) -> ConsensusPredictions:
        """Count the votes of the other `trusted` sources. Omit rows with a tie or no vote."""
        shares = self._vote_shares * trusted[self._sources]
        totals = np.bincount(self._input_labels, shares)
        inputs = self._inputs[self._input_label_rows]
        ranked = np.r_[np.lexsort((-totals, inputs)), 0]
        start, end = (inputs.searchsorted(self._inputs, side) for side in ("left", "right"))

        def count_other_votes(input_labels: NDArray[np.intp]) -> NDArray[np.float64]:
            is_match = self._input_labels == input_labels
            source_votes = np.bincount(self._source_inputs, shares * is_match)
            return np.asarray(totals[input_labels] - source_votes[self._source_inputs])

        # Without a source's own vote, the winner is one of the two leaders.
        first = ranked[start]
        second = ranked[start + 1]
        lead = count_other_votes(first) - np.where(end - start > 1, count_other_votes(second), 0)
        is_decided = np.abs(lead) > 1e-6
        winners = np.where(lead > 0, first, second)[is_decided]
        predicted = self._labels[self._input_label_rows[winners]]
        labels = self._labels[is_decided]
        label_counts = np.bincount(labels, minlength=predicted.max(initial=0) + 1)
        random_rates = label_counts[predicted] / max(len(labels), 1)
        is_plausible = predicted == labels
        margins = abs(lead[is_decided]) * ~is_plausible
        rows = self._rows[is_decided]
        return ConsensusPredictions(rows, predicted, is_plausible, random_rates, margins)


class ConsensusClassifier:
    """Linear discriminant analysis, cross-fitted. A refit needs only the labels' mean rows."""

    def __init__(self, features: Features, annotations: SourceAnnotations) -> None:
        self._annotations = annotations
        weights = annotations.row_weights
        self._matrix = _build_scaled_matrix(features, annotations.rows, weights)
        sample = self._matrix[_sample_by_weight(weights, _COVARIANCE_ROWS)]
        self._precision = (
            _compute_precision_matrix(sample) if sample.shape[1] <= MAX_CORRELATED_COLUMNS else None
        )
        totals = np.bincount(annotations.labels, weights)
        self._modeled_labels = np.sort(np.argsort(-totals, kind="stable")[:MAX_LABELS])
        self._columns = np.full(len(totals), len(self._modeled_labels))
        self._columns[self._modeled_labels] = np.arange(len(self._modeled_labels))

    def predict(self, trusted: NDArray[np.bool_]) -> ConsensusPredictions:
        """Fit to the `trusted` sources, and predict each fold from the other folds.

        A label is plausible for a row that is nearer to its mean than to the mean of all rows.
        """
        annotations = self._annotations
        row_count = len(self._matrix)
        class_count = len(self._modeled_labels)
        weights = self._compute_row_weights(trusted)
        columns = self._columns[annotations.labels]
        cells = annotations.folds * (class_count + 1) + columns
        membership = csc_array(
            (weights.astype(np.float32), cells, np.arange(row_count + 1)),
            (FOLD_COUNT * (class_count + 1), row_count),
        )
        sums = (membership @ self._matrix).reshape(
            FOLD_COUNT, class_count + 1, self._matrix.shape[1]
        )
        totals = np.bincount(cells, weights, FOLD_COUNT * (class_count + 1)).reshape(FOLD_COUNT, -1)
        frequencies = totals.sum(axis=0)[:class_count] / totals.sum()

        predicted = np.empty(row_count, np.intp)
        is_plausible = np.empty(row_count, np.bool_)
        random_rates = np.empty(row_count)
        margins = np.empty(row_count)
        block_size = _BLOCK_CELLS // (class_count + 1)
        fold_bounds = annotations.folds.searchsorted(range(FOLD_COUNT + 1))
        for fold, (first, end) in enumerate(pairwise(fold_bounds)):
            is_training_fold = np.arange(FOLD_COUNT) != fold
            coefficients, bias = self._fit(
                sums[is_training_fold].sum(axis=0), totals[is_training_fold].sum(axis=0)
            )
            for start in range(first, end, block_size):
                block = slice(start, min(start + block_size, end))
                scores = self._matrix[block] @ coefficients + bias
                best = scores[:, :class_count].argmax(axis=1)
                rows = np.arange(len(scores))
                label_scores = scores[rows, columns[block]]
                predicted[block] = self._modeled_labels[best]
                is_plausible[block] = label_scores > 0
                random_rates[block] = np.einsum("ij,j->i", scores[:, :class_count] > 0, frequencies)
                margins[block] = scores[rows, best] - label_scores
        return ConsensusPredictions(
            np.arange(row_count), predicted, is_plausible, random_rates, margins
        )

    def _compute_row_weights(self, trusted: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return the row weights. A label's only supplier must not fail for being excluded."""
        annotations = self._annotations
        is_trusted = trusted[annotations.sources]
        weights = annotations.row_weights
        trusted_totals, untrusted_totals = (
            np.bincount(annotations.labels, weights * mask) for mask in (is_trusted, ~is_trusted)
        )
        is_rare = untrusted_totals > MIN_LABEL_ROWS * trusted_totals
        deficits = np.maximum(MIN_LABEL_ROWS - trusted_totals, 0) * is_rare
        untrusted_factors = np.minimum(deficits / np.maximum(untrusted_totals, 1e-9), 1)
        return np.where(is_trusted, weights, weights * untrusted_factors[annotations.labels])

    def _fit(
        self, sums: NDArray[np.float32], totals: NDArray[np.float64]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the coefficients and bias of each label's log-likelihood ratio against all rows.

        The last entry represents all unmodelled labels, which are plausible for no row.
        """
        center = sums.sum(axis=0) / max(totals.sum(), 1e-9)
        means = (sums / np.maximum(totals, 1e-9)[:, None] - center).astype(np.float32).T
        coefficients = means if self._precision is None else self._precision @ means
        bias = -np.einsum("ij,ij->j", coefficients, means / 2 + center[:, None])
        bias[totals == 0] = bias[-1] = -1e30
        return coefficients, bias.astype(np.float32)


def _sample_by_weight(weights: NDArray[np.float64], max_row_count: int) -> NDArray[np.intp]:
    """Return up to `max_row_count` row indices, evenly spaced in the cumulative `weights`."""
    ends = np.cumsum(weights)
    row_count = int(np.clip(ends[-1], 1, max_row_count))
    return np.asarray(ends.searchsorted((np.arange(row_count) + 0.5) * ends[-1] / row_count))


def _build_scaled_matrix(
    features: Features, rows: NDArray[np.intp], weights: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Return the numbers on one scale, then indicators for missing values and for categories."""
    sample = features.numbers[rows[_sample_by_weight(weights, _SCALE_ROWS)]]
    center = _compute_medians(sample)
    deviations = np.abs(sample - center)
    # Zeros are left out, or a column that is mostly one value would have no scale.
    scale = 2 * _compute_medians(np.where(deviations > 0, deviations, np.nan))
    scale[scale == 0] = 1
    nullable_columns = np.flatnonzero(np.isnan(sample).any(axis=0))
    width = len(center)

    indicators = np.empty((len(rows), 0), np.float32)
    if features.categories.size:
        categories = Features(indicators, features.categories[rows], embedded=False)
        indicators = DesignMatrix.from_features(categories, weights, standardize=True).matrix
    matrix = np.empty((len(rows), width + len(nullable_columns) + indicators.shape[1]), np.float32)
    matrix[:, width + len(nullable_columns) :] = indicators
    block_size = _BLOCK_CELLS // max(width, 1) + 1
    for start in range(0, len(rows), block_size):
        block = features.numbers[rows[start : start + block_size]]
        block -= center
        block /= scale
        is_missing = np.isnan(block)
        block[is_missing] = 0
        output = matrix[start : start + block_size]
        np.clip(block, -MAX_VALUE, MAX_VALUE, out=output[:, :width])
        output[:, width : width + len(nullable_columns)] = is_missing[:, nullable_columns]
    return matrix


def _compute_medians(sample: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each column's lower median, ignoring NaN, or 0. NumPy's own is many times slower."""
    ordered = np.sort(np.ascontiguousarray(sample.T))
    middle = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, 0) // 2
    return np.asarray(np.nan_to_num(ordered[np.arange(len(ordered)), middle]))


def _compute_precision_matrix(sample: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the inverse of the columns' shrunken covariance."""
    centred = sample - sample.mean(axis=0)
    covariance = centred.T @ centred / np.float32(len(sample))
    variances = np.maximum(covariance.diagonal(), 0.01)
    covariance *= 1 - SHRINKAGE
    np.fill_diagonal(covariance, variances)
    return np.asarray(np.linalg.inv(covariance), np.float32)
