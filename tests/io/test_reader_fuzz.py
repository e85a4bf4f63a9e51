"""Seeded fuzz tests of the readers."""

import csv
import gzip
import io
import random
import zipfile
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.formats import delimited
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DecodingOptions
from tests.data.samples import TICKETS, make_ticket_table, write_file

ROUNDS = 60
HEADER = ["a", "b", "c"]
PIECES = [*'""",,\\\\\n\r; x\0\ufeff', "\r\n", '\\"', '",', ',"', "7,8,9", "\n7,8,9\n", "a,b,c"]
HONEST = [["1", "plain", "p"], ["2", 'a "b", c', "q"], ["3", "two\r\nlines", ""], ["4", "", "r"]]


def write_with_csv_module(rows, ending, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator=ending, **options).writerows([HEADER, *rows])
    return text.getvalue()


def write_with_pandas(rows, ending):
    return pd.DataFrame(rows, columns=HEADER).to_csv(index=False, lineterminator=ending)


def write_with_arrow(rows, ending):
    sink = io.BytesIO()
    table = pa.table(list(map(list, zip(*rows, strict=True))), HEADER)
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(eol=ending))
    return sink.getvalue().decode()


def like_spark(rows, ending):
    def quoted(cell):
        escaped = cell.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(cell) & set(',"\n' + ending) else cell

    return "".join(",".join(map(quoted, row)) + ending for row in [HEADER, *rows])


def all_escaped(rows, ending):
    return write_with_csv_module(
        rows, ending, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL
    )


def read_rows(path, quote_escape=None):
    chunks = read_chunks(
        path, ReadOptions(HEADER, True, DecodingOptions(quote_escape=quote_escape))
    )
    return [
        [cell or "" for cell in row.values()]
        for chunk in chunks
        for row in pa.table(chunk.columns).to_pylist()
    ]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "write", [write_with_csv_module, write_with_pandas, write_with_arrow, like_spark, all_escaped]
)
def test_hostile_cells_change_no_other_row(tmp_path, monkeypatch, write, ending):
    rng = random.Random(f"{write.__name__}{ending}")
    refused = 0
    for _ in range(ROUNDS):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", rng.choice([9, 40, 1 << 20, 1 << 20]))
        rows = list(HONEST)
        for _ in range(2):
            cells = ["".join(rng.choices(PIECES, k=rng.randrange(5))) for _ in HEADER]
            rows.insert(rng.randrange(len(rows) + 1), cells)
        try:
            read = read_rows(write_file(tmp_path, write(rows, ending)))
        except InputError:
            refused += 1
            continue
        for got, row in zip(read, rows, strict=True):
            if row in HONEST:
                assert got == row, rows
            else:  # A row may lose its own line ending or keep its own escapes, and no more.
                assert list(map(normalize_cell, got)) == list(map(normalize_cell, row)), rows
    assert refused < ROUNDS / 3  # Refusing everything would pass the rest.


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("write", "escape"),
    [
        (write_with_pandas, "double"),
        (write_with_arrow, "double"),
        (like_spark, "backslash"),
        (all_escaped, "backslash"),
    ],
)
def test_declared_escape_reads_every_valid_cell(tmp_path, monkeypatch, write, escape, ending):
    rng = random.Random(f"{write.__name__}{ending}")
    # Spark's writer trims a carriage return that it would leave unquoted.
    pieces = [piece for piece in PIECES if piece != "\r" or write is not like_spark]
    for _ in range(ROUNDS // 3):
        monkeypatch.setattr(delimited, "BLOCK_BYTES", rng.choice([9, 40, 1 << 20]))
        rows = [
            ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in HEADER] for _ in range(20)
        ]
        assert read_rows(write_file(tmp_path, write(rows, ending)), escape) == rows


def test_ambiguous_escape_error_names_option(tmp_path):
    path = write_file(tmp_path, write_with_pandas([["1", '\\",\n', "x"], *HONEST], "\n"))
    with pytest.raises(InputError, match="--quote-escape"):
        read_rows(path)


def normalize_cell(cell):
    return cell.replace("\\", "").strip("\r\n")


def save_sample(name):
    rows = make_ticket_table(2, 4)
    sink = io.BytesIO()
    if name == "rows.xlsx":
        rows.to_excel(sink, index=False)
    elif name == "rows.zip":
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo("rows.csv"), rows.to_csv())
    elif name == "rows.csv.gz":
        sink.write(gzip.compress(rows.to_csv().encode(), mtime=0))
    elif name == "rows.csv":
        rows.to_csv(sink)
    else:
        rows.to_json(sink, orient="records", lines=name == "rows.jsonl")
    return sink.getvalue()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "csv.gz", "zip", "xlsx"])
def test_a_damaged_file_is_read_or_refused(tmp_path, suffix):
    name = f"rows.{suffix}"
    rng = random.Random(suffix)
    whole = save_sample(name)
    expected = read_dataset(write_file(tmp_path, whole, name), TICKETS)
    for _ in range(ROUNDS // 2):
        index = rng.randrange(len(whole))
        junk = rng.choice([rng.randbytes(1), rng.choice(PIECES).encode(), b"{", b"]", b""])
        damaged = whole[:index] + junk + whole[index + rng.choice([0, 1, 1, 1, 3]) :]
        with suppress(InputError):
            dataset = read_dataset(write_file(tmp_path, damaged, name), TICKETS)
            if suffix in ("csv.gz", "zip", "xlsx"):  # These have checksums.
                assert dataset.digest == expected.digest
            else:  # The damage touches two rows at most.
                assert abs(len(dataset) - len(expected)) <= 2
