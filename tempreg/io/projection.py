"""Resolution of each requested column to its location, for every format.

A location comes from the options, the partition directories and the header. No row takes part. A
row that has another value for the column elsewhere is rejected, since either could be forged.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.errors import InputError
from tempreg.io.cells import (
    convert_cells,
    factorize,
    fill_cells,
    format_cells,
    is_nested,
    to_plain_array,
)
from tempreg.io.chunk import Chunk, DecodeError, ReadOptions
from tempreg.io.columns import (
    create_missing_column_error,
    deduplicate_names,
    find_column_indices,
    normalize_name,
)
from tempreg.io.limits import MAX_EXPANSION
from tempreg.io.nested import (
    NoValue,
    list_sibling_paths,
    merge_values,
    parse_json_cell,
    read_path,
    split_items,
    split_path,
    unwrap_label,
)
from tempreg.io.normalization import normalize_label
from tempreg.io.serialization import to_json_values

type Cells = pa.Array | list[Any]
"""A column of a typed table, or the values of one key of JSON records."""

_NUMBER = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
_DATE = re.compile(r"[0-9]{4}(-[0-9]{2}){0,2}")


class _Location(NamedTuple):
    column_index: int
    steps: list[str]


def list_required_names(header: Iterable[str], options: ReadOptions) -> list[str]:
    """Return the names that `header` must have: each column or its path's root, or a partition."""
    header_names = set(map(normalize_name, header))
    partition_names = set(map(normalize_name, options.partitions))
    return [
        next((root for root, _ in split_path(name) if normalize_name(root) in header_names), name)
        for name in options.columns
        if normalize_name(name) not in partition_names
    ]


class Projection:
    """The mapping from one table's columns to the requested ones.

    Each batch must have the columns `names`, which are at `indices` in the header. For records
    without a header, `is_schemaless` is set and the header has every root of every path.
    """

    def __init__(
        self, header: Sequence[str], options: ReadOptions, file: str, *, is_schemaless: bool = False
    ) -> None:
        self._header = header
        self._options = options
        self._file = file
        self._is_schemaless = is_schemaless
        self._partition_keys = {normalize_name(key): key for key in options.partitions}
        header_names = set(map(normalize_name, header))
        roots = [root for column in options.columns for root, _ in split_path(column)]
        roots = [root for root in roots if normalize_name(root) in header_names]
        roots = [*list_required_names(header, options), *roots]
        indices = dict(zip(roots, find_column_indices(header, roots, file), strict=True))
        self._locations: dict[str, list[_Location]] = {}
        for column in options.columns:
            paths = [(root, steps) for root, steps in split_path(column) if root in indices]
            # A header that was inferred from records has a column for any key that one invents.
            paths = paths if is_schemaless or column in options.role_columns else paths[:1]
            self._locations[column] = [_Location(indices[root], steps) for root, steps in paths]
        self._item_list = self._find_item_list()
        self._copy_names = deduplicate_names(header) if options.reads_all_columns else []
        used = {location.column_index for group in self._locations.values() for location in group}
        self.indices = list(range(len(header))) if options.reads_all_columns else sorted(used)
        self.names = [header[index] for index in self.indices]

    def _find_item_list(self) -> _Location | None:
        """Return the path that the label and the source share, whose list items become rows."""
        label = self._locations.get(self._options.label or "")
        source = self._locations.get(self._options.source or "")
        if (
            self._options.reads_all_columns
            or self._options.has_legacy_rules
            or not (label and source)
        ):
            return None
        index, label_steps = label[-1]
        if index != source[-1].column_index or not (label_steps and source[-1].steps):
            return None
        pairs = zip(label_steps[:-1], source[-1].steps[:-1], strict=False)
        steps = [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        selects_one_item = any(
            location.column_index == index and step.isdecimal()
            for group in self._locations.values()
            for location in group
            for step in location.steps[: len(steps) + 1]
        )
        return None if selects_one_item else _Location(index, steps)

    def find_index(self, column: str) -> int | None:
        """Return the header index of a requested column, if it is only a top-level column."""
        match self._locations.get(column):
            case [(index, [])]:
                return index
        return None

    def project_batches(self, batches: Iterable[pa.RecordBatch], line: int = 1) -> Iterator[Chunk]:
        """Convert consecutive batches, whose first row has the number `line`."""
        for batch in batches:
            yield from self.project_batch(line, batch)
            line += len(batch)

    def project_batch(
        self,
        first_line: int,
        batch: pa.RecordBatch,
        unreadable: Mapping[str, NDArray[np.bool_]] | None = None,
        originals: Mapping[str, pa.Array] | None = None,
    ) -> Iterator[Chunk]:
        """Convert a batch. `unreadable` marks undecodable cells; see also `Chunk.originals`."""
        lines = np.arange(first_line, first_line + len(batch))
        chunk = self.project_cells(dict(zip(self.indices, batch.columns, strict=True)), lines)
        for name, is_unreadable in (unreadable or {}).items():
            for column, locations in self._locations.items():
                if any(self._header[index] == name for index, _ in locations):
                    is_rejected = is_unreadable[chunk.lines - first_line]
                    chunk.reject_rows(is_rejected, DecodeError.UNREADABLE_VALUE, column)
        if originals and self._options.reads_all_columns:
            chunk = replace(chunk, originals=originals)
        return chunk.split()

    def project_cells(
        self,
        cells: Mapping[int, Cells],
        lines: NDArray[np.int64],
        errors: NDArray[np.uint8] | None = None,
    ) -> Chunk:
        """Convert the cells of each header index. `errors` has each row's `DecodeError` so far."""
        options = self._options
        rows, cells = self._split_rows(cells, len(lines))
        errors = np.zeros(len(lines), np.uint8) if errors is None else errors
        columns = {name: cells[index] for index, name in enumerate(self._copy_names)}
        chunk = Chunk(self._file, columns, lines[rows], errors[rows])
        roots: dict[int, Cells] = {}
        derived = []
        partition_time = None
        for column, locations in self._locations.items():
            values = self._read_column(column, cells, roots, chunk)
            decoded = (
                values if column in options.copied_columns else chunk.decode_column(column, values)
            )
            if column == options.label:
                decoded = _unwrap_labels(decoded)
            values = values if options.reads_all_columns else decoded
            if key := self._partition_keys.get(normalize_name(column)):
                values = self._apply_partition(column, decoded, options.partitions[key], chunk)
                chunk.missing_columns.pop(column, None)
                if column == options.time and locations:
                    partition_time = options.partitions[key]
            if options.reads_all_columns and locations and not locations[0].steps:
                columns[self._copy_names[locations[0].column_index]] = values
            elif options.reads_all_columns and key:
                columns[key] = values
            else:
                columns[column] = values
                derived += [column] if options.reads_all_columns else []
        return replace(chunk, derived=tuple(derived), partition_time=partition_time)

    def _split_rows(
        self, cells: Mapping[int, Cells], row_count: int
    ) -> tuple[NDArray[np.intp], Mapping[int, Cells]]:
        """Repeat each row for each of its list items. Return the rows' indices and their cells."""
        rows = np.arange(row_count)
        if self._item_list is None or self._item_list.column_index not in cells:
            return rows, cells
        list_index, steps = self._item_list
        parent, _ = _enter_structs(cells[list_index], steps)
        if isinstance(parent, pa.StructArray):
            return rows, cells
        groups = [split_items(root, steps) for root in _load_values(cells[list_index])]
        groups = [
            group if len(group) <= MAX_EXPANSION else [NoValue.UNREADABLE] for group in groups
        ]
        rows = rows.repeat(list(map(len, groups)))
        repeated = {
            index: [column[row] for row in rows.tolist()]
            if isinstance(column, list)
            else to_plain_array(column).take(rows)
            for index, column in cells.items()
            if index != list_index
        }
        return rows, repeated | {list_index: [item for group in groups for item in group]}

    def _read_column(
        self, column: str, cells: Mapping[int, Cells], roots: dict[int, Cells], chunk: Chunk
    ) -> pa.Array:
        """Return a column's cells in the file. `roots` caches the parsed roots of paths."""
        is_role = column in self._options.role_columns
        is_joined = not is_role or (
            self._options.has_legacy_rules and column != self._options.label
        )
        locations = self._locations[column]
        candidates = []
        sibling_paths: list[str] = []
        for index, steps in (location for location in locations if location.column_index in cells):
            if steps and index not in roots:
                roots[index] = _load_root(cells[index], chunk, column)
            values, steps_left = _enter_structs(roots[index] if steps else cells[index], steps)
            if not isinstance(values, list):
                is_scalar = not (pa.types.is_nested(values.type) or _is_json(values))
                if len(locations) == 1 and (not steps or (is_scalar and not steps_left)):
                    return values
                values = _load_values(values)
            if steps:
                parents = values
                values = [read_path(parent, steps_left, is_joined) for parent in parents]
                if all(value is NoValue.MISSING for value in values):
                    prefix = column.rsplit(".", len(steps_left))[0]
                    sibling_paths += list_sibling_paths(parents, prefix, steps_left)
            candidates.append(values)
        if not candidates:
            chunk.missing_columns[column] = []
            return pa.nulls(len(chunk), pa.large_string())
        # A null that an exporter writes for a role is a value. In a table it means no key.
        values = _merge_candidates(candidates, keeps_nulls=is_role and self._is_schemaless)
        if all(value is NoValue.MISSING for value in values):
            chunk.missing_columns[column] = sibling_paths
        if NoValue in set(map(type, values)):
            for reason in (NoValue.AMBIGUOUS, NoValue.UNREADABLE):
                chunk.reject_rows([value is reason for value in values], reason.value, column)
            values = [None if isinstance(value, NoValue) else value for value in values]
        return convert_cells(values)

    def _apply_partition(
        self, column: str, cells: pa.Array, value: str | None, chunk: Chunk
    ) -> pa.Array:
        """Keep the cells that agree with the partition's `value`, and give the others `value`."""
        if column == self._options.time and value is not None:
            return fill_cells(cells, cells.is_null().to_numpy(zero_copy_only=False), value)
        texts, codes = factorize(cells)
        expected = normalize_label(value or "")
        names = list(map(normalize_label, texts))
        is_consistent = np.array([_is_consistent(name, expected) for name in names], np.bool_)
        chunk.reject_rows(~is_consistent[codes], DecodeError.PARTITION_MISMATCH, column)
        is_kept = is_consistent & np.array(list(map(bool, names)), np.bool_)
        if column == self._options.source and self._options.has_source_groups:
            is_kept &= np.array([name == expected for name in names], np.bool_)
        return fill_cells(cells, ~is_kept[codes], value)


def _merge_candidates(candidates: list[list[Any]], *, keeps_nulls: bool) -> list[Any]:
    """Return each row's value, given its values under each spelling of a column."""
    if len(candidates) == 1:
        return candidates[0]
    rows = zip(*candidates, strict=True)
    return [merge_values(v for v in row if keeps_nulls or v is not None) for row in rows]


def _is_consistent(cell: str, partition: str) -> bool:
    """Return whether `cell` is empty, equal to `partition`, or a time within its date."""
    if _NUMBER.fullmatch(cell) and _NUMBER.fullmatch(partition):
        return Decimal(cell) == Decimal(partition)
    is_within_date = _DATE.fullmatch(partition) and _DATE.match(cell) and cell.startswith(partition)
    return cell in ("", partition) or bool(is_within_date)


def _is_json(column: pa.Array) -> bool:
    return isinstance(column.type, pa.JsonType)


def _enter_structs(cells: Cells, steps: list[str]) -> tuple[Cells, list[str]]:
    """Follow `steps` through struct fields, which keep their types. Return the remaining steps."""
    while steps and isinstance(cells, pa.StructArray) and steps[0] in cells.type.names:
        cells = to_plain_array(cells.flatten()[cells.type.names.index(steps[0])])
        steps = steps[1:]
    return cells, steps


def _load_root(cells: Cells, chunk: Chunk, column: str) -> Cells:
    """Parse the JSON text in the root of a path, unless the root is a struct."""
    if not isinstance(cells, list):
        cells = chunk.decode_column(column, cells)
        if isinstance(cells, pa.StructArray):
            return cells
        # `to_json_values` would drop repeated keys.
        cells = format_cells(cells) if _is_json(cells) else _load_values(cells)
    return [parse_json_cell(cell) if cell != "" else None for cell in cells]


def _load_values(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    try:
        return to_json_values(cells)
    except UnicodeDecodeError:
        if len(cells) == 1:
            return [NoValue.UNREADABLE]
        return [_load_values(cells.take([row]))[0] for row in range(len(cells))]


def _unwrap_labels(column: pa.Array) -> pa.Array:
    if not (is_list := is_nested(column)).any():
        return column
    cells = zip(is_list, to_json_values(column), format_cells(column), strict=True)
    return convert_cells([unwrap_label(value) if nested else text for nested, value, text in cells])


def check_columns(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks`, then raise if the whole input lacks a column. One file may omit a key."""
    errors: dict[str, InputError | None] | None = None
    has_record = False
    file = None
    for chunk in chunks:
        if len(chunk):
            file = file or chunk.file
            has_record |= bool((chunk.errors != DecodeError.NOT_JSON).any())
            errors = {
                column: (errors or {}).get(column)
                or (create_missing_column_error([names], [column], chunk.file) if names else None)
                for column, names in chunk.missing_columns.items()
                if errors is None or column in errors
            }
        yield chunk
    if file and not has_record:
        raise InputError(
            f"No line of {file} is a JSON object. Write one on each line, ending in a line feed, "
            "or give a list of objects the suffix .json."
        )
    for error in filter(None, (errors or {}).values()):
        raise error
