"""Generated rows whose labels can be learned."""

import numpy as np

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.digests import digest_contents
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import DIGEST, PeriodData

INPUT_TYPES = ["embeddings", "table"]


def make_column(values):
    distinct, codes = np.unique(np.asarray(values).astype(str), return_inverse=True)
    distinct = tuple(distinct.tolist())
    return CategoricalColumn(distinct, codes.astype(np.int32), {name: name for name in distinct})


def draw_rows(rng, row_count, input_type="embeddings", class_count=4, shares=None):
    """Return features and labels. A table has unlike scales, missing values and a category."""
    labels = rng.choice(class_count, row_count, p=shares)
    column_count = 24 if input_type == "embeddings" else 4
    centres = np.random.default_rng(0).normal(size=(class_count, column_count))
    numbers = centres[labels] + rng.normal(size=(row_count, column_count))
    if input_type == "embeddings":
        return Features.from_embeddings(numbers.astype(np.float32)), labels
    numbers = numbers * [1e-6, 1, 1e3, 1e4] + [0, 0, 0, 1.7e9]
    numbers[rng.random(numbers.shape) < 0.1] = np.nan
    hints = np.where(
        rng.random(row_count) < 0.7, labels + 1, rng.integers(0, class_count + 1, row_count)
    )
    return Features(numbers.astype(np.float32), hints.astype(np.uint64)[:, None], False), labels


def make_period(features, labels, sources=None):
    digests = np.zeros(len(labels), DIGEST)
    sources = make_column([""] * len(labels) if sources is None else sources)
    contents = digest_contents(features)
    return PeriodData(
        Period("index", 0), features, make_column(labels), sources, digests, digests, contents
    )


def merge_sources(parts):
    """Stack a mapping from each source's name to its features and labels."""
    features, labels = zip(*parts.values(), strict=True)
    sources = np.repeat(list(parts), [len(source_labels) for source_labels in labels])
    return make_period(Features.join(features), np.concatenate(labels), sources)


def draw_honest_sources(rng, source_count, row_count=300, input_type="embeddings"):
    return {
        f"honest {index}": draw_rows(rng, row_count, input_type) for index in range(source_count)
    }


def draw_corrupted_sources(rng, row_count=300, input_type="embeddings"):
    attacks = {
        "shuffled": rng.permutation,
        "shifted": lambda y: (y + 1) % 4,
        "constant": np.ones_like,
    }
    drawn = {name: draw_rows(rng, row_count, input_type) for name in attacks}
    return {name: (X, attacks[name](y)) for name, (X, y) in drawn.items()}


def draw_conflicting_sources(rng, row_count):
    """Return three sources, each of which gives every class a different label."""
    drawn = [draw_rows(rng, row_count) for _ in range(3)]
    return {f"large {shift}": (X, (y + shift) % 4) for shift, (X, y) in enumerate(drawn)}
