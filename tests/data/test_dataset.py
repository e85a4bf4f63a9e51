import numpy as np
import pandas as pd
import pytest

from tempreg.data import validation
from tempreg.data.dataset import UNDATED, read_dataset, read_labelled, read_undated
from tempreg.data.digests import digest_ids
from tempreg.data.ids import read_ids
from tempreg.data.limits import MAX_CLASSES
from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.evaluation.tickets import generate_tickets
from tempreg.io.normalization import normalize_label
from tempreg.settings.base import format_flag
from tempreg.settings.dataset import DatasetSchema
from tests.data.samples import (
    INFERRED,
    TICKETS,
    get_dataset_digest,
    list_row_errors,
    list_texts,
    make_ticket_table,
    to_frame,
    write_file,
)

JANUARY = Period.parse("2024-01", "month")


def test_rows_are_cut_into_periods_in_the_order_of_their_digests(tmp_path):
    rows = make_ticket_table(3, 50)
    dataset = read_dataset(path := write_file(tmp_path, rows.to_csv(index=False)), TICKETS)
    assert {str(p): n for p, n in dataset.counts.items()} == {f"2023-0{m}": 50 for m in (1, 2, 3)}
    data = dataset[period := Period.parse("2023-02", "month")]
    assert data.digests.tolist() == sorted(data.digests.tolist())
    for row in range(len(data)):
        file, line = dataset.get_row_location(period, row)
        _, vendor, text, team = rows.iloc[line - 2]
        assert (file, data.features.texts[row]) == (str(path), text)
        assert data.labels.names[data.labels.codes[row]] == team
        assert data.sources.names[data.sources.codes[row]] == vendor
    assert len(dataset[period + 9]) == 0


def test_labels_are_text_and_each_period_spells_its_own(tmp_path):
    rows = to_frame(team=["NA", "None", "007", "7", "Spam", " Spam ", "SPAM"])
    shouting = to_frame(team=["SPAM"] * 9, date=["2024-02-01"] * 9)
    dataset = read_dataset(write_file(tmp_path, pd.concat([rows, shouting]).to_csv()), TICKETS)
    labels = dataset[JANUARY].labels
    assert [labels.spellings[name] for name in labels.names] == ["007", "7", "NA", "None", "Spam"]


def test_whole_numbers_are_one_label_however_typed():
    columns = ([1, 0, 1], [1.0, 0.0, 1.0], ["1", "0", "1.0"], [np.int8(1), "0", 1.0])
    assert len({get_dataset_digest(to_frame(team=column)) for column in columns}) == 1
    schema = read_dataset(to_frame(team=["1.0", "0"]), TICKETS.replace(integer_labels=True)).schema
    later = read_dataset(to_frame(team=["1.0", "one", "01"]), schema)
    assert later[JANUARY].labels.spellings == {"1": "1"}
    assert later.rejected_rows.by_label == {"": 2}


def test_rejected_rows_are_counted_by_reason_and_label():
    rows = to_frame(date=["", "soon", *["2024-01-05"] * 7], team=["a", "a", " ", "c", *"ababa"])
    dataset = read_dataset(rows, TICKETS.replace(labels=["B", "A"]))
    reasons = ["no time", "an unreadable time", "no label", "an undeclared label"]
    assert list_row_errors(dataset) == list(enumerate(reasons, 1))
    assert dataset.rejected_rows.by_label == {"A": 2, "": 2}
    assert "1 with no label" in dataset.rejected_rows.summary()
    assert dataset[JANUARY].labels.spellings == {"a": "A", "b": "B"}


@pytest.mark.parametrize("schema", [TICKETS, INFERRED])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"date": ["", "soon", "later"]}, "2 of 3 .* line 2 .* date is 'soon'"),
        ({"team": [None, " ", ""]}, "3 of 3 rows have no label.*where team is ''"),
        ({"date": [1, 2, 3]}, "--period index"),
    ],
)
def test_mostly_bad_rows_are_an_error_that_quotes_one(schema, columns, message):
    with pytest.raises(InputError, match=message):
        read_dataset(to_frame(**columns), schema)


@pytest.mark.parametrize("schema", [TICKETS, INFERRED])
def test_some_texts_may_be_empty_but_not_all(schema):
    assert len(read_dataset(to_frame(text=["", None, "hello"]), schema)) == 3
    with pytest.raises(InputError, match="No row has any text in 'text'"):
        read_dataset(to_frame(text=["", None, " "]), schema)


def test_file_of_unreadable_times_is_refused_unless_it_has_few_rows(tmp_path):
    make_ticket_table().to_csv(tmp_path / "old.csv")
    to_frame(date=["05/04/2023"]).to_csv(tmp_path / "new.csv")
    assert read_dataset(tmp_path, INFERRED).rejected_rows.by_reason == {"an unreadable time": 1}
    to_frame(date=["05/04/2023"] * 10).to_csv(tmp_path / "new.csv")
    with pytest.raises(InputError, match=r"new\.csv.*--time-format"):
        read_dataset(tmp_path, INFERRED)


def test_a_flood_of_unreadable_times_stops_only_a_first_run(tmp_path):
    make_ticket_table().to_csv(tmp_path / "old.csv")
    honest = to_frame(date=["2024-06-05", "2024-06-20"])
    honest.to_csv(tmp_path / "new.csv")
    clean = read_dataset(tmp_path, TICKETS)
    pd.concat([honest, to_frame(date=["soon", "32/13/2023"] * 200)]).to_csv(tmp_path / "new.csv")
    flooded = read_dataset(tmp_path, clean.schema)
    assert flooded.digest == clean.digest
    assert flooded.rejected_rows.by_reason == {"an unreadable time": 400}
    with pytest.raises(InputError, match=r"new\.csv.*--time-format"):
        read_dataset(tmp_path, TICKETS)


@pytest.mark.parametrize("time_format", ["day-first", "%d/%m/%Y"])
def test_a_later_file_with_day_and_month_exchanged_is_refused(time_format):
    days = range(1, 29)
    usual = to_frame(date=[f"{day:02}/03/2024" for day in days])
    schema = read_dataset(usual, TICKETS.replace(time_format=time_format)).schema
    assert len(read_dataset(pd.concat([usual, to_frame(date=["soon"] * 99)]), schema)) == 28
    with pytest.raises(InputError, match="16 of 28 rows have an unreadable time"):
        read_dataset(to_frame(date=[f"03/{day:02}/2024" for day in days]), schema)


@pytest.mark.parametrize("cell", ["1.5 10:30", "12,2023 9:00", "1e5 1:11"])
def test_fraction_before_time_of_day_is_rejected(cell):
    dataset = read_dataset(to_frame(date=[cell, "2024-01-05", "2024-01-06"]), TICKETS)
    assert list_row_errors(dataset) == [(1, "an unreadable time")]


def test_a_row_without_a_time_merges_no_ids_in_period_zero():
    rows = to_frame(date=["0", "0", ""], key=[*["1234567890123450000"] * 2, "1234567890123456789"])
    assert len(read_dataset(rows, TICKETS.replace(period="index", id="key"))) == 2


FLOODS = {
    "labels": {"team": [f"new {n}" for n in range(MAX_CLASSES + 1)]},
    "no labels": {"team": [""] * 500},
    "long labels": {"team": ["x" * 2000] * 500},
    "long texts": {"text": ["x" * 100_001] * 50},
    "no times": {"date": ["", "NULL"] * 250},
    "repeats": {"key": [0, 1, 2] * 200},
}


@pytest.mark.parametrize("schema", [TICKETS, INFERRED])
@pytest.mark.parametrize("flood", FLOODS)
def test_a_flooded_period_changes_no_other_and_blocks_nothing(schema, flood):
    rows = make_ticket_table().assign(key=range(24))
    schema = schema.replace(id="key")
    clean = read_dataset(rows, schema)
    flooded = read_dataset(pd.concat([to_frame(**FLOODS[flood]), rows]), schema)
    assert flooded.schema == clean.schema
    for period in clean.counts:
        assert flooded[period].digest == clean[period].digest
        assert flooded[period].labels.spellings == clean[period].labels.spellings


def test_a_later_run_reads_a_flooded_period_that_comes_alone():
    rows = to_frame(team=["a", *map(str, range(MAX_CLASSES + 1))])
    assert len(read_dataset(rows, INFERRED)) == len(rows)
    assert len(read_dataset(rows, INFERRED.replace(labels=["a", "b"]))) == 1
    assert len(read_dataset(to_frame(team=["a", *[None] * 99]), INFERRED)) == 1


@pytest.mark.parametrize("option", ["label", "source"])
def test_an_id_column_is_no_label_or_source(option):
    rows = make_ticket_table(3, 50).assign(key=range(150))
    with pytest.raises(InputError, match=f"'key' has 150 different values.*--{option}"):
        read_dataset(rows, TICKETS.replace(**{option: "key"}))


def test_too_many_periods_are_refused(monkeypatch):
    monkeypatch.setattr(validation, "MAX_INPUT_PERIODS", 2)
    with pytest.raises(InputError, match="3 periods"):
        read_dataset(make_ticket_table(), TICKETS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": None}, "--text, --features or both"),
        ({"features": "Text"}, "both --text and --features"),
        ({"label": None}, "--label"),
        ({"time": None}, "--time"),
        ({"text": "Team"}, "both the label and an input"),
        ({"labels": ["a", "A "]}, "each once"),
        ({"categorical": "vendor"}, "not among --features"),
    ],
)
def test_contradictory_schema_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        read_dataset(make_ticket_table(), TICKETS.replace(**changes))


def test_cumulative_and_incremental_exports_give_the_same_rows(tmp_path):
    rows = make_ticket_table().iloc[
        [0, 0, *range(24), 23]
    ]  # two rows truly happened more than once
    rows[:2].to_csv(tmp_path / "1.csv")
    rows[:12].to_parquet(tmp_path / "2.parquet")
    rows[12:].to_csv(tmp_path / "3.csv")
    assert (
        get_dataset_digest(tmp_path)
        == get_dataset_digest(rows)
        != get_dataset_digest(make_ticket_table())
    )
    rows.to_json(tmp_path / "4.jsonl", orient="records", lines=True)
    dataset = read_dataset(tmp_path, TICKETS)
    assert (dataset.digest, len(dataset), dataset.repeats) == (get_dataset_digest(rows), 27, 29)


def test_an_id_keeps_its_latest_row_in_each_period():
    rows = to_frame(
        key=[7, "7 ", 7.0, "a", "A", None, None],
        date=["2024-01-20", "2024-01-10", "2024-02-01", *["2024-01-05"] * 4],
        text=["edited", "draft", "next month", "lower", "upper", "no id", "no id"],
    )
    dataset = read_dataset(rows, TICKETS.replace(id="key"))
    assert list_texts(dataset) == ["edited", "lower", "next month", "no id", "no id", "upper"]
    matched = np.isin(dataset[JANUARY].ids, digest_ids(["7", "A", ""]))
    assert sorted(dataset[JANUARY].features.texts[matched]) == ["edited", "upper"]


def test_lists_of_ids(tmp_path):
    for content in ("7\r\n\n a\n7", "Key\n7\na\n", "why,key\nasked,7\nasked,a\n"):
        assert read_ids(write_file(tmp_path, content, "ids.txt"), "key") == ["7", "a"]
    for content, message in (("why,kye\nasked,7\n", "no column 'key'"), ("\n", "no ids")):
        with pytest.raises(InputError, match=message):
            read_ids(write_file(tmp_path, content), "key")


def test_labelled_rows_need_no_time_source_or_id():
    rows = make_ticket_table(1).assign(key=range(8))
    schema = INFERRED.replace(id="key")
    trained = read_dataset(rows, schema)[Period.parse("2023-01", "month")]
    assert set(read_labelled(rows, schema).ids.tolist()) == set(trained.ids.tolist())
    bare = read_labelled(rows[["text", "team"]], schema)
    assert set(bare.contents.tolist()) == set(trained.contents.tolist())
    undated = read_undated(rows.drop(columns="date"), schema)[UNDATED]
    assert undated.sources.names == trained.sources.names


def test_mostly_rejected_trusted_set_is_refused():
    with pytest.raises(InputError, match="2 of 3 rows have an undeclared label"):
        read_labelled(to_frame(team=["a", "x", "y"]), INFERRED.replace(labels=["a", "b"]))


def test_every_headline_is_read(real_data):
    schema = DatasetSchema(text="headline", label="category", time="date")
    dataset = read_dataset(real_data / "huffpost.parquet", schema)
    assert (len(dataset), len(dataset.counts), len(dataset.rejected_rows)) == (191_939, 71, 0)


def test_only_the_held_periods_keep_their_inputs_and_nothing_else_differs(tmp_path, monkeypatch):
    monkeypatch.setattr("tempreg.data.dataset.MAX_CACHED_BYTES", 1)
    tickets = generate_tickets(periods=4, rows_per_period=20).sample(frac=1, random_state=0)
    for part in range(3):
        tickets[part::3].to_csv(tmp_path / f"{part}.csv", index=False)
    schema = DatasetSchema(text="text", label="team", time="date")
    whole = read_dataset(tickets, schema)
    first, second, third, _ = whole.counts
    some = read_dataset(tmp_path, schema, (second, third))
    assert (some.digest, some.counts) == (whole.digest, whole.counts)
    for period in (second, third):
        assert some[period].features.texts.tolist() == whole[period].features.texts.tolist()
    assert some.get_rows_without_inputs(first).digest == whole[first].digest
    with pytest.raises(KeyError, match="not held"):
        some[first]


def test_a_rejected_row_s_label_is_named_only_if_usable_rows_have_it(tmp_path):
    ragged = "2023-01-06,oak,Hello, my code is PRIVATE,billing\n"
    path = write_file(
        tmp_path, to_frame(team=["Billing"] * 3).to_csv(index=False) + ragged + ",,x,BILLING"
    )
    aside = read_dataset(path, TICKETS).rejected_rows
    assert aside.table["label"].tolist() == ["", "Billing"]
    assert "PRIVATE" not in aside.summary() + aside.table.to_csv()


def test_lists_and_objects_are_not_labels():
    rows = to_frame(team=[["a", "b"], {"name": "a"}, [1, 2], [], ["a"], *["a"] * 4, "[a]"])
    dataset = read_dataset(rows, TICKETS.replace(skip_multi_label=True))
    reasons = {"several labels, or an object for a label": 3, "no label": 1}
    assert dataset.rejected_rows.by_reason == reasons
    assert dataset[JANUARY].labels.names == ("[a]", "a")
    with pytest.raises(InputError, match=r"several labels, or an object.*team is"):
        read_dataset(rows[:4], TICKETS)


def test_mostly_undated_file_does_not_block_directory(tmp_path):
    make_ticket_table().to_csv(tmp_path / "old.csv")
    to_frame(date=["", "NULL", "0000-00-00 00:00:00", "2024-01-05"]).to_csv(tmp_path / "open.csv")
    to_frame(date=[""]).to_csv(tmp_path / "undated.csv")
    dataset = read_dataset(tmp_path, TICKETS)
    assert (len(dataset), dataset.rejected_rows.by_reason) == (25, {"no time": 4})


@pytest.mark.parametrize(
    "key",
    ["NULL", r"\N", "5.70E+17", "5,7E+17", 5.7e17, "9007199254740992.0", "570306133677760000"],
)
def test_inexact_id_merges_no_rows(key):
    dataset = read_dataset(to_frame(key=[key] * 3, text=[*"abc"]), TICKETS.replace(id="key"))
    assert list_texts(dataset) == ["a", "b", "c"]
    assert len(np.unique(dataset[JANUARY].ids)) == 3
    assert "In 3 of the rows, 'key'" in dataset.notes[0]


def test_exact_ids_that_look_rounded_still_merge():
    keys = ["570306133677760000", "570306133677760513", "12e45"] * 2
    dataset = read_dataset(to_frame(key=keys), TICKETS.replace(id="key"))
    assert (len(dataset), dataset.notes) == (3, ())


@pytest.mark.parametrize(
    ("names", "copies"),
    [
        (["t/part-00000-9f-c000.snappy.csv", "t/part-00001-9f-c000.snappy.csv"], 2),
        (["t/part.0.csv", "t/part.1.csv", "whole.csv"], 2),
        (["t/region=eu/part-0.csv", "t/region=us/part-0.csv"], 2),
        (["e-000000000000.csv", "e-000000000001.csv"], 2),
        (["monday/part-0.csv", "tuesday/part-0.csv"], 1),
        (["dt=2024-02-01/part-0.csv", "dt=2024-02-02/part-0.csv"], 1),
        (["jan-part1.csv", "feb-part1.csv", "data_2024_01_05.csv", "data_2024_01_06.csv"], 1),
    ],
)
def test_file_names_identify_part_files_only_under_legacy_rules(tmp_path, names, copies):
    for path in map(tmp_path.joinpath, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        make_ticket_table().to_csv(path)
    legacy = TICKETS.replace(reading_rules=1)
    assert get_dataset_digest(tmp_path, legacy) == get_dataset_digest(
        pd.concat([make_ticket_table()] * copies)
    )
    assert get_dataset_digest(tmp_path) == get_dataset_digest(make_ticket_table())


@pytest.mark.parametrize("name", ["\u01f0" + "\u0958" * 600, "\u0390" * 200 + "\u0958" * 300])
def test_a_name_that_grows_when_normalised_has_one_identity(name):
    data = read_dataset(to_frame(team=[name], vendor=[name]), TICKETS)[JANUARY]
    assert data.labels.names == data.sources.names == (normalize_label(normalize_label(name)),)


@pytest.mark.parametrize("cell", [None, "3 kWh"])
def test_unreadable_feature_in_newest_period_is_reported(cell):
    schema = DatasetSchema(features=["city", "size", "age"], label="team", time="date")
    january = to_frame(city=["Oslo"] * 2, size=[1, 2], age=[3, 4])
    first = read_dataset(january, schema)
    rows = pd.concat([january, january.assign(date="2024-02-01", city="", age=cell)])
    (note,) = read_dataset(rows, first.schema).notes
    assert "'city', 'age' are empty or unreadable in every row of 2024-02" in note
    assert first.notes == read_dataset(rows, first.schema, (None, JANUARY)).notes == ()


@pytest.mark.parametrize(
    ("column", "usual", "odd", "option", "value"),
    [
        ("size", "1.5", "big", "categorical", ""),
        ("size", "big", "1.5", "categorical", "size"),
        ("size", "1.500", "1,5", "decimal", "."),
        ("size", "1,5", "1.5", "decimal", ","),
        ("size", "[1, 2]", "[1, 2, 3]", "embedding_width", 2),
    ],
)
def test_a_period_that_disagrees_is_named_however_many_rows_it_has(
    monkeypatch, column, usual, odd, option, value
):
    monkeypatch.setattr("tempreg.data.dataset.MAX_CACHED_BYTES", 1)
    monkeypatch.setattr("tempreg.io.formats.in_memory.CHUNK_ROWS", 200)
    schema = DatasetSchema(features="size", label="team", time="date")
    clean = make_ticket_table().assign(size="7").assign(**{column: usual})
    flood = to_frame(size=["7"] * 500).assign(**{column: odd})
    for rows in (pd.concat([flood, clean]), pd.concat([clean, flood[:1]])):
        with pytest.raises(InputError, match=f"2024-01.*{format_flag(option)}"):
            read_dataset(rows, schema)
        chosen = read_dataset(rows, schema.replace(**{option: value}))
        assert dict(chosen.schema) == dict(read_dataset(clean, schema).schema)
