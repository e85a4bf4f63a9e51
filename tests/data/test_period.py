from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempreg.data.period import Period, compute_ordinals, parse_periods
from tempreg.errors import InputError

SPELLINGS = {
    "hour": "%Y-%m-%dT%H",
    "day": "%Y-%m-%d",
    "week": "%G-W%V",
    "month": "%Y-%m",
    "year": "%Y",
}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.datetimes(datetime(1700, 1, 1), datetime(2199, 1, 1), timezones=st.just(UTC)))
def test_periods_follow_the_calendar(now):
    for unit, pattern in SPELLINGS.items():
        current = Period.last_finished(unit, "UTC", now) + 1
        assert str(current) == now.strftime(pattern)
        assert Period.parse(str(current), unit) == current


@pytest.mark.parametrize(
    ("unit", "text", "following"),
    [
        ("quarter", "2017-q4", "2018-Q1"),
        ("week", "2020-W53", "2021-W01"),
        ("day", " 2024-2-28", "2024-02-29"),
        ("index", -1, "0"),
    ],
)
def test_the_next_period(unit, text, following):
    assert str(Period.parse(text, unit) + 1) == following


def test_a_period_ends_in_its_time_zone():
    now = datetime(2024, 1, 31, 20, tzinfo=UTC)
    assert str(Period.last_finished("month", "UTC", now)) == "2023-12"
    assert str(Period.last_finished("month", "Asia/Tokyo", now)) == "2024-01"


def test_ranges():
    periods = parse_periods("2017-09, 2017-03..2017-05,2017-04", "month")
    assert list(map(str, periods)) == ["2017-03", "2017-04", "2017-05", "2017-09"]
    assert periods[-1] - periods[0] == 6


@pytest.mark.parametrize(
    ("text", "unit", "message"),
    [
        ("2017-13", "month", "like 2017-12"),
        ("2017-12-01", "month", "like 2017-12"),
        ("2017-W53", "week", "like 2017-W52"),
        ("2017-Q0", "quarter", "like 2017-Q4"),
        ("2017-05..2017-03", "month", "backward"),
        ("0..999999999999", "index", "limit"),
    ],
)
def test_bad_periods_are_refused(text, unit, message):
    with pytest.raises(InputError, match=message):
        parse_periods(text, unit)


@pytest.mark.parametrize("unit", ["hour", "day", "week", "month", "quarter", "year"])
def test_many_times_fall_in_the_periods_that_each_does_alone(unit):
    seconds = np.random.default_rng(0).integers(-400 * 86_400, 400 * 86_400, 3_000)
    assert compute_ordinals(seconds, unit).tolist() == [
        compute_ordinals(one, unit) for one in seconds
    ]
