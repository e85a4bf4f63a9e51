"""A first update of 24 HuffPost months, beside the script that a user would write.

Each contender is a fresh process in an empty folder, with the model already downloaded.
"""

import argparse
import sys
from pathlib import Path

from measuring import measure_seconds, run_command, use_empty_directory

LAYOUT = {"text": "headline", "label": "category", "time": "date"}
SIZE = 24
UNTIL = "2017-11"


def users_script(path):
    import mlflow
    import pandas as pd
    import torch
    from sentence_transformers import SentenceTransformer

    news = pd.read_parquet(path)
    news["month"] = pd.to_datetime(news["date"]).dt.to_period("M")
    classes = {name: index for index, name in enumerate(sorted(news["category"].unique()))}
    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    with mlflow.start_run():
        for month in pd.period_range(end=UNTIL, periods=SIZE, freq="M"):
            rows = news[news["month"] == month]
            X = torch.tensor(encoder.encode(rows["headline"].tolist()))
            y = torch.tensor(rows["category"].map(classes).to_numpy())
            head = torch.nn.Linear(X.shape[1], len(classes))
            optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3)
            for _ in range(50):
                for batch in torch.randperm(len(X)).split(256):
                    optimizer.zero_grad()
                    torch.nn.functional.cross_entropy(head(X[batch]), y[batch]).backward()
                    optimizer.step()
            # Given its requirements, which MLflow would take seconds a head to infer.
            mlflow.pytorch.log_model(
                head,
                name="head",
                registered_model_name="heads",
                pip_requirements=["torch"],
                serialization_format="pickle",
            )


def encoding_alone(path):
    from tempreg.data.dataset import read_dataset
    from tempreg.data.period import Period
    from tempreg.encoders import Encoder, encode_period
    from tempreg.settings.recipe import Recipe
    from tempreg.settings.runtime import RuntimeOptions

    dataset = read_dataset(path, Recipe(**LAYOUT))
    last = Period.parse(UNTIL, "month")
    encoder = Encoder(dataset.schema, RuntimeOptions())
    for period in (last - SIZE + 1).through(last):
        encode_period(dataset[period], encoder)


def run_tempreg(path):
    import pandas as pd

    schema = [f"--{name}={column}" for name, column in LAYOUT.items()]
    news = pd.read_parquet(path)
    news[news["date"].astype(str).str.startswith("2017-12")].to_csv("december.csv", index=False)
    lines = {
        "first update": ["update", "--data", path, *schema, "--size", SIZE, "--until", UNTIL],
        "predict December": ["predict", "--data", "december.csv", "--output", "out.csv"],
        "next update": ["update", "--data", "december.csv", "--until", "2017-12"],
        "the same again": ["update", "--data", "december.csv", "--until", "2017-12"],
    }
    times = {
        name: measure_seconds(run_command, "tempreg", verb, "news", *rest)
        for name, (verb, *rest) in lines.items()
    }
    print(
        f"Accuracy on December: {pd.read_csv('out.csv').eval('prediction == category').mean():.2%}"
    )
    return times


PEERS = {"encoding": encoding_alone, "script": users_script}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="huffpost.parquet")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--contend", choices=PEERS, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    script = Path(__file__).resolve()
    if parsed.contend:
        sys.exit(PEERS[parsed.contend](parsed.data))
    with use_empty_directory():
        results = run_tempreg(parsed.data)
    for peer in parsed.peers:
        with use_empty_directory():
            results[peer] = measure_seconds(
                run_command, sys.executable, script, parsed.data, "--contend", peer
            )
    for name, taken in results.items():
        print(f"{name:18}{taken:7.1f} s{taken / results['first update']:7.2f}x")
