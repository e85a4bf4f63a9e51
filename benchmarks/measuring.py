"""What the benchmarks of whole commands share."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
sys.path.append(str(ROOT))  # For the tests' servers.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_LOGGING_LEVEL="ERROR",
    PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}",
)


@contextlib.contextmanager
def use_empty_directory():
    """Work in a new folder, which also holds the store and the feature cache."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ.update(
            MLFLOW_TRACKING_URI=f"sqlite:///{directory}/mlflow.db", TEMPREG_CACHE=directory
        )
        yield Path(directory)


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def run_command(*command, codes=(0,)):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode not in codes:
        raise RuntimeError(f"{command}: {done.stderr[-2000:]}")
    return done.stdout
