"""The package as users get it, outside the checkout."""

import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tests.lifecycle.support import (
    generate_stream,
    get_alias_version,
    get_artifact_directory,
    list_versions,
    update_model,
)
from tests.system.servers import BIN, ENVIRONMENT

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
FIRST = "--data t.csv --text text --label team --time date --size 3 --until 2023-03"


def run_command(*command, **options):
    done = subprocess.run(
        command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_distribution(distribution_type):
    run_command(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        f"--{distribution_type}",
        "--outdir",
        "dist",
        ROOT,
    )
    return next(Path("dist").iterdir())


def borrowing_environment():
    """Make an environment that borrows this one's dependencies, and return its own packages."""
    run_command(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(pd.__file__).parents[1]))
    return packages.absolute()


def environment_with(source):
    packages = borrowing_environment()
    install = "-m pip install --no-deps --no-build-isolation --no-index --ignore-installed"
    run_command("env/bin/python", *install.split(), source)
    origins = run_command("env/bin/python", "-c", "import tempreg as a, _tempreg as b; print(a, b)")
    assert origins.count(str(packages)) == 2
    return Path("env/bin").absolute()


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_tickets(periods=4, rows_per_period=40).to_csv("t.csv", index=False)


@pytest.mark.parametrize(
    "distribution_type",
    [
        "wheel",
        *(
            pytest.param(distribution_type, marks=pytest.mark.slow)
            for distribution_type in ("sdist", "git")
        ),
    ],
)
def test_an_installed_package_runs_the_main_job(empty_folder, distribution_type):
    program = (
        environment_with(
            f"git+{ROOT.as_uri()}"
            if distribution_type == "git"
            else build_distribution(distribution_type)
        )
        / "tempreg"
    )
    assert "Promoted version 1" in run_command(program, "update", "t", *FIRST.split())
    run_command(program, *["predict", "t", "--data", "t.csv", "--output", "out.csv"])
    assert pd.read_csv("out.csv").eval("prediction == team").mean() > 0.6
    summary = run_command(program, *["update", "t", "--data", "t.csv", "--until", "2023-04"])
    assert "Trained 1 head" in summary

    (carried,) = get_artifact_directory("t", 2).glob("wheels/*.whl")
    names = zipfile.ZipFile(carried).namelist()
    assert {"tempreg/py.typed", "tempreg/__init__.pyi"} <= set(names)
    assert any(name.endswith(".html") for name in names)
    assert Path(next(Path("env").rglob("_tempreg-stubs")), "__init__.pyi").exists()


def test_the_install_step_of_build_docker_installs_the_models_own_wheel(registry):
    update_model(generate_stream(), size=3)
    run_command(
        BIN / "mlflow", "models", "generate-dockerfile", "-m", "models:/m@champion", "-d", "image"
    )
    dockerfile = Path("image/Dockerfile").read_text()
    copied, step = re.search(r"^COPY (\S+) /opt/ml/model\nRUN (.*)", dockerfile, re.M).groups()
    model = Path("image", copied).absolute()
    packages = borrowing_environment()
    programs = Path("env/bin").absolute()
    (programs / "pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (programs / "pip").chmod(0o755)

    # As in the image, the current folder is not the model's.
    path = f"{programs}{os.pathsep}{os.defpath}"
    run_command(
        "sh", "-c", f"PATH={shlex.quote(path)}; {step.replace('/opt/ml/model', str(model))}"
    )
    code = (
        f"import mlflow, tempreg; m = mlflow.pyfunc.load_model({str(model)!r});"
        "print(tempreg.__file__, m.predict(m.input_example).to_json())"
    )
    answer = tempreg.load("m").predict([[0, 0, 0]]).to_json()
    assert (
        run_command(programs / "python", "-c", code) == f"{packages}/tempreg/__init__.py {answer}\n"
    )


def mlflow_run(project, entry_point, parameters):
    flags = [word for pair in parameters.split() for word in ("-P", pair)]
    return run_command(
        BIN / "mlflow", "run", project, "-e", entry_point, "--env-manager", "local", *flags
    )


def test_mlflow_run_does_the_main_job_with_the_callers_paths(empty_folder):
    recipe = "text=text label=team time=date size=3"
    mlflow_run(ROOT, "update", f"name=t data=t*.csv {recipe} until=2023-03 filter_periods=false")
    mlflow_run(ROOT, "predict", "name=t data=t.csv output=out.csv details=true")
    assert "uncertified_vote_share" in pd.read_csv("out.csv")
    mlflow_run(ROOT.as_uri(), "update", "name=t data=t.csv until=2023-04")
    assert (len(list_versions("t_heads")), get_alias_version(name="t")) == (4, 2)

    import mlflow

    runs = mlflow.search_runs(experiment_names=["tempreg-t"], order_by=["start_time"])
    assert runs["tags.tempreg_command"].tolist() == ["update", "predict", "update"]
    assert runs["metrics.heads_registered"].tolist()[::2] == [3, 1]
