"""Every Arrow type through every destination: the value is kept, or the write is refused."""

import json
import random
import sqlite3
from base64 import b64encode
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.io.writers.destinations import TABLE_SUFFIXES
from tempreg.io.writers.table import open_table_writer


def generate_columns(seed=0):
    """Return arrays of one value each, by name."""
    rng = random.Random(seed)
    moment = datetime(2024, 3, 31, 1, 30) + timedelta(microseconds=rng.randrange(10**9))
    samples = [
        *(
            (np.iinfo(f"{sign}int{bits}").max, pa.type_for_alias(f"{sign}int{bits}"))
            for sign in ("", "u")
            for bits in (8, 16, 32, 64)
        ),
        (-rng.randrange(1, 100), pa.int64()),
        (0.5, pa.float16()),
        (rng.randrange(1000) / 8, pa.float32()),
        *((value, pa.float64()) for value in (19.99, 0.1 + 0.2, rng.random(), 7.0, 1e300, np.inf)),
        (Decimal("12.5"), pa.decimal32(3, 1)),
        (Decimal("12345678.1234567891"), pa.decimal64(18, 10)),
        (Decimal("19.99"), pa.decimal128(10, 2)),
        (Decimal(rng.randrange(10**49, 10**50)), pa.decimal256(50, 0)),
        (True, pa.bool_()),
        (None, pa.null()),
        *((text, pa.string()) for text in ("01067", "1067", "19.99", "2024-01-05", "abc  ")),
        ('é,"\\N\n\\.', pa.large_string()),
        ("view", pa.string_view()),
        (b"\xff" + rng.randbytes(5), pa.binary()),
        (b"\xff\x00", pa.binary(2)),
        (b"\xfe", pa.large_binary()),
        (b"\xfd", pa.binary_view()),
        (rng.randbytes(16), pa.uuid()),
        (moment.date(), pa.date32()),
        (moment.date(), pa.date64()),
        (moment.replace(microsecond=0), pa.timestamp("s")),
        (moment, pa.timestamp("us")),
        (1_704_067_200_000_000_001, pa.timestamp("ns")),
        (moment.replace(tzinfo=UTC), pa.timestamp("us", "Europe/Paris")),
        (time(1, 2, 3), pa.time32("s")),
        (moment.time(), pa.time64("us")),
        (timedelta(1, 2, 3), pa.duration("us")),
        ((1, 2, 3), pa.month_day_nano_interval()),
        ([1, None], pa.list_(pa.uint8())),
        ([0.1], pa.large_list(pa.float64())),
        ([1, 2], pa.list_(pa.int8(), 2)),
        ([1], pa.list_view(pa.int8())),
        ({"a": "01", "b": [2]}, pa.struct({"a": pa.string(), "b": pa.list_(pa.int64())})),
        ([("k", 1)], pa.map_(pa.string(), pa.int64())),
        ('{"k": 1}', pa.json_()),
        ("a", pa.dictionary(pa.int32(), pa.string())),
        ("a", pa.run_end_encoded(pa.int32(), pa.string())),
    ]
    columns = {f"{index}: {t}": pa.array([value], t) for index, (value, t) in enumerate(samples)}
    union = pa.UnionArray.from_sparse(pa.array([1], pa.int8()), [pa.array([1]), pa.array(["x"])])
    return columns | {"union": union}


COLUMNS = generate_columns()


def is_same_value(actual, expected):
    """Compare a value that was read with the one that was written, which it may spell as text."""
    if actual is None or expected is None:
        return actual is expected or actual == ""
    if isinstance(expected, str):
        if isinstance(actual, bytes):
            return actual == expected.encode()
        if expected.startswith("{"):
            return json.loads(actual) == json.loads(expected)
        if isinstance(actual, datetime):
            return actual == datetime.fromisoformat(expected)
        is_number = isinstance(actual, Decimal | float) and not expected.startswith("0")
        return Decimal(str(actual)) == Decimal(expected) if is_number else str(actual) == expected
    if isinstance(expected, bool):
        return str(actual).lower() in ("true", "1", "1.0")
    if isinstance(expected, int | float | Decimal):
        return Decimal(str(actual)) == Decimal(str(expected))
    if isinstance(expected, bytes):
        return actual in (expected, b64encode(expected).decode())
    if isinstance(expected, date):
        return pd.Timestamp(actual) == pd.Timestamp(expected)
    if isinstance(expected, timedelta):
        return pd.Timedelta(actual) == expected
    if isinstance(expected, time | UUID):
        return str(actual) == str(expected)
    if isinstance(actual, str):
        actual = json.loads(actual)
    return dict(expected) == actual if isinstance(actual, dict) else list(actual) == list(expected)


def write_rows(location, columns):
    with open_table_writer(location) as write:
        write(pa.table(columns))


def read_rows(location):
    chunks = read_chunks(location, ReadOptions([], reads_all_columns=True))
    return [row for c in chunks for row in pa.table(c.columns | dict(c.originals)).to_pylist()]


def check_write(location, name):
    """Append one column, and return whether it was accepted."""
    try:
        write_rows(location, {"name": [name], "value": COLUMNS[name]})
    except InputError:
        return False
    (actual,) = [row["value"] for row in read_rows(location) if row["name"] == name]
    expected = COLUMNS[name][0].as_py()
    assert is_same_value(actual, expected), (location, name, actual, expected)
    return True


def check_new_tables(template):
    """Check each type in a destination of its own, and that only exotic types are refused."""
    has_microseconds = ".delta" in template or template.startswith("postgresql")
    for index, name in enumerate(COLUMNS):
        is_accepted = check_write(template.format(index), name)
        assert is_accepted or "interval" in name or ("[ns]" in name and has_microseconds), name


def check_existing_tables(locations, pair_count=None):
    """Check a seeded sample of the pairs of a column and a table, or else all pairs."""
    pairs = list(product(locations, COLUMNS))
    pairs = random.Random(0).sample(pairs, pair_count or len(pairs))
    assert {check_write(location, name) for location, name in pairs} == {False, True}


@pytest.mark.parametrize(
    "template",
    [
        *(f"{{}}{suffix}" for suffix in TABLE_SUFFIXES if suffix != ".xlsx"),
        pytest.param("{}.xlsx", marks=pytest.mark.system),
        "sqlite:///rows.db?table=t{}",
        pytest.param("{}.delta", marks=pytest.mark.system),
    ],
)
def test_new_table_keeps_every_value(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_new_tables(template)


@pytest.mark.parametrize("pair_count", [60, pytest.param(None, marks=pytest.mark.system)])
def test_existing_sqlite_table_keeps_value_or_refuses(tmp_path, pair_count):
    sql_types = ["INTEGER", "REAL", "NUMERIC", "TEXT", "BLOB"]
    with closing(sqlite3.connect(tmp_path / "rows.db")) as connection:
        for sql_type in sql_types:
            connection.execute(f"CREATE TABLE t_{sql_type} (name TEXT, value {sql_type})")
    check_existing_tables(
        [f"sqlite:///{tmp_path}/rows.db?table=t_{name}" for name in sql_types], pair_count
    )


@pytest.mark.system
def test_existing_delta_table_keeps_value_or_refuses(tmp_path):
    data_types = [pa.int16(), pa.int64(), pa.float32(), pa.float64(), pa.decimal128(10, 1)]
    data_types += [pa.bool_(), pa.string(), pa.binary(), pa.date32(), pa.list_(pa.int32())]
    data_types += [pa.timestamp("us"), pa.timestamp("us", "UTC")]
    locations = [tmp_path / f"{index}.delta" for index in range(len(data_types))]
    for location, data_type in zip(locations, data_types, strict=True):
        write_rows(location, {"name": ["first"], "value": pa.nulls(1, data_type)})
    check_existing_tables(locations, pair_count=150)


@pytest.mark.parametrize("template", ["{}/a.delta", "sqlite:///{}/a.db?table=t"])
def test_lossy_batch_refuses_whole_append(tmp_path, template):
    location = template.format(tmp_path)
    write_rows(location, {"zip": [10115]})
    write_rows(location, {"zip": ["20095"]})
    with pytest.raises(InputError, match="column 'zip'"), open_table_writer(location) as write:
        list(map(write, [pa.table({"zip": ["80331"]}), pa.table({"zip": ["01067"]})]))
    assert sorted(row["zip"] for row in read_rows(location)) == [10115, 20095]


def test_json_cell_keeps_its_digits(tmp_path):
    cell = '{"exact": 0.5, "long": 12345678.1234567891, "huge": 1e999}'
    write_rows(tmp_path / "a.jsonl", {"cell": pa.array([cell], pa.json_())})
    expected = {"exact": 0.5, "long": "12345678.1234567891", "huge": "1e999"}
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"cell": expected}
