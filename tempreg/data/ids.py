"""Row ids: which are exact enough to merge rows, and files that list them."""

import re
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tempreg.errors import InputError
from tempreg.io.cells import format_cells, is_rounded
from tempreg.io.chunk import ReadOptions
from tempreg.io.columns import MissingColumnError
from tempreg.io.formats.text import read_whole_lines
from tempreg.io.normalization import MISSING_MARKERS
from tempreg.io.reading import Location, format_locations, read_chunks
from tempreg.io.storage.files import find_files
from tempreg.settings.dataset import DecodingOptions


class IdForm(IntEnum):
    """What an id's cell shows about its precision."""

    EXACT = 0
    INEXACT = 1
    LONG = 2
    """A number with more than the 15 significant digits that a spreadsheet keeps."""
    PADDED = 3
    """A number that has only zeros after those."""


_PATTERNS = {
    IdForm.LONG: r"^\d{16,}$",
    IdForm.PADDED: r"^[1-9]\d{14}0+$",
    IdForm.INEXACT: r"^-?(\d([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d+|\d{16,}\.0+)$",  # 5.70E+17
}


def classify_ids(column: pa.Array, texts: list[str]) -> NDArray[np.uint8]:
    """Return the `IdForm` of each cell of a column, given its `texts`."""
    cells = pc.utf8_trim_whitespace(pa.array(texts, pa.large_string()))
    forms = np.zeros(len(texts), np.uint8)
    for form, pattern in _PATTERNS.items():
        forms[np.asarray(pc.match_substring_regex(cells, pattern))] = form
    is_marker = pc.is_in(pc.ascii_lower(cells), pa.array(sorted(MISSING_MARKERS)))
    forms[np.asarray(is_marker) | is_rounded(column)] = IdForm.INEXACT
    return forms


def find_inexact_ids(forms: NDArray[np.uint8], parts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return True for each id that is a marker such as NULL, or was rounded.

    An id that ends in zeros was rounded only if all long ids of its period and source group do.
    """
    is_inexact: NDArray[np.bool_] = forms == IdForm.INEXACT
    padded = np.flatnonzero(forms == IdForm.PADDED)
    is_inexact[padded] = ~np.isin(parts[padded], parts[forms == IdForm.LONG])
    return is_inexact


def read_ids(path: Location, column: str, decoding: DecodingOptions | None = None) -> list[str]:
    """Read the distinct ids in a table that has `column`, or in a text file with one per line."""
    decoding = decoding or DecodingOptions()
    try:
        chunks = read_chunks(
            path, ReadOptions([column], reads_all_columns=False, decoding=decoding)
        )
        texts = [text for chunk in chunks for text in format_cells(chunk.columns[column])]
    except MissingColumnError:
        texts = []
        for file in find_files([path]):
            if file.format != "delimited":
                raise
            for line in b"".join(read_whole_lines(file, decoding.encoding)).split(b"\n"):
                texts += line.decode().split("\r")
        if any(re.search("[,;\t]", text.strip()) for text in texts[:1]):
            raise  # a table after all, with other columns
        texts = [text.strip().strip('"') for text in texts]
    if not (ids := list(dict.fromkeys(filter(None, map(str.strip, texts))))):
        raise InputError(f"There are no ids in {format_locations(path)[0]}. Write one per line.")
    return ids
