"""Time the paper's 20-setting grid beside a plain PyTorch AdamW loop with NumPy certificates.

The plain way takes minutes, so it fits one head of each coverage and certifies one month, and its
time is scaled up by rows. Its time for reading, scoring and reporting is not counted; ours is.
Features come from the cache, which the first run fills outside the timing.
"""

import argparse
import os
import resource
import runpy
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import product

import torch

from tempreg.data.dataset import read_dataset
from tempreg.data.period import Period
from tempreg.data.rows import PeriodData
from tempreg.encoders import Encoder
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.fitting import fit_heads
from tempreg.heads.linear.head import LinearHeadBatch
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

COVERAGES = (1, 3, 6, 9, 12)
SIZES = (6, 12, 18, 24)
START, SAMPLE, UNTIL = (Period.parse(month, "month") for month in ("2015-02", "2015-06", "2017-12"))


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def fit_all_heads(windows, recipe):
    heads = [fit.head for fit in fit_heads(windows, recipe, RuntimeOptions(device="cpu"))]
    assert all(heads)
    return heads


def plain_loop(data):
    x = torch.tensor(data.features.numbers)
    y = torch.tensor(data.labels.codes).long()
    x = (x - x.mean(0)) / x.std(0)
    layer = torch.nn.Linear(x.shape[1], len(data.labels.names))
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3)
    loss = torch.nn.CrossEntropyLoss(weight=1 / y.bincount())
    for _ in range(50):
        for rows in torch.randperm(len(y)).split(256):
            optimizer.zero_grad()
            loss(layer(x[rows]), y[rows]).backward()
            optimizer.step()


def plain_certificates(peers, rows):
    certify = peers["certify_numpy"]
    make_votes = peers["make_votes"]
    jobs = [(make_votes(rows, size, 41), 41, c) for c, size in product(COVERAGES, SIZES)]
    return measure_seconds(lambda: [certify(*job) for job in jobs])


def whole_command(options):
    """Return the seconds and the peak gigabytes of ``tempreg backtest`` in a new process."""
    lists = {"coverage": ",".join(map(str, COVERAGES)), "size": ",".join(map(str, SIZES))}
    words = [f"--{name}={value}" for name, value in (options | lists).items() if value]
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "tempreg", "backtest", f"--output={directory}", *words]
        store = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db"}
        took = measure_seconds(
            lambda: subprocess.run(command, env=store, check=True, capture_output=True)
        )
    return took, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the News Category Dataset")
    parser.add_argument("peers", help="a Python file with make_votes and certify_numpy")
    parser.add_argument("--encoder")
    parser.add_argument("--pooling")
    arguments = parser.parse_args()
    options = {"text": "headline", "label": "category", "time": "date"}
    options |= {"encoder": arguments.encoder, "pooling": arguments.pooling}
    recipe = Recipe.from_options(options)
    runtime = RuntimeOptions(device="cpu")

    dataset = read_dataset(arguments.data, recipe)
    cache = FeatureCache(Encoder(recipe, runtime))
    ends = (START - max(SIZES)).through(UNTIL - 1)
    months = (ends[0] - max(COVERAGES) + 1).through(UNTIL)
    encoded = cache.encode_all(dataset[month] for month in months)
    recent = [data for data in encoded if 0 <= SAMPLE - data.period < max(SIZES)]
    windows = [recent[-coverage:] for coverage in reversed(COVERAGES)]
    plain_loop(recent[-1].take(slice(256)))  # Its first call imports torch's optimizers.

    plain = measure_seconds(lambda: [plain_loop(PeriodData.join(window)) for window in windows])
    seconds = measure_seconds(lambda: fit_all_heads(windows, recipe.replace(learner="adamw")))
    print(f"Each coverage: plain {plain:.2f} s, adamw {seconds:.2f} s, {plain / seconds:.1f}x")
    plain_one = min(timeit.repeat(lambda: plain_loop(recent[-1]), number=1, repeat=3))
    for learner in ("adamw", "logistic", "lda"):
        job = partial(fit_all_heads, [recent[-1:]], recipe.replace(learner=learner))
        one = min(timeit.repeat(job, number=1, repeat=3))
        print(f"One head: {learner} {one * 1e3:.0f} ms, {plain_one / one:.1f}x the plain loop")

    heads = fit_all_heads(([data] for data in recent), recipe)
    panel = LinearHeadBatch(heads)
    row = recent[-1].features.take(slice(1))
    vote = min(timeit.repeat(lambda: panel.vote(row), number=200)) / 200
    print(f"{len(heads)} heads vote on one row in {vote * 1e6:.0f} us")

    trained = sum(dataset.counts[end - age] for end in ends for c in COVERAGES for age in range(c))
    tested = sum(dataset.counts[month] for month in START.through(UNTIL))
    fitting = plain * trained / sum(len(data) for window in windows for data in window)
    certifying = plain_certificates(runpy.run_path(arguments.peers), 2600) * tested / 2600
    grid, memory = whole_command(options | {"data": arguments.data, "start": START, "until": UNTIL})
    print(
        f"The grid: plain about {fitting:.0f} s to fit and {certifying:.0f} s to certify; "
        f"ours {grid:.1f} s and {memory:.2f} GB, {(fitting + certifying) / grid:.0f}x"
    )


if __name__ == "__main__":
    main()
