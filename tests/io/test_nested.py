import json
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tempreg.data.conversion import read_features
from tempreg.data.dataset import read_dataset
from tempreg.data.rejected_rows import RowError
from tempreg.errors import InputError
from tempreg.io.cells import convert_cells, is_list
from tempreg.io.chunk import DecodeError, ReadOptions
from tempreg.io.limits import MAX_EXPANSION
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DatasetSchema
from tests.data.samples import get_dataset_digest, list_row_errors, write_file

GITHUB = DatasetSchema(text="title", label="labels.name", time="created_at", source="user.login")
FLAT = DatasetSchema(text="title", label="label", time="created_at", source="user")


def make_issue(title, *labels, user="ann"):
    return {
        "title": title,
        "created_at": "2024-01-05T10:00:00Z",
        "user": user and {"login": user, "id": 1},
        "labels": [{"name": name, "color": "red"} for name in labels],
    }


ISSUES = [
    make_issue("crash", "bug"),
    make_issue("unseen"),
    make_issue("both", "bug", "docs"),
    make_issue("typo", "docs", user=None),
    make_issue("twice", "bug", "Bug"),
    make_issue("slow", "bug"),
]


def write_parquet(directory, rows):
    parquet.write_table(pa.Table.from_pylist(rows), directory / "a.parquet")
    return directory / "a.parquet"


FORMS = [
    lambda directory, rows: write_file(directory, json.dumps(rows, indent=1), "a.json"),
    lambda directory, rows: write_file(directory, "\n".join(map(json.dumps, rows)), "a.jsonl"),
    lambda _, rows: pd.DataFrame(rows),
    lambda _, rows: pd.json_normalize(rows),
    write_parquet,
]


@pytest.mark.parametrize("form", FORMS)
def test_issues_as_github_exports_them(tmp_path, form):
    dataset = read_dataset(form(tmp_path, ISSUES), GITHUB)
    assert list_row_errors(dataset) == [
        (2, RowError.NO_LABEL.reason),
        (3, RowError.NESTED_LABEL.reason),
    ]
    flat = {
        "title": ["crash", "typo", "twice", "slow"],
        "label": ["bug", "docs", "bug", "bug"],
        "user": ["ann", None, "ann", "ann"],
        "created_at": "2024-01-05 10:00",
    }
    assert dataset.digest == get_dataset_digest(pd.DataFrame(flat), FLAT)


@pytest.mark.parametrize("form", FORMS)
def test_a_misspelled_key_is_named(tmp_path, form):
    with pytest.raises(InputError, match=r"no column 'labels.nam'. Did you mean 'labels.name'"):
        read_dataset(form(tmp_path, ISSUES), GITHUB.replace(label="labels.nam"))


def test_a_file_without_any_label_does_not_stop_the_others(tmp_path):
    write_file(tmp_path, json.dumps([make_issue("new", user=None)]), "b.json")
    write_file(tmp_path, json.dumps([make_issue("a", "bug"), make_issue("b", "docs")]), "a.json")
    assert len(read_dataset(tmp_path, GITHUB)) == 2


@pytest.mark.parametrize("form", FORMS)
def test_tasks_as_label_studio_exports_them(tmp_path, form):
    def task(text, *choices):
        annotations = [{"result": [{"value": {"choices": chosen}}]} for chosen in choices]
        return {"data": {"text": text}, "annotations": annotations, "updated_at": "2024-01-05"}

    tasks = [task("a", ["x"]), task("b", ["y"], ["y"]), task("c", ["x"], ["y"]), task("d", ["x"])]
    schema = DatasetSchema(
        text="data.text", label="annotations.result.value.choices", time="updated_at"
    )
    assert list_row_errors(read_dataset(form(tmp_path, tasks), schema)) == [
        (3, RowError.NESTED_LABEL.reason)
    ]
    first = schema.replace(label="annotations.0.result.value.choices")
    flat = {"data.text": list("abcd"), first.label: list("xyxx"), "updated_at": "2024-01-05"}
    assert get_dataset_digest(form(tmp_path, tasks), first) == get_dataset_digest(
        pd.DataFrame(flat), first
    )
    assert list(read_features(pd.DataFrame(tasks), schema).texts) == list("abcd")


def save_json_cells(directory, rows):
    """Write a CSV file with JSON in its cells, as MTurk does."""
    frame = pd.DataFrame(rows).map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell))
    return write_file(directory, frame.to_csv(index=False))


@pytest.mark.parametrize("form", [*FORMS, save_json_cells])
def test_each_annotation_is_a_row(tmp_path, form):
    def create_task(text, **labels):
        annotations = [
            {"by": name, "at": "2024-01-05", "result": [{"choices": [label]}]}
            for name, label in labels.items()
        ]
        return {"text": text, "annotations": annotations}

    tasks = [create_task("a", ann="x", bob="y"), create_task("b"), create_task("c", bob="x")]
    roles = {"label": "result.choices", "source": "by", "time": "at"}
    roles = {role: f"annotations.{path}" for role, path in roles.items()}
    options = ReadOptions(["text", *roles.values()], reads_all_columns=False, **roles)
    (chunk,) = read_chunks(form(tmp_path, tasks), options)
    assert [tuple(row.values()) for row in pa.table(chunk.columns).to_pylist()] == [
        ("a", "x", "ann", "2024-01-05"),
        ("a", "y", "bob", "2024-01-05"),
        ("b", None, None, None),
        ("c", "x", "bob", "2024-01-05"),
    ]
    assert (chunk.lines - chunk.lines[0]).tolist() == [0, 0, 1, 2]


def test_record_with_too_many_items_is_rejected():
    frame = pd.DataFrame({"a": [[{"y": 1, "by": 2}] * count for count in (MAX_EXPANSION + 1, 1)]})
    (chunk,) = read_chunks(frame, ReadOptions(["a.y", "a.by"], False, label="a.y", source="a.by"))
    assert chunk.errors.tolist() == [DecodeError.UNREADABLE_VALUE, DecodeError.NONE]


def test_legacy_rules_join_sources():
    frame = pd.DataFrame({"a": [[{"y": "x", "by": "ann"}, {"y": "x", "by": "bob"}]]})
    options = ReadOptions(["a.y", "a.by"], False, label="a.y", source="a.by", has_legacy_rules=True)
    (chunk,) = read_chunks(frame, options)
    assert pa.table(chunk.columns).to_pylist() == [{"a.y": "x", "a.by": "ann\nbob"}]


def test_invalid_json_cell_rejects_only_its_row():
    cells = [b'{"a": 1}', b'{"a": ', b'{"a": "\xff"}', b'{"a": 1, "a": 2}', b"prose", None]
    table = pa.table({"m": pa.array(cells).view(pa.string())})
    (chunk,) = read_chunks(table, ReadOptions(["m.a"], reads_all_columns=False))
    errors = [DecodeError.UNREADABLE_VALUE, DecodeError.NOT_UTF8, DecodeError.AMBIGUOUS_KEY]
    assert chunk.errors.tolist() == [0, *errors, 0, 0]
    assert chunk.error_columns == dict.fromkeys([2, 3, 4], "m.a")


def test_inferred_column_cannot_shadow_struct_field():
    table = pa.table({"m": [{"t": "a"}, {"t": "a"}, {"t": None}], "m.t": [None, "b", "c"]})
    (chunk,) = read_chunks(table, ReadOptions(["m.t"], reads_all_columns=False, time="m.t"))
    assert chunk.columns["m.t"].to_pylist() == ["a", None, "c"]
    assert chunk.errors.tolist() == [0, DecodeError.AMBIGUOUS_KEY, 0]


def test_decimal_list_is_numeric():
    column = convert_cells([[Decimal("0.5"), Decimal(2)]])
    assert is_list(column)
    assert column.to_pylist() == [[0.5, 2.0]]
