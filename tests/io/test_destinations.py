"""The checks on an output, and the replacement of a file."""

import os
import stat
from pathlib import Path

import pyarrow as pa
import pytest

from tempreg.errors import InputError
from tempreg.io.writers.destinations import OutputKind, resolve_destination
from tempreg.io.writers.table import open_table_writer
from tests.io.test_file_search import create_files, working_directory  # noqa: F401


@pytest.mark.parametrize(
    ("output", "data"),
    [
        ("d/k=1/a.csv", "d"),
        ("d/k=1/new.csv", "d"),
        ("d/k=1/new.csv", "d/k=*"),
        ("d/k=1/a.csv", "d/*/*.csv"),
        ("link/k=1/a.csv", ["d/k=1/a.csv"]),
        ("table/part.parquet", "table"),
        ("table/part.parquet", None),
        ("table/_delta_log/1.json", "table"),
        ("table/", "table"),
        ("table", "."),
        ("sqlite:///./a.db?table=T", "sqlite:///a.db?table=t"),
        (Path("s3://lake/a.csv"), None),
        ("d/k=1/a.csv/b.csv", None),
    ],
)
def test_unsafe_output_is_refused(output, data):
    create_files("d/k=1/a.csv", "table/part.parquet", "table/_delta_log/0.json")
    Path("link").symlink_to("d")
    with pytest.raises(InputError, match=r"among the inputs|Cannot write"):
        resolve_destination(output, inputs=[data])


def test_resolving_creates_nothing():
    create_files("a.csv")
    resolve_destination("b.csv", inputs=["*.csv"])
    report = resolve_destination("new/reports", OutputKind.DIRECTORY).join("a.html")
    assert report.with_suffix(".png").location == Path("new/reports/a.png")
    with pytest.raises(InputError, match="Cannot write a directory"):
        resolve_destination("sqlite:///a.db?table=t", OutputKind.DIRECTORY)
    with pytest.raises(InputError, match="among the inputs"):
        resolve_destination(".", OutputKind.DIRECTORY, inputs=["a.csv"]).join("a.csv")
    assert list(Path().iterdir()) == [Path("a.csv")]


@pytest.mark.parametrize("can_link", [True, False])
@pytest.mark.parametrize("mode", [0o600, 0o664, None])
def test_replaced_file_keeps_its_mode(mode, can_link, monkeypatch):
    create_files("out.csv")
    output = Path("out.csv")
    expected = mode or stat.S_IMODE(output.stat().st_mode)
    output.chmod(mode) if mode else output.unlink()
    if not can_link:
        monkeypatch.setattr(os, "link", lambda *_, **__: Path("missing").stat())
    with open_table_writer(output) as write:
        write(pa.table({"a": [2]}))
        assert set(Path().iterdir()) <= {output}  # A signal could leave no rows behind.
    assert stat.S_IMODE(output.stat().st_mode) == expected
    assert [path.read_text() for path in Path().iterdir()] == ['"a"\n2\n']
