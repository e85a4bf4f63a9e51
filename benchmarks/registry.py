"""Start-up, the registry's time for each head, and an update's time as history grows."""

import argparse
import contextlib
import os
import statistics
import sys

import numpy as np
import pandas as pd
from measuring import measure_seconds, run_command, use_empty_directory

import tempreg
from tests.system.servers import tracking_server

SIZE = 24
REPEATS = 5
LAYOUT = {"features": "vector", "label": "store_type", "time": "day", "period": "day"}


def generate_days(first, count, rows=30):
    """So few rows that nearly all of an update's time is the registry's."""
    rng = np.random.default_rng(first)
    store_type = rng.integers(3, size=count * rows)
    vectors = np.eye(3, 16, dtype=np.float32)[store_type] + rng.random(
        (len(store_type), 16), np.float32
    )
    day = np.datetime64("2020-01-01") + (first + np.arange(len(store_type)) // rows).astype("m8[D]")
    return pd.DataFrame({"vector": list(vectors), "store_type": store_type, "day": day.astype(str)})


def run_update(name, rows, **options):
    assert tempreg.update(name, rows, until=rows["day"].iloc[-1], **options).ok


def time_store(store, history):
    run_update("warm", generate_days(0, 2), **LAYOUT, size=2)
    first = measure_seconds(run_update, "first", generate_days(0, SIZE), **LAYOUT, size=SIZE)
    print(f"{store}: a first update takes {first / SIZE:.3f} s for each head and its rows")
    medians = {}
    for heads in (30, history):
        name = f"daily{heads}"
        run_update(name, generate_days(0, heads), **LAYOUT, size=SIZE, since="2020-01-01")
        times = [
            measure_seconds(run_update, name, generate_days(heads + day, 1))
            for day in range(REPEATS)
        ]
        medians[heads] = statistics.median(times)
        listed = sum(period.head is not None for period in tempreg.status(name).periods)
        assert listed == heads + REPEATS
        print(f"{store}: with {heads:,} heads, an update takes {medians[heads]:.2f} s")
    print(f"{store}: ratio {medians[history] / medians[30]:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stores", nargs="*", choices=["sqlite", "server"], default=["sqlite", "server"]
    )
    parser.add_argument("--history", type=int, default=1000)
    parsed = parser.parse_args()
    for line in ([sys.executable, "-c", "import tempreg"], ["tempreg", "--help"]):
        seconds = statistics.median(measure_seconds(run_command, *line) for _ in range(REPEATS))
        print(f"{line[-1]}: {seconds:.2f} s")
    for store_type in parsed.stores:
        with use_empty_directory() as directory, contextlib.ExitStack() as stack:
            if store_type == "server":
                os.environ["MLFLOW_TRACKING_URI"] = stack.enter_context(
                    tracking_server(directory)
                ).url
            time_store(store_type, parsed.history)
