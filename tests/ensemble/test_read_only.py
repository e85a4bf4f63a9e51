"""Ray gives its workers arrays that cannot be written to."""

import pickle

import numpy as np
import pytest

from tempreg.data.dataset import read_dataset
from tempreg.ensemble.fitting import fit_head
from tempreg.heads.base import compute_votes
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions
from tests.lifecycle.support import FEATURES, generate_stream

ROWS = generate_stream(1, row_count=150)
ROWS["vector"] = list(ROWS[FEATURES].to_numpy())
ROWS["gappy"] = ROWS[FEATURES[0]].where(ROWS.index % 5 > 0)


def make_read_only_copy(value):
    buffers = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(content, buffers=map(bytes, buffers))


@pytest.mark.parametrize("features", [["vector"], ["gappy", "vendor"], ["vector", "gappy"]])
@pytest.mark.parametrize("positive", [None, "bee"])
@pytest.mark.parametrize("learner", ["lda", "logistic", "adamw", "trees"])
def test_fitting_and_voting_write_to_no_input(learner, positive, features):
    schema_options = {"features": features, "label": "kind", "time": "date", "source": "vendor"}
    dataset = read_dataset(
        ROWS, Recipe.from_options(schema_options | {"learner": learner, "positive": positive})
    )
    (data,) = (dataset[period] for period in dataset.counts)
    shared = make_read_only_copy(data)
    assert not shared.features.numbers.flags.writeable
    expected, actual = (
        fit_head([rows], dataset.schema, RuntimeOptions()).head for rows in (data, shared)
    )
    assert expected.digest == actual.digest
    assert np.array_equal(
        compute_votes([expected], data.features), compute_votes([actual], shared.features)
    )
