from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from reproduce_paper import PUBLISHED, reproduce
from tempreg.evaluation.backtest.workflow import backtest

pytestmark = pytest.mark.usefixtures("registry")


def test_weather_newest_head_is_within_one_point_of_logistic_regression(real_data, tmp_path):
    columns = [f"x{i}" for i in range(1, 9)]
    schema = {"features": columns, "label": "rain", "time": "block", "period": "index"}
    schema["learner"] = "lda"
    result = backtest(
        real_data / "weather.csv", tmp_path, size=1, start=25, baseline_span=1, **schema
    )
    years = [year for _, year in pd.read_csv(real_data / "weather.csv").groupby("block")]
    reference_model = make_pipeline(StandardScaler(), LogisticRegression())
    is_correct = [
        reference_model.fit(previous_year[columns], previous_year.rain).predict(year[columns])
        == year.rain
        for previous_year, year in pairwise(years[24:])
    ]
    assert result.undefended[0].accuracy > np.concatenate(is_correct).mean() - 0.01


@pytest.mark.slow
def test_default_exceeds_published_baseline_and_is_certified(real_data, tmp_path):
    schema = {"text": "headline", "label": "category", "time": "date"}
    result = backtest(real_data / "huffpost.parquet", tmp_path, size=24, start="2015-02", **schema)
    (vote,) = result.settings
    (newest,) = result.undefended
    assert result.rows == 91_329
    assert newest.accuracy >= 0.58
    assert result.pooled_accuracy >= 0.605
    assert vote.accuracy >= 0.541
    assert vote.per_class >= 0.42
    assert vote.robust["earliness"][11] >= 0.2
    assert vote.robust["duration"][9] >= 0.265


@pytest.mark.slow
def test_pipeline_reproduces_table_2(real_data, tmp_path):
    reproduce(data=str(real_data / "huffpost.parquet"), output=str(tmp_path))
    for line in (tmp_path / "table2.md").read_text().splitlines()[2:]:
        name, *cells = line.strip("| ").split(" | ")
        gaps = np.abs(np.array([float(cell.split()[0]) for cell in cells]) - PUBLISHED[name])
        assert gaps.max() <= 0.5 if name == "all" else gaps[0] <= 2
