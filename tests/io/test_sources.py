"""Tables of other libraries, Arrow files, partitioned directories, Delta and SQL."""

import sqlite3
import sys
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from pyarrow import feather

from tempreg.data.dataset import read_dataset, read_labelled
from tempreg.errors import InputError, TempregError
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.io.storage.urls import redact_secrets
from tempreg.io.writers.table import open_table_writer
from tests.data.samples import TICKETS, get_dataset_digest, make_ticket_table, write_file

ROWS = make_ticket_table().astype({"date": str})
TABLE = pa.Table.from_pandas(ROWS, preserve_index=False)
DIGEST = get_dataset_digest(ROWS)


def one_shot():
    return pa.RecordBatchReader.from_batches(TABLE.schema, iter(TABLE.to_batches(5)))


def create_database(directory):
    with closing(sqlite3.connect(directory / "rows.db")) as connection:
        ROWS.to_sql("tickets", connection, index=False)
    return f"sqlite:///{directory}/rows.db"


def read_all_columns(data):
    chunks = read_chunks(data, ReadOptions([], reads_all_columns=True))
    return [row for chunk in chunks for row in pa.table(chunk.columns).to_pylist()]


@pytest.mark.parametrize(
    "make",
    [
        one_shot,
        lambda: ds.dataset(TABLE),
        lambda: pytest.importorskip("polars").from_arrow(TABLE),
        lambda: pytest.importorskip("polars").from_arrow(TABLE).lazy(),
        lambda: pytest.importorskip("duckdb").from_arrow(TABLE).order("text"),
        lambda: pytest.importorskip("datasets").Dataset(TABLE).select(range(len(TABLE))[::-1]),
        lambda: pytest.importorskip("datasets").Dataset(TABLE).to_iterable_dataset(),
    ],
)
def test_tables_of_other_libraries_give_the_same_rows(make, monkeypatch):
    monkeypatch.setattr("tempreg.data.dataset.MAX_CACHED_BYTES", 0)  # A first run then reads twice.
    assert get_dataset_digest(make()) == DIGEST
    assert len(read_labelled(make(), TICKETS.replace(id="absent"))) == len(ROWS)
    assert sorted(row["text"] for row in read_all_columns(make())) == sorted(ROWS["text"])


def test_arrow_files_in_both_formats(tmp_path):
    feather.write_feather(TABLE, tmp_path / "a.feather", chunksize=7)
    with pa.ipc.new_stream(tmp_path / "b.arrow", TABLE.schema) as stream:
        stream.write_table(TABLE)
    assert (
        get_dataset_digest(tmp_path / "a.feather")
        == get_dataset_digest(tmp_path / "b.arrow")
        == DIGEST
    )
    with pytest.raises(InputError, match="Cannot read"):
        get_dataset_digest(
            write_file(tmp_path, (tmp_path / "a.feather").read_bytes()[:-20], "cut.arrow")
        )


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl", "arrow", "xlsx"])
def test_partitions_supply_missing_columns(tmp_path, suffix):
    rows = ROWS.assign(vendor=ROWS["vendor"].where(ROWS.index % 2 == 0, "a/b"))
    rows.loc[0, "vendor"] = None
    for vendor, part in rows.fillna("__HIVE_DEFAULT_PARTITION__").groupby("vendor"):
        directory = tmp_path / "t" / "export=1" / f"Vendor={vendor.replace('/', '%2F')}"
        with open_table_writer(directory / f"part-0.{suffix}") as write:
            write(pa.table(part.drop(columns="vendor").reset_index(drop=True)))
    for data in (tmp_path / "t", f"{tmp_path}/t/*/*/*", sorted(tmp_path.rglob("part*"))):
        assert get_dataset_digest(data) == get_dataset_digest(rows)
    assert {row["Vendor"] for row in read_all_columns(tmp_path / "t")} >= {"a/b", None}
    assert "Vendor" not in read_all_columns(directory)[0]


def test_a_query_and_a_table(tmp_path):
    url = create_database(tmp_path)
    query = (
        "WITH t AS (SELECT * FROM tickets) SELECT * FROM t WHERE text NOT LIKE '% :x%' -- all\n;"
    )
    assert get_dataset_digest(url, TICKETS.replace(query=query)) == DIGEST
    assert get_dataset_digest(f"{url}?table=tickets") == DIGEST
    for data, query, message in [
        (url, None, "--query"),
        (url, "DELETE FROM tickets", "Check the table or the query"),
        (url, "SELECT text, date FROM tickets", "has no column 'team'"),
        (f"{url}?table=ticket", None, "no such table"),
        (f"{url}x?table=tickets", None, "There is no file"),
        (ROWS, "SELECT 1", "--query needs"),
    ]:
        with pytest.raises(InputError, match=message):
            read_dataset(data, TICKETS.replace(query=query))
    assert get_dataset_digest(f"{url}?table=tickets") == DIGEST


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:SECRET@host:5/db?table=t", "postgresql://me@host:5/db?table=t"),
        ("postgresql://me:a/#@SECRET@host/db", "postgresql://me@host/db"),
        ("postgresql://me:SECRET?@host/db", "postgresql://..."),
        ("postgresql://host/db?password=SECRET&table=t", "postgresql://host/db?table=t"),
        ("postgresql:/me:SECRET@host/db", "postgresql://me@host/db"),
        ("jdbc:sqlserver://host;password=SECRET", "jdbc:sqlserver://host"),
        ("https://SECRET@host/a.csv", "https://host/a.csv"),
        ("s3://key:SECRET@bucket/a.csv", "s3://bucket/a.csv"),
        ("abfss://box@account/a=1/b.csv?sv=1&sig=SECRET", "abfss://box@account/a=1/b.csv"),
        ("s3://bucket/hour=10:00/user=a@b/?.csv", "s3://bucket/hour=10:00/user=a@b/?.csv"),
        ("host=h password=SECRET", "host=h password=..."),
    ],
)
def test_secrets_are_left_out(text, shown):
    assert redact_secrets(text) == shown


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://me:SECRET@/rows.db",
        "nothing://me:SECRET@/db",
        "postgresql://me:a@SECRET@127.0.0.1/db",
        "s3://key:SECRET@bucket/a.csv",
    ],
)
def test_a_refused_url_is_not_quoted(url):
    with pytest.raises(TempregError) as caught:
        read_dataset(url, TICKETS)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("package", "extra", "location"),
    [
        ("psycopg2", "postgres", "postgresql://127.0.0.1/db?table=t"),
        ("xlsxwriter", "xlsx", "a.xlsx"),
        ("deltalake", "delta", "a.delta"),
    ],
)
def test_a_missing_driver_is_named_before_any_work(package, extra, location, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with (
        pytest.raises(InputError, match=rf"{package}.*tempreg\[{extra}\]"),
        open_table_writer(location),
    ):
        pytest.fail("The block ran.")


@pytest.mark.parametrize("location", ["{}/out.delta", "sqlite:///{}/out.db?table=the out"])
def test_a_table_gains_rows_whole_or_not_at_all(tmp_path, location):
    location = location.format(tmp_path)
    rows = {"id": [1, 2**60], "text": ["'); DROP TABLE x; --", None], "score": [0.5, None]}
    for _ in range(2):
        with open_table_writer(location) as write:
            write(pa.table(rows))
    with pytest.raises(InputError, match="Cannot add"), open_table_writer(location) as write:
        write(pa.table(rows | {"more": [1, 2]}))
    with pytest.raises(InputError, match="among the inputs"), open_table_writer(location, location):
        pass
    assert read_all_columns(location) == 2 * pa.table(rows).to_pylist()


def test_text_stays_text_in_a_workbook(tmp_path):
    texts = ["=1+1", "{=1+1}", "http://127.0.0.1/", "007", "<r><f>1</f></r>", " a\nb "]
    day = pd.Timestamp("2024-01-05 10:00:01")
    rows = {"=text": texts, "id": [1, 2**60, None] * 2, "at": [day, day.replace(year=1800)] * 3}
    with open_table_writer(path := tmp_path / "a.xlsx") as write:
        write(pa.table(rows))
    sheet = pytest.importorskip("openpyxl").load_workbook(path).active
    assert [(c.value, c.data_type, c.hyperlink) for c in sheet["A"]] == [
        (text, "s", None) for text in ["=text", *texts]
    ]
    assert [cell.value for cell in sheet["B"][1:4]] == [1, str(2**60), None]
    assert [cell.value for cell in sheet["C"][1:3]] == [day, "1800-01-05 10:00:01"]
    with pytest.raises(InputError, match="32,767"), open_table_writer(path) as write:
        write(pa.table({"text": ["a" * 40_000]}))
