"""CSV and TSV, read so that no row changes how another is read.

In most parsers a stray quote consumes the rows that follow, and any carriage return ends a row.
Here the header alone decides the separator and the line ending. The compiled reader takes regular
records only: those with the header's number of cells and well-formed quotes. Any other is split in
Python and passed to it as a regular record.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import _tempreg
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tempreg.errors import InputError
from tempreg.io.cells import may_contain_carriage_return
from tempreg.io.chunk import Chunk, DecodeError, ReadOptions
from tempreg.io.columns import (
    HEADER_LINES,
    could_be_header,
    create_late_header_error,
    create_missing_column_error,
    has_columns,
)
from tempreg.io.formats.quoting import QuotingError, Record, RowSplitter
from tempreg.io.formats.text import BLOCK_BYTES, LONG_LINE, read_text
from tempreg.io.limits import MAX_COLUMNS, MAX_LINE_BYTES
from tempreg.io.projection import Projection, list_required_names
from tempreg.io.storage.files import DataFile

_HEADER_BYTES = 1 << 20
_WINDOW_BYTES = 1 << 14
_SEPARATORS = (b",", b";", b"\t", b"|")
_SWAP_ENDINGS = bytes.maketrans(b"\r\n", b"\n\r")
_FIRST_LINE = re.compile(rb'(?:(?<![^,;\t|]) *+(?:"[^"]*+")++|[^\r\n])*+(\r*+\n|\r)')


class _Header(NamedTuple):
    names: list[str]
    separator: bytes
    is_crlf: bool
    end: int


def read_delimited(file: DataFile, options: ReadOptions) -> Iterator[Chunk]:
    """Stream a file of delimited text. Every cell is text, and an empty one is null."""
    blocks = read_text(file, options.decoding.encoding, BLOCK_BYTES)
    head = b""
    while len(head) <= _HEADER_BYTES and (block := next(blocks, None)) is not None:
        head += block
    if len(head) <= _HEADER_BYTES and not head.strip():
        return
    # If lines end in a carriage return, exchanging it with the line feed gives the usual endings.
    first_line = _FIRST_LINE.match(head, 0, _HEADER_BYTES)
    if is_swapped := first_line is not None and first_line[1] == b"\r":
        head = head.translate(_SWAP_ENDINGS)
        blocks = (block.translate(_SWAP_ENDINGS) for block in blocks)
    head_lines = head if head.endswith(b"\n") else head + b"\n"
    header = _find_header(head_lines, options, file.name)
    line = head_lines.count(b"\n", 0, header.end) + 1
    parser = _BlockParser(header, line, is_swapped, options, file.name)
    offsets = range(header.end, len(head), BLOCK_BYTES)
    blocks = chain((head[offset : offset + BLOCK_BYTES] for offset in offsets), blocks)
    text = next(blocks, b"")
    for block in chain(blocks, [None]):
        if block is None and not text.endswith(b"\n"):
            text += b"\n"
        chunk, remainder = parser.parse_block(text, is_last=block is None)
        yield chunk
        text = remainder + (block or b"")


def _find_header(text: bytes, options: ReadOptions, file: str) -> _Header:
    """Return the first row that has the requested columns, if only titles precede it.

    Of several separators that would do, the one that gives most names is used.
    """
    text = text[: text.rfind(b"\n", 0, _HEADER_BYTES) + 1]
    escape = options.decoding.quote_escape
    splitters = {each: RowSplitter(each, MAX_COLUMNS + 1, escape) for each in _SEPARATORS}
    earlier_rows: list[tuple[bytes, list[str]]] = []
    start = 0
    line = 1
    while start < len(text) and line <= HEADER_LINES:
        end = text.index(b"\n", start) + 1
        if not text[start:end].isspace():
            records = {
                separator: splitter.default_dialect.split_cells(text, start, len(text))
                for separator, splitter in splitters.items()
            }
            rows = {separator: _decode_names(record, file) for separator, record in records.items()}
            for separator, names in sorted(rows.items(), key=lambda item: -len(item[1])):
                if not has_columns(names, required := list_required_names(names, options)):
                    continue
                is_one_column = all(len(row) == 1 for row in rows.values())  # like any title
                if any(
                    is_one_column or could_be_header(row, rows[row_separator], required)
                    for row_separator, row in earlier_rows
                ):
                    titles = [row for _, row in earlier_rows]
                    raise create_late_header_error(titles, required, file, line)
                end = records[separator].end
                return _Header(names, separator, text.endswith(b"\r\n", 0, end), end)
            earlier_rows += rows.items()
            if not all(splitter.is_closed(text[start:end]) for splitter in splitters.values()):
                if any(sum(map(bool, row)) > 1 for _, row in earlier_rows):
                    break  # The table has begun, and the next lines may be the text of a cell.
                end = max(record.end for record in records.values())
        line += text.count(b"\n", start, end)
        start = end
    if b"\0" in text[:1000]:
        raise InputError(
            f"{file} does not look like text. Name its encoding with --encoding, such as "
            "utf-16-le, or correct its suffix."
        )
    if not earlier_rows:
        raise InputError(
            f"{file} has no header within the limit of {HEADER_LINES:,} lines and "
            f"{_HEADER_BYTES >> 20} MB. Start it with a line that names the columns."
        )
    candidates = [row for _, row in earlier_rows[: 20 * len(_SEPARATORS)]]
    required = list_required_names(chain.from_iterable(candidates), options)
    raise create_missing_column_error(candidates, required, file)


def _decode_names(record: Record, file: str) -> list[str]:
    if len(record.cells) > MAX_COLUMNS:
        raise InputError(
            f"{file} has more than the limit of {MAX_COLUMNS:,} columns. Export fewer of them."
        )
    return [cell.decode() for cell in record.cells]


class _BlockParser:
    """Parses the lines after a header, block by block."""

    def __init__(
        self, header: _Header, line: int, is_swapped: bool, options: ReadOptions, file: str
    ) -> None:
        self._header = header
        self._line = line
        self._is_swapped = is_swapped
        self._options = options
        self._file = file
        self._width = len(header.names)
        self._escape = options.decoding.quote_escape
        self._projection = Projection(header.names, options, file)
        self._splitter = RowSplitter(header.separator, self._width, self._escape)
        comma = re.escape(header.separator)
        bare = rb'[^"%b\r\n]*+' % comma
        unquoted = rb"%b(?:%b%b){0,%d}+%b*+\r?\n" % (bare, comma, bare, self._width - 1, comma)
        self._unquoted_lines = re.compile(rb"(?:(?![ \t\r]*+\n)%b){1,256}+" % unquoted)

    def parse_block(self, text: bytes, *, is_last: bool) -> tuple[Chunk, bytes]:
        """Return the whole rows of `text`, and the remainder."""
        separator = self._header.separator.decode()
        indices = self._projection.indices
        reader = _tempreg.RegularRecordReader(separator, self._width, indices, self._line)
        ragged_lines, end = self._read_rows(reader, text[: text.rfind(b"\n") + 1], is_last)
        if len(text) - end > MAX_LINE_BYTES:
            raise self._create_row_error(LONG_LINE, is_about_quotes=True)
        buffers, line_buffer, count_buffer = reader.copy_buffers()
        lines = np.frombuffer(line_buffer, np.int64)
        cells = {i: self._create_column(*each) for i, each in zip(indices, buffers, strict=True)}
        errors = DecodeError.RAGGED.where(np.isin(lines, ragged_lines))
        chunk = self._projection.project_cells(cells, lines, errors)
        embedded_row_counts = np.frombuffer(count_buffer, np.int64)
        if len(rows := np.flatnonzero(embedded_row_counts)):
            note = (
                f"The row on line {lines[rows[0]]:,} of {self._file} has a quoted cell with "
                f"{embedded_row_counts[rows[0]]:,} lines that look like rows. It was read as one "
                "cell."
            )
            note += f" Later rows with such a cell: {len(rows) - 1:,}." if len(rows) > 1 else ""
            chunk = replace(chunk, notes=(note,))
        return chunk, text[end:]

    def _create_column(self, validity: bytes, offsets: bytes, content: bytes) -> pa.Array:
        """Wrap the reader's buffers. Line breaks become line feeds, except in rows to copy."""
        content = content.translate(_SWAP_ENDINGS) if self._is_swapped else content
        buffers = list(map(pa.py_buffer, (validity, offsets, content)))
        column = pa.Array.from_buffers(pa.large_string(), len(offsets) // 8 - 1, buffers)
        if self._options.reads_all_columns or not may_contain_carriage_return(column):
            return column
        return pc.replace_substring_regex(column, "\r\n?", "\n")

    def _read_rows(
        self, reader: _tempreg.RegularRecordReader, text: bytes, is_last: bool
    ) -> tuple[list[int], int]:
        """Pass every whole row to `reader`. Return the lines of ragged rows, and the end offset."""
        ragged_lines = []
        start = added_bytes = 0
        while True:
            if self._escape != "backslash":
                start = reader.read(text, start, self._escape == "double")
            # The compiled reader does not unescape backslashes, so it must stop before a pair.
            elif size := reader.read(
                text[start : start + _WINDOW_BYTES].split(b"\\\\")[0], 0, False
            ):
                start += size
                continue
            self._line = reader.line
            if unquoted := self._unquoted_lines.match(text, start):
                regular_rows = self._pad_lines(unquoted[0])
                end = unquoted.end()
            elif start < len(text) and (record := self._split_row(text, start, is_last)):
                surplus = text[record.cell_ends[-1] : record.end].rstrip(b"\r\n")
                is_ragged = bool(surplus.strip(b' "\r\n' + self._header.separator))
                regular_rows = self._rewrite_row(record, surplus, is_ragged)
                ragged_lines += [self._line] if is_ragged and self._width > 1 else []
                end = record.end
            else:
                return ragged_lines, start
            added_bytes += len(regular_rows) - (end - start)
            if end + added_bytes > 8 * max(
                len(text), 1 << 20
            ):  # Empty cells would fill the memory.
                raise self._create_row_error(
                    "and those around it lack nearly all the header's cells"
                )
            size = reader.read(regular_rows, 0, True)
            assert size == len(regular_rows)
            start = end

    def _pad_lines(self, lines: bytes) -> bytes:
        """Add or remove empty cells at the end of `lines`, which have no quotes."""
        separator = self._header.separator
        rows = (line.rstrip(separator) for line in lines.splitlines())
        return b"".join(
            [row + separator * (self._width - 1 - row.count(separator)) + b"\n" for row in rows]
        )

    def _split_row(self, text: bytes, start: int, is_last: bool) -> Record | None:
        try:
            return self._splitter.split_row(text, start, is_last=is_last)
        except QuotingError as error:
            raise self._create_row_error(str(error), is_about_quotes=True) from None

    def _rewrite_row(self, record: Record, surplus: bytes, is_ragged: bool) -> bytes:
        """Return a regular record. A ragged row's `surplus` joins its last cell, for copying."""
        # A writer that ends lines with both characters quotes either, and one that leaves a
        # carriage return unquoted still writes the right number of cells.
        if (record.has_bare_return or b"\r" in surplus) and (self._header.is_crlf or is_ragged):
            cause = "has a line break outside quotes that differs from the header's"
            raise self._create_row_error(cause)
        separator = self._header.separator
        cells = record.cells
        if is_ragged:
            cells = [*cells[:-1], cells[-1] + separator + surplus]
        quoted = separator.join([b'"%b"' % cell.replace(b'"', b'""') for cell in cells])
        return quoted + separator * (self._width - len(cells)) + b"\n"

    def _create_row_error(self, cause: str, *, is_about_quotes: bool = False) -> InputError:
        remedy = "Correct or remove that row, or export the table as Parquet or JSON Lines."
        if is_about_quotes:
            remedy += " If the row is valid, set --quote-escape to double or, for Spark, backslash."
        return InputError(f"The row on line {self._line:,} of {self._file} {cause}. {remedy}")
