"""Reading from and appending to Delta tables."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import date
from typing import Any

import pyarrow as pa
from pyarrow import types

from tempreg.errors import InputError
from tempreg.io.chunk import Chunk, Origin, ReadOptions
from tempreg.io.projection import Projection
from tempreg.io.storage.casting import cast_table, get_type_family
from tempreg.io.storage.files import DataFile
from tempreg.io.storage.filesystem import get_storage_options
from tempreg.io.storage.urls import format_cause, translate_import_error

_WIDER_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def read_delta(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream the latest version of a table. Its rows have no fixed order."""
    with translate_import_error(f"The Delta table {file.name}"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    try:
        table = DeltaTable(file.name, storage_options=get_storage_options(file.name))
        schema = pa.schema(table.schema().to_arrow())
        projection = Projection(schema.names, options, file.name)
        predicate = None
        cutoff = options.row_filter
        index = projection.find_index(cutoff.column) if cutoff else None
        if cutoff and index is not None:
            predicate = _build_predicate(
                schema.names[index], cutoff.get_lower_bound(schema.types[index])
            )
        batches = pa.RecordBatchReader.from_stream(table.scan(projection.names, predicate))
        for chunk in projection.project_batches(b.select(projection.names) for b in batches):
            yield replace(chunk, origin=Origin("delta_table", str(table.version())))
    except DeltaError as error:
        raise OSError(error) from None  # It is reported like any other damaged file.


def _build_predicate(column: str, lower_bound: date | int | None) -> str | None:
    name = '"{}"'.format(column.replace('"', '""'))
    value = f"'{lower_bound.isoformat()}'" if isinstance(lower_bound, date) else lower_bound
    return None if lower_bound is None else f"{name} >= {value} OR {name} IS NULL"


def append_to_delta(
    location: str, schema: pa.Schema, read_tables: Callable[[], Iterable[pa.Table]]
) -> None:
    """Append tables of `schema` in one commit. A missing Delta table is created."""
    from deltalake import DeltaTable, write_deltalake

    options = get_storage_options(location)
    column_types = {field.name: _get_delta_type(field.type) or pa.string() for field in schema}
    try:
        table: str | DeltaTable = location
        if DeltaTable.is_deltatable(location, options):
            table = DeltaTable(location, storage_options=options)
            column_types = {f.name: f.type for f in pa.schema(table.schema().to_arrow())}
        # All rows are checked first, since a failed write would leave data files behind.
        schemas = [cast_table(rows, column_types).schema for rows in read_tables()]
        batches = (b for rows in read_tables() for b in cast_table(rows, column_types).to_batches())
        reader = pa.RecordBatchReader.from_batches(schemas[0], batches)
        write_deltalake(table, reader, mode="append", storage_options=options)
    except Exception as error:  # Some of the driver's errors have no class of their own.
        raise InputError(
            f"Cannot add the rows to the Delta table {location}: {format_cause(error)}. It is "
            "unchanged. Give a table with matching columns, or a new one."
        ) from None


def _get_delta_type(data_type: pa.DataType) -> pa.DataType | None:
    """Return the type that Delta stores `data_type` as, or None if it must become text."""
    if types.is_timestamp(data_type):
        return pa.timestamp("us", data_type.tz and "UTC")
    if types.is_decimal(data_type) and 0 <= data_type.scale <= data_type.precision <= 38:
        return pa.decimal128(data_type.precision, data_type.scale)
    family = get_type_family(data_type)
    if types.is_nested(data_type) and family != "uncastable":
        fields = [data_type.field(index) for index in range(data_type.num_fields)]
        children: list[Any] = [_get_delta_type(field.type) for field in fields]
        if not children or None in children:
            return None
        if types.is_map(data_type):
            return pa.map_(*(field.type for field in children[0]))
        is_struct = types.is_struct(data_type)
        return (
            pa.struct(zip(data_type.names, children, strict=True))
            if is_struct
            else pa.list_(children[0])
        )
    if family in ("text", "binary"):
        return pa.string() if family == "text" else pa.binary()
    is_supported = family in ("number", "bool", "datetime") and not types.is_decimal(data_type)
    return _WIDER_TYPES.get(data_type, data_type) if is_supported else None
