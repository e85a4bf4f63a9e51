"""Time reading from and predicting into each kind of place, beside pandas, at two sizes.

pandas only fetches the rows, or only writes the answers. S3 is played by moto on loopback.
"""

import argparse
import logging
import os
import timeit
from functools import partial

import boto3
import deltalake
import pandas as pd
import pyarrow as pa
from measuring import use_empty_directory
from pyarrow import parquet
from shapes import generate_table

import tempreg
from tempreg.data.dataset import read_dataset
from tests.system.servers import object_store, start_postgres


def measure_best_seconds(function, *arguments, **options):
    return min(timeit.repeat(partial(function, *arguments, **options), number=1, repeat=2))


def time_sources(rows, database, bucket):
    """Store the rows everywhere. Return each place, and how pandas would fetch it."""
    rows.to_feather("rows.arrow")
    rows.to_parquet("rows.parquet")
    bucket.upload_file("rows.parquet", "rows.parquet")
    parquet.write_to_dataset(pa.table(rows), "hive", ["vendor"])
    deltalake.write_deltalake("delta", rows)
    rows.to_json("rows.json", orient="records", date_format="iso")
    for url in (database, "sqlite:///rows.db"):
        rows.to_sql("rows", url, index=False, if_exists="replace")
    s3 = f"s3://{bucket.name}/rows.parquet"
    return {
        "Arrow": ("rows.arrow", partial(pd.read_feather, "rows.arrow")),
        "Hive partitions": ("hive", partial(pd.read_parquet, "hive")),
        "Delta": ("delta", lambda: deltalake.DeltaTable("delta").to_pandas()),
        "Parquet on S3": (s3, partial(pd.read_parquet, s3)),
        "a JSON list": ("rows.json", partial(pd.read_json, "rows.json")),
        "SQLite": (
            "sqlite:///rows.db?table=rows",
            partial(pd.read_sql, "rows", "sqlite:///rows.db"),
        ),
        "PostgreSQL": (f"{database}?table=rows", partial(pd.read_sql, "rows", database)),
    }


def time_outputs(answers, database, bucket):
    """Return each place, and how pandas would write the same table."""
    s3 = f"s3://{bucket.name}/out.parquet"
    sqlite = "sqlite:///out.db"
    to_sql = partial(answers.to_sql, "theirs", index=False, if_exists="replace")
    return {
        "Parquet": ("out.parquet", partial(answers.to_parquet, "theirs.parquet")),
        "CSV": ("out.csv", partial(answers.to_csv, "theirs.csv")),
        "JSON Lines": (
            "out.jsonl",
            partial(
                answers.to_json, "theirs.jsonl", orient="records", lines=True, date_format="iso"
            ),
        ),
        "a workbook": ("out.xlsx", partial(answers.to_excel, "theirs.xlsx", engine="xlsxwriter")),
        "Delta": (
            "out.delta",
            partial(deltalake.write_deltalake, "theirs", answers, mode="append"),
        ),
        "Parquet on S3": (s3, partial(answers.to_parquet, s3)),
        "SQLite": (f"{sqlite}?table=ours", partial(to_sql, con=sqlite)),
        "PostgreSQL": (f"{database}?table=ours", partial(to_sql, con=database)),
    }


def time_platforms(shape, database, bucket):
    with use_empty_directory():
        options = shape.options | {"label": "label", "time": "date", "learner": "lda"}
        tempreg.update("m", shape.rows, **options, until=shape.periods[-1])
        schema = tempreg.load("m").manifest.pinned.recipe
        times = {}
        for name, (location, peer) in time_sources(shape.rows, database, bucket).items():
            times[f"read {name}"] = (
                measure_best_seconds(read_dataset, location, schema),
                measure_best_seconds(peer),
            )
        tempreg.predict("m", "rows.parquet", "answers.parquet")
        answers = pd.read_parquet("answers.parquet")
        for name, (location, peer) in time_outputs(answers, database, bucket).items():
            times[f"predict to {name}"] = (
                measure_best_seconds(tempreg.predict, "m", "rows.parquet", location),
                measure_best_seconds(peer),
            )
    return pd.DataFrame(times, index=["tempreg", "pandas"]).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=700, help="in each month of the small input")
    small = parser.parse_args().rows
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with start_postgres() as url, object_store() as endpoint:
        settings = {"ENDPOINT_URL": endpoint, "ENDPOINT_URL_S3": endpoint, "REGION": "us-east-1"}
        settings |= {
            "ACCESS_KEY_ID": "x",
            "SECRET_ACCESS_KEY": "x",
            "EC2_METADATA_DISABLED": "true",
        }
        os.environ.update({f"AWS_{name}": value for name, value in settings.items()})
        store = boto3.resource("s3", "us-east-1", endpoint_url=endpoint).create_bucket(
            Bucket="rows"
        )
        shapes = [generate_table(rows, 8, 3) for rows in (small, 10 * small)]
        results = {
            f"{len(shape.rows):,} rows": time_platforms(shape, url, store) for shape in shapes
        }
    print(pd.concat(results, axis=1).to_string(float_format="%.2f"))
