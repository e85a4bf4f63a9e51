"""Writing a table to any destination: completely or not at all, and safe for spreadsheets."""

import gzip
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet, types
from pydantic_core import to_json

from tempreg.errors import InputError
from tempreg.io.cells import JSON, is_bytes, is_numeric, to_plain_array
from tempreg.io.chunk import find_invalid_utf8
from tempreg.io.columns import deduplicate_names
from tempreg.io.serialization import to_json_values, to_text_array
from tempreg.io.storage.delta import append_to_delta
from tempreg.io.writers.destinations import DELTA_SUFFIX, Destination, resolve_destination
from tempreg.io.writers.workbook import write_workbook

_FORMULA = r"^(?:[\t\r]|\s*[-+=@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}])"
_SIGNED_NUMBER = r"^\s*[-+][0-9.,]*(?:[0-9][eE][-+]?[0-9]+)?\s*$"

_encode_json = partial(to_json, inf_nan_mode="strings", fallback=str)


@contextmanager
def open_table_writer(
    output: str | os.PathLike[str] | Destination, *inputs: object
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends rows, which reach `output` if the block raises no exception.

    The tables may differ: `output` gets all their columns, and a column whose types disagree
    becomes text or JSON. `inputs` are as in `resolve_destination`.
    """
    destination = resolve_destination(output, inputs=inputs)
    with destination.create_temporary_file() as file:
        spool = _Spool(file)
        yield spool.append
        if destination.database:
            from tempreg.io.writers.sql import append_to_database  # SQLAlchemy is slow to import.

            schema = spool.get_schema()
            destination.warnings.extend(
                append_to_database(destination.database, schema, spool.read_typed(schema))
            )
        elif destination.suffix == DELTA_SUFFIX:
            schema = spool.get_schema()
            append_to_delta(destination.name, schema, partial(spool.read_typed, schema))
        else:
            _write_file(destination, spool)


@dataclass
class _ColumnStatistics:
    """The types and ranges of one column over all tables."""

    declared_type: pa.DataType
    value_types: set[pa.DataType] = field(default_factory=set)
    fits_float: bool = True
    has_invalid_utf8: bool = False

    def update(self, column: pa.Array) -> None:
        if types.is_union(column.type):
            for index in range(column.type.num_fields):
                self.update(column.field(index))
        elif column.null_count < len(column):
            self.value_types.add(column.type)
            if column.type == pa.int64():
                self.fits_float &= all(abs(n) <= 2**53 for n in pc.min_max(column).as_py().values())
            if is_bytes(cells := to_plain_array(column)):
                self.has_invalid_utf8 |= bool(find_invalid_utf8(cells).any())

    def get_common_type(self, keep_dictionary: bool) -> pa.DataType:
        """Return one type that holds every value exactly."""
        candidates = self.value_types or {
            pa.large_string() if types.is_union(self.declared_type) else self.declared_type
        }
        if len(candidates) > 1 or not keep_dictionary:
            candidates = {t.value_type if types.is_dictionary(t) else t for t in candidates}
        if len(candidates) == 1:
            return next(iter(candidates))
        if candidates == {pa.int64(), pa.float64()} and self.fits_float:
            return pa.float64()
        if all(map(types.is_decimal, candidates)):
            scale = max(t.scale for t in candidates)
            if (precision := scale + max(t.precision - t.scale for t in candidates)) <= 38:
                return pa.decimal128(precision, scale)
        return (
            JSON
            if JSON in candidates or any(map(types.is_nested, candidates))
            else pa.large_string()
        )


class _Spool:
    """The tables of one output, kept on disk until their common schema is known."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._table_count = 0
        self.columns: dict[str, _ColumnStatistics] = {}

    def append(self, table: pa.Table) -> None:
        columns = [
            to_plain_array(c) if types.is_run_end_encoded(c.type) else c for c in table.columns
        ]
        table = pa.table(columns, names=deduplicate_names(table.column_names))
        with pa.ipc.new_stream(self._file, table.schema) as stream:
            stream.write_table(table)
        self._table_count += 1
        for name, column in zip(table.column_names, table.columns, strict=True):
            statistics = self.columns.setdefault(name, _ColumnStatistics(column.type))
            for array in column.chunks:
                statistics.update(array)

    def get_schema(self, keep_dictionary: bool = False) -> pa.Schema:
        return pa.schema({n: c.get_common_type(keep_dictionary) for n, c in self.columns.items()})

    def _read_tables(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        return (pa.ipc.open_stream(self._file).read_all() for _ in range(self._table_count))

    def read_typed(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield each table with the columns and types of `schema`."""
        for table in self._read_tables():
            columns = dict(zip(table.column_names, table.columns, strict=True))
            nulls = pa.nulls(len(table))
            yield pa.table(
                [_widen_column(columns.get(f.name, nulls), f.type) for f in schema], schema=schema
            )

    def read_untyped(self, fill_missing: bool = True) -> Iterator[dict[str, pa.Array]]:
        """Yield each table's columns. Bytes become text if the whole column is UTF-8."""
        for table in self._read_tables():
            columns = dict.fromkeys(
                self.columns if fill_missing else (), pa.nulls(len(table), pa.string())
            )
            for name in table.column_names:
                columns[name] = to_plain_array(table[name])
                if is_bytes(columns[name]) and not self.columns[name].has_invalid_utf8:
                    columns[name] = columns[name].cast(pa.large_binary()).view(pa.large_string())
            yield columns


def _parse_float(text: str) -> float | str:
    """Parse a number in a JSON cell. One that a float would round stays text, as decimals do."""
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else text


def _widen_column(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == data_type:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), data_type)
    if data_type == JSON:
        return pa.array(
            [None if v is None else _encode_json(v) for v in to_json_values(column, _parse_float)],
            JSON,
        )
    if data_type == pa.large_string():
        return to_text_array(column)
    return (
        pa.array(column.to_pylist(), data_type)
        if types.is_union(column.type)
        else column.cast(data_type)
    )


def _write_file(destination: Destination, spool: _Spool) -> None:
    is_compressed = destination.name.lower().endswith(".gz")
    compress: Any = partial(gzip.open, mode="wb", compresslevel=3) if is_compressed else nullcontext
    with destination.open() as file, compress(file) as sink:
        try:
            _WRITERS[destination.suffix](sink, spool)
        except (ValueError, ArithmeticError, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"Cannot write {destination.name}, since its format cannot hold one of the values: "
                f"{str(error)[:200]}. Choose another format; Parquet holds the most."
            ) from None


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Put an apostrophe before each text that a spreadsheet would run as a formula."""
    if is_numeric(column):
        return column
    text = to_text_array(column)
    is_formula = pc.match_substring_regex(text, _FORMULA)
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _SIGNED_NUMBER))
    return pc.if_else(is_formula, pc.binary_replace_slice(text, 0, 0, "'"), text)


def _write_delimited(separator: str, sink: IO[bytes], spool: _Spool) -> None:
    names = _escape_formulas(pa.array(list(spool.columns), pa.string())).to_pylist()
    for index, columns in enumerate(spool.read_untyped()):
        table = pa.table(list(map(_escape_formulas, columns.values())), names=names)
        csv.write_csv(table, sink, csv.WriteOptions(include_header=index == 0, delimiter=separator))


def _write_typed(open_writer: Any, sink: IO[bytes], spool: _Spool) -> None:
    # An Arrow file has one dictionary for a column, and those of the tables may differ.
    schema = spool.get_schema(keep_dictionary=open_writer is parquet.ParquetWriter)
    with open_writer(sink, schema) as writer:
        for table in spool.read_typed(schema):
            writer.write_table(table)


def _write_workbook(sink: IO[bytes], spool: _Spool) -> None:
    write_workbook(sink, list(spool.columns), (list(c.values()) for c in spool.read_untyped()))


def _encode_records(spool: _Spool) -> Iterator[bytes]:
    for columns in spool.read_untyped(fill_missing=False):
        # A column's NaN is a missing value. Infinity, which JSON also lacks, becomes text.
        arrays = (
            pc.if_else(pc.is_nan(c), None, c) if c.type in (pa.float32(), pa.float64()) else c
            for c in columns.values()
        )
        for row in zip(*(to_json_values(array, _parse_float) for array in arrays), strict=True):
            yield _encode_json(dict(zip(columns, row, strict=True)))


def _write_json_lines(sink: IO[bytes], spool: _Spool) -> None:
    sink.writelines(record + b"\n" for record in _encode_records(spool))


def _write_json(sink: IO[bytes], spool: _Spool) -> None:
    records = enumerate(_encode_records(spool))
    sink.write(b"[")
    sink.writelines((b",\n" if index else b"\n") + record for index, record in records)
    sink.write(b"\n]\n")


_WRITERS: dict[str, Callable[[IO[bytes], _Spool], None]] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".parquet": partial(_write_typed, parquet.ParquetWriter),
    ".arrow": partial(_write_typed, pa.ipc.new_file),
    ".feather": partial(_write_typed, pa.ipc.new_file),
    ".xlsx": _write_workbook,
    ".jsonl": _write_json_lines,
    ".json": _write_json,
}
