"""Schema inference and period assignment for a table whose times are passed separately."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.groups import UNLISTED
from tempreg.data.inference import infer_schema
from tempreg.data.period import Period, compute_ordinals, split_by_period
from tempreg.data.rejected_rows import RowError
from tempreg.data.schema import with_remaining_columns
from tempreg.data.times import read_times
from tempreg.data.validation import check_features
from tempreg.errors import InputError
from tempreg.io.cells import convert_series, format_cell
from tempreg.io.chunk import Chunk
from tempreg.io.columns import deduplicate_names, find_column_indices
from tempreg.io.formats.in_memory import extract_nested_columns, get_column, get_column_names
from tempreg.settings.dataset import DatasetSchema


def infer_table_schema[S: DatasetSchema](
    table: pd.DataFrame | pa.Table | None, schema: S, time: Any, groups: NDArray[np.int32]
) -> S:
    """Complete `schema` as a first update does: each period and source group decides separately.

    `time` and `groups` hold each row's time and source group. If `table` is None, only the time
    format is inferred.
    """
    columns = {}
    if table is not None:
        if schema.features_except is not None:
            schema = with_remaining_columns(get_column_names(table), schema, "X")
        check_features(schema)
        table = extract_nested_columns(table, schema.features)
        indices = find_column_indices(get_column_names(table), schema.features, "X")
        columns = {n: get_column(table, i) for n, i in zip(schema.features, indices, strict=True)}
    name = deduplicate_names([*columns, "time"])[-1]
    columns[name] = convert_series(pd.Series(time))
    chunk = Chunk("X", columns, np.arange(len(groups)), np.zeros(len(groups), np.uint8))
    features = () if table is None else schema.features
    inferred = infer_schema(lambda: [(chunk, groups)], schema.replace(time=name, features=features))
    return inferred.replace(time=schema.time, features=schema.features)


def assign_periods(
    time: Any, groups: NDArray[np.int32], schema: DatasetSchema
) -> tuple[dict[Period, NDArray[np.intp]], NDArray[np.int64]]:
    """Return the row indices of each period, oldest first, and each row's time in seconds.

    A row without a valid time is in no period. Raises `InputError` if most times of most source
    groups are invalid.
    """
    values = pd.Series(time)
    seconds, errors = read_times(convert_series(values), schema)
    # Anyone may add rows that have no time yet, so they count only if there are no others.
    is_counted = (errors != RowError.NO_TIME) | (errors == RowError.NO_TIME).all()
    is_counted &= groups != UNLISTED
    row_counts = np.bincount(groups[is_counted])
    error_counts = np.bincount(groups[is_counted], errors[is_counted] != RowError.NONE)
    if np.count_nonzero(error_counts * 2 > row_counts) * 2 > np.count_nonzero(row_counts):
        row = int((errors * is_counted).argmax())
        raise InputError(
            f"Most rows have {RowError(errors[row]).reason}, "
            f"such as {format_cell(values.iloc[row])!r}. "
            "Give `time_format`, or period='index' for period numbers."
        )
    ordinals = compute_ordinals(seconds, schema.period)
    rows = np.flatnonzero(errors == RowError.NONE)
    rows = rows[ordinals[rows].argsort(kind="stable")]
    return split_by_period(rows, ordinals, schema.period), seconds
