"""The manual's scheduler script, through the real ``mlflow run``."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.lifecycle.support import generate_stream
from tests.system.servers import ENVIRONMENT

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]


def test_scheduler_script_tells_refusal_from_error(registry, monkeypatch):
    manual = (ROOT / "docs/routine.md").read_text()
    script = re.search(r'(?s)```python title="retrain.py"\n(.*?)```', manual)[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{registry}/mlflow.db")
    with closing(sqlite3.connect("rows.sqlite")) as database:
        generate_stream(2, row_count=30).to_sql("rows", database, index=False)
    Path("rows.sql").write_text("SELECT * FROM rows /* $$dummy123$$ */")
    parameters = "name=m features=x1,x2,x3 label=kind time=date learner=lda size=2 until=2023-02"

    def run_script(extra_parameters):
        command = [sys.executable, "-c", script, ROOT, *f"{parameters} {extra_parameters}".split()]
        return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)

    refusal = run_script("data=sqlite:///rows.sqlite query=@rows.sql min_accuracy=1")
    assert refusal.returncode == 3, refusal.stderr
    assert b"dummy123" not in Path("mlflow.db").read_bytes()
    invalid = run_script("data=sqlite:///rows.sqlite?table=rows promote=maybe")
    assert invalid.returncode == 2, invalid.stderr
