"""Time reading a file into digested periods, beside the same job in pandas.

Usage: python benchmarks/reading.py huffpost.parquet
"""

import hashlib
import multiprocessing
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from tempreg.data.conversion import read_features
from tempreg.data.dataset import read_dataset
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_chunks
from tempreg.settings.dataset import DatasetSchema

NEWS = DatasetSchema(text="headline", label="category", time="date")
TABLE = DatasetSchema(
    features=[f"x{column}" for column in range(20)], label="category", time="date"
)


def read_with_tempreg(path, schema):
    dataset = read_dataset(path, schema)
    return [len(dataset[period]) for period in dataset.counts]


def read_with_pandas(path, schema):
    """The same periods in a canonical order, with one digest a row and no care for bad rows."""
    columns = [*schema.inputs, "category", "date"]
    if path.suffix == ".parquet":
        rows = pd.read_parquet(path, columns=columns)
    elif path.suffix == ".jsonl":
        rows = pd.read_json(path, lines=True, engine="pyarrow")[columns]
    else:
        texts = dict.fromkeys([*schema.text, "category", "date"], str)
        rows = pd.read_csv(path, usecols=columns, dtype=texts, keep_default_na=False)
    times = pd.to_datetime(rows["date"], format="ISO8601")
    joined = times.astype("int64").astype(str) + "\0" + rows["category"].str.strip().str.lower()
    if schema.text:
        messages = map(str.encode, (joined + "\0" + rows["headline"].str.strip()).tolist())
    else:
        numbers = np.ascontiguousarray(rows[list(schema.features)], np.float32)
        pairs = zip(joined.tolist(), numbers, strict=True)
        messages = (text.encode() + row.tobytes() for text, row in pairs)
    digests = [hashlib.blake2b(message, digest_size=16).digest() for message in messages]
    ordered = rows.assign(digest=digests, period=times.dt.to_period("M")).sort_values("digest")
    return [len(part) for _, part in ordered.groupby("period")]


def measure_seconds(function, repeat=3, number=1):
    return min(timeit.repeat(function, repeat=repeat, number=number)) / number


def measure_streaming_memory(path):
    for chunk in read_chunks(path, ReadOptions(["headline"], reads_all_columns=True)):
        read_features(pa.table(chunk.columns), NEWS)
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def main(source):
    rows = pd.read_parquet(source)
    with tempfile.TemporaryDirectory() as directory:
        small, csv, lines, large = (
            Path(directory, name)
            for name in ("small.csv", "all.csv", "all.jsonl", "five times.csv")
        )
        rows[:2000].to_csv(small, index=False)
        rows.to_csv(csv, index=False)
        rows.to_json(lines, orient="records", lines=True)
        header, _, body = csv.read_bytes().partition(b"\n")
        large.write_bytes(header + b"\n" + body * 5)

        numbers = np.random.default_rng(0).normal(size=(len(rows), len(TABLE.features))).round(4)
        table = rows[["category", "date"]].join(pd.DataFrame(numbers, columns=TABLE.features))
        tables = [Path(directory, f"numbers.{suffix}") for suffix in ("csv", "jsonl")]
        table.to_csv(tables[0], index=False)
        table.to_json(tables[1], orient="records", lines=True)

        print(f"{'file':20}{'rows':>10}{'first run':>10}{'later run':>10}{'pandas':>10}")
        for path in (small, source, csv, lines, large, *tables):
            schema = TABLE if path in tables else NEWS
            counts = read_with_tempreg(path, schema)
            assert counts == read_with_pandas(path, schema)
            stored = read_dataset(path, schema).schema
            runs = (
                (read_with_tempreg, schema),
                (read_with_tempreg, stored),
                (read_with_pandas, schema),
            )
            times = (
                measure_seconds(partial(read, path, run_schema), repeat=5)
                for read, run_schema in runs
            )
            print(f"{path.name:20}{sum(counts):10,}" + "".join(f"{t:9.3f}s" for t in times))

        for path in (csv, large):
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                peak = fresh.apply(measure_streaming_memory, [path])
            print(f"streaming {path.stat().st_size >> 20} MB of CSV peaks at {peak} MB")

    one = rows[["headline"]][:1]
    request = measure_seconds(lambda: read_features(one, NEWS), repeat=5, number=500)
    print(f"read_features, one row: {1e6 * request:.0f} us")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
