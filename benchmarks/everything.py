"""Time each feature through each interface, on each shape of input, small and ten times larger.

Python is timed with its imports done. The command line and ``mlflow run`` only add their start-up,
so by default they are timed on the first shape, at the small size.
"""

import argparse
import sys
import time

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import requests
from measuring import ROOT, measure_seconds, run_command, use_empty_directory
from shapes import SHAPES

import tempreg
from tests.system.servers import Server


def list_commands(shape):
    """Write a shape's files, and return a model's life as (title, command, options)."""
    *_, before, last = shape.periods
    rows = shape.rows
    size = len(shape.periods) - 2
    late = rows.tail(20).assign(id=lambda frame: frame["id"] + len(rows))
    rows.to_parquet("rows.parquet")
    late.to_parquet("late.parquet")
    late[["id"]].to_csv("ids.csv", index=False)
    np.save(
        "votes.npy", np.random.default_rng(0).integers(5, size=(len(rows), size), dtype=np.int8)
    )
    data = {"data": "rows.parquet", "label": "label", "time": "date"} | shape.options
    sources = {name: value for name, value in data.items() if name != "learner"}
    model = {"name": "m"}
    forced = model | {"force": True, "reason": "timing"}
    steps = [
        ("first update", "update", model | data | {"id": "id", "size": size, "until": before}),
        ("next update", "update", forced | {"data": "rows.parquet", "until": last}),
        ("predict", "predict", model | {"data": "rows.parquet", "output": "out.parquet"}),
        ("status", "status", model),
        ("verify", "verify", model),
        ("publish", "publish", model | {"as": "copy"}),
        ("rollback", "rollback", model),
        ("amend", "amend", forced | {"data": "late.parquet", "periods": last}),
        ("forget", "forget", forced | {"ids": "ids.csv", "yes": True}),
        ("relabel", "relabel", forced | {"rename": f"{rows['label'].iloc[0]}=renamed"}),
        ("rebuild", "rebuild", forced | {"min_rows": 3}),
        ("revoke", "revoke", model | {"periods": shape.periods[0], "reason": "timing"}),
        ("prune", "prune", model | {"keep": 1}),
        ("backtest", "backtest", data | {"size": [3, 6], "until": last, "output": "report"}),
        ("trust", "trust", sources | {"source": "vendor", "output": "trust.csv"}),
        ("attack", "attack", data | {"size": 6, "earliness": 1, "attack": "flip"}),
        ("certify", "certify", {"votes": "votes.npy", "output": "certified.parquet"}),
    ]
    # A detector has no labels to rename.
    return [step for step in steps if step[1] != "relabel" or "positive" not in shape.options]


def format_argument(value):
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def time_python_api(command, options):
    spelled = {"yes": "confirm", "rename": "renames", "as": "as_name"}
    function = getattr(tempreg, "certify_file" if command == "certify" else command)
    first, *rest = options.items()
    function(first[1], **{spelled.get(name, name): value for name, value in rest})


def time_cli(command, options):
    words = [
        v if k in ("name", "votes") else f"--{k}={format_argument(v)}" for k, v in options.items()
    ]
    run_command("tempreg", command, *words)


def through_mlflow_run(command, options):
    parameters = [f"-P{name}={format_argument(value)}" for name, value in options.items()]
    run_command("mlflow", "run", ROOT, "-e", command, "--env-manager", "local", *parameters)


def time_server(shape):
    """Time a tenth of the rows through the pyfunc, and as one HTTP request."""
    model = mlflow.pyfunc.load_model("models:/m@champion")
    rows = shape.rows[model.metadata.get_input_schema().input_names()][::10]
    body = f'{{"dataframe_split": {rows.to_json(orient="split", index=False)}}}'

    def post():
        headers = {"Content-Type": "application/json"}
        requests.post(f"{server.url}/invocations", body, headers=headers).raise_for_status()

    limits = [f"--max-request-rows={len(rows)}", f"--max-request-bytes={len(body)}"]
    with Server("serve", "m", *limits, log="log", program="tempreg") as server:
        return {
            "pyfunc, a tenth": measure_seconds(model.predict, rows),
            "HTTP, a tenth": measure_seconds(post),
        }


INTERFACES = {"python": time_python_api, "cli": time_cli, "mlflow": through_mlflow_run}


def time_all_interfaces(shape, interface, *, serve):
    with use_empty_directory():
        mlflow.MlflowClient().search_experiments()  # Creating the database is timed elsewhere.
        call = INTERFACES[interface]
        times = {
            title: measure_seconds(call, command, options)
            for title, command, options in list_commands(shape)
        }
        return times | (time_server(shape) if serve else {})


def ten_million_rows():
    """Return the time and the peak memory of `predict` on the command line."""
    shape = SHAPES["2 classes"](1)
    with use_empty_directory():
        time_python_api(*list_commands(shape)[0][1:])
        block = pa.Table.from_pandas(pd.concat([shape.rows] * 15)[:1_000_000], preserve_index=False)
        with pq.ParquetWriter("big.parquet", block.schema) as writer:
            for _ in range(10):
                writer.write_table(block)
        line = ["tempreg", "predict", "m", "--data", "big.parquet", "--output", "out.parquet"]
        # A child's peak starts at its parent's, so a small process stands between.
        script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=2);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        start = time.perf_counter()
        kilobytes = int(run_command(sys.executable, "-c", script, *line))
        taken = time.perf_counter() - start
        assert pq.read_metadata("out.parquet").num_rows == 10_000_000
        return taken, kilobytes * 1024 / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--interfaces", nargs="*", choices=["cli", "mlflow"], default=["cli", "mlflow"]
    )
    parser.add_argument("--no-serve", action="store_true")
    parser.add_argument("--no-memory", action="store_true")
    parsed = parser.parse_args()

    time_all_interfaces(
        SHAPES["text and columns"](1), "python", serve=False
    )  # Pays for the imports.
    for index, name in enumerate(parsed.shapes):
        small = SHAPES[name](1)
        large = SHAPES[name](10)
        columns = {
            f"{len(shape.rows):,} rows": time_all_interfaces(
                shape, "python", serve=not parsed.no_serve
            )
            for shape in (small, large)
        }
        results = pd.DataFrame(columns)
        results["ratio"] = results.iloc[:, 1] / results.iloc[:, 0]
        for other in [] if index else parsed.interfaces:
            results[other] = pd.Series(time_all_interfaces(small, other, serve=False))
        print(
            f"\n{name}, in seconds\n{results.to_string(float_format='%.2f', na_rep='')}", flush=True
        )
    if not parsed.no_memory:
        print("\npredict, 10 million rows: {:.1f} s, {:.2f} GB".format(*ten_million_rows()))
