"""The search for input files, and its isolation between partitions."""

import json
import os
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest

from tempreg.errors import InputError
from tempreg.io.chunk import DecodeError, ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.io.storage.files import find_files, list_files
from tempreg.io.storage.filesystem import FileSystem, get_storage_options


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names, content="a\n1\n"):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def list_names(*locations):
    return [file.name for file in find_files(locations)]


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("d", ["d/a.csv", "d/e/f/b.csv"]),
        ("d/**", ["d/a.csv", "d/e/f/b.csv"]),
        ("d/**/?.csv", ["d/a.csv", "d/e/f/b.csv"]),
        ("*/*.txt", ["d/c.txt"]),
        ("d/[e]", ["d/e/f/b.csv"]),
        ("d/_*", ["d/_temporary/a.csv"]),
    ],
)
def test_glob_dialect(location, expected):
    create_files("d/a.csv", "d/c.txt", "d/e/f/b.csv", "d/.a.csv", "d/_temporary/a.csv")
    assert list_names(location) == expected


def test_skipped_files_are_reported():
    create_files("d/january.txt", "d/_SUCCESS")
    with pytest.raises(InputError, match=r"holds no table.*'january\.txt'\."):
        list_files(["d"])
    create_files("d/february.csv")
    (chunk,) = read_chunks("d", ReadOptions(["a"], reads_all_columns=False))
    assert [note.rpartition(": ")[2] for note in chunk.notes] == ["'january.txt'."]


@pytest.mark.parametrize("location", ["d", "d/*", "d/**/*", "d/x/../vendor=*"])
def test_partition_contents_cannot_affect_other_partitions(location):
    create_files("d/vendor=oak/a.csv", "d/vendor=ash/a.csv", "d/x/_SUCCESS")
    inner_names = ["vendor=oak", "VENDOR=oak", "%76endor=oak", " vendor =oak", "*", "a\nb"]
    create_files(*(f"d/vendor=ash/{name}/b.csv" for name in inner_names))
    create_files("d/vendor=ash/t/_delta_log/0.json", "d/vendor=ash/s/_spark_metadata/0")
    create_files(os.fsdecode(b"d/vendor=ash/\xff.csv"))
    Path("d/vendor=ash/loop").symlink_to(".")
    Path("d/vendor=ash/self.csv").symlink_to("self.csv")
    os.mkfifo("d/vendor=ash/pipe.csv")
    with zipfile.ZipFile("d/vendor=ash/vendor=oak.zip", "w") as archive:
        for name in ("vendor=oak/c.csv", "../vendor=oak/d.csv", "/vendor=oak/e.csv"):
            archive.writestr(name, "a\n1\n")
    files = list(find_files([location]))
    others = [file for file in files if file.partitions != {"vendor": "ash"}]
    assert [(Path(f.name).name, f.partitions) for f in others] == [("a.csv", {"vendor": "oak"})]
    assert {file.format for file in files} == {"delimited", "delta"}


def test_only_committed_spark_files_are_read():
    def write_log(name, *files, action="add"):
        records = ({"path": f"s3a://old/sink/{file}", "action": action} for file in files)
        create_files(
            f"sink/_spark_metadata/{name}", content="\n".join(["v1", *map(json.dumps, records)])
        )

    create_files(*(f"sink/k={key}/{name}.csv" for key in ("a b", "c") for name in "wxyz"))
    write_log("8", "k=c/w.csv")
    write_log("9.compact", "k=a%20b/x.csv", "k=c/z.csv")
    write_log("10", "k=c/y.csv")
    write_log("11", "k=c/z.csv", action="delete")
    write_log(".12.tmp", "k=c/x.csv")
    for locations in (["sink"], ["."], ["sink/*/*.csv"], ["sink/k=a b", "sink/k=c"]):
        assert list_names(*locations) == ["sink/k=a b/x.csv", "sink/k=c/y.csv"]


def test_azure_credentials_come_from_environment(monkeypatch):
    url = "abfss://box@account.dfs.core.windows.net/rows"
    for name in ("ACCOUNT_KEY", "KEY"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=dummy")
    assert get_storage_options(url) == {"sas_token": "?sv=1&sig=dummy"}
    monkeypatch.setenv("AZURE_STORAGE_KEY", "ZHVtbXk=")
    assert get_storage_options(url) == {"account_key": "ZHVtbXk="}
    assert FileSystem(url).format_path(Path("a.csv")) == url.replace("rows", "a.csv")
    assert get_storage_options("gs://bucket/rows") == {}


def test_undecodable_sqlite_cell_rejects_one_row():
    with closing(sqlite3.connect("rows.db")) as connection:
        connection.executescript(
            """CREATE TABLE t (a TEXT, b JSON);
            INSERT INTO t VALUES ('x', '{"c": 1}'), (CAST(x'68ff' AS TEXT), '{"c": 2}');"""
        )
    (chunk,) = read_chunks(
        "sqlite:///rows.db?table=t", ReadOptions(["a", "b.c"], reads_all_columns=False)
    )
    assert chunk.errors.tolist() == [DecodeError.NONE, DecodeError.NOT_UTF8]
    assert chunk.error_columns == {2: "a"}
    assert chunk.columns["b.c"].to_pylist() == [1, 2]
    with pytest.raises(InputError, match="OperationalError: unrecognized token") as caught:
        list(read_chunks("sqlite:///rows.db", ReadOptions([], True, query="SELECT 'SECRET")))
    assert "SECRET" not in str(caught.value)


def test_repeated_map_key_rejects_one_row():
    cells = pa.array([[("t", "a")], [("t", "a"), ("t", "b")]], pa.map_(pa.string(), pa.string()))
    (chunk,) = read_chunks(pa.table({"m": cells}), ReadOptions(["m.t"], False, time="m.t"))
    assert chunk.errors.tolist() == [DecodeError.NONE, DecodeError.AMBIGUOUS_KEY]
