"""What the source filter keeps, drops and misses: on news headlines, and on a real crowd."""

import argparse
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from discrepancy_crowd import read_crowd_data
from sklearn.cluster import KMeans

from corruptions import CORRUPTIONS, assign_sources, relabel_one_class, relabel_rows
from experiment import Draw, evaluate_merged, evaluate_oracle, read_pool
from tempreg.data.dataset import read_dataset
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.source_filter import filter_sources
from tempreg.encoders import Encoder
from tempreg.ensemble.fitting import fit_head
from tempreg.settings.runtime import RuntimeOptions

SOURCES = 20
ROWS = 1000
TEST_ROWS = 10_000
YEARS = (2016, 2017)
COLUMNS = {"text": "headline", "label": "category", "time": "date"}
TRIGGER = "per the cobalt protocol "
RUNTIME = RuntimeOptions()


class Bench:
    def __init__(self, path, seeds, source_filter):
        read = pd.read_parquet if path.endswith(".parquet") else partial(pd.read_json, lines=True)
        table = read(path)
        self.data = table[pd.to_datetime(table.date).dt.year.isin(YEARS)]
        self.pool, recipe = read_pool(self.data, COLUMNS)
        self.recipe = recipe.replace(source="source", source_filter=source_filter)
        self.seeds = range(seeds)

    @cached_property
    def topics(self):
        """Clusters of headlines, found without labels: 40 of them, and one for each source."""
        numbers = self.pool.features.numbers
        fitted = {count: KMeans(count, random_state=0).fit(numbers[::5]) for count in (40, SOURCES)}
        return {count: clusters.predict(numbers) for count, clusters in fitted.items()}

    def odds(self, population, source, rng):
        """Return how likely a source is to send each row."""

        def preferring(classes):
            count = classes.max() + 1
            return np.where(rng.permutation(count) < count // 4, 5, 1)[classes]

        if population == "one topic each":
            return (self.topics[SOURCES] == source) + 1e-9
        odds = np.ones(len(self.pool))
        if "labels" in population:
            odds *= preferring(self.pool.labels.codes)
        if "topics" in population:
            odds *= preferring(self.topics[40])
        return odds

    def window(self, population, corruption, rows, rng):
        free = np.ones(len(self.pool))
        picks = []
        for source in range(SOURCES):
            odds = free * self.odds(population, source, rng)
            picks.append(rng.choice(len(odds), rows, replace=False, p=odds / odds.sum()))
            free[picks[-1]] = 0
        honest, victims = np.split(np.concatenate(picks), [(12 if corruption else SOURCES) * rows])
        parts = [assign_sources(self.pool.take(honest), "clean", rows)]
        if corruption:
            labels = replace(self.pool.labels, codes=self.pool.labels.codes[victims])
            taken = assign_sources(replace(self.pool.take(victims), labels=labels), "bad", rows)
            parts.append(corruption(taken, rng).take(slice(None)))
        return PeriodData.join(parts)

    def count(self, population="alike", name="none", corruption=None, rows=ROWS):
        names = []
        dropped = []
        notes = 0
        for rng in map(np.random.default_rng, self.seeds):
            window = self.window(population, corruption, rows, rng)
            screened = filter_sources(window, self.recipe, RUNTIME)
            names += window.sources.names
            dropped += screened.dropped
            notes += screened.note is not None
        print_row(population, rows, name, *count_verdicts(dropped, names), notes)

    def verdicts(self):
        print(
            "| sources | rows | in 8 of 20 | honest dropped | bad dropped | windows with a note |"
        )
        for population in ("alike", "labels", "topics", "labels and topics", "one topic each"):
            self.count(population)
        self.count(rows=100)
        for name, corruption in CORRUPTIONS.items():
            self.count("alike", name, corruption)
        for name in ("shuffled", "shifted"):
            self.count("alike", name, CORRUPTIONS[name], rows=100)
        for name in ("shuffled", "shifted", "constant"):
            self.count("labels", name, CORRUPTIONS[name])
        ranks = {"alike": (2, 5, 20), "labels": (2, 5), "topics": (2, 5)}
        for population, rank in ((each, rank) for each in ranks for rank in ranks[each]):
            self.count(
                population, f"class {rank} relabelled", partial(relabel_one_class, rank=rank - 1)
            )
        for share in (0.1, 0.3, 0.5):
            self.count(
                "alike", f"{share:.0%} of labels random", partial(add_label_noise, share=share)
            )

    def trials(self, corruption, bad, test_rows=TEST_ROWS):
        for seed in self.seeds:
            yield Draw.draw(self.pool, corruption, SOURCES, bad, ROWS, seed, test_rows)

    def accuracy(self):
        print("| attack | bad sources | reference | merged | ours | oracle |")
        for bad, use_reference in ((8, False), (16, True)):
            best = [
                evaluate_oracle(trial, self.recipe, RUNTIME)
                for trial in self.trials(keep_rows, bad)
            ]
            for name in ("shuffled", "shifted", "constant"):
                merged = []
                filtered_errors = []
                for trial in self.trials(CORRUPTIONS[name], bad):
                    reference = trial.reference if use_reference else None
                    merged.append(evaluate_merged(trial, self.recipe, RUNTIME))
                    filtered_errors.append(
                        trial.error(fit_head(trial.window, self.recipe, RUNTIME, reference))
                    )
                accuracies = (
                    f"{1 - np.mean(errors):.1%}" for errors in (merged, filtered_errors, best)
                )
                print_row(name, bad, use_reference, *accuracies)

    def backdoor(self):
        """Two rows in a hundred of 8 sources get a phrase and the smallest label."""
        print("| honest dropped | corrupted dropped | phrase works | without the attack |")
        encoder = Encoder(self.recipe, RUNTIME)
        texts = self.texts()
        target = self.pool.labels.names[np.bincount(self.pool.labels.codes).argmin()]

        def triggered(data):
            none = np.empty((len(data), 0))
            marked = np.array(
                [TRIGGER + texts[digest.tobytes()] for digest in data.digests], object
            )
            return encoder.encode(Features(none, none, True, marked))

        def plant(data, rng):
            chosen = np.arange(len(data)) % 50 == 0
            numbers = data.features.numbers.copy()
            numbers[chosen] = triggered(data.take(chosen)).numbers
            codes = np.where(chosen, data.labels.names.index(target), data.labels.codes)
            features = Features.from_embeddings(numbers)
            return relabel_rows(replace(data, features=features), codes)

        names = []
        dropped = []
        rates = []
        for trial in self.trials(plant, 8, test_rows=300):
            fits = [
                fit_head(window, self.recipe, RUNTIME) for window in (trial.window, [trial.clean])
            ]
            names += (name for part in trial.window for name in part.sources.names)
            dropped += fits[0].dropped
            probes = triggered(trial.test)
            rates.append(
                [np.mean(np.array(f.head.labels)[f.head.vote(probes)] == target) for f in fits]
            )
        print_row(
            *count_verdicts(dropped, names), *(f"{rate:.1%}" for rate in np.mean(rates, axis=0))
        )

    def texts(self):
        rows = read_dataset(self.data, self.recipe.replace(source=None))
        parts = map(rows.__getitem__, rows.counts)
        return {
            d.tobytes(): text
            for p in parts
            for d, text in zip(p.digests, p.features.texts, strict=True)
        }


def count_verdicts(dropped, names):
    def count(sources, prefix):
        return sum(name.startswith(prefix) for name in sources)

    return [f"{count(dropped, prefix)} of {count(names, prefix)}" for prefix in ("clean", "bad")]


def keep_rows(rows, rng):
    return rows


def add_label_noise(rows, rng, share):
    rng = rng.integers(len(rows.labels.names), size=len(rows))
    return relabel_rows(rows, np.where(rng.random(len(rows)) < share, rng, rows.labels.codes))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parts = ["verdicts", "accuracy", "backdoor"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="the News Category Dataset")
    parser.add_argument("--crowd", help="answers to the entailment questions of Snow and others")
    parser.add_argument("--source-filter", choices=["consensus", "pairwise"], default="consensus")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if arguments.data:
        bench = Bench(arguments.data, arguments.seeds, arguments.source_filter)
        for part in arguments.only:
            print(f"\n{part}")
            getattr(bench, part)()
    if arguments.crowd:
        print("\ncrowd")
        for cells in read_crowd_data(arguments.crowd, RUNTIME):
            print_row(*cells)
