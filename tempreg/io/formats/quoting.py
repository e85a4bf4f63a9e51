r"""The boundaries of cells in delimited text.

Most programs write a quote inside a quoted cell as ``""``, and Spark writes ``\"``. Rows must not
choose the dialect for one another, so without --quote-escape each row is parsed in both. The
writer's dialect always gives a well-formed row. Hence, if only one does, it is the writer's, and
the next row starts at its true offset. If both do and they disagree, either could be a forgery.

All text here ends in a line feed. Carriage returns before one belong to the line ending, and any
other is an ordinary character.
"""

import re
from functools import partial
from itertools import islice
from typing import NamedTuple

# For each escape: the pattern of a quoted cell's content, and the function that unescapes it.
_ESCAPES = {
    "double": (rb'[^"]*+(?:""[^"]*+)*+', partial(re.compile(rb'"(")').sub, rb"\1")),
    "backslash": (
        rb'[^"\\]*+(?:\\[\s\S][^"\\]*+)*+',
        partial(re.compile(rb'\\(["\\])').sub, rb"\1"),
    ),
}


class QuotingError(ValueError):
    """A row's end is ambiguous. The message continues a sentence about the row."""


class Record(NamedTuple):
    """The cells of a row."""

    cells: list[bytes]
    cell_ends: list[int]
    end: int
    """The offset of the next row."""
    has_bare_return: bool
    """Whether a carriage return is outside quotes, other than at the end."""


class Dialect:
    """One escape, for rows of `width` cells. Only a quote at the start of a cell opens one."""

    def __init__(self, separator: bytes, width: int, escape: str) -> None:
        self._width = width
        content, self._unescape = _ESCAPES[escape]
        comma = re.escape(separator)
        bare = rb"[^%b\n]*+" % comma
        cell = rb'(?: *+"%b" *+|(?! *+")%b)' % (content, bare)
        padding = rb'(?:%b *+(?:"")?)*+\r*+\n' % comma
        closed = rb'(?: *+"%b"|(?! *+"))%b' % (content, bare)
        self._cell = re.compile(rb'(?: *+"(%b)" *+|(%b))(%b|\r*+\n)' % (content, bare, comma))
        self.whole_row = re.compile(rb"%b(?:%b%b){%d}+%b" % (cell, comma, cell, width - 1, padding))
        self.open_row = re.compile(rb'(?:%b%b){0,%d}+ *+"%b\Z' % (cell, comma, width - 1, content))
        self.closed_line = re.compile(rb"%b(?:%b%b)*+\n" % (closed, comma, closed))

    def split_cells(self, text: bytes, start: int, stop: int) -> Record:
        """Return up to `width` cells. A quote that does not enclose a whole cell is a character."""
        cells = []
        ends = []
        has_bare_return = False
        for match in islice(self._cell.finditer(text, start, stop), self._width):
            quoted, bare, terminator = match.groups()
            is_last = terminator.endswith(b"\n")
            if quoted is None:
                cells.append(bare.rstrip(b"\r") if is_last else bare)
                has_bare_return |= b"\r" in cells[-1]
            else:
                cells.append(self._unescape(quoted))
            ends.append(match.end())
            if is_last:
                break
        return Record(cells, ends, text.index(b"\n", ends[-1] - 1) + 1, has_bare_return)


class RowSplitter:
    """Splits rows in the dialect of `escape`, or in either if that is None."""

    def __init__(self, separator: bytes, width: int, escape: str | None) -> None:
        self._dialects = [Dialect(separator, width, e) for e in ([escape] if escape else _ESCAPES)]
        self.default_dialect = self._dialects[0]

    def is_closed(self, line: bytes) -> bool:
        """Return whether every quote that opens a cell of `line` closes on it, in each dialect."""
        return b'"' not in line or all(each.closed_line.match(line) for each in self._dialects)

    def split_row(self, text: bytes, start: int, *, is_last: bool) -> Record | None:
        """Return the row at `start`, or None if that depends on what follows `text`."""
        stop = text.index(b"\n", start) + 1
        line = text[start:stop]
        if b'"' in line:
            if not is_last and any(each.open_row.match(text, start) for each in self._dialects):
                return None
            rows = [
                dialect.split_cells(text, start, match.end())
                for dialect in self._dialects
                if (match := dialect.whole_row.match(text, start))
            ]
            if rows and rows[0].cell_ends != rows[-1].cell_ends:
                raise QuotingError('has a \\" that could either end a cell or stand inside it')
            if rows:
                return rows[0]
            if not (self.is_closed(line) or (is_last and stop == len(text))):
                raise QuotingError(
                    "opens a quote that runs into the lines below without making a whole row, "
                    "so those could be either rows or text"
                )
        return self.default_dialect.split_cells(text, start, stop)
