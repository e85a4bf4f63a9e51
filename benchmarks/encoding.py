"""Time the encoder beside sentence-transformers: its default, in bfloat16, and on ONNX Runtime.

Each contender runs in a fresh process, so that its start-up is measured too.
"""

import argparse
import cProfile
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REFERENCE = "sentence-transformers"
TUNED_BATCH_SIZES = (32, 128)


def load_tempreg(job, **options):
    from tempreg.data.features import Features
    from tempreg.encoders import Encoder
    from tempreg.settings.encoder import EncoderOptions
    from tempreg.settings.runtime import RuntimeOptions

    encoder = Encoder(EncoderOptions(**job["encoding"]), RuntimeOptions(device="cpu", **options))

    def encode(texts):
        none = np.empty((len(texts), 0))
        return encoder.encode(Features(none, none, True, np.array(texts, object))).numbers

    return [encode]


def load_peer(job, batch_sizes=TUNED_BATCH_SIZES, **options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(job["folder"], device="cpu", **options)
    return [lambda texts, size=size: model.encode(texts, batch_size=size) for size in batch_sizes]


CONTENDERS = {
    REFERENCE: lambda job: load_peer(job, batch_sizes=[32]),
    "the same, bfloat16": lambda job: load_peer(job, model_kwargs={"dtype": "bfloat16"}),
    "the same, ONNX": lambda job: load_peer(job, backend="onnx"),
    "tempreg": load_tempreg,
    "tempreg, float32": lambda job: load_tempreg(job, precision="full"),
}


def time_call(encode, texts):
    start = time.perf_counter()
    vectors = encode(texts)
    return time.perf_counter() - start, vectors


def run_contender(name, directory):
    job = json.loads((directory / "job.json").read_text())
    variants = CONTENDERS[name](job)
    variants[0](["a first text"])
    result = {"ready": time.time()}
    result["row"] = statistics.median(time_call(variants[0], [t])[0] for t in job["short"][:50])
    for text_length in ("short", "long"):
        runs = [time_call(encode, job[text_length]) for encode in variants]
        seconds, result[f"{text_length}_vectors"] = min(runs, key=lambda run: run[0])
        result[text_length] = len(job[text_length]) / seconds
    np.savez(directory / "result.npz", **result)


def prepare_contender(arguments, directory):
    import pandas as pd

    from tempreg.encoders import Encoder
    from tempreg.evaluation.tickets import generate_tickets
    from tempreg.settings.encoder import EncoderOptions
    from tempreg.settings.runtime import RuntimeOptions

    table = pd.read_parquet(arguments.data) if arguments.data else generate_tickets(50)
    # Distinct texts, so that encoding repeats once earns nothing.
    texts = list(table[arguments.text].drop_duplicates().sample(frac=1, random_state=0))
    encoder = Encoder(EncoderOptions.from_options(vars(arguments)), RuntimeOptions())
    encoder.save(model := directory / "model")
    long = [" ".join(texts[16 * n :][: 4 + n % 13]) for n in range(arguments.rows // 10)]
    job = {"encoding": encoder.options.model_dump(), "folder": str(model), "long": long}
    (directory / "job.json").write_text(json.dumps(job | {"short": texts[: arguments.rows]}))
    if arguments.onnx_python:
        export = f"S({str(model)!r}, backend='onnx').save_pretrained({str(model)!r} + '-onnx')"
        script = f"from sentence_transformers import SentenceTransformer as S; {export}"
        subprocess.run([arguments.onnx_python, "-c", script], check=True, capture_output=True)
        (directory / "model-onnx/onnx").rename(model / "onnx")


def least_cosine(result, reference):
    actual, expected = (
        np.vstack([r["short_vectors"], r["long_vectors"]]) for r in (result, reference)
    )
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    return ((actual * expected).sum(axis=1) / norms).min()


def share_of_products(directory):
    from tempreg.compute.linear import Linear
    from tempreg.encoders.native_backend import IntegerLinear

    job = json.loads((directory / "job.json").read_text())
    (encode,) = load_tempreg(job, threads=1)
    encode(job["short"][:1])
    with cProfile.Profile() as profile:
        seconds, _ = time_call(encode, job["short"])
    products = (Linear.__call__.__code__, IntegerLinear.__call__.__code__)
    return sum(entry.totaltime for entry in profile.getstats() if entry.code in products) / seconds


def compare_contenders(arguments, directory):
    import torch

    from tempreg.compute.device import get_half_dtype

    prepare_contender(arguments, directory)
    print(f"{'':24}{'short/s':>9}{'long/s':>9}{'one row':>10}{'start-up':>10}{'least cosine':>14}")
    results = {}
    for name in CONTENDERS:
        if "bfloat16" in name and not get_half_dtype(torch.device("cpu")):
            continue  # Emulated, it is many times slower than float32.
        if python := arguments.onnx_python if "ONNX" in name else sys.executable:
            start = time.time()
            command = [python, __file__, "--contend", name, str(directory)]
            subprocess.run(command, check=True, capture_output=True)
            result = results[name] = dict(np.load(directory / "result.npz"))
            print(
                f"{name:24}{result['short']:9.0f}{result['long']:9.0f}"
                f"{result['row'] * 1e3:7.1f} ms{result['ready'] - start:8.1f} s"
                f"{least_cosine(result, results[REFERENCE]):14.5f}"
            )
    print(
        f"Matrix products are {share_of_products(directory):.0%} of tempreg's time on short texts."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="a Parquet file; by default, generated tickets")
    parser.add_argument("--text", default="text")
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--encoder")
    parser.add_argument("--onnx-python", help="a Python that has sentence-transformers[onnx]")
    parser.add_argument("--contend", nargs=2, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.contend:
        run_contender(parsed.contend[0], Path(parsed.contend[1]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            compare_contenders(parsed, Path(temporary))
