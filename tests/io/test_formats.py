import gzip
import hashlib
import json
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tempreg.data.dataset import read_dataset
from tempreg.data.ids import read_ids
from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DecodingOptions
from tests.data.samples import (
    HEADER,
    TICKETS,
    get_dataset_digest,
    list_row_errors,
    list_texts,
    make_ticket_table,
    to_frame,
    write_file,
)

AWKWARD = ['a "quote", a; b\tc', "two\nlines", "NA", "007", "=1+1", "café 🙂", ""]
ROWS = pd.concat([make_ticket_table(), to_frame(text=AWKWARD)], ignore_index=True)
TYPED = ROWS.assign(date=pd.to_datetime(ROWS["date"]))
CSV = ROWS.to_csv(index=False)
LINES = ROWS.to_json(orient="records", lines=True)

SAVED = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "unended.txt": CSV.rstrip("\n"),
    "tabs.tsv": ROWS.to_csv(index=False, sep="\t"),
    "semicolons.csv": "sep=;\n" + ROWS.to_csv(index=False, sep=";"),
    "quoted.csv": ROWS.to_csv(index=False, quoting=1),
    "titled.csv": 'Export of "tickets,,\n,,\n\n' + CSV + ",,,\n \n\n",
    "renamed.csv": CSV.replace(HEADER, " Date ,VENDOR, Text,team\n"),
    "shuffled.csv": ROWS.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(),
    "trailing.csv": ROWS.assign(x="").to_csv(index=False).replace(",x\n", "\n", 1),
    "cased.csv": ROWS.assign(team=" " + ROWS["team"].str.upper()).to_csv(index=False),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\ufeff" + LINES.replace('"text"', '" Text"', 3) + "\n",
    "lines.json": LINES,
    "list.json": ROWS.to_json(orient="records", indent=2),
    "wrapped.json": json.dumps({"page": 1, "rows": ROWS.to_dict("records")}),
    "epochs.jsonl": ROWS.assign(date=TYPED["date"].dt.as_unit("ms").astype("int64")).to_json(
        orient="records", lines=True
    ),
    "typed.parquet": TYPED.astype({"team": "category"}).to_parquet(),
    "indexed.parquet.gz": gzip.compress(TYPED.set_index("date").to_parquet()),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert get_dataset_digest(write_file(tmp_path, SAVED[name], name)) == get_dataset_digest(ROWS)


def test_tables_in_memory_give_the_same_rows():
    tables = [TYPED, TYPED.set_index("date"), TYPED.astype(object), pa.table(TYPED)]
    assert {get_dataset_digest(table) for table in tables} == {get_dataset_digest(ROWS)}


def test_a_workbook_is_read_from_the_sheet_and_row_that_have_the_columns(tmp_path):
    rows = TYPED[TYPED["text"] != "=1+1"].astype(object)
    rows.loc[0, "date"] = ROWS.loc[0, "date"]  # typed in as text
    with pd.ExcelWriter(tmp_path / "rows.xlsx") as book:
        pd.DataFrame({"About": ["tickets"]}).to_excel(book, sheet_name="cover")
        pd.concat([rows, to_frame(team=[None])]).to_excel(book, startrow=2, startcol=1, index=False)
    dataset = read_dataset(tmp_path / "rows.xlsx", TICKETS)
    assert dataset.digest == get_dataset_digest(rows)
    assert list_row_errors(dataset) == [(len(rows) + 4, "no label")]


def test_directories_globs_and_archives(tmp_path):
    (tmp_path / "in" / "2023").mkdir(parents=True)
    ROWS[:9].to_csv(tmp_path / "in" / "a[1].csv")
    ROWS[9:].to_parquet(tmp_path / "in" / "2023" / "b.parquet")
    for litter in ("README.txt", "._a.csv", "~$a.xlsx", "_SUCCESS"):
        write_file(tmp_path / "in", "litter", litter)
    write_file(tmp_path / "in", "", "quiet day.csv")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (tmp_path / "in").rglob("*"):
            archive.write(path, path.relative_to(tmp_path))
    listed = [tmp_path / "in" / "a[1].csv", f"{tmp_path}/**/*.parquet"]
    for data in (tmp_path / "in", tmp_path / "all.zip", listed):
        assert get_dataset_digest(data) == get_dataset_digest(ROWS)


def test_row_digests_keep_their_stored_format():
    def digest(content):
        return hashlib.blake2b(content, digest_size=16).digest()

    row = to_frame(date=["1970-01-02T00:00:01.9"], team=["Billing "], key=[7.0])
    data = read_dataset(row, TICKETS.replace(id="key"))[Period("month", 0)]
    fields = map(digest, (b"billing", b"oak", b"7", b"hello"))
    assert data.digests.tobytes() == digest((86_401).to_bytes(8, "little") + b"".join(fields))
    assert (data.ids.tobytes(), data.contents.tobytes()) == (digest(b"7"), digest(b"hello"))


def test_malformed_json_line_affects_no_other(tmp_path):
    strange = [b'{"text": "cut', b"[1]", b"[" * 5000, b'{"text": }', b"9" * 5000]
    typed = [{"text": value} for value in (1, 2.5, True, None, ["a"], {"b": 1}, 2**70)]
    lines = [json.dumps({"date": "2024-01-05", "team": "x"} | row).encode() for row in typed]
    path = write_file(tmp_path, b"\n".join([*strange, *lines, LINES.encode()]), "rows.jsonl")
    dataset = read_dataset(path, TICKETS)
    as_text = ["1", "2.5", "True", "", '["a"]', '{"b": 1}', str(2**70)]
    assert list_texts(dataset) == sorted([*ROWS["text"], *as_text])
    assert list_row_errors(dataset) == [(line, "no JSON object") for line in range(1, 6)]
    assert (
        sum(map(len, read_chunks(path, ReadOptions(["text"], reads_all_columns=True))))
        == len(ROWS) + 12
    )


def test_parquet_text_that_is_not_utf8_is_rejected(tmp_path):
    texts = pa.array([b"fine", b"\xff", b"good"]).view(pa.string())
    table = pa.table(to_frame(text=list("abc"))).set_column(2, "text", texts)
    parquet.write_table(table, tmp_path / "rows.parquet")
    dataset = read_dataset(tmp_path / "rows.parquet", TICKETS)
    assert list_texts(dataset) == ["fine", "good"]
    assert list_row_errors(dataset) == [(2, "bytes that are not UTF-8")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.json"])
def test_an_encoding_is_given_and_never_guessed(tmp_path, name, encoding):
    rows = to_frame(text=["plain", "M\u00fcller \u2013 5 \u20ac"])
    lines = rows.to_json(orient="records", lines=True, force_ascii=False)
    text = {
        "rows.csv": rows.to_csv(index=False),
        "rows.jsonl": "\n" + lines,
        "rows.json": "[\n" + lines.replace("\n", ",\n", 1) + "]",
    }[name]
    path = write_file(tmp_path, text.encode(encoding), name)
    assert get_dataset_digest(path, TICKETS.replace(encoding=encoding)) == get_dataset_digest(rows)
    line = 3 if encoding == "cp1252" else 1
    with pytest.raises(InputError, match=f"Line {line} of .*{name} .*--encoding"):
        read_dataset(path, TICKETS)


def test_a_list_of_ids_is_decoded_and_has_no_header_among_its_ids(tmp_path):
    path = write_file(tmp_path, "\u00e97\r\nkey\r\n8".encode("cp1252"), "ids.txt")
    assert read_ids(path, "key", DecodingOptions(encoding="cp1252")) == ["\u00e97", "key", "8"]
    with pytest.raises(InputError, match="--encoding"):
        read_ids(path, "key")


BAD_FILES = {
    "empty.csv": ("", "no rows"),
    "header.csv": (HEADER + ",,,\n", "no rows"),
    "misspelt.csv": ("Title\ndate;vendor;texts;team\n", "no column 'text'. Did you mean 'texts'"),
    "other.csv": ("a,b\n1,2\n", "among its columns: 'a', 'b'"),
    "twice.csv": ("date,vendor,text,text,team\n", "2 columns named 'text'"),
    "wide.csv": (CSV.encode("utf-16"), "--encoding"),
    "misspelt.jsonl": (LINES.replace('"team"', '"teams"'), "Did you mean 'teams'"),
    "prose.jsonl": ("hello\n", "No line"),
    "cut.json": (SAVED["list.json"][:-9], "Cannot read"),
    "cut.csv.gz": (SAVED["packed.csv.gz"][:-20], "Cannot read"),
    "text.parquet": (CSV, "Cannot read"),
    "text.xlsx": (CSV, "Cannot read"),
    "text.zip": (CSV, "Cannot open"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=message) as refusal:
        read_dataset(write_file(tmp_path, content, name), TICKETS)
    assert name in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_missing_paths_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds no table"):
        read_dataset(tmp_path, TICKETS)
    write_file(tmp_path, CSV)
    with pytest.raises(InputError, match=r"Did you mean 'rows\.csv'"):
        read_dataset(tmp_path / "row.csv", TICKETS)
    for data in ("", "x" * 5000, [], [ROWS], 7):
        with pytest.raises(InputError):
            read_dataset(data, TICKETS)
