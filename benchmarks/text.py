"""Measure what the vote costs on text, beside a pooled logistic regression on the same features.

Each month of the News Category Dataset from --start on is predicted from earlier months only.
Features come from the cache, which the first run fills.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tempreg.encoders import Encoder
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.baseline import PooledBaseline
from tempreg.ensemble.builder import MemoryHeadStore, build_ensemble
from tempreg.ensemble.metrics import compute_pr_auc, is_correct
from tempreg.ensemble.schedule import Schedule
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

RUNTIME = RuntimeOptions(device="cpu")
POSITIVE = "comedy"
FOR_ACCURACY = {"shrinkage": 0.2, "prior_weight": 1.5}
"""Options that trade some robustness for accuracy, chosen on the months before 2015-02."""


class Replay:
    """Builds and scores the models of some encoded months."""

    def __init__(self, months, tests, recipe):
        self.months = months
        self.tests = tests
        self.recipe = recipe
        self.rows = {str(month): data for month, data in months.items()}
        labels = [months[test].labels for test in tests]
        self.truth = np.concatenate(
            [np.array(period_labels.names)[period_labels.codes] for period_labels in labels]
        )

    def key(self, month):
        return str(month) if month in self.months else None

    def store(self, reference=None, **options):
        return MemoryHeadStore(self.rows.get, self.recipe.replace(**options), RUNTIME, reference)

    def votes(self, store, size, tests=None):
        schedule = Schedule(coverage=1, size=size, lag=0)
        return [build_ensemble(store, self.key, schedule, t - 1) for t in tests or self.tests]

    def pooled(self, store, span=None):
        """Return the baseline's name and models. By default its span is chosen before the tests."""
        baseline = PooledBaseline(store)
        months = list(self.months)
        span = span or baseline.choose_span(self.key, months, self.tests[0] - 1)
        return baseline.describe(span), baseline.replay_periods(self.key, months, span, self.tests)

    def paired(self, models):
        return zip(models, map(self.months.get, self.tests), strict=True)

    def report(self, name, models):
        results = []
        for model, data in self.paired(models):
            certificates = model.certify(data.features)
            right = is_correct(certificates, model.encode_labels(data.labels))
            earliness = certificates.earliness
            duration = certificates.duration
            results.append(right & [right, earliness >= 3, earliness >= 11, duration >= 9])
        rows = pd.DataFrame(np.hstack(results).T)
        overall = 100 * rows.mean()
        per_class = 100 * rows.groupby(self.truth).mean().mean()
        metrics = overall[0], per_class[0], *overall[1:], per_class[3]
        print(f"| {name} |", " | ".join(f"{figure:.2f}" for figure in metrics), "|", flush=True)

    def report_detector(self, name, models):
        scores = [
            m.certify_scores(m.compute_outputs(data.features)).score
            for m, data in self.paired(models)
        ]
        self.report_ranking(name, scores)

    def report_ranking(self, name, scores):
        print(f"| {name} | {compute_pr_auc(np.concatenate(scores), self.truth == POSITIVE):.4f} |")


def trusted_sets(replay):
    """Train on a random sample of the month before, which no model that holds it is scored on."""
    for rows, every in ((1000, len(replay.tests)), (200, 6), (1000, 6)):
        models = {12: [], 24: []}
        for first in range(0, len(replay.tests), every):
            tests = replay.tests[first : first + every]
            reference = replay.months[tests[0] - 1].take(slice(rows))  # Ordered by digest.
            store = replay.store(reference, train_on_reference=True)
            for size, ensembles in models.items():
                ensembles += replay.votes(store, size, tests)
        for size, ensembles in models.items():
            replay.report(f"vote of {size}, {rows} trusted rows kept for {every} months", ensembles)


def evaluate_metadata(replay, path, texts):
    """Put the weekday and the description's length beside each headline's cached embedding."""
    table = pd.read_json(path, lines=True) if path.endswith("json") else pd.read_parquet(path)
    table["weekday"] = pd.to_datetime(table["date"]).dt.day_name()
    table["length"] = table["short_description"].str.len()
    dataset = read_dataset(table, replay.recipe.replace(features=["weekday", "length"]))
    alone = {}
    both = {}
    for month, encoded in replay.months.items():
        data = dataset[month]
        row_of = {text: row for row, text in enumerate(texts[month])}
        embeddings = encoded.features.numbers[[row_of[text] for text in data.features.texts]]
        alone[month] = replace(data, features=replace(data.features, texts=None))
        both[month] = replace(data, features=data.features.with_embeddings(embeddings))
    for name, months in (("metadata alone", alone), ("text and metadata", both)):
        other = Replay(months, replay.tests, replay.recipe)
        other.report(f"vote of 12, {name}", other.votes(other.store(), 12))


def evaluate_detectors(replay, multinomial):
    print(f"\n| {POSITIVE} against the rest | PR-AUC |\n| --- | --- |")
    store = replay.store(positive=POSITIVE)
    replay.report_detector("median of 12", replay.votes(store, 12))
    for span in (None, 12):
        replay.report_detector(*replay.pooled(store, span))
    chances = [
        softmax(model.heads[0].compute_scores(data.features), 1)[
            :, model.heads[0].labels.index(POSITIVE)
        ]
        for model, data in replay.paired(multinomial)
    ]
    replay.report_ranking("the pooled model of all labels, above", chances)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the News Category Dataset")
    parser.add_argument("--start", default="2015-02")
    parser.add_argument("--until", default="2017-12")
    parser.add_argument("--encoder")
    arguments = parser.parse_args()
    recipe = Recipe.from_options(
        {"text": "headline", "label": "category", "time": "date", "encoder": arguments.encoder}
    )
    since, start, until = (
        Period.parse(month, "month") for month in ("2012-02", arguments.start, arguments.until)
    )
    dataset = read_dataset(arguments.data, recipe)
    cache = FeatureCache(Encoder(recipe, RUNTIME))
    read = [dataset[month] for month in since.through(until)]
    months = {data.period: data for data in cache.encode_all(read)}
    replay = Replay(months, list(start.through(until)), recipe)

    print(f"Percent of {len(replay.truth):,} rows; the last four are right and certified.\n")
    print("| | accuracy | per class | earliness 3 | earliness 11 | duration 9 | per class |")
    print("| --- " * 7 + "|")
    name, pooled = replay.pooled(replay.store())
    replay.report(name, pooled)
    for note, options in (("", {}), (f", {FOR_ACCURACY}", FOR_ACCURACY)):
        store = replay.store(**options)
        for size in (12, 24):
            replay.report(f"vote of {size}{note}", replay.votes(store, size))
    trusted_sets(replay)
    evaluate_metadata(replay, arguments.data, {data.period: data.features.texts for data in read})
    evaluate_detectors(replay, pooled)


if __name__ == "__main__":
    main()
