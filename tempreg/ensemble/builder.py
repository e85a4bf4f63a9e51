"""Building an ensemble: fitting and caching each window's head, and assembling the heads.

`update`, `backtest`, `attack`, the demo and the estimator all call `build_ensemble`, so the results
of a backtest or an attack hold for production.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.ensemble import Detector, Ensemble, Slot
from tempreg.ensemble.fitting import NO_ROWS, FitResult, fit_heads
from tempreg.ensemble.label_votes import choose_negative_label, is_integer_label
from tempreg.ensemble.schedule import Schedule
from tempreg.heads.base import Learner
from tempreg.progress import track_progress
from tempreg.settings.filter import FilterOptions
from tempreg.settings.recipe import DEFAULT_THRESHOLD, Recipe
from tempreg.settings.runtime import RuntimeOptions

type RowKeys = Callable[[Period], str | None]
"""Returns the key of a period's rows, or None if it has none. A key identifies the content."""


type Distances = NDArray[np.float64]
"""Shape (2, windows, windows): the distances, then the thresholds below which two are near."""


class Window(NamedTuple):
    """Identifies a head by its last period and the keys of its training rows."""

    end: Period
    inputs: tuple[str, ...]

    @classmethod
    def from_schedule(cls, end: Period, schedule: Schedule, keys: RowKeys) -> Self:
        """Return the window that ends at `end`."""
        return cls(end, tuple(filter(None, map(keys, schedule.list_window_periods(end)))))


class DistanceCache[K: Hashable]:
    """Distances between windows. Caching is sound: each depends only on its two windows' rows."""

    def __init__(self, options: FilterOptions, runtime: RuntimeOptions) -> None:
        self._options = options
        self._runtime = runtime
        self._indices: dict[K, int] = {}
        self._distances: Distances = np.empty((2, 0, 0))

    def add(self, windows: Sequence[K], distances: Distances) -> None:
        """Cache the `distances` between `windows` that were computed elsewhere."""
        pairs = self._index_pairs(windows)
        self._distances[pairs] = distances

    def measure_pairs(
        self, votes: Sequence[Sequence[K]], load_rows: Callable[[K], Sequence[PeriodData]]
    ) -> None:
        """Compute the uncached distances between the windows within each of `votes`."""
        self._index_pairs([window for vote in votes for window in vote])
        is_requested = np.zeros(self._distances.shape[1:], np.bool_)
        for vote in votes:
            is_requested[self._index_pairs(vote)[1:]] = True
        is_requested &= np.isnan(self._distances[0])
        windows = [window for window, index in self._indices.items() if is_requested[index].any()]
        if not windows:
            return

        from tempreg.discrepancy.pairwise.comparison import (
            compute_window_distances,
            subsample_window,
        )

        pairs = self._index_pairs(windows)
        is_requested = is_requested[pairs[1:]]
        # Subsampling each window on loading keeps only one full window in memory at a time.
        samples = [subsample_window(PeriodData.join(load_rows(window))) for window in windows]
        placeholders = np.where(is_requested, np.nan, np.inf)
        measured = compute_window_distances(samples, self._options, self._runtime, placeholders)
        self._distances[pairs] = np.where(is_requested, measured, self._distances[pairs])

    def get_distances(self, windows: Sequence[K]) -> Distances:
        """Return the cached distances between `windows`. An unmeasured pair gets +inf."""
        pairs = self._index_pairs(windows)
        distances = self._distances[pairs]
        distances = np.where(np.isnan(distances), np.array([np.inf, 0])[:, None, None], distances)
        np.fill_diagonal(distances[0], 0)
        return np.ascontiguousarray(distances)

    def retain(self, windows: Collection[K]) -> None:
        """Evict all entries except those of `windows`."""
        retained = [window for window in dict.fromkeys(windows) if window in self._indices]
        self._distances = self._distances[self._index_pairs(retained)]
        self._indices = {window: index for index, window in enumerate(retained)}

    def _index_pairs(
        self, windows: Sequence[K]
    ) -> tuple[slice, NDArray[np.intp], NDArray[np.intp]]:
        """Grow the matrix for any new `windows`, and return an index that selects their pairs."""
        for window in windows:
            self._indices.setdefault(window, len(self._indices))
        indices = np.array([self._indices[window] for window in windows], np.intp)
        if new_count := len(self._indices) - self._distances.shape[1]:
            padding = [(0, 0), (0, new_count), (0, new_count)]
            self._distances = np.pad(self._distances, padding, constant_values=np.nan)
        return slice(None), indices[:, None], indices


class HeadStore(ABC):
    """The heads of one recipe, and the distances between their windows."""

    def __init__(
        self, recipe: Recipe, runtime: RuntimeOptions, learner: Learner | None = None
    ) -> None:
        self.recipe = recipe
        self.runtime = runtime
        self._learner = learner
        self.distance_cache = DistanceCache[Window](recipe, runtime)

    @abstractmethod
    def load_rows(self, key: str) -> PeriodData:
        """Return the encoded rows for `key`."""

    @abstractmethod
    def load_reference(self) -> PeriodData | None:
        """Return the trusted rows by which sources are weighted, if there are any."""

    @abstractmethod
    def has_fit(self, window: Window) -> bool:
        """Return whether `window` has been fitted."""

    @abstractmethod
    def load_fit(self, window: Window) -> FitResult:
        """Return the saved result for `window`."""

    @abstractmethod
    def save_fits(self, fits: Iterable[tuple[Window, FitResult]]) -> None:
        """Save each of `fits` as soon as it is yielded."""

    def get_fit(self, window: Window) -> FitResult:
        """Return the result for `window`, which must have been passed to `fit_missing`."""
        return self.load_fit(window) if window.inputs else NO_ROWS

    def fit_missing(self, windows: Iterable[Window], runtime: RuntimeOptions | None = None) -> None:
        """Fit and save those of `windows` that have no result yet, oldest first."""
        missing = [
            window for window in sorted(set(windows)) if window.inputs and not self.has_fit(window)
        ]

        def generate_fits(advance: Callable[[int], None]) -> Iterator[tuple[Window, FitResult]]:
            for pair in zip(missing, self.fit_windows(missing, runtime), strict=True):
                yield pair
                advance(1)

        if missing:
            with track_progress("Fitting heads", len(missing)) as advance:
                self.save_fits(generate_fits(advance))

    def fit_windows(
        self, windows: Sequence[Window], runtime: RuntimeOptions | None = None
    ) -> Iterable[FitResult]:
        """Fit each window from its rows, whether or not it has been fitted before."""
        rows = (list(map(self.load_rows, window.inputs)) for window in windows)
        return fit_heads(
            rows, self.recipe, runtime or self.runtime, self.load_reference(), self._learner
        )

    def measure_distances(self, *votes: Sequence[Window]) -> None:
        """Compute the distances within several `votes` in one batch, which is faster."""
        # Source groups have no head of a whole window, and so are never compared.
        fitted_windows = [
            [window for window in vote if self.get_fit(window).head] for vote in votes
        ]
        self.distance_cache.measure_pairs(
            fitted_windows, lambda window: list(map(self.load_rows, window.inputs))
        )

    def get_distances(self, windows: Sequence[Window]) -> Distances:
        """Return the distances between `windows`. Those of an abstaining window are +inf."""
        self.measure_distances(windows)
        return self.distance_cache.get_distances(windows)


class MemoryHeadStore(HeadStore):
    """An in-memory store. `load_rows` returns the rows for a key."""

    def __init__(
        self,
        load_rows: Callable[[str], PeriodData],
        recipe: Recipe,
        runtime: RuntimeOptions,
        reference: PeriodData | None = None,
        learner: Learner | None = None,
    ) -> None:
        super().__init__(recipe, runtime, learner)
        self._load_rows = load_rows
        self._reference = reference
        self.fits: dict[Window, FitResult] = {}

    def load_rows(self, key: str) -> PeriodData:
        """Return the encoded rows for `key`."""
        return self._load_rows(key)

    def load_reference(self) -> PeriodData | None:
        """Return the `reference` that was passed to the constructor."""
        return self._reference

    def has_fit(self, window: Window) -> bool:
        """Return whether `window` has been fitted."""
        return window in self.fits

    def load_fit(self, window: Window) -> FitResult:
        """Return the saved result for `window`."""
        return self.fits[window]

    def save_fits(self, fits: Iterable[tuple[Window, FitResult]]) -> None:
        """Save the result for each window."""
        self.fits.update(fits)

    def retain_windows(self, windows: Collection[Window]) -> None:
        """Evict all heads and distances except those of `windows`."""
        self.fits = {window: self.fits[window] for window in windows if window in self.fits}
        self.distance_cache.retain(windows)

    def without_source_filter(self) -> MemoryHeadStore:
        """Return a store for the same rows whose heads ignore sources, or `self` if they do."""
        if self.recipe.source is None and self._reference is None:
            return self
        recipe = self.recipe.replace(source=None, source_groups=None)
        return MemoryHeadStore(self._load_rows, recipe, self.runtime, None, self._learner)


def list_voting_windows(schedule: Schedule, until: Period, keys: RowKeys) -> list[Window]:
    """Return the windows of the ensemble that ends at `until`, oldest first."""
    return [Window.from_schedule(end, schedule, keys) for end in schedule.list_head_periods(until)]


def build_ensemble(
    store: HeadStore,
    keys: RowKeys,
    schedule: Schedule,
    until: Period,
    *,
    filter_periods: bool = False,
    threshold: float = DEFAULT_THRESHOLD,
    label_renames: Mapping[str, str | None] | None = None,
    declared_spellings: Mapping[str, str] | None = None,
) -> Ensemble:
    """Return the ensemble that ends at `until`, fitting the heads that `store` lacks.

    `keys` gives each period's row key. With `filter_periods`, only the heads whose windows are near
    most others vote. The other keywords are fields of `Detector`.
    """
    windows = list_voting_windows(schedule, until, keys)
    store.fit_missing(windows)
    distances = store.get_distances(windows) if filter_periods else None
    slots = [store.get_fit(window).to_slot(window.end) for window in windows]
    ensemble = assemble_ensemble(slots, store.recipe, schedule, threshold, distances)
    return replace(
        ensemble,
        label_renames=label_renames or {},
        declared_spellings=declared_spellings or {},
        runtime=store.runtime,
    )


def assemble_ensemble(
    slots: Sequence[Slot],
    recipe: Recipe,
    schedule: Schedule,
    threshold: float,
    distances: Distances | None,
) -> Ensemble:
    """Return the ensemble of `slots`, fitted or loaded. `distances` enables the period filter."""
    coverage, _, lag = schedule
    pair_distances, thresholds = (None, None) if distances is None else distances
    group_count = recipe.group_count if recipe.source_groups else None
    integer_labels = recipe.integer_labels
    if integer_labels is None and recipe.labels:
        integer_labels = all(map(is_integer_label, recipe.labels))
    arguments: dict[str, Any] = {
        "distances": pair_distances,
        "thresholds": thresholds,
        "group_count": group_count,
        "declared_integer_labels": integer_labels,
    }
    if recipe.positive is None:
        return Ensemble(slots, coverage, lag, recipe.labels, **arguments)
    negative = recipe.negative or choose_negative_label(recipe.labels, recipe.positive)
    return Detector(
        slots,
        coverage,
        lag,
        (negative, recipe.positive),
        threshold=threshold,
        is_negative_declared=bool(recipe.negative or recipe.labels),
        **arguments,
    )
