"""Small files that would unpack, or be parsed, into more than any memory holds."""

import gzip
import io
import random
import zipfile

import openpyxl
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError
from tempreg.io.formats import delimited
from tempreg.io.formats import text as decoding
from tempreg.io.limits import MAX_COLUMNS
from tests.data.samples import HEADER, TICKETS, write_file


def make_zip(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


def make_workbook(**cells):
    book = openpyxl.Workbook()
    sink = io.BytesIO()
    book.active.append(HEADER.strip().split(","))
    for cell_reference, value in cells.items():
        book.active[cell_reference] = value
    book.save(sink)
    return sink.getvalue()


def make_wide_csv():
    return HEADER.encode() + b",,,\n" * 4_000_000


def repeated_text():
    text = random.Random(0).randbytes(50_000).hex()
    cells = '<c t="s"><v>0</v></c>' * 10_000
    return make_zip(
        {
            "xl/sharedStrings.xml": f"<sst><si><t>{text}</t></si></sst>",
            "xl/worksheets/sheet1.xml": f"<sheetData><row>{cells}</row></sheetData>",
        }
    )


def repeated_cell():
    cell = '<table:table-cell table:number-columns-repeated="1000" office:value="1"/>'
    row = f'<table:table-row table:number-rows-repeated="90000">{cell}</table:table-row>'
    return make_zip({"content.xml": row})


PAST_A_LIMIT = {
    "repeated.ods": (repeated_cell, "90,000 rows and 1,000 columns"),
    "commas.csv.gz": (lambda: gzip.compress(make_wide_csv()), "200 times"),
    "commas.parquet.gz": (lambda: gzip.compress(make_wide_csv()), "200 times"),
    "commas.zip": (lambda: make_zip({"rows.csv": make_wide_csv()}), "200 times"),
    "twice.zip": (lambda: make_zip({"rows.csv.gz": gzip.compress(make_wide_csv())}), "200 times"),
    "commas.xlsx": (lambda: make_zip({"xl/sheet.xml": make_wide_csv()}), "200 times"),
    "corner.xlsx": (lambda: make_workbook(XFD1048576=1), "1,048,576 rows and 16,384 columns"),
    "repeated.xlsx": (repeated_text, "MB of text"),
    "wide.csv": (lambda: "," * MAX_COLUMNS + HEADER, "50,000 columns"),
    "sparse.csv": (lambda: "," * 5_000 + HEADER + "x\n" * 9_000, "lack nearly all"),
    "headless.csv": (lambda: "," * (2 << 20), "no header within"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    make, message = PAST_A_LIMIT[name]
    with pytest.raises(InputError, match=message):
        read_dataset(write_file(tmp_path, make(), name), TICKETS)


@pytest.mark.parametrize(
    ("name", "start"), [("a.csv", HEADER), ("b.csv", HEADER + '"\n'), ("c.jsonl", "{}\n")]
)
def test_an_endless_row_is_refused_by_line(tmp_path, monkeypatch, name, start):
    for module in (decoding, delimited):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(InputError, match=r"line 2 of .* longer than the limit"):
        read_dataset(write_file(tmp_path, start + "x" * (9 << 20), name), TICKETS)
