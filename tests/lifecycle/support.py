"""Generated streams, and helpers that inspect a registry."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from mlflow import MlflowClient

import tempreg
from tempreg.cli import main

FEATURES = ["x1", "x2", "x3"]
NUMERIC = {"features": FEATURES, "label": "kind", "time": "date", "learner": "lda"}
"""Uses lda, the fastest learner."""
NUMERIC_FLAGS = "--features x1,x2,x3 --label kind --time date --learner lda"
TEXT = {"text": "text", "label": "team", "time": "date"}
CLASS_NAMES = np.array(["ant", "bee", "cat"])


def format_month(number):
    """Return the name of month `number`, where 1 is 2023-01."""
    return str(pd.Period("2023-01") + number - 1)


def generate_stream(month_count=8, row_count=90, seed=0):
    """Return rows from three noisy clusters, spread over the days of each month from 2023-01."""
    frames = []
    for index in range(month_count):
        rng = np.random.default_rng([seed, index])
        codes = rng.integers(3, size=row_count)
        frame = pd.DataFrame((2.5 * np.eye(3)[codes] + rng.normal(size=(row_count, 3))).round(3))
        frames.append(
            frame.set_axis(FEATURES, axis=1).assign(
                kind=CLASS_NAMES[codes],
                date=[f"{format_month(index + 1)}-{1 + row % 28:02}" for row in range(row_count)],
                vendor=[f"v{row % 3}" for row in range(row_count)],
                key=[f"s{seed}-m{index + 1}-r{row}" for row in range(row_count)],
            )
        )
    return pd.concat(frames, ignore_index=True)


def mark_months(frame, *months):
    return frame.date.astype(str).str[:7].isin([format_month(number) for number in months])


def shift_labels(frame, mask):
    """Replace the label of each row in `mask` with the next one in `CLASS_NAMES`."""
    next_labels = dict(zip(CLASS_NAMES, np.roll(CLASS_NAMES, -1), strict=True))
    return frame.assign(kind=frame.kind.where(~mask, frame.kind.map(next_labels)))


def update_model(frame, until=6, name="m", **options):
    return tempreg.update(name, frame, until=format_month(until), **NUMERIC | {"size": 5} | options)


def run_cli(capsys, command_line):
    """Run a command in this process, and return its exit code, stdout and stderr."""
    code = main(command_line.split())
    return code, *capsys.readouterr()


def run_cli_json(capsys, command_line):
    code, out, _ = run_cli(capsys, f"{command_line} --json")
    return code, json.loads(out)


def list_versions(name):
    matches = MlflowClient().search_model_versions(f"name = '{name}'")
    return sorted(matches, key=lambda version: int(version.version))


def count_versions(name="m"):
    """Return the version counts of a model's deployments, heads, data and log."""
    return [len(list_versions(name + suffix)) for suffix in ("", "_heads", "_data", "_log")]


def get_alias_version(alias_name="champion", name="m"):
    return int(MlflowClient().get_model_version_by_alias(name, alias_name).version)


def get_artifact_directory(name, version):
    return Path(MlflowClient().get_model_version_download_uri(name, str(version)))


def get_weight_digests(name="m", version="champion"):
    """Return the digest of each head's weights, by period."""
    return {slot.period: slot.weights_digest for slot in tempreg.load(name, version).manifest.slots}


def encode_feature_vectors(frame):
    """Return each row's features as the bytes that a stored row set has."""
    return [vector.tobytes() for vector in frame[FEATURES].to_numpy(np.float32)]


def find_files_containing(*markers):
    """Search the current directory: the registry's database, its artifacts and any cache in it."""
    files = filter(Path.is_file, Path().rglob("*"))
    return [str(path) for path in files if any(map(path.read_bytes().__contains__, markers))]
