"""The options that every reader takes, and the chunks that it returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from enum import IntEnum
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from tempreg.io.cells import apply_by_type, is_bytes, is_text, to_plain_array
from tempreg.settings.dataset import DecodingOptions

CHUNK_ROWS = 32_768


class DecodeError(IntEnum):
    """Why a format cannot decode a row. These codes are also those of `RowError`."""

    NONE = 0
    RAGGED = 1
    NOT_JSON = 2
    NOT_UTF8 = 3
    PARTITION_MISMATCH = 4
    AMBIGUOUS_KEY = 5
    UNREADABLE_VALUE = 6

    def where(self, is_affected: ArrayLike) -> NDArray[np.uint8]:
        """Return this code for each row with `is_affected`, and `NONE` for the others."""
        return np.asarray(is_affected, np.uint8) * np.uint8(self)


class RowFilter(Protocol):
    """A lower bound on one column, with which a reader can skip rows."""

    @property
    def column(self) -> str:
        """The column that the bound applies to."""

    @property
    def note(self) -> str:
        """The sentence that reports the skipped rows."""

    def is_older(self, cells: pa.Array, /) -> NDArray[np.bool_]:
        """Return True for each of `cells` that is below the bound."""

    def get_lower_bound(self, data_type: pa.DataType, /) -> date | int | None:
        """Return a value below which every cell of `data_type` is skipped, or None."""


@dataclass(frozen=True)
class ReadOptions:
    """The columns to read. `label`, `time`, `source` and `id` name those that have a role."""

    columns: Sequence[str]
    reads_all_columns: bool
    """Whether to return all columns under the file's names, instead of only `columns`."""
    decoding: DecodingOptions = field(default_factory=DecodingOptions)
    copied_columns: Sequence[str] = ()
    """Those of `columns` that are only copied to an output, and may hold any bytes."""
    label: str | None = None
    query: str | None = None
    row_filter: RowFilter | None = None
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    """The keys and values of the current file's partition directories."""
    time: str | None = None
    """The caller must compare this column with `Chunk.partition_time`."""
    source: str | None = None
    id: str | None = None
    has_source_groups: bool = True
    """Whether a partition must give one source name, even where its rows write 7 for 07."""
    has_legacy_rules: bool = False
    """Whether a list in the source's, time's or id's path is joined, as in formats 1 and 2."""

    @property
    def role_columns(self) -> set[str]:
        """The columns that must have exactly one value in a row."""
        return set(filter(None, (self.label, self.time, self.source, self.id)))


class Origin(NamedTuple):
    """The lineage of a file or a table."""

    source_type: str
    version: str
    """A Delta table's version, an object's modification time, or the time of a query."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive rows of one file."""

    file: str
    columns: dict[str, pa.Array]
    lines: NDArray[np.int64]
    """The line on which each row starts, or its number in a format without lines."""
    errors: NDArray[np.uint8]
    """Each row's `DecodeError`."""
    notes: tuple[str, ...] = ()
    """Sentences for the summary. They quote no cell, and may repeat in other chunks."""
    derived: tuple[str, ...] = ()
    """The columns that were extracted from nested ones. A copy of the rows omits them."""
    origin: Origin | None = None
    error_columns: dict[int, str] = field(default_factory=dict)
    """The column that caused a row's `DecodeError`, by the row's line, if one column did."""
    partition_time: str | None = None
    """The value of the time column's partition, if the rows may have times of their own."""
    originals: Mapping[str, pa.Array] = field(default_factory=dict)
    """Exact cells to copy to an output, for the `columns` whose conversion is lossy."""
    missing_columns: dict[str, list[str]] = field(default_factory=dict)
    """Each requested key or path that no row has, with the names that they have instead."""

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, is_kept: NDArray[np.bool_]) -> Self:
        """Return the rows with `is_kept`."""
        return self if is_kept.all() else self._select_rows(np.flatnonzero(is_kept))

    def split(self) -> Iterator[Self]:
        """Yield chunks of at most `CHUNK_ROWS` rows, and at least one chunk."""
        for start in range(0, max(len(self), 1), CHUNK_ROWS):
            chunk = self._select_rows(slice(start, start + CHUNK_ROWS))
            yield replace(chunk, notes=()) if start else chunk

    def _select_rows(self, rows: slice | NDArray[np.intp]) -> Self:
        def select_cells(columns: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
            return {
                name: column[rows] if isinstance(rows, slice) else column.take(rows)
                for name, column in columns.items()
            }

        return replace(
            self,
            columns=select_cells(self.columns),
            originals=select_cells(self.originals),
            lines=self.lines[rows],
            errors=self.errors[rows],
        )

    def reject_rows(self, is_rejected: ArrayLike, error: DecodeError, column: str) -> None:
        """Record `error` in `column` for the rows with `is_rejected` and no earlier error."""
        rows = np.flatnonzero(np.logical_and(is_rejected, self.errors == DecodeError.NONE))
        self.errors[rows] = error
        self.error_columns.update(dict.fromkeys(self.lines[rows].tolist(), column))

    def decode_column(self, name: str, column: pa.Array) -> pa.Array:
        """Return `column` with its bytes as text, and reject the rows that are not UTF-8."""
        column = to_plain_array(column)
        if has_invalid := (is_invalid := find_invalid_utf8(column)).any():
            self.reject_rows(is_invalid, DecodeError.NOT_UTF8, name)
        if not (is_text(column) or is_bytes(column)):
            return column
        binary = column.cast(pa.large_binary())
        if not has_invalid:
            return binary.view(pa.large_string())
        cells = binary.fill_null(b"").to_pylist()
        return pa.array([cell.decode(errors="replace") for cell in cells], pa.large_string())


def find_invalid_utf8(column: pa.Array) -> NDArray[np.bool_]:
    """Return True for each cell whose bytes are not UTF-8."""

    def check_cells(part: pa.Array) -> tuple[NDArray[np.bool_]]:
        if is_text(part) or is_bytes(part):
            binary = part.cast(pa.large_binary())
            try:
                binary.cast(pa.large_string())
            except pa.ArrowInvalid:
                cells = binary.fill_null(b"").to_pylist()
                return (
                    np.array([cell.decode(errors="ignore").encode() != cell for cell in cells]),
                )
        return (np.zeros(len(part), np.bool_),)

    return apply_by_type(to_plain_array(column), check_cells)[0]
