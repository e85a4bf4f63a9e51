"""The commands that evaluate a table log none of its text to MLflow."""

from pathlib import Path

import pytest

import tempreg
from tempreg.evaluation.tickets import generate_tickets
from tests.evaluation.backtest.streams import COLUMNS, generate_stream


def find_logged_files(directory, text):
    files = [
        directory / "mlflow.db",
        *(path for path in directory.glob("mlruns/**/*") if path.is_file()),
    ]
    assert len(files) > 1
    return [path.name for path in files if text.encode() in path.read_bytes()]


def test_trust_shows_examples_and_logs_none(registry):
    rows = generate_tickets(1, 480)
    rows = rows.assign(vendor=rows.index % 4, text="PRIVATE " + rows.text)
    teams = sorted(set(rows.team))
    shifted = rows.team.map(dict(zip(teams, teams[1:] + teams[:1], strict=True)))
    rows["team"] = rows.team.where(rows.vendor > 0, shifted)
    result = tempreg.trust(rows, text="text", label="team", source="vendor")
    assert "PRIVATE" in str(result)
    assert "PRIVATE" in Path("trust.csv").read_text()
    assert find_logged_files(registry, "PRIVATE") == []
    assert find_logged_files(registry, "a trusted source would reach") == ["trust.csv"]


@pytest.mark.parametrize(
    ("command", "report"), [("backtest", "report.html"), ("attack", "attack.json")]
)
def test_reports_count_rejected_rows_and_quote_none(command, report, registry):
    rows = generate_stream(4)
    rows.loc[5, "label"] = "PRIVATE"
    getattr(tempreg, command)(rows, **COLUMNS, size=2, labels=["a", "b", "c"])
    assert report in find_logged_files(registry, "1 with an undeclared label")
    assert find_logged_files(registry, "PRIVATE") == []
