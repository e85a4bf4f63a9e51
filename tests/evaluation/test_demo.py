import os

import mlflow
import pandas as pd
import pytest

from tempreg.errors import InputError
from tempreg.evaluation.demo import demo
from tempreg.evaluation.tickets import generate_tickets


@pytest.fixture(autouse=True)
def user_tracking_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mine.db")
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)


def test_ordinary_model_flips_and_certified_predictions_hold(tmp_path):
    rows = generate_tickets(13, 40).rename(columns={"text": "body"})
    rows["team"] = rows["team"].str.title()
    before = mlflow.get_tracking_uri(), mlflow.get_registry_uri(), os.environ["MLFLOW_RUN_ID"]
    result = demo(rows, text="body", label="team", time="date")
    assert result.ordinary.accuracy_poisoned < 0.4 < 0.7 < result.ordinary.accuracy_clean
    assert result.vote.accuracy_poisoned > 0.7
    assert (result.certified > 20, result.certified_changed) == (True, 0)
    assert "None of them changed" in str(result)
    assert "generated" not in str(result)
    assert list(tmp_path.iterdir()) == []
    after = mlflow.get_tracking_uri(), mlflow.get_registry_uri(), os.environ["MLFLOW_RUN_ID"]
    assert after == before


@pytest.mark.slow
def test_generated_stream_is_identified_and_saved():
    result = demo(save="tickets.csv")
    assert "generated support tickets" in str(result)
    assert result.ok
    assert pd.read_csv("tickets.csv").equals(generate_tickets())


@pytest.mark.parametrize("options", [{"text": "body"}, {"data": "rows.csv"}])
def test_column_options_and_data_require_each_other(options):
    with pytest.raises(InputError, match="--data"):
        demo(**options)


def test_stream_is_seeded_and_drifts():
    tickets = generate_tickets(24, 100)
    assert tickets[:300].equals(generate_tickets(3, 100))
    assert not tickets.equals(generate_tickets(24, 100, seed=1))
    has_early_topic = tickets["text"].str.contains("cheque|postman|printed form|installer|forgot")
    assert has_early_topic[:300].mean() > 2 * has_early_topic[-300:].mean()
