"""Repeated, conflicting, unlabelled and multi-label rows, and the report on rejected rows."""

import json

import numpy as np
import pandas as pd
import pytest

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tempreg.data.rejected_rows import RowError
from tempreg.errors import InputError
from tempreg.settings.dataset import DatasetSchema
from tests.data.samples import INFERRED, TICKETS, get_dataset_digest, make_ticket_table, to_frame

JANUARY = Period.parse("2024-01", "month")
CONFLICT = RowError.LABEL_CONFLICT.reason
ROWS = make_ticket_table(2, 60).sort_values("date").iloc[sorted([*range(120), 5, 70])]
"""Two of these rows occur twice."""


def write_files(directory, tables, stem="rows_"):
    directory.mkdir(exist_ok=True)
    for index, table in enumerate(tables):
        table.to_csv(directory / f"{stem}{index}.csv", index=False)
    return directory


def make_months(labels, month_count=3):
    dates = (f"2024-{month + 1:02}-05" for month in range(month_count))
    return pd.concat(to_frame(team=labels).assign(date=date) for date in dates)


@pytest.mark.parametrize("stem", ["export_", "data_", "part-0000"])
@pytest.mark.parametrize(
    "tables",
    [
        pytest.param([ROWS[:3], ROWS[:80], ROWS], id="cumulative"),
        pytest.param([ROWS[:40], ROWS[30:90], ROWS[80:]], id="overlapping"),
        pytest.param([ROWS[index::3] for index in range(3)], id="parts"),
        pytest.param([ROWS[:30], ROWS[::2], ROWS[1::2]], id="both"),
    ],
)
def test_exports_and_parts_give_same_rows_under_any_name(tmp_path, tables, stem):
    assert get_dataset_digest(write_files(tmp_path, tables, stem)) == get_dataset_digest(ROWS)


@pytest.mark.parametrize(("value_count", "file_count"), [(8, 4), (20, 8), (300, 40)])
def test_copies_by_chance_are_told_from_exports(tmp_path, value_count, file_count):
    rows = to_frame(text=np.random.default_rng(0).integers(value_count, size=2_000).astype(str))
    parts = [rows[index::file_count] for index in range(file_count)]
    assert get_dataset_digest(write_files(tmp_path / "parts", parts)) == get_dataset_digest(rows)
    assert get_dataset_digest(
        write_files(tmp_path / "exports", [rows, rows])
    ) == get_dataset_digest(rows)
    assert get_dataset_digest(
        write_files(tmp_path / "cut", [rows[:700], rows])
    ) == get_dataset_digest(rows)


def test_copies_in_one_period_or_group_do_not_affect_another(tmp_path):
    schema = INFERRED.replace(source_groups=["oak", "elm"])
    rows = to_frame(text=[*"aabcdefghijk"])
    texts = list(map(str, range(500)))
    for flood in (
        to_frame(text=texts).assign(vendor="elm"),
        to_frame(text=texts).assign(date="2024-02-05"),
    ):
        write_files(tmp_path, [pd.concat([rows[index::2], flood]) for index in range(2)])
        assert len(read_dataset(tmp_path, schema)) == len(rows) + len(flood)


def test_declared_repeats_override_the_rows(tmp_path):
    copies = write_files(tmp_path / "copies", [ROWS, ROWS])
    parts = write_files(tmp_path / "parts", [ROWS[::2], ROWS[1::2]])
    assert len(read_dataset(copies, TICKETS.replace(repeats="keep"))) == 2 * len(ROWS)
    assert read_dataset(parts, TICKETS.replace(repeats="drop")).repeats == 2


def test_two_labels_for_one_id_and_time_are_a_conflict():
    rows = to_frame(
        key=[1, 1, 2, 2, 3, 3, 3, 4, 4],
        team=["a", "b", "a", "b", "a", "b", "c", "a", "A"],
        vendor=["oak", "oak", "oak", "elm", *["oak"] * 5],
        date=[*["2024-01-05"] * 6, "2024-01-06", "2024-01-05", "2024-01-05"],
    )
    dataset = read_dataset(rows, TICKETS.replace(id="key"))
    assert dataset.rejected_rows.table[["line", "reason"]].to_numpy().tolist() == [
        [1, CONFLICT],
        [2, CONFLICT],
    ]
    assert (len(dataset), dataset.repeats) == (4, 3)
    sealed = read_dataset(rows[:1], dataset.schema)[JANUARY].digests
    assert dataset.find_rows(sealed).tolist() == [0]
    legacy = read_dataset(rows, dataset.schema.replace(reading_rules=1))
    assert (len(legacy), len(legacy.rejected_rows)) == (4, 0)
    assert CONFLICT in legacy.notes[0]


def test_conflicts_refuse_only_a_first_run():
    rows = make_months(["a", "b"]).assign(key=1)
    with pytest.raises(InputError, match=f"6 of 6 rows have {CONFLICT}"):
        read_dataset(rows, TICKETS.replace(id="key"))
    assert read_dataset(rows, INFERRED.replace(id="key")).rejected_rows.by_reason == {CONFLICT: 6}


def test_serialized_lists_and_objects_are_not_classes():
    several = [json.dumps({"choices": ["a", "b"]}), '["a", "b"]', "['a' 'b']", '{"name": "a"}']
    several += ['[{"name": "a"}]', "{'name': 'a'}"]
    single = [json.dumps({"choices": ["a"]}), "['a']", '["a", "A"]', "[bug]", "[]"]
    dataset = read_dataset(to_frame(team=several + single), TICKETS.replace(skip_multi_label=True))
    assert dataset.rejected_rows.by_reason == {RowError.NESTED_LABEL.reason: 6, "no label": 1}
    assert (len(dataset), dataset[JANUARY].labels.names) == (4, ("[bug]", "a"))
    intervals = ["[0, 9]", "[10, 19]"]
    assert len(read_dataset(to_frame(team=intervals), TICKETS.replace(labels=intervals))) == 2


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("vendor", [1, 2]),
        ("vendor", '["a", "b"]'),
        ("key", [1, 2]),
        ("date", ["2024-01-05"] * 2 + ["2024-02-05"]),
    ],
)
def test_list_is_not_a_source_id_or_time(column, cell):
    records = to_frame(key=range(4)).to_dict("records")
    records[0][column] = cell
    dataset = read_dataset(pd.DataFrame(records), TICKETS.replace(id="key"))
    assert dataset.rejected_rows.table[["line", "column"]].to_numpy().tolist() == [[1, column]]


@pytest.mark.parametrize("schema", [TICKETS, INFERRED])
def test_mostly_unlabelled_input_is_accepted(schema):
    assert len(read_dataset(make_months(["a", *[None] * 9]), schema)) == 3


@pytest.mark.parametrize("schema", [TICKETS, INFERRED])
@pytest.mark.parametrize(
    "labels",
    [
        pytest.param(["a", "b", '["a", "b"]'], id="rows"),
        pytest.param([*"ab" * 4, '["c", "d"]'], id="classes"),
    ],
)
def test_multi_label_input_needs_consent_but_one_period_does_not(schema, labels):
    with pytest.raises(InputError, match=r"several labels.*--skip-multi-label"):
        read_dataset(make_months(labels), schema)
    assert (
        len(read_dataset(make_months(labels), schema.replace(skip_multi_label=True)).rejected_rows)
        == 3
    )
    flooded = pd.concat([make_months(["a", "b"]), make_months(labels * 99, 1)])
    assert len(read_dataset(flooded, schema).rejected_rows) == 99
    assert len(read_dataset(make_months(labels, 1), INFERRED).rejected_rows) == 1


def test_each_rejected_row_names_its_column():
    schema = DatasetSchema(features=["size", "age"], label="team", time="date")
    rows = to_frame(size=["1"] * 12, age=["2"] * 12)
    for index, column in enumerate(["size", "age", "date"]):
        rows.loc[index, column] = "junk"
    rejected = read_dataset(rows, schema).rejected_rows
    assert rejected.table["column"].tolist() == ["size", "age", "date"]
    assert "2 with a feature that is not a number in 'size', 'age'" in rejected.summary()


def test_time_that_contradicts_its_partition_is_rejected(tmp_path):
    write_files(
        tmp_path / "date=2024-01", [to_frame(date=["2024-01-31", "2024-02-01", "2023-12-31"])]
    )
    dataset = read_dataset(tmp_path, TICKETS)
    assert dataset.counts == {JANUARY: 1}
    assert dataset.rejected_rows.by_column == {RowError.PARTITION_MISMATCH.reason: {"date": 2}}


def test_update_reports_columns_and_survives_a_relabelled_export(registry):
    rows = make_months(["a", "b"] * 10).assign(key=range(60), size=["1", "2"] * 30)
    options = {"features": "size", "label": "team", "time": "date", "id": "key", "learner": "lda"}
    broken = rows.assign(size=rows["size"].mask(rows.date > "2024-03", "1,5"))
    with pytest.raises(InputError, match=r"holds no rows.*20 with a feature .* in 'size'"):
        tempreg.train("m", broken, size=1, until="2024-03", decimal=".", **options)
    tempreg.train("m", rows[:40], size=2, until="2024-02", **options)
    result = tempreg.train("m", pd.concat([rows, rows[:40].assign(team="c")]), until="2024-03")
    assert (result.ok, result.trained) == (True, ("2024-03",))
    assert f"80 with {CONFLICT} in 'team'" in str(result)


ODD_CELLS = [
    None,
    "",
    "\0",
    "\ud800",
    "\u0663:15",
    "1e999%",
    "9" * 400,
    10**400,
    -(2**63),
    np.inf,
    True,
]
ODD_CELLS += [
    "[" * 999,
    '{"choices": 1}',
    "[NaN, 1]",
    [],
    [[1], None],
    {"a": {}},
    b"\xff",
    "P9999D",
]
ODD_CELLS += ["0001-01-01T00:00+23:59", "31/Feb/2024:99:00", pd.Timedelta.max, pd.Timestamp.max]


@pytest.mark.parametrize("time_format", ["iso", "sas", "%d/%m/%Y"])
def test_odd_cells_change_no_other_row_and_block_no_update(time_format):
    cells = {"number": 1.5, "flag": "t", "opened": "2024-01-02", "delay": "1:30", "vector": [1, 2]}
    rows = make_months(["a", "b"] * 6).assign(
        key=range(36), **{k: [v] * 36 for k, v in cells.items()}
    )
    schema = TICKETS.replace(features=list(cells), id="key", time_format=time_format)
    clean = read_dataset(rows, schema)
    template = rows.to_dict("records")[0] | {"date": "2024-04-05"}
    odd_rows = [template | {column: cell} for column in rows for cell in ODD_CELLS]
    dataset = read_dataset(pd.concat([pd.DataFrame(odd_rows, dtype=object), rows]), clean.schema)
    assert all(dataset[period].digest == clean[period].digest for period in clean.counts)
    assert len(dataset) + len(dataset.rejected_rows) + dataset.repeats == len(rows) + len(odd_rows)
    assert dataset.rejected_rows.table["column"].isin(rows.columns).all()
