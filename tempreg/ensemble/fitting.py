"""Fitting one head. The head, or the abstention reason, depends only on the window's rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tempreg.compute.parallel import map_parallel
from tempreg.data.groups import split_by_group
from tempreg.data.limits import MAX_CLASSES, MAX_SOURCES
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.decisions import reports_majority_dropped
from tempreg.ensemble.ensemble import Slot, binarize_labels
from tempreg.ensemble.label_votes import choose_negative_label, respell_labels
from tempreg.errors import InputError
from tempreg.heads.base import DETECTOR_LABELS, CannotFitError, Head, Learner, SubclassLearner
from tempreg.heads.factory import create_learner
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

WINDOW_PRIOR_ROWS = 25
"""A window's label frequencies count as this many reference rows, so no label gets weight 0."""


@dataclass(frozen=True)
class FitResult:
    """Result of fitting one window: `head`, or the abstention `reason`."""

    head: Head | None = None
    reason: str | None = None
    """The abstention reason, if there is no head."""
    row_count: int = 0
    """The number of the window's rows that the head was fitted to."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """The reason for each source that the filter dropped."""
    note: str | None = None
    """The source filter's note on the whole window."""
    error: BaseException | None = None
    """The exception that a custom estimator raised."""
    groups: tuple[FitResult, ...] = ()
    """With source groups, the result for each group. `head` is then None."""

    @property
    def heads(self) -> tuple[Head | None, ...]:
        """The head of each source group, or else the only one."""
        return tuple(fit.head for fit in self.groups or (self,))

    def to_slot(self, end: Period) -> Slot:
        """Return the ensemble's entry for the window that ends at `end`."""
        return Slot(end, self.head, self.reason, tuple(fit.head for fit in self.groups))

    @classmethod
    def from_groups(cls, groups: Sequence[FitResult]) -> FitResult:
        """Aggregate the results for the source `groups` of one window."""
        has_head = any(fit.head for fit in groups)
        reasons = [fit.reason for fit in groups if fit != NO_ROWS] or [NO_ROWS.reason]
        notes = [fit.note for fit in groups if fit.note]
        return cls(
            reason=None if has_head else reasons[0],
            row_count=sum(fit.row_count for fit in groups),
            dropped={name: reason for fit in groups for name, reason in fit.dropped.items()},
            note=max(notes, key=reports_majority_dropped, default=None),
            error=next((fit.error for fit in groups if fit.error), None),
            groups=tuple(groups),
        )


NO_ROWS = FitResult(reason="no rows")


def fit_head(
    window: Sequence[PeriodData],
    recipe: Recipe,
    runtime: RuntimeOptions,
    reference: PeriodData | None = None,
    learner: Learner | None = None,
) -> FitResult:
    """Fit one head. The result is a function of the arguments, whatever the number of threads.

    Parameters
    ----------
    window
        The encoded rows of each period that the head covers, oldest first. Any may be empty.
    recipe
        If `recipe.source` is set, sources are filtered first.
    runtime
        The device to fit on.
    reference
        Trusted, encoded rows, by which sources are weighted instead. With the recipe's
        `train_on_reference`, the head also trains on them.
    learner
        By default, the one that `recipe` names.

    Returns
    -------
    FitResult
        Rows never cause an error, or one period could block every update: the head abstains.
    """
    parts = [data for data in window if len(data)]
    if not parts:
        return NO_ROWS
    data = PeriodData.join(parts)
    fit = partial(_fit_rows, recipe, runtime, reference, learner or create_learner(recipe, runtime))
    if not recipe.source_groups:
        return fit(data)
    groups = split_by_group(data, recipe)
    return FitResult.from_groups([fit(respell_labels(rows)) for rows in groups])


def _fit_rows(
    recipe: Recipe,
    runtime: RuntimeOptions,
    reference: PeriodData | None,
    learner: Learner,
    data: PeriodData,
) -> FitResult:
    """Fit a head to the trusted sources among one window's rows, or one source group's."""
    if not len(data):
        return NO_ROWS
    target_data = _apply_target_labels(data, recipe)
    if reason := find_abstention_reason(target_data, recipe):
        return FitResult(reason=reason)
    run_learner = partial(_run_learner, recipe, runtime, reference, learner)
    if (recipe.source is None and reference is None) or learner.filters_sources:
        return run_learner(data, np.ones(len(data)))

    from tempreg.discrepancy.source_filter import filter_sources

    filtered = filter_sources(
        target_data, recipe, runtime, reference and _apply_target_labels(reference, recipe)
    )
    weights = np.ones(len(data)) if filtered.weights is None else filtered.weights
    is_kept = weights > 0
    trusted_data = data if is_kept.all() else data.take(is_kept)
    if not is_kept.any():
        fit = FitResult(reason="no source is trusted")
    elif reason := find_abstention_reason(_apply_target_labels(trusted_data, recipe), recipe):
        fit = FitResult(reason=f"{reason} from trusted sources")
    else:
        fit = run_learner(trusted_data, weights[is_kept].astype(np.float64))
    return replace(fit, dropped=filtered.dropped, note=filtered.note)


def fit_heads(
    windows: Iterable[Sequence[PeriodData]],
    recipe: Recipe,
    runtime: RuntimeOptions,
    reference: PeriodData | None = None,
    learner: Learner | None = None,
) -> Iterator[FitResult]:
    """Yield `fit_head` of each window, fitting several at once where the learner allows that."""
    learner = learner or create_learner(recipe, runtime)
    if not learner.uses_gpu:  # Otherwise its windows would queue for a GPU with idle cores.
        runtime = runtime.replace(device="cpu")
    fit = partial(fit_head, recipe=recipe, runtime=runtime, reference=reference, learner=learner)
    return map_parallel(fit, windows, runtime) if learner.is_thread_safe else map(fit, windows)


def find_abstention_reason(data: PeriodData, recipe: Recipe) -> str | None:
    """Return the reason why `data` must not be passed to a learner, or None."""
    class_count = len(data.labels.names)
    source_count = len(data.sources.names)
    if class_count > MAX_CLASSES:
        return f"{class_count:,} labels, past the limit of {MAX_CLASSES:,}"
    if recipe.source is not None and source_count > MAX_SOURCES:
        return f"{source_count:,} sources, past the limit of {MAX_SOURCES:,}"
    if len(data) < recipe.min_rows:
        return f"fewer than {recipe.min_rows:,} rows"
    return "only one label" if class_count < 2 else None


def _apply_target_labels(data: PeriodData, recipe: Recipe) -> PeriodData:
    """Return `data` with the labels that a head learns, which are binary for a detector."""
    return data if recipe.positive is None else binarize_labels(data, recipe.positive)


def _run_learner(
    recipe: Recipe,
    runtime: RuntimeOptions,
    reference: PeriodData | None,
    learner: Learner,
    data: PeriodData,
    weights: NDArray[np.float64],
) -> FitResult:
    row_count = len(data)
    is_detector = recipe.positive is not None
    if reference and recipe.train_on_reference:
        # A detector's scores are independent of the base rate, so frequencies do not matter.
        data, weights = add_reference_rows(
            data, weights, reference, match_frequencies=not is_detector
        )
    target_data = _apply_target_labels(data, recipe)
    if len(target_data.labels.names) > MAX_CLASSES:
        return FitResult(
            reason=f"with the reference's, more labels than the limit of {MAX_CLASSES:,}"
        )
    if recipe.positive is not None:
        # The head's spellings are its vote on the name of the negative label.
        negative = choose_negative_label(data.labels.spellings.values(), recipe.positive)
        spellings = dict(zip(DETECTOR_LABELS, (negative, recipe.positive), strict=True))
        target_data = replace(target_data, labels=replace(target_data.labels, spellings=spellings))
    try:
        if is_detector and isinstance(learner, SubclassLearner):
            head = learner.fit_with_subclasses(target_data, data.labels, weights, runtime)
        else:
            head = learner.fit(target_data, weights, runtime)
    except CannotFitError as error:
        return FitResult(reason=str(error), error=error.__cause__)
    return FitResult(head, row_count=row_count)


def add_reference_rows(
    data: PeriodData,
    weights: NDArray[np.float64],
    reference: PeriodData,
    *,
    match_frequencies: bool,
) -> tuple[PeriodData, NDArray[np.float64]]:
    """Return the rows of `data` and `reference`, and their weights.

    Old heads thus learn the current labels. `reference` is a fixed setting, so a head remains a
    function of its window. A reference row starts at weight 1. With `match_frequencies`, each
    label's weights are then scaled to its frequency in `reference`.
    """
    joined = PeriodData.join([data, reference])
    order = np.argsort(np.concatenate([data.digests, reference.digests]), kind="stable")
    weights = np.concatenate([weights, np.ones(len(reference))])[order]
    if match_frequencies:
        codes = joined.labels.codes
        frequencies = np.bincount(codes, weights) / weights.sum()
        reference_counts = np.bincount(codes, order >= len(data))
        factors = reference_counts / frequencies + WINDOW_PRIOR_ROWS
        weights *= (factors / (len(reference) + WINDOW_PRIOR_ROWS))[codes]
    return replace(joined, period=data.period), weights


def mark_rows_outside_reference(test: PeriodData, reference: PeriodData) -> NDArray[np.bool_]:
    """Mark the `test` rows that may be scored, because their inputs are not in `reference`."""
    is_outside = ~np.isin(test.contents, reference.contents)
    if not is_outside.any():
        raise InputError(
            f"Every row of {test.period} is also in --reference, which the heads train on, so "
            "none can be scored. Give a smaller --reference, or test on other periods."
        )
    return is_outside
