"""The Ray engine, on a real cluster of two workers that keeps to the loopback address."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial

import huggingface_hub.constants
import pytest

import tempreg
from tempreg.compute.parallel import map_parallel
from tempreg.data.dataset import read_dataset
from tempreg.encoders import Encoder, encode_period, pin
from tempreg.encoders.encoder import encode_periods
from tempreg.ensemble.fitting import fit_heads
from tempreg.errors import InputError
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

pytestmark = pytest.mark.slow

LOCAL = RuntimeOptions(device="cpu")
RAY = RuntimeOptions(device="cpu", engine="ray")


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata addresses where it is, whatever it is told.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        "HOME": str(home),
        "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Means "use loopback" on every system.
    }
    # A socket's path is limited to 107 bytes, which pytest's folders exceed.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as short:
        for name, value in environment.items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too early."
        resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}}
        started = ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=10**8,
            _temp_dir=short,
            **resources,
        )
        yield started.address_info["gcs_address"]
        ray.shutdown()


@pytest.fixture(scope="module")
def dataset():
    recipe = pin(Recipe(text="text", label="team", time="date", learner="logistic"))
    return read_dataset(generate_tickets(8, 80), recipe)


def test_heads_are_bit_identical_to_local_ones(dataset):
    def digests(runtime):
        periods = (dataset[period] for period in dataset.counts)
        encoded = encode_periods(periods, Encoder(dataset.schema, runtime))
        fits = fit_heads(([data] for data in encoded), dataset.schema, runtime)
        return [fit.head.digest for fit in fits]

    assert digests(RAY) == digests(LOCAL)


def test_a_worker_killed_midway_loses_nothing_and_each_loads_one_encoder(dataset, tmp_path):
    periods = [dataset[period] for period in dataset.counts]
    fatal = periods[3].period
    victim = tmp_path / "victim"

    def encode(encoder, data):
        encoded = encode_period(data, encoder)
        if data.period == fatal and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        loaded = vars(encoder._embedder).setdefault("loaded", time.monotonic())
        return os.getpid(), loaded, encoded.features.numbers.tobytes()

    function = partial(encode, Encoder(dataset.schema, RAY))
    workers, loads, results = zip(*map_parallel(function, periods, RAY), strict=True)
    local = encode_periods(periods, Encoder(dataset.schema, LOCAL))
    assert list(results) == [data.features.numbers.tobytes() for data in local]
    assert workers[3] != int(victim.read_text())
    assert len(set(loads)) == len(set(workers)) >= 2


def test_a_workers_error_reaches_the_caller_as_it_is():
    def refuse(_):
        raise InputError("Lower --batch-tokens.")

    with pytest.raises(InputError, match=r"^Lower --batch-tokens\.$"):
        list(map_parallel(refuse, [1], RAY))
    with pytest.raises(InputError, match="No node of the cluster has 3 cores"):
        list(map_parallel(abs, [1], RAY.replace(threads=3)))


def test_the_commands_join_the_cluster_and_agree_with_local_runs(cluster, registry, monkeypatch):
    def on_ray(command, address=cluster):
        arguments = [sys.executable, "-m", "tempreg", *command.split(), "--engine", "ray"]
        environment = os.environ | {"RAY_ADDRESS": address}
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr

    generate_tickets(5, 60).to_csv("t.csv", index=False)
    options = {"text": "text", "label": "team", "time": "date", "size": 3, "until": "2023-05"}
    typed = " ".join(f"--{name} {value}" for name, value in options.items())
    assert on_ray(f"update spread --data t.csv {typed}") == (0, "")
    assert on_ray("predict spread --data t.csv --output spread.csv") == (0, "")
    assert on_ray(f"backtest --data t.csv {typed} --output spread") == (0, "")
    code, message = on_ray("predict spread --data t.csv --output none.csv", "no-port")
    assert (code, "found no cluster" in message) == (2, True)

    monkeypatch.setenv("TEMPREG_CACHE", str(registry / "cache"))
    tempreg.update("local", data="t.csv", **options)
    tempreg.predict("local", "t.csv", "local.csv")
    tempreg.backtest("t.csv", "local", **options)
    heads = [tempreg.load(name).ensemble.slots for name in ("spread", "local")]
    assert [slot.head.digest for slot in heads[0]] == [slot.head.digest for slot in heads[1]]
    for name in ("{}.csv", "{}/results.csv"):
        spread_out, local = (registry / name.format(side) for side in ("spread", "local"))
        assert spread_out.read_text() == local.read_text()
