import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tempreg.data.dataset import read_dataset
from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.columns import MissingColumnError
from tempreg.io.formats import delimited
from tempreg.io.reading import read_chunks
from tests.data.samples import HEADER, TICKETS, list_row_errors, list_texts, write_file

quickly = settings(
    derandomize=True,
    max_examples=120,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
blocks = st.sampled_from([7, 23, 1 << 20])


def read_text_chunks(path, columns=("a",)):
    return list(read_chunks(path, ReadOptions(columns, reads_all_columns=True)))


def rows_by_line(path, columns=("a",)):
    rows = {}
    for chunk in read_text_chunks(path, columns):
        cells = [column.fill_null("").to_pylist() for column in chunk.columns.values()]
        rows.update(zip(chunk.lines.tolist(), map(list, zip(*cells, strict=True)), strict=True))
    return rows


@quickly
@given(
    st.lists(
        st.lists(st.text('x",;\r\n \0\ufeff', max_size=6), min_size=3, max_size=3), max_size=6
    ),
    st.sampled_from(",;"),
    blocks,
)
def test_whatever_cells_hold_they_come_back_as_written(tmp_path, monkeypatch, rows, mark, block):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    text = io.StringIO()
    expected = {}
    writer = csv.writer(text, delimiter=mark)
    writer.writerow("abc")
    for row in rows:
        expected[text.getvalue().count("\n") + 1] = row
        writer.writerow(row)
    assert rows_by_line(write_file(tmp_path, text.getvalue())) == expected


@quickly
@given(st.text('x", \0;', max_size=12), st.integers(0, 4), blocks)
def test_no_line_changes_how_another_is_read(tmp_path, monkeypatch, line, position, block):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    clean = ["1,one,p", '2,"two, too",q', '3,"th""ree\nlines",r', '4,"",s']
    before = rows_by_line(write_file(tmp_path, "\n".join(["a,b,c", *clean])))
    clean.insert(position, line)
    try:
        after = list(rows_by_line(write_file(tmp_path, "\n".join(["a,b,c", *clean]))).values())
    except InputError as error:
        after = str(error)
    if isinstance(after, str):
        assert '"' in line
        assert f"line {position + 2 + (position > 2)} " in after
        return
    if line.strip(" "):
        del after[position]
    assert after == list(before.values())


def test_broken_rows_are_listed_by_line(tmp_path):
    lines = [
        b'2024-01-01,oak,"two\nlines",a',
        b"",
        b'2024-01-02,oak,"Spark\\"s\\\\",a',
        b"2024-01-03,oak,one, too many,a",
        b"2024-01-04,oak,bare\rreturn,a",
        b"2024-01-05,oak",
        b'2024-01-06, oak, "padded, quoted" ,a,,',
        b'2024-01-07,oak,"Hi" she said,a',
        b'2024-01-08,oak,a 5" nail,a',
    ]
    path = write_file(tmp_path, HEADER.encode() + b"\n".join(lines))
    dataset = read_dataset(path, TICKETS)
    kept = ['"Hi" she said', 'Spark"s\\', 'a 5" nail', "bare\nreturn", "padded, quoted"]
    assert list_texts(dataset) == [*kept, "two\nlines"]
    assert list_row_errors(dataset) == [
        (6, "more cells than the header"),
        (8, "no label"),
    ]
    assert rows_by_line(path, ["text"])[6] == ["2024-01-03", "oak", "one", " too many,a"]


@pytest.mark.parametrize("block", [1 << 10, 1 << 22])
def test_rows_inside_a_huge_cell_stay_inside_it(tmp_path, monkeypatch, block):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block)
    forged = "2020-01-01,oak,backdated,a\n" * 10_000
    rows = f'2024-01-01,oak,x,a\n2024-01-02,oak,"\n{forged}",a\n2024-01-03,oak,y,a\n'
    dataset = read_dataset(write_file(tmp_path, HEADER + rows), TICKETS)
    assert list_texts(dataset) == ["x", "y"]
    assert list_row_errors(dataset) == [(3, "a text of over 100,000 characters")]


def test_a_single_column_keeps_its_commas_and_its_quoted_empty_cells(tmp_path):
    (chunk,) = read_text_chunks(write_file(tmp_path, 'a\nyes, please\n""\n\nno\n'))
    assert chunk.columns["a"].to_pylist() == ["yes, please", None, "no"]
    assert not chunk.errors.any()


def test_with_no_columns_asked_for_the_first_line_chooses_the_separator(tmp_path):
    (chunk,) = read_text_chunks(write_file(tmp_path, "\na;b;a\n1,5;2;3\n"), [])
    assert {name: cells[0].as_py() for name, cells in chunk.columns.items()} == {
        "a": "1,5",
        "b": "2",
        "a.1": "3",
    }


def test_rows_may_lack_cells_or_end_in_empty_ones(tmp_path):
    rows = rows_by_line(write_file(tmp_path, "a,b,c\n1\n1,2,3,,\r\n,\n\n1,2\n"))
    assert rows == {2: ["1", "", ""], 3: ["1", "2", "3"], 4: ["", "", ""], 6: ["1", "2", ""]}


def test_rows_come_a_block_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 100)
    sizes = list(
        map(len, read_text_chunks(write_file(tmp_path, "a,n\n" + "some words,1\n" * 1000)))
    )
    assert sum(sizes) == 1000
    assert max(sizes) < 10


@pytest.mark.parametrize(("ending", "bare"), [("\n", "\r"), ("\r", "\n")])
def test_only_the_headers_line_ending_ends_a_row(tmp_path, ending, bare):
    text = f'a,b,c{ending}1,x{bare}y,"\n7,8,9\r7,8,9\n"{ending}4,5,6{ending}'
    rows = list(rows_by_line(write_file(tmp_path, text)).values())
    assert rows == [["1", f"x{bare}y", "\n7,8,9\r7,8,9\n"], ["4", "5", "6"]]


AMBIGUOUS = {
    "never closed": 'a,b,c\n1,"x,3\n4,5,6\n',
    "closed by a later row": 'a,b,c\n1,"x,3\n4,5,6\n7,"y",9\n',
    "too many cells": 'a,b,c\n1,"x\n4,5,6\n",3,4\n',
    "too few cells": 'a,b,c\n1,"x\n4,5,6\n"\n',
    "rows, or Spark's text": 'a,b,c\n1,2,"x\\"\n4,5,6\n7,8,\\"y"\n',
    "a first cell that completes the header's line ending": 'a,b,c\r\nx,2,3\r4,5,"\n7,8,9\n"\r',
    "rows that end otherwise than the header": "a,b,c\n1,2,3\r4,5,6\r",
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_what_could_be_rows_or_text_is_refused_by_line(tmp_path, case):
    with pytest.raises(InputError, match=r"line 2 of .*rows\.csv"):
        read_text_chunks(write_file(tmp_path, AMBIGUOUS[case]))


def test_a_cell_full_of_rows_is_noted_and_prose_is_not(tmp_path):
    prose = '1,"Hi,\nfirst, this\nthen that\nand, so, on\nBye",3\n'
    assert read_text_chunks(write_file(tmp_path, "a,b,c\n" + prose))[0].notes == ()
    (chunk,) = read_text_chunks(
        write_file(tmp_path, f'a,b,c\n{prose}1,"x,3\n' + "4,5,6\n" * 3 + '7,y",9\n')
    )
    assert chunk.lines.tolist() == [2, 7]
    (note,) = chunk.notes
    assert "line 7 " in note
    assert "3 lines that look like rows" in note


@pytest.mark.parametrize(
    "text",
    [
        "p,q,r\n1,2,3\na,b,c\n4,5,6\n",
        ",q,r\n1,x;a;b;y,3\n4,5,6\n",
        'p,q,r\n1,2,"\na;b\n4;5\n"\n',
        'p,q,r\n1,2,"x\\"\na;b\n4;5\n"\n',
        "p,q,r\n1,x\ra;b\r4;5,3\n",
    ],
)
def test_a_row_is_never_taken_for_a_header_that_lacks_a_column(tmp_path, text):
    with pytest.raises(MissingColumnError):
        read_text_chunks(write_file(tmp_path, text), ["a", "b"])


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_header_cell_may_wrap(tmp_path, ending):
    path = write_file(tmp_path, f'"Ticket\ntext";"a\n"{ending}x;y{ending}')
    assert list(rows_by_line(path, ["ticket text", "a"]).values()) == [["x", "y"]]
