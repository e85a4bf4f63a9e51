"""`tempreg certify` on files."""

import json

import numpy as np
import pandas as pd
import pytest

from tempreg.certifier import certify
from tempreg.cli import main
from tempreg.ensemble.metrics import robust_fractions
from tempreg.errors import InputError
from tempreg.evaluation import vote_files
from tempreg.evaluation.certify import certify_file
from tests.certifier.samples import generate_distances, generate_votes, list_rows

VOTES = generate_votes(np.random.default_rng(0), 300, 9, 12)
NAMES = np.array([*"abcdefghijkl", None], object)


@pytest.fixture(autouse=True)
def _use_small_batches_and_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vote_files, "_VOTES_PER_BATCH", 500)
    monkeypatch.setattr("tempreg.io.formats.delimited.BLOCK_BYTES", 300)
    monkeypatch.setattr("tempreg.io.formats.in_memory.CHUNK_ROWS", 70)


def save_votes(name, votes):
    frame = pd.DataFrame(votes).add_prefix("head")
    if name.endswith(".npy"):
        np.save(name, votes)
    elif name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_csv(name, index=False, sep="\t" if name.endswith(".tsv") else ",")
    return name


def read_output(names=None):
    table = pd.read_parquet("out.parquet")
    if names is not None:
        table["prediction"] = table["prediction"].map(
            {name: index for index, name in enumerate(names)}
        )
    return [tuple(row) for row in table.fillna(-1).astype(int).to_numpy().tolist()]


def certify_text(text, tmp_path, **options):
    (tmp_path / "votes.csv").write_text(text)
    certify_file("votes.csv", "out.csv", **options)
    return (tmp_path / "out.csv").read_text().replace('"', "").splitlines()[1:]


@pytest.mark.parametrize("classes", [12, None])
@pytest.mark.parametrize("name", ["votes.npy", "votes.parquet", "votes.csv", "votes.tsv"])
def test_numeric_files_match_array(name, classes):
    certify_file(save_votes(name, VOTES), "out.parquet", classes=classes, coverage=2, lag=1)
    assert read_output() == list_rows(certify(VOTES, classes, 2, 1))


@pytest.mark.parametrize("name", ["votes.parquet", "votes.csv"])
def test_undeclared_names_tie_by_code_point_in_every_batch(name):
    certify_file(save_votes(name, NAMES[VOTES]), "out.parquet")
    assert read_output(NAMES[:-1]) == list_rows(certify(VOTES))


@pytest.mark.parametrize("name", ["votes.npy", "votes.csv"])
def test_declared_names_tie_in_declared_order(name):
    labels = NAMES[-2::-1]
    votes = VOTES if name.endswith(".npy") else np.append(labels, None)[VOTES]
    certify_file(save_votes(name, votes), "out.parquet", labels=labels)
    assert read_output(labels) == list_rows(certify(VOTES, 12))


def test_cell_is_parsed_independently_of_other_cells(tmp_path):
    text = "a,b,c\n10,9,\n10,9,cat\n Cat ,CAT,dog\n2.0,2,-1\n,-1,\n"
    assert [row.split(",")[0] for row in certify_text(text, tmp_path)] == ["9", "9", "Cat", "2", ""]


def test_number_spellings_map_to_one_label(tmp_path):
    text = "a,b,c,d,e\n3,3.000e+00,\uff13,+3,-1.0\n"
    assert certify_text(text, tmp_path, classes=4) == certify_text(text, tmp_path) == ["3,2,1,1"]


def test_minus_one_can_be_declared_a_label(tmp_path):
    assert certify_text("a,b,c\n-1,-1.0,1\n", tmp_path, labels=[-1, 1]) == ["-1,1,0,0"]


def test_heads_and_keep_select_columns(tmp_path):
    text = "id,new,note,old,older\nr1,b,x,a,a\n"
    options = {"heads": ["older", "OLD", "new"], "keep": "id", "labels": ["a", "b"]}
    assert certify_text(text, tmp_path, **options) == ["r1,a,1,0,0"]


def test_command_prints_curves_of_filtered_vote(capsys):
    distances = generate_distances(np.random.default_rng(1), 9)
    distances[2] = distances[:, 2] = np.inf
    np.save("d.npy", distances)
    np.save("t.npy", np.full((9, 9), 0.9))
    truth = np.where(np.arange(300) % 7, VOTES[:, 3], 99)
    save_votes("votes.csv", np.c_[truth, VOTES])
    arguments = [
        "certify",
        "votes.csv",
        "--truth",
        "head0",
        "--classes",
        "12",
        "--distances",
        "d.npy",
    ]
    assert main([*arguments, "--threshold", "t.npy", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = robust_fractions(certify(VOTES, 12, distances=distances, threshold=0.9), truth)
    assert "head3" in result["untrusted"]
    assert result["fractions"] == {name: curve.tolist() for name, curve in expected.overall.items()}
    assert main([*arguments, "--threshold", "0.9"]) == 0
    assert f"0{expected.overall['duration'][0]:>11.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("lost_sources", [0, 1])
def test_source_groups_add_sources_radius(capsys, lost_sources):
    votes = generate_votes(np.random.default_rng(0), 300, 20, 3)
    save_votes("votes.csv", np.c_[np.zeros(300, int), votes])
    command = f"certify votes.csv --truth head0 --groups 5 --lost-sources {lost_sources}"
    assert main([*command.split(), "--output", "out.parquet"]) == 0
    expected = certify(votes, groups=5, lost_sources=lost_sources)
    assert read_output() == list_rows(expected)
    assert pd.read_parquet("out.parquet").columns[-1] == "certified_sources"
    curves = robust_fractions(expected, np.zeros(300, int)).overall
    assert curves["sources"][1] == np.mean((expected.label == 0) & (expected.sources >= 1)) > 0
    fractions = "".join(f"{curve[1]:>11.1%}" for curve in curves.values())
    assert f"1{fractions}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["votes.npy", "votes.parquet", "votes.csv"])
def test_zero_rows_write_empty_output(name):
    assert certify_file(save_votes(name, VOTES[:0]), "out.parquet").rows == 0
    assert read_output() == []


@pytest.mark.parametrize("end", ["", ",", ",,"])
def test_trailing_separators_add_no_head(tmp_path, end):
    assert certify_text(f"a,b,c{end}\n0,0,0{end}\n", tmp_path) == ["0,1,1,1"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n0,1\n1,2\n", {"classes": 2}, "line 3, column 'b' is '2'. Give a label from 0 to 1"),
        ("a,b\n0,1\n", {"groups": 3}, "does not divide the 2 heads"),
        ("a,b\n0,1\n", {"lost_sources": 1}, "--lost-sources needs --groups"),
        ("a,b\n0,1\n", {"groups": 2, "distances": "d.npy"}, "--groups or --distances, not both"),
        ("a,b\n0,0.5\n", {}, "line 2, column 'b' is '0.5'"),
        ("a,b\n1,NA\n", {}, "is 'NA'. Leave the cell blank"),
        ("a,b\n1,1e999999999\n", {}, "is '1e999999999'. Give whole numbers"),
        ("a,b\n-2,0\n", {}, "line 2, column 'a' is '-2'"),
        ("a,b\ncat,dogs\n", {"labels": ["cat", "dog"]}, "is 'dogs'.* Did you mean 'dog'"),
        ("a,b\n0,1\n0,1,1\n", {}, "line 3 has more cells"),
        (",a,b\n0,1,1\n", {}, "without a name"),
        ("a,,b\n0,,1\n", {}, "without a name"),
        ("a,b,\n0,1,1\n", {}, "without a name"),
        ("Votes,,\na,b,c\n0,1,1\n", {}, "a title above the header"),
        ("cat,dog,cat\ncat,cat,cat\n", {}, "looks like a row of votes"),
        ("2,0,1\n1,1,1\n", {}, "looks like a row of votes"),
        ("a,b\n0,1\n", {"heads": ["a", "A"]}, "named twice"),
        ("a,b\n0,1\n", {"heads": ["a", "b"], "truth": "B"}, "named twice"),
        ("a,b\n0,1\n", {"keep": ["a", "b"]}, "no column left"),
        ("a,b\n0,1\n", {"truth": "c"}, "no column 'c'"),
        ("a,prediction\n0,1\n", {"keep": "prediction"}, "its own column"),
        ("a,b\n0,0\n", {"labels": ["0"]}, "two or more"),
        ("a,b\n0,0\n", {"labels": ["a", "b", "A"]}, "none repeated"),
        ("a,b\n0,0\n", {"labels": ["a", "b"], "classes": 2}, "Give one of them"),
        ("a,b\n0,0\n", {"threshold": 1}, "both or neither"),
        ("", {}, "no rows"),
    ],
)
def test_invalid_tables_raise_and_write_nothing(text, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        certify_text(text, tmp_path, **options)
    assert not (tmp_path / "out.csv").exists()


def test_invalid_matrices_raise_and_write_nothing(tmp_path):
    votes = VOTES.copy()
    votes[280, 4] = 12
    save_votes("votes.npy", votes)
    np.save("objects.npy", NAMES[VOTES])
    (tmp_path / "cut.npy").write_bytes((tmp_path / "votes.npy").read_bytes()[:500])
    (tmp_path / "empty.npy").touch()
    for name, options, message in [
        ("votes.npy", {"classes": 12}, "row 280, head 4 is 12"),
        ("votes.npy", {"keep": "id"}, "no column names"),
        *(
            (name, {}, f"Cannot read {name}")
            for name in ["objects.npy", "cut.npy", "empty.npy", "none.npy"]
        ),
    ]:
        with pytest.raises(InputError, match=message):
            certify_file(name, "out.csv", **options)
    assert not (tmp_path / "out.csv").exists()


def test_output_cannot_overwrite_votes():
    with pytest.raises(InputError, match="among the inputs"):
        certify_file(save_votes("votes.csv", VOTES), "./votes.csv")


def test_encoding_option_decodes_votes():
    pd.DataFrame({"a": ["sí"], "b": ["sí"]}).to_csv("votes.csv", index=False, encoding="cp1252")
    assert main(["certify", "votes.csv"]) == 2
    assert main(["certify", "votes.csv", "--encoding", "cp1252", "--output", "out.parquet"]) == 0
    assert pd.read_parquet("out.parquet").prediction.tolist() == ["sí"]


def test_bytes_are_copied_but_never_counted_as_votes():
    pd.DataFrame({"a": [b"x"], "b": [b"x"], "key": [b"\xff"]}).to_parquet("votes.parquet")
    certify_file("votes.parquet", "out.parquet", keep="key")
    assert pd.read_parquet("out.parquet").iloc[0, :2].tolist() == [b"\xff", "x"]
    with pytest.raises(InputError, match="UTF-8"):
        certify_file("votes.parquet")
