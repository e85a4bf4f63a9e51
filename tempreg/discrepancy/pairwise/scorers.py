"""The classifiers that measure discrepancy: ridge regression on one-hot labels, and batching."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import sposv

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.discrepancy.sample import MAX_LABELS, Sample
from tempreg.heads.base import FloatArray
from tempreg.heads.linear.design import MAX_CATEGORIES, DesignMatrix
from tempreg.heads.linear.head import LinearHead, build_inputs, compute_category_keys

RIDGE_PENALTY = 3.0
"""In units of the mean squared norm of a row."""
MAX_FIT_ROWS = 5000


MAX_BATCH_COLUMNS = 4096
MAX_CATEGORY_TERMS = 2**20
"""These bound the memory of one batch's scores, and of its weights."""


MAX_GROUP_SAMPLES = 1024
MAX_GROUP_BYTES = 2**29

_MIN_RIDGE = 1e-30
"""Identical rows still get a scorer, which models only the label frequencies."""
_NO_LABELS = CategoricalColumn((), np.empty(0, np.int32), {})


@dataclass(frozen=True, eq=False)
class Scorer:
    """A linear score for each label that occurs in some rows."""

    head: LinearHead
    labels: NDArray[np.int32]
    """The code of each of the head's labels, ascending."""


def fit_scorer(sample: Sample, balanced: bool) -> Scorer | None:
    """Fit a scorer to `sample` alone. None if its values are too extreme.

    `balanced` gives every label the same weight. A matched comparison may rest on labels that are
    rare in the sample, which an unweighted scorer would almost never predict.
    """
    sample = sample.subsample_rows(MAX_FIT_ROWS)
    labels, codes, counts = np.unique(sample.labels, return_inverse=True, return_counts=True)
    labels = np.sort(labels[np.argsort(-counts, kind="stable")[:MAX_LABELS]])
    targets = (sample.labels[:, None] == labels).astype(np.float32)
    weights = 1 / counts[codes] if balanced else np.ones(len(sample))
    head = fit_ridge(sample.features, targets, weights, RIDGE_PENALTY)
    return Scorer(head, labels) if head else None


def fit_ridge(
    features: Features, targets: NDArray[np.float32], weights: NDArray[np.float64], penalty: float
) -> LinearHead | None:
    """Return a weighted ridge regression, as a head without names. None if it overflows."""
    row_weights = (weights / weights.sum()).astype(np.float32)
    means = row_weights @ targets
    if features.embedded:
        # The penalty is relative, so columns that share a scale only need centring.
        inputs = build_inputs(features)
        center = row_weights @ inputs
        coefficients = _solve_ridge(inputs - center, targets - means, row_weights, penalty)
        bias = means - center @ coefficients
        head = LinearHead((), (), coefficients, bias, np.empty(0, np.uint64), coefficients[:0])
    else:
        design = DesignMatrix.from_features(features, weights, standardize=True)
        coefficients = _solve_ridge(design.matrix, targets - means, row_weights, penalty)
        head = design.build_head(_NO_LABELS, coefficients, means)
    return head if np.isfinite(head.bias).all() else None


def _solve_ridge(
    matrix: NDArray[np.float32],
    targets: NDArray[np.float32],
    row_weights: NDArray[np.float32],
    penalty: float,
) -> NDArray[np.float32]:
    """Solve the smaller of the two normal equations. The weights are NaN if that fails."""
    row_count, column_count = matrix.shape
    if not column_count:
        return np.empty((0, targets.shape[1]), np.float32)
    if (row_weights != row_weights[0]).any():
        roots = np.sqrt(row_weights * row_count)[:, None]
        matrix = matrix * roots
        targets = targets * roots
    is_wide = row_count < column_count
    gram = matrix @ matrix.T if is_wide else matrix.T @ matrix
    ridge = max(penalty * gram.trace() / row_count, _MIN_RIDGE)
    gram.flat[:: len(gram) + 1] += ridge
    # LAPACK requires contiguous columns, and a symmetric matrix is its own transpose.
    _, solution, status = sposv(
        gram.T, targets if is_wide else matrix.T @ targets, lower=True, overwrite_a=True
    )
    if status or not np.isfinite(ridge):
        solution[:] = np.nan
    return np.ascontiguousarray(matrix.T @ solution if is_wide else solution)


type Product = Callable[[Features], FloatArray]
"""Maps rows to the concatenated scores of some heads: shape (rows, labels of all the heads)."""
type ProductFactory = Callable[[Sequence[LinearHead]], Product]


@dataclass(frozen=True, eq=False)
class ScorerBatch:
    """Scorers whose columns are concatenated. Their products dominate the running time."""

    compute_scores: Product
    labels: NDArray[np.int32]
    """The label of each column."""
    widths: NDArray[np.int32]
    """The number of columns of each scorer."""

    @classmethod
    def from_scorers(cls, scorers: Sequence[Scorer], create_product: ProductFactory) -> Self:
        """Concatenate `scorers`."""
        labels = [scorer.labels for scorer in scorers]
        return cls(
            create_product([scorer.head for scorer in scorers]),
            np.concatenate(labels),
            np.array([len(scorer_labels) for scorer_labels in labels], np.int32),
        )


def split_into_batches(
    scorers: Sequence[Scorer], create_product: ProductFactory
) -> Iterator[ScorerBatch]:
    """Split `scorers` into batches within `MAX_BATCH_COLUMNS` and `MAX_CATEGORY_TERMS`."""
    start = column_count = category_count = 0
    for end, scorer in enumerate(scorers, 1):
        column_count += len(scorer.labels)
        category_count += len(scorer.head.categories)
        term_count = column_count * category_count
        is_full = column_count >= MAX_BATCH_COLUMNS or term_count >= MAX_CATEGORY_TERMS
        if is_full or end == len(scorers):
            yield ScorerBatch.from_scorers(scorers[start:end], create_product)
            start = end
            column_count = 0
            category_count = 0


def create_separate_product(heads: Sequence[LinearHead]) -> Product:
    """Multiply each head separately, so that its scores are bitwise independent of the others."""

    def compute_scores(features: Features) -> FloatArray:
        inputs = build_inputs(features)
        keys = compute_category_keys(features)
        return np.concatenate([head.score_inputs(inputs, keys) for head in heads], axis=1)

    return compute_scores


def create_merged_product(heads: Sequence[LinearHead]) -> Product:
    """Score all the heads in one product."""
    return merge_heads(heads).compute_scores


def merge_heads(heads: Sequence[LinearHead]) -> LinearHead:
    """Return one head with the columns of all `heads`."""
    bias = np.concatenate([head.bias for head in heads])
    categories = np.unique(np.concatenate([head.categories for head in heads]))
    terms = np.zeros((len(categories), len(bias)), bias.dtype)
    ends = np.cumsum([len(head.bias) for head in heads])
    for head, columns in zip(heads, np.split(terms, ends[:-1], axis=1), strict=True):
        columns[categories.searchsorted(head.categories)] = head.category_weights
    return LinearHead((), (), np.hstack([head.weights for head in heads]), bias, categories, terms)


def split_into_groups(samples: Sequence[Sample]) -> list[slice]:
    """Split `samples` into slices whose scorers fit in memory together. Usually there is one."""
    groups = []
    start = 0
    byte_count = 0
    for end, sample in enumerate(samples, 1):
        byte_count += _estimate_scorer_bytes(sample)
        if byte_count >= MAX_GROUP_BYTES or end - start == MAX_GROUP_SAMPLES or end == len(samples):
            groups.append(slice(start, end))
            start = end
            byte_count = 0
    return groups


def _estimate_scorer_bytes(sample: Sample) -> int:
    """Return an upper bound on the memory of the two scorers of `sample`, with batched copies."""
    table = sample.table
    class_count = min(len(np.unique(sample.labels)), MAX_LABELS)
    # A measurement has two weights in double precision: for its value, and for its absence.
    weight_bytes = class_count * table.numbers.shape[1] * (4 if table.embedded else 16)
    term_count = class_count * min(len(sample) * table.categories.shape[1] // 2, MAX_CATEGORIES)
    # A batch has a term for each pair of a category and a label, from any of its scorers.
    return int(4 * (weight_bytes + 8 * (term_count + isqrt(term_count * MAX_CATEGORY_TERMS))))
