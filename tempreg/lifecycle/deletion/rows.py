"""Searching a model's stored features and listings for rows, and removing them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tempreg.data.period import Period
from tempreg.lifecycle.ingestion.storage import RowHistory
from tempreg.progress import track_progress
from tempreg.registry.feature_store import ROW_TYPES
from tempreg.registry.mlflow.versions import Version
from tempreg.registry.model import ModelHandle
from tempreg.registry.records.row_digests import RowSet
from tempreg.registry.records.state import State, WithdrawalCause

type RowSelector = Callable[[Period | None, RowSet], NDArray[np.bool_]]
"""Marks the rows to remove from a period, or from a validation or reference set (None)."""


@dataclass(frozen=True)
class StoredMatch:
    """A stored row set that contains selected rows."""

    version: Version
    period: Period | None
    rows: RowSet
    is_selected: NDArray[np.bool_]
    source_names: tuple[str, ...]

    @property
    def selected(self) -> RowSet:
        """The rows to remove."""
        return self.rows.take(self.is_selected)

    @property
    def remaining(self) -> RowSet:
        """The rows to keep."""
        return self.rows.take(~self.is_selected)


@dataclass(frozen=True)
class RowSearch:
    """The locations of the selected rows, including row sets that `prune` has deleted."""

    stored: list[StoredMatch]
    listed: list[tuple[Period, RowSet]]
    """The selected rows of each listing that has any, current or superseded."""
    remaining: Mapping[Period, RowSet]
    """The rows that each affected period keeps."""
    pruned_digests: set[str]
    """Row sets that are no longer stored, and may have contained selected rows."""
    unlisted_digests: set[str]
    """Row sets that are no longer stored, and that format 1 did not list."""

    @property
    def digests(self) -> set[str]:
        """The digests of all row sets that contain or contained selected rows."""
        return {match.rows.digest for match in self.stored} | self.pruned_digests

    @property
    def selected(self) -> list[RowSet]:
        """The selected rows of every stored set and listing. A row may be in several."""
        return [match.selected for match in self.stored] + [rows for _, rows in self.listed]


def search_rows(model: ModelHandle, select: RowSelector) -> RowSearch:
    """Search all stored rows and all listings, including superseded ones."""
    state = model.state
    history = RowHistory(model, state)
    stored = list(search_stored_rows(model, select))
    current_digests = {seal.digest for seal in state.seals.values()}
    remaining = {
        match.period: match.remaining
        for match in stored
        if match.period is not None and match.rows.digest in current_digests
    }

    listed = []
    checked_digests = get_stored_digests(model) | {rows.digest for rows in remaining.values()}
    for name, entry in model.feature_store.read_all_sealed_rows():
        period = state.pinned.parse_period(name)
        is_selected = select(period, entry.rows)
        if not is_selected.any():
            checked_digests.add(entry.rows.digest)
        elif name in state.seals:  # An interrupted command may have listed it and sealed nothing.
            listed.append((period, entry.rows.take(is_selected)))

    pruned_digests = set()
    for period in {period for period, _ in listed}:
        seal = state.seals[str(period)]
        if seal.sealed_rows_key and seal.digest not in checked_digests:
            rows = history.read_admitted_rows(period)
            remaining[period] = rows.take(~select(period, rows))
            checked_digests.add(remaining[period].digest)
        pruned_digests |= {*seal.previous_digests, seal.digest} - checked_digests
    unlisted = (seal for seal in state.seals.values() if not seal.sealed_rows_key)
    unlisted_digests = {
        digest for seal in unlisted for digest in (*seal.previous_digests, seal.digest)
    }
    return RowSearch(stored, listed, remaining, pruned_digests, unlisted_digests - checked_digests)


def search_stored_rows(
    model: ModelHandle, select: RowSelector, row_types: Collection[str] = ROW_TYPES
) -> Iterator[StoredMatch]:
    """Yield the stored row sets of `row_types` that contain selected rows, for any encoder."""
    versions = list(model.feature_store.list_versions(row_types))
    with track_progress("Searching stored rows", len(versions)) as advance:
        for version in versions:
            data = model.feature_store.read_rows(version)
            period = data.period if version.tags["kind"] == "period" else None
            rows = RowSet.from_period_data(data)
            if (is_selected := select(period, rows)).any():
                yield StoredMatch(version, period, rows, is_selected, data.sources.names)
            advance(1)


def get_stored_digests(model: ModelHandle) -> set[str]:
    """Return the digests of the row sets whose features are stored."""
    return {version.tags["data_digest"] for version in model.feature_store.list_versions()}


def withdraw_rows(state: State, search: RowSearch, cause: WithdrawalCause) -> State:
    """Return the state that has only the remaining rows. Nothing is written."""
    state = state.reseal_periods({p: (r.digest, len(r)) for p, r in search.remaining.items()})
    for match in search.stored:
        remaining_digest = None if match.is_selected.all() else match.remaining.digest
        if match.rows.digest == state.validation:
            state = state.replace(validation=remaining_digest)
        if match.rows.digest == state.pinned.reference:
            state = state.replace(pinned=state.pinned.replace(reference=remaining_digest))
    still_revoked = [
        rows.digest
        for period, rows in search.remaining.items()
        if len(rows) and str(period) in state.revoked
    ]
    return state.withdraw_digests(search.digests, cause).withdraw_digests(still_revoked, "revoked")


def store_remaining_rows(model: ModelHandle, search: RowSearch) -> None:
    """Store the features of the row sets that `withdraw_rows` substitutes for those in use."""
    state = model.state
    in_use = {state.validation, state.pinned.reference}
    in_use |= {seal.digest for seal in state.seals.values()}
    for match in search.stored:
        # The match may be another encoder's copy, which has the same rows and other features.
        if match.rows.digest in in_use and (
            data := model.read_rows(state.pinned, match.rows.digest)
        ):
            remaining = data.take(~match.is_selected)
            model.store_rows(state.pinned, [remaining], match.version.tags["kind"])
