"""Spreadsheets."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import reduce

import numpy as np
from python_calamine import CalamineWorkbook

from tempreg.errors import InputError
from tempreg.io.cells import convert_cells, format_cell
from tempreg.io.chunk import Chunk, ReadOptions
from tempreg.io.columns import (
    HEADER_LINES,
    could_be_header,
    create_late_header_error,
    create_missing_column_error,
    has_columns,
)
from tempreg.io.limits import MAX_SHEET_BYTES, MAX_SHEET_CELLS
from tempreg.io.projection import Projection, list_required_names
from tempreg.io.storage.compression import check_zip
from tempreg.io.storage.files import DataFile

_REMEDY = "save the sheet as CSV"
_COLUMN = re.compile(rb""" r=["']([A-Za-z]{1,9})\d""")
_ROW = re.compile(rb""" r=["'][A-Za-z]*+(\d{1,18})""")
_SHARED_CELL = re.compile(rb""" t=["']s["'][^<]*+<(?:\w+:)?v>(\d{1,18})""")
_SHARED_TEXT_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si ?/>")
_ODS_ROW = re.compile(rb"<table:table-row(?=[\s>])")
_ODS_CELL = re.compile(rb"<table:(?:covered-)?table-cell(?=[\s>/])")
_ODS_REPEATS = re.compile(rb"""[^>]*?number-(?:rows|columns)-repeated=["'](\d{1,18})""")


def read_workbook(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Read the first sheet that has the columns. Cells keep their types."""
    with file.open() as stream:
        content = stream.read()
    if content.startswith(b"PK"):
        _check_limits(content, file.name)
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    candidates = []
    for sheet_name in workbook.sheet_names:
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        numbered_rows = enumerate(sheet.to_python(), sheet.start[0] + 1 if sheet.start else 1)
        rows = {line: row for line, row in numbered_rows if set(row) != {""}}
        earlier_rows: list[list[str]] = []
        for line in list(rows)[:HEADER_LINES]:
            header = list(map(format_cell, rows.pop(line)))
            if has_columns(header, required := list_required_names(header, options)):
                if any(could_be_header(row, header, required) for row in earlier_rows):
                    raise create_late_header_error(earlier_rows, required, file.name, line)
                projection = Projection(header, options, file.name)
                cells = {
                    index: convert_cells([_restore_type(row[index]) for row in rows.values()])
                    for index in projection.indices
                }
                yield projection.project_cells(cells, np.array(list(rows), np.int64))
                return
            earlier_rows.append(header)
            candidates.append(list(filter(None, header)))
    if candidates:
        required = list_required_names((name for row in candidates for name in row), options)
        raise create_missing_column_error(candidates, required, file.name)


def _restore_type(cell: object) -> object:
    """Convert a whole float to an integer, and an empty text to None."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)
    return None if cell == "" else cell


def _check_limits(content: bytes, file: str) -> None:
    """Raise if a zipped workbook would unpack to too many cells or bytes."""
    lengths = []
    use_counts = Counter[int]()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_zip(archive, len(content), file, _REMEDY)
        members = [item for item in archive.infolist() if item.filename.lower().endswith(".xml")]
        _check_text_size(max((member.file_size for member in members), default=0), file)
        for member in members:
            with archive.open(member) as stream:  # The checksum verifies the declared size.
                xml = stream.read(member.file_size + 1)
            if member.filename.lower().endswith("sharedstrings.xml"):
                lengths = list(map(len, _SHARED_TEXT_END.split(xml)))
            elif member.filename == "content.xml":
                _check_ods_sheets(xml, file)
            elif b"sheetData" in xml:
                # Cells after the last value only have a format, and take no memory.
                values = xml[: max(xml.rfind(b"v>"), xml.rfind(b"is>"), 0)]
                row_count = max(map(int, set(_ROW.findall(values))), default=0)
                column_count = max(map(_parse_column, set(_COLUMN.findall(values))), default=0)
                _check_cell_count(row_count, column_count, file)
                use_counts.update(map(int, _SHARED_CELL.findall(xml)))
    _check_text_size(sum(size * use_counts[index] for index, size in enumerate(lengths)), file)


def _check_ods_sheets(xml: bytes, file: str) -> None:
    """Measure an OpenDocument file, in which a row or a cell has a repeat count."""
    size = 0
    for sheet in xml.split(b"</table:table>"):
        row_count = column_count = row_number = 0
        for row in _ODS_ROW.split(sheet)[1:]:
            row_number += (height := _parse_repeat_count(row))
            column_number = 0
            for cell in _ODS_CELL.split(row)[1:]:
                column_number += (width := _parse_repeat_count(cell))
                if b"office:" in cell:  # It has a value. Empty cells pad every sheet to its edges.
                    row_count = row_number
                    column_count = max(column_count, column_number)
                    size += height * width * len(cell)
        _check_cell_count(row_count, column_count, file)
    _check_text_size(size, file)


def _parse_repeat_count(element: bytes) -> int:
    return int(match[1]) if (match := _ODS_REPEATS.match(element)) else 1


def _parse_column(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters.upper(), 0)


def _check_cell_count(row_count: int, column_count: int, file: str) -> None:
    if row_count * column_count > MAX_SHEET_CELLS:
        raise InputError(
            f"A sheet of {file} spans {row_count:,} rows and {column_count:,} columns, more than "
            f"the limit of {MAX_SHEET_CELLS:,} cells. Delete any stray cells, or {_REMEDY}."
        )


def _check_text_size(size: int, file: str) -> None:
    if size > MAX_SHEET_BYTES:
        raise InputError(
            f"{file} holds more than the limit of {MAX_SHEET_BYTES >> 20} MB of text. "
            f"If that is expected, {_REMEDY}."
        )
