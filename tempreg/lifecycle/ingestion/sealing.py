"""Planning the disposition of each row of an input. Nothing is written here.

A period is in one of four states:

- *Future*: after the run's last period. Its ids are recorded as pending.
- *Unsealed*: due for the first time, or still open. The input's rows are added to it.
- *Sealed*: its rows are compared with the input's, and never change.
- *Too old*: before the model's first period. Its rows are not used.

With source groups, a period stays open for each group separately, and is sealed for the others.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from tempreg.data.dataset import Dataset
from tempreg.data.groups import Part
from tempreg.data.period import Period
from tempreg.ensemble.schedule import Schedule
from tempreg.lifecycle.ingestion import completeness
from tempreg.lifecycle.ingestion.storage import RowHistory
from tempreg.lifecycle.results import RowDifference
from tempreg.registry.records.row_digests import (
    RowLedger,
    RowSet,
    SealedRows,
    create_empty_digests,
    is_unmatched,
)
from tempreg.registry.records.state import State
from tempreg.settings.recipe import PeriodRangeOptions, Recipe, VotingOptions

RowDisposition = Literal[
    "pending", "outside", "too_old", "excluded", "went_missing", "counted_on_arrival"
]


@dataclass(frozen=True)
class RunPeriods:
    """The periods of one run. They never depend on the rows, which an attacker controls."""

    head_periods: list[Period]
    first: Period
    """The oldest period that the heads of `head_periods` cover."""
    end: Period

    @classmethod
    def from_options(
        cls,
        recipe: Recipe,
        voting: VotingOptions,
        settle_count: int,
        range_options: PeriodRangeOptions,
    ) -> Self:
        """Compute the periods from the options and the current time."""
        if range_options.until is None:
            end = Period.last_finished(recipe.period, recipe.timezone) - settle_count
        else:
            end = Period.parse(range_options.until, recipe.period)
        schedule = Schedule.from_settings(recipe, voting)
        head_periods = schedule.list_head_periods(end)
        if range_options.since is not None:
            since = Period.parse(range_options.since, recipe.period)
            head_periods = min(since, head_periods[0]).through(head_periods[-1])
        return cls(head_periods, schedule.list_window_periods(head_periods[0])[0], end)


@dataclass(frozen=True)
class PeriodPlan:
    """The planned change to one period, and the disposition of the input's rows in it."""

    dispositions: Mapping[RowDisposition, int] = field(default_factory=dict)
    """The counts of the rows that are neither added nor already sealed."""
    entry: SealedRows | None = None
    """The period's new listing entry, or None if it is unchanged."""
    late_rows: RowSet = field(default_factory=RowSet)
    """Rows that are added to the run's last period instead."""
    difference: RowDifference | None = None

    def merge_comparison(self, compared: Self) -> Self:
        """Add the dispositions and the difference of `compared`, the sealed groups' plan."""
        dispositions = Counter(self.dispositions) + Counter(compared.dispositions)
        return replace(self, dispositions=dispositions, difference=compared.difference)


@dataclass(frozen=True)
class SealingPlan:
    """The model after an ingestion. `state` still lacks the keys of `entries` and `ledger`."""

    state: State
    ledger: RowLedger
    entries: Mapping[Period, SealedRows]
    dispositions: Mapping[str, int]
    differences: Mapping[str, RowDifference]


def plan_sealing(
    history: RowHistory,
    dataset: Dataset[Recipe],
    range_options: PeriodRangeOptions,
    run_periods: RunPeriods,
) -> SealingPlan:
    """Plan the disposition of every row of `dataset`. Raise `InputError` for an invalid --until."""
    state = history.state
    row_counts = dataset.counts
    end = run_periods.end
    if not range_options.allow_partial:
        completeness.require_finished_period(state, end)
    completeness.require_populated_window(
        state,
        row_counts,
        run_periods.first,
        end,
        allow_sparse=range_options.allow_partial,
        rejected_rows=dataset.rejected_rows,
    )
    if state.until is None and not range_options.allow_partial:
        completeness.require_complete_end(state, row_counts, end, dataset.rejected_rows)

    def get_input_rows(period: Period) -> RowSet:
        return RowSet.from_period_data(dataset.get_rows_without_inputs(period))

    recipe = state.pinned.recipe
    pending = dict(history.pending_ids)
    unsealed_periods = _find_unsealed_periods(
        state, {*row_counts, *(part.period for part in pending)}, range_options, run_periods
    )
    accepts_late_rows = not state.is_sealed(end) and str(end) not in state.revoked
    plans: dict[Period, PeriodPlan] = {}
    for period in sorted(row_counts.keys() - unsealed_periods):
        if period > end and (not state.is_sealed(period) or str(period) in state.open):
            rows = history.select_open_groups(period, get_input_rows(period))
            admitted = history.select_admitted(period, rows)
            for group, ids in admitted.split_ids_by_group(recipe).items():
                part = Part(period, group)
                pending[part] = np.union1d(pending.get(part, ids), ids)
            plan = PeriodPlan({"pending": len(admitted), "excluded": len(rows) - len(admitted)})
            plans[period] = plan.merge_comparison(
                _compare_sealed_groups(history, period, get_input_rows(period), False)
            )
        elif _predates_model(state, period):
            plans[period] = PeriodPlan({"too_old": row_counts[period]})
        else:
            plans[period] = _compare_sealed_rows(
                history, period, get_input_rows(period), accepts_late_rows
            )
    for period in unsealed_periods:
        plans[period] = _compare_sealed_groups(
            history, period, get_input_rows(period), accepts_late_rows
        )
    late_rows = RowSet.join([plan.late_rows for plan in plans.values()])
    for period in unsealed_periods:
        rows = history.select_open_groups(period, get_input_rows(period))
        plan = _append_rows(history, period, rows, late_rows if period == end else RowSet())
        plans[period] = plan.merge_comparison(plans[period])

    entries = {period: plan.entry for period, plan in plans.items() if plan.entry}
    sealed_state = _reseal_periods(history, entries)
    missing_ids = {
        part: id_counts
        for period in unsealed_periods & {part.period for part in pending}
        if str(period) not in state.revoked
        for part, id_counts in completeness.count_missing_ids(
            history, period, get_input_rows(period)
        ).items()
    }
    open_parts = {}
    if state.until is not None and not range_options.allow_partial:
        due_periods = max(state.last_sealed_period + 1, run_periods.first).through(end)
        open_periods = [p for p in map(state.pinned.parse_period, state.open) if p <= end]
        checked_periods = sorted(open_periods + due_periods)
        count_group_rows = completeness.create_group_counter(
            history, sealed_state, entries, {end: late_rows}
        )
        open_parts = completeness.find_incomplete_parts(
            history, checked_periods, count_group_rows, missing_ids
        )
    arrived = np.sort(np.concatenate([history.ledger.arrived, late_rows.digests]))
    still_pending = {
        part: ids for part, ids in pending.items() if part.period not in unsealed_periods
    }
    # An entry, even an empty one, also records for which source groups a period is open.
    still_pending |= {
        part: pending.get(part, create_empty_digests())
        for part in open_parts
        if part in pending or recipe.source_groups
    }

    ledger = replace(history.replace_pending_ids(still_pending), arrived=arrived)
    if recipe.id is not None:
        tracked_periods = (
            row_counts if len(ledger.forgotten) else {part.period for part in still_pending}
        )
        ledger = ledger.add_contents(map(dataset.get_rows_without_inputs, tracked_periods))

    dispositions = sum(
        (Counter(plan.dispositions) for plan in plans.values()), Counter[RowDisposition]()
    )
    dispositions["went_missing"] = sum(
        n for p, (n, _) in missing_ids.items() if p not in open_parts
    )
    outside = [p for p in row_counts if not (run_periods.first <= p <= end or plans[p].difference)]
    dispositions["outside"] = sum(
        row_counts[p] - sum(plans[p].dispositions.values()) for p in outside
    )
    since = run_periods.first if state.since is None else state.pinned.parse_period(state.since)
    later_open = {
        p: reason for p, reason in state.open.items() if state.pinned.parse_period(p) > end
    }
    return SealingPlan(
        state=sealed_state.replace(
            since=str(min(since, run_periods.first) if range_options.since else since),
            until=state.until if state.is_sealed(end) else str(end),
            open=completeness.describe_open_periods(open_parts, recipe) | later_open,
        ),
        ledger=ledger,
        entries=entries,
        dispositions={str(disposition): count for disposition, count in dispositions.items()},
        differences={str(p): plan.difference for p, plan in plans.items() if plan.difference},
    )


def _find_unsealed_periods(
    state: State, observed: set[Period], range_options: PeriodRangeOptions, run_periods: RunPeriods
) -> set[Period]:
    """Return the periods that accept input rows. `observed` have input rows or pending ids."""
    older = {p for p in observed if _predates_model(state, p) or _predates_grouped_model(state, p)}
    backfilled = {p for p in older if range_options.since and p >= run_periods.first}
    due = {p for p in (*observed, run_periods.end) if not state.is_sealed(p)}
    open_periods = map(state.pinned.parse_period, state.open)
    return {p for p in (*due, *backfilled, *open_periods) if p <= run_periods.end}


def _predates_model(state: State, period: Period) -> bool:
    """Return True if `period` precedes the model's first, so that only --since ingests it."""
    if state.since is None or str(period) in state.seals or str(period) in state.open:
        return False
    return period < state.pinned.parse_period(state.since)


def _predates_grouped_model(state: State, period: Period) -> bool:
    """Return True if `period` precedes the first period of a model with source groups.

    It has a seal if any one source had rows in it, so the seal must not affect other sources' rows.
    """
    if not state.pinned.recipe.source_groups or state.since is None:
        return False
    seal = state.seals.get(str(period))
    return period < state.pinned.parse_period(state.since) and not (seal and seal.amended)


def _compare_sealed_groups(
    history: RowHistory, period: Period, input_rows: RowSet, accepts_late_rows: bool
) -> PeriodPlan:
    """Compare `input_rows` with the rows of the source groups for which `period` is sealed."""
    recipe = history.state.pinned.recipe
    groups = history.list_open_groups(period)
    if len(groups) == recipe.group_count:
        return PeriodPlan()
    input_rows = input_rows.take(~np.isin(input_rows.get_groups(recipe), groups))
    if str(period) in history.state.revoked:
        return PeriodPlan({"excluded": len(input_rows)})
    unchanged = history.select_open_groups(period, history.read_admitted_rows(period))
    return _compare_sealed_rows(
        history, period, RowSet.join([input_rows, unchanged]), accepts_late_rows
    )


def _append_rows(
    history: RowHistory, period: Period, input_rows: RowSet, late_rows: RowSet
) -> PeriodPlan:
    """Add `input_rows` and `late_rows` to the listed rows of the unsealed `period`."""
    entry = history.read_entry(period) or SealedRows()
    rows = history.select_admitted(period, input_rows)
    is_revoked = str(period) in history.state.revoked
    dispositions: dict[RowDisposition, int] = {
        "excluded": len(input_rows) if is_revoked else len(input_rows) - len(rows)
    }
    rows = entry.rows.upsert_rows(rows, history.state.pinned.recipe)
    rows = RowSet.join([rows, late_rows])
    return PeriodPlan(
        dispositions, None if rows.digest == entry.rows.digest else replace(entry, rows=rows)
    )


def _compare_sealed_rows(
    history: RowHistory, period: Period, input_rows: RowSet, accepts_late_rows: bool
) -> PeriodPlan:
    """Compare `input_rows` with the listed rows of the sealed `period`."""
    state = history.state
    seal = history.state.seals.get(str(period))
    if str(period) in state.revoked:
        return PeriodPlan({"excluded": len(input_rows)})
    rows = history.select_admitted(period, input_rows)
    dispositions: dict[RowDisposition, int] = {"excluded": len(input_rows) - len(rows)}
    # Format 1 stored no listing. An input that matches its digest supplies one.
    if seal and not (seal.sealed_rows_key or seal.amended):
        for candidate in (input_rows, rows):
            if seal.is_derived_from(candidate.digest):
                return PeriodPlan(dispositions, SealedRows(candidate))
    if state.get_period_digest(period) == rows.digest:
        return PeriodPlan(dispositions)
    if (entry := history.read_entry(period)) is None:
        assert seal is not None
        growth = len(rows) - seal.row_count
        net = RowDifference(new=max(growth, 0), absent=max(-growth, 0), exact=False)
        return PeriodPlan(dispositions, difference=net)

    rows = rows.take(~entry.is_dropped(rows))
    dispositions["excluded"] = len(input_rows) - len(rows)
    sealed = entry.rows
    arrived = history.ledger.arrived
    is_new = is_unmatched(rows.digests, sealed.digests, arrived)
    admitted = history.select_admitted(period, sealed)
    absent_count = int(is_unmatched(admitted.digests, rows.digests, arrived).sum())
    is_late = np.zeros_like(is_new)
    if (
        accepts_late_rows
        and state.accepts_late_rows(period)
        and not _predates_grouped_model(state, period)
    ):
        is_late = is_new & ~rows.shares_id_with(sealed, state.pinned.recipe)
    dispositions["counted_on_arrival"] = int(is_late.sum())
    new_count = int((is_new & ~is_late).sum())
    difference = (
        RowDifference(new=new_count, absent=absent_count) if new_count or absent_count else None
    )
    return PeriodPlan(dispositions, late_rows=rows.take(is_late), difference=difference)


def _reseal_periods(history: RowHistory, entries: Mapping[Period, SealedRows]) -> State:
    """Return the state in which each period of `entries` has the admitted rows of its entry."""
    rows = {
        period: history.select_admitted(period, entry.rows) for period, entry in entries.items()
    }
    state = history.state.reseal_periods({period: (r.digest, len(r)) for period, r in rows.items()})
    revoked = [r.digest for period, r in rows.items() if str(period) in state.revoked and len(r)]
    return state.withdraw_digests(revoked, "revoked")
