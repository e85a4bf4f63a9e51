"""Request shapes, and the unknown categories that every way of predicting reports."""

import json

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import infer_and_parse_data, invocations

import tempreg
from tempreg.data.conversion import read_batch
from tempreg.errors import InputError
from tempreg.registry.request_rows import SplitRows, build_table
from tempreg.settings.dataset import DatasetSchema
from tests.lifecycle.support import generate_stream, update_model

LARGE_ID = 2**60 + 1
SCHEMA = DatasetSchema(text=["text"], features=["shop", "fields.x"], categorical=["shop"])
RECORDS = [
    {"text": "a", "shop": LARGE_ID, "fields": {"x": 1.5}},
    {"text": 404, "shop": None, "fields": {"x": None}},
    {"text": None, "shop": 2.5, "fields": {"x": "7"}},
]


def read_rows(rows, schema=SCHEMA):
    """Return each row's text, numbers and categories, in a form that can be compared."""
    features, _ = read_batch(build_table(rows, schema), schema)
    texts = [None] * len(features) if features.texts is None else features.texts
    numbers = map(np.ndarray.tobytes, features.numbers)
    return list(zip(texts, numbers, features.categories.tolist(), strict=True))


def test_every_shape_matches_rows_sent_one_at_a_time():
    expected = [read_rows(record)[0] for record in RECORDS]
    frame = pd.DataFrame(RECORDS, dtype=object)
    flat_rows = [[row["text"], row["shop"], row["fields"]["x"]] for row in RECORDS]
    shapes = [
        RECORDS,
        iter(RECORDS),
        frame,
        frame.to_dict("list"),
        frame.to_dict("series"),
        SplitRows(list(frame), frame.to_numpy().tolist()),
        SplitRows(None, flat_rows),
        flat_rows,
        np.array(flat_rows, object),
        [dict(zip(SCHEMA.inputs, row, strict=True)) for row in flat_rows],
        [
            {key.upper(): value for key, value in RECORDS[0].items()},
            {"text": 404, "unused": [1]},
            RECORDS[2],
        ],
    ]
    assert [read_rows(rows) for rows in shapes] == [expected] * len(shapes)
    arrow_table = pa.table(
        {"text": ["a", "404"], "shop": [LARGE_ID, None], "fields.x": [1.5, None]}
    )
    assert read_rows(arrow_table) == expected[:2]


def test_single_column_accepts_bare_values():
    schema = DatasetSchema(text=["text"])
    expected = read_rows([{"text": "a"}, {"text": "b"}], schema)
    for rows in (["a", "b"], [["a"], "b"], pd.Series(["a", "b"]), np.array([["a"], ["b"]])):
        assert read_rows(rows, schema) == expected
    assert read_rows("a", schema) == expected[:1]

    schema = DatasetSchema(features=["vector"], embedding_width=2)
    expected = read_rows([{"vector": [1, 2]}, {"vector": [3, 4]}], schema)
    for rows in ([[1, 2], [3, 4]], {"vector": [[1, 2], [3, 4]]}, np.array([[1.0, 2], [3, 4]])):
        assert read_rows(rows, schema) == expected
    assert read_rows({"vector": [1, 2]}, schema) == expected[:1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "fields.x": 1}], "has no column 'shop'"),
        ([["a", 1, 2], ["a"]], "Row 2 must be a list of 3"),
        ({"text": ["a"], "shop": [], "fields.x": [1]}, "differ in length"),
        ({"text": ["a", "b"], "shop": 1, "fields.x": 1}, "number of rows is ambiguous"),
        ([RECORDS[0], RECORDS[0] | {"text": ["a", "b"]}], "Row 2 has a list or an object"),
        ([RECORDS[0], {"fields.x": 1}], "Send all records in one form"),
        (pd.DataFrame(RECORDS), "too large to identify an integer"),
    ],
)
def test_ambiguous_rows_are_refused(rows, message):
    with pytest.raises(InputError, match=message):
        build_table(rows, SCHEMA)


def test_mlflow_server_keeps_large_categories_and_nested_records(registry):
    shop_ids = {"ant": LARGE_ID, "bee": LARGE_ID + 2, "cat": LARGE_ID + 4}
    frame = generate_stream(2).assign(shop=lambda rows: rows.kind.map(shop_ids))
    frame["fields"] = [{"x": x} for x in np.random.default_rng(0).normal(size=len(frame))]
    update_model(frame, 2, size=2, features=["shop", "fields.x"], categorical=["shop"])
    model = mlflow.pyfunc.load_model("models:/m@champion")
    records = [{"shop": shop, "fields": {"x": 0}} for shop in [*shop_ids.values(), None]]
    frame = pd.DataFrame(records, dtype=object)
    expected = model.get_raw_model().predict(records)
    assert expected.prediction[:3].tolist() == list(shop_ids)
    assert model.predict(frame).equals(expected)

    def invoke(request):
        schema = model.metadata.get_input_schema()
        result = invocations(json.dumps(request), "application/json", model, schema)
        return json.loads(result.response)["predictions"]

    for key, orient in [
        ("dataframe_records", "records"),
        ("dataframe_split", "split"),
        ("inputs", "list"),
        ("instances", "records"),
    ]:
        assert invoke({key: frame.to_dict(orient)}) == expected.to_dict("records")
    with pytest.raises(MlflowException, match="too large to identify an integer"):
        model.predict(pd.DataFrame(records))
    # The input of any other model is still converted.
    assert mlflow.pyfunc.scoring_server.infer_and_parse_data({"dataframe_records": records}).equals(
        infer_and_parse_data({"dataframe_records": records})
    )


@pytest.mark.parametrize("learner", ["lda", "trees"])
def test_unknown_categories_are_counted_and_a_column_of_them_is_refused(registry, caplog, learner):
    frame = generate_stream(2).assign(tier=lambda rows: rows.kind.str.upper(), plan="free")
    update_model(frame, 2, size=2, features=["x1", "plan", "tier"], learner=learner)
    predictor = tempreg.load("m")
    predictor.predict(frame)  # Trees store no category of the constant column.
    assert "categories" not in caplog.text
    predictor.predict(frame.head(3).assign(tier=["ant", "new", None]))
    assert "no voting head knows: 1 in column 'tier'." in caplog.text
    with pytest.raises(InputError, match="column 'tier'"):
        predictor.predict(frame.assign(tier=7))
    with pytest.raises(InputError, match="column 'tier'"):
        tempreg.predict("m", frame.assign(tier=7), "predictions.csv")
