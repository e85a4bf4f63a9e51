"""Every metric: accuracy, certified accuracy, and the ranking metrics of detectors.

The gate, the backtest, the attack and ``tempreg certify`` all use these. A NaN score ranks last.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tempreg.certifier import AnyCertificates
from tempreg.certifier.arguments import as_array, validate_integer
from tempreg.errors import InputError

type Scores = NDArray[np.float64]
type Mask = NDArray[np.bool_]

POSITIVE_INDEX = 1
"""The index of a detector's positive label."""

_MAX_CURVE_POINTS = 100_000_000


class RobustFractions(NamedTuple):
    """Curves by the name of their radius. Entry `tau` is the fraction that survives `tau` periods.

    With source groups there is a curve `sources` too, in which `tau` counts sources.
    """

    overall: Mapping[str, NDArray[np.float64]]
    """Shape (taus,). Entry 0 is the accuracy."""
    per_class: Mapping[str, NDArray[np.float64]]
    """Shape (classes, taus), among the rows of each true label."""
    classes: NDArray[np.int64]
    """The true labels that occur, ascending."""
    rows: NDArray[np.int64]
    """Shape (classes,): the number of rows in each class."""


def robust_fractions(
    certificates: AnyCertificates, truth: ArrayLike, max_tau: int | None = None
) -> RobustFractions:
    """Return the fraction of rows that are correct and have at least each radius.

    Parameters
    ----------
    certificates
        From `certify`.
    truth : integer array of shape (rows,)
        The true labels. A negative value is a label unknown to all heads, and never matches.
    max_tau : int, optional
        The curves' last entry. By default, the largest radius of any row.

    Examples
    --------
    >>> from tempreg.certifier import certify
    >>> certificates = certify([[0, 0, 0, 0], [1, 1, 1, 0]], n_classes=2)
    >>> robust_fractions(certificates, [0, 1]).overall["duration"].tolist()
    [1.0, 0.5, 0.5]
    """
    labels = as_array("true labels", truth)
    if labels.shape != certificates.label.shape or (labels.size and labels.dtype.kind not in "iub"):
        raise InputError(
            f"The true labels are {labels.dtype.name} of shape {labels.shape}. "
            f"Give an integer for each of the {len(certificates.label):,} rows."
        )
    if max_tau is None:
        max_tau = max(int(radius.max(initial=0)) for radius in certificates[1:])
    tau_count = validate_integer("max_tau", max_tau, 0) + 1
    classes, row_counts = np.unique_counts(labels)
    if max(len(classes), 1) * tau_count > _MAX_CURVE_POINTS:
        raise InputError(
            f"{len(classes):,} curves of {tau_count:,} points are too many. Lower max_tau."
        )

    groups = np.searchsorted(classes, labels)
    counts = count_certified(
        certificates, is_correct(certificates, labels), tau_count, groups, len(classes)
    )
    overall = dict(
        zip(certificates._fields[1:], counts.sum(axis=1) / max(len(labels), 1), strict=True)
    )
    per_class = dict(zip(certificates._fields[1:], counts / row_counts[:, None], strict=True))
    return RobustFractions(overall, per_class, classes.astype(np.int64), row_counts)


def compute_fraction(mask: Mask) -> float | None:
    """Return the fraction of true values, or None if `mask` is empty."""
    return float(mask.mean()) if len(mask) else None


def compute_accuracy(correct_counts: NDArray[Any], row_counts: NDArray[Any]) -> float:
    """Return the accuracy, from counts of shape (labels,)."""
    return float(correct_counts.sum() / row_counts.sum())


def compute_balanced_accuracy(correct_counts: NDArray[Any], row_counts: NDArray[Any]) -> float:
    """Return the mean accuracy of the labels that have rows, from counts of shape (labels,)."""
    has_rows = row_counts > 0
    return float((correct_counts[has_rows] / row_counts[has_rows]).mean())


def compute_paired_error(first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return the standard error of the difference between two means over the same rows."""
    return float(np.std(first.astype(np.float64) - second) / np.sqrt(len(second)))


def is_correct(certificates: AnyCertificates, truth: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Mark the correct predictions. A negative `truth` is a label unknown to all heads."""
    return np.asarray((certificates.label == truth) & (truth >= 0))


def is_certified(certificates: AnyCertificates, min_radii: Mapping[str, int]) -> NDArray[np.bool_]:
    """Mark the predictions that reach all of `min_radii`, which are keyed by threat."""
    meets_radii = np.ones(len(certificates.label), np.bool_)
    for name, min_radius in min_radii.items():
        meets_radii &= getattr(certificates, name) >= min_radius
    return meets_radii


def count_certified(
    certificates: AnyCertificates,
    is_counted: NDArray[np.bool_],
    tau_count: int,
    groups: NDArray[np.integer] | None = None,
    group_count: int = 1,
) -> NDArray[np.int64]:
    """Count the `is_counted` rows of each group with at least each radius below `tau_count`.

    The result has shape (threats, group_count, tau_count), and is additive over batches of rows.
    """
    radii = certificates._fields[1:]
    starts = 0 if groups is None else groups[is_counted].astype(np.intp) * tau_count
    cells = (
        starts + np.minimum(getattr(certificates, name)[is_counted], tau_count - 1)
        for name in radii
    )
    histogram = np.stack([np.bincount(cell, minlength=group_count * tau_count) for cell in cells])
    by_group = histogram.reshape(len(radii), group_count, tau_count)
    return by_group[..., ::-1].cumsum(axis=2)[..., ::-1]


def compute_precision_at_positives(scores: Scores, is_positive: Mask) -> Scores:
    """Return, for each positive row, the precision among the rows that score at least as high."""
    scores = np.nan_to_num(scores, nan=-np.inf)
    positives = scores[is_positive]
    return np.asarray(_count_at_least(positives, positives) / _count_at_least(scores, positives))


def compute_pr_auc(scores: Scores, is_positive: Mask) -> float | None:
    """Return the area under the precision-recall curve, as average precision."""
    return (
        float(compute_precision_at_positives(scores, is_positive).mean())
        if is_positive.any()
        else None
    )


def compute_roc_placements(scores: Scores, is_positive: Mask) -> Scores:
    """Return, for each positive row, the share of negatives that score lower. Ties count half.

    Their mean is the area under the ROC curve.
    """
    scores = np.nan_to_num(scores, nan=-np.inf)
    positives = scores[is_positive]
    negatives = np.sort(scores[~is_positive])
    doubled_ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(
        positives, "right"
    )
    return np.asarray(doubled_ranks / (2 * len(negatives)))


class Rates(NamedTuple):
    """The rates if scores above each threshold are flagged. NaN means 0 / 0."""

    recall: Scores
    precision: Scores
    false_positive_rate: Scores


def compute_rates(scores: Scores, is_positive: Mask, thresholds: ArrayLike) -> Rates:
    """Return the recall, precision and false-positive rate at each of `thresholds`."""
    scores = np.nan_to_num(scores, nan=-np.inf)
    positives = np.sort(scores[is_positive])
    negatives = np.sort(scores[~is_positive])
    true_positives, false_positives = (
        len(class_scores) - class_scores.searchsorted(np.asarray(thresholds, np.float64), "right")
        for class_scores in (positives, negatives)
    )
    with np.errstate(invalid="ignore"):
        return Rates(
            true_positives / len(positives),
            true_positives / (true_positives + false_positives),
            false_positives / len(negatives),
        )


def choose_threshold(scores: Scores, is_positive: Mask, false_positive_rate: float) -> float | None:
    """Return a low threshold that meets `false_positive_rate`, or None without negative rows.

    Users type it, so it is rounded to the fewest digits that flag nearly the same rows.
    """
    negatives = np.sort(scores[~is_positive & ~np.isnan(scores)])
    if not len(negatives):
        return None
    exact = float(negatives[-1 - int(false_positive_rate * len(negatives))])
    for digits in range(2, 16):
        rounded = float(math.ceil(exact * 10**digits) / 10**digits)
        if rounded >= exact and (scores > rounded).sum() >= 0.995 * (scores > exact).sum():
            return rounded
    return exact


def _count_at_least(scores: Scores, thresholds: Scores) -> NDArray[np.intp]:
    return len(scores) - np.sort(scores).searchsorted(thresholds)
