"""Each command exists on the command line, in Python and in MLproject."""

import runpy
import shlex
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from mlflow.projects.utils import load_project

import tempreg
from tempreg.cli import build_app
from tempreg.cli.parsing import create_application
from tempreg.cli.process import run_application
from tests.lifecycle.support import generate_stream, get_alias_version, mark_months

ROOT = Path(__file__).parents[2]
COMMANDS = sorted(
    {name for name in build_app() if not name.startswith("-")} - {"demo", "check-device"}
)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help_function_and_entry_point(command, capsys):
    assert tempreg.cli.main([command, "--help"]) == 0
    assert "--json" in capsys.readouterr().out
    assert callable(getattr(tempreg, command))
    assert command in load_project(ROOT).get_entry_point(command).command


def test_every_public_name_resolves():
    assert all(getattr(tempreg, name) for name in tempreg.__all__)


def test_import_and_help_load_no_heavy_library():
    code = (
        "import sys, tempreg, tempreg.cli; tempreg.cli.main(['update', '--help']);"
        "tempreg.cli.main(['--help']); tempreg.certify;"
        "sys.exit(sorted({'torch', 'mlflow', 'pandas', 'pyarrow'} & set(sys.modules)) or None)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


def test_mlproject_entry_points_run_model_lifecycle(registry, monkeypatch):
    project = load_project(ROOT)
    frame = generate_stream()
    frame.to_csv("my rows.csv", index=False)
    generate_stream(3, row_count=5, seed=1).to_csv("late.csv", index=False)
    Path("ids.txt").write_text(frame.key[mark_months(frame, 4)].iloc[0])

    def run_entry(entry_point, **parameters):
        line = project.get_entry_point(entry_point).compute_command(
            {"name": "m", **parameters}, "tmp"
        )
        _, *arguments = shlex.split(line)
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.chdir(ROOT)
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(arguments[0], run_name="__main__")
        return exit_info.value.code

    columns = {"features": "x1,x2,x3", "label": "kind", "time": "date", "id": "key"}
    assert run_entry("train", data="my rows.csv", **columns, size=3, until="2023-05") == 0
    assert run_entry("deploy") == run_entry("promote", min_accuracy=0.5) == 0
    assert run_entry("update", data="my*.csv", until="2023-06", promote="false") == 0
    assert get_alias_version() == 1
    assert run_entry("amend", data="late.csv", periods="2023-03") == 0
    assert run_entry("rollback", reason="it's worse") == run_entry("rollback", release="true") == 0
    assert (
        run_entry("relabel", rename="ant=Ant farm") == run_entry("rebuild", learner="logistic") == 0
    )
    assert run_entry("forget", ids="ids.txt", yes="true") == 0
    assert run_entry("revoke", periods="2023-06", reason="spam") == 3
    assert run_entry("prune", keep=1) == run_entry("verify") == run_entry("status") == 0
    assert run_entry("predict", data="late.csv", output="out.csv") == 0
    assert "Ant farm" in (registry / "out.csv").read_text()


@pytest.mark.skipif(not find_spec("triton"), reason="only CUDA builds of torch bring Triton")
def test_exit_after_triton_import_prints_nothing():
    script = "import triton, tempreg.cli; tempreg.cli.main()"
    process = subprocess.run([sys.executable, "-c", script, "--version"], capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")


def test_sigterm_unwinds_command(monkeypatch):
    app = create_application("test", "")
    cleaned_up = []

    @app.default
    def send_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            cleaned_up.append(True)

    expected_handler = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(sys, "argv", ["test"])
    with pytest.raises(SystemExit, match="143"):
        run_application(app)
    assert cleaned_up
    assert signal.getsignal(signal.SIGTERM) == expected_handler
