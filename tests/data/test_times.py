from datetime import date, datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempreg.data.dataset import read_dataset
from tempreg.data.times import read_times
from tempreg.errors import InputError
from tempreg.io.cells import convert_cells
from tempreg.settings.dataset import DatasetSchema
from tests.data.samples import TICKETS, list_row_errors, to_frame


def parse_cells(cells, **options):
    seconds, faults = read_times(convert_cells(cells), DatasetSchema(**options))
    return [None if f else str(t) for t, f in zip(seconds.astype("M8[s]"), faults, strict=True)]


def list_days(cells, schema=TICKETS):
    dataset = read_dataset(to_frame(date=cells), schema.replace(period="day"))
    return dataset.schema.time_format, list(map(str, dataset.counts))


SAME_MOMENT = [
    "2024-03-05T14:30:00",
    " 2024-03-05 14:30:00.999 ",
    "20240305T143000Z",
    "2024-03-05T20:00:00+05:30",
    "2024-03-05 09:30:00 -0500",
    "2024-03-05 14:30:00 UTC",
    "2024/3/5 2:30 pm",
    "Tue, 5 Mar 2024 15:30:00 +0100 (CET)",
    "Tue, 05 Mar 2024 06:30:00 PST",
    "Tue Mar  5 14:30:00 +0000 2024",
    "March 5th, 2024 at 2:30 PM",
    "05-Mar-24 14:30",
    "[05/Mar/2024:15:30:00 +0100]",
    "05MAR2024:14:30:00",
    "2024-03-05T15:30+01:00[Europe/Paris]",
    "2024-03-05 15:30:00 +0100 CET",
    "March 5, 2024, 2:30 p.m.",
    "2024年3月5日14:30",
    "2024:03:05 14:30:00",
    datetime(2024, 3, 5, 14, 30),
    pd.Timestamp("2024-03-05 23:30", tz="Asia/Tokyo"),
    np.datetime64("2024-03-05T14:30:00.5"),
]


@pytest.mark.parametrize("time_format", ["iso", "day-first", "epoch-ms", "%d/%m/%Y"])
def test_forms_with_one_meaning_are_always_read(time_format):
    assert set(parse_cells(SAME_MOMENT, time_format=time_format)) == {"2024-03-05T14:30:00"}


def test_a_coarse_date_is_its_first_moment():
    cells = ["2024", "2024-01", "Jan 2024", "2024-Q1", "2024-W01", 20240101, date(2024, 1, 1)]
    assert set(parse_cells(cells)) == {"2024-01-01T00:00:00"}


def test_nothing_is_guessed():
    cells = ["01/02/2024", "March 5", "2024-02-30", "5 Mar 2024 1:00 IST", "now", 1701011512345]
    assert parse_cells(cells) == [None] * len(cells)


@pytest.mark.parametrize(
    ("cells", "time_format"),
    [
        (["01/02/2024", "13.02.24 10:00"], "day-first"),
        (["2/1/2024", "2/13/2024 12:05 AM"], "month-first"),
        ([1706745600, "1707782400.5"], "epoch-s"),
        ([1706745600000, 1707782400000], "epoch-ms"),
        ([1706745600 * 10**9, 1707868800 * 10**9 - 1], "epoch-ns"),
        (["45323", "45335,75"], "spreadsheet"),
        ([45322.99999999999, date(2024, 2, 13)], "spreadsheet"),
    ],
)
def test_first_run_infers_time_format(cells, time_format):
    dataset = read_dataset(to_frame(date=cells), TICKETS)
    assert list_days(cells, dataset.schema) == (time_format, ["2024-02-01", "2024-02-13"])


def test_a_flood_in_one_period_does_not_decide_the_format():
    epochs = [1704153600 + 31 * 86_400 * month for month in range(3)]
    slashed = [f"{day}/0{month}/2024" for day in ("01", "20") for month in (1, 2, 3)]
    for cells, time_format in ((epochs, "epoch-s"), (slashed, "day-first")):
        for flood in ("2024-03-04", cells[2]):
            dataset = read_dataset(to_frame(date=[*[flood] * 5000, *cells]), TICKETS)
            assert (dataset.schema.time_format, len(dataset.rejected_rows)) == (time_format, 0)
    with pytest.raises(InputError, match=r"in 2024-01, but most periods.*--time-format"):
        read_dataset(to_frame(date=[*epochs[:1] * 5000, "2024-02-01", "2024-03-01"]), TICKETS)


@pytest.mark.parametrize("seconds", [range(0, 172_800, 97), range(9_000, 86_400, 97)])
def test_seconds_since_the_start_are_no_spreadsheet_days(seconds):
    with pytest.raises(InputError, match="--time-format epoch-s"):
        read_dataset(to_frame(date=list(seconds)), TICKETS)
    schema = TICKETS.replace(time_format="epoch-s", period="hour")
    assert len(read_dataset(to_frame(date=list(seconds)), schema)) == len(seconds)


@pytest.mark.parametrize(
    "cells",
    [["01/02/2024", "03/04/2024"], ["13/02/2024", "02/13/2024"], ["1/2/24"] * 50 + ["13/2/24"]],
)
def test_an_ambiguous_column_asks_for_the_format(cells):
    with pytest.raises(InputError, match="--time-format"):
        list_days(cells)


def test_stored_time_format_is_not_inferred_again():
    cells = ["01/02/2024", "01/02/2024", "2024-03-04", "02/13/2024"]
    for time_format in ("day-first", "%d/%m/%Y"):
        schema = TICKETS.replace(time_format=time_format)
        assert list_days(cells, schema) == (time_format, ["2024-02-01", "2024-03-04"])


def test_instants_move_to_the_time_zone_and_wall_clocks_stay():
    cells = ["2024-01-31T23:30Z", "2024-07-31T23:30Z", "2024-01-31T23:30", 1706743800]
    assert parse_cells(cells, timezone="Europe/Paris", time_format="epoch-s") == [
        "2024-02-01T00:30:00",
        "2024-08-01T01:30:00",
        "2024-01-31T23:30:00",
        "2024-02-01T00:30:00",
    ]


def test_out_of_range_dates_are_rejected():
    strays = ["0001-01-01T00:00+14:00", "9999-12-31T23:59-12:00", datetime.min, date.max]
    schema = TICKETS.replace(period="hour", timezone="Asia/Tokyo")
    dataset = read_dataset(to_frame(date=[*strays, *["2024-01-05"] * 5]), schema)
    assert list(dataset.counts.values()) == [5]
    assert dataset.rejected_rows.by_reason == {"a time outside the years 1700 to 2199": 4}


def test_index_periods_are_whole_numbers():
    cells = [0, "3", 3.0, "3.0", -2, 2.5, 10**30, "2024-01-05"]
    dataset = read_dataset(to_frame(date=cells), TICKETS.replace(period="index"))
    assert {period.ordinal: rows for period, rows in dataset.counts.items()} == {-2: 1, 0: 1, 3: 3}
    assert [line for line, _ in list_row_errors(dataset)] == [6, 7, 8]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.tuples(
        st.sampled_from(["2024-02-29", "1969-12-31", "2023-02-29", "2024-12", "20240105"]),
        st.sampled_from(["", "T23", " 23:59", "T23:59:59", "T23:59:60", "T24:00", "T2359"]),
        st.sampled_from(["", "", ".5", ".999999", ".999999999"]),
        st.sampled_from(["", "Z", "+01", "-0130", "+01:30", "+24:00", "+01:60"]),
    ).map("".join)
)
def test_a_time_is_read_the_same_alone_and_among_others(text):
    alone, among = (
        read_times(pa.array(cells), DatasetSchema()) for cells in ([text], [text, "junk"])
    )
    assert (alone[0][0], alone[1][0]) == (among[0][0], among[1][0])


@pytest.mark.parametrize(
    "options", [{"timezone": "Paris"}, {"timezone": "../x"}, {"time_format": "DD/MM/YYYY"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match="Give a"):
        DatasetSchema.from_options(options)


def test_day_numbers_before_1990_need_a_declared_origin():
    cells = [23_407, 23_419]
    with pytest.raises(InputError, match=r"--time-format sas.*--time-format spreadsheet"):
        list_days(cells)
    assert list_days(cells, TICKETS.replace(time_format="sas"))[1] == ["2024-02-01", "2024-02-13"]
    assert list_days([23_407, 45_323, 45_335])[0] == "spreadsheet"


@pytest.mark.parametrize(
    "pattern", ["%b-%y", "%Y%m", "%m/%Y", "%Y%m%d%H%M", "%Y-%m-%d-%H.%M.%S.%f"]
)
def test_error_suggests_a_pattern_that_works(pattern):
    cells = [datetime(2024, month, 1).strftime(pattern) for month in (2, 11)]
    with pytest.raises(InputError, match=f"--time-format '{pattern}'"):
        list_days(cells, TICKETS.replace(time_format="iso"))
    assert list_days(cells, TICKETS.replace(time_format=pattern))[1] == ["2024-02-01", "2024-11-01"]


def test_legacy_rules_read_no_newer_notation():
    assert parse_cells(["05MAR2024:14:30:00"], reading_rules=1) == [None]
