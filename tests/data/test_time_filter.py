"""A cutoff saves reading, and never changes a period from it on."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tests.data.samples import INFERRED, make_ticket_table, to_frame

HOURS = np.random.default_rng(0).integers(0, 24 * 120, 300)
MOMENTS = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(HOURS), "h")
TIMES = {
    "instants": MOMENTS.tz_localize("UTC"),
    "wall clock": MOMENTS,
    "dates": MOMENTS.date,
    "epoch-ms": MOMENTS.as_unit("ms").astype("int64"),
    "text": [t.strftime("%b %d, %Y" if n % 3 else "%Y-%m-%d") for n, t in enumerate(MOMENTS)],
}


def write_partitions(directory, rows):
    (directory / "month=1999-01").mkdir()
    rows.to_parquet(directory / "month=1999-01" / "part-0.parquet", row_group_size=5)


def write_delta_table(directory, rows):
    for part in (rows[:100], rows[100:]):
        pytest.importorskip("deltalake").write_deltalake(directory, pa.table(part), mode="append")


@pytest.mark.parametrize("store", [write_partitions, write_delta_table])
@pytest.mark.parametrize("data_type", TIMES)
def test_later_periods_are_those_of_a_full_read(tmp_path, store, data_type):
    store(tmp_path, to_frame(date=TIMES[data_type], text=list(map(str, range(len(MOMENTS))))))
    for unit, zone in [("month", "Pacific/Kiritimati"), ("week", "Etc/GMT+12"), ("hour", "UTC")]:
        schema = INFERRED.replace(period=unit, timezone=zone)
        schema = schema.replace(time_format=data_type if "epoch" in data_type else "iso")
        full = read_dataset(tmp_path, schema)
        first = list(full.counts)[len(full.counts) // 2]
        recent = read_dataset(tmp_path, schema, skip_before=first)
        assert recent.counts == {p: rows for p, rows in full.counts.items() if p >= first}
        assert recent[first].digest == full[first].digest
        assert (
            recent.get_row_location(first, 0) == full.get_row_location(first, 0)
            or store is write_delta_table
        )
        assert "--full-scan" in recent.notes[0]


@pytest.mark.parametrize("in_rows", [True, False])
def test_old_partitions_are_not_read(tmp_path, in_rows):
    rows = make_ticket_table().assign(date=lambda rows: pd.to_datetime(rows["date"]).dt.date)
    rows = rows.assign(day=rows["date"])
    parquet.write_to_dataset(pa.table(rows), tmp_path, ["day" if in_rows else "date"])
    last = max(read_dataset(tmp_path, INFERRED).counts)
    oldest = min(tmp_path.rglob("*.parquet"))
    oldest.write_bytes(b"PAR1" + bytes(60) + oldest.read_bytes()[64:])  # Its footer is whole.
    assert read_dataset(tmp_path, INFERRED, skip_before=last).counts == {last: 8}
    with pytest.raises(ValueError, match="Cannot read"):
        read_dataset(tmp_path, INFERRED)


def test_no_period_is_read_in_part(tmp_path):
    write_partitions(tmp_path, rows := make_ticket_table())
    future = Period.parse("2100-01", "month")
    assert len(read_dataset(tmp_path, INFERRED, skip_before=future)) == len(rows)
    to_frame(text=["beside"]).to_csv(tmp_path / "more.csv")
    full = read_dataset(tmp_path, INFERRED)
    assert read_dataset(tmp_path, INFERRED, skip_before=max(full.counts)).digest == full.digest


def test_skipping_never_gets_an_input_refused(tmp_path):
    write_partitions(tmp_path, rows := make_ticket_table())
    # Without its old row, this file would seem to be in another time format.
    to_frame(date=["2001-01-01", "junk"]).to_parquet(tmp_path / "month=1999-01" / "old.parquet")
    last = max(read_dataset(rows, INFERRED).counts)
    assert read_dataset(tmp_path, INFERRED, skip_before=last).counts[last] == 8
