"""The learners for tables on real data, and the speed and memory of scoring heads of trees.

python benchmarks/tables.py FOLDER [speed | memory | flights | accuracy]...

FOLDER holds flights.parquet, letters.csv and weather.csv. Everything runs on one thread.
"""

import sys
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import run_command, use_empty_directory
from sklearn import datasets
from sklearn.ensemble import ExtraTreesClassifier
from threadpoolctl import threadpool_limits

import tempreg
from tempreg.data.dataset import read_dataset
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.ensemble.builder import MemoryHeadStore, build_ensemble
from tempreg.ensemble.ensemble import binarize_labels
from tempreg.ensemble.metrics import compute_pr_auc
from tempreg.ensemble.schedule import Schedule
from tempreg.heads.linear.head import compute_category_keys, find_key_indices
from tempreg.heads.trees.learner import (
    MAX_DEPTH,
    MAX_LEAVES,
    TREE_COUNT,
    BaselineTreeLearner,
    TreeLearner,
)
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

FOLDER = Path(sys.argv[1]).resolve()
CPU = RuntimeOptions(device="cpu", threads=1)
FLIGHTS = {"label": "disrupted", "time": "scheduled", "period": "week", "positive": "yes"}
BLOCKS = {"time": "block", "period": "index"}
TEST_WEEKS = Period.parse("2013-W27", "week").through(Period.parse("2013-W52", "week"))
LEARNERS = ("lda", "logistic", "trees")

PREDICT_A_MILLION = """
import re, sys, pandas, tempreg
rows = pandas.read_parquet(sys.argv[1]).sample(1_000_000, replace=True, random_state=0)
assert len(tempreg.load("flights", "challenger").predict(rows)) == len(rows)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


class History:
    """A table's periods, and the votes that the product builds from them."""

    def __init__(self, frame, **schema):
        features = list(frame.columns.drop([schema["label"], schema["time"]]))
        dataset = read_dataset(frame, Recipe(features=features, **schema))
        self.recipe = dataset.schema
        self.rows = {p: dataset[p] for p in dataset.counts}
        self.periods = sorted(self.rows)
        self._named = {str(period): rows for period, rows in self.rows.items()}

    def votes(self, learner, size, periods):
        """Yield the rows of each period, and the vote that ends just before it."""
        pooled = BaselineTreeLearner(self.recipe) if learner == "pooled" else None
        recipe = self.recipe.replace(learner="trees" if pooled else learner)
        store = MemoryHeadStore(self._named.get, recipe, CPU, learner=pooled)
        coverage, size = (len(self.rows), 1) if pooled else (1, size)
        schedule = Schedule(coverage=coverage, size=size, lag=0)
        for period in periods:
            yield self.rows[period], build_ensemble(store, self._key, schedule, period - 1)

    def _key(self, period):
        return str(period) if period in self.rows else None

    def accuracy(self, learner, size, periods):
        """Return whether each row of the periods is predicted right."""
        return np.concatenate(
            [
                vote.certify(rows.features).label == rows.labels.remap_codes(vote.labels)
                for rows, vote in self.votes(learner, size, periods)
            ]
        )


@cache
def flight_history():
    return History(pd.read_parquet(FOLDER / "flights.parquet"), **FLIGHTS)


def evaluate_flights():
    print("flights, size 25: PR-AUC, recall at 5% false positives, and certified against 2 weeks")
    for learner in (*LEARNERS, "pooled"):
        weeks = list(flight_history().votes(learner, 25, TEST_WEEKS))
        outputs = np.concatenate([vote.compute_outputs(rows.features) for rows, vote in weeks])
        is_positive = np.concatenate([rows.labels.remap_codes(["yes"]) == 0 for rows, _ in weeks])
        vote = weeks[-1][1]  # Given the heads' scores, every week's vote certifies alike.
        scores = vote.certify_scores(outputs).score
        threshold = np.quantile(scores[~is_positive], 0.95, method="higher")
        answers = vote.certify_votes(vote.convert_to_votes(outputs[is_positive], threshold))
        is_found = answers.label == 1
        print(
            f"{learner:10}{compute_pr_auc(scores, is_positive):8.3f}{is_found.mean():8.1%}"
            f"{(is_found & (answers.periods >= 2)).mean():8.1%}"
        )


def evaluate_accuracy():
    letters = History(pd.read_csv(FOLDER / "letters.csv"), label="letter", **BLOCKS)
    weather = History(pd.read_csv(FOLDER / "weather.csv"), label="rain", **BLOCKS)
    trials = {
        "letters": [(letters, 12, letters.periods[-1:])],
        "weather": [(weather, 12, weather.periods[-20:])],
    }
    for name in ("digits", "breast_cancer", "wine", "iris"):
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        order = np.random.default_rng(0).permutation(len(frame))
        # These have no dates. Each of six random blocks takes its turn as the last.
        turns = (frame.assign(block=(order + turn) % 6) for turn in range(6))
        histories = [History(turn, label="target", **BLOCKS) for turn in turns]
        trials[name] = [(history, 5, history.periods[-1:]) for history in histories]
    print(f"{'accuracy':16}" + "".join(f"{name:>10}" for name in (*LEARNERS, "pooled", "rows")))
    for name, head_values in trials.items():
        print(f"{name:16}", end="")
        for learner in (*LEARNERS, "pooled"):
            is_right = np.concatenate(
                [history.accuracy(learner, *rest) for history, *rest in head_values]
            )
            print(f"{is_right.mean():10.1%}", end="")
        print(f"{len(is_right):10,}")


def time_trees():
    """Ours includes categories and certificates. The libraries get their inputs ready-made."""
    history = flight_history()
    [(_, vote)] = history.votes("trees", 25, TEST_WEEKS[:1])
    queries = Features.join([history.rows[week].features for week in TEST_WEEKS[:8]])
    learner = TreeLearner(history.recipe)
    binned_queries = []
    for slot in vote.slots:
        data = binarize_labels(history.rows[slot.period], "yes")
        inputs, rows = learner.prepare_rows(data, np.ones(len(data)))
        binned_queries.append((learner.fit_booster(rows, CPU), bin_rows(inputs, queries)))
    start = np.zeros(len(queries))

    def xgboost_loop():
        return [
            booster.inplace_predict(bins, base_margin=start) for booster, bins in binned_queries
        ]

    np.testing.assert_allclose(vote.compute_outputs(queries).T, xgboost_loop(), atol=1e-5)
    compare_with_peer("flights, XGBoost", vote, queries, xgboost_loop)

    letters = History(pd.read_csv(FOLDER / "letters.csv"), label="letter", **BLOCKS)
    [(_, vote)] = letters.votes("trees", 12, letters.periods[-1:])
    settings = {"max_leaf_nodes": MAX_LEAVES, "max_depth": MAX_DEPTH, "random_state": 0}
    forests = [
        ExtraTreesClassifier(TREE_COUNT, **settings).fit(data.features.numbers, data.labels.codes)
        for data in (letters.rows[slot.period] for slot in vote.slots)
    ]
    # There are 12 periods, so both sides repeat their heads.
    first = vote.slots[0].period
    vote = replace(vote, slots=[replace(vote.slots[n % 12], period=first + n) for n in range(25)])
    queries = PeriodData.join([letters.rows[period] for period in letters.periods[-4:]]).features

    def forest_loop():
        return [forests[n % 12].predict(queries.numbers) for n in range(25)]

    compare_with_peer("letters, scikit-learn", vote, queries, forest_loop)


def bin_rows(inputs, features):
    """Return new rows as the library saw those that it trained on."""
    positions = find_key_indices(inputs.arrays["categories"], compute_category_keys(features))
    encoded = np.pad(inputs.arrays["category_inputs"], [(0, 1), (0, 0)])[positions]
    raw = np.c_[features.numbers, encoded.reshape(len(features), -1)]
    bins = [edges.searchsorted(x) - 1 for edges, x in zip(inputs.edges, raw.T, strict=True)]
    return np.ascontiguousarray(np.where(np.isnan(raw), np.nan, np.transpose(bins)), np.float32)


def compare_with_peer(name, vote, queries, library_loop):
    tempreg_us, peer_us = (
        min(cpu_seconds(function) for _ in range(3)) / len(queries) * 1e6
        for function in (lambda: vote.certify(queries), library_loop)
    )
    print(
        f"25 heads, {name}: {tempreg_us:.1f} against {peer_us:.1f} µs a row, "
        f"{peer_us / tempreg_us:.1f}x"
    )


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_memory():
    path = FOLDER / "flights.parquet"
    features = flight_history().recipe.features
    vote = {"learner": "trees", "size": 25, "until": "2013-W25", "promote": False}
    with use_empty_directory():
        tempreg.update("flights", path, features=features, **FLIGHTS, **vote)
        peak = int(run_command(sys.executable, "-c", PREDICT_A_MILLION, path)) * 1024
    print(f"A process that loads 25 heads and predicts 1,000,000 flights: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parts = {
        "speed": time_trees,
        "memory": measure_memory,
        "flights": evaluate_flights,
        "accuracy": evaluate_accuracy,
    }
    with threadpool_limits(1):
        for name in sys.argv[2:] or ["speed"]:
            parts[name]()
