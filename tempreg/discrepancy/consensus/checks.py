"""The statistical tests of a source: its overall agreement, label flips and constant labels.

An honest source may prefer some labels, which preserves P(input | label), or some topics, which
preserves P(label | input). So the first two tests stratify its rows both by label and by
prediction, and it fails only if it fails both ways. Differences between rates are measured in
standard errors, by likelihood ratios, which also suit small counts.
"""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, rel_entr

from tempreg.discrepancy.consensus.predictions import (
    MIN_LARGE_SOURCE_ROWS,
    ConsensusPredictions,
    SourceAnnotations,
    encode_pairs,
)

type Float64Array = NDArray[np.float64]


def compute_shortfall(
    counts: Float64Array, totals: Float64Array, rate: Float64Array
) -> Float64Array:
    """Return the standard errors by which `counts` are below ``rate * totals``, or 0."""
    return np.where(counts < rate * totals, np.sqrt(_compute_deviance(counts, totals, rate)), 0)


def compute_excess(
    counts: Float64Array,
    totals: Float64Array,
    other_counts: Float64Array,
    other_totals: Float64Array,
    odds: Float64Array,
) -> Float64Array:
    """Return the standard errors by which the odds exceed `odds` times the other odds, or 0."""
    misses = np.maximum(other_totals - other_counts, 0) / odds
    # Half a row is added, since a small sample without a case does not show that it is rare.
    other_counts = other_counts + 0.5
    other_totals = other_counts + misses
    pooled_rate = (counts + other_counts) / (totals + other_totals)
    deviance = _compute_deviance(counts, totals, pooled_rate)
    deviance = deviance + _compute_deviance(other_counts, other_totals, pooled_rate)
    return np.where(counts > pooled_rate * totals + 1e-9, np.sqrt(deviance), 0)


def _compute_deviance(
    counts: Float64Array, totals: Float64Array, rate: Float64Array
) -> Float64Array:
    terms = rel_entr(counts, totals * rate) + rel_entr(totals - counts, totals * (1 - rate))
    return np.asarray(2 * np.maximum(terms, 0))


AGREEMENT_TOLERANCE = 0.14
"""The maximum deficit in an honest source's rate of plausible labels."""
SHIFT_TOLERANCE = 0.25
"""The additional tolerance for a source whose inputs are entirely unlike the others'."""
AGREEMENT_STANDARD_ERRORS = 3.0
"""The number of standard errors by which a source must exceed that tolerance."""
FALSE_DISCOVERY_RATE = 0.01
"""For the test that a small source's labels are better than random."""

_STRATUM_PRIOR_ROWS = 20
"""Each stratum's rate is smoothed with this many rows at the overall rate."""


@dataclass(frozen=True, eq=False)
class Agreement:
    """Counts of each source's plausible labels. Each array has shape (sources,)."""

    row_counts: Float64Array
    """The number of its rows that have a prediction."""
    plausible_counts: Float64Array
    expected_counts: Float64Array
    """The expected `plausible_counts` if a trusted source had sent such rows."""
    random_counts: Float64Array
    """The expected `plausible_counts` if its labels were random."""
    shifted_counts: Float64Array
    """The number of predictions that must change to match the trusted sources' frequencies."""

    @classmethod
    def from_predictions(
        cls,
        annotations: SourceAnnotations,
        predictions: ConsensusPredictions,
        trusted: NDArray[np.bool_],
    ) -> Self:
        """Count each source's rows."""
        sources = annotations.sources[predictions.rows]
        is_plausible = predictions.is_plausible
        weights = annotations.row_weights[predictions.rows] * trusted[sources]
        overall_rate = (weights * is_plausible).sum() / max(weights.sum(), 1e-9)

        def sum_by_source(values: Float64Array | NDArray[np.bool_]) -> Float64Array:
            return np.bincount(sources, values, len(trusted)).astype(np.float64)

        def compute_expected(strata: NDArray[np.intp]) -> Float64Array:
            hits = np.bincount(strata, weights * is_plausible) + _STRATUM_PRIOR_ROWS * overall_rate
            rates = hits / (np.bincount(strata, weights) + _STRATUM_PRIOR_ROWS)
            return sum_by_source(rates[strata])

        labels = annotations.labels[predictions.rows]
        predicted = predictions.predicted
        expected_counts = np.minimum(compute_expected(labels), compute_expected(predicted))
        row_counts = sum_by_source(np.ones_like(is_plausible))
        pairs, _ = encode_pairs(sources, predicted)
        frequencies = np.bincount(predicted, weights) / max(weights.sum(), 1e-9)
        surplus = 1 - frequencies[predicted] * row_counts[sources] / np.bincount(pairs)[pairs]
        return cls(
            row_counts,
            sum_by_source(is_plausible),
            expected_counts,
            sum_by_source(predictions.random_rates),
            sum_by_source(surplus.clip(0)),
        )

    def divide_by_rows(self, counts: Float64Array) -> Float64Array:
        """Return `counts` as a fraction of `row_counts`."""
        return counts / np.maximum(self.row_counts, 1)

    @property
    def failed(self) -> NDArray[np.bool_]:
        """The sources with significantly too few plausible labels."""
        return self._is_too_low(self.plausible_counts)

    @property
    def would_fail_if_random(self) -> NDArray[np.bool_]:
        """The sources with enough evidence to detect random labels."""
        return self._is_too_low(self.random_counts)

    def find_failing_group(self, row_counts: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Mark the small sources that are no better than random, if they fail as a group.

        A source with a few rows cannot fail alone, so a bad one could split into many names.
        """
        small_sources = np.flatnonzero((row_counts < MIN_LARGE_SOURCE_ROWS) & (self.row_counts > 0))
        successes = self.plausible_counts[small_sources].astype(np.intp)
        trials = self.row_counts[small_sources].astype(np.intp)
        random_rates = np.minimum(self.divide_by_rows(self.random_counts)[small_sources], 1)
        p_values = bdtrc(successes - 1, trials, random_rates)
        # The Benjamini-Hochberg procedure.
        ordered = np.sort(p_values)
        ranks = np.arange(1, len(ordered) + 1)
        passed = ordered[ordered * len(ordered) <= FALSE_DISCOVERY_RATE * ranks]
        is_failing = np.zeros(len(row_counts), np.bool_)
        is_failing[small_sources[p_values > passed.max(initial=-1)]] = True
        total = self.sum_sources(is_failing)
        gain = total.plausible_counts - total.random_counts
        is_random = 4 * gain < total.expected_counts - total.random_counts
        return np.asarray(is_failing & total.failed & is_random)

    def sum_sources(self, sources: NDArray[np.bool_]) -> Self:
        """Count the marked sources as one."""
        columns = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(column[sources].sum(keepdims=True) for column in columns))

    def _is_too_low(self, plausible_counts: Float64Array) -> NDArray[np.bool_]:
        rates = self.divide_by_rows(self.expected_counts - SHIFT_TOLERANCE * self.shifted_counts)
        min_rates = np.maximum(rates - AGREEMENT_TOLERANCE, 0)
        shortfalls = compute_shortfall(plausible_counts, self.row_counts, min_rates)
        return shortfalls > AGREEMENT_STANDARD_ERRORS


def compute_median_deficits(
    annotations: SourceAnnotations, predictions: ConsensusPredictions
) -> Float64Array:
    """Return how far each source's rate of plausible labels is below the median source's.

    Each rate is shrunk toward that of all small, or all large, sources, to reduce its variance.
    """
    sources = annotations.sources[predictions.rows]
    source_count = len(annotations.votes)
    row_counts = np.bincount(sources, minlength=source_count)
    plausible_counts = np.bincount(sources, predictions.is_plausible, source_count)
    size_classes = (annotations.row_counts < MIN_LARGE_SOURCE_ROWS).astype(np.intp)
    weights = annotations.votes / annotations.row_counts
    class_totals = np.bincount(size_classes, row_counts * weights).clip(1e-9)
    prior_rates = np.bincount(size_classes, plausible_counts * weights) / class_totals
    prior_counts = MIN_LARGE_SOURCE_ROWS * prior_rates[size_classes]
    rates = (plausible_counts + prior_counts) / (row_counts + MIN_LARGE_SOURCE_ROWS)
    order = np.argsort(rates, kind="stable")
    ends = np.cumsum((annotations.votes * (row_counts > 0))[order])
    median = rates[order[ends.searchsorted(ends[-1] / 2)]]
    deficits: NDArray[np.float64] = np.where(row_counts > 0, median - rates, 0).clip(0)
    return deficits


FLIP_ODDS_TOLERANCE = 1.25
"""The maximum ratio between an honest source's odds of one confusion and the trusted odds."""
FLIP_STANDARD_ERRORS = 3.6
"""The standard errors by which a source must exceed that. Every pair of labels is tested."""
REPEATED_FLIP_STANDARD_ERRORS = 1.15
"""The limit for a large source if two others failed on the same pair.

Among many small sources, some would reach it at random.
"""
MIN_FLIP_ROWS = 3
MIN_FLIP_RATE = 0.07
"""The minimum fraction of a source's rows with the prediction that must have the other label."""
MAX_UNFLIPPED_RATIO = 0.6
"""A flipping source agrees with the prediction at most this fraction of the trusted rate."""

_LABEL_PRIOR_ROWS = 20
_SKEW_PRIOR_ROWS = 10
_TRIMMING_ROUNDS = 4


@dataclass(frozen=True, eq=False)
class LabelFlipResult:
    """Each source's most significant confusion of a predicted label with another label."""

    predicted: NDArray[np.intp]
    labels: NDArray[np.intp]
    counts: Float64Array
    """The number of the source's rows with that prediction and that label."""
    row_counts: Float64Array
    """The number of its rows with that prediction."""
    trusted_rates: Float64Array
    """The ratio of those counts among the trusted sources."""
    failed: NDArray[np.bool_]
    """Whether the flip is significant."""


class _Stratum(NamedTuple):
    """For each cell, the row count of one stratum in its source and in the trusted sources."""

    source_counts: Float64Array
    trusted_counts: Float64Array


class ConfusionStatistics:
    """Off-diagonal confusion counts of the `is_counted` rows, to detect what `Agreement` hides.

    A cell is a source, a prediction and a label. Only non-empty cells are stored, so the cost does
    not grow with the number of labels.
    """

    def __init__(
        self,
        annotations: SourceAnnotations,
        predictions: ConsensusPredictions,
        trusted: NDArray[np.bool_],
        is_counted: NDArray[np.bool_],
    ) -> None:
        self._sources = annotations.sources[predictions.rows]
        labels = annotations.labels[predictions.rows]
        self._votes = annotations.votes * trusted
        predicted = predictions.predicted
        self._weights = self._votes / annotations.row_counts
        self._is_large = annotations.row_counts >= MIN_LARGE_SOURCE_ROWS
        is_mismatch = is_counted & (predicted != labels)
        rows = np.flatnonzero(is_mismatch)
        pair_indices, _ = encode_pairs(predicted[rows], labels[rows])
        cell_indices, first_rows = encode_pairs(pair_indices, self._sources[rows])
        self._pairs = pair_indices[first_rows]
        first_rows = rows[first_rows]
        self._counts = np.bincount(cell_indices).astype(np.float64)
        self._cell_sources, self._predicted, self._labels = (
            column[first_rows] for column in (self._sources, predicted, labels)
        )

        self._by_prediction = by_prediction = self._count_stratum(predicted, self._predicted)
        by_label = self._count_stratum(labels, self._labels)
        all_rows = self._count_stratum(np.zeros_like(predicted), np.zeros_like(first_rows))
        # If a source's inputs are skewed toward either label, more lie on the boundary.
        odds = np.full(len(first_rows), FLIP_ODDS_TOLERANCE)
        for stratum in (by_prediction, self._count_stratum(predicted, self._labels)):
            trusted_shares = _divide_safely(stratum.trusted_counts, all_rows.trusted_counts)
            expected_counts = trusted_shares * all_rows.source_counts + _SKEW_PRIOR_ROWS
            odds *= np.maximum((stratum.source_counts + _SKEW_PRIOR_ROWS) / expected_counts, 1)

        is_outlier = self._mark_outliers()
        trusted_counts = self._sum_trusted(self._counts, ~is_outlier)
        prediction_totals = self._count_trusted_inliers(is_outlier, by_prediction)
        label_totals = self._count_trusted_inliers(is_outlier, by_label)
        self._trusted_rates = _divide_safely(trusted_counts, prediction_totals)
        self._prediction_excess = compute_excess(
            self._counts, by_prediction.source_counts, trusted_counts, prediction_totals, odds
        )
        # Few trusted rows may have the label, so its rate is smoothed over all labels.
        mismatches = self._count_stratum(np.where(is_mismatch, predicted, -1), self._predicted)
        prior_rates = _divide_safely(mismatches.trusted_counts, all_rows.trusted_counts)
        self._label_excess = compute_excess(
            self._counts,
            by_label.source_counts,
            trusted_counts + _LABEL_PRIOR_ROWS * prior_rates,
            label_totals + _LABEL_PRIOR_ROWS,
            odds,
        )
        matches = self._count_stratum(np.where(predicted == labels, predicted, -1), self._predicted)
        trusted_matches = self._count_trusted_inliers(is_outlier, matches)
        match_rates = _divide_safely(trusted_matches, prediction_totals)
        max_matches = MAX_UNFLIPPED_RATIO * by_prediction.source_counts * match_rates
        min_flips = np.maximum(MIN_FLIP_RATE * by_prediction.source_counts, MIN_FLIP_ROWS)
        is_flip = (self._counts >= min_flips) & (matches.source_counts <= max_matches)
        self._z_scores = np.minimum(self._prediction_excess, self._label_excess) * is_flip

    def find_strongest_flips(self, has_low_agreement: NDArray[np.bool_]) -> LabelFlipResult:
        """Return each source's strongest flip. `has_low_agreement` sources confirm no other's."""
        sources = self._cell_sources
        is_significant = (self._z_scores > FLIP_STANDARD_ERRORS) & ~has_low_agreement[sources]
        is_repeated = (self._sum_by_pair(is_significant) >= 2) & self._is_large[sources]
        limits = np.where(is_repeated, REPEATED_FLIP_STANDARD_ERRORS, FLIP_STANDARD_ERRORS)
        strengths = self._z_scores / limits
        order = np.lexsort((-strengths, sources))
        cells = order[np.unique(sources[order], return_index=True)[1]]

        def scatter_by_source(values: NDArray[Any]) -> NDArray[Any]:
            column = np.zeros(len(has_low_agreement), values.dtype)
            column[sources[cells]] = values[cells]
            return column

        counts = self._counts, self._by_prediction.source_counts, self._trusted_rates
        columns = self._predicted, self._labels, *counts, strengths > 1
        return LabelFlipResult(*map(scatter_by_source, columns))

    def compute_suspicion_scores(self, has_low_agreement: NDArray[np.bool_]) -> Float64Array:
        """Return a lenient score for each source, which is higher if several share a flip."""
        is_candidate = (self._z_scores > 1) & ~has_low_agreement[self._cell_sources]
        mean_excess = np.sqrt(self._prediction_excess * self._label_excess) * is_candidate
        pair_excess = self._sum_by_pair(mean_excess * (mean_excess > 2))
        scores = np.zeros(len(has_low_agreement))
        np.maximum.at(scores, self._cell_sources, np.sqrt(mean_excess * pair_excess))
        return scores

    def _mark_outliers(self) -> NDArray[np.bool_]:
        """Mark a minority of outliers in each pair of labels, or they would mask each other."""
        counts = self._counts
        row_counts = self._by_prediction.source_counts
        is_outlier = np.zeros(len(counts), np.bool_)
        for _ in range(_TRIMMING_ROUNDS):
            totals = self._count_trusted_inliers(is_outlier, self._by_prediction)
            rate = _divide_safely(self._sum_trusted(counts, ~is_outlier), totals)
            means = row_counts * rate
            is_high = (counts > 1) & (counts > means + np.sqrt(means * abs(1 - rate)))
            high_votes = self._sum_by_pair(self._votes[self._cell_sources] * is_high)
            is_outlier = np.where(2 * high_votes <= self._votes.sum(), is_high, is_outlier)
        return is_outlier

    def _count_stratum(
        self, row_strata: NDArray[np.intp], cell_strata: NDArray[np.intp]
    ) -> _Stratum:
        """Count the rows in each of `cell_strata`. `row_strata` is -1 for a row in no stratum."""
        source_count = len(self._votes)
        ordered = np.sort(row_strata * source_count + self._sources)
        keys = cell_strata * source_count + self._cell_sources
        source_counts = ordered.searchsorted(keys, "right") - ordered.searchsorted(keys)
        bin_count = cell_strata.max(initial=0) + 2
        totals = np.bincount(row_strata + 1, self._weights[self._sources], bin_count)
        return _Stratum(source_counts.astype(float), totals[cell_strata + 1].astype(float))

    def _count_trusted_inliers(
        self, is_outlier: NDArray[np.bool_], stratum: _Stratum
    ) -> Float64Array:
        outlier_counts = self._sum_trusted(stratum.source_counts, is_outlier)
        return np.maximum(stratum.trusted_counts - outlier_counts, 0)

    def _sum_trusted(self, counts: Float64Array, cells: NDArray[np.bool_]) -> Float64Array:
        """Sum the trusted sources' weighted `counts` over the marked `cells` of each pair."""
        return self._sum_by_pair(counts * self._weights[self._cell_sources] * cells)

    def _sum_by_pair(self, values: NDArray[Any]) -> Float64Array:
        """Return, for each cell, the sum of `values` over all cells with its pair of labels."""
        return np.asarray(np.bincount(self._pairs, values)[self._pairs], np.float64)


def _divide_safely(numerator: Float64Array, denominator: Float64Array) -> Float64Array:
    return np.asarray(numerator / np.maximum(denominator, 1e-9))


CONSTANT_SHARE = 0.99
"""The minimum share of a constant source's rows that have its most frequent label."""
MIN_SHARED_INPUTS = 20
CONSTANT_STANDARD_ERRORS = 3.0
MAX_EXCESS_COVERAGE = 0.3
"""By how much a specialist's share of all shared inputs may exceed its label's base rate."""


@dataclass(frozen=True, eq=False)
class ConstantLabelResult:
    """The result of `find_constant_sources`. Each array has shape (sources,)."""

    labels: NDArray[np.intp]
    """The source's most frequent label."""
    label_counts: NDArray[np.intp]
    """The number of its rows with that label."""
    shared_counts: Float64Array
    """The number of those inputs that a reference source labelled too."""
    confirmed: Float64Array
    """The mean share of the reference sources that gave that label to those inputs."""
    expected: Float64Array
    """The same share for the inputs to which a reference source gave that label."""
    failed: NDArray[np.bool_]


def find_constant_sources(
    annotations: SourceAnnotations, trusted: NDArray[np.bool_]
) -> ConstantLabelResult:
    """Test each source with one label against the reference sources: the other `trusted` ones.

    If honest sources agree weakly, a constant source stays within the tolerances of `Agreement`. An
    honest specialist also sends one label, but others confirm it as often as any trusted label.
    """
    source_labels, label_counts = _find_modal_labels(annotations)
    is_constant = label_counts >= CONSTANT_SHARE * annotations.row_counts
    rows, confirmations = _compute_confirmations(annotations, trusted & ~is_constant)
    sources = annotations.sources[rows]
    labels = annotations.labels[rows]
    is_reference = (trusted & ~is_constant)[sources]
    input_count = len(np.unique(annotations.inputs[rows]))
    is_tested = is_constant[sources] & (labels == source_labels[sources])

    shared_counts, confirmed, variances = _compute_moments(
        sources[is_tested], confirmations[is_tested], len(trusted)
    )
    label_moments = _compute_moments(
        labels[is_reference], confirmations[is_reference], int(annotations.labels.max()) + 1
    )
    reference_counts, expected, reference_variances = label_moments[:, source_labels]
    base_rates = reference_counts / max(is_reference.sum(), 1)
    inverse_counts = 1 / shared_counts.clip(1) + 1 / reference_counts.clip(1)
    standard_errors = np.sqrt(np.maximum(variances, reference_variances) * inverse_counts)
    is_unconfirmed = expected - confirmed > CONSTANT_STANDARD_ERRORS * standard_errors
    # A specialist selects inputs. This holds even where agreement is too weak for the first test.
    coverage = shared_counts / max(input_count, 1)
    is_unselective = coverage > base_rates + MAX_EXCESS_COVERAGE
    is_near_random = confirmed < (base_rates + expected) / 2
    # With a rare second label, an honest source may have no instance of it in so few rows.
    other_label_counts = (1 - CONSTANT_SHARE) * shared_counts
    shortfalls = compute_shortfall(other_label_counts, shared_counts, 1 - confirmed)
    lacks_labels = shortfalls > CONSTANT_STANDARD_ERRORS
    has_evidence = np.minimum(shared_counts, reference_counts) >= MIN_SHARED_INPUTS
    failed = has_evidence & (is_unconfirmed | is_unselective) & is_near_random & lacks_labels
    return ConstantLabelResult(
        source_labels, label_counts, shared_counts, confirmed, expected, failed
    )


def _find_modal_labels(annotations: SourceAnnotations) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each source's most frequent label, and how many of its rows have it."""
    pairs, pair_rows = encode_pairs(annotations.sources, annotations.labels)
    counts = np.bincount(pairs)
    pair_sources = annotations.sources[pair_rows]
    starts = pair_sources.searchsorted(np.arange(len(annotations.row_counts)))
    modal_pairs = np.lexsort((-counts, pair_sources))[starts]
    return annotations.labels[pair_rows[modal_pairs]], counts[modal_pairs]


def _compute_confirmations(
    annotations: SourceAnnotations, is_reference: NDArray[np.bool_]
) -> tuple[NDArray[np.intp], Float64Array]:
    """Return one row for each source and shared input, and the share of others with its label.

    An input that a reference source repeats is skipped. It is a common value, and not one item.
    """
    source_inputs, rows = encode_pairs(annotations.inputs, annotations.sources)
    inputs = annotations.inputs[rows]
    votes = is_reference[annotations.sources[rows]].astype(np.float64)
    is_repeated = np.bincount(inputs, votes * (np.bincount(source_inputs) > 1))[inputs] > 0
    input_labels, _ = encode_pairs(inputs, annotations.labels[rows])
    other_votes = np.bincount(inputs, votes)[inputs] - votes
    matching_votes = np.bincount(input_labels, votes)[input_labels] - votes
    is_shared = (other_votes > 0) & ~is_repeated
    return rows[is_shared], matching_votes[is_shared] / other_votes[is_shared]


def _compute_moments(
    groups: NDArray[np.intp], values: Float64Array, group_count: int
) -> Float64Array:
    """Return each group's count, mean and variance, of shape (3, group_count)."""
    counts, sums, squares = (np.bincount(groups, values**power, group_count) for power in range(3))
    means = sums / counts.clip(1)
    return np.stack([counts, means, (squares / counts.clip(1) - means**2).clip(0)], dtype=float)
