"""Time the source filter and the discrepancy matrix, beside a logistic fit for each pair."""

import argparse
import os
import resource
import time
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from tempreg.data.categorical import parse_names
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import DIGEST, PeriodData
from tempreg.discrepancy.pairwise.comparison import compute_window_distances
from tempreg.discrepancy.source_filter import evaluate_sources
from tempreg.estimators.discrepancy_matrix import discrepancy_matrix
from tempreg.settings.filter import FilterOptions
from tempreg.settings.runtime import RuntimeOptions

WIDTH = 384
# On one thread, CPU time is the same measure and is not disturbed by other work.
CLOCK = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
rng = np.random.default_rng(0)


def generate_sources(rows, classes):
    """Rows of unit length around a centre for each class, as an encoder gives."""
    y = rng.integers(classes, size=rows)
    centres = np.random.default_rng(1).standard_normal((classes, WIDTH), np.float32) / 6
    X = rng.standard_normal((rows, WIDTH), np.float32)
    X += centres[y]
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    return X, y


def measure_seconds(function, repeats=3):
    times = []
    for _ in range(repeats):
        start = CLOCK()
        function()
        times.append(CLOCK() - start)
    return min(times)


def time_screening(X, y, owner):
    """Return the default filter's work, with two sources in five shifting their labels."""
    y = (y + (owner % 5 < 2)) % (y.max() + 1)
    labels, sources = (parse_names(values).take(slice(None)) for values in (y, owner))
    return partial(
        evaluate_sources,
        Features.from_embeddings(X),
        labels,
        sources,
        FilterOptions(),
        RuntimeOptions(),
    )


def time_consensus(classes=41):
    for sources, rows in ((1000, 200), (10_000, 20)):
        X, y = generate_sources(sources * rows, classes)
        seconds = measure_seconds(time_screening(X, y, np.arange(len(y)) // rows), 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"the filter, {sources} sources of {rows} rows: {seconds:.1f} s, {peak:.2f} GB")
        del X


def per_pair(sources=100, rows=500, sampled=40):
    X, y = generate_sources(sources * rows, 2)
    owner = np.arange(len(y)) // rows

    def flip_and_fit(alpha):
        for first in range(sampled):
            pair = slice(first * rows, (first + 2) * rows)
            flipped = y[pair] ^ (owner[pair] > first)
            LogisticRegression(alpha=alpha).fit(X[pair], flipped).score(X[pair], flipped)

    # The flip estimate wants the least training error, for which the default penalty is strong.
    scale = sources * (sources - 1) / 2 / sampled
    peers = {alpha: scale * measure_seconds(partial(flip_and_fit, alpha)) for alpha in (1, 0.01)}
    print(f"{sources} sources of {rows} rows, 2 labels")
    for alpha, peer in peers.items():
        print(f"  a logistic fit for each pair, alpha={alpha}: {peer:.1f} s")
    tasks = {"the filter": time_screening(X, y, owner)}
    for embeddings in (True, False):
        tasks[f"the matrix, {embeddings=}"] = partial(
            discrepancy_matrix, X, y, owner, embeddings=embeddings
        )
    for name, task in tasks.items():
        seconds = measure_seconds(task, 5)
        ratios = " and ".join(f"{peer / seconds:.0f}" for peer in peers.values())
        print(f"  {name}: {seconds:.3f} s, {ratios} times as fast")


def time_many_sources(sources=1000, rows=200, classes=41, sampled=40):
    X, y = generate_sources(sources * rows, classes)
    seconds = measure_seconds(
        lambda: discrepancy_matrix(X, y, np.arange(len(y)) // rows, embeddings=True), 1
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{sources} sources of {rows} rows, {classes} labels: {seconds:.1f} s, {peak:.2f} GB")

    # A scorer knows only the labels in its half of a source.
    mean_label_count = np.mean([len(set(half)) for half in y.reshape(2 * sources, -1)])
    blocks = torch.from_numpy(X).split(1000)
    weights = torch.randn(4096, WIDTH)
    scale = len(blocks) / sampled * mean_label_count * sources / len(weights)
    out = torch.empty(1000, len(weights))
    placed = weights.to_mkldnn()
    products = {
        "torch.mm": lambda block: torch.mm(block, weights.T, out=out),
        "oneDNN": lambda block: torch.nn.functional.linear(block.to_mkldnn(), placed),
    }
    for name, product in products.items():
        bare = scale * measure_seconds(
            lambda p=product: [p(block).shape for block in blocks[:sampled]], 2
        )
        print(f"  bare products by {name}: {bare:.1f} s; ours take {seconds / bare:.2f} times that")


def time_window_distances():
    def window(rows, classes=41):
        X, y = generate_sources(rows, classes)
        labels, sources = (parse_names(values).take(slice(None)) for values in (y, y * 0))
        ids = np.zeros(rows, DIGEST)
        return PeriodData(
            Period("index", 0), Features.from_embeddings(X), labels, sources, ids, ids
        )

    def report(name, data, cached_distances=None, repeats=3):
        taken = measure_seconds(
            lambda: compute_window_distances(
                data, FilterOptions(), RuntimeOptions(), cached_distances
            ),
            repeats,
        )
        print(f"{name}: {taken:.2f} s")

    for count, rows, repeats in ((24, 2700, 3), (365, 90, 1)):
        data = [window(rows) for _ in range(count)]
        report(f"{count} windows of {rows} rows", data, repeats=repeats)
        cached_distances = np.pad(np.zeros((count - 1, count - 1)), (0, 1), constant_values=np.nan)
        report("  the newest alone", data, cached_distances)
        report(
            "  the newest, with 100 times the rows and 500 labels",
            [*data[:-1], window(100 * rows, 500)],
            cached_distances,
            1,
        )


if __name__ == "__main__":
    parts = {
        "consensus": time_consensus,
        "many": time_many_sources,
        "per_pair": per_pair,
        "windows": time_window_distances,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
