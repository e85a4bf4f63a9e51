"""Casts to a destination's column types that keep every value, or raise."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tempreg.io.cells import to_plain_array
from tempreg.io.serialization import to_json_values, to_text_array

# A leading zero, a plus sign or padding marks a code, such as 01067, and not a number.
_PLAIN_NUMBER = r"^-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?$"


def cast_table(table: pa.Table, column_types: Mapping[str, pa.DataType]) -> pa.Table:
    """Cast each column to `column_types[name]`. Raise `ValueError` if a value would change."""
    columns = {}
    for name in table.column_names:
        if name not in column_types:
            raise ValueError(f"it has no column {name!r} of a type that tempreg can write")
        column = to_plain_array(table[name])
        with suppress(ValueError, TypeError, ArithmeticError, pa.ArrowException):
            columns[name] = _cast_column(column, column_types[name])
        if name not in columns:
            raise ValueError(
                f"column {name!r} has a value of type {column.type} that the destination's type "
                f"{column_types[name]} would change"
            )
    return pa.table(columns)


def get_type_family(data_type: pa.DataType) -> str:
    """Return a name that is equal for types whose values are comparable."""
    if types.is_integer(data_type) or types.is_floating(data_type) or types.is_decimal(data_type):
        return "number"
    if types.is_timestamp(data_type) or types.is_date(data_type):
        return "instant" if getattr(data_type, "tz", None) else "datetime"
    if (
        types.is_union(data_type)
        or types.is_list_view(data_type)
        or types.is_large_list_view(data_type)
    ):
        return "uncastable"
    if types.is_nested(data_type):
        fields = [data_type.field(index) for index in range(data_type.num_fields)]
        names = data_type.names if types.is_struct(data_type) else "items"
        return f"{names}{[get_type_family(field.type) for field in fields]}"
    name = str(data_type)
    families = {"extension": name, "string": "text", "binary": "binary", "time": "time"}
    return next((family for word, family in families.items() if word in name), name)


def _cast_column(column: pa.Array, target: pa.DataType) -> pa.Array:
    if column.type == target:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), target)
    source_family = get_type_family(column.type)
    target_family = get_type_family(target)
    if target_family == "text" or (source_family, target_family) == ("text", "binary"):
        return (column if source_family == "binary" else to_text_array(column)).cast(target)
    if source_family == "text":
        column = column.cast(pa.large_string())
        column = pc.if_else(pc.equal(column, ""), None, column)  # An empty CSV cell is missing.
        return _parse_numbers(column, target) if target_family == "number" else column.cast(target)
    if source_family != target_family:
        raise ValueError
    if types.is_decimal(column.type) or types.is_decimal(target):
        return _parse_numbers(to_text_array(column), target)
    result = column.cast(target)
    restored = result.cast(column.type)
    # NaN is unequal to itself, but its text is equal.
    if not (
        restored.equals(column) or str(to_json_values(restored)) == str(to_json_values(column))
    ):
        raise ValueError
    return result


def _parse_numbers(texts: pa.Array, target: pa.DataType) -> pa.Array:
    """Convert decimal text. A float keeps a value if its shortest representation equals it."""
    if pc.any(pc.invert(pc.match_substring_regex(texts, _PLAIN_NUMBER))).as_py():
        raise ValueError
    numbers = [text and Decimal(text) for text in texts.to_pylist()]
    convert = int if types.is_integer(target) else float if types.is_floating(target) else Decimal
    result = pa.array([None if number is None else convert(number) for number in numbers], target)
    if [None if value is None else Decimal(str(value)) for value in result.to_pylist()] != numbers:
        raise ValueError
    return result
