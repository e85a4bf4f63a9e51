"""Conversion of cells to numbers, durations and embeddings. NaN is missing, infinity is invalid."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tempreg.io.cells import apply_by_type, factorize, format_cells, is_list, is_numeric, is_text
from tempreg.io.normalization import MISSING_MARKERS

BOOLEAN_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
BOOLEAN_SPELLINGS = BOOLEAN_WORDS | {"t": "1", "y": "1", "1": "1", "f": "0", "n": "0", "0": "0"}

# Stored digests depend on this set, so it cannot be replaced by MISSING_MARKERS.
_MISSING = MISSING_MARKERS - {"nat", "nil", "(null)", "undefined"} | {"", "#div/0!"}
_SYMBOLS = str.maketrans("\N{MINUS SIGN}", "-", "$€£¥")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_OTHER_MARK = {".": ",", ",": "."}
_PLAIN = {m: rf"-?(?:[0-9]+(?:[{m}][0-9]*)?|[{m}][0-9]+)(?:[eE][-+]?[0-9]+)?" for m in ".,"}
_GROUPED = r"-?[1-9][0-9]{{0,2}}(?:[{} '\u00a0\u202f][0-9]{{3}})+(?:[{}][0-9]+)?"
_NUMBER = {m: re.compile(f"{_PLAIN[m]}|{_GROUPED.format(_OTHER_MARK[m], m)}") for m in ".,"}

_AMOUNT = r"\d{1,15}(?:\.\d{1,15})?"
_DURATIONS = (
    re.compile(  # ISO 8601
        rf"(?P<sign>-)?p(?=.*\d)(?:(?P<days>-?{_AMOUNT})d)?"
        rf"(?:t(?:(?P<hours>{_AMOUNT})h)?(?:(?P<minutes>{_AMOUNT})m)?(?:(?P<seconds>{_AMOUNT})s)?)?"
    ),
    re.compile(  # pandas, Python and PostgreSQL, in which the days have a separate sign
        rf"(?:(?P<days>-?{_AMOUNT}) days?,? ?)?(?:(?P<clock_sign>[-+])?(?P<hours>\d{{1,15}})"
        r":(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:\.\d{1,15})?))?)?"
    ),
)
_UNIT_SECONDS = {"hours": 3_600, "minutes": 60, "seconds": 1}
_ITEM_WRAPPERS = r"(?:Decimal|np\.float\d\d)\(|['\")]"


def read_numbers(column: pa.Array, mark: str, *, is_legacy: bool = False) -> NDArray[np.float32]:
    """Convert a column whose text has the decimal `mark`.

    Percentages and booleans are numbers too, unless `is_legacy`.
    """
    return apply_by_type(column, lambda part: (to_float32(_read_floats(part, mark, is_legacy)),))[0]


def is_missing(text: str) -> bool:
    """Return True if a cell is empty or holds a marker such as NULL."""
    return text.strip().lower() in _MISSING


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Round to single precision, with one zero and one NaN, since rows are digested as bytes."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float64, copy=False).astype(np.float32, "C") + np.float32(0)
    rounded[np.isnan(rounded)] = np.nan
    return rounded


def _read_floats(column: pa.Array, mark: str, is_legacy: bool) -> NDArray[Any]:
    if is_numeric(column):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if not is_text(column):
        column = pa.array(format_cells(column), pa.large_string())
        mark = "."
    values = _cast_plain_numbers(column, mark)
    if len(rows := np.flatnonzero(np.isnan(values))):
        cells = column.take(rows).fill_null("")
        # The other mark is valid only between thousands. Finding such cells here is faster.
        pattern = f"^-?[0-9]*[{_OTHER_MARK[mark]}]([0-9]{{1,2}}|[0-9]{{4,}})$"
        has_other_mark = np.asarray(pc.match_substring_regex(cells, pattern))
        texts, codes = factorize(cells.filter(~has_other_mark))
        numbers = np.array([_parse_number(text, mark, is_legacy) for text in texts])
        values[rows[has_other_mark]] = np.inf
        values[rows[~has_other_mark]] = numbers[codes]
    return values


def _cast_plain_numbers(texts: pa.Array, mark: str) -> NDArray[np.float64]:
    """Convert the texts without a symbol, space or thousands separator. Others become NaN."""
    if mark == ".":
        with suppress(pa.ArrowInvalid):
            texts[:8].cast(pa.float64())  # A cast that fails on every cell is slow.
            return np.array(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))
    plain = pc.if_else(pc.match_substring_regex(texts, f"^{_PLAIN[mark]}$"), texts, None)
    plain = plain if mark == "." else pc.replace_substring(plain, mark, ".")
    return np.array(plain.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _parse_number(text: str, mark: str, is_legacy: bool) -> float:
    if is_missing(text):
        return np.nan
    if not is_legacy and (digit := BOOLEAN_SPELLINGS.get(text.strip().lower())):
        return float(digit)
    text = text.translate(_SYMBOLS).strip().removeprefix("+")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    is_percentage = not is_legacy and text.endswith("%")
    text = text[:-1].rstrip() if is_percentage else text
    if not _NUMBER[mark].fullmatch(text):
        return np.inf
    number = float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))
    return number / 100 if is_percentage else number


def read_durations(column: pa.Array) -> NDArray[np.float32]:
    """Convert a column of durations, or of times of day, to seconds."""
    if pa.types.is_duration(column.type):
        return to_float32(column.to_numpy(zero_copy_only=False) / np.timedelta64(1, "s"))
    texts, codes = factorize(column)
    return to_float32(np.array([_parse_duration(text.strip().lower()) for text in texts]))[codes]


def _parse_duration(text: str) -> float:
    if not text or text in MISSING_MARKERS:
        return np.nan
    if not (match := _DURATIONS[0].fullmatch(text) or _DURATIONS[1].fullmatch(text)):
        return np.inf
    parts = match.groupdict("0")
    clock = sum(float(parts[unit]) * length for unit, length in _UNIT_SECONDS.items())
    seconds = float(parts["days"]) * 86_400 + (-clock if parts.get("clock_sign") == "-" else clock)
    return -seconds if parts.get("sign") == "-" else seconds


def read_vectors(column: pa.Array, *, is_legacy: bool) -> tuple[pa.Array, NDArray[np.int64]]:
    """Convert a column of one type to lists of numbers, and return them with their lengths."""
    if not (is_list(column) and is_numeric(column.values)):
        texts = pc.utf8_trim_whitespace(pa.array(format_cells(column), pa.large_string()))
        if not is_legacy:  # PostgreSQL writes braces, and pandas writes each item's repr.
            texts = pc.replace_substring_regex(texts, r"^\{([^:]*)\}$", r"[\1]")
            texts = pc.replace_substring_regex(texts, _ITEM_WRAPPERS, "")
        inner = pc.if_else(pc.starts_with(texts, "["), pc.utf8_trim(texts, "[] \n"), None)
        items = pc.ascii_split_whitespace(pc.replace_substring(inner.fill_null(""), ",", " "))
        numbers = pa.array(_read_floats(items.values, ".", is_legacy=True))
        column = pa.LargeListArray.from_arrays(items.offsets, numbers, mask=inner.is_null())
    return column, np.array(pc.list_value_length(column).fill_null(0), np.int64)


def read_embeddings(column: pa.Array, width: int, *, is_legacy: bool) -> NDArray[np.float32]:
    """Convert a column to a matrix. A cell that is not `width` numbers gives a row of NaN."""

    def read_part(part: pa.Array) -> tuple[NDArray[np.float32]]:
        vectors, lengths = read_vectors(part, is_legacy=is_legacy)
        matrix = np.full((len(part), width), np.nan, np.float32)
        values = vectors.filter(lengths == width).flatten().to_numpy(zero_copy_only=False)
        matrix[lengths == width] = to_float32(values).reshape(-1, width)
        return (matrix,)

    return apply_by_type(column, read_part)[0]
