"""Each way of predicting beside `tempreg.load`; then `tempreg serve` beside MLflow's server.

With --overload: the latency of one-row requests, and the server's memory, under expensive requests.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
from measuring import measure_seconds, use_empty_directory

import tempreg
from tempreg.data.conversion import read_features
from tempreg.encoders import Encoder
from tempreg.settings.runtime import RuntimeOptions
from tests.system import overload
from tests.system.servers import Server

HEADERS = {"Content-Type": "application/json"}


def compare_calls(calls, inputs):
    """Print each call's median time, and its ratio to the first."""
    times = {name: [] for name in calls}
    for rows in inputs:
        for name, call in calls.items():
            times[name].append(measure_seconds(call, rows))
    medians = [statistics.median(taken) for taken in times.values()]
    for name, median in zip(calls, medians, strict=True):
        print(f"  {name:28}{median * 1e3:8.2f} ms{median / medians[0]:6.2f}x")


def measure_one_text(texts):
    predictor = tempreg.load("m")
    model = mlflow.pyfunc.load_model("models:/m@champion")
    recipe = predictor.manifest.pinned.recipe
    frames = [pd.DataFrame({"text": [t]}) for t in texts]
    encoder = Encoder(recipe, RuntimeOptions())
    features = {id(frame): read_features(frame, recipe) for frame in frames}

    def only_encode(frame, params=None):
        return encoder.encode(features[id(frame)])

    bare = mlflow.pyfunc.PyFuncModel(model.metadata, SimpleNamespace(predict=only_encode))
    calls = {
        "the encoder alone": only_encode,
        "tempreg.load": predictor.predict,
        "a pyfunc that only encodes": bare.predict,
        "our pyfunc": model.predict,
    }
    print("One text")
    compare_calls(calls, frames)


def measure_numeric_tables(columns=20):
    rng = np.random.default_rng(0)
    names = [f"x{index}" for index in range(columns)]
    table = pd.DataFrame(rng.normal(size=(100_000, columns)), columns=names)
    table[names[::4]] = (table[names[::4]] * 10).astype(np.int64)
    rows = table[:2400].assign(y=lambda rows: rows.x1 + rows.x2 > 0, t=np.arange(2400) % 12)
    tempreg.update("n", rows, features=names, label="y", time="t", period="index", until=11)
    model = mlflow.pyfunc.load_model("models:/n@champion")
    for count in (1, 1000, 100_000):
        print(f"{count:,} rows of {columns} numbers")
        calls = {"tempreg.load": tempreg.load("n").predict, "our pyfunc": model.predict}
        compare_calls(calls, [table[:count]] * (5 if count > 1000 else 100))


def measure_throughput(server, texts, expected, clients, duration):
    """Print and return the requests a second. The clients are light, since they share the cores."""
    bodies = [json.dumps({"dataframe_records": [{"text": text}]}).encode() for text in texts]

    def client(number, duration):
        times = []
        errors = 0
        end = time.monotonic() + duration
        connection = HTTPConnection(server.url.removeprefix("http://"), timeout=30)
        while (start := time.monotonic()) < end:
            row = (number + clients * len(times)) % len(texts)
            connection.request("POST", "/invocations", bodies[row], HEADERS)
            reply = json.load(connection.getresponse())
            times.append(time.monotonic() - start)
            errors += reply.get("predictions") != [expected[row]]
        connection.close()
        return times, errors

    with server, ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients), [1] * clients))
        times, errors = zip(*pool.map(client, range(clients), [duration] * clients), strict=True)
    times = np.concatenate(times) * 1e3
    print(
        f"  {server.log.name:22}{len(times) / duration:6.0f} requests/s, {sum(errors)} errors or "
        f"wrong answers; median {np.median(times):.0f} ms, 99% {np.percentile(times, 99):.0f} ms"
    )
    return len(times) / duration


def compare_servers(texts, clients, duration):
    expected = tempreg.load("m").predict(texts).to_dict("records")
    command = ["models", "serve", "-m", "models:/m@champion", "--env-manager", "local"]
    servers = [
        Server(*command, log="mlflow models serve"),
        Server("serve", "m", program="tempreg", log="tempreg serve"),
    ]
    print(f"{clients} clients for {duration} s, one text a request")
    peer_rate, tempreg_rate = (
        measure_throughput(server, texts, expected, clients, duration) for server in servers
    )
    print(f"  {tempreg_rate / peer_rate:.2f}x")


def measure_overload(round_count):
    """Print the worst one-row latency and the peak memory, for each of two models."""
    requests = overload.build_expensive_requests()
    for name in ("labels", "estimator"):
        overload.create_model(name)
        with Server("serve", name, program="tempreg", log=f"{name}.log") as server:
            result = overload.run_overload(server, requests, round_count)
        latencies = np.array(result.latencies) * 1e3
        print(
            f"{name}: {result.statuses[200]:,} of {len(latencies):,} one-row requests succeeded; "
            f"median {np.median(latencies):.0f} ms, worst {latencies.max():.0f} ms; "
            f"peak memory {result.peak_bytes / 1e6:,.0f} MB"
        )
        for request_name, outcomes in result.outcomes.items():
            for status, message in sorted(outcomes):
                print(f"  {request_name:22}{status} {message[:100]}")


def measure_ordinary_requests(client_count, duration):
    tickets = tempreg.generate_tickets(periods=12, rows_per_period=40)
    tempreg.update("m", tickets, text="text", label="team", time="date", until="2023-12")
    texts = tickets["text"].drop_duplicates().sample(300, random_state=0).tolist()
    measure_one_text(texts[:100])
    measure_numeric_tables()
    if duration:
        compare_servers(texts, client_count, duration)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=8, help="of HTTP load on each server")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument(
        "--overload", type=int, metavar="ROUNDS", help="send each expensive request this often"
    )
    arguments = parser.parse_args()
    with use_empty_directory():
        if arguments.overload:
            measure_overload(arguments.overload)
        else:
            measure_ordinary_requests(arguments.clients, arguments.seconds)
