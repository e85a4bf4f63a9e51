"""Retraining every defence on poisoned rows. Each distinct head is fitted once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from tempreg.data.dataset import Dataset
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.source_filter import filter_sources
from tempreg.encoders import Encoder, encode_period
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.baseline import PooledBaseline, build_baseline
from tempreg.ensemble.builder import MemoryHeadStore, RowKeys, build_ensemble, list_voting_windows
from tempreg.ensemble.ensemble import Ensemble, binarize_labels
from tempreg.ensemble.fitting import mark_rows_outside_reference
from tempreg.ensemble.schedule import Schedule
from tempreg.errors import InputError
from tempreg.evaluation.attack.plan import AttackPlan, Scenario
from tempreg.evaluation.attack.poisoning import (
    ATTACKS,
    assign_source,
    create_backdoor_rows,
    mislabel_undetected,
    mislabel_vendor_rows,
)
from tempreg.io.normalization import normalize_label
from tempreg.progress import track_progress
from tempreg.settings.recipe import Recipe, VotingOptions
from tempreg.settings.runtime import RuntimeOptions

UNDEFENDED = "undefended"
VOTE = "vote"
SOURCE_FILTER = "source filter"
PERIOD_FILTER = "period filter"
POOLED = "pooled"
SOURCE_GROUPS = "source groups"
BASELINES = (POOLED, UNDEFENDED)
"""The models that certify nothing."""

_MAX_POOLED_FLOOD_ROWS = 100_000
"""The pooled model is fitted to all flooded periods at once, so its flood has this limit."""

type Defences = dict[str, Ensemble]


class AttackRows:
    """A dataset's encoded rows, clean or poisoned. `clean` holds those of `cached_periods`.

    Only clean rows enter the feature cache.
    """

    def __init__(
        self,
        dataset: Dataset[Recipe],
        cached_periods: list[Period],
        encoder: Encoder,
        plan: AttackPlan,
        reference: PeriodData | None = None,
    ) -> None:
        self._dataset = dataset
        self._encoder = encoder
        self._plan = plan
        self._reference = reference
        self.periods = list(dataset.counts)
        self.clean: dict[Period, PeriodData] = {}
        # Neither is larger than the clean rows, and both are slow to compute.
        self._backdoor_rows = cache(self._encode_backdoor)
        self._adaptive_rows = cache(self._run_adaptive_attack)
        present = [period for period in cached_periods if period in dataset.counts]
        with track_progress("Encoding periods", len(present)) as advance:
            for data in FeatureCache(encoder).encode_all(dataset[period] for period in present):
                self.clean[data.period] = data
                advance(1)

    def select_test_rows(self) -> tuple[PeriodData, NDArray[np.bool_]]:
        """Return the test rows that no head trains on, and their mask within the period."""
        rows = self.clean[self._plan.until + 1]
        is_scored = np.ones(len(rows), np.bool_)
        if self._reference and self._dataset.schema.train_on_reference:
            is_scored = mark_rows_outside_reference(rows, self._reference)
        return rows.take(is_scored), is_scored

    def create_row_keys(
        self, attack: str = "", scenario: Scenario | None = None, flood_factor: int | None = None
    ) -> RowKeys:
        """Return the keys of the periods' rows after `attack`. `flood_factor` limits a flood."""
        strength = flood_factor or (scenario.vendor_count if scenario else 0)
        poisoned_periods = set(scenario.poisoned_periods if scenario else ())

        def get_key(period: Period) -> str | None:
            if period not in self._dataset.counts:
                return None
            prefix = f"{attack}:{strength}" if period in poisoned_periods else ":0"
            return f"{prefix}:{period.ordinal}"

        return get_key

    def read_rows(self, row_key: str) -> PeriodData:
        """Return the rows for a key from `create_row_keys`, as ingestion would accept them."""
        attack, strength, ordinal = row_key.split(":")
        period = Period(self._dataset.schema.period, int(ordinal))
        goal = self._plan.goal
        clean = self.clean.get(period) or FeatureCache(self._encoder).encode(self._dataset[period])
        vendors = self._plan.vendors[: int(strength)]
        if attack == "flood" and 0 < int(strength) < goal.flood_factor:
            goal = replace(goal, flood_factor=int(strength))
        if attack == "backdoor":
            return PeriodData.join([clean, self._backdoor_rows(period)])
        if attack == "vendor" and self._dataset.schema.text:
            added = self._backdoor_rows(period)
            return PeriodData.join([clean, *(assign_source(added, vendor) for vendor in vendors)])
        if attack == "vendor":
            return mislabel_vendor_rows(clean, vendors, goal, 1)
        if attack == "adaptive":
            return self._adaptive_rows(period, vendors)
        return self._drop_undeclared_labels(ATTACKS[attack](clean, goal)) if attack else clean

    def _encode_backdoor(self, period: Period) -> PeriodData:
        added = create_backdoor_rows(self._dataset[period], self._plan.goal)
        return encode_period(added, self._encoder)

    def _run_adaptive_attack(self, period: Period, vendors: tuple[str, ...]) -> PeriodData:
        recipe = self._dataset.schema
        runtime = self._encoder.runtime

        def is_rejected(data: PeriodData) -> bool:
            reference = self._reference
            if recipe.positive is not None:
                data = binarize_labels(data, recipe.positive)
                reference = reference and binarize_labels(reference, recipe.positive)
            dropped = filter_sources(data, recipe, runtime, reference).dropped
            return not set(vendors).isdisjoint(map(normalize_label, dropped))

        return mislabel_undetected(self.clean[period], vendors, self._plan.goal, is_rejected)

    def _drop_undeclared_labels(self, data: PeriodData) -> PeriodData:
        declared = [normalize_label(label) for label in self._dataset.schema.labels]
        if not declared or set(data.labels.names) <= set(declared):
            return data
        return data.take(data.labels.remap_codes(declared) >= 0)


class Retrainer:
    """The deployments that end at `until`, with and without each defence.

    Attributes
    ----------
    defences
        Each defence, trained on the clean rows.
    pooled_description
        The pooled baseline's learner and span, as text.
    """

    def __init__(
        self,
        rows: AttackRows,
        until: Period,
        recipe: Recipe,
        voting: VotingOptions,
        runtime: RuntimeOptions,
        reference: PeriodData | None,
    ) -> None:
        self._rows = rows
        self._until = until
        self._threshold = voting.threshold
        self._schedule = Schedule.from_settings(recipe, voting)
        ungrouped = recipe.replace(source_groups=None)
        self._filtered_store = MemoryHeadStore(rows.read_rows, ungrouped, runtime, reference)
        self._stores = {VOTE: self._filtered_store.without_source_filter()}
        if self._filtered_store is not self._stores[VOTE]:
            self._stores[SOURCE_FILTER] = self._filtered_store
        if recipe.source_groups:
            self._stores[SOURCE_GROUPS] = MemoryHeadStore(
                rows.read_rows, recipe, runtime, reference
            )
        self._pooled = PooledBaseline(self._filtered_store)
        self._pooled_span = self._pooled.choose_span(rows.create_row_keys(), rows.periods, until)
        self.pooled_description = self._pooled.describe(self._pooled_span)
        self.defences = self._build_defences(rows.create_row_keys(), rows.create_row_keys())
        slots = self.defences[VOTE].slots
        if not any(slot.head for slot in slots):
            nonempty_slots = [slot for slot in slots if slot.period in rows.periods] or slots
            raise InputError(
                f"Every head abstains ({nonempty_slots[-1].reason}). "
                "Try a longer --period or a larger --coverage."
            )

    def retrain(self, attack: str, scenarios: Sequence[Scenario]) -> Iterator[Defences]:
        """Yield the defences after `attack`, for each of `scenarios`."""
        stores = list(self._stores.values())
        clean_windows = [list(store.fits) for store in stores]
        poisoned_keys = [self._rows.create_row_keys(attack, scenario) for scenario in scenarios]
        vote_windows = [
            list_voting_windows(self._schedule, self._until, keys) for keys in poisoned_keys
        ]
        for store in stores:
            # Floods are fitted in turn, so that only one is in memory.
            runtime = store.runtime.replace(threads=1) if attack == "flood" else None
            store.fit_missing((window for vote in vote_windows for window in vote), runtime)
        self._filtered_store.measure_distances(*vote_windows)
        clean_pooled_windows = list(self._pooled.store.fits)
        for scenario, keys in zip(scenarios, poisoned_keys, strict=True):
            flood_factor = self._limit_pooled_flood_factor(scenario) if attack == "flood" else None
            pooled_keys = self._rows.create_row_keys(attack, scenario, flood_factor)
            yield self._build_defences(keys, pooled_keys)
        self._pooled.store.retain_windows(clean_pooled_windows)
        for store, windows in zip(stores, clean_windows, strict=True):
            store.retain_windows(windows)

    def _limit_pooled_flood_factor(self, scenario: Scenario) -> int:
        """Return the maximum number of copies of each row for the pooled model."""
        row_count = sum(
            len(self._rows.clean.get(period, ())) for period in scenario.poisoned_periods
        )
        return max(_MAX_POOLED_FLOOD_ROWS // max(row_count, 1), 1)

    def _build_defences(self, keys: RowKeys, pooled_keys: RowKeys) -> Defences:
        periods = self._rows.periods
        coverage = self._schedule.coverage
        build_vote = partial(
            build_ensemble,
            keys=keys,
            schedule=self._schedule,
            until=self._until,
            threshold=self._threshold,
        )
        return {
            POOLED: self._pooled.build_ensemble(
                pooled_keys, periods, self._pooled_span, self._until, self._threshold
            ),
            UNDEFENDED: build_baseline(self._stores[VOTE], keys, periods, coverage, self._until),
            **{name: build_vote(store) for name, store in self._stores.items()},
            PERIOD_FILTER: build_vote(self._filtered_store, filter_periods=True),
        }
