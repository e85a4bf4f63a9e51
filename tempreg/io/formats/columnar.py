"""Files with typed columns: Parquet and Arrow."""

from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from tempreg.io.chunk import CHUNK_ROWS, Chunk, ReadOptions, RowFilter
from tempreg.io.columns import has_columns
from tempreg.io.projection import Projection
from tempreg.io.storage.files import DataFile


def read_parquet(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream a Parquet file, without reading other columns or the row groups before the cutoff."""
    with file.open() as stream:
        # In nanoseconds, INT96 times outside the years 1677 to 2262 would overflow.
        source = parquet.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        # Spark, Hive and Impala write UTC instants as INT96, which has no time zone.
        instants = {leaf.path for leaf in source.schema if leaf.physical_type == "INT96"}
        projection = Projection(source.schema_arrow.names, options, file.name)
        names = None if options.reads_all_columns else projection.names

        def prepare_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
            # A name with a dot also reads the nested column that it spells.
            batch = batch.select(names) if names else batch
            for index, name in enumerate(batch.column_names):
                if name in instants:
                    column = batch[index].cast(pa.timestamp("us", "UTC"))
                    batch = batch.set_column(index, name, column)
            return batch

        if not source.metadata.num_rows:
            empty_batch = pa.RecordBatch.from_pylist([], source.schema_arrow)
            yield from projection.project_batch(1, empty_batch.select(projection.indices))
        groups = list(map(source.metadata.row_group, range(source.metadata.num_row_groups)))
        first_lines = list(accumulate((group.num_rows for group in groups), initial=1))
        is_old = _find_old_row_groups(source, groups, options, projection)
        for is_skipped, run in groupby(range(len(groups)), is_old.__getitem__):
            if not is_skipped:
                indices = list(run)
                batches = map(prepare_batch, source.iter_batches(CHUNK_ROWS, indices, names))
                yield from projection.project_batches(batches, first_lines[indices[0]])


def _find_old_row_groups(
    source: parquet.ParquetFile, groups: list[Any], options: ReadOptions, projection: Projection
) -> list[bool]:
    """Return True for each of `groups` whose rows are certainly all before the cutoff."""
    is_old = False
    cutoff = options.row_filter
    if cutoff and (index := projection.find_index(cutoff.column)) is not None:
        field = source.schema_arrow.field(index)
        leaves = [leaf.path for leaf in source.schema]
        if leaves.count(field.name) == 1:
            columns = (group.column(leaves.index(field.name)) for group in groups)
            return [_is_old(column.statistics, field.type, cutoff) for column in columns]
    elif cutoff and "." not in cutoff.column:  # The rows have no time but their partition's.
        values = [v for key, v in options.partitions.items() if has_columns([key], [cutoff.column])]
        is_old = bool(cutoff.is_older(pa.array(values[:1], pa.string())).any())
    return [is_old] * len(groups)


def _is_old(statistics: Any, data_type: pa.DataType, cutoff: RowFilter) -> bool:
    # Rows without a time are still read, to be counted.
    if statistics is None or not statistics.has_min_max or statistics.null_count != 0:
        return False
    try:
        minimum = statistics.min
        maximum = statistics.max
    except ValueError, OverflowError:  # a year outside Python's range
        return False
    if isinstance(maximum, str):
        return minimum == maximum and bool(cutoff.is_older(pa.array([maximum]))[0])
    bound: Any = cutoff.get_lower_bound(data_type)
    return bound is not None and isinstance(maximum, type(bound)) and bool(maximum < bound)


def read_arrow(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream a file in Arrow's file format (Feather) or its stream format."""
    with file.open() as stream:
        is_file_format = stream.read(6) == b"ARROW1"
        stream.seek(0)
        source = batches = (pa.ipc.open_file if is_file_format else pa.ipc.open_stream)(stream)
        if is_file_format:
            batches = map(source.get_batch, range(source.num_record_batches))
        projection = Projection(source.schema.names, options, file.name)
        selected = (_validate_batch(batch.select(projection.indices)) for batch in batches)
        yield from projection.project_batches(selected)


def _validate_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Raise for corrupt offsets, which would crash the process. Invalid UTF-8 is a row's error."""
    for column in batch.columns:
        binary = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(column.type)
        (column.view(binary) if binary else column).validate(full=True)
    return batch
