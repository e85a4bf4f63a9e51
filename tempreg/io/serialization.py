"""Columns of any Arrow type as JSON values and as text, for the formats that lack the type."""

import json
from base64 import b64encode
from collections.abc import Callable
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tempreg.io.cells import format_cell, format_cells, is_bytes, is_text, to_plain_array
from tempreg.io.nested import create_object

_RFC_3339_REPLACEMENTS = (
    (" ", "T"),
    (r"\.0+($|[-+Z])", r"\1"),
    (r"(T.*[-+]\d\d)(\d\d)$", r"\1:\2"),
)


def to_json_values(
    column: pa.Array, parse_float: Callable[[str], object] | None = None
) -> list[Any]:
    """Return each cell as Python's form of a JSON value. Times become text, and bytes base64."""
    column = to_plain_array(column)
    data_type = column.type
    if isinstance(data_type, pa.JsonType):
        return [text and _parse_json(text, parse_float) for text in column.storage.to_pylist()]
    if isinstance(data_type, pa.BaseExtensionType) and not isinstance(data_type, pa.UuidType):
        return to_json_values(column.storage)
    if pa.types.is_union(data_type):
        return _convert_union(column)
    if pa.types.is_nested(data_type):
        cells = zip(_convert_nested(column), column.is_valid().to_pylist(), strict=True)
        return [value if is_valid else None for value, is_valid in cells]
    if (
        pa.types.is_timestamp(data_type)
        or pa.types.is_date(data_type)
        or pa.types.is_time(data_type)
    ):
        # Python's own types would lose nanoseconds, and the years past 9999.
        column = column.cast(pa.string())
        for pattern, replacement in _RFC_3339_REPLACEMENTS:
            column = pc.replace_substring_regex(column, pattern, replacement)
    values: list[Any] = column.to_pylist()
    if is_bytes(column):
        return [None if cell is None else b64encode(cell).decode() for cell in values]
    if data_type == pa.duration("ns"):
        return [None if cell is None else pd.Timedelta(cell).isoformat() for cell in values]
    return values


def to_text_array(column: pa.Array) -> pa.Array:
    """Return a column as text, with its lists and objects in JSON."""
    column = to_plain_array(column)
    data_type = column.type
    if is_text(column):
        return column.cast(pa.large_string())
    if isinstance(data_type, pa.JsonType):
        return to_text_array(column.storage)
    is_composite = pa.types.is_nested(data_type) or isinstance(data_type, pa.BaseExtensionType)
    if is_composite or is_bytes(column) or pa.types.is_time(data_type):
        texts = [None if value is None else format_cell(value) for value in to_json_values(column)]
    else:
        texts = [text or None for text in format_cells(column)]
    return pa.array(texts, pa.large_string())


def _parse_json(text: str, parse_float: Callable[[str], object] | None) -> Any:
    try:
        return json.loads(text, parse_float=parse_float)
    except ValueError, RecursionError:
        return text  # Arrow does not check that a column of this type holds JSON.


def _convert_union(column: pa.Array) -> list[Any]:
    column = column.take(pa.array(range(len(column)), pa.int64()))  # drops a slice's other cells
    parts = {
        code: to_json_values(column.field(index))
        for index, code in enumerate(column.type.type_codes)
    }
    offsets = column.offsets.to_pylist() if column.type.mode == "dense" else range(len(column))
    return [
        parts[code][index]
        for code, index in zip(column.type_codes.to_pylist(), offsets, strict=True)
    ]


def _convert_nested(column: pa.Array) -> list[Any]:
    data_type = column.type
    if pa.types.is_struct(data_type):
        fields = dict(zip(data_type.names, map(to_json_values, column.flatten()), strict=True))
        return [{name: cells[row] for name, cells in fields.items()} for row in range(len(column))]
    if pa.types.is_map(data_type):
        entries = column.cast(pa.list_(pa.struct([data_type.key_field, data_type.item_field])))
        pairs = [[list(entry.values()) for entry in row] for row in _convert_nested(entries)]
        has_names = data_type.key_type in (pa.string(), pa.large_string())
        return [create_object(list(map(tuple, row))) for row in pairs] if has_names else pairs
    items = iter(to_json_values(column.flatten()))
    return [list(islice(items, n or 0)) for n in pc.list_value_length(column).to_pylist()]
