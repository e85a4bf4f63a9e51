"""Writing a workbook, in which every text is a text and none a formula, a link or a number."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from math import isfinite
from tempfile import TemporaryDirectory
from typing import IO, Any

import pyarrow as pa

from tempreg.io.cells import format_cell
from tempreg.io.serialization import to_text_array

_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CHARACTERS = 32_767
_MAX_INTEGER = 10**15
"""A spreadsheet keeps 15 digits of a number."""


class _ExactFloat(float):
    """A float that keeps its 17th digit, which the library's format would round."""

    def __format__(self, specification: str) -> str:
        return repr(self).upper()


def write_workbook(
    sink: IO[bytes], names: Sequence[str], batches: Iterable[Sequence[pa.Array]]
) -> None:
    """Write one sheet. Raise `ValueError` for what it cannot hold, which the library would cut."""
    from xlsxwriter import Workbook  # type: ignore[import-untyped]

    if len(names) > _MAX_COLUMNS:
        raise ValueError(f"a sheet has at most {_MAX_COLUMNS:,} columns")
    options = {"constant_memory": True, "use_zip64": True}
    with (
        TemporaryDirectory() as directory,
        Workbook(sink, options | {"tmpdir": directory}) as workbook,
    ):
        sheet = workbook.add_worksheet()
        row = 1
        formats = {
            date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
            datetime: workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }
        for index, name in enumerate(names):
            _write_text(sheet, 0, index, name)
        for columns in batches:
            if row + len(columns[0]) > _MAX_ROWS:
                raise ValueError(f"a sheet has at most {_MAX_ROWS:,} rows")
            for cells in zip(*map(_convert_cells, columns), strict=True):
                for index, cell in enumerate(cells):
                    if isinstance(cell, str):
                        _write_text(sheet, row, index, cell)
                    elif isinstance(cell, float):
                        sheet.write_number(row, index, _ExactFloat(cell))
                    elif cell is not None:
                        sheet.write(row, index, cell, formats.get(type(cell)))
                row += 1


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"row {row + 1:,} has a text of over {_MAX_CHARACTERS:,} characters")
    if text.startswith("<r>") and text.endswith("</r>"):  # The library would take it for XML.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)


def _convert_cells(column: pa.Array) -> list[Any]:
    """Return each cell as a value that a sheet holds exactly, or else as text."""
    data_type = column.type
    if (
        pa.types.is_boolean(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
    ):
        return [
            n if n is None or _is_exact(n) else format_cell(n) or None for n in column.to_pylist()
        ]
    texts: list[Any] = to_text_array(column).to_pylist()
    if pa.types.is_date(data_type) or (pa.types.is_timestamp(data_type) and data_type.tz is None):
        return [text and _parse_datetime(text) for text in texts]
    return texts


def _is_exact(number: float) -> bool:
    return isfinite(number) if isinstance(number, float) else abs(number) < _MAX_INTEGER


def _parse_datetime(text: str) -> date | str:
    """Return a date or a time in whole seconds, within the years that a sheet has."""
    if not (text[:4] > "1900" and text[4] == "-" and len(text) in (10, 19)):
        return text
    return datetime.fromisoformat(text) if " " in text else date.fromisoformat(text)
