"""Options are defined once, and reach type checkers, docstrings and the manual."""

import inspect
import re
import subprocess
import sys
from operator import attrgetter
from typing import get_args

import pytest

import tempreg
from tempreg.cli.commands import FUNCTION_NAMES
from tempreg.settings.commands import COMMAND_OPTIONS, list_options
from tests.project.generate import RENDERERS_BY_PATH, ROOT

SCRIPT = """\
import tempreg
tempreg.update("m", "a.csv", text=["a", "b"], label="y", time="t", size=6, labels=[0, 1], until=5)
tempreg.backtest("a.csv", text="a", size=[6, 12], coverage=3, want="earliness=3")
tempreg.update("m", "a.csv", lable="y")  # invalid
tempreg.update("m", "a.csv", min_acuracy=0.5)  # invalid
tempreg.update("m", "a.csv", period="fortnight")  # invalid
tempreg.deploy("m", learner="lda")  # invalid
tempreg.load("m").predict(["text"], min_earlyness=1)  # invalid
"""


@pytest.mark.parametrize("path", RENDERERS_BY_PATH)
def test_generated_files_are_current(path):
    text = (ROOT / path).read_text(encoding="utf-8")
    assert text == RENDERERS_BY_PATH[path](), "Run: python -m tests.project.generate"


@pytest.mark.parametrize("command", sorted(COMMAND_OPTIONS.keys() - {"demo"}))
def test_function_types_and_documents_every_parameter(command):
    function = attrgetter(FUNCTION_NAMES.get(command, command))(tempreg)
    parameters = dict(inspect.signature(function).parameters)
    (keywords,) = get_args(parameters.pop("options").annotation)
    names = {*parameters, *keywords.__annotations__} - {"self"}
    assert {option.name for option in list_options(COMMAND_OPTIONS[command])} <= names
    entries = re.findall(r"^(\w[\w, ]*) : ", function.__doc__, re.M)
    assert names <= set(", ".join(entries).split(", "))
    assert ">>> " in function.__doc__


def test_mypy_reports_invalid_options_in_user_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    # Reading the types of torch and MLflow would take a minute, and no option depends on them.
    mypy_flags = ["--config-file=", "--no-site-packages", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *mypy_flags, f"--cache-dir={tmp_path}", script]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    expected_lines = {
        n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# invalid")
    }
    assert set(map(int, re.findall(r"script.py:(\d+): error", report))) == expected_lines, report
