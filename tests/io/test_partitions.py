"""Columns that a partition directory gives, and cells that agree with it or contradict it."""

import pandas as pd
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.io.chunk import DecodeError, ReadOptions
from tempreg.io.reading import read_chunks
from tests.data.samples import TICKETS, get_dataset_digest, to_frame


def save_partition(directory, frame, name="rows.parquet"):
    directory.mkdir(parents=True)
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(directory / name, index=False)


@pytest.mark.parametrize(
    ("partition", "cells", "roles", "expected", "is_rejected"),
    [
        ("07", [7, 8, None], {}, [7, "07", "07"], [False, True, False]),
        ("07", [7, 7], {"source": "k", "has_source_groups": False}, [7, 7], [False, False]),
        ("07", ["7", "007"], {"source": "k"}, ["07", "07"], [False, False]),
        ("ash", [" ASH", "oak", ""], {"source": "k"}, [" ASH", "ash", "ash"], [False, True, False]),
        ("true", [True, False], {}, [True, "true"], [False, True]),
        ("2023-01", ["2023-01-09", "2023-02-09"], {}, ["2023-01-09", "2023-01"], [False, True]),
        ("__HIVE_DEFAULT_PARTITION__", [None, "oak"], {}, [None, None], [False, True]),
    ],
)
def test_cell_is_kept_only_if_it_agrees(tmp_path, partition, cells, roles, expected, is_rejected):
    save_partition(tmp_path / f"K={partition}", pd.DataFrame({"k": cells}))
    (chunk,) = read_chunks(tmp_path, ReadOptions(["k"], reads_all_columns=False, **roles))
    assert chunk.columns["k"].to_pylist() == expected
    assert chunk.errors.tolist() == DecodeError.PARTITION_MISMATCH.where(is_rejected).tolist()
    assert list(chunk.error_columns.values()) == ["k"] * sum(is_rejected)


@pytest.mark.parametrize("name", ["rows.parquet", "rows.csv"])
@pytest.mark.parametrize("partition", ["2024-01-05", "2024-01", "2024-01-01"])
def test_timestamps_within_partition_keep_their_digests(tmp_path, name, partition):
    rows = to_frame(date=pd.to_datetime(["2024-01-05 00:00:01", "2024-01-05 23:59:59"], utc=True))
    save_partition(tmp_path / f"date={partition}" / "vendor=OAK", rows, name)
    assert get_dataset_digest(tmp_path) == get_dataset_digest(rows)


def test_offset_cannot_move_row_to_another_period(tmp_path):
    times = ["2024-02-01T09:00Z", "2024-02-01T10:00Z", "2024-02-01T00:30+14:00"]
    save_partition(tmp_path / "date=2024-02-01", to_frame(date=times), "rows.csv")
    dataset = read_dataset(tmp_path, TICKETS)
    assert {str(period): count for period, count in dataset.counts.items()} == {"2024-02": 2}
