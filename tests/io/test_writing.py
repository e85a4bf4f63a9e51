import csv
import json
from dataclasses import replace
from datetime import date
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tempreg.errors import InputError, IntegrityError
from tempreg.io.cells import convert_cells, format_cell, format_cells
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.io.writers.table import open_table_writer
from tempreg.registry.records.period_file import load_period, save_period
from tests.data.samples import TICKETS, to_frame


def read_all(path, *columns):
    return [pa.table(chunk.columns) for chunk in read_chunks(path, ReadOptions(columns, True))]


def write_all(path, *tables):
    with open_table_writer(path) as write:
        for table in tables:
            write(pa.table(table))
    return path


@pytest.mark.parametrize("suffix", ["csv", "TSV", "csv.gz", "parquet", "jsonl", "json"])
def test_tables_that_differ_make_one_file(tmp_path, suffix):
    first = {"key": [1, 2], "text": ['a,"b"\n\tc', None], "day": [date(2024, 1, 5), None]}
    second = {"key": convert_cells(["007", 2.5]), "extra": [[1, 2], None]}
    path = write_all(tmp_path / "new" / f"out.{suffix}", first, second)
    (table,) = read_all(path, "key")
    cells = {name: format_cells(table[name].chunk(0)) for name in table.column_names}
    assert json.loads(cells.pop("extra")[2]) == [1, 2]
    assert cells == {
        "key": ["1", "2", "007", "2.5"],
        "text": ['a,"b"\n\tc', "", "", ""],
        "day": ["2024-01-05", "", "", ""],
    }
    assert list(path.parent.iterdir()) == [path]


VALUES = [
    ["a"],
    {"k": [1, None]},
    [],
    {},
    [2**53 + 1],
    [0.5, 2**53 + 1],
    2**70,
    True,
    "[1]",
    "",
    1.5,
]


def test_json_values_come_back_as_they_were(tmp_path):
    pieces = [{"v": convert_cells(cells)} for cells in (VALUES, [None], *([v] for v in VALUES))]
    expected = json.dumps([*VALUES, None, *VALUES])
    stored = write_all(tmp_path / "out.parquet", *pieces)
    for tables in (pieces, read_all(stored)):
        rows = json.loads(write_all(tmp_path / "out.json", *tables).read_text())
        assert json.dumps([row["v"] for row in rows]) == expected
    with write_all(tmp_path / "out.csv", {"v": convert_cells(VALUES)[1:7]}).open() as file:
        assert [json.loads(row["v"]) for row in csv.DictReader(file)] == VALUES[1:7]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([[1, 2.5], [None], [3]], [1.0, 2.5, None, 3.0]),
        ([[None], [2**53 + 1]], [None, 2**53 + 1]),
        ([[2**53 + 1], [0.5]], ["9007199254740993", "0.5"]),
    ],
)
def test_parquet_gets_a_type_that_rounds_no_number(tmp_path, pieces, expected):
    path = write_all(tmp_path / "out.parquet", *({"n": convert_cells(p)} for p in pieces))
    assert parquet.read_table(path)["n"].to_pylist() == expected


NANO = 1_704_067_200_000_000_001
TYPED = {  # a value, its type, and the value in JSON
    "blob": (b"\xff\xfe", pa.binary(), "//4="),
    "words": (b"plain", pa.binary(), "plain"),
    "fixed": (b"\xff\x00", pa.binary(2), "/wA="),
    "uuid": (bytes(16), pa.uuid(), "00000000-0000-0000-0000-000000000000"),
    "unsigned": (2**64 - 1, pa.uint64(), 2**64 - 1),
    "half": (0.5, pa.float16(), 0.5),
    "money": (Decimal("12345678901234567.89"), pa.decimal128(19, 2), "12345678901234567.89"),
    "instant": (NANO, pa.timestamp("ns", "+01:00"), "2024-01-01T01:00:00.000000001+01:00"),
    "clock": (1, pa.time64("ns"), "00:00:00.000000001"),
    "span": (1, pa.duration("ns"), "P0DT0H0M0.000000001S"),
    "category": ("a", pa.dictionary(pa.int32(), pa.string()), "a"),
    "view": ("a", pa.string_view(), "a"),
    "nothing": (None, pa.null(), None),
    "pair": ([1, 2], pa.list_(pa.int8(), 2), [1, 2]),
    "map": ([("k", b"\xff")], pa.map_(pa.string(), pa.binary()), {"k": "/w=="}),
    "struct": ({"on": [0]}, pa.struct({"on": pa.list_(pa.date32())}), {"on": ["1970-01-01"]}),
}


def test_every_arrow_type_passes_through_every_format(tmp_path):
    table = pa.table(
        {name: pa.array([None, v], data_type) for name, (v, data_type, _) in TYPED.items()}
    )
    parquet.write_table(table, source := tmp_path / "in.parquet")
    copy = write_all(tmp_path / "out.parquet", *read_all(source))
    assert parquet.read_table(copy).equals(parquet.read_table(source))
    in_json = {name: value for name, (*_, value) in TYPED.items()}
    for data in (source, table):
        rows = json.loads(write_all(tmp_path / "out.json", *read_all(data)).read_text())
        assert rows == [dict.fromkeys(TYPED), in_json]
    with write_all(tmp_path / "out.csv", *read_all(source)).open() as file:
        empty, row = csv.DictReader(file)
    assert set(empty.values()) == {""}
    assert row == {name: format_cell(value) for name, value in in_json.items()} | {
        "instant": "2024-01-01 01:00:00.000000001+0100",
        "span": "0 days 00:00:00.000000001",
    }


def test_a_dataframe_s_decimals_and_bytes_are_not_rounded_or_decoded(tmp_path):
    cells = {"money": [Decimal("12345678901234567.89")], "blob": [b"\xff"]}
    path = write_all(tmp_path / "out.parquet", *read_all(pd.DataFrame(cells)))
    assert parquet.read_table(path).to_pydict() == cells


def test_json_refuses_text_that_is_not_utf8(tmp_path):
    with pytest.raises(InputError, match="Parquet"):
        write_all(tmp_path / "out.jsonl", {"text": pa.array([b"\xff"]).view(pa.string())})
    assert not list(tmp_path.iterdir())


def test_formulas_stay_text_in_files_for_spreadsheets(tmp_path):
    formulas = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1", "\uff1d1"]
    harmless = ["-1.5", "+2e3", "a=b", "-"]
    table = {"=name": pa.array(formulas + harmless).dictionary_encode(), "n": [-1] * 11}
    with write_all(tmp_path / "out.csv", table).open(encoding="utf-8") as file:
        texts, numbers = zip(*csv.reader(file), strict=True)
    assert list(texts) == ["'" + text for text in ["=name", *formulas]] + harmless
    assert set(numbers) == {"n", "-1"}
    kept = pd.read_parquet(write_all(tmp_path / "out.parquet", table))
    assert kept["=name"].tolist() == formulas + harmless


def test_a_failure_leaves_the_old_file_and_no_other(tmp_path):
    path = write_all(tmp_path / "out.csv", {"a": [1]})
    with pytest.raises(AttributeError), open_table_writer(path) as write:
        list(map(write, [pa.table({"a": [2]}), None]))
    assert [file.read_text() for file in tmp_path.iterdir()] == ['"a"\n1\n']
    for bad in (tmp_path / "out.doc", path / "out.csv"):
        with pytest.raises(InputError, match="Cannot write"):
            write_all(bad)


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_a_header_without_rows_is_passed_on(tmp_path, name):
    empty = write_all(tmp_path / name, {"text": pa.array([], pa.string())})
    path = write_all(tmp_path / "out.csv", *read_all(empty, "text"))
    assert path.read_text() == '"text"\n'


@pytest.mark.parametrize("month", ["2024-01", "2024-02"])
def test_a_period_comes_back_as_it_was_stored(tmp_path, month):
    rows = to_frame(size=[1.5, None, 3], team=["Ä", "b\0", "Ä"], key=[1, 2, 3])
    schema = TICKETS.replace(text=None, features=["size", "text"], id="key")
    data = read_dataset(rows, schema)[Period.parse(month, "month")]
    save_period(data, tmp_path / "period")
    loaded = load_period(tmp_path / "period")
    assert (loaded.period, loaded.digest) == (data.period, data.digest)
    for part in ("features", "labels", "sources"):
        for name, value in vars(getattr(data, part)).items():
            assert_array_equal(getattr(getattr(loaded, part), name), value, strict=True)
    assert_array_equal([loaded.ids, loaded.contents], [data.ids, data.contents])


def test_raw_text_is_not_stored_and_damage_is_noticed(tmp_path):
    data = read_dataset(to_frame(text=["secret"]), TICKETS)[Period.parse("2024-01", "month")]
    with pytest.raises(ValueError, match="never stored"):
        save_period(data, path := tmp_path / "period")
    save_period(replace(data, features=replace(data.features, texts=None)), path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(IntegrityError):
        load_period(path)
