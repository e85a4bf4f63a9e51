"""The protocol of Wang and Feizi (2023): each period is predicted from earlier ones only."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tempreg.data.dataset import Dataset
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.encoders import Encoder
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.baseline import PooledBaseline, build_baseline
from tempreg.ensemble.builder import MemoryHeadStore, Window, build_ensemble, list_voting_windows
from tempreg.ensemble.ensemble import Detector, Ensemble, binarize_labels, compute_outputs_by_head
from tempreg.ensemble.label_votes import choose_negative_label
from tempreg.ensemble.metrics import POSITIVE_INDEX, Scores, choose_threshold
from tempreg.errors import InputError
from tempreg.evaluation.backtest.current_model import CurrentPredictions
from tempreg.evaluation.backtest.metrics import BacktestCounts, LabelCounts, ModelCounts
from tempreg.evaluation.backtest.plan import Setting, Timeline, expand_grid
from tempreg.formatting import format_count
from tempreg.progress import track_progress
from tempreg.settings.evaluation import BacktestGrid
from tempreg.settings.recipe import DEFAULT_THRESHOLD, Recipe
from tempreg.settings.runtime import RuntimeOptions

_DISTANCE_BATCH_SIZE = 9
"""Test periods per distance measurement, since each measurement refits its scorers."""
_MAX_LISTED_SOURCES = 5
MAX_SCORES = 100_000_000
"""The limit on test rows times settings for a detector, which stores two scores for each."""


def replay_history(
    dataset: Dataset[Recipe],
    timeline: Timeline,
    grid: BacktestGrid,
    recipe: Recipe,
    runtime: RuntimeOptions,
    reference: PeriodData | None = None,
    current: CurrentPredictions | None = None,
) -> BacktestCounts:
    """Count the correct and the certified predictions of every setting and baseline."""
    settings = expand_grid(grid, recipe)
    test_periods = timeline.test_periods
    label_counts = _count_labels(dataset, timeline, recipe)
    if recipe.positive is not None:
        _validate_detector_rows(label_counts, len(settings))
    max_length = max(setting.schedule.length for setting in settings)
    cache_size = max(*grid.coverage, 3) + 1
    if grid.filter_periods:
        cache_size = max_length + _DISTANCE_BATCH_SIZE + 1
    history = HistoryCache(dataset, timeline.periods, cache_size, recipe, runtime, reference)
    history.encode_periods(since=test_periods[0] - max_length)
    models = _ModelSequence(history, settings, grid, timeline)

    has_groups = any(setting.group_count for setting in settings)
    threat = grid.required_radii or {"periods": 1} | ({"sources": 1} if has_groups else {})
    by_setting = {setting: ModelCounts.from_setting(label_counts, setting) for setting in settings}
    undefended = {setting: ModelCounts(label_counts) for setting in models.undefended_settings}
    all_counts = [*by_setting.values(), *undefended.values(), pooled := ModelCounts(label_counts)]
    if recipe.positive is not None:
        _set_thresholds(all_counts, models, grid)
    for index, data, model_outputs in models.predict_periods("Predicting", len(test_periods)):
        for counts, (model, outputs) in zip(all_counts, model_outputs, strict=True):
            certificates = model.certify_votes(model.convert_to_votes(outputs, counts.threshold))
            counts.add_period(index, certificates, model.encode_labels(data.labels), threat)
            if isinstance(model, Detector):
                counts.scores.append(model.certify_scores(outputs).score)
                if counts.max_radius:
                    is_positive = label_counts.true_labels[index] == POSITIVE_INDEX
                    worst_case = model.compute_worst_case_scores(outputs, is_positive, threat)
                    counts.worst_case_scores.append(worst_case)

    notes = [recipe.describe_reading(), *dataset.notes]
    if len(dataset.rejected_rows):
        notes.append(dataset.rejected_rows.summary())
    if test_periods[0] - max(grid.lag) - max(grid.size) < timeline.periods[0]:
        notes.append(
            f"Some votes reach back before the first rows, in {timeline.periods[0]}. "
            "Their empty slots abstain, and certify nothing."
        )
    if unfitted_count := sum(not model.heads for model in models.pooled):
        notes.append(
            f"The baseline could not be fitted for {format_count(unfitted_count, 'test period')}, "
            "whose rows count as wrong for it. Try a larger --baseline-span or a later --start."
        )
    if current and current.missing_count:
        notes.append(
            f"Test rows that your model did not predict count as wrong: {current.missing_count:,}."
        )
    return BacktestCounts(
        label_counts,
        by_setting,
        undefended,
        pooled,
        history.baseline.describe(models.pooled_span),
        models.pooled_span,
        _count_current_predictions(current, label_counts, grid) if current else None,
        threat,
        grid.false_positive_rate if grid.threshold is None else None,
        [*notes, *history.generate_notes()],
    )


class HistoryCache:
    """The encoded rows of `periods` and the heads fitted to them, each computed once.

    An LRU cache holds `cache_size` periods. Others are read from the feature cache.

    Attributes
    ----------
    keys
        Maps a period to the key of its rows.
    baseline
        The pooled model of the same rows.
    """

    def __init__(
        self,
        dataset: Dataset[Recipe],
        periods: Sequence[Period],
        cache_size: int,
        recipe: Recipe,
        runtime: RuntimeOptions,
        reference: PeriodData | None,
    ) -> None:
        self._dataset = dataset
        self._cache = FeatureCache(Encoder(recipe, runtime))
        self.periods = periods
        by_key = {str(period): period for period in periods}
        self.keys = {period: key for key, period in by_key.items()}.get
        self.load_rows = lru_cache(cache_size)(lambda period: self._cache.encode(dataset[period]))
        self._runtime = runtime
        self._read_rows = lambda key: self.load_rows(by_key[key])
        self._reference = None if reference is None else self._cache.encode(reference)
        self._stores: dict[tuple[str, int | None], MemoryHeadStore] = {}
        self._unfiltered_stores: dict[str, MemoryHeadStore] = {}
        self.baseline = PooledBaseline(MemoryHeadStore(self._read_rows, recipe, runtime))

    def get_head_store(self, setting: Setting) -> MemoryHeadStore:
        """Return the store for the learner and group count of `setting`. Schedules share it."""
        if (key := (setting.learner, setting.group_count)) not in self._stores:
            store = MemoryHeadStore(self._read_rows, setting.recipe, self._runtime, self._reference)
            self._stores[key] = store
            self._unfiltered_stores.setdefault(setting.learner, store.without_source_filter())
        return self._stores[key]

    def get_unfiltered_store(self, setting: Setting) -> MemoryHeadStore:
        """Return the store without a source filter. Call `get_head_store` first."""
        return self._unfiltered_stores[setting.learner]

    def encode_periods(self, since: Period) -> None:
        """Fill the feature cache from `since` on. Earlier periods are encoded on demand."""
        needed = self.periods[bisect_left(self.periods, since) :]
        if self._dataset.schema.text:
            with track_progress("Encoding periods", len(needed)) as advance:
                for _ in self._cache.encode_all(self._dataset[period] for period in needed):
                    advance(1)

    def require_heads(self) -> None:
        """Raise `InputError` if every fitted head abstains."""
        stores = [*self._stores.values(), *self._unfiltered_stores.values()]
        fits = [fit for store in stores for fit in store.fits.values()]
        if not any(any(fit.heads) for fit in fits):
            raise InputError(
                f"Every head abstains ({fits[-1].reason if fits else 'no rows'}). "
                "Try a longer --period or a larger --coverage."
            ) from (fits[-1].error if fits else None)

    def generate_notes(self) -> Iterator[str]:
        """Yield sentences on the heads that abstain and the sources that they reject."""
        windows = [fit for store in self._stores.values() for fit in store.fits.values()]
        fits = [fit for window in windows for fit in window.groups or [window]]
        for reason, count in Counter(fit.reason for fit in fits if fit.reason).most_common(3):
            yield f"{count} of {len(fits)} heads abstain: {reason}."
        if rejection_counts := Counter(source for fit in fits for source in fit.dropped):
            top_counts = rejection_counts.most_common(_MAX_LISTED_SOURCES)
            entries = [f"{source!r} from {count}" for source, count in top_counts]
            if omitted_count := len(rejection_counts) - len(entries):
                entries.append(f"and {omitted_count:,} more")
            yield f"Sources left out of the {len(fits)} heads: {', '.join(entries)}."
        for note, count in Counter(fit.note for fit in fits if fit.note).most_common(1):
            yield f"In {count} of {len(fits)} heads: {note}"


class _ModelSequence:
    """The models of each test period: every setting, the undefended heads, and the pooled model."""

    def __init__(
        self,
        history: HistoryCache,
        settings: Sequence[Setting],
        grid: BacktestGrid,
        timeline: Timeline,
    ) -> None:
        test_periods = timeline.test_periods
        self._get_scored_rows = timeline.get_scored_rows
        self._history = history
        self._settings = settings
        self._test_periods = test_periods
        self._is_filtered = grid.filter_periods
        self.undefended_settings = list(dict.fromkeys(s.undefended_setting for s in settings))
        max_size_settings = (s for s in settings if s.schedule.size == max(grid.size))
        by_store = groupby(max_size_settings, history.get_head_store)
        self._largest_settings = {store: list(largest) for store, largest in by_store}
        for store, largest in self._largest_settings.items():
            store.fit_missing(chain.from_iterable(self._list_windows(largest, test_periods)))
        for setting in self.undefended_settings:
            windows = self._list_windows([setting], test_periods)
            history.get_unfiltered_store(setting).fit_missing(chain.from_iterable(windows))
        history.require_heads()

        baseline = history.baseline
        keys = history.keys
        periods = history.periods
        self.pooled_span = grid.baseline_span or baseline.choose_span(
            keys, periods, test_periods[0] - 1
        )
        self.pooled = baseline.replay_periods(keys, periods, self.pooled_span, test_periods)

    def predict_periods(
        self, description: str, period_count: int
    ) -> Iterator[tuple[int, PeriodData, Iterator[tuple[Ensemble, NDArray[Any]]]]]:
        """Yield index, rows and model outputs for the first `period_count` test periods."""
        with track_progress(description, period_count) as advance:
            for index, period in enumerate(self._test_periods[:period_count]):
                if self._is_filtered and index % _DISTANCE_BATCH_SIZE == 0:
                    self._measure_distances(
                        self._test_periods[index : index + _DISTANCE_BATCH_SIZE]
                    )
                models = [*self._build_ensembles(period - 1), self.pooled[index]]
                data = self._history.load_rows(period).take(self._get_scored_rows(period))
                yield index, data, _compute_outputs(models, data)
                advance(1)

    def _build_ensembles(self, until: Period) -> Iterator[Ensemble]:
        history = self._history
        keys = self._history.keys
        for setting in self._settings:
            store = history.get_head_store(setting)
            schedule = setting.schedule
            yield build_ensemble(store, keys, schedule, until, filter_periods=self._is_filtered)
        for setting in self.undefended_settings:
            store = history.get_unfiltered_store(setting)
            coverage = setting.schedule.coverage
            yield build_baseline(store, keys, history.periods, coverage, until)

    def _measure_distances(self, test_periods: Sequence[Period]) -> None:
        # Measuring later windows leaks nothing, because a distance depends on its pair alone.
        for store, largest in self._largest_settings.items():
            vote_windows = self._list_windows(largest, test_periods)
            store.distance_cache.retain([window for vote in vote_windows for window in vote])
            store.measure_distances(*vote_windows)

    def _list_windows(
        self, settings: Sequence[Setting], test_periods: Sequence[Period]
    ) -> list[list[Window]]:
        """Return the windows of each of `settings` for each of `test_periods`."""
        keys = self._history.keys
        return [
            list_voting_windows(s.schedule, test - 1, keys)
            for test in test_periods
            for s in settings
        ]


def _compute_outputs(
    models: Sequence[Ensemble], data: PeriodData
) -> Iterator[tuple[Ensemble, NDArray[Any]]]:
    head_outputs = compute_outputs_by_head(models, data.features)
    return ((model, model.assemble_outputs(head_outputs, len(data))) for model in models)


def _count_labels(dataset: Dataset[Recipe], timeline: Timeline, recipe: Recipe) -> LabelCounts:
    outlines = (
        dataset.get_rows_without_inputs(p).take(timeline.get_scored_rows(p))
        for p in timeline.periods
    )
    test_count = len(timeline.test_periods)
    if recipe.positive is None:
        return LabelCounts.from_columns({data.period: data.labels for data in outlines}, test_count)
    columns = {data.period: binarize_labels(data, recipe.positive).labels for data in outlines}
    labels = (
        dataset.get_rows_without_inputs(period).labels.spellings for period in timeline.periods
    )
    observed = {name: text for spellings in labels for name, text in spellings.items()}
    negative = choose_negative_label(recipe.labels or observed.values(), recipe.positive)
    spellings = (recipe.negative or negative, recipe.positive)
    return replace(LabelCounts.from_columns(columns, test_count), spellings=spellings)


def _validate_detector_rows(label_counts: LabelCounts, setting_count: int) -> None:
    holdout = label_counts.split.holdout
    if np.count_nonzero(label_counts.count_by_label(holdout.blocks)) < 2:
        positive = label_counts.spellings[POSITIVE_INDEX]
        raise InputError(
            f"A detector cannot be evaluated on {holdout}, which must have rows with the label "
            f"{positive!r} and rows without. Change --start or --until."
        )
    if (score_count := setting_count * int(label_counts.by_period.sum())) > MAX_SCORES:
        raise InputError(
            f"The test rows times the settings are {score_count:,} scores, and the limit is "
            f"{MAX_SCORES:,}. Give fewer settings, or a later --start."
        )


def _set_thresholds(
    all_counts: Sequence[ModelCounts], models: _ModelSequence, grid: BacktestGrid
) -> None:
    """Set each detector's threshold to --threshold, or select it on the validation periods."""
    scores: list[list[Scores]] = [[] for _ in all_counts]
    if grid.threshold is None:
        period_count = len(all_counts[0].label_counts.split.validation.periods)
        for _, _, model_outputs in models.predict_periods("Choosing thresholds", period_count):
            for model_scores, (model, outputs) in zip(scores, model_outputs, strict=True):
                model_scores += (
                    [model.certify_scores(outputs).score] if isinstance(model, Detector) else []
                )
    for counts, model_scores in zip(all_counts, scores, strict=True):
        threshold = grid.threshold
        if model_scores:
            threshold = _select_threshold(model_scores, counts.label_counts, grid)
        counts.threshold = DEFAULT_THRESHOLD if threshold is None else threshold


def _select_threshold(
    scores: Sequence[Scores], label_counts: LabelCounts, grid: BacktestGrid
) -> float | None:
    blocks = label_counts.split.validation.blocks
    validation_scores = label_counts.concatenate_blocks(scores, blocks)
    is_positive = label_counts.mark_positives(blocks)
    return choose_threshold(validation_scores, is_positive, grid.false_positive_rate)


def _count_current_predictions(
    current: CurrentPredictions, label_counts: LabelCounts, grid: BacktestGrid
) -> ModelCounts:
    counts = ModelCounts(label_counts, is_ranking=current.is_ranking)
    if current.scores is None:
        names = np.array(label_counts.labels, object)
        for index, labels in enumerate(current.labels):
            counts.add_uncertified_period(index, labels == names[label_counts.true_labels[index]])
        return counts
    # Its scores may be on any scale, so --threshold does not apply to them.
    threshold = (
        _select_threshold(current.scores, label_counts, grid) if current.is_ranking else None
    )
    counts.scores = [*current.scores]
    counts.threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    for index, scores in enumerate(current.scores):
        is_positive = label_counts.true_labels[index] == POSITIVE_INDEX
        is_correct = (scores > counts.threshold) == is_positive
        counts.add_uncertified_period(index, is_correct & ~np.isnan(scores))
    return counts
