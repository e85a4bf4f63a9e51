"""Text, embeddings, numbers and categories in one model, and features named by exception."""

import numpy as np
import pandas as pd
import pytest

import tempreg
from tempreg.data.conversion import read_request
from tempreg.data.dataset import read_dataset
from tempreg.encoders import Encoder, encode_period
from tempreg.encoders.cache import FeatureCache, evict_entries
from tempreg.errors import InputError
from tempreg.heads.custom.inputs import EstimatorColumns, build_estimator_input
from tempreg.registry.records.period_file import load_period, save_period
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.data.samples import small_encoder

ROLES = {"label": "team", "time": "date", "source": "vendor", "id": "key"}
MIXED = {"text": "body", "features": ["plan", "vector", "seats"], **ROLES}


def make_table(rows=60):
    """The text gives half of each label, and the plan the other half."""
    word, plan = np.random.default_rng(0).choice(["a", "b"], (2, rows))
    columns = {
        "key": range(rows),
        "body": word,
        "plan": plan,
        "vector": [[row % 3, 1.0] for row in range(rows)],
        "seats": np.arange(rows) % 5,
        "vendor": "oak",
        "date": "2024-01-05",
        "team": np.char.add(word, plan),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return small_encoder(tmp_path_factory.mktemp("encoder"))


def only_period(rows, **options):
    dataset = read_dataset(rows, Recipe.from_options(options))
    (period,) = dataset.counts
    return dataset[period], dataset.schema


def test_embeddings_lead_the_numbers_through_encoding_the_cache_and_storage(encoder, tmp_path):
    data, schema = only_period(make_table(), **MIXED, encoder=encoder)
    assert (schema.embedding_column, schema.categorical) == ("vector", ("plan",))
    encoded = encode_period(data, model := Encoder(schema, RuntimeOptions()))
    assert (encoded.features.embedded, encoded.features.embedding_columns) == (False, 34)
    assert set(map(tuple, encoded.features.numbers[:, 32:])) == {
        (row % 3, 1, row % 5) for row in range(15)
    }
    names = build_estimator_input(encoded.features, EstimatorColumns.from_schema(schema)).columns
    assert list(names[-3:]) == ["embedding_33", "seats", "plan"]

    save_period(encoded, tmp_path / "period")
    cache = FeatureCache(model, tmp_path)
    for same in (load_period(tmp_path / "period"), cache.encode(data), cache.encode(data)):
        np.testing.assert_array_equal(same.features.numbers, encoded.features.numbers)
        assert same.features.embedding_columns == 34
    assert evict_entries(data.contents[:1], tmp_path) == 1


@pytest.mark.parametrize("change", [{"body": "c"}, {"plan": "c"}, {"seats": 9}])
def test_every_input_is_in_a_row_s_digest(change):
    before, after = (
        only_period(rows, **MIXED)[0] for rows in (make_table(), make_table().assign(**change))
    )
    assert set(before.contents.tolist()).isdisjoint(after.contents.tolist())


@pytest.mark.parametrize(("column", "expected"), [("seats", "a finite"), ("vector", "a list of 2")])
def test_a_request_names_the_column_that_cannot_be_read(column, expected):
    schema = only_period(make_table(), **MIXED)[1]
    with pytest.raises(InputError, match=f"column '{column}'.* as {expected}"):
        read_request(make_table(3).assign(**{column: "many"}), schema)


def test_all_columns_except_some_never_take_one_that_has_a_role():
    schema = only_period(make_table(), text="Body", features_except="VECTOR", **ROLES)[1]
    assert schema.features == ("plan", "seats")
    assert only_period(make_table().assign(new=1), **schema.get_explicit_options())[1] == schema


def test_all_columns_except_some_need_one_header_and_real_names(tmp_path):
    rows = make_table().drop(columns="vector")
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.drop(columns="plan").to_csv(tmp_path / "b.csv", index=False)
    for data, options, message in (
        (tmp_path / "a.jsonl", {}, "has no header"),
        (tmp_path / "*.csv", {}, "differ in their columns"),
        (rows, {"features_except": "seat"}, "no column 'seat'"),
        (rows, {"features": "plan"}, "not both"),
    ):
        with pytest.raises(InputError, match=message):
            only_period(data, **ROLES | {"features_except": ""} | options)


def test_a_registered_model_learns_from_the_text_and_the_other_columns(registry, encoder):
    options = {"text": "body", "features_except": "", "size": 1, "until": "2024-01", **ROLES}
    tempreg.update("m", make_table(), encoder=encoder, **options)
    assert tempreg.train("m", make_table().assign(new=1), **options).trained == ()
    model = tempreg.load("m")
    assert model.columns == ("body", "plan", "vector", "seats")
    assert model.predict(make_table())["prediction"].tolist() == make_table()["team"].tolist()


def test_the_estimator_reads_the_features_that_it_is_told_to(encoder):
    rows = make_table()

    def accuracy(**parameters):
        vote = tempreg.TemporalAggregationClassifier(
            size=1, until="2024-01", text="body", encoder=encoder, **parameters
        )
        return vote.fit(rows, rows["team"], rows["date"]).score(rows[rows.columns[::-1]], rows.team)

    assert accuracy(features=["plan", "vector"]) == 1
    assert accuracy() < 0.7
    # The label is a column of the frame too, and must not leak in.
    assert accuracy(options={"features_except": ["plan", "key"]}) < 0.9
