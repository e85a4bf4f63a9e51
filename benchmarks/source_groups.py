"""One vendor of twenty plants a phrase in every month of HuffPost, with and without source groups.

Each of the last six months is predicted from the twelve before it. Clean features come from the
cache, which the first run fills.
"""

import argparse
from dataclasses import replace
from functools import cache

import numpy as np

from tempreg.data.dataset import read_dataset
from tempreg.data.rows import PeriodData
from tempreg.encoders import Encoder, encode_period, pin
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.builder import MemoryHeadStore, build_ensemble
from tempreg.ensemble.metrics import is_correct
from tempreg.ensemble.schedule import Schedule
from tempreg.evaluation.attack.poisoning import (
    AttackGoal,
    assign_source,
    create_backdoor_rows,
    create_categorical_column,
    insert_trigger,
)
from tempreg.io.normalization import normalize_label
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

VENDORS = tuple(f"vendor-{number}" for number in range(20))
GOAL = AttackGoal("ENTERTAINMENT")
SCHEDULE = Schedule(coverage=1, size=12)


def main(path, group_counts):
    dataset = read_dataset(path, Recipe(text="headline", label="category", time="date"))
    recipe = pin(dataset.schema)
    encoder = Encoder(recipe, RuntimeOptions())
    periods = {str(p): p for p in dataset.counts}
    tests = list(dataset.counts)[-6:]

    @cache
    def rows(key):
        name, _, poisoned = key.partition("+")
        if poisoned:
            added = encode_period(create_backdoor_rows(dataset[periods[name]], GOAL), encoder)
            return PeriodData.join([rows(name), assign_source(added, VENDORS[0])])
        data = FeatureCache(encoder).encode(dataset[periods[name]])
        owners = np.random.default_rng(data.period.ordinal).integers(len(VENDORS), size=len(data))
        return replace(data, sources=create_categorical_column(VENDORS, owners.astype(np.int32)))

    sample = slice(None, None, 4)
    marked = {
        t: encoder.encode(insert_trigger(dataset[t].features.take(sample), GOAL)) for t in tests
    }
    print("groups  accuracy  1 source  2 sources  earliness 3  phrase works  certified, changed")
    for groups in group_counts:
        grouped = recipe.replace(source="vendor", source_groups=groups if groups > 1 else None)
        store = MemoryHeadStore(rows, grouped, RuntimeOptions())
        marks = []
        broken = 0
        works = []
        for test in tests:
            clean = build_ensemble(store, str, SCHEDULE, test - 1)
            poisoned = build_ensemble(store, "{}+backdoor".format, SCHEDULE, test - 1)
            data = rows(str(test))
            results = clean.certify(data.features)
            right = is_correct(results, clean.encode_labels(data.labels))
            sources = getattr(results, "sources", np.zeros(len(data)))
            marks.append(right & [right, sources >= 1, sources >= 2, results.earliness >= 3])

            before, after = (vote.certify(marked[test]) for vote in (clean, poisoned))
            was = np.array(clean.labels)[before.label]
            now = np.array(poisoned.labels)[after.label]
            target = normalize_label(GOAL.target)
            truth = np.array(data.labels.names)[data.labels.codes[sample]]
            works.append((now == target)[(was != target) & (truth != target)])
            broken += np.sum((was != now) & (getattr(before, "sources", 0) >= 1))
        shares = [*np.hstack(marks).mean(axis=1), np.concatenate(works).mean()]
        print(f"{groups:6}", *(f"{share:10.1%}" for share in shares), f"{broken:14}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="huffpost.parquet")
    parser.add_argument("--groups", type=int, nargs="+", default=[1, 5, 9])
    parsed = parser.parse_args()
    main(parsed.data, parsed.groups)
