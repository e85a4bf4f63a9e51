"""Detecting periods that probably lack rows. Sealing is permanent, so they must stay open.

Each source group is checked on its own rows only. The `require_*` functions validate --until.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tempreg.data.groups import Part, describe_group
from tempreg.data.period import Period
from tempreg.data.rejected_rows import RejectedRows
from tempreg.errors import InputError
from tempreg.lifecycle.ingestion.storage import RowHistory
from tempreg.registry.records.row_digests import RowSet, SealedRows, create_empty_digests, is_in
from tempreg.registry.records.state import State
from tempreg.settings.recipe import Recipe

# The baseline is the smallest row count of a full cycle of periods. So low traffic at night or at
# weekends is expected, and one inflated period cannot make the next look small.
_CYCLE_LENGTHS = {"hour": 168, "day": 14}
_DEFAULT_CYCLE_LENGTH = 6
_MAX_SIZE_RATIO = 3
_MIN_BASELINE_ROW_COUNT = 20

_OVERRIDE_HINT = "or pass --allow-partial to seal it as it is"

type GroupCounter = Callable[[Period], NDArray[np.intp]]
"""Counts a period's rows in each source group."""


def find_incomplete_periods(
    state: State,
    periods: Sequence[Period],
    count_rows: Callable[[Period], int],
    missing_ids: Mapping[Period, tuple[int, int]],
) -> dict[Period, str]:
    """Return the reason for each of the sorted `periods` that looks incomplete.

    `count_rows` returns any period's row count. `missing_ids` maps a period to the number of its
    pending ids that are missing, and the number of all its pending ids.
    """
    reasons = {
        period: f"earlier inputs had {pending_count:,} of its rows, and {missing_count:,} of "
        "those are missing or changed"
        for period, (missing_count, pending_count) in missing_ids.items()
        if 2 * missing_count > pending_count
    }
    if not periods:
        return reasons
    unit = periods[0].unit
    timezone = state.pinned.recipe.timezone
    checked_periods = set(periods)
    cycle_length = _CYCLE_LENGTHS.get(unit, _DEFAULT_CYCLE_LENGTH)
    baseline_counts: deque[int] = deque(maxlen=cycle_length)
    for period in (periods[0] - cycle_length - len(state.revoked) - 1).through(periods[-1]):
        if str(period) in state.revoked or not period.occurs_in(timezone):
            continue
        row_count = count_rows(period)
        has_baseline = len(baseline_counts) >= (cycle_length if unit in _CYCLE_LENGTHS else 2)
        if (
            period in checked_periods
            and has_baseline
            and _is_undersized(row_count, min(baseline_counts))
        ):
            reasons.setdefault(
                period,
                f"it has {row_count:,} rows, and each of the {len(baseline_counts)} periods "
                f"before it has at least {min(baseline_counts):,}",
            )
        # The baseline excludes incomplete periods, and those before the first row.
        if period not in reasons and (row_count or baseline_counts):
            baseline_counts.append(row_count)
    return reasons


def _is_undersized(row_count: int, baseline_count: int) -> bool:
    return (
        baseline_count >= _MIN_BASELINE_ROW_COUNT and _MAX_SIZE_RATIO * row_count < baseline_count
    )


def count_missing_ids(
    history: RowHistory, period: Period, input_rows: RowSet
) -> dict[Part, tuple[int, int]]:
    """Return (missing, total) counts of the pending ids of `period`, for each open group."""
    rows = RowSet.join([input_rows, history.read_listed_rows(period)])
    present_ids = rows.split_ids_by_group(history.state.pinned.recipe)
    id_counts = {}
    for group in history.list_open_groups(period):
        if (pending_ids := history.pending_ids.get(part := Part(period, group))) is not None:
            group_ids = present_ids.get(group, create_empty_digests())
            is_present = is_in(pending_ids, group_ids, history.ledger.forgotten)
            id_counts[part] = int(np.sum(~is_present)), len(pending_ids)
    return id_counts


def create_group_counter(
    history: RowHistory,
    sealed_state: State,
    entries: Mapping[Period, SealedRows],
    late_rows: Mapping[Period, RowSet],
) -> GroupCounter:
    """Return a row counter for `sealed_state` and its new `entries`, excluding `late_rows`."""
    recipe = sealed_state.pinned.recipe

    def count_by_group(rows: RowSet) -> NDArray[np.intp]:
        return np.bincount(rows.get_groups(recipe), minlength=recipe.group_count)

    @cache
    def count_period_rows(period: Period) -> NDArray[np.intp]:
        late_counts = count_by_group(late_rows.get(period, RowSet()))
        if recipe.source_groups:
            rows = entries[period].rows if period in entries else history.read_listed_rows(period)
            return count_by_group(history.select_admitted(period, rows)) - late_counts
        seal = sealed_state.seals.get(str(period))  # Format 1 stored only the count.
        return (seal.row_count if seal else 0) - late_counts

    return count_period_rows


def find_incomplete_parts(
    history: RowHistory,
    checked_periods: Sequence[Period],
    count_group_rows: GroupCounter,
    missing_ids: Mapping[Part, tuple[int, int]],
) -> dict[Part, str]:
    """Return the reason for each part of the sorted `checked_periods` that must stay open."""

    def count_rows(group: int, period: Period) -> int:
        return int(count_group_rows(period)[group])

    open_groups = {period: set(history.list_open_groups(period)) for period in checked_periods}
    open_parts: dict[Part, str] = {}
    for group in range(history.state.pinned.recipe.group_count):
        periods = [period for period in checked_periods if group in open_groups[period]]
        group_missing_ids = {
            part.period: n for part, n in missing_ids.items() if part.group == group
        }
        reasons = find_incomplete_periods(
            history.state, periods, partial(count_rows, group), group_missing_ids
        )
        open_parts |= {Part(period, group): reason for period, reason in reasons.items()}
    return open_parts


def describe_open_periods(parts: Mapping[Part, str], recipe: Recipe) -> dict[str, str]:
    """Return the reason of the first open source group of each period in `parts`."""
    reasons = dict[str, str]()
    group_counts = Counter(part.period for part in parts)
    for (period, group), reason in sorted(parts.items()):
        others = f" and {group_counts[period] - 1:,} more" if group_counts[period] > 1 else ""
        prefix = f"for {describe_group(group, recipe)}{others}, " if recipe.source_groups else ""
        reasons.setdefault(str(period), prefix + reason)
    return reasons


def require_finished_period(state: State, end: Period) -> None:
    """Raise `InputError` if the unsealed period `end` has not ended yet."""
    recipe = state.pinned.recipe
    if recipe.period != "index" and not state.is_sealed(end):
        finished = Period.last_finished(recipe.period, recipe.timezone)
        if end > finished:
            raise InputError(f"{end} is not over yet. Use --until {finished}, {_OVERRIDE_HINT}.")


def require_populated_window(
    state: State,
    row_counts: Mapping[Period, int],
    first: Period,
    end: Period,
    *,
    allow_sparse: bool,
    rejected_rows: RejectedRows | None = None,
) -> None:
    """Raise if `first`..`end` is empty or, on a first run, is sparse and excludes most rows.

    A later run ignores `row_counts`, or many rows outside the window could block scheduled updates.
    """
    allow_sparse = allow_sparse or state.until is not None
    input_periods = sorted(
        period
        for period, row_count in row_counts.items()
        if row_count and (first <= period or not state.is_sealed(period))
    )
    populated = sorted({*input_periods, *map(state.pinned.parse_period, state.seals)})
    cumulative_counts = [0, *accumulate(row_counts[period] for period in input_periods)]
    total_count = cumulative_counts[-1]
    window_length = end - first + 1

    def find_problem(last: Period) -> str | None:
        start = last - window_length + 1
        populated_count = bisect_right(populated, last) - bisect_left(populated, start)
        outside_count = (
            total_count
            - cumulative_counts[bisect_right(input_periods, last)]
            + cumulative_counts[bisect_left(input_periods, start)]
        )
        if not populated_count:
            return "holds no rows"
        if (
            not allow_sparse
            and 2 * populated_count < window_length
            and 2 * outside_count > total_count
        ):
            return f"is mostly empty, and leaves out {outside_count:,} of {total_count:,} rows"
        return None

    if problem := find_problem(end):
        valid_end = next((last for last in reversed(populated) if not find_problem(last)), None)
        remedy = f"Use --until {valid_end}." if valid_end else "Use a larger --size or --period."
        details = f"The rows run from {populated[0]} to {populated[-1]}. " if populated else ""
        if rejected_rows:
            details += f"{rejected_rows.summary()} "
        raise InputError(f"The window {first}..{end} {problem}. {details}{remedy}")


def require_complete_end(
    state: State,
    row_counts: Mapping[Period, int],
    end: Period,
    rejected_rows: RejectedRows | None = None,
) -> None:
    """Raise if `end` looks truncated. For a first run, which accepts gaps in older periods."""
    checked_periods = [end] if end in row_counts else []
    if reasons := find_incomplete_periods(
        state, checked_periods, lambda period: row_counts.get(period, 0), {}
    ):
        rejected = f"{rejected_rows.summary()} " if rejected_rows else ""
        raise InputError(
            f"{end} looks incomplete: {reasons[end]}. {rejected}Give all of its files, use "
            f"--until {end - 1}, {_OVERRIDE_HINT}."
        )
