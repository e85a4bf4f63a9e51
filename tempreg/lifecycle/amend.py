"""`amend`: add or replace rows of sealed periods. The user declares those rows trusted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

from tempreg.data.dataset import Dataset, read_dataset
from tempreg.data.period import Period, parse_periods
from tempreg.errors import InputError
from tempreg.formatting import format_list
from tempreg.io.reading import Data
from tempreg.lifecycle.ingestion.storage import (
    LocatedRows,
    RowHistory,
    locate_rows,
    save_row_ledger,
    store_periods,
)
from tempreg.lifecycle.results import Update
from tempreg.lifecycle.update import log_result, redeploy
from tempreg.registry.feature_store import mark_replaced_rows
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.publishing import describe_published_copies
from tempreg.registry.records.base import Record
from tempreg.registry.records.row_digests import RowLedger, RowSet, SealedRows, is_unmatched
from tempreg.registry.records.state import REPLACED, State
from tempreg.settings.base import ensure_list
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import ParseOptions
from tempreg.settings.gate import PromotionOptions
from tempreg.settings.keywords import AmendKeywords
from tempreg.settings.recipe import Recipe


class PeriodAmendment(Record):
    """The row counts of one amended period. A corrected row is both removed and added."""

    period: str
    rows_before: int
    rows_after: int
    rows_added: int
    rows_excluded: int
    """Input rows that are excluded because they were revoked, replaced, banned or erased."""

    def format_line(self, dry_run: bool) -> str:
        """Format the row counts, in the conditional if `dry_run`."""
        rows_removed = self.rows_before + self.rows_added - self.rows_after
        line = f"{self.period} already has these rows."
        if self.rows_added or rows_removed:
            verb, transition = ("Would amend", "would become") if dry_run else ("Amended", "became")
            line = (
                f"{verb} {self.period}: {self.rows_before:,} rows {transition} {self.rows_after:,} "
                f"({self.rows_added:,} added, {rows_removed:,} removed)."
            )
        if self.rows_excluded:
            line += (
                f" {self.rows_excluded:,} rows stay out, because they were replaced, revoked, "
                "banned or erased before."
            )
        return line


class Amendment(Update):
    """The result of `amend`, or its plan if `dry_run`."""

    dry_run: bool = False
    periods: tuple[PeriodAmendment, ...] = ()
    unsafe_versions: tuple[int, ...] = ()
    """The deployments trained on rows that have been removed from `periods`."""
    published: tuple[str, ...] = ()
    """The copies that `publish` made of such deployments. They are not changed."""

    def summary(self) -> str:
        """Describe the changes, the new deployment and the versions that are unsafe."""
        return "\n".join([super().summary(), *self._format_consequences()])

    def _format_consequences(self) -> Iterator[str]:
        if self.unsafe_versions:
            yield (
                f"Versions that hold removed rows {'would be' if self.dry_run else 'are'} unsafe: "
                f"{format_list(self.unsafe_versions)}. Rollback, promote and publish refuse them."
            )
        if self.published:
            yield (
                f"These published copies hold replaced rows: {', '.join(self.published)}. "
                "Publish the new champion over each of them."
            )
        if self.dry_run:
            yield "The model has not changed. To amend it, rerun without --dry-run."


@dataclass(frozen=True)
class _AmendmentPlan:
    state: State
    """The state after the amendment, without the keys of `entries` and `ledger`."""
    entries: Mapping[Period, SealedRows]
    ledger: RowLedger
    rows_to_store: list[LocatedRows]
    amendments: tuple[PeriodAmendment, ...]


@document_options("amend")
def amend(
    name: str,
    data: Data,
    periods: Any,
    *,
    replace: bool = False,
    promote: bool = True,
    dry_run: bool = False,
    **options: Unpack[AmendKeywords],
) -> Amendment:
    """Add rows to sealed periods, retrain the heads that cover them, deploy and promote.

    No certificate accounts for these rows having been written late: you declare them trusted.

    Parameters
    ----------
    name : str
        The name of the registered model.
    data : path, list of paths or DataFrame
        The rows: files, directories, globs or URLs. Rows outside `periods` are ignored.
    periods : str or list of str
        Periods and ranges, such as 2017-03..2017-05,2017-09.
    replace : bool, default False
        Drop the sealed rows that `data` does not have. Only this can refill a revoked period.
    promote : bool, default True
        Promote the new deployment. Otherwise it is only registered as the challenger.
    dry_run : bool, default False
        Only report what would change. Nothing is written.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one. ``time_format``
        and ``decimal`` apply to `data` alone.

    Examples
    --------
    >>> tempreg.amend("tickets", "late.csv", "2024-03")
    """
    validate_options("amend", options)
    promotion = PromotionOptions.from_options(options)
    period_ranges = ",".join(map(str, ensure_list(periods)))
    params = {"periods": period_ranges, "replace": replace, **options}
    with open_model(name, "amend", params) as model:
        parse_options = ParseOptions.from_options(options).get_explicit_options()
        recipe = model.state.pinned.recipe.replace(**parse_options)
        requested_periods = parse_periods(period_ranges, recipe.period)
        dataset = read_dataset(data, recipe)
        if dry_run:
            plan = _plan_amendment(model, dataset, requested_periods, replace)
        else:
            plan = _record_amendment(model, dataset, requested_periods, replace, promotion.reason)
        changes = [amendment.format_line(dry_run) for amendment in plan.amendments]
        if dataset.rejected_rows:
            changes.append(dataset.rejected_rows.summary())
        changes += dataset.notes
        seals = filter(None, (plan.state.seals.get(str(period)) for period in requested_periods))
        replaced_digests = {digest for seal in seals for digest in seal.replaced or ()}
        unsafe_versions = model.deployments.find_trained_on(replaced_digests)
        update = Update(name=name, changes=tuple(changes))
        if not dry_run:
            for version in unsafe_versions:
                model.deployments.version_store.set_tag(version, REPLACED, period_ranges)
            model.run.log_dataset(dataset)
            update = redeploy(model, promotion if promote else None, changes=changes)
        result = Amendment(
            **dict(update),
            dry_run=dry_run,
            periods=plan.amendments,
            unsafe_versions=tuple(version.number for version in unsafe_versions),
            published=describe_published_copies(model.event_log, replaced_digests),
        )
        if not dry_run:
            log_result(model, result)
        return result


@retry_on_conflict
def _record_amendment(
    model: ModelHandle,
    dataset: Dataset[Recipe],
    periods: list[Period],
    replace: bool,
    reason: str | None,
) -> _AmendmentPlan:
    plan = _plan_amendment(model, dataset, periods, replace)
    store_periods(model, plan.state.pinned, dataset, plan.rows_to_store)
    state = save_row_ledger(model, plan.state, plan.entries, plan.ledger)
    summary = " ".join(amendment.format_line(dry_run=False) for amendment in plan.amendments)
    model.append_event("amend", summary, state, reason=reason, input=dataset.digest)
    return plan


def _plan_amendment(
    model: ModelHandle, dataset: Dataset[Recipe], periods: list[Period], replace: bool
) -> _AmendmentPlan:
    """Compute the state after an amendment, or raise `InputError`. Writes nothing."""
    history = RowHistory(model, model.state)
    if not history.state.is_sealed(periods[-1]):
        raise InputError(f"{periods[-1]} is not sealed yet. 'tempreg update' ingests its rows.")
    missing_periods = [period for period in periods if period not in dataset.counts]
    if missing_periods == periods or (missing_periods and replace):
        raise InputError(
            f"The input has no rows of {missing_periods[0]}. To empty a period, revoke it."
        )
    present_periods = [period for period in periods if period in dataset.counts]
    # With source groups, one source's rows must not decide whether another's may still arrive.
    closed_periods = periods if history.state.pinned.recipe.source_groups else present_periods
    entries: dict[Period, SealedRows] = {}
    amendments = []
    for period in present_periods:
        input_rows = RowSet.from_period_data(dataset.get_rows_without_inputs(period))
        entry, amendment = _amend_period(history, period, input_rows, replace)
        entries |= {period: entry} if entry else {}
        amendments.append(amendment)

    new_seals = {period: (entry.rows.digest, len(entry.rows)) for period, entry in entries.items()}
    state = history.state.reseal_periods(new_seals, amended=True).replace(
        revoked=_omit_periods(history.state.revoked, present_periods),
        open=_omit_periods(history.state.open, closed_periods),
    )
    for period, entry in entries.items():
        state = mark_replaced_rows(model.feature_store, state, str(period), entry)
    pending = {
        part: ids for part, ids in history.pending_ids.items() if part.period not in closed_periods
    }
    state, rows_to_store = locate_rows(history, state, entries, dataset, list(entries))
    ledger = history.replace_pending_ids(pending)
    return _AmendmentPlan(state, entries, ledger, rows_to_store, tuple(amendments))


def _omit_periods(reasons: Mapping[str, str], periods: list[Period]) -> dict[str, str]:
    omitted_names = set(map(str, periods))
    return {name: reason for name, reason in reasons.items() if name not in omitted_names}


def _amend_period(
    history: RowHistory, period: Period, input_rows: RowSet, replace: bool
) -> tuple[SealedRows | None, PeriodAmendment]:
    """Return the new entry of `period`, or None if it is unchanged, and its row counts."""
    state = history.state
    seal = state.seals.get(str(period))
    if not replace and str(period) in state.revoked:
        raise InputError(f"{period} is revoked. Pass all of its cleaned rows, with --replace.")
    digest = state.get_period_digest(period)
    if not replace and digest and not history.is_stored(state.pinned, digest):
        raise InputError(f"The rows of {period} are not stored. Pass all of them, with --replace.")
    entry = history.read_entry(period) or SealedRows()
    sealed_rows = history.select_admitted(period, entry.rows)
    rows = history.select_admitted(period, input_rows)
    excluded_count = len(input_rows) - len(rows)
    # A late row that counts in the period in which it arrived must not count twice.
    rows = rows.take(is_unmatched(rows.digests, history.ledger.arrived))
    is_dropped = entry.is_dropped(rows)
    if replace and is_dropped.any():
        raise InputError(
            f"{is_dropped.sum():,} of these rows of {period} were replaced or revoked before, and "
            "cannot be added again. Remove them from --data."
        )
    rows = rows.take(~is_dropped)
    if not replace:
        rows = sealed_rows.upsert_rows(rows, state.pinned.recipe)
    if rows.digest in state.withdrawn:
        raise InputError(
            f"These are the very rows of {period} that were revoked. Pass cleaned rows."
        )
    is_unchanged = seal is not None and seal.digest == rows.digest
    is_added = is_unmatched(rows.digests, sealed_rows.digests)
    amendment = PeriodAmendment(
        period=str(period),
        rows_before=seal.row_count if seal else 0,
        rows_after=len(rows),
        rows_added=0 if is_unchanged else int(is_added.sum()),
        rows_excluded=excluded_count + int(is_dropped.sum()),
    )
    return None if is_unchanged else entry.replace_rows(rows), amendment
