"""Small generated windows, built without a reader or an encoder."""

import hashlib

import numpy as np

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import DIGEST, PeriodData


def names(values):
    distinct, codes = np.unique(np.asarray(values, str), return_inverse=True)
    distinct = tuple(distinct.tolist())
    return CategoricalColumn(
        distinct, codes.astype(np.int32), {name: name.upper() for name in distinct}
    )


def table(numbers=None, categories=None):
    rows = len(categories if numbers is None else numbers)
    numbers = np.empty((rows, 0)) if numbers is None else numbers
    categories = np.empty((rows, 0)) if categories is None else categories
    return Features(np.asarray(numbers, np.float32), np.asarray(categories, np.uint64), False)


def period_data(features, labels, sources=None, period=0):
    rows = zip(features.numbers, features.categories, labels, strict=True)
    digests = [
        hashlib.md5(a.tobytes() + b.tobytes() + str(c).encode()).digest() for a, b, c in rows
    ]
    digests = np.array(digests, DIGEST)
    sources = names([""] * len(labels) if sources is None else sources)
    data = PeriodData(Period("index", period), features, names(labels), sources, digests, digests)
    return data.take(np.argsort(digests, kind="stable"))


def clusters(rows=300, labels=4, columns=16, seed=0, spread=1.0):
    """Return embeddings around fixed centres, and their labels."""
    centers = np.random.default_rng(labels).normal(size=(labels, columns))
    rng = np.random.default_rng(seed)
    y = rng.integers(labels, size=rows)
    x = centers[y] + spread * rng.normal(size=(rows, columns))
    return Features.from_embeddings(x.astype(np.float32)), y


def accuracy(head, features, labels):
    return np.mean(np.array(head.labels)[head.vote(features)] == np.asarray(labels, str))
