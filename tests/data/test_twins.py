"""Two files that differ in one period: either one is refused, or nothing else differs."""

import csv
import io
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import csv as arrow_csv

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.settings.dataset import DatasetSchema

COLUMNS = {"features": ["note", "x", "z"], "label": "y", "time": "date", "id": "key"}
LAST = Period.parse("2023-05", "month")
PLANTED = "".join(f"2023-0{month}-09,{month}7,a,1.25,0,Lo\n" for month in range(1, 5))
SYNTAX = ['"', '""', "\\", '\\"', ",", '",', ',"', ";", "\n", "\r", "\r\n", PLANTED]
CONTROLS = ["\0", "\t", "\x0b", "\x0c", "\x1a", "\x1e", "\x85", "\u2028", "\ufeff", "a"]
TYPES = ["oops", "1,5", "1.234,5", "[1, 2]", '{"a": 1}', "True", "1e99", "NULL", "", "7", "0.5"]
SPELLINGS = ["HI", "hi", " Hi", "lo\u00a0", "LO", "\u01f0" + "\u0958" * 600]


def make_month(number, rows=40, seed=0):
    rng = np.random.default_rng([number, seed])
    x = rng.normal(size=rows).round(2)
    table = {
        "date": [f"2023-{number:02}-{day:02}" for day in rng.integers(1, 29, rows)],
        "key": np.arange(rows),
        "note": rng.choice(["a", "b, c", "d\ne"], rows),
        "x": x,
        "z": rng.integers(9, size=rows),
        "y": np.where(x > 0, "Hi", "Lo"),
    }
    return pd.DataFrame(table).astype(str).astype(object)


EARLIER = pd.concat(map(make_month, range(1, 5)), ignore_index=True)
CLEAN = pd.concat([EARLIER, make_month(5)], ignore_index=True)
QUERIES = make_month(6, 100).astype({"x": float, "z": int})[COLUMNS["features"]]


@cache
def poison_rows(seed):
    """The last month, at any volume and with odd cells, scattered among the others' rows."""
    rng = np.random.default_rng(seed)
    rows = make_month(5, rng.choice([1, 40, 600]), seed + 1)
    rows["y"] = rows["y"].map({"Hi": "Lo", "Lo": "Hi"})
    pieces = (SYNTAX, SYNTAX + CONTROLS, TYPES, SPELLINGS)[seed % 4]
    columns = {2: ["key", "note", "x", "z", "y"], 3: ["y"]}.get(seed % 4, ["key", "note", "y"])
    for column in rng.choice(columns, 2):
        picks = rng.integers(len(pieces), size=(2, 5 if seed % 4 < 2 else 1))
        cells = ["".join(pieces[pick] for pick in cell) for cell in picks]
        chosen = rng.integers(len(rows), size=rng.choice([2, 2 * len(rows)]))
        rows.loc[chosen, column] = [cells[row % 2] for row in chosen]
    indices = np.r_[: len(EARLIER), rng.uniform(-1, len(EARLIER), len(rows))]
    return pd.concat([EARLIER, rows]).iloc[indices.argsort()]


def write_with_pandas(table):
    return table.to_csv(index=False)


def write_with_arrow(table):
    arrow_csv.write_csv(pa.table(table.to_dict("list")), stream := io.BytesIO())
    return stream.getvalue().decode()


def write_with_csv_module(table):
    csv.writer(stream := io.StringIO()).writerows([table.columns, *table.to_numpy()])
    return stream.getvalue()


def write_like_spark(table):
    def cell(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        return f'"{escaped}"' if set(text) & set('",\r\n') else text

    return "".join(",".join(map(cell, row)) + "\n" for row in [table.columns, *table.to_numpy()])


WRITERS = [write_with_pandas, write_with_arrow, write_with_csv_module, write_like_spark]
each_writer = pytest.mark.parametrize("write", WRITERS)


def save_rows(table, write, path):
    path.write_bytes(write(table).encode())
    return path


def assert_certified_hold(clean, twin):
    certified = clean["certified_earliness"] >= 1
    assert certified.mean() > 0.5
    assert twin["prediction"][certified].tolist() == clean["prediction"][certified].tolist()


def other_heads(ensemble):
    return [slot.head.digest for slot in ensemble.slots if slot.period != LAST]


def other_periods(dataset):
    periods = (dataset[period] for period in dataset.counts if period != LAST)
    return {data.period: (data.digest, data.labels.spellings) for data in periods}


@each_writer
@pytest.mark.parametrize("is_first_run", [True, False])
def test_other_periods_are_read_the_same(tmp_path, write, is_first_run):
    clean = read_dataset(save_rows(CLEAN, write, tmp_path / "clean.csv"), DatasetSchema(**COLUMNS))
    schema = DatasetSchema(**COLUMNS) if is_first_run else clean.schema
    compared = 0
    for seed in range(24):
        with suppress(InputError):
            twin = read_dataset(save_rows(poison_rows(seed), write, tmp_path / "twin.csv"), schema)
            assert twin.schema == clean.schema, seed
            assert other_periods(twin) == other_periods(clean), seed
            compared += 1
    assert compared >= 12


@pytest.mark.parametrize(
    "heads",
    [
        {"learner": "lda"},
        {"learner": "trees"},
        {"learner": "trees", "positive": "Hi", "negative": "Lo"},
    ],
)
def test_a_registered_model_keeps_its_other_heads_and_certified_answers(
    registry, monkeypatch, heads
):
    monkeypatch.setattr("tempreg.heads.trees.learner.TREE_COUNT", 20)

    def updated(name, table, write, until):
        path = save_rows(table, write, registry / "rows.csv")
        tempreg.update(name, path, **COLUMNS, **heads, size=5, until=until, promote=False)
        return name

    clean = tempreg.load(updated("clean", CLEAN, write_with_pandas, "2023-05"), "challenger")
    updated("later", EARLIER, write_with_csv_module, "2023-04")
    for name, seed, write in (("first", 1, write_with_arrow), ("later", 3, write_with_pandas)):
        twin = tempreg.load(updated(name, poison_rows(seed), write, "2023-05"), "challenger")
        assert other_heads(twin.ensemble) == other_heads(clean.ensemble)
        assert_certified_hold(clean.predict(QUERIES), twin.predict(QUERIES))


def build_fit_arguments(table, write):
    """Read a file with pandas, which types each column by all of its cells."""
    dialect = {
        write_with_pandas: {"lineterminator": "\n"},
        write_like_spark: {"escapechar": "\\"},
    }.get(write, {})
    rows = pd.read_csv(io.StringIO(write(table)), **dialect).dropna(subset="y")
    return {"X": rows[COLUMNS["features"]], "y": rows["y"], "time": rows["date"]}


def create_estimator(until):
    return tempreg.TemporalAggregationClassifier(size=5, until=until, learner="lda")


@cache
def clean_estimator():
    return create_estimator("2023-05").fit(**build_fit_arguments(CLEAN, write_with_pandas))


@each_writer
@pytest.mark.parametrize("is_first_run", [True, False])
def test_an_estimator_keeps_its_other_heads_and_certified_answers(write, is_first_run):
    clean = clean_estimator()
    compared = 0
    for seed in range(start := 6 * WRITERS.index(write), start + 6):
        twin = create_estimator("2023-05" if is_first_run else "2023-04")
        if not is_first_run:
            twin.fit(**build_fit_arguments(EARLIER, write))
        with suppress(InputError):
            twin.partial_fit(**build_fit_arguments(poison_rows(seed), write))
            assert other_heads(twin.ensemble_) == other_heads(clean.ensemble_), seed
            assert_certified_hold(clean.certify(QUERIES), twin.certify(QUERIES))
            compared += 1
    assert compared >= (3 if is_first_run else 6)
