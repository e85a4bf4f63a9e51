"""Explaining why a dropped sample differs from the trusted rows."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tempreg.discrepancy.determinism import map_deterministically, use_deterministic_blas
from tempreg.discrepancy.pairwise.comparison import (
    STANDARD_ERRORS,
    compare_samples,
    mark_pairs_with_last,
)
from tempreg.discrepancy.pairwise.estimates import (
    MIRRORED_CANDIDATES,
    CrossFit,
    count_fold_hits,
    fit_fold_scorers,
)
from tempreg.discrepancy.pairwise.scorers import MAX_FIT_ROWS, ScorerBatch, create_separate_product
from tempreg.discrepancy.sample import Sample
from tempreg.discrepancy.source_filter import SourceFilterResult
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions

MAX_REPORTED = 3
"""The maximum number of labels, and of rows, that are reported for one sample."""


class LabelGap(NamedTuple):
    """A label on whose rows the two samples differ."""

    label: int
    gap: float
    """The part of an accuracy gap that comes from its rows."""
    share: float
    trusted_share: float


@dataclass(frozen=True)
class Diagnosis:
    """How a sample differs from the trusted rows. Labels are codes, and rows index its table."""

    label_gaps: list[LabelGap]
    """Largest gap first."""
    examples: dict[int, int]
    """The predicted label for the rows with those labels that are contradicted most strongly."""
    is_label_shift: bool
    """Whether it differs only in its label frequencies, and not in the features of each label."""


def diagnose_samples(
    result: SourceFilterResult, options: FilterOptions, runtime: RuntimeOptions, periods: bool
) -> dict[int, Diagnosis]:
    """Compare each dropped sample with the reference, or else with the trusted samples merged.

    An unmeasurable sample is omitted. If no sample is trusted, the result is empty.
    """
    decisions = result.decisions
    if decisions.comparison is None:  # The consensus filter's reasons already name the labels.
        return {
            index: Diagnosis([], dict(rows), False) for index, rows in decisions.examples.items()
        }
    dropped_indices = list(decisions.reasons)
    kept = [sample for index, sample in enumerate(result.samples) if index not in decisions.reasons]
    if not (dropped_indices and (result.reference or kept)):
        return {}
    trusted = result.reference or Sample.join(kept)
    samples = [result.samples[index] for index in dropped_indices]
    samples.append(trusted.subsample_rows(2 * MAX_FIT_ROWS))
    *cross_fits, reference_fit = map_deterministically(
        fit_fold_scorers, samples, runtime, "Fitting scorers"
    )
    if reference_fit is None:
        return {}

    def mark_near(compare: str) -> NDArray[np.bool_]:
        thresholds = dict.fromkeys(["source_threshold", "period_threshold"])
        pair_options = options.replace(compare=compare, discrepancy="cross-fitted", **thresholds)
        pairs = mark_pairs_with_last(len(samples))
        comparison = compare_samples(
            samples, pair_options, runtime, periods=periods, requested_pairs=pairs
        )
        return np.asarray(comparison.is_near[-1])

    is_near_only_if_matched = mark_near("matched") & ~mark_near(options.compare)
    tolerance = options.period_tolerance if periods else options.source_tolerance
    diagnoses = {}
    with use_deterministic_blas():
        reference_predictions = _ReferencePredictions.from_scorers(reference_fit, reference_fit)
        for index, cross_fit, is_matched in zip(
            dropped_indices, cross_fits, is_near_only_if_matched[:-1], strict=True
        ):
            if cross_fit:
                label_gaps = _find_label_gaps(cross_fit, reference_fit, len(result.labels))
                predictions = _ReferencePredictions.from_scorers(cross_fit, reference_fit)
                gap_labels = [label_gap.label for label_gap in label_gaps]
                # A matched distance averages over labels, and so can miss one that was misused.
                is_label_shift = bool(is_matched) and not any(
                    predictions.differs_from(reference_predictions, label, tolerance)
                    for label in gap_labels
                )
                examples = {} if is_label_shift else predictions.find_contradicted_rows(gap_labels)
                diagnoses[index] = Diagnosis(label_gaps, examples, is_label_shift)
    return diagnoses


def _find_label_gaps(
    cross_fit: CrossFit, reference_fit: CrossFit, class_count: int
) -> list[LabelGap]:
    reference_accuracies = _compute_label_accuracies(reference_fit, cross_fit, class_count)
    accuracies = _compute_label_accuracies(cross_fit, reference_fit, class_count)
    gaps = np.abs(accuracies - reference_accuracies[list(MIRRORED_CANDIDATES)]).max(axis=0)
    shares, trusted_shares = (
        np.bincount(fit.sample.labels, minlength=class_count) / len(fit.sample)
        for fit in (cross_fit, reference_fit)
    )
    return [
        LabelGap(label, gaps[label], shares[label], trusted_shares[label])
        for label in np.argsort(-gaps, kind="stable")[:MAX_REPORTED].tolist()
        if gaps[label] > gaps.max() / 4
    ]


def _compute_label_accuracies(
    cross_fit: CrossFit, other: CrossFit, class_count: int
) -> NDArray[np.float64]:
    """Split each candidate's accuracy on `cross_fit` by label: (candidates, class_count)."""
    batches = [
        [ScorerBatch.from_scorers([scorer], create_separate_product)] for scorer in other.scorers
    ]
    hits = count_fold_hits(cross_fit, batches, cross_fit.sample.labels)[0]
    hits = np.pad(hits, [(0, 0), (0, class_count - hits.shape[1])])
    return np.asarray(hits / len(cross_fit.sample))


@dataclass(frozen=True, eq=False)
class _ReferencePredictions:
    """The reference scorers' predictions for a subsample."""

    sample: Sample
    predicted: NDArray[np.int32]
    margins: NDArray[np.float64]
    """The predicted label's score minus the score of the row's label."""

    @classmethod
    def from_scorers(cls, cross_fit: CrossFit, reference_fit: CrossFit) -> Self:
        parts = [
            cross_fit.sample.take(fold).subsample_rows(MAX_FIT_ROWS) for fold in cross_fit.folds
        ]
        predicted = []
        margins = []
        for part, scorer in zip(parts, reference_fit.scorers, strict=True):
            scores = scorer.head.compute_scores(part.features)
            label_scores = np.where(part.labels[:, None] == scorer.labels, scores, 0).sum(axis=1)
            predicted.append(scorer.labels[scores.argmax(axis=1)])
            margins.append(scores.max(axis=1) - label_scores)
        return cls(Sample.join(parts), np.concatenate(predicted), np.concatenate(margins))

    def differs_from(self, other: Self, label: int, tolerance: float) -> bool:
        """Return whether the predictions for the rows with `label` differ significantly."""
        predicted = self.predicted[self.sample.labels == label]
        other_predicted = other.predicted[other.sample.labels == label]
        if not (len(predicted) and len(other_predicted)):
            return False
        counts = [
            np.bincount(labels, minlength=1 + max(predicted.max(), other_predicted.max()))
            for labels in (predicted, other_predicted)
        ]
        gaps = np.abs(counts[0] / len(predicted) - counts[1] / len(other_predicted))
        pooled_rates = (counts[0] + counts[1]) / (len(predicted) + len(other_predicted))
        inverse_count = 1 / len(predicted) + 1 / len(other_predicted)
        errors = np.sqrt(pooled_rates * (1 - pooled_rates) * inverse_count)
        return bool((gaps > tolerance + STANDARD_ERRORS * errors).any())

    def find_contradicted_rows(self, labels: list[int]) -> dict[int, int]:
        """Return the predictions for the rows with one of `labels` and the largest margins."""
        margins = np.where(np.isin(self.sample.labels, labels), self.margins, 0)
        worst = np.argsort(-margins, kind="stable")[:MAX_REPORTED]
        return {int(self.sample.rows[i]): int(self.predicted[i]) for i in worst if margins[i] > 0}
