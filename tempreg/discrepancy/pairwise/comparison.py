"""Comparing samples or windows pairwise, and filtering by majority or against a reference."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tempreg.certifier import source_scores
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.decisions import (
    MIN_MAJORITY_SIZE,
    Comparison,
    FilterDecisions,
    mark_untrusted,
)
from tempreg.discrepancy.pairwise.estimates import (
    StratumCounts,
    estimate_by_cross_fitting,
    estimate_by_flipping,
)
from tempreg.discrepancy.sample import Sample
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions

STANDARD_ERRORS = 3
BOUND_FAILURE_PROBABILITY = 0.05
"""The probability that the VC bound fails for a sample."""


MAX_WINDOW_ROWS = 20_000
"""A larger window is subsampled, so that a flood of rows cannot delay every update."""


MIN_RELIABLE_ROWS = 200
"""With fewer, sampling noise alone allows distances of 0.15, and the scorers learn little."""

_MAX_MEDIAN_SAMPLES = 1024
"""The typical threshold is a median over the pairs of about this many samples at most."""
_ONLY_SMALL = "too small to be trusted when none of the larger sources is"


def mark_pairs_with_last(sample_count: int) -> NDArray[np.bool_]:
    """Mark the pairs of the last sample with each other one."""
    is_last = np.arange(sample_count) == sample_count - 1
    return np.asarray(is_last[:, None] != is_last)


def compare_samples(
    samples: Sequence[Sample],
    options: FilterOptions,
    runtime: RuntimeOptions,
    *,
    periods: bool = False,
    requested_pairs: NDArray[np.bool_] | None = None,
) -> Comparison:
    """Compare non-empty samples pair by pair.

    Parameters
    ----------
    periods
        Use the periods' tolerance and threshold, and let every bit of an entry depend on its
        pair's rows alone.
    requested_pairs
        A symmetric mask of the distances to measure. By default, all.
    """
    stratum_counts = StratumCounts(samples, matched=options.compare == "matched")
    if requested_pairs is None:
        requested_pairs = np.ones((len(samples), len(samples)), np.bool_)
    if not requested_pairs.any():
        distances = np.full(requested_pairs.shape, np.nan)
    elif options.discrepancy == "flip":
        distances = estimate_by_flipping(samples, stratum_counts, requested_pairs, runtime)
    else:
        distances = estimate_by_cross_fitting(
            samples, stratum_counts, requested_pairs, runtime, is_pair_local=periods
        )
    # In place, and row by row below: at `MAX_SOURCES`, one such matrix takes 800 MB.
    np.minimum(distances, 1, out=distances)
    distances[np.isnan(distances)] = np.inf
    np.fill_diagonal(distances, 0)

    rule = options.period_threshold if periods else options.source_threshold
    if rule == "sampling":
        tolerance = options.period_tolerance if periods else options.source_tolerance
        thresholds = np.empty(distances.shape)
        for index, row in enumerate(thresholds):
            # A pair with no label in common has no size, and is far whatever its threshold.
            sizes = np.maximum(stratum_counts.compute_weights(index)[1], 0.5)
            row[:] = tolerance + STANDARD_ERRORS * np.sqrt(0.25 / sizes)
    elif rule == "theory":
        bounds = np.array([_compute_uniform_bound(sample) for sample in samples])
        thresholds = bounds[:, None] + bounds
    else:
        thresholds = np.full(distances.shape, rule)
    return Comparison(distances, thresholds)


def _compute_uniform_bound(sample: Sample) -> float:
    """Bound how far any linear classifier's error on `sample` is from its true one (VC)."""
    row_count = len(sample)
    features = sample.features
    category_count = sum(len(np.unique(column)) for column in features.categories.T)
    column_count = features.numbers.shape[1] + category_count
    dimension = min(row_count, (column_count + 1) * max(len(np.unique(sample.labels)) - 1, 1))
    capacity = np.sqrt(2 * dimension * np.log(np.e * row_count / dimension) / row_count)
    return float(capacity + np.sqrt(np.log(2 / BOUND_FAILURE_PROBABILITY) / (2 * row_count)))


def subsample_window(window: PeriodData) -> PeriodData:
    """Return the rows of `window` that `compute_window_distances` uses."""
    if len(window) <= MAX_WINDOW_ROWS:
        return window
    sample = Sample.from_features(window.features, window.labels.codes)
    return window.take(sample.subsample_rows(MAX_WINDOW_ROWS).rows)


def compute_window_distances(
    windows: Sequence[PeriodData | None],
    options: FilterOptions,
    runtime: RuntimeOptions,
    cached_distances: NDArray[np.float64] | None = None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compare windows pair by pair. Each entry depends, bit for bit, on its pair's rows alone.

    Parameters
    ----------
    windows
        Encoded rows. None, or a window without rows, is near no other.
    options
        The estimator, and the periods' tolerance or threshold.
    runtime
        The threads to use. The arithmetic is always on the CPU.
    cached_distances : ndarray of shape (windows, windows), optional
        Distances from an earlier call, and NaN for those still to be measured.

    Returns
    -------
    distances, thresholds : ndarray of shape (windows, windows)
        Symmetric. A distance that cannot be measured is +inf; the diagonal is 0.
    """
    shape = (len(windows), len(windows))
    distances = np.full(shape, np.inf)
    thresholds = np.zeros(shape)
    nonempty_windows = {index: window for index, window in enumerate(windows) if window}
    if nonempty_windows:
        names = sorted({name for data in nonempty_windows.values() for name in data.labels.names})
        samples = [
            Sample.from_features(window.features, window.labels.remap_codes(names))
            for window in nonempty_windows.values()
        ]
        samples = [sample.subsample_rows(MAX_WINDOW_ROWS) for sample in samples]
        pairs = np.ix_(list(nonempty_windows), list(nonempty_windows))
        previous = (np.full(shape, np.nan) if cached_distances is None else cached_distances)[pairs]
        requested_pairs = np.isnan(previous) | np.isnan(previous.T)
        np.fill_diagonal(requested_pairs, False)
        comparison = compare_samples(
            samples, options, runtime, periods=True, requested_pairs=requested_pairs
        )
        distances[pairs] = np.where(requested_pairs, comparison.distances, previous)
        thresholds[pairs] = comparison.thresholds
    np.fill_diagonal(distances, 0)
    return distances, thresholds


def filter_by_majority(
    samples: Sequence[Sample],
    options: FilterOptions,
    runtime: RuntimeOptions,
    periods: bool,
    has_pool: bool = False,
) -> FilterDecisions:
    """Trust the samples that are near at least half of the others.

    With `has_pool`, the last sample pools the small sources. It is evaluated, but has no vote.
    """
    noun = "period" if periods else "source"
    comparison = compare_samples(samples, options, runtime, periods=periods)
    distances = comparison.distances
    thresholds = comparison.thresholds
    row_counts = np.array([len(sample) for sample in samples])
    voter_count = len(samples) - has_pool
    scores = source_scores(distances)
    is_trusted = np.ones(len(samples), np.bool_)
    too_few_cause = f"fewer than three {noun}s are large enough to judge"
    if len(samples) < MIN_MAJORITY_SIZE:
        note = f"{too_few_cause.capitalize()}, so all are kept."
        return FilterDecisions.keep_all(scores, note, too_few_cause, comparison)

    is_voter = np.arange(len(samples)) < voter_count
    voters = np.s_[:voter_count, :voter_count]
    near_counts = comparison.is_near[:, :voter_count].sum(axis=1) - is_voter
    other_counts = voter_count - is_voter
    min_near_counts = (other_counts + 1) // 2
    is_trusted[:voter_count] = ~mark_untrusted(distances[voters], thresholds[voters])
    if has_pool:
        scores[:voter_count] = source_scores(distances[voters])
        is_trusted[-1] = near_counts[-1] >= min_near_counts[-1]
    reasons = {
        index: f"near {near_counts[index]} of {other_counts[index]} other {noun}s, "
        f"and needs {min_near_counts[index]}"
        for index in np.flatnonzero(~is_trusted).tolist()
    }
    # Where the large sources disagree, small ones pass only because their thresholds are wide.
    is_large = row_counts >= np.median(row_counts[:voter_count])
    if not (periods or (is_trusted & is_voter & is_large).any()):
        reasons |= dict.fromkeys(np.flatnonzero(is_trusted).tolist(), _ONLY_SMALL)
        is_trusted[:] = False

    stride = len(samples) // _MAX_MEDIAN_SAMPLES + 1
    typical_threshold = np.median(thresholds[::stride, ::stride])
    far_count = (~is_trusted[:voter_count]).sum()
    warning = None
    unknown = {}
    if voter_count < MIN_MAJORITY_SIZE:
        kept_description = "all" if is_trusted.all() else "the two large ones"
        warning = f"{too_few_cause.capitalize()}, so {kept_description} are kept."
        unknown = dict.fromkeys(np.flatnonzero(is_trusted).tolist(), too_few_cause)
    elif 2 * far_count >= voter_count:
        warning = (
            f"There is no trusted majority: {far_count} of {voter_count} {noun}s are far from most "
            "others. Either most are bad, or honest ones differ beyond the tolerance."
        )
    elif typical_threshold >= 1 or np.median(row_counts) < MIN_RELIABLE_ROWS:
        too_small_cause = f"the {noun}s are too small to judge well"
        warning = (
            f"{too_small_cause.capitalize()}: one that is up to {min(typical_threshold, 1):.2f} "
            "from the others still passes."
        )
        unknown = dict.fromkeys(np.flatnonzero(is_trusted).tolist(), too_small_cause)
    weights = is_trusted.astype(np.float64)
    return FilterDecisions(scores, weights, reasons, warning, comparison, unknown=unknown)


def weight_by_reference(
    samples: Sequence[Sample],
    reference: Sample,
    options: FilterOptions,
    runtime: RuntimeOptions,
    periods: bool,
) -> FilterDecisions:
    """Weight samples by their distance to `reference`. No majority need be honest."""
    requested_pairs = mark_pairs_with_last(len(samples) + 1)
    comparison = compare_samples(
        [*samples, reference], options, runtime, periods=periods, requested_pairs=requested_pairs
    )
    scores = comparison.distances[-1, :-1]
    row_counts = np.array([len(sample) for sample in samples])
    weights = compute_reference_weights(scores, row_counts, options.reference_penalty)
    reasons = {
        index: f"{scores[index]:.2f} from the reference, where the nearest is {scores.min():.2f}"
        if np.isfinite(scores[index])
        else "cannot be compared with the reference"
        for index in np.flatnonzero(weights == 0).tolist()
    }
    note = None
    if not comparison.is_near[-1, :-1].any():
        note = "No source is near the reference: all may be bad, or the reference out of date."
    return FilterDecisions(scores, weights, reasons, note, comparison)


def compute_reference_weights(
    distances: NDArray[np.float64], row_counts: NDArray[np.intp], penalty: float
) -> NDArray[np.float64]:
    """Return each source's weight for one row, the largest being 1.

    The sources' shares ``a`` minimise ``a @ distances + penalty * sqrt(sum(a**2 / row_counts))``.
    At the optimum a row's weight is how far its source lies below a level, at which
    ``sum(row_counts * (level - distances)**2)`` over the sources below it equals ``penalty**2``.
    """
    order = np.argsort(distances, kind="stable")[: np.isfinite(distances).sum()]
    if not len(order):
        return np.zeros(len(distances))
    excess = distances - distances[order[0]]
    totals, sums, squares = (np.cumsum(row_counts[order] * excess[order] ** k) for k in range(3))
    is_active = squares - 2 * sums * excess[order] + totals * excess[order] ** 2 <= penalty**2
    totals, sums, squares = (moments[is_active][-1] for moments in (totals, sums, squares))
    level = (sums + np.sqrt(sums**2 - totals * (squares - penalty**2))) / totals
    return np.asarray(np.maximum(1 - excess / level, 0))
