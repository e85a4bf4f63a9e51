"""Reading the row listings of a model, and storing new listings, features and trusted sets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tempreg.data.dataset import Dataset, read_labelled
from tempreg.data.groups import Part, compute_part_number
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.encoders import encode_period
from tempreg.encoders.encoder import encode_periods
from tempreg.errors import InputError
from tempreg.io.reading import Data
from tempreg.progress import track_progress
from tempreg.registry.model import ModelHandle
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.registry.records.row_digests import (
    Digests,
    RowLedger,
    RowSet,
    SealedRows,
    is_in,
    is_unmatched,
)
from tempreg.registry.records.state import State
from tempreg.settings.recipe import Recipe


@dataclass
class RowHistory:
    """Read-only access to the rows of `state`, which itself has only their digests."""

    model: ModelHandle
    state: State
    _listings: dict[str, dict[str, SealedRows]] = field(default_factory=dict)

    @cached_property
    def ledger(self) -> RowLedger:
        """The pending, late and erased rows."""
        return self.model.feature_store.read_ledger(self.state.ledger_key)

    @cached_property
    def pending_ids(self) -> Mapping[Part, Digests]:
        """The ids that earlier inputs had in each unsealed part."""
        recipe = self.state.pinned.recipe
        parts = {}
        for number, ids in self.ledger.pending.items():
            ordinal, group = divmod(number, recipe.group_count)
            parts[Part(Period(recipe.period, ordinal), group)] = ids
        return parts

    def replace_pending_ids(self, pending: Mapping[Part, Digests]) -> RowLedger:
        """Return the ledger with its pending ids replaced by `pending`."""
        recipe = self.state.pinned.recipe
        numbered = {
            compute_part_number(p.ordinal, g, recipe): ids for (p, g), ids in pending.items()
        }
        return replace(self.ledger, pending=numbered)

    def list_open_groups(self, period: Period) -> list[int]:
        """Return the source groups for which `period` is open: all of them until it is due."""
        recipe = self.state.pinned.recipe
        groups = range(recipe.group_count)
        if recipe.source_groups and str(period) in self.state.open:
            return [group for group in groups if (period, group) in self.pending_ids]
        return list(groups)

    def select_open_groups(self, period: Period, rows: RowSet) -> RowSet:
        """Return the `rows` of the source groups for which `period` is open."""
        recipe = self.state.pinned.recipe
        groups = self.list_open_groups(period)
        if len(groups) == recipe.group_count:
            return rows
        return rows.take(np.isin(rows.get_groups(recipe), groups))

    def read_listed_rows(self, period: Period) -> RowSet:
        """Return the rows of the listing entry of `period`, or no rows if it has no entry."""
        return (self.read_entry(period) or SealedRows()).rows

    def read_admitted_rows(self, period: Period) -> RowSet:
        """Return the listed rows of `period` that `select_admitted` keeps."""
        return self.select_admitted(period, self.read_listed_rows(period))

    def select_admitted(self, period: Period, rows: RowSet) -> RowSet:
        """Return the `rows` that are not erased, and whose source is not excluded in `period`."""
        return rows.exclude_rows(self.ledger.forgotten, self.state.get_excluded_sources(period))

    def is_stored(self, pinned: PinnedRecipe, digest: str) -> bool:
        """Return True if the rows with `digest` have stored features for `pinned`."""
        return self.model.feature_store.find_version(pinned, digest) is not None

    def read_entry(self, period: Period) -> SealedRows | None:
        """Return the listing entry of `period`, or None if format 1 stored only its digest."""
        seal = self.state.seals.get(str(period))
        if seal is None:
            return SealedRows()
        if (key := seal.sealed_rows_key) is not None:
            if key not in self._listings:
                self._listings[key] = self.model.feature_store.read_sealed_rows(key)
            return self._listings[key][str(period)]
        entry = SealedRows()
        for digest in (*seal.previous_digests, seal.digest):
            if data := self.model.read_rows(self.state.pinned, digest):
                entry = entry.replace_rows(RowSet.from_period_data(data))
        if not seal.row_count:
            return entry.replace_rows(RowSet())
        return entry if entry.rows.digest == seal.digest else None


@dataclass(frozen=True, eq=False)
class LocatedRows:
    """The location of one sealed period's rows: in the input, or already stored."""

    period: Period
    rows: RowSet
    input_indices: NDArray[np.intp] | None = None
    """Their indices in the input, or None if they are exactly its rows of `period`."""
    stored: PeriodData | None = None
    """The remaining rows, which were stored before the period grew."""

    def get_input_rows(self, dataset: Dataset[Recipe]) -> PeriodData:
        """Return those of the rows that are in `dataset`, not yet encoded."""
        if self.input_indices is None:
            return dataset[self.period]
        return dataset.take(self.input_indices, self.period)


def locate_rows(
    history: RowHistory,
    state: State,
    entries: Mapping[Period, SealedRows],
    dataset: Dataset[Recipe] | None,
    periods: Sequence[Period],
) -> tuple[State, list[LocatedRows]]:
    """Locate the sealed rows of the `periods` without stored features, or raise `InputError`.

    `entries` are the periods that have changed since `history`. The returned state reflects the
    bans and erasures that occurred while a period was not stored. Nothing is written.
    """
    history.model.feature_store.version_store.prefetch_versions(len(periods))
    located = []
    for period in periods:
        digest = state.get_period_digest(period)
        if digest is None or history.is_stored(state.pinned, digest):
            continue
        if dataset is None:
            raise InputError(
                f"The rows from {period} on are not stored in a form that this recipe can use, and "
                "raw text is never stored. Give --data with the files that hold them."
            )
        input_rows = RowSet.from_period_data(dataset.get_rows_without_inputs(period))
        entry = (
            entries.get(period)
            or history.read_entry(period)
            or _list_input_rows(history, period, input_rows)
        )
        rows = history.select_admitted(period, entry.rows)
        state = state.reseal_periods({period: (rows.digest, len(rows))})
        # Another source group's rows must not decide whether a group's are re-encoded.
        keeps_stored = state.pinned.recipe.source_groups and history.state.get_period_digest(period)
        if rows.digest == input_rows.digest and not keeps_stored:
            located.append(LocatedRows(period, rows))
        elif len(rows):
            located.append(_locate_period_rows(history, state.pinned, dataset, period, rows))
    return state, located


def store_periods(
    model: ModelHandle,
    pinned: PinnedRecipe,
    dataset: Dataset[Recipe],
    periods: Sequence[LocatedRows],
) -> tuple[str, ...]:
    """Encode and store `periods` one by one, so that an interrupted run keeps its progress.

    Returns the encoder's notes for the summary.
    """
    encoder = model.get_encoder(pinned)

    def encode_and_merge(advance: Callable[[int], None]) -> Iterator[PeriodData]:
        encoded = encode_periods((p.get_input_rows(dataset) for p in periods), encoder)
        for located, data in zip(periods, encoded, strict=True):
            yield PeriodData.join([part for part in (located.stored, data) if part])
            advance(len(located.rows))

    with track_progress("Storing periods", sum(len(p.rows) for p in periods)) as advance:
        model.store_rows(pinned, encode_and_merge(advance), "period")
    if not pinned.recipe.text:
        return ()
    return encoder.describe_unknown_tokens(p.get_input_rows(dataset) for p in reversed(periods))


def save_row_ledger(
    model: ModelHandle, state: State, entries: Mapping[Period, SealedRows], ledger: RowLedger
) -> State:
    """Store `entries` and `ledger`, and return `state` with their keys."""
    seals = dict(state.seals)
    if entries_by_name := {str(period): entry for period, entry in entries.items()}:
        key = model.feature_store.store_sealed_rows(entries_by_name, model.run.id)
        seals |= {period: seals[period].replace(sealed_rows_key=key) for period in entries_by_name}
    ledger_key = model.feature_store.store_ledger(ledger, model.run.id)
    return state.replace(seals=seals, ledger_key=ledger_key)


def _locate_period_rows(
    history: RowHistory,
    pinned: PinnedRecipe,
    dataset: Dataset[Recipe],
    period: Period,
    rows: RowSet,
) -> LocatedRows:
    """Locate `rows` in the stored features of `period`, and the remainder in `dataset`."""
    previous_digest = history.state.get_period_digest(period)
    stored = history.model.read_rows(pinned, previous_digest) if previous_digest else None
    missing_digests = rows.digests
    if stored:
        stored = stored.take(~is_unmatched(stored.digests, missing_digests))
        missing_digests = missing_digests[is_unmatched(missing_digests, stored.digests)]
    indices = dataset.find_rows(missing_digests)
    if missing_count := int(np.sum(indices < 0)):
        raise _create_missing_rows_error(period, f"lacks {missing_count:,} of", len(rows))
    return LocatedRows(period, rows, indices, stored)


def _list_input_rows(history: RowHistory, period: Period, input_rows: RowSet) -> SealedRows:
    """Return `input_rows` as the entry of `period` if they match the digest from format 1."""
    seal = history.state.seals[str(period)]
    candidates = (input_rows, history.select_admitted(period, input_rows))
    if not any(seal.is_derived_from(rows.digest) for rows in candidates):
        raise _create_missing_rows_error(period, "does not have exactly", seal.row_count)
    return SealedRows(input_rows)


def _create_missing_rows_error(period: Period, predicate: str, row_count: int) -> InputError:
    return InputError(
        f"The input {predicate} the {row_count:,} rows that were sealed for {period}, and the "
        "vote needs them. Give the files that had them, use a smaller --size, or vouch for other "
        "rows with 'tempreg amend --replace'."
    )


def read_trusted_rows(
    model: ModelHandle, data: Data | None, recipe: Recipe, dataset: Dataset[Recipe] | None = None
) -> PeriodData | None:
    """Read validation or reference rows without the erased ones. Return None if none remains.

    `dataset` has the command's training rows. It supplies the contents of erased rows for which
    the ledger has only an id.
    """
    if data is None:
        return None
    rows = read_labelled(data, recipe)
    if not model.exists:
        return rows
    ledger = model.feature_store.read_ledger(model.state.ledger_key)
    if dataset is not None and len(ledger.forgotten):
        ledger = ledger.add_contents(map(dataset.get_rows_without_inputs, dataset.counts))
    is_erased = ledger.find_erased(rows)
    pinned = model.state.pinned
    if (
        is_erased.any()
        and pinned.reference
        and (stored := model.read_rows(pinned, pinned.reference))
    ):
        # Every head depends on the reference set, so only `forget` may shrink it, never an input.
        is_erased &= ~is_in(rows.digests, stored.digests)
    if is_erased.all():
        return None
    return rows.take(~is_erased) if is_erased.any() else rows


def store_trusted_rows(
    model: ModelHandle, pinned: PinnedRecipe, rows: PeriodData | None, row_type: str
) -> None:
    """Encode and store validation or reference rows, unless they are already stored."""
    if rows is not None and not model.feature_store.find_version(pinned, rows.digest):
        model.store_rows(pinned, [encode_period(rows, model.get_encoder(pinned))], row_type)
