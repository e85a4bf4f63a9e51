"""Cells of any type, as Arrow columns and as text. No cell's type depends on another's."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_NO_FRACTION = r"\.0+($|[-+Z])"

JSON = pa.json_(pa.large_string())
"""The type of lists, objects and integers that no other type would hold unchanged."""


class _Json(str):
    """The JSON text of a value."""


class _Integers(list[int]):
    """A list of integers that each fit in 64 bits."""


_TYPES: dict[type, pa.DataType] = {
    str: pa.large_string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    date: pa.date32(),
    datetime: pa.timestamp("us"),
    bytes: pa.large_binary(),
    np.ndarray: pa.large_list(pa.float64()),
    _Integers: pa.large_list(pa.int64()),
    _Json: JSON,
}


def is_text(column: pa.Array) -> bool:
    """Return whether `column` has a string type."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_numeric(column: pa.Array) -> bool:
    """Return whether `column` has an integer or a float type."""
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def is_list(column: pa.Array) -> bool:
    """Return whether `column` has a list type."""
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_bytes(column: pa.Array) -> bool:
    """Return whether `column` has a binary type."""
    return column.type in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(
        pa.types.is_fixed_size_binary(column.type)
    )


def may_contain_carriage_return(column: pa.Array) -> bool:
    """Return False if no cell, as text, has a carriage return."""
    if not is_text(column):
        return True
    offsets, content = column.buffers()[1:]
    ends = np.frombuffer(offsets or bytes(8), "i4" if column.type == pa.string() else "i8")
    start = ends[column.offset]
    stop = ends[column.offset + len(column)]
    return b"\r" in memoryview(content or b"")[start:stop].tobytes()


def is_nested(column: pa.Array) -> NDArray[np.bool_]:
    """Return True for each cell that is a list or an object."""

    def check_cells(part: pa.Array) -> tuple[NDArray[np.bool_]]:
        if isinstance(part.type, pa.JsonType):
            mask = pc.match_substring_regex(part.storage, r"^\s*[\[{]").fill_null(False)
        elif pa.types.is_nested(part.type):
            mask = part.is_valid()
        else:
            return (np.zeros(len(part), np.bool_),)
        return (mask.to_numpy(zero_copy_only=False),)

    return apply_by_type(column, check_cells)[0]


def is_rounded(column: pa.Array) -> NDArray[np.bool_]:
    """Return True for each float that is too large to represent every integer."""

    def check_cells(part: pa.Array) -> tuple[NDArray[np.bool_]]:
        if not pa.types.is_floating(part.type):
            return (np.zeros(len(part), np.bool_),)
        values = part.to_numpy(zero_copy_only=False)
        return (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1),)

    return apply_by_type(column, check_cells)[0]


def to_plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return `column` as one array, without dictionary, run-end or view encoding."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def convert_series(series: pd.Series[Any]) -> pa.Array:
    """Convert a column of a DataFrame."""
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if series.dtype != object:
        try:
            # A string column's array converts faster than the series.
            values = series.array if isinstance(series.dtype, pd.StringDtype) else series
            return to_plain_array(pa.array(values, from_pandas=True))
        except pa.ArrowException, TypeError, ValueError:
            pass  # Arrow has no type for it, as for categories of mixed types
    return convert_cells(series.tolist())


def convert_cells(cells: Sequence[object]) -> pa.Array:
    """Convert Python values. Values of several types make a union, in which each keeps its own."""
    types = set(map(type, cells)) - {type(None)} or {str}
    if types in ({str}, {int}, {float}):
        # `_normalize_cell` handles lone surrogates, and integers beyond 64 bits.
        with suppress(UnicodeEncodeError, OverflowError):
            column = pa.array(cells, _TYPES[types.pop()], from_pandas=True)
            return column if column.null_count < len(column) else column.cast(_TYPES[str])
    normalized = list(map(_normalize_cell, cells))
    null_type = next((type(cell) for cell in normalized if cell is not None), str)
    groups: dict[type, tuple[int, list[object]]] = {}
    codes = []
    for cell in normalized:
        cell_type = null_type if cell is None else type(cell)
        code, group = groups.setdefault(cell_type, (len(groups), []))
        codes.append(code)
        group.append(cell)
    parts = [pa.array(group, _TYPES[cell_type]) for cell_type, (_, group) in groups.items()]
    return parts[0] if len(parts) == 1 else build_union(parts, np.array(codes))


def build_union(parts: Sequence[pa.Array], codes: NDArray[np.integer[Any]]) -> pa.Array:
    """Interleave columns of different types. Each code is the index of the next cell's part."""
    offsets = np.empty(len(codes), np.int32)
    for code, part in enumerate(parts):
        offsets[codes == code] = np.arange(len(part))
    return pa.UnionArray.from_dense(pa.array(codes.astype(np.int8)), pa.array(offsets), parts)


def fill_cells(column: pa.Array, is_replaced: NDArray[np.bool_], text: str | None) -> pa.Array:
    """Replace the cells with `is_replaced` by `text`. The others keep their types."""
    if not is_replaced.any():
        return column
    filler = pa.repeat(pa.scalar(text, pa.large_string()), int(is_replaced.sum()))
    if is_replaced.all():
        return filler
    kept = column.take(np.flatnonzero(~is_replaced))
    is_union = pa.types.is_union(kept.type)
    parts = list(map(kept.field, range(kept.type.num_fields))) if is_union else [kept]
    codes = np.full(len(column), len(parts))
    codes[~is_replaced] = kept.type_codes.to_numpy() if is_union else 0
    return build_union([*parts, filler], codes)


def _normalize_cell(cell: object) -> object:
    """Return None, or the cell as exactly one of the keys of `_TYPES`."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("M8[s]").item()
    elif isinstance(cell, np.generic):
        cell = cell.item()
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return None
    if type(cell) in (bool, date, bytes):
        return cell
    if type(cell) is int:
        return cell if -(2**63) <= cell < 2**63 else _Json(format_cell(cell) or "null")
    if isinstance(cell, float):
        return None if cell != cell else float(cell)
    if isinstance(cell, datetime) and cell.tzinfo is None and 1 <= cell.year <= 9999:
        return datetime.combine(cell.date(), cell.time())
    if isinstance(cell, Decimal) and cell.is_finite():
        return _normalize_cell(int(cell) if cell == cell.to_integral_value() else float(cell))
    if isinstance(cell, np.ndarray | list | tuple | dict):
        return _normalize_nested(cell)
    return format_cell(cell)


def _normalize_nested(cell: Any) -> object:
    """Keep a list of numbers as numbers, which embeddings need, unless that would round one."""
    if isinstance(cell, np.ndarray):
        if cell.ndim == 1 and cell.dtype.kind == "f":
            return np.array(cell, np.float64)
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        if Decimal in (types := set(map(type, cell))):
            cell = [_normalize_cell(item) if isinstance(item, Decimal) else item for item in cell]
            types = set(map(type, cell))
        if types == {int} and max(map(abs, cell)) < 2**63:
            return _Integers(cell)
        if types == {float} or (types == {int, float} and max(map(abs, cell)) <= 2**53):
            with suppress(OverflowError):
                return np.array(cell, np.float64)
    return _Json(format_cell(cell) or "null")


def format_cell(cell: object) -> str:
    """Return `cell` as the text of a CSV cell, and a missing one as ''."""
    if isinstance(cell, str):
        return str.__str__(cell) if cell.isascii() else cell.encode(errors="replace").decode()
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return ""
    if isinstance(cell, float | np.floating):
        return "" if cell != cell else str(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    try:
        if isinstance(cell, np.ndarray | list | tuple | dict):
            nested = cell.tolist() if isinstance(cell, np.ndarray) else cell
            return format_cell(json.dumps(nested, default=str, ensure_ascii=False))
        return format_cell(str(cell))
    except ValueError, TypeError, RecursionError:  # thousands of digits, or of levels
        return ""


def format_cells(column: pa.Array) -> list[str]:
    """Return each cell of a column as text."""
    if is_text(column):
        texts: list[str] = (column.fill_null("") if column.null_count else column).to_pylist()
        return texts
    if isinstance(column.type, pa.JsonType):
        return format_cells(to_plain_array(column.storage))
    if pa.types.is_union(column.type):
        (cells,) = apply_by_type(column, lambda part: (np.array(format_cells(part), object),))
        return list(cells)
    if pa.types.is_float32(column.type):
        return list(map(format_cell, column.to_numpy(zero_copy_only=False)))
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return format_cells(
            pc.replace_substring_regex(column.cast(pa.string()), _NO_FRACTION, r"\1")
        )
    return list(map(format_cell, column.to_pylist()))


def apply_by_type(
    column: pa.Array, function: Callable[[pa.Array], tuple[NDArray[Any], ...]]
) -> tuple[NDArray[Any], ...]:
    """Apply `function`, which returns arrays with one entry per cell, to each type in `column`."""
    if not pa.types.is_union(column.type):
        return function(column)
    column = column.take(np.arange(len(column)))  # a slice would still show its parent's cells
    parts = [function(column.field(index)) for index in range(column.type.num_fields)]
    starts = np.cumsum([0, *(len(part[0]) for part in parts)])
    rows = starts[column.type_codes.to_numpy()] + column.offsets.to_numpy()
    return tuple(np.concatenate(arrays)[rows] for arrays in zip(*parts, strict=True))


def factorize(column: pa.Array) -> tuple[list[str], NDArray[np.int32]]:
    """Return a column's distinct texts, and each cell's index among them."""
    if not (is_text(column) or pa.types.is_integer(column.type)):
        column = pa.array(format_cells(column), pa.large_string())
    encoded = pc.dictionary_encode(column, null_encoding="encode")
    return format_cells(encoded.dictionary), encoded.indices.to_numpy()
