"""Two estimates of the discrepancy between samples: cross-fitted, and flip-and-fit."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import _tempreg
import numpy as np
from numpy.typing import NDArray

from tempreg.data.features import Features
from tempreg.discrepancy.determinism import map_deterministically
from tempreg.discrepancy.pairwise.scorers import (
    ProductFactory,
    Scorer,
    ScorerBatch,
    create_merged_product,
    create_separate_product,
    fit_ridge,
    fit_scorer,
    split_into_batches,
    split_into_groups,
)
from tempreg.discrepancy.sample import MAX_LABELS, Sample
from tempreg.settings.runtime import RuntimeOptions

MIRRORED_CANDIDATES = (1, 0, 3, 2)
"""The index of each candidate classifier when the two samples of a pair are swapped."""
CANDIDATE_COUNT = len(MIRRORED_CANDIDATES)


MIN_OVERLAP = 1 / 3
"""A matched pair that keeps less of its effective size has too little in common to compare."""


BLOCK_ROWS = 512
MIN_TORCH_OPERATIONS = 2e9
"""The number of multiply-adds above which torch's products outweigh their setup time."""
MAX_OFFSET = 1000
"""A larger bias cancels a column that lies far from 0, such as a timestamp."""


FLIP_PENALTY = 0.01
"""Just large enough for a solution with more columns than rows."""
MAX_FLIP_CELLS = 20_000 * MAX_LABELS
"""A sample is subsampled if its rows times the pair's labels exceed this."""

_ALL = slice(None)


class StratumCounts:
    """The row count of each sample in each stratum, by which the rows of a pair are weighted.

    There is one stratum for each label if `matched`, and otherwise one in total. A pair gives a
    stratum the weight ``n_i * n_j / (n_i + n_j)``, which is also its effective size.
    """

    def __init__(self, samples: Sequence[Sample], matched: bool) -> None:
        self.matched = matched
        self._keys = [sample.labels * matched for sample in samples]
        self.row_counts = np.array([len(sample) for sample in samples], np.float64)
        self._table = np.zeros((len(samples), 1 + max(keys.max() for keys in self._keys)), np.int32)
        self._present = []
        for counts, keys in zip(self._table, self._keys, strict=True):
            strata, stratum_sizes = np.unique(keys, return_counts=True)
            counts[strata] = stratum_sizes
            self._present.append(strata)

    def get_strata(self, index: int) -> NDArray[np.int32]:
        """Return the stratum of each row of sample `index`, numbered among those that it has."""
        return self._present[index].searchsorted(self._keys[index]).astype(np.int32)

    def compute_weights(
        self, index: int, others: NDArray[np.intp] | slice = _ALL
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Weigh the rows of sample `index` for its comparison with each of `others`.

        Returns
        -------
        weights : ndarray of shape (others, strata of `index`)
            The weight of one row. Over its rows they add up to 1, or are NaN.
        sizes : ndarray of shape (others,)
            Each pair's effective size: the variance of an accuracy gap is at most ``0.25 / size``.
        """
        other_counts = self._table[others][:, self._present[index]].astype(np.float64)
        counts = self._table[index, self._present[index]].astype(np.float64)
        sizes = sum_in_order(counts * other_counts / (counts + other_counts))
        total = self.row_counts[index]
        other_totals = self.row_counts[others]
        unmatched_sizes = total * other_totals / (total + other_totals)
        divisor = np.where(sizes >= MIN_OVERLAP * unmatched_sizes, sizes, np.nan)
        return other_counts / (counts + other_counts) / divisor[:, None], sizes


def sum_in_order(terms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Sum the last axis from left to right, so that neither zeros nor shapes change any bit."""
    return terms.cumsum(axis=-1)[..., -1]


def count_hits(
    scores: NDArray[np.floating[Any]],
    labels: NDArray[np.int32],
    other_scores: NDArray[np.floating[Any]],
    other_labels: NDArray[np.int32],
    widths: NDArray[np.int32],
    truth: NDArray[np.int32],
    strata: NDArray[np.int32],
    hits: NDArray[np.int32],
) -> None:
    """Add to `hits` the rows that each candidate labels correctly, against each other scorer.

    The candidates are the argmax of `scores` minus the other's, of its negation, and of each alone.
    In a difference, a label that one scorer lacks scores 0 there, and one that both lack cannot
    win. Ties go to the smaller label, and NaN never wins.

    Parameters
    ----------
    scores, other_scores : ndarray of shape (rows, columns)
        From one scorer, and from several concatenated. Compared in single precision.
    labels, other_labels : ndarray of shape (columns,)
        The label of each column, ascending within a scorer.
    widths : ndarray of shape (others,)
        The number of columns of each other scorer.
    truth, strata : ndarray of shape (rows,)
        Each row's label and stratum.
    hits : ndarray of shape (others, 4, strata)
    """
    _tempreg.count_hits(scores, labels, other_scores, other_labels, widths, truth, strata, hits)


@dataclass(frozen=True, eq=False)
class CrossFit:
    """A sample, its two folds, and for each fold the scorer that has not seen it."""

    sample: Sample
    folds: Sequence[NDArray[np.intp]]
    scorers: Sequence[Scorer]


def fit_fold_scorers(sample: Sample, balanced: bool = False) -> CrossFit | None:
    """Fit a sample's two scorers. None if either cannot be fitted."""
    folds = sample.split_folds()
    # One or two rows may leave a fold empty, which must not make the sample unmeasurable.
    parts = [sample.take(rows) if len(rows) else sample for rows in folds]
    first, second = (fit_scorer(part, balanced) for part in parts)
    return CrossFit(sample, folds, (second, first)) if first and second else None


def estimate_by_cross_fitting(
    samples: Sequence[Sample],
    stratum_counts: StratumCounts,
    requested_pairs: NDArray[np.bool_],
    runtime: RuntimeOptions,
    is_pair_local: bool,
) -> NDArray[np.float64]:
    """Return a matrix with the distances of `requested_pairs`; NaN if unmeasurable.

    Each sample's scorers are fitted to one fold and measured on the other. A distance is the
    largest accuracy gap among the candidates of `count_hits`. That takes two solves for each
    sample, where `estimate_by_flipping` takes one for each pair.

    If `is_pair_local`, every bit of a distance depends only on its pair's rows, which is slower.
    Samples are compared by groups, so that only two groups' scorers are ever in memory.
    """

    def fit_group(group: slice) -> dict[int, CrossFit]:
        fit_sample = partial(fit_fold_scorers, balanced=stratum_counts.matched)
        fitted = map_deterministically(fit_sample, samples[group], runtime, "Fitting scorers")
        return {index: fit for index, fit in enumerate(fitted, group.start) if fit}

    measure = partial(_compute_accuracies, stratum_counts, requested_pairs, runtime, is_pair_local)
    distances = np.full(requested_pairs.shape, np.nan)
    groups = split_into_groups(samples)
    for count, first in enumerate(groups, 1):
        paired_groups = [group for group in groups[:count] if requested_pairs[first, group].any()]
        first_fits = fit_group(first) if paired_groups else {}
        for second in paired_groups:
            cross_fits = first_fits if second is first else first_fits | fit_group(second)
            forward = measure(first, second, cross_fits)
            backward = forward if second is first else measure(second, first, cross_fits)
            backward = backward.transpose(1, 0, 2)[:, :, MIRRORED_CANDIDATES]
            gaps = np.abs(forward - backward).max(axis=2)
            distances[first, second] = gaps
            distances[second, first] = gaps.T
            del cross_fits
    return distances


def _compute_accuracies(
    stratum_counts: StratumCounts,
    requested_pairs: NDArray[np.bool_],
    runtime: RuntimeOptions,
    is_pair_local: bool,
    group: slice,
    other_group: slice,
    cross_fits: Mapping[int, CrossFit],
) -> NDArray[np.float64]:
    """Return the candidates' accuracies, of shape (group, other_group, candidates), or NaN."""
    is_fitted = [index in cross_fits for index in range(other_group.start, other_group.stop)]
    pairs = requested_pairs[group, other_group] & is_fitted
    accuracy = np.full((*pairs.shape, CANDIDATE_COUNT), np.nan)
    batching_lock = threading.Lock()  # Otherwise every thread would build the batches.

    factory = _choose_product_factory(list(cross_fits.values()), pairs, runtime, is_pair_local)
    with factory as create_product:

        @lru_cache(maxsize=2)
        def build_batches(others: tuple[int, ...]) -> list[list[ScorerBatch]]:
            scorers = zip(*(cross_fits[other].scorers for other in others), strict=True)
            return [list(split_into_batches(fold, create_product)) for fold in scorers]

        def measure_sample(index: int) -> None:
            row = index - group.start
            others = np.flatnonzero(pairs[row]) + other_group.start
            if index in cross_fits and len(others):
                with batching_lock:
                    batches = build_batches(tuple(others.tolist()))  # Usually a cache hit.
                hits = count_fold_hits(cross_fits[index], batches, stratum_counts.get_strata(index))
                weights = stratum_counts.compute_weights(index, others)[0]
                accuracy[row, pairs[row]] = sum_in_order(hits * weights[:, None])

        map_deterministically(measure_sample, range(group.start, group.stop), runtime, "Comparing")
    return accuracy


def count_fold_hits(
    cross_fit: CrossFit, batches: Sequence[Sequence[ScorerBatch]], strata: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Count each candidate's correct rows of `cross_fit`, against each scorer in `batches`.

    `batches` has a list for each fold. The result has shape (scorers, candidates, strata).
    """
    scorer_count = sum(len(batch.widths) for batch in batches[0])
    hits = np.zeros((scorer_count, CANDIDATE_COUNT, strata.max() + 1), np.int32)
    for fold, scorer, fold_batches in zip(cross_fit.folds, cross_fit.scorers, batches, strict=True):
        for start in range(0, len(fold), BLOCK_ROWS):
            rows = fold[start : start + BLOCK_ROWS]
            block = cross_fit.sample.take(rows)
            features = block.features
            columns = scorer.head.compute_scores(features), scorer.labels
            targets = block.labels, strata[rows]
            offset = 0
            for batch in fold_batches:
                other_columns = batch.compute_scores(features), batch.labels
                batch_hits = hits[offset : offset + len(batch.widths)]
                count_hits(*columns, *other_columns, batch.widths, *targets, batch_hits)
                offset += len(batch.widths)
    return hits


def _choose_product_factory(
    cross_fits: Sequence[CrossFit],
    requested_pairs: NDArray[np.bool_],
    runtime: RuntimeOptions,
    is_pair_local: bool,
) -> AbstractContextManager[ProductFactory]:
    if is_pair_local or not cross_fits:
        return nullcontext(create_separate_product)
    column_count = cross_fits[0].sample.table.numbers.shape[1]
    row_count = sum(len(cross_fit.sample) for cross_fit in cross_fits)
    class_count = sum(len(cross_fit.scorers[0].labels) for cross_fit in cross_fits)
    operation_count = row_count * class_count * column_count * requested_pairs.mean()
    if operation_count < MIN_TORCH_OPERATIONS or not _is_float32_safe(cross_fits):
        return nullcontext(create_merged_product)

    from tempreg.discrepancy.pairwise.torch_product import use_torch_products

    return use_torch_products(column_count, runtime)


def _is_float32_safe(cross_fits: Sequence[CrossFit]) -> bool:
    """Return whether scores are plain products, without missing values or large offsets."""
    tables = {cross_fit.sample.table for cross_fit in cross_fits}
    offset = max(np.abs(scorer.head.bias).max() for fit in cross_fits for scorer in fit.scorers)
    return float(offset) < MAX_OFFSET and not any(
        table.categories.size or np.isnan(np.einsum("ij->", table.numbers)) for table in tables
    )


def estimate_by_flipping(
    samples: Sequence[Sample],
    stratum_counts: StratumCounts,
    requested_pairs: NDArray[np.bool_],
    runtime: RuntimeOptions,
) -> NDArray[np.float64]:
    """Return a matrix with the distances of `requested_pairs`; NaN if unmeasurable.

    It flips one sample's labels, merges the pair, fits, and measures the training error. That is
    accurate only if rows far outnumber features.
    """
    samples = [sample.take(np.concatenate(sample.split_folds())) for sample in samples]
    # The order within a pair must not depend on the order of `samples`.
    sort_keys = [
        (len(sample), sample.features.numbers.tobytes(), sample.features.categories.tobytes())
        for sample in samples
    ]

    present_labels = [np.unique(sample.labels) for sample in samples]

    def weight_sample(
        index: int, other: int, max_row_count: int
    ) -> tuple[Sample, NDArray[np.float64]]:
        sample = samples[index]
        stratum_weights, _ = stratum_counts.compute_weights(index, slice(other, other + 1))
        weights = stratum_weights[0, stratum_counts.get_strata(index)]
        if len(sample) <= max_row_count:
            return sample, weights
        rows = np.arange(max_row_count) * len(sample) // max_row_count
        return sample.take(rows), weights[rows] / weights[rows].sum()

    def measure_pair(*pair: int) -> float:
        i, j = sorted(pair, key=lambda index: (sort_keys[index], samples[index].labels.tolist()))
        class_count = len(np.union1d(present_labels[i], present_labels[j]))
        if class_count > MAX_LABELS:
            return np.nan
        max_row_count = MAX_FLIP_CELLS // class_count
        first, first_weights = weight_sample(i, j, max_row_count)
        second, second_weights = weight_sample(j, i, max_row_count)
        return _fit_largest_gap(
            Features.join([first.features, second.features]),
            np.concatenate([first.labels, second.labels]),
            np.concatenate([first_weights, -second_weights]),
        )

    distances = np.full(requested_pairs.shape, np.nan)

    def measure_row(index: int) -> None:
        for other in (np.flatnonzero(requested_pairs[index, index + 1 :]) + index + 1).tolist():
            distances[index, other] = distances[other, index] = measure_pair(index, other)

    map_deterministically(measure_row, range(len(samples)), runtime, "Comparing")
    return distances


def _fit_largest_gap(
    features: Features, labels: NDArray[np.int32], signed_weights: NDArray[np.float64]
) -> float:
    """Fit a classifier to maximise the `signed_weights` of its correct rows. Return their sum."""
    classes, codes = np.unique(labels, return_inverse=True)
    if np.isnan(signed_weights).any():
        return np.nan
    targets = np.sign(signed_weights)[:, None] * (codes[:, None] == np.arange(len(classes)))
    head = fit_ridge(features, targets.astype(np.float32), np.abs(signed_weights), FLIP_PENALTY)
    if head is None:
        return np.nan
    scores = head.compute_scores(features).astype(np.float64)
    if len(classes) == 2:
        return _find_best_threshold_gap(scores[:, 1] - scores[:, 0], codes == 1, signed_weights)
    predictions = scores.argmax(axis=1), scores.argmin(axis=1)
    return max(abs(float(signed_weights[predicted == codes].sum())) for predicted in predictions)


def _find_best_threshold_gap(
    margins: NDArray[np.float64],
    is_positive: NDArray[np.bool_],
    signed_weights: NDArray[np.float64],
) -> float:
    """Return the largest gap of any threshold on `margins`: least squares finds a poor one."""
    _, ranks = np.unique(margins, return_inverse=True)
    gains = np.bincount(ranks, np.where(is_positive, -signed_weights, signed_weights))
    gaps = signed_weights[is_positive].sum() + np.concatenate([[0], gains.cumsum()])
    return float(np.abs(gaps).max())
