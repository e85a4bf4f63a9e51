"""Tables that a Python caller passes: DataFrames, and any object with an Arrow stream."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from tempreg.errors import InputError
from tempreg.io.cells import convert_series, to_plain_array
from tempreg.io.chunk import CHUNK_ROWS, Chunk, ReadOptions
from tempreg.io.columns import has_columns
from tempreg.io.projection import Projection, check_columns

IN_MEMORY = "the table"
"""The file name of data that has none."""


class ArrowStream(Protocol):
    """A table of any library that implements Arrow's stream interface, such as Polars or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object:
        """Export the rows."""


def is_in_memory(data: object) -> bool:
    """Return whether `data` is a table, and not the location of one."""
    # An Arrow dataset, a Hugging Face dataset and a Polars query export streams by other methods.
    methods = ("__arrow_c_stream__", "scanner", "with_format", "collect_schema")
    return any(hasattr(type(data), name) for name in methods)


def materialize_stream[T](data: T) -> T | pa.Table:
    """Return `data` in a form that can be read repeatedly. A stream is read into memory."""
    is_rereadable = isinstance(data, pd.DataFrame | pa.Table) or hasattr(type(data), "scanner")
    return to_arrow_table(data) if is_in_memory(data) and not is_rereadable else data


def to_arrow_table(data: Any) -> pa.Table:
    """Read all of a table of any library."""
    return pa.Table.from_batches(_stream_batches(data))


def read_in_memory(data: Any, options: ReadOptions) -> Iterator[Chunk]:
    """Read a table of any library, once. A DataFrame's named index levels count as columns."""
    if isinstance(data, pd.DataFrame):
        return _read_frame(data, options)
    if isinstance(data, pa.Table):
        projection = Projection(data.column_names, options, IN_MEMORY)
        batches = _slice_table(data.select(projection.indices))
    elif hasattr(type(data), "scanner"):
        projection = Projection(data.schema.names, options, IN_MEMORY)
        batches = data.scanner(columns=projection.names).to_batches()
    else:
        first = next(stream := _stream_batches(data))
        projection = Projection(first.column_names, options, IN_MEMORY)
        batches = (batch.select(projection.indices) for batch in chain([first], stream))
    return projection.project_batches(batches)


def _stream_batches(data: Any) -> Iterator[pa.RecordBatch]:
    """Yield a table's batches, and at least one."""
    if hasattr(type(data), "with_format"):
        tables = data.with_format("arrow").iter(CHUNK_ROWS)
        schema = pa.schema([])
        batches = chain.from_iterable(table.to_batches() for table in tables)
    else:
        if hasattr(type(data), "scanner"):
            data = data.scanner().to_reader()
        elif not hasattr(type(data), "__arrow_c_stream__"):
            data = data.collect()
        reader = pa.RecordBatchReader.from_stream(data)
        schema = reader.schema
        batches = chain(reader)
    first = next(batches, None)
    yield pa.RecordBatch.from_pylist([], schema) if first is None else first
    yield from batches


def _slice_table(table: pa.Table) -> Iterator[pa.RecordBatch]:
    for start in range(0, max(len(table), 1), CHUNK_ROWS):
        columns = [column.combine_chunks() for column in table[start : start + CHUNK_ROWS].columns]
        yield pa.RecordBatch.from_arrays(columns, table.column_names)


def _read_frame(frame: pd.DataFrame, options: ReadOptions) -> Iterator[Chunk]:
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels) if levels else frame
    projection = Projection(get_column_names(frame), options, IN_MEMORY)
    requested_indices = set(map(projection.find_index, options.columns))
    for start in range(0, max(len(frame), 1), CHUNK_ROWS):
        columns = []
        originals = {}
        for index, name in zip(projection.indices, projection.names, strict=True):
            series = frame.iloc[start : start + CHUNK_ROWS, index]
            exact = _convert_exactly(series) if options.reads_all_columns else None
            is_converted = exact is None or index in requested_indices
            columns.append(convert_series(series) if is_converted else exact)
            if is_converted and exact is not None:
                originals[name] = exact
        batch = pa.RecordBatch.from_arrays(columns, projection.names)
        yield from projection.project_batch(start + 1, batch, originals=originals)


def _convert_exactly(series: pd.Series[Any]) -> pa.Array | None:
    """Convert a column whose type `convert_series` would change, if Arrow has that type."""
    if pd.api.types.infer_dtype(series) in ("decimal", "time", "timedelta", "categorical"):
        with suppress(pa.ArrowException):
            return pa.array(series, from_pandas=True)
    return None


def extract_nested_columns(
    table: pd.DataFrame | pa.Table, columns: Sequence[str]
) -> pd.DataFrame | pa.Table:
    """Return `table` if it has `columns`, and otherwise those columns with their paths resolved."""
    if not any("." in name for name in columns) or has_columns(get_column_names(table), columns):
        return table
    projection = Projection(get_column_names(table), ReadOptions(columns, False), IN_MEMORY)
    cells = {index: get_column(table, index) for index in projection.indices}
    (chunk,) = check_columns([projection.project_cells(cells, np.arange(1, len(table) + 1))])
    for row, column in chunk.error_columns.items():
        raise InputError(
            f"Cannot read {column!r} in row {row:,}. Write valid JSON in UTF-8, with each key once."
        )
    return pa.table(chunk.columns)


def get_column_names(table: pd.DataFrame | pa.Table) -> list[str]:
    """Return the names of a table's columns."""
    if isinstance(table, pd.DataFrame):
        return list(map(str, table.columns.tolist()))
    return list(table.column_names)


def get_column(table: pd.DataFrame | pa.Table, index: int) -> pa.Array:
    """Return the column at `index`."""
    if isinstance(table, pd.DataFrame):
        return convert_series(table.iloc[:, index])
    return to_plain_array(table.column(index))
