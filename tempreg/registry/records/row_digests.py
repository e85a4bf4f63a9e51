"""Row-level digests, which identify known rows in later inputs.

`SealedRows` has those of a sealed period, and `RowLedger` those of pending, late and erased rows.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from tempreg.data.digests import NO_ID, digest_texts
from tempreg.data.features import Selection
from tempreg.data.groups import get_digest_groups, split_rows_by_group
from tempreg.data.rows import DIGEST, PeriodData, combine_digests
from tempreg.settings.dataset import DatasetSchema

type Digests = NDArray[np.void]

_DIGEST_PAIR = np.dtype((np.void, 2 * DIGEST.itemsize))


def create_empty_digests() -> Digests:
    """Return an empty array of digests."""
    return np.empty(0, DIGEST)


class DigestedRows(Protocol):
    """Rows that have the three digest columns of `PeriodData`."""

    @property
    def digests(self) -> Digests:
        """A digest of each whole row."""

    @property
    def ids(self) -> Digests:
        """A digest of each row's id. A row without an id has its entry of `digests`."""

    @property
    def contents(self) -> Digests:
        """A digest of each row's inputs, or zeros if it is unknown."""


@dataclass(frozen=True, eq=False)
class RowLedger:
    """Sorted digests of the rows that a model tracks although no stored period has them."""

    pending: dict[int, Digests] = field(default_factory=dict)
    """The ids seen so far in each unfinished period and source group, by `part_number`."""
    arrived: Digests = field(default_factory=create_empty_digests)
    """Late rows that were counted in the period in which they arrived."""
    forgotten: Digests = field(default_factory=create_empty_digests)
    """The ids of erased rows, which are never ingested again."""
    contents: Digests = field(default_factory=lambda: np.empty(0, _DIGEST_PAIR))
    """(id, contents) pairs of pending and forgotten rows, to find them in sets without ids."""

    def __bool__(self) -> bool:
        return bool(self.pending or len(self.arrived) or len(self.forgotten))

    def add_contents(self, row_sets: Iterable[DigestedRows]) -> Self:
        """Return a ledger with the contents of pending and forgotten rows, and of no others."""
        tracked_ids = np.sort(np.concatenate([self.forgotten, *self.pending.values()]))
        if not len(tracked_ids):
            return replace(self, contents=self.contents[:0])
        pairs = [self.contents[is_in(self._split_contents()[0], tracked_ids)]]
        for rows in row_sets:
            is_tracked = is_in(rows.ids, tracked_ids) & (rows.contents != NO_ID)
            pairs.append(pair_digests(rows.ids[is_tracked], rows.contents[is_tracked]))
        return replace(self, contents=np.unique(np.concatenate(pairs)))

    def get_erased_contents(self) -> Digests:
        """Return the known contents of the forgotten rows."""
        ids, contents = self._split_contents()
        return contents[is_in(ids, self.forgotten)]

    def find_ids_without_contents(self) -> Digests:
        """Return the forgotten ids whose rows' contents are unknown."""
        return self.forgotten[~is_in(self.forgotten, self._split_contents()[0])]

    def find_erased(self, rows: DigestedRows) -> NDArray[np.bool_]:
        """Mark the erased rows of a validation or reference set: by id, or else by contents."""
        has_no_id: NDArray[np.bool_] = rows.ids == rows.digests
        has_erased_contents = is_in(rows.contents, self.get_erased_contents())
        return is_in(rows.ids, self.forgotten) | (has_no_id & has_erased_contents)

    def to_bytes(self) -> bytes:
        """Serialize the ledger as safetensors."""
        arrays = {str(ordinal): ids for ordinal, ids in self.pending.items()}
        arrays |= {"arrived": self.arrived, "forgotten": self.forgotten}
        if len(self.contents):
            arrays["contents"] = self.contents
        return save({name: array.view(np.uint8) for name, array in arrays.items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Deserialize the result of `to_bytes`."""
        arrays = {name: array.view(DIGEST) for name, array in load(content).items()}
        arrived = arrays.pop("arrived")
        forgotten = arrays.pop("forgotten")
        contents = arrays.pop("contents", create_empty_digests()).view(_DIGEST_PAIR)
        pending = {int(ordinal): ids for ordinal, ids in arrays.items()}
        return cls(pending, arrived, forgotten, contents)

    def _split_contents(self) -> tuple[Digests, Digests]:
        digests = self.contents.view(DIGEST)
        return digests[::2], digests[1::2]


def pair_digests(first: Digests, second: Digests) -> Digests:
    """Concatenate two columns of digests, row by row, into one column of sortable keys."""
    return np.stack([first, second], axis=1).view(_DIGEST_PAIR).ravel()


def is_in(digests: Digests, *others: Digests) -> NDArray[np.bool_]:
    """Return a mask of the `digests` that occur in any of `others`."""
    return _count_occurrences(digests, others) > 0


def is_unmatched(digests: Digests, *others: Digests) -> NDArray[np.bool_]:
    """Return a mask of the multiset difference of the sorted `digests` and `others`."""
    previous_duplicate_counts = np.arange(len(digests)) - digests.searchsorted(digests)
    is_remaining: NDArray[np.bool_] = previous_duplicate_counts >= _count_occurrences(
        digests, others
    )
    return is_remaining


def _count_occurrences(digests: Digests, others: tuple[Digests, ...]) -> NDArray[np.intp]:
    sorted_others = np.sort(np.concatenate(others), kind="stable")
    return sorted_others.searchsorted(digests, "right") - sorted_others.searchsorted(
        digests, "left"
    )


@dataclass(frozen=True, eq=False)
class RowSet:
    """A multiset of rows in the canonical order, represented by digests."""

    digests: Digests = field(default_factory=create_empty_digests)
    ids: Digests = field(default_factory=create_empty_digests)
    sources: Digests = field(default_factory=create_empty_digests)
    """With `ids`, these let an erasure or a ban apply to rows that are not stored."""
    contents: Digests = field(default_factory=create_empty_digests)
    """These find an erased row in a set without ids. Zeros before format 3."""

    @classmethod
    def from_period_data(cls, data: PeriodData) -> Self:
        """Return the digests of the rows of `data`."""
        sources = digest_texts(data.sources.names)
        if len(sources) == 1:  # Broadcasting allocates nothing in the usual case.
            return cls(data.digests, data.ids, np.broadcast_to(sources, len(data)), data.contents)
        return cls(data.digests, data.ids, sources[data.sources.codes], data.contents)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Merge rows into the canonical order."""
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        columns = zip(
            *((part.digests, part.ids, part.sources, part.contents) for part in parts), strict=True
        )
        joined = cls(*map(np.concatenate, columns))
        return joined.take(joined.digests.argsort(kind="stable"))

    def __len__(self) -> int:
        return len(self.digests)

    @cached_property
    def digest(self) -> str:
        """The same as `PeriodData.digest` of these rows."""
        return combine_digests(self.digests)

    def take(self, rows: Selection) -> Self:
        """Return the selected `rows`."""
        return type(self)(
            self.digests[rows], self.ids[rows], self.sources[rows], self.contents[rows]
        )

    def exclude_rows(self, ids: Digests, sources: Collection[str]) -> Self:
        """Return the rows whose id is not in `ids` and whose source is not in `sources`."""
        if not (len(ids) or sources):
            return self
        return self.take(~(is_in(self.ids, ids) | is_in(self.sources, digest_texts(sources))))

    def get_groups(self, schema: DatasetSchema) -> NDArray[np.int32]:
        """Return each row's source group."""
        if not schema.source_groups:
            return np.zeros(len(self), np.int32)
        return get_digest_groups(self.sources, schema)

    def split_ids_by_group(self, schema: DatasetSchema) -> dict[int, Digests]:
        """Return the ids of each source group that has rows."""
        return {
            group: self.ids[indices]
            for group, indices in split_rows_by_group(self.get_groups(schema)).items()
        }

    def shares_id_with(self, other: Self, schema: DatasetSchema) -> NDArray[np.bool_]:
        """Return a mask of the rows whose id is in `other`. With groups, ids are per source."""
        if schema.id is None:
            return np.zeros(len(self), np.bool_)
        if not schema.source_groups:
            return is_in(self.ids, other.ids)
        return is_in(pair_digests(self.ids, self.sources), pair_digests(other.ids, other.sources))

    def upsert_rows(self, input_rows: Self, schema: DatasetSchema) -> Self:
        """Add the `input_rows` that are new. With ids, each replaces the row with its id."""
        if schema.id is None:
            return self.join(
                [self.take(is_unmatched(self.digests, input_rows.digests)), input_rows]
            )
        return self.join([self.take(~self.shares_id_with(input_rows, schema)), input_rows])


@dataclass(frozen=True, eq=False)
class SealedRows:
    """The row-level digests of one sealed period."""

    rows: RowSet = field(default_factory=RowSet)
    """Its rows, including any that have since been banned or erased."""
    dropped: Digests = field(default_factory=create_empty_digests)
    """The digests of its rows that were replaced, which are never ingested again."""

    def is_dropped(self, input_rows: RowSet) -> NDArray[np.bool_]:
        """Return a mask of the `input_rows` that would restore a dropped row."""
        return is_in(input_rows.digests, self.dropped) & is_unmatched(
            input_rows.digests, self.rows.digests
        )

    def replace_rows(self, rows: RowSet) -> Self:
        """Return an entry with `rows`, in which the removed rows count as dropped."""
        removed_digests = self.rows.digests[is_unmatched(self.rows.digests, rows.digests)]
        return type(self)(rows, np.union1d(self.dropped, removed_digests))


def serialize_sealed_rows(entries: Mapping[str, SealedRows]) -> bytes:
    """Serialize `entries`, keyed by period, as safetensors. Redundant columns are omitted."""
    arrays = {}
    for period, entry in entries.items():
        rows = entry.rows
        arrays[f"{period}/digests"] = rows.digests
        if rows.ids.tobytes() != rows.digests.tobytes():
            arrays[f"{period}/ids"] = rows.ids
            arrays[f"{period}/contents"] = rows.contents
        if rows.sources.tobytes().strip(b"\0"):
            arrays[f"{period}/sources"] = rows.sources
        if len(entry.dropped):
            arrays[f"{period}/dropped"] = entry.dropped
    return save(
        {name: np.ascontiguousarray(array).view(np.uint8) for name, array in arrays.items()}
    )


def deserialize_sealed_rows(content: bytes) -> dict[str, SealedRows]:
    """Deserialize the result of `serialize_sealed_rows`."""
    periods: dict[str, dict[str, Digests]] = {}
    for name, array in load(content).items():
        period, _, column = name.partition("/")
        periods.setdefault(period, {})[column] = array.view(DIGEST)
    return {period: _create_entry(**columns) for period, columns in periods.items()}


def _create_entry(
    digests: Digests,
    ids: Digests | None = None,
    sources: Digests | None = None,
    contents: Digests | None = None,
    dropped: Digests | None = None,
) -> SealedRows:
    zeros = np.broadcast_to(np.zeros(1, DIGEST), len(digests))
    rows = RowSet(
        digests,
        digests if ids is None else ids,
        zeros if sources is None else sources,
        zeros if contents is None else contents,
    )
    return SealedRows(rows, create_empty_digests() if dropped is None else dropped)
