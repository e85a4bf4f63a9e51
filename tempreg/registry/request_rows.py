"""The one parser of request shapes, for `Predictor`, the pyfunc and `tempreg serve`.

It only arranges cells into columns, and no row affects how another is read. `data.conversion`
turns the columns into features.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tempreg.data.schema import get_feature_types
from tempreg.errors import InputError
from tempreg.io.cells import convert_cells, convert_series, is_nested, is_rounded
from tempreg.io.columns import create_missing_column_error, find_column_indices, normalize_name
from tempreg.io.formats.in_memory import get_column, get_column_names, is_in_memory, to_arrow_table
from tempreg.settings.dataset import DatasetSchema

_ROW_KEYS = ("dataframe_records", "dataframe_split", "inputs", "instances")
_LOCATION = "The request"
_MAX_SUGGESTED_NAMES = 1_000


class SplitRows(NamedTuple):
    """The ``dataframe_split`` form. Without `columns`, each row lists the model's inputs."""

    columns: list[str] | None
    data: list[Any]


def extract_rows(request: object) -> Any:
    """Return the rows of a JSON object in MLflow's scoring protocol. Other keys are ignored."""
    if not isinstance(request, dict) or len(keys := request.keys() & _ROW_KEYS) != 1:
        raise InputError(
            f"Send a JSON object with exactly one of {', '.join(_ROW_KEYS)}, and optionally params."
        )
    if (key := keys.pop()) != "dataframe_split":
        return request[key]
    match request[key]:
        case {"data": list(data), "columns": list(columns)}:
            return SplitRows(list(map(str, columns)), data)
        case {"data": list(data), **other_keys} if other_keys.get("columns") is None:
            return SplitRows(None, data)
    raise InputError('dataframe_split must be {"columns": [NAME, ...], "data": [ROW, ...]}.')


def build_table(
    rows: Any, schema: DatasetSchema, check_row_count: Callable[[int], None] = lambda _: None
) -> pd.DataFrame | pa.Table:
    """Return a table with each input of `schema`, or with the column in which its path starts.

    `rows` is a table, `SplitRows`, a mapping of columns, one record or value, or a list of
    records, of rows or of values. `check_row_count` is called before any cell is converted.
    """
    if isinstance(rows, pd.Series):
        rows = rows.to_frame(schema.inputs[0])
    elif isinstance(rows, np.ndarray) and rows.shape[1:] == (len(schema.inputs),):
        rows = pd.DataFrame(rows, columns=list(schema.inputs), dtype=rows.dtype)
    if is_in_memory(rows):
        table = rows if isinstance(rows, pd.DataFrame | pa.Table) else to_arrow_table(rows)
        check_row_count(len(table))
        if not (schema.text or schema.categorical):
            return table
        indices = _locate_inputs(get_column_names(table), schema.inputs)
        columns = {name: get_column(table, index) for name, index in indices.items()}
    else:
        cells = _collect_cells(rows, schema, check_row_count)
        columns = {name: _convert_column(column) for name, column in cells.items()}
    _check_cells(columns, schema)
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _collect_cells(
    rows: Any, schema: DatasetSchema, check_row_count: Callable[[int], None]
) -> Mapping[str, Any]:
    """Return the cells of each required column, from any shape but a table."""
    if isinstance(rows, SplitRows):
        check_row_count(len(rows.data))
        header = schema.inputs if rows.columns is None else rows.columns
        return _transpose_rows(rows.data, header, schema.inputs)
    if isinstance(rows, Mapping):
        values = list(rows.values())
        indices = _locate_inputs(list(map(str, rows)), schema.inputs)
        columns = _split_mapping({name: values[index] for name, index in indices.items()}, schema)
        check_row_count(len(next(iter(columns.values()))))
        return columns
    rows = list(rows) if pd.api.types.is_list_like(rows) else [rows]
    check_row_count(len(rows))
    if rows and all(isinstance(row, Mapping) for row in rows):
        return _transpose_records(rows, schema.inputs)
    if len(schema.inputs) == 1:
        if any(isinstance(row, Mapping) for row in rows):
            raise InputError("The request mixes records and bare values. Send only one form.")
        rows = [row if _is_sequence(row) and len(row) == 1 else [row] for row in rows]
    return _transpose_rows(rows, schema.inputs, schema.inputs)


def _split_mapping(values: Mapping[str, Any], schema: DatasetSchema) -> Mapping[str, Any]:
    """Read `values` as columns if each is a list of cells, and else as one record."""
    feature_types = get_feature_types(schema)
    list_names = [
        name
        for name, value in values.items()
        if _is_sequence(value)
        and not (feature_types.get(name) == "embedding" and _is_vector(value))
    ]
    if len(list_names) == len(values):
        if len(set(map(len, values.values()))) > 1:
            raise InputError(
                "The columns' lists differ in length. Give each a value for every row."
            )
        return values
    # A column that is not an input is the start of a path, which may pass through a list.
    if list_input := next((name for name in list_names if name in schema.inputs), None):
        scalar_name = next(name for name in values if name not in list_names)
        raise InputError(
            f"Column {list_input!r} is a list and {scalar_name!r} is a single value, so the number "
            "of rows is ambiguous. Give every column a list, or send a list of records."
        )
    return {name: [value] for name, value in values.items()}


def _transpose_rows(
    rows: Sequence[Any], header: Sequence[str], inputs: Sequence[str]
) -> dict[str, list[Any]]:
    for row_number, row in enumerate(rows, 1):
        if not _is_sequence(row) or len(row) != len(header):
            raise InputError(
                f"Row {row_number:,} must be a list of {len(header):,} values, one for each column."
            )
    rows = [row.tolist() if isinstance(row, pd.Series) else row for row in rows]
    indices = _locate_inputs(header, inputs)
    return {name: [row[index] for row in rows] for name, index in indices.items()}


def _transpose_records(
    records: Sequence[Mapping[Any, Any]], inputs: Sequence[str]
) -> dict[str, list[Any]]:
    """Match each record's own keys to `inputs`. A key that a record omits is a missing value."""
    if all(name in record for record in records for name in inputs):
        return {name: [record[name] for record in records] for name in inputs}
    headers = [tuple(map(str, record)) for record in records]
    indices_by_header: dict[tuple[str, ...], dict[str, int]] = {}
    roots_by_input = defaultdict[str, set[str]](set)
    for header in dict.fromkeys(headers):
        roots = _find_roots(header, inputs)
        indices_by_header[header] = _index_columns(header, list(roots.values()))
        for name, root in roots.items():
            roots_by_input[name].add(root)
    columns: dict[str, list[Any]] = {}
    for name in inputs:
        if not (candidates := roots_by_input[name]):
            keys = islice(dict.fromkeys(chain.from_iterable(headers)), _MAX_SUGGESTED_NAMES)
            raise create_missing_column_error([list(keys)], [name], _LOCATION)
        if len(candidates) > 1 and candidates.difference(inputs):
            raise InputError(
                f"Some records hold {name!r} in the key {max(candidates, key=len)!r}, and others "
                f"within {min(candidates, key=len)!r}. Send all records in one form."
            )
        columns[max(candidates, key=len)] = []
    for record, header in zip(records, headers, strict=True):
        values = list(record.values())
        indices = indices_by_header[header]
        for name, cells in columns.items():
            cells.append(values[indices[name]] if name in indices else None)
    return columns


def _locate_inputs(header: Sequence[str], inputs: Sequence[str]) -> dict[str, int]:
    """Return the name and index of each column of `header` that holds one of `inputs`."""
    roots = _find_roots(header, inputs)
    if missing_names := [name for name in inputs if name not in roots]:
        raise create_missing_column_error([header[:_MAX_SUGGESTED_NAMES]], missing_names, _LOCATION)
    return _index_columns(header, list(roots.values()))


def _find_roots(header: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """Map each input that `header` has to itself, or else to the longest prefix of its path."""
    if set(header).issuperset(inputs):
        return {name: name for name in inputs}
    normalized_header = set(map(normalize_name, header))
    roots = {}
    for name in inputs:
        root = name
        while root and normalize_name(root) not in normalized_header:
            root = root.rpartition(".")[0]
        if root:
            roots[name] = root
    return roots


def _index_columns(header: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    return dict(zip(names, find_column_indices(header, names, _LOCATION), strict=True))


def _is_sequence(value: object) -> bool:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return is_array or isinstance(value, list | tuple | range | pd.Series | pd.Index)


def _is_vector(values: Sequence[Any]) -> bool:
    """Return True if `values` is one embedding, and False if it is a column of them."""
    return len(values) > 0 and pd.api.types.is_number(next(iter(values)))


def _convert_column(cells: Any) -> pa.Array:
    if isinstance(cells, pd.Series | pd.Index | np.ndarray) and cells.ndim == 1:
        return convert_series(pd.Series(cells))
    return convert_cells(list(cells))


def _check_cells(columns: Mapping[str, pa.Array], schema: DatasetSchema) -> None:
    """Refuse the cells that would silently get the prediction of another value."""
    feature_types = get_feature_types(schema)
    for name, column in columns.items():
        if name in schema.text and (is_list := is_nested(column)).any():
            raise InputError(
                f"Row {is_list.argmax() + 1:,} has a list or an object in the text column "
                f"{name!r}. Send each text as a row, or join the texts into one string."
            )
        if feature_types.get(name) == "category" and (is_inexact := is_rounded(column)).any():
            raise InputError(
                f"Row {is_inexact.argmax() + 1:,} has a float in the categorical column {name!r} "
                "that is too large to identify an integer. pandas converts integers to floats if "
                "one is missing. Send them as text, or use the dtype Int64."
            )
