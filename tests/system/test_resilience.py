"""Kills, races, outages and garbage collection, on SQLite and on a server with PostgreSQL."""

import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import redirect_stderr
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.cli import main
from tempreg.registry.mlflow import versions
from tests.lifecycle.support import (
    FEATURES,
    NUMERIC,
    NUMERIC_FLAGS,
    generate_stream,
    get_alias_version,
    get_weight_digests,
    list_versions,
)
from tests.system.servers import BIN, ENVIRONMENT

pytestmark = pytest.mark.system

# Days as whole numbers, so that a long history needs no clock.
FRAME = generate_stream(200, row_count=30).assign(date=lambda rows: rows.index // 30)
OPTIONS = NUMERIC | {"period": "index", "size": 3, "coverage": 2}

# Children fork from a process that has done the imports, so that kills land in the work.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["tests.system.test_resilience", "tempreg.lifecycle.update", "torch"]
)


def _run_update_process(directory, uri, name, until, ready, largest_file):
    os.chdir(directory)
    os.environ["MLFLOW_TRACKING_URI"] = uri
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    ready.wait()
    flags = f"{NUMERIC_FLAGS} --period index --size 3 --coverage 2 --until {until}"
    with Path("stderr").open("w") as errors, redirect_stderr(errors):
        sys.exit(main(f"update {name} --data rows.parquet {flags}".split()))


def start_updates(name, *untils, largest_file=None):
    """Start the command in a process for each of `untils`, all at the same moment."""
    FRAME.to_parquet("rows.parquet")
    ready = PROCESSES.Barrier(len(untils) + 1)
    where = (Path.cwd(), os.environ["MLFLOW_TRACKING_URI"])
    children = [
        PROCESSES.Process(target=_run_update_process, args=(*where, name, u, ready, largest_file))
        for u in untils
    ]
    for child in children:
        child.start()
    ready.wait(600)
    return children


def exit_codes(children):
    for child in children:
        child.join()
    return [child.exitcode for child in children]


def run_update(name, until):
    result = tempreg.update(name, FRAME, until=until, **OPTIONS)
    assert result.ok
    return result


def list_head_digests(name):
    """The weights of each period's head, of which there must be exactly one."""
    tags = [version.tags for version in list_versions(f"{name}_heads")]
    assert set(Counter(tag["period_end"] for tag in tags).values()) == {1}
    return {tag["period_end"]: tag["weights_digest"] for tag in tags}


@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.slow)])
def test_a_rerun_after_sigkill_gives_the_undisturbed_heads(store, kills):
    name = f"killed{kills}"
    rng = random.Random(0)
    landed = 0
    until = 2
    span = 2.0  # The first run may also be creating the database.
    while landed < kills:
        until += 1
        (child,) = start_updates(name, until)
        time.sleep(rng.uniform(0, span))
        child.kill()
        landed += exit_codes([child]) == [-signal.SIGKILL]
        if until > 3:
            assert (
                len(
                    mlflow.pyfunc.load_model(f"models:/{name}@champion").predict(
                        FRAME[FEATURES][:3]
                    )
                )
                == 3
            )
        began = time.monotonic()
        if run_update(name, until).trained:
            span = min(span, time.monotonic() - began)
        assert tempreg.load(name).manifest.until == str(until)
    tempreg.update(f"calm{kills}", FRAME, until=until, since=1, **OPTIONS)
    assert list_head_digests(name) == list_head_digests(f"calm{kills}")
    assert get_weight_digests(name) == get_weight_digests(f"calm{kills}")
    assert tempreg.verify(name).faults == ()


def test_four_updates_at_once_agree(store):
    for until in (3, 4):
        assert exit_codes(start_updates("raced", *[until] * 4)) == [0] * 4
    assert sorted(list_head_digests("raced")) == list("1234")
    assert [version.tags["until"] for version in list_versions("raced")] == ["3", "4"]
    assert get_alias_version(name="raced") == int(list_versions("raced")[-1].version)
    events = Counter(event.event for event in tempreg.status("raced").history)
    assert events == {"seal": 2, "deploy": 2, "promote": 2}
    assert tempreg.verify("raced").faults == ()


def test_a_full_disk_is_a_clear_error_and_loses_nothing(store):
    run_update("cramped", 3)
    assert exit_codes(start_updates("cramped", 4, largest_file=2000)) == [1]
    assert "Nothing registered was lost" in Path("stderr").read_text()
    assert tempreg.load("cramped").manifest.until == "3"
    assert run_update("cramped", 4).trained == ("4",)
    assert tempreg.verify("cramped").faults == ()


@pytest.mark.parametrize("fault", ["down", "hung", "full"])
def test_a_server_that_fails_midway_is_a_clear_error(server, tmp_path, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    if fault == "hung":
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")
    run_update(fault, 3)
    add = versions.VersionStore._register_version

    def limit_files(size):
        listing = subprocess.check_output(["pgrep", "-g", str(server.process.pid)], text=True)
        for pid in listing.split():
            resource.prlimit(int(pid), resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    fail, recover = {
        "down": (server.stop, server.start),
        "hung": (lambda: server.signal(signal.SIGSTOP), lambda: server.signal(signal.SIGCONT)),
        "full": (lambda: limit_files(100), lambda: limit_files(resource.RLIM_INFINITY)),
    }[fault]

    def add_then_fail(self, *arguments):
        version = add(self, *arguments)
        if self.name.endswith("_heads"):
            fail()
        return version

    try:
        with monkeypatch.context() as patch:
            patch.setattr(versions.VersionStore, "_register_version", add_then_fail)
            with pytest.raises(tempreg.TempregError, match=f"registry at {server.url}"):
                run_update(fault, 4)
    finally:
        recover()
    assert tempreg.load(fault).manifest.until == "3"
    assert run_update(fault, 4).trained == ()
    assert tempreg.verify(fault).faults == ()


def test_json_is_all_that_stdout_gets(store, capfd):
    FRAME.to_parquet("rows.parquet")
    line = f"update quiet --data rows.parquet {NUMERIC_FLAGS} --period index --size 2 --until 1"
    assert main([*line.split(), "--json"]) == 0
    out, err = capfd.readouterr()
    assert (json.loads(out)["trained"], err) == (["0", "1"], "")


def test_gc_after_deleting_the_runs_breaks_nothing(store):
    run_update("swept", 3)
    client = MlflowClient()
    for run in client.search_runs([client.get_experiment_by_name("tempreg-swept").experiment_id]):
        client.delete_run(run.info.run_id)
    database = store.database if store else os.environ["MLFLOW_TRACKING_URI"]
    gc = [BIN / "mlflow", "gc", "--backend-store-uri", database]
    assert "permanently deleted" in subprocess.check_output(
        gc, env=os.environ | ENVIRONMENT, text=True
    )
    assert len(mlflow.pyfunc.load_model("models:/swept@champion").predict(FRAME[FEATURES][:3])) == 3
    assert run_update("swept", 4).trained == ("4",)
    assert tempreg.verify("swept", retrain=True).faults == ()


def test_every_operation_pages_and_deletes_on_either_store(store, monkeypatch):
    monkeypatch.setattr(versions, "PAGE_SIZE", 2)
    for until in (3, 4, 5):
        tempreg.update("paged", FRAME, until=until, id="key", **OPTIONS)
    assert [row.head for row in tempreg.status("paged").periods] == [None, 1, 2, 3, 4, 5]
    assert tempreg.revoke("paged", 1, reason="spam").heads == (1, 2)
    assert tempreg.forget("paged", FRAME.key[FRAME.date == 5][:1], confirm=True).ok
    if store:  # A server may hide models that share the files.
        held = tempreg.prune("paged", 1)
        assert (held.ok, held.unconfirmed, held.doomed.deployments) == (False, (1, 2), ())
    assert tempreg.prune("paged", 1, confirm=bool(store)).doomed.deployments == (1, 2)
    assert tempreg.verify("paged").faults == ()
    artifacts = store.log.with_name("artifacts") if store else Path("mlruns")
    experiment = MlflowClient().get_experiment_by_name("tempreg-paged").experiment_id
    assert len(list((artifacts / experiment).rglob("manifest.json"))) == 1 + 3


def test_a_server_that_is_named_only_as_the_registry_can_be_read(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", server.url)
        run_update("apart", 3)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", server.url)
    assert tempreg.load("apart").manifest.until == "3"
    assert not Path("mlflow.db").exists()
