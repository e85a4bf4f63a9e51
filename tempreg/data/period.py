"""Periods: positions in the calendar, whether or not any row falls in them."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Self, overload
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from tempreg.errors import InputError
from tempreg.settings.dataset import PeriodUnit

MAX_PERIODS = 1_000_000
"""The most periods in a range."""
DAY_SECONDS = 86_400

# Each unit as a whole number of NumPy's own units, and how many of those pass from the start of
# period 0 to 1970-01-01, a Thursday.
_STEPS: dict[PeriodUnit, tuple[str, int, int]] = {
    "hour": ("h", 1, 0),
    "day": ("D", 1, 0),
    "week": ("D", 7, 3),
    "month": ("M", 1, 0),
    "quarter": ("M", 3, 0),
    "year": ("Y", 1, 0),
}
_PATTERNS: dict[PeriodUnit, tuple[str, str]] = {
    "hour": (r"(\d{4})-(\d\d?)-(\d\d?)[T ](\d\d?)(?::00)?", "2017-12-31T23"),
    "day": (r"(\d{4})-(\d\d?)-(\d\d?)", "2017-12-31"),
    "week": (r"(\d{4})-?W(\d\d?)", "2017-W52"),
    "month": (r"(\d{4})-(\d\d?)", "2017-12"),
    "quarter": (r"(\d{4})-?Q(\d)", "2017-Q4"),
    "year": (r"(\d{4})", "2017"),
    "index": (r"(-?\d{1,15})", "42"),
}


def compute_ordinals(local_seconds: NDArray[np.int64], unit: PeriodUnit) -> NDArray[np.int64]:
    """Return the period of each wall-clock time, given in seconds since 1970."""
    if unit == "index":
        return local_seconds
    step, length, offset = _STEPS[unit]
    return (local_seconds.astype("M8[s]").astype(f"M8[{step}]").astype(np.int64) + offset) // length


@dataclass(frozen=True, order=True, slots=True, repr=False)
class Period:
    """An hour, day, ISO week, month, quarter or year of the wall clock, or a whole number."""

    unit: PeriodUnit
    ordinal: int
    """Periods since the one that holds 1970-01-01. For an index, the number itself."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "ordinal", int(self.ordinal))  # NumPy's would not go into JSON

    @classmethod
    def parse(cls, text: object, unit: PeriodUnit) -> Self:
        """Read a period as `str` writes it, such as 2017-12, 2017-W52 or 2017-Q4."""
        pattern, example = _PATTERNS[unit]
        error = InputError(f"{str(text)!r} is no {unit} period. Write it like {example}.")
        if not (match := re.fullmatch(pattern, str(text).strip().upper())):
            raise error
        first, *rest = map(int, match.groups())
        if unit == "index":
            return cls(unit, first)
        try:
            if unit == "week":
                start = datetime.fromisocalendar(first, rest[0], 1)
            elif unit == "quarter":
                start = datetime(first, 3 * rest[0] - 2, 1)
            else:
                month, day, hour = [*rest, *(1, 1, 0)[len(rest) :]]
                start = datetime(first, month, day, hour)
        except ValueError:
            raise error from None
        return cls._from_datetime(start, unit)

    @classmethod
    def last_finished(cls, unit: PeriodUnit, timezone: str, now: datetime | None = None) -> Self:
        """Return the period before the one that holds `now`, by default the clock's time."""
        if unit == "index":
            raise InputError("Index periods do not follow the clock. Give the last with --until.")
        local = (now or datetime.now(UTC)).astimezone(ZoneInfo(timezone))
        return cls._from_datetime(local.replace(tzinfo=None), unit) - 1

    @classmethod
    def _from_datetime(cls, wall_clock: datetime, unit: PeriodUnit) -> Self:
        seconds = np.array([wall_clock], "M8[s]").astype(np.int64)
        return cls(unit, compute_ordinals(seconds, unit)[0])

    @property
    def first_day(self) -> int:
        """The day on which a calendar period starts, counted from 1970-01-01."""
        step, length, offset = _STEPS[self.unit]
        start = np.array(self.ordinal * length - offset).astype(f"M8[{step}]")
        return int(start.astype("M8[D]").astype(np.int64))

    def occurs_in(self, timezone: str) -> bool:
        """Whether clocks in a time zone ever show it, as they do not the hour that they skip."""
        if self.unit not in ("hour", "day") or timezone == "UTC":
            return True
        length = timedelta(**{f"{self.unit}s": 1})
        zone = ZoneInfo(timezone)
        start = datetime(1970, 1, 1, tzinfo=zone) + self.ordinal * length
        ends = (start, start + length - timedelta(seconds=1))
        return any(time.astimezone(UTC).astimezone(zone) == time for time in ends)

    def through(self, last: Period) -> list[Period]:
        """Return this period, `last` and those between; none if `last` is earlier."""
        count = last - self + 1
        if count > MAX_PERIODS:
            raise InputError(
                f"{self}..{last} is {count:,} periods, and the limit is {MAX_PERIODS:,}. "
                "Give a shorter range or a longer --period."
            )
        return [self + step for step in range(count)]

    def __add__(self, periods: int) -> Self:
        return type(self)(self.unit, self.ordinal + periods)

    @overload
    def __sub__(self, other: int) -> Self: ...
    @overload
    def __sub__(self, other: Period) -> int: ...
    def __sub__(self, other: int | Period) -> Self | int:
        if not isinstance(other, Period):
            return type(self)(self.unit, self.ordinal - other)
        if other.unit != self.unit:
            raise TypeError(f"Cannot subtract a {other.unit} from a {self.unit}.")
        return self.ordinal - other.ordinal

    def __str__(self) -> str:
        if self.unit == "index":
            return str(self.ordinal)
        if self.unit == "quarter":
            return f"{1970 + self.ordinal // 4:04}-Q{self.ordinal % 4 + 1}"
        if self.unit == "week":
            # A week belongs to the year of its Thursday, and weekdays repeat every 400 years.
            cycles, days = divmod(7 * self.ordinal, 146_097)
            year, week, _ = date.fromordinal(date(1970, 1, 1).toordinal() + days).isocalendar()
            return f"{year + 400 * cycles:04}-W{week:02}"
        return str(np.array(self.ordinal).astype(f"M8[{_STEPS[self.unit][0]}]"))

    def __repr__(self) -> str:
        return f"Period({self.unit} {self})"


def split_by_period(
    rows: NDArray[np.intp], ordinals: NDArray[np.int64], unit: PeriodUnit
) -> dict[Period, NDArray[np.intp]]:
    """Split row indices that are sorted by period. `ordinals` has an entry for every row."""
    distinct, starts = np.unique(ordinals[rows], return_index=True)
    periods = (Period(unit, ordinal) for ordinal in distinct.tolist())
    return dict(zip(periods, np.split(rows, starts)[1:], strict=True))


def parse_periods(text: str, unit: PeriodUnit) -> list[Period]:
    """Read periods and ranges, such as ``2017-03..2017-05,2017-09``, into a sorted list."""
    periods: set[Period] = set()
    for part in text.split(","):
        first, dots, last = part.partition("..")
        span = Period.parse(first, unit).through(Period.parse(last if dots else first, unit))
        if not span:
            raise InputError(f"{part.strip()!r} runs backward. Put the earlier period first.")
        periods.update(span)
    return sorted(periods)
