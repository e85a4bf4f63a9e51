import numpy as np
import pandas as pd

from tempreg.data.dataset import read_dataset, read_labelled
from tempreg.evaluation.backtest.current_model import CurrentPredictions
from tempreg.evaluation.backtest.plan import Timeline, resolve_period_range
from tempreg.evaluation.backtest.replay import replay_history
from tempreg.settings.evaluation import BacktestGrid, BacktestPeriodOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

COLUMNS = {"features": ["x", "y"], "label": "label", "time": "period", "period": "index"}


def generate_stream(period_count, row_count=120, seed=0):
    """Return three overlapping classes in the plane, the same in every period."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, period_count * row_count, p=[0.5, 0.3, 0.2])
    x, y = (np.array([[0, 0], [2.5, 0], [0, 2.5]])[labels] + rng.normal(size=(len(labels), 2))).T
    names = np.array(list("abc"))[labels]
    period = np.arange(len(labels)) // row_count
    return pd.DataFrame({"period": period, "x": x, "y": y, "label": names})


def run_replay(frame, reference=None, **options):
    """Replay a stream. `baseline_span` defaults to 1, since trees are slow to fit."""
    options = {"baseline_span": 1, "learner": "lda"} | options
    recipe = Recipe.from_options(COLUMNS | options | {"coverage": None})
    dataset = read_dataset(frame, recipe)
    range_options = BacktestPeriodOptions.from_options(options)
    grid = BacktestGrid.from_options(options)
    timeline = Timeline.from_dataset(
        dataset, range_options, resolve_period_range(range_options, dataset.schema)
    )
    reference_rows = None if reference is None else read_labelled(reference, dataset.schema)
    column = grid.current_predictions
    current = column and CurrentPredictions.from_column(frame, column, dataset, timeline)
    return dataset, replay_history(
        dataset, timeline, grid, dataset.schema, RuntimeOptions(), reference_rows, current
    )


def get_only_setting(counts):
    (model_counts,) = counts.by_setting.values()
    return model_counts
