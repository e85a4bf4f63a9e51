import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from tempreg.data.conversion import read_features, read_request
from tempreg.data.dataset import read_dataset
from tempreg.data.limits import MAX_TEXT_LENGTH
from tempreg.data.numbers import read_numbers
from tempreg.errors import InputError
from tempreg.io.cells import convert_cells, is_nested, is_rounded
from tempreg.settings.dataset import DatasetSchema
from tests.data.samples import get_dataset_digest, list_row_errors, to_frame, write_file

MEASURED = DatasetSchema(features=["size", "city"], label="team", time="date")
EMBEDDED = MEASURED.replace(features="vector")


def test_measurements_are_the_same_from_every_format(tmp_path):
    rows = to_frame(size=[0.1, -0.0, None, 1234.5, 7], city=["Oslo", "NA", None, "007", " oslo"])
    saved = {
        "points.csv": rows.to_csv(na_rep="").replace("-0.0", "0"),
        "commas.csv": rows.to_csv(sep=";", decimal=",").replace("1234", "1.234"),
        "lines.jsonl": rows.to_json(orient="records", lines=True),
        "single.parquet": rows.astype({"size": "float32"}).to_parquet(),
    }
    rows.to_excel(sheet := io.BytesIO())
    for name, content in (saved | {"sheet.xlsx": sheet.getvalue()}).items():
        assert get_dataset_digest(
            write_file(tmp_path, content, name), MEASURED
        ) == get_dataset_digest(rows, MEASURED)
    schema = read_dataset(tmp_path / "commas.csv", MEASURED).schema
    assert (schema.decimal, schema.categorical, schema.embedding_width) == (",", ("city",), 0)
    assert get_dataset_digest(rows, schema) == get_dataset_digest(rows, MEASURED)
    oslo, _, missing, _, again = read_features(rows, schema).categories[:, 0]
    assert (oslo == again != 0) and missing == 0  # noqa: PT018


@pytest.mark.parametrize(
    ("mark", "cells", "expected"),
    [
        (
            ".",
            ["1,234.5", " +2 ", "1e3", "($3.50)", "4-", "\u22125"],
            [1234.5, 2, 1e3, -3.5, -4, -5],
        ),
        (",", ["1.234,5", "1 234", ",5", 1.234, Decimal("2.5")], [1234.5, 1234, 0.5, 1.234, 2.5]),
        (".", ["", "N/A", "null", "#DIV/0!", None, float("nan")], [np.nan] * 6),
        (".", ["1,5", "12 kg", "1e99", "inf", "1_0", "0x1", "%", [1.0]], [np.inf] * 8),
        (".", ["10.65%", "(2 %)", True, " No"], [0.1065, -0.02, 1, 0]),
        (",", ["1.5", "0.123"], [np.inf] * 2),
    ],
)
def test_formatted_numbers_are_parsed(mark, cells, expected):
    assert_array_equal(read_numbers(convert_cells(cells), mark), np.float32(expected))


def test_ambiguous_comma_requires_decimal_option():
    rows = to_frame(size=["1,234", "12"], city=["a", "b"])
    with pytest.raises(InputError, match=r"'1,234'.*--decimal"):
        read_dataset(rows, MEASURED)
    schema = read_dataset(rows, MEASURED.replace(decimal=".")).schema
    assert read_features(rows, schema).numbers[:, 0].tolist() == [1234, 12]


def test_later_rows_do_not_change_column_type():
    first = to_frame(size=["1.5", "2"], city=["Oslo", "Bern"])
    schema = read_dataset(first, MEASURED).schema
    flood = to_frame(size=["big", "1,5"] * 20, city=["1"] * 40, date=["2024-02-01"] * 40)
    later = read_dataset(pd.concat([first, flood]), schema)
    assert (later.schema, later.digest) == (schema, get_dataset_digest(first, MEASURED))
    assert later.rejected_rows.by_reason == {"a feature that is not a number": 40}


def test_numbers_can_be_declared_categories():
    rows = to_frame(size=[1, 2], city=["Oslo", "Bern"])
    schema = read_dataset(rows, MEASURED.replace(categorical=["size", "city"])).schema
    assert read_features(rows, schema).categories.shape == (2, 2)
    with pytest.raises(InputError, match=r"city is 'Oslo'.*--categorical"):
        read_dataset(rows, MEASURED.replace(categorical="size"))


def test_embeddings_are_the_same_from_every_format(tmp_path):
    vectors = np.float32([[0.5, -1, 2], [3, 0.25, 0], [1, 1, 1]])
    rows = to_frame(vector=list(vectors))
    lists = rows.assign(vector=vectors.tolist())
    saved = {
        "numpy.csv": rows.to_csv(),
        "lists.csv": lists.to_csv(),
        "lists.jsonl": lists.to_json(orient="records", lines=True),
        "lists.parquet": rows.to_parquet(),
    }
    for name, content in saved.items():
        assert get_dataset_digest(
            write_file(tmp_path, content, name), EMBEDDED
        ) == get_dataset_digest(rows, EMBEDDED)
    schema = read_dataset(rows, EMBEDDED).schema
    fixed = pa.table({"vector": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 3)})
    assert_array_equal(read_features(fixed[1:], schema).numbers, vectors[1:])


def test_invalid_embeddings_are_rejected_and_predicted_as_zeros():
    bad = [[1, 2], [1, np.inf, 3], None, "[1, x, 3]", 4.0]
    rows = to_frame(vector=[*bad, *[[1, 2, 3]] * 6])
    dataset = read_dataset(rows, EMBEDDED)
    assert dataset.schema.embedding_width == 3
    assert [line for line, _ in list_row_errors(dataset)] == [1, 2, 3, 4, 5]
    assert read_features(rows, dataset.schema).numbers.sum(axis=1).tolist() == [0] * 5 + [6] * 6


def test_any_cell_gives_a_text():
    cells = [None, np.nan, pd.NA, "", 3.0, " a\r\nb ", "\ud800", b"x", "y" * (MAX_TEXT_LENGTH + 1)]
    texts = read_features(pd.DataFrame({" Body": cells}), DatasetSchema(text="body")).texts
    assert texts.tolist() == ["", "", "", "", "3", "a\nb", "?", "x", "y" * MAX_TEXT_LENGTH]


@pytest.mark.parametrize("cells", [[b"caf\xe9"], ["fine", b"caf\xe9"]])
def test_bytes_that_are_not_utf8_are_refused(cells):
    with pytest.raises(InputError, match=r"'body'.*not UTF-8"):
        read_features(pd.DataFrame({"body": cells}), DatasetSchema(text="body"))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DatasetSchema(features=["b", "a"], categorical=["b"]), "0.05", "0.05 AUD/MWh"),
        (DatasetSchema(features=["b", "a"], categorical=()), 1.0, np.inf),
        (DatasetSchema(features="a", embedding_width=2), [1, 2], [1, 2, 3]),
    ],
)
def test_a_request_with_no_readable_value_in_a_column_is_refused(schema, good, bad, caplog):
    def request(*cells):
        return read_request(pd.DataFrame({"a": list(cells), "b": 2}), schema)

    with pytest.raises(InputError, match="No value in column 'a'"):
        request(bad, None, bad)
    assert len(request(None, "N/A")) == 2
    assert not caplog.text
    assert len(request(bad, None, good, bad)) == 4
    assert "2 in column 'a'" in caplog.text


def test_lists_objects_and_rounded_floats_are_told_from_text():
    column = convert_cells([None, ["a"], {}, [1], [0.5], "[1]", 2**70, 2**60, 2.0**53, 1.0])
    assert np.flatnonzero(is_nested(column)).tolist() == [1, 2, 3, 4]
    assert np.flatnonzero(is_rounded(column)).tolist() == [8]


def test_columns_of_text_are_joined():
    table = pa.table({"body": ["b", "b", None], "title": ["a", None, None]})
    assert read_features(table, DatasetSchema(text=["title", "body"])).texts.tolist() == [
        "a\nb",
        "b",
        "",
    ]


def test_every_row_is_predicted_whatever_its_numbers():
    schema = DatasetSchema(features=["b", "a"], categorical=())
    for cells in ([1, np.inf, None], ["1", "junk", ""], pd.array([1, None, None], "Int64")):
        frame = pd.DataFrame({"a": cells, "b": 2})
        assert_array_equal(read_features(frame, schema).numbers, [[2, 1], [2, np.nan], [2, np.nan]])
        assert read_features(frame[:0], schema).numbers.shape == (0, 2)
