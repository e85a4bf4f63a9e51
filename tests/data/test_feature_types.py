"""Booleans, percentages, datetimes, durations and decimal lists, typed or as text."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tempreg.data.conversion import read_batch, read_features, read_request
from tempreg.data.dataset import read_dataset
from tempreg.data.in_memory import infer_table_schema
from tempreg.data.schema import get_feature_types
from tempreg.errors import InputError
from tempreg.registry.records.pinned_recipe import PinnedRecipe
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.recipe import Recipe
from tests.data.samples import get_dataset_digest, write_file

SCHEMA = DatasetSchema(features="value", label="team", time="date")
BOOLEANS = [(True, False), ("TRUE", "false"), (1, 0), (1.0, 0.0), ("t", "f"), ("Yes", "No"), "YN"]


def make_rows(values, month_count=3):
    dates = [f"2024-{month + 1:02}-05" for month in range(month_count) for _ in values]
    return pd.DataFrame({"date": dates, "team": "a", "value": list(values) * month_count})


def infer_schema(rows, **options):
    return read_dataset(rows, SCHEMA.replace(**options)).schema


def convert_values(values, schema):
    features = read_request(pd.DataFrame({"value": list(values)}), schema)
    return features.numbers.tolist(), features.categories.tolist()


@pytest.mark.parametrize("trained", BOOLEANS)
def test_boolean_spellings_are_one_value(trained):
    schema = infer_schema(make_rows(trained))
    assert convert_values(trained[:1], schema) != convert_values(trained[1:], schema)
    for requested in BOOLEANS:
        assert convert_values(requested, schema) == convert_values(trained, schema)


def test_declared_category_of_digits_accepts_boolean_words():
    schema = infer_schema(make_rows([1, 0]), categorical="value")
    assert convert_values([True, False], schema) == convert_values([1, 0], schema)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["yes", "no", "maybe", "maybe", "maybe"], "boolean"),
        (["f"] * 12, "boolean"),
        (["F"] * 11 + ["M"], "category"),
        ([*"fnsyp"], "category"),
        (["NO", "SE", "DK"], "category"),
        ([0, 1, 2], "number"),
        (["2023", "2024"], "number"),
        (["2024-03-05", "9999-12-31", "9999-12-31"], "datetime"),
        (["14:30", "09:05"], "duration"),
    ],
)
def test_inferred_type_keeps_values_distinct(values, expected):
    schema = infer_schema(rows := make_rows(values))
    assert get_feature_types(schema) == {"value": expected}
    assert len({str(convert_values([value], schema)) for value in values}) == len(set(values))
    groups = np.zeros(len(rows), np.int32)
    assert (
        get_feature_types(infer_table_schema(rows, SCHEMA, rows.date, groups))["value"] == expected
    )


@pytest.mark.parametrize("usual", [[True, False] * 6, ["F", "M"] * 6, ["2024-03-05"] * 12])
@pytest.mark.parametrize("odd", ["junk", "f", "1:30", "7"])
def test_one_odd_row_does_not_change_the_type(usual, odd):
    rows = make_rows(usual)
    assert infer_schema(pd.concat([rows, make_rows([odd], 1)])) == infer_schema(rows)


@pytest.mark.parametrize(
    ("values", "option"),
    [(["t", "f"], "boolean"), (["2024-03-05"], "datetime"), (["1:30:00"], "duration")],
)
def test_flooded_period_cannot_set_a_type(values, option):
    rows = pd.concat([make_rows(["red", "green", "blue"])[3:], make_rows(values * 300, 1)])
    with pytest.raises(InputError, match=f"2024-01.*--{option}-features"):
        infer_schema(rows)
    declared = infer_schema(rows, **{f"{option}_features": ""}, categorical="value")
    assert get_feature_types(declared) == {"value": "category"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.to_datetime(["1970-01-02 00:00", "1970-01-01 00:01"]), [[86_400], [60]]),
        (pd.to_datetime(["1970-01-02 01:00+01:00", None]), [[86_400], [np.nan]]),
        (pd.to_timedelta([90_000.5, -60, None], unit="s"), [[90_000.5], [-60], [np.nan]]),
        ([[Decimal("0.5"), Decimal(2)], [Decimal(-1), Decimal("1E-1")]], [[0.5, 2], [-1, 0.1]]),
    ],
)
def test_typed_and_exported_values_give_same_features(tmp_path, values, expected):
    rows = make_rows(values)
    schema = infer_schema(rows)
    assert_array_equal(read_features(rows[: len(values)], schema).numbers, np.float32(expected))
    exports = {
        "rows.csv": rows.to_csv(),
        "rows.jsonl": rows.to_json(orient="records", lines=True, date_format="iso"),
        "rows.parquet": rows.to_parquet(),
    }
    for name, content in exports.items():
        assert get_dataset_digest(
            write_file(tmp_path, content, name), SCHEMA
        ) == get_dataset_digest(rows, SCHEMA), name


def test_date_in_numeric_column_and_number_in_datetime_column_are_invalid():
    for trained, requested in ((1.5, "2024-01-05"), ("2024-01-05", 1_704_412_800_000)):
        with pytest.raises(InputError, match="No value in column 'value'"):
            convert_values([requested], infer_schema(make_rows([trained])))


def test_recipe_of_format_2_keeps_its_reading():
    recipe = Recipe(
        **SCHEMA.replace(features=["value", "flag"], categorical="flag").get_explicit_options()
    )
    rows = make_rows(["1", "2", "3", "4%", "yes"]).assign(flag=True)
    pinned = PinnedRecipe.from_recipe(read_dataset(rows, recipe).schema, None)
    stored = pinned.model_dump(mode="json")
    assert PinnedRecipe.model_validate(stored).recipe.reading_rules == 2
    for name in ("reading_rules", "boolean_features", "datetime_features", "duration_features"):
        del stored["recipe"][name]
    legacy = PinnedRecipe.model_validate(stored).recipe
    assert legacy.is_inferred
    assert read_dataset(rows, legacy).rejected_rows.by_reason == {
        "a feature that is not a number": 6
    }
    assert (
        read_features(rows, legacy).categories[0]
        != read_features(rows.assign(flag=1), legacy).categories[0]
    )


@pytest.mark.parametrize(
    ("values", "unknown_count", "is_refused"),
    [
        (["Rome"], 1, False),
        (["Oslo", None, *["Rome"] * 30], 30, False),
        ([f"user {index}" for index in range(30)], 30, False),
        ([None] * 30, 0, False),
        ([7, 8] * 15, 30, True),
    ],
)
def test_unknown_categories_are_counted_and_a_column_of_them_refused(
    values, unknown_count, is_refused
):
    schema = infer_schema(rows := make_rows(["Oslo", "Bern"]))
    offset = np.uint64(2**63)
    known_categories = [(np.unique(read_features(rows, schema).categories + offset), offset)]
    table = pd.DataFrame({"value": values})
    total, rest = (
        read_batch(part, schema, known_categories)[1] for part in (table[:15], table[15:])
    )
    total.add(rest)
    assert total.unknown_counts["value"] == unknown_count
    if is_refused:
        with pytest.raises(InputError, match=r"column 'value'.*'7'.*a category"):
            total.check(schema, "the input")
    else:
        assert len(read_request(table, schema, known_categories)) == len(values)
