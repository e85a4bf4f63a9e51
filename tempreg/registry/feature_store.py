"""Encoded rows and row digests, stored once and looked up by digest. Raw text is never stored."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from tempreg.data.rows import PeriodData
from tempreg.errors import IntegrityError
from tempreg.registry.mlflow.artifacts import PendingVersion
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.records.base import (
    FORMAT_VERSION,
    Document,
    compute_digest,
    compute_file_digest,
)
from tempreg.registry.records.period_file import load_period, save_period
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.registry.records.row_digests import (
    RowLedger,
    RowSet,
    SealedRows,
    create_empty_digests,
    deserialize_sealed_rows,
    is_unmatched,
    serialize_sealed_rows,
)
from tempreg.registry.records.state import Seal, State

TRUSTED_ROW_TYPES = ("validation", "reference")
ROW_TYPES = ("period", *TRUSTED_ROW_TYPES)

_CHECKSUM_FILE = "label.json"
_ARRAYS_FILE = "arrays.safetensors"
_MAX_CACHED_BYTES = 1 << 29


class _Checksum(Document):
    key: str
    file_digest: str


@dataclass(frozen=True)
class FeatureStore:
    """The stored periods, validation and reference rows, and row ledgers of one model."""

    version_store: VersionStore

    def find_version(self, pinned: PinnedRecipe, digest: str) -> Version | None:
        """Return the version that has the rows with `digest`, encoded for `pinned`."""
        return self.version_store.find_by_key(compute_rows_key(pinned, digest))

    def list_versions(self, content_types: Collection[str] = ROW_TYPES) -> Iterator[Version]:
        """Yield every version that has one of `content_types`."""
        return (
            version
            for version in self.version_store.list_versions()
            if version.tags.get("kind") in content_types
        )

    def read_rows(self, version: Version) -> PeriodData:
        """Return the rows of `version`, after verifying its checksum and tags."""
        with self.version_store.open_files(version) as directory:
            data = load_period(_verify_checksum(directory, version))
            version.require_tags(_build_tags(data, version.tags.get("kind", "")))
        return data

    def store_rows(
        self, pinned: PinnedRecipe, rows: Iterable[PeriodData], content_type: str, run_id: str
    ) -> None:
        """Store each set of encoded `rows`. `content_type` is one of `ROW_TYPES`."""

        def prepare_version(data: PeriodData) -> PendingVersion:
            subject = data.period if content_type == "period" else f"the {content_type} set"
            description = f"Features and labels of the {len(data):,} rows of {subject}."
            tags = _build_tags(data, content_type) | {"key": compute_rows_key(pinned, data.digest)}
            return _create_pending_version(partial(save_period, data), tags, description, run_id)

        list(self.version_store.add_unique_versions(map(prepare_version, rows)))

    def read_ledger(self, key: str | None) -> RowLedger:
        """Return the ledger that is stored under `key`, or an empty one if `key` is None."""
        return RowLedger() if key is None else RowLedger.from_bytes(self._read_bytes(key))

    def store_ledger(self, ledger: RowLedger, run_id: str) -> str | None:
        """Store `ledger`, unless it is empty or already stored, and return its key."""
        if not ledger:
            return None
        description = "Digests of pending, late and erased rows."
        return self._store_bytes(ledger.to_bytes(), "memory", description, run_id)

    def read_sealed_rows(self, key: str) -> dict[str, SealedRows]:
        """Return the entries that are stored under `key`, by period."""
        return deserialize_sealed_rows(self._read_bytes(key))

    def read_all_sealed_rows(self) -> Iterator[tuple[str, SealedRows]]:
        """Yield each period with every entry that it has ever had. `prune` deletes none."""
        for version in self.list_versions(("sealed_rows",)):
            with self.version_store.open_files(version) as directory:
                entries = deserialize_sealed_rows(_verify_checksum(directory, version).read_bytes())
            yield from entries.items()

    def store_sealed_rows(self, entries: Mapping[str, SealedRows], run_id: str) -> str:
        """Store `entries`, unless they are already stored, and return their key."""
        description = f"Digests of the rows that were sealed from {min(entries)} to {max(entries)}."
        return self._store_bytes(serialize_sealed_rows(entries), "sealed_rows", description, run_id)

    def _read_bytes(self, key: str) -> bytes:
        if (version := self.version_store.find_by_key(key)) is None:
            raise IntegrityError(
                f"{self.version_store.name} has lost the version with the key {key}."
            )
        with self.version_store.open_files(version) as directory:
            return _verify_checksum(directory, version).read_bytes()

    def _store_bytes(self, content: bytes, content_type: str, description: str, run_id: str) -> str:
        key = hashlib.sha256(content).hexdigest()[:32]
        if not self.version_store.find_by_key(key):
            tags = {"key": key, "kind": content_type}
            pending_version = _create_pending_version(
                lambda path: path.write_bytes(content), tags, description, run_id
            )
            list(self.version_store.add_unique_versions([pending_version]))
        return key


class RowCache:
    """A write-through cache of a `FeatureStore`'s row sets, which evicts the oldest first."""

    def __init__(self, feature_store: FeatureStore, get_run_id: Callable[[], str]) -> None:
        self._feature_store = feature_store
        self._get_run_id = get_run_id
        self._entries: dict[tuple[str, str], PeriodData] = {}

    def read_rows(self, pinned: PinnedRecipe, digest: str) -> PeriodData | None:
        """Return the rows with `digest`, encoded for `pinned`, or None if they are not stored."""
        if data := self._entries.get((pinned.encoder_key, digest)):
            return data
        version = self._feature_store.find_version(pinned, digest)
        return self._add_entry(pinned, self._feature_store.read_rows(version)) if version else None

    def store_rows(
        self, pinned: PinnedRecipe, rows: Iterable[PeriodData], content_type: str
    ) -> None:
        """Store each set of encoded `rows`, unless it is empty or already stored."""
        new_rows = (
            self._add_entry(pinned, data)
            for data in rows
            if len(data) and not self._feature_store.find_version(pinned, data.digest)
        )
        # Getting the run's id starts the run, which must wait until the first rows pass validation.
        if first := next(new_rows, None):
            run_id = self._get_run_id()
            self._feature_store.store_rows(pinned, chain([first], new_rows), content_type, run_id)

    def _add_entry(self, pinned: PinnedRecipe, data: PeriodData) -> PeriodData:
        entries = self._entries
        entries[pinned.encoder_key, data.digest] = data
        while sum(entry.features.numbers.nbytes for entry in entries.values()) > _MAX_CACHED_BYTES:
            del entries[next(iter(entries))]
        return data


def compute_rows_key(pinned: PinnedRecipe, digest: str) -> str:
    """Return the key of the rows with `digest`, encoded for `pinned`."""
    return compute_digest(pinned.encoder_key, digest)


def mark_replaced_rows(
    feature_store: FeatureStore, state: State, period: str, entry: SealedRows | None
) -> State:
    """Return `state` with `Seal.replaced` computed for `period`, whose current rows are `entry`.

    `entry` is None if the rows are not listed. A row set that cannot be compared counts as
    replaced, unless `entry` shows that the period never lost a row.
    """
    seal = state.seals[period]
    current_rows = entry.rows if entry else _read_row_set(feature_store, seal.digest)

    erased_ids = create_empty_digests()
    with suppress(IntegrityError):  # Erased rows then count as replaced, which is the safe error.
        erased_ids = feature_store.read_ledger(state.ledger_key).forgotten

    def has_replaced_rows(digest: str) -> bool:
        previous_rows = _read_row_set(feature_store, digest)
        if previous_rows is None or current_rows is None:
            return entry is None or len(entry.dropped) > 0
        admitted = previous_rows.exclude_rows(erased_ids, state.get_excluded_sources(period))
        return bool(is_unmatched(admitted.digests, current_rows.digests).any())

    already_replaced = seal.replaced or ()
    replaced = tuple(
        digest
        for digest in seal.previous_digests
        if digest in already_replaced
        or (state.withdrawn.get(digest) != "revoked" and has_replaced_rows(digest))
    )
    return state.replace(seals={**state.seals, period: seal.replace(replaced=replaced)})


def migrate_replaced_rows(feature_store: FeatureStore, state: State) -> State:
    """Compute `Seal.replaced` for the periods that were amended before format 3."""
    for period, seal in state.seals.items():
        if seal.amended and seal.replaced is None:
            entry = _read_sealed_entry(feature_store, period, seal)
            state = mark_replaced_rows(feature_store, state, period, entry)
    return state


def _read_sealed_entry(feature_store: FeatureStore, period: str, seal: Seal) -> SealedRows | None:
    with suppress(IntegrityError):
        if seal.sealed_rows_key:
            return feature_store.read_sealed_rows(seal.sealed_rows_key)[period]
    return None


def _read_row_set(feature_store: FeatureStore, digest: str) -> RowSet | None:
    """Return a stored row set, or None if it is deleted or damaged."""
    for version in feature_store.list_versions(("period",)):
        if version.tags.get("data_digest") == digest:
            with suppress(IntegrityError):
                return RowSet.from_period_data(feature_store.read_rows(version))
    return None


def _build_tags(data: PeriodData, content_type: str) -> dict[str, object]:
    tags: dict[str, object] = {"kind": content_type, "data_digest": data.digest, "rows": len(data)}
    if content_type == "period":
        tags |= {"period_start": data.period, "period_end": data.period}
    return tags


def _create_pending_version(
    save: Callable[[Path], object], tags: Mapping[str, object], description: str, run_id: str
) -> PendingVersion:
    def write_files(directory: Path) -> None:
        save(directory / _ARRAYS_FILE)
        file_digest = compute_file_digest(directory / _ARRAYS_FILE)
        _Checksum(key=str(tags["key"]), file_digest=file_digest).write(directory / _CHECKSUM_FILE)

    return PendingVersion(write_files, {**tags, "format": FORMAT_VERSION}, description, run_id)


def _verify_checksum(directory: Path, version: Version) -> Path:
    checksum = _Checksum.read(directory / _CHECKSUM_FILE)
    path = directory / _ARRAYS_FILE
    version.require_tags({"key": checksum.key})
    if compute_file_digest(path) != checksum.file_digest:
        raise IntegrityError("Its rows do not match their digest.")
    return path
