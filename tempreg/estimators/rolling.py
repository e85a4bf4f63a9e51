"""The estimator's state between calls of `partial_fit`: its heads, rows and class values."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tempreg.data.categorical import index_classes, parse_names
from tempreg.data.consensus import decide_by_group
from tempreg.data.groups import UNLISTED, split_rows_by_group
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.builder import MemoryHeadStore, Window, build_ensemble
from tempreg.ensemble.ensemble import Ensemble
from tempreg.ensemble.fitting import FitResult
from tempreg.ensemble.schedule import Schedule
from tempreg.errors import InputError
from tempreg.estimators.inputs import parse_as_pandas
from tempreg.formatting import format_list
from tempreg.heads.base import Learner
from tempreg.io.cells import format_cell
from tempreg.io.normalization import WHOLE_NUMBER, normalize_label
from tempreg.settings.dataset import DatasetSchema, PeriodUnit
from tempreg.settings.recipe import Recipe, VotingOptions
from tempreg.settings.runtime import RuntimeOptions

type PeriodRows = Mapping[Period, NDArray[np.intp]]
"""The row indices of each period, oldest first."""

_MAX_INDEX = 9_999
"""Larger numbers are spreadsheet dates or epochs."""


class RollingVote:
    """The heads that vote now or will after the lag, and the rows that future heads cover."""

    def __init__(
        self,
        recipe: Recipe,
        voting: VotingOptions,
        runtime: RuntimeOptions,
        learner: Learner | None,
    ) -> None:
        self.schedule = Schedule.from_settings(recipe, voting)
        self._voting = voting
        self._rows: dict[str, PeriodData] = {}
        self._keys: dict[Period, str] = {}
        self._store = MemoryHeadStore(self._rows.__getitem__, recipe, runtime, learner=learner)
        self._end: Period | None = None
        self._has_fitted = False

    def select_unsealed(self, end: Period, periods: PeriodRows) -> PeriodRows:
        """Return the non-empty `periods` up to `end`, except those sealed by the previous call."""
        first = self.schedule.list_periods(end)[0] if self._end is None else self._end + 1
        return {
            period: rows for period, rows in periods.items() if first <= period <= end and len(rows)
        }

    def advance(
        self,
        end: Period,
        new_periods: Mapping[Period, PeriodData],
        declared_spellings: Mapping[str, str],
    ) -> Ensemble:
        """Add the rows of `new_periods`, and return the ensemble that ends at `end`."""
        schedule = self.schedule
        store = self._store
        keys = self._keys
        keys.update({period: str(period) for period in new_periods})
        self._rows.update({keys[period]: data for period, data in new_periods.items()})
        # Heads within the lag are fitted now, so that their rows need not be kept.
        ends = schedule.list_head_periods(end)[0].through(end)
        windows = [Window.from_schedule(window_end, schedule, keys.get) for window_end in ends]
        store.fit_missing(windows)
        self._raise_if_all_fits_failed()
        ensemble = build_ensemble(
            store,
            keys.get,
            schedule,
            end,
            filter_periods=self._voting.filter_periods,
            threshold=self._voting.threshold,
            declared_spellings=declared_spellings,
        )

        store.retain_windows(windows)
        # The period filter compares each new head's rows with those of the older ones.
        retained_periods = (
            schedule.list_periods(end + 1)
            if self._voting.filter_periods
            else schedule.list_window_periods(end + 1)
        )
        for key in self._rows.keys() - set(map(keys.get, retained_periods)):
            del self._rows[key]
        self._keys = {
            period: keys[period] for period in schedule.list_periods(end) if period in keys
        }
        self._end = end
        return ensemble

    def _raise_if_all_fits_failed(self) -> None:
        """Raise the error of a custom estimator that has failed on every window."""
        fits = self._store.fits.values()
        self._has_fitted |= any(any(fit.heads) for fit in fits)
        errors = [fit.error for fit in fits if fit.error]
        if errors and not self._has_fitted:
            self._store.retain_windows([])
            raise errors[-1]
        self._store.fits = {
            window: _stringify_error(fit) for window, fit in self._store.fits.items()
        }


def infer_period_unit(time: Any, groups: NDArray[np.int32], schema: DatasetSchema) -> PeriodUnit:
    """Return the default length of a period: a month, or an index for small numbers."""
    values = pd.Series(time)
    if not pd.api.types.is_numeric_dtype(values):
        return "month"

    def is_index(rows: NDArray[np.intp]) -> bool | None:
        # Each value counts once, or a flood of rows could decide.
        distinct = values.iloc[rows].dropna().drop_duplicates()
        return bool(distinct.median() <= _MAX_INDEX) if len(distinct) else None

    group_rows = split_rows_by_group(groups)
    group_rows.pop(UNLISTED, None)
    question = "whether `time` holds period numbers"
    has_indices = decide_by_group(is_index, group_rows, schema, question, "Give `period`.")
    return "index" if has_indices else "month"


def choose_end_period(
    periods: list[Period], schema: DatasetSchema, schedule: Schedule
) -> tuple[Period, bool]:
    """Return the default end of a vote, and whether the rows' `periods` decided it.

    That is the last finished period, unless no head of that vote has rows. To move that end, an
    attacker would have to empty every window, which no certificate survives.
    """
    if schema.period == "index":
        return (periods[-1], True) if periods else (Period("index", 0), False)
    end = Period.last_finished(schema.period, schema.timezone)
    if not periods or any(schedule.lag <= end - period < schedule.length for period in periods):
        return end, False
    return max((period for period in periods if period <= end), default=periods[-1]), True


def split_periods_by_group(periods: PeriodRows, groups: NDArray[np.int32]) -> list[PeriodRows]:
    """Return the rows of each listed source group in each of `periods`."""
    parts: dict[int, dict[Period, NDArray[np.intp]]] = {}
    for period, rows in periods.items():
        for group, indices in split_rows_by_group(groups[rows]).items():
            parts.setdefault(group, {})[period] = rows[indices]
    return [group_periods for group, group_periods in parts.items() if group != UNLISTED]


def _stringify_error(fit: FitResult) -> FitResult:
    """Move `fit.error` into `reason`, since its traceback would keep the window's rows alive."""
    reason = f"{fit.reason}: {fit.error}" if fit.reason and fit.error else fit.reason
    return replace(fit, reason=reason, error=None, groups=tuple(map(_stringify_error, fit.groups)))


class ClassValues:
    """The value that an estimator returns for each normalised label.

    Its dtype is that of `y`, and the heads vote on its spelling.
    """

    def __init__(self, labels: Iterable[Any]) -> None:
        self._declared = index_classes(labels)
        self._is_closed = bool(self._declared)
        self._observed: dict[str, Any] = {}

    @property
    def by_name(self) -> dict[str, Any]:
        """Every label's value, including those of labels that no head has trained on."""
        return self._observed | self._declared

    @property
    def declared_spellings(self) -> dict[str, str]:
        """The declared values as text."""
        return {name: format_cell(value) for name, value in self._declared.items()}

    def conform_labels(self, y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return `y` in the type of the labels so far, and which rows have a usable label."""
        names = parse_names(y)
        is_usable = names.match_names(self._declared.__contains__ if self._is_closed else bool)
        is_usable &= ~names.find_long_names()
        previous_values = self.by_name
        if not previous_values or not len(y):
            return y, is_usable
        example = next(iter(previous_values.values()))
        if _get_dtype_kind(example) == _get_dtype_kind(y[0]):
            return y, is_usable
        values = [_convert_label(text, example) for text in names.spellings]
        is_usable &= np.array([value is not None for value in values])[names.codes]
        return np.array([example if value is None else value for value in values])[
            names.codes
        ], is_usable

    def add_labels(self, y: NDArray[Any], classes: Iterable[Any]) -> None:
        """Record the labels in `y`, and declare the values in `classes`."""
        if not self._is_closed:
            self._declared = index_classes(classes) | self._declared
            self._observed = index_classes(pd.unique(y)) | self._observed

    def resolve_classes(self, ensemble: Ensemble) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Return ``classes_``, and the index in it of each of the ensemble's labels."""
        values = self.by_name
        for name, spelling in zip(ensemble.labels, ensemble.spellings, strict=True):
            if name not in self._declared and isinstance(values.get(name, ""), str):
                values[name] = spelling
        predicted = [values[name] for name in ensemble.labels]
        # Both labels of a detector are text if one is, as "not 3" is.
        if ensemble.decision_threshold is not None:
            return np.unique(np.array(predicted), return_inverse=True)
        classes = np.array(sorted(values.values()))
        return classes, classes.searchsorted(predicted)


def check_label_dtype(y: NDArray[Any], groups: Iterable[PeriodRows]) -> None:
    """Raise if `y` is text only because of some periods or source groups."""
    if not isinstance(next(iter(y), None), str):
        return
    is_text = np.isnan(parse_as_pandas(pd.Series(y))[0])
    parts = [(period, is_text[rows].any()) for group in groups for period, rows in group.items()]
    numeric_periods = sorted({period for period, has_text in parts if not has_text})
    text_periods = sorted({period for period, has_text in parts if has_text})
    if numeric_periods and text_periods:
        raise InputError(
            f"All labels are numbers in {format_list(numeric_periods)}, but not in "
            f"{format_list(text_periods)}. "
            "Leave out the rows with other labels, or list the labels as `labels`."
        )


def _get_dtype_kind(value: Any) -> str:
    return str(np.asarray(value).dtype.kind)


def _convert_label(text: str, example: Any) -> Any:
    """Return a label in the type of `example`, or None if that type cannot hold it."""
    name = normalize_label(text)
    dtype_kind = _get_dtype_kind(example)
    if dtype_kind == "b":
        return {"true": True, "false": False}.get(name)
    if dtype_kind in "if" or (dtype_kind == "u" and not name.startswith("-")):
        return np.dtype(f"{dtype_kind}8").type(name) if WHOLE_NUMBER.fullmatch(name) else None
    return text if isinstance(example, str) else None
