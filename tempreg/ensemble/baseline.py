"""The undefended baselines that the certified ensemble is compared with."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from tempreg.data.period import Period
from tempreg.ensemble.builder import (
    HeadStore,
    MemoryHeadStore,
    RowKeys,
    Window,
    assemble_ensemble,
    build_ensemble,
)
from tempreg.ensemble.ensemble import Ensemble
from tempreg.ensemble.fitting import NO_ROWS
from tempreg.ensemble.metrics import POSITIVE_INDEX, compute_pr_auc, is_correct
from tempreg.ensemble.schedule import Schedule
from tempreg.formatting import format_count, get_period_noun
from tempreg.heads.base import Learner
from tempreg.settings.learner import LearnerOptions
from tempreg.settings.recipe import DEFAULT_THRESHOLD

_HELD_OUT_PERIOD_COUNT = 3
"""The number of periods on which each candidate span is validated."""
_SPAN_GROWTH_FACTOR = 3
"""The ratio between consecutive candidate spans."""
_MAX_EXHAUSTIVE_SEARCH_CELLS = 2_000_000
"""Up to this many rows times features, the search continues past a span with a lower metric."""
_RELATIVE_TOLERANCE = 3e-3
"""Stopping at this tolerance takes under half of the iterations, and loses no accuracy."""
_REFIT_DIVISOR = 8
"""A replayed model is refitted at the latest when one in this many of its periods is new."""


class PooledBaseline:
    """The model that a team would deploy without tempreg: a strong learner on pooled history.

    That is logistic regression for text and embeddings, and boosted trees for tables. It uses
    the rows of `store`, filters no source, and ignores the options of the heads' learner.

    In every method, `keys` gives each period's row key and `periods` are sorted. A `span` is a
    number of periods that have rows, or None for all of them.
    """

    def __init__(self, store: HeadStore) -> None:
        default_options = dict.fromkeys(LearnerOptions.model_fields.keys() - {"min_rows"})
        recipe = store.recipe.replace(**default_options, source=None, source_groups=None)
        learner: Learner
        if recipe.text or recipe.embedding_width:
            from tempreg.heads.linear.learner import LinearLearner

            self.learner_name = "logistic regression"
            recipe = recipe.replace(learner="logistic")
            learner = LinearLearner(recipe, _RELATIVE_TOLERANCE)
        else:
            from tempreg.heads.trees.learner import BaselineTreeLearner

            self.learner_name = "boosted trees"
            learner = BaselineTreeLearner(recipe)
        self.store = MemoryHeadStore(store.load_rows, recipe, store.runtime, None, learner)

    def describe(self, span: int | None) -> str:
        """Return a description such as ``boosted trees on the last 3 weeks``."""
        noun = get_period_noun(self.store.recipe.period)
        if span is None:
            return f"{self.learner_name} on all earlier {noun}s"
        return f"{self.learner_name} on the last {noun if span == 1 else format_count(span, noun)}"

    def build_ensemble(
        self,
        keys: RowKeys,
        periods: Sequence[Period],
        span: int | None,
        until: Period,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> Ensemble:
        """Return the model of the rows up to `until`, as an ensemble of one head.

        If the fit fails, return the latest model that succeeds, as a retraining pipeline would.
        """
        nonempty_periods = _select_nonempty_periods(keys, periods, until)
        latest_fit = None
        for count in range(len(nonempty_periods), 0, -1):
            self.store.fit_missing([window := _build_window(keys, nonempty_periods[:count], span)])
            fit = self.store.get_fit(window)
            latest_fit = fit if fit.head else latest_fit or fit
            if fit.head:
                break
        slots = [(latest_fit or NO_ROWS).to_slot(until)]
        return assemble_ensemble(slots, self.store.recipe, Schedule(1), threshold, None)

    def replay_periods(
        self,
        keys: RowKeys,
        periods: Sequence[Period],
        span: int | None,
        test_periods: Sequence[Period],
    ) -> list[Ensemble]:
        """Return the model that predicts each of `test_periods`, from earlier periods only.

        One more period hardly changes a model of many, so it is not refitted for every one.
        """
        nonempty_periods = _select_nonempty_periods(keys, periods, test_periods[-1])
        counts: list[int] = []
        for test_period in test_periods:
            count = bisect_right(nonempty_periods, test_period - 1)
            is_recent = counts and count - counts[-1] < min(span or count, count) // _REFIT_DIVISOR
            counts.append(counts[-1] if is_recent else count)
        self.store.fit_missing(
            _build_window(keys, nonempty_periods[:count], span) for count in set(counts) if count
        )
        return [
            self.build_ensemble(keys, nonempty_periods[:period_count], span, period - 1)
            for period_count, period in zip(counts, test_periods, strict=True)
        ]

    def choose_span(self, keys: RowKeys, periods: Sequence[Period], until: Period) -> int | None:
        """Return the span that best predicts the last few periods up to `until`.

        It tries 1, 3, 9 and so on, and then all periods. A tie goes to the longer span.
        """
        nonempty_periods = _select_nonempty_periods(keys, periods, until)
        if not (held_out_count := min(_HELD_OUT_PERIOD_COUNT, len(nonempty_periods) // 2)):
            return None
        test_periods = nonempty_periods[-held_out_count:]
        best = (-np.inf, 0)
        span = 1
        while True:
            models = self.replay_periods(keys, nonempty_periods, span, test_periods)
            metric = self._compute_validation_metric(keys, models, test_periods)
            best = max(best, (metric, span))
            if span >= len(nonempty_periods) - 1:
                return None if best[1] == span else best[1]
            if (
                metric < best[0]
                and self._get_max_cell_count(keys, test_periods[-1]) > _MAX_EXHAUSTIVE_SEARCH_CELLS
            ):
                return best[1]
            span *= _SPAN_GROWTH_FACTOR

    def _compute_validation_metric(
        self, keys: RowKeys, models: Sequence[Ensemble], test_periods: Sequence[Period]
    ) -> float:
        """Return the accuracy of `models` on `test_periods`, or for detectors the PR-AUC."""
        is_detector = self.store.recipe.positive is not None
        outputs = []
        truths = []
        for model, period in zip(models, test_periods, strict=True):
            data = self.store.load_rows(str(keys(period)))
            truths.append(truth := model.encode_labels(data.labels))
            if is_detector:
                outputs.append(model.compute_outputs(data.features)[:, 0])
            else:
                outputs.append(is_correct(model.certify(data.features), truth))
        values = np.concatenate(outputs)
        if is_detector:
            return compute_pr_auc(values, np.concatenate(truths) == POSITIVE_INDEX) or 0.0
        return float(values.mean())

    def _get_max_cell_count(self, keys: RowKeys, period: Period) -> int:
        """Return the rows times features of the largest model that has been fitted."""
        features = self.store.load_rows(str(keys(period))).features
        row_count = max(fit.row_count for fit in self.store.fits.values())
        return row_count * int(features.numbers.shape[1] + features.categories.shape[1])


def _select_nonempty_periods(
    keys: RowKeys, periods: Sequence[Period], until: Period
) -> list[Period]:
    return [period for period in periods[: bisect_right(periods, until)] if keys(period)]


def _build_window(keys: RowKeys, nonempty_periods: Sequence[Period], span: int | None) -> Window:
    periods = nonempty_periods[-span:] if span else nonempty_periods
    return Window(periods[-1], tuple(str(keys(period)) for period in periods))


def build_baseline(
    store: HeadStore, keys: RowKeys, periods: Sequence[Period], coverage: int, until: Period
) -> Ensemble:
    """Return an ensemble of only the newest head, which the paper calls the undefended model.

    It trains on the last `coverage` periods. If that head abstains, the latest one that does not
    is used, as in a retraining pipeline. `periods` are the non-empty periods, sorted.
    """
    schedule = Schedule(coverage)
    end = until
    while period_count := bisect_right(periods, end):
        end = min(end, periods[period_count - 1] + coverage - 1)
        if len((ensemble := build_ensemble(store, keys, schedule, end)).voting_columns):
            return ensemble
        end = end - 1
    return build_ensemble(store, keys, schedule, until)
