"""Conversion of cells to times: whole seconds since 1970 on the wall clock of the time zone."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.limits import YEARS
from tempreg.data.numbers import to_float32
from tempreg.data.period import DAY_SECONDS, Period, compute_ordinals
from tempreg.data.rejected_rows import RowError
from tempreg.io.cells import apply_by_type, factorize, is_text
from tempreg.io.chunk import Chunk
from tempreg.io.normalization import MISSING_MARKERS, strip_zero_fraction
from tempreg.settings.dataset import DatasetSchema

TICKS_PER_SECOND = {"epoch-s": 1, "epoch-ms": 10**3, "epoch-us": 10**6, "epoch-ns": 10**9}
DATE_ORDERS = ("day-first", "month-first")
NUMBER = re.compile(r"-?[0-9]{1,20}(?:[.,][0-9]+)?(?:[eE]\+?[0-9]{1,2})?")

_DAY_NUMBER_OF_1970 = {"spreadsheet": 25_569, "sas": 3_653}
_NUMERIC_FORMATS = {"index", *TICKS_PER_SECOND, *_DAY_NUMBER_OF_1970}
_START, _STOP = (np.datetime64(str(y), "s").astype(np.int64) for y in (YEARS.start, YEARS.stop))
# The sentinels exceed every time and every index, so that one array holds times and errors.
_MAX_SECONDS, _UNREADABLE, _MISSING = range(10**15, 10**15 + 3)

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4], str(number), f"{number:02}")
}
# The zones of RFC 5322. Other abbreviations are ambiguous.
_ZONES = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "edt": -4, "est": -5, "cdt": -5, "cst": -6}
_ZONES |= {"mdt": -6, "mst": -7, "pdt": -7, "pst": -8}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_YEAR = r"(?P<year>\d{4})"
_ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?:(?:t|,? (?:at )?)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?"
    rf" ?(?P<half>[ap]m)? ?(?P<zone>{'|'.join(_ZONES)})?"
    r" ?(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>[0-5]\d)?)?(?: \(.*\))?)?"
)
_UNAMBIGUOUS = (
    rf"{_YEAR}[-/.](?P<month>\d\d?|[a-z]{{3,9}})[-/.]{_DAY}{_CLOCK}",
    rf"{_DAY}[-/ ]?{_NAME},?[-/ ]?{_ANY_YEAR}{_CLOCK}",
    rf"{_NAME}[- ]{_DAY},?[- ]{_YEAR}{_CLOCK}",
    rf"{_NAME} {_DAY}{_CLOCK} ?{_YEAR}",
    rf"{_NAME},?[- ]{_YEAR}",
    rf"{_YEAR}(?:[-/](?P<month>\d\d?)|-?q(?P<quarter>[1-4]))?",
)
_ORDERED = {
    "iso": (),
    "day-first": (rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_ANY_YEAR}{_CLOCK}",),
    "month-first": (rf"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.]{_ANY_YEAR}{_CLOCK}",),
}
_PATTERNS = {
    order: [re.compile(_WEEKDAY + pattern, re.ASCII) for pattern in (*patterns, *_UNAMBIGUOUS)]
    for order, patterns in _ORDERED.items()
}
# Other unambiguous notations, each with a replacement that one of the patterns matches.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^\[(.*)\]$", r"\1"),  # Apache and nginx logs
        (r"^(\d\d?/?[a-z]{3}/?(?:\d\d){1,2}):", r"\1 "),  # the same, and SAS
        (r"(z|[-+]\d\d:\d\d)\[[-+\w/]+\]$", r"\1"),  # Java's ZonedDateTime
        (r"([-+]\d{4}) [a-z]{3,5}$", r"\1"),  # Go
        (r"(?<![:\d])(\d\d?) ?(?=[ap]\.?m\.?$)", r"\1:00 "),  # Django omits zero minutes
        (r"([ap])\.m\.", r"\1m"),
        (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일] ?(?=\d|$)", r"\1-\2-\3 "),
        (r"^(\d{4}):(\d\d):(\d\d) ", r"\1-\2-\3 "),  # Exif
    )
]
_SUGGESTED_DATES = ["%b-%y", "%b %y", "%Y%m", "%m/%Y", "%m-%Y", "%m.%Y", "%Y%m%d", "%Y-%m-%d"]
_SUGGESTED_DATES += ["%Y_%m_%d", "%Y-%j", "%b %d, %y", "%b %d %y"]
_SUGGESTED_CLOCKS = ("", "%H", "%H%M", "%H%M%S", " %H%M", "_%H%M%S", "-%H.%M.%S.%f", " %H.%M.%S")


def read_times(
    column: pa.Array, schema: DatasetSchema
) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Return each cell's time, or its number for index periods, and its `RowError`."""
    time_format = "index" if schema.period == "index" else schema.time_format or "iso"
    return _read_seconds(column, time_format, schema)


def read_datetimes(column: pa.Array, schema: DatasetSchema) -> NDArray[np.float32]:
    """Convert a feature to seconds. A placeholder such as 9999-12-31 is NaN; invalid is inf."""
    time_format = schema.time_format or "iso"
    time_format = "iso" if time_format in _NUMERIC_FORMATS else time_format
    seconds, errors = _read_seconds(column, time_format, schema)
    fallback = np.where(errors == RowError.UNREADABLE_TIME, np.inf, np.nan)
    return to_float32(np.where(errors == RowError.NONE, seconds, fallback))


def read_chunk_times(
    chunk: Chunk, schema: DatasetSchema
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint8]]:
    """Return each row's time, period ordinal and `RowError`. The period must fit its partition."""
    seconds = np.zeros(len(chunk), np.int64)
    errors = np.zeros(len(chunk), np.uint8)
    if schema.time is not None:
        seconds, errors = read_times(chunk.columns[schema.time], schema)
    ordinals = compute_ordinals(seconds, schema.period)
    if (text := chunk.partition_time) is not None:
        (start,), (error,) = read_times(pa.array([text]), schema)
        stop = start + 1
        if schema.period != "index" and re.fullmatch(r"\d{4}(-\d\d(-\d\d)?|\d{4})?", text):
            unit = {4: "Y", 7: "M"}.get(len(text), "D")
            end = start.astype("M8[s]").astype(f"M8[{unit}]") + np.array(1, f"m8[{unit}]")
            stop = end.astype("M8[s]").astype(np.int64)
        first, last = compute_ordinals(np.array([start, stop - 1]), schema.period)
        is_outside = bool(error) | (ordinals < first) | (ordinals > last)
        errors[is_outside & (errors == RowError.NONE)] = RowError.PARTITION_MISMATCH
    return seconds, ordinals, errors


def find_swapped_dates(
    column: pa.Array, errors: NDArray[np.uint8], schema: DatasetSchema
) -> NDArray[np.bool_]:
    """Return True for each unreadable cell that is a date with the day and month exchanged.

    A format that reads no ambiguous dates cannot misread any, so it has none.
    """
    is_swapped = np.zeros(len(column), np.bool_)
    rows = np.flatnonzero(errors == RowError.UNREADABLE_TIME)
    if len(rows) and (schema.time_format in DATE_ORDERS or "%" in (schema.time_format or "")):
        texts, codes = factorize(column.take(rows))
        is_date = [any(parse_time(text.strip(), order) for order in DATE_ORDERS) for text in texts]
        is_swapped[rows] = np.array(is_date)[codes]
    return is_swapped


def suggest_time_format(texts: Sequence[str]) -> str | None:
    """Return a common `strptime` pattern that reads all of `texts`, if there is one."""
    for pattern in (day + clock for clock in _SUGGESTED_CLOCKS for day in _SUGGESTED_DATES):
        with suppress(ValueError):
            times = [datetime.strptime(text, pattern) for text in texts]
            # strptime accepts fields that are too short, so the length must match too.
            if [len(t.strftime(pattern)) for t in times if t.year in YEARS] == [*map(len, texts)]:
                return pattern
    return None


def cast_timestamps(column: pa.Array) -> pa.Array | None:
    """Return a column as dates or timestamps if it has that type or is wholly in ISO 8601."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return column
    for zone in (None, "UTC") if is_text(column) else ():  # `parse_time` gives the same values.
        with suppress(pa.ArrowInvalid):
            column[:8].cast(pa.timestamp("us", zone))  # A cast that fails on every cell is slow.
            return column.cast(pa.timestamp("us", zone))
    return None


def parse_time(text: str, time_format: str, *, is_legacy: bool = False) -> datetime | None:
    """Parse trimmed text that is in `time_format` or in an unambiguous notation."""
    if len(text) > 100:
        return None
    if "%" in time_format:
        with suppress(ValueError):
            return datetime.strptime(text, time_format)
    if len(text) == 8 or not text[:9].isdigit():  # Python would find a date in a longer number.
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    text = " ".join(text.lower().split())
    if (time := _match_patterns(text, time_format)) or is_legacy:
        return time
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _match_patterns(text.rstrip(), time_format)


def _match_patterns(text: str, time_format: str) -> datetime | None:
    with suppress(ValueError, KeyError):
        for pattern in _PATTERNS.get(time_format, _PATTERNS["iso"]):
            if match := pattern.fullmatch(text):
                return _build_datetime({k: part for k, part in match.groupdict().items() if part})
    return None


def _build_datetime(parts: dict[str, str]) -> datetime:
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 2000 if year < 69 else 1900  # as in POSIX
    month = _MONTHS[parts["month"]] if "month" in parts else 3 * int(parts.get("quarter", 1)) - 2
    hour, minute, second = (int(parts.get(name, 0)) for name in ("hour", "minute", "second"))
    if "half" in parts:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    zone = None
    if "sign" in parts:
        offset = timedelta(hours=int(parts["hours"]), minutes=int(parts.get("minutes", 0)))
        zone = timezone(-offset if parts["sign"] == "-" else offset)
    elif "zone" in parts:
        zone = timezone(timedelta(hours=_ZONES[parts["zone"]]))
    second -= second == 60  # a leap second
    return datetime(year, month, int(parts.get("day", 1)), hour, minute, second, tzinfo=zone)


def _read_seconds(
    column: pa.Array, time_format: str, schema: DatasetSchema
) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    def read_part(part: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        needs_parser = time_format == "index" or ("%" in time_format and is_text(part))
        if not needs_parser and (typed := cast_timestamps(part)) is not None:
            times = typed.to_numpy(zero_copy_only=False).astype("M8[s]")
            values = times.astype(np.int64).clip(-_MAX_SECONDS, _MAX_SECONDS)
            has_zone = getattr(typed.type, "tz", None) is not None
            return np.where(np.isnat(times), _MISSING, values), np.full(len(typed), has_zone)
        texts, codes = factorize(part)
        pairs = [_parse_seconds(t.strip(), time_format, schema.has_legacy_rules) for t in texts]
        parsed = np.array(pairs, np.int64).reshape(-1, 2)[codes]
        return parsed[:, 0], parsed[:, 1].astype(np.bool_)

    seconds, is_utc = apply_by_type(column, read_part)
    errors = np.zeros(len(column), np.uint8)
    if time_format != "index":
        errors[(seconds < _START) | (seconds >= _STOP)] = RowError.STRAY_TIME
    errors[seconds == _UNREADABLE] = RowError.UNREADABLE_TIME
    errors[seconds == _MISSING] = RowError.NO_TIME
    seconds = np.where(errors, 0, seconds)
    if schema.timezone != "UTC" and is_utc.any():
        instants = pd.DatetimeIndex(seconds[is_utc].astype("M8[s]"), tz=UTC)
        local = instants.tz_convert(ZoneInfo(schema.timezone)).tz_localize(None)
        seconds[is_utc] = local.to_numpy().astype(np.int64)
    return seconds, errors


def _parse_seconds(text: str, time_format: str, is_legacy: bool) -> tuple[int, bool]:
    """Return the seconds since 1970, and whether they count in UTC and not on the wall clock."""
    if not text or text.lower() in MISSING_MARKERS or text.startswith("0000-00-00"):
        return _MISSING, False
    if time_format in _NUMERIC_FORMATS and NUMBER.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if time_format == "index":
            is_index = abs(number) < _MAX_SECONDS and number == int(number)
            return int(number) if is_index else _UNREADABLE, False
        if time_format in TICKS_PER_SECOND:
            seconds = math.floor(number / TICKS_PER_SECOND[time_format])
        else:  # A fraction of a day is rarely a whole number of seconds.
            seconds = round((number - _DAY_NUMBER_OF_1970[time_format]) * DAY_SECONDS)
        return max(-_MAX_SECONDS, min(seconds, _MAX_SECONDS)), time_format in TICKS_PER_SECOND
    time = parse_time(strip_zero_fraction(text), time_format, is_legacy=is_legacy)
    if time is None or time_format == "index":
        return _UNREADABLE, False
    elapsed = time - datetime(1970, 1, 1, tzinfo=time.tzinfo and UTC)
    return elapsed.days * DAY_SECONDS + elapsed.seconds, time.tzinfo is not None


@dataclass(frozen=True)
class TimeFilter:
    """The oldest period that a run needs. Only a row's own time, read as usual, excludes it."""

    period: Period
    schema: DatasetSchema

    @property
    def column(self) -> str:
        """The column of times."""
        return str(self.schema.time)

    @property
    def note(self) -> str:
        """What a summary says about it."""
        return (
            f"Rows before {self.period} were skipped, since this vote does not need them. To "
            "compare them with the sealed rows too, add --full-scan."
        )

    def is_older(self, times: pa.Array) -> NDArray[np.bool_]:
        """Return True for each cell that holds a valid, earlier time."""
        seconds, errors = read_times(times, self.schema)
        ordinals = compute_ordinals(seconds, self.period.unit)
        return np.asarray((errors == RowError.NONE) & (ordinals < self.period.ordinal))

    def get_lower_bound(self, data_type: pa.DataType) -> datetime | date | int | None:
        """Return a value below which every cell of a type is older, if its order is that of time.

        Text has none: a column may spell its dates in several ways.
        """
        if self.period.unit == "index":
            return self.period.ordinal if pa.types.is_integer(data_type) else None
        days = min(max(self.period.first_day, -100_000), 100_000) - 2  # a margin for any time zone
        if pa.types.is_timestamp(data_type):
            return datetime(1970, 1, 1, tzinfo=UTC if data_type.tz else None) + timedelta(days)
        if pa.types.is_date(data_type):
            return date(1970, 1, 1) + timedelta(days)
        if pa.types.is_integer(data_type) and self.schema.time_format in TICKS_PER_SECOND:
            return days * DAY_SECONDS * TICKS_PER_SECOND[self.schema.time_format]
        return None
