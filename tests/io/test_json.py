"""JSON files: keys, the list of records, and lines that cannot be parsed."""

import json

import pytest

from tempreg.errors import InputError
from tempreg.io.chunk import DecodeError, ReadOptions
from tempreg.io.columns import MissingColumnError
from tempreg.io.formats import json_records
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DecodingOptions
from tests.data.samples import write_file

AMBIGUOUS = DecodeError.AMBIGUOUS_KEY


def read_cells(path, column, **options):
    """Return each row's value of `column`, or its error."""
    cells = []
    for chunk in read_chunks(path, ReadOptions([column], reads_all_columns=False, **options)):
        for line, error, cell in zip(chunk.lines, chunk.errors, chunk.columns[column], strict=True):
            if error == AMBIGUOUS:
                assert chunk.error_columns[line] == column
            cells.append(DecodeError(error) if error else cell.as_py())
    return cells


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
@pytest.mark.parametrize(
    ("column", "record", "expected"),
    [
        ("t", '{" T": "a"}', "a"),
        ("t", '{"t": "a", "T": "a", "t": "a"}', "a"),
        ("t", '{"t": "a", "u": 1, "u": 2}', "a"),
        ("t", '{"t": "a", "t": "b"}', AMBIGUOUS),
        ("t", '{"t": "a", "\\u0074": "b", "u": "\\u003a"}', AMBIGUOUS),
        ("t", '{"t": "a", "T": "b"}', AMBIGUOUS),
        ("t", '{"t": null, "T": "b"}', AMBIGUOUS),
        ("m.t", '{"m": {"t": "a"}}', "a"),
        ("m.t", '{"m": "{\\"t\\": \\"a\\"}"}', "a"),
        ("m.t", '{"m.t": "a", "m": null}', "a"),
        ("m.t", '{"m.t": "a", "m": "[bot] name"}', "a"),
        ("m.t", '{"m.t": "b", "m": {"t": "a"}}', AMBIGUOUS),
        ("m.t", '{"m.t": "b", "m": {"t": null}}', AMBIGUOUS),
        ("m.t", '{"m": {"t": "a", "t": "b"}}', AMBIGUOUS),
        ("m.t", '{"m": {"t": "a"}, "m": {"t": "b"}}', AMBIGUOUS),
        ("m.t", '{"m": [{"t": "a"}, {"t": "b"}]}', '["a", "b"]'),
        ("m.u.t", '{"m.u": {"t": "b"}, "m": {"u": {"t": "a"}}}', AMBIGUOUS),
    ],
)
def test_record_cannot_choose_role_value(tmp_path, name, column, record, expected):
    records = [record, json.dumps({column: "other"})]
    content = "\n".join(records) if name == "rows.jsonl" else f"[{', '.join(records)}]"
    cells = read_cells(write_file(tmp_path, content, name), column, time=column)
    assert cells == [expected, "other"]


def test_exact_spelling_of_input_has_precedence(tmp_path):
    path = write_file(tmp_path, '{"A": "x", "a": "y"}\n{"A": "x", " a": "y"}', "rows.jsonl")
    assert read_cells(path, "a") == ["y", AMBIGUOUS]


@pytest.mark.parametrize("column", ["a", "m.a"])
def test_key_must_exist_in_some_file(tmp_path, column):
    write_file(tmp_path, '{"m": {"b": 1}}', "1.jsonl")
    write_file(tmp_path, "prose", "2.jsonl")
    with pytest.raises(MissingColumnError, match=f"1.jsonl has no column '{column}'"):
        read_cells(tmp_path, column)
    write_file(tmp_path, '{"a": "x", "m": {"a": "x"}}', "3.jsonl")
    assert read_cells(tmp_path, column) == [None, DecodeError.NOT_JSON, "x"]


@pytest.mark.parametrize(
    "value", ["9" * 5000, "[" * 5000 + "]" * 5000, '"\\ud83d"', '"\\x"', '"a\tb"'], ids=range(5)
)
def test_unparsable_line_rejects_only_its_row(tmp_path, value):
    path = write_file(tmp_path, f'{{"a": 1}}\n{{"a": 2, "b": {value}}}\n{{"a": 3}}', "rows.jsonl")
    assert read_cells(path, "a") == [1, DecodeError.NOT_JSON, 3]


@pytest.mark.parametrize(
    "value", ["9" * 4300, "1e999", "NaN", "[" * 199 + "]" * 199, "[1, 1e999]"], ids=range(5)
)
def test_value_at_parser_limit_changes_no_other_row(tmp_path, value):
    path = write_file(
        tmp_path, f'{{"a": 1}}\n{{"a": {value}, "b": 1, "b": 2}}\n{{"a": 3}}', "a.jsonl"
    )
    assert read_cells(path, "a")[::2] == [1, 3]


@pytest.mark.parametrize(
    "value", ['"\\ud83d"', '"a\tb"', "9" * 5000, "[" * 5000 + "]" * 5000], ids=range(4)
)
def test_lenient_parsing_of_list_changes_no_other_row(tmp_path, value):
    values = ['"\\u00e9\\n"', "-0", "-0.0", "1E+5", "1e999", "9" * 19, "true", '{"k": [1, "z"]}']

    def read_list(items):
        content = "[" + ",\r\n".join(f'{{\n "a" : {item} }}' for item in items) + "]"
        return list(map(repr, read_cells(write_file(tmp_path, content, "rows.json"), "a")))

    assert read_list([*values, value])[:-1] == read_list(values)


def test_line_numbers_continue_across_batches_and_blank_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "BATCH_RECORDS", 2)
    path = write_file(tmp_path, '{"a": 1}\n \r\n\n{}\n\ufeff{}\r\n[]', "rows.jsonl")
    chunks = list(read_chunks(path, ReadOptions(["a"], reads_all_columns=False)))
    assert [chunk.lines.tolist() for chunk in chunks] == [[1, 4], [5, 6]]
    assert chunks[1].errors.tolist() == [DecodeError.NONE, DecodeError.NOT_JSON]


ROW = {"a": 1, "t": 0}
OTHER_ROWS = [{"a": 2, "t": 0}] * 3


@pytest.mark.parametrize(
    ("document", "records", "expected"),
    [
        ({"page": 1, "data": [ROW]}, None, [1]),
        (ROW | {"data": OTHER_ROWS}, None, [1]),
        ({"t": 0, "tags": ["x"]}, None, [None]),
        ({"data": [ROW], "rejected": OTHER_ROWS}, "data", [1]),
        ({"result": {"items": [ROW]}}, "result.items", [1]),
        ({"data": None}, "data", []),
        ([ROW], "data", [1]),
        ({"data": [ROW], "rejected": OTHER_ROWS}, None, "--records"),
        ({"data": [ROW], "rejected": []}, None, "--records"),
        ({"t": 0, "data": OTHER_ROWS}, None, "--records"),
        ({"result": {"items": [ROW]}}, None, "--records"),
        ({"data": [ROW]}, "rows", "--records rows"),
    ],
)
def test_record_list_is_declared_or_unique(tmp_path, document, records, expected):
    write_file(tmp_path, json.dumps(document), "1.json")
    write_file(tmp_path, json.dumps(ROW), "2.jsonl")
    chunks = read_chunks(tmp_path, ReadOptions(["a", "t"], False, DecodingOptions(records=records)))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            list(chunks)
    else:
        assert [cell.as_py() for chunk in chunks for cell in chunk.columns["a"]] == [*expected, 1]


def test_copied_records_keep_other_keys(tmp_path):
    path = write_file(tmp_path, '{"z": 1, "M": {"a": "x"}, "B": "y", "z": 2}', "rows.jsonl")
    (chunk,) = read_chunks(path, ReadOptions(["m.a", "b"], reads_all_columns=True))
    cells = {name: column[0].as_py() for name, column in chunk.columns.items()}
    assert cells == {"z": 2, "M": '{"a": "x"}', "b": "y", "m.a": "x"}
    assert chunk.derived == ("m.a",)
