import json

import mlflow
import numpy as np
import pandas as pd
import pytest

from multi_source import multi_source
from tempreg.cli import main
from tempreg.errors import InputError
from tempreg.evaluation.trust import trust
from tests.discrepancy.populations import draw_rows

COLUMNS = [f"x{index}" for index in range(24)]
OPTIONS = {"features": COLUMNS, "label": "team"}
TEAMS = np.array(["billing", "login", "refund", "shipping"])
UNSAFE_NAME = "=1+1 $\\bad$ <b>\x1b[31m"

pytestmark = pytest.mark.usefixtures("registry")


def generate_rows(seed, count=500, shares=None, relabel=(0, 1, 2, 3), **columns):
    features, labels = draw_rows(np.random.default_rng(seed), count, shares=shares)
    frame = pd.DataFrame(features.numbers, columns=COLUMNS)
    return frame.assign(team=TEAMS[list(relabel)][labels], **columns)


@pytest.fixture
def vendors():
    frames = [generate_rows(seed, vendor=f"honest {seed}") for seed in range(1, 4)]
    frames += [generate_rows(4 + n, 50, vendor=f"user {n}") for n in range(5)]
    frames += [generate_rows(10, shares=[0.7, 0.1, 0.1, 0.1], vendor="specialist")]
    frames += [generate_rows(11, relabel=(0, 2, 2, 3), vendor=UNSAFE_NAME)]
    return pd.concat(frames, ignore_index=True)


def test_pairwise_filter_lists_explains_and_plots_rejected_sources(vendors, capsys, tmp_path):
    vendors.to_csv("rows.csv", index=False)
    command = "trust --data rows.csv --label team --source vendor --heatmap map.svg --features"
    assert main([*command.split(), ",".join(COLUMNS), "--compare", "joint", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    findings = {finding["source"]: finding for finding in result["sources"]}
    assert {name for name in findings if not findings[name]["trusted"]} == {
        UNSAFE_NAME,
        "specialist",
    }
    assert findings["user 0"]["pooled"]
    assert findings["specialist"]["mix_only"]
    assert findings["specialist"]["labels"][0]["label"] == "billing"

    assert not findings[UNSAFE_NAME]["mix_only"]
    assert {gap["label"] for gap in findings[UNSAFE_NAME]["labels"]} == {"login", "refund"}
    example = findings[UNSAFE_NAME]["examples"][0]
    assert (example["label"], example["expected"]) == ("refund", "login")
    cited = vendors.iloc[int(example["row"].removeprefix("rows.csv line ")) - 2]
    assert (cited["vendor"], cited["team"]) == (UNSAFE_NAME, "refund")

    table = pd.read_csv("trust.csv")
    assert table.columns[:4].tolist() == ["source", "rows", "score", "trusted"]
    assert table.iloc[0, [0, 1, 3]].tolist() == [f"'{UNSAFE_NAME}", 500, False]
    assert "=1+1 $\\bad$ &lt;b&gt;?[31m" in (tmp_path / "map.svg").read_text()
    artifacts = mlflow.MlflowClient().list_artifacts(result["run_id"])
    assert {artifact.path for artifact in artifacts} == {"trust.csv", "map.svg"}


def test_reference_outweighs_malicious_majority():
    shifted = [generate_rows(seed, relabel=(1, 2, 3, 0), vendor=f"bad {seed}") for seed in range(3)]
    small = [generate_rows(5 + n, 60, vendor=UNSAFE_NAME + "!" * n) for n in range(4)]
    result = trust(
        pd.concat(shifted + small), reference=generate_rows(4), source="vendor", **OPTIONS
    )
    assert result.rejected == ["bad 0", "bad 1", "bad 2"]
    assert "from the reference" in str(result)
    assert ["(4", "small", "sources)", "240"] in [
        line.split()[:4] for line in str(result).split("\n")
    ]
    assert "weight 1.00" in str(result)


def test_periods_are_evaluated_without_pooling_when_source_is_absent():
    months = [generate_rows(month, 80, date=f"2024-0{month}-15") for month in range(1, 6)]
    months[3] = generate_rows(4, 80, relabel=(1, 2, 3, 0), date="2024-04-15")
    result = trust(pd.concat(months), time="date", since="2024-02", **OPTIONS)
    assert [finding.source for finding in result.sources] == [f"2024-0{m}" for m in range(2, 6)]
    assert result.rejected == ["2024-04"]
    assert "The periods are too small to judge well" in str(result)


def test_summary_starts_with_missing_majority_warning():
    frames = [generate_rows(n, relabel=np.roll(range(4), n), vendor=f"v{n}") for n in range(4)]
    result = trust(pd.concat(frames), source="vendor", source_filter="pairwise", **OPTIONS)
    assert str(result).startswith(
        "The source filter left out most of the rows: 2,000 of 2,000. There is no trusted majority"
    )


def test_default_filter_keeps_specialist_and_cites_swapped_rows(vendors, monkeypatch):
    monkeypatch.setattr("tempreg.evaluation.trust.MAX_LABELLED_SOURCES", 4)
    vendors.to_csv("rows.csv", index=False)
    result = trust("rows.csv", source="vendor", heatmap="map.svg", **OPTIONS)
    (rejected,) = (finding for finding in result.sources if not finding.trusted)
    assert rejected.source == UNSAFE_NAME
    assert "of its rows that look like 'login' as 'refund'" in rejected.reason
    assert not any(finding.pooled for finding in result.sources)
    for example in rejected.examples:
        cited = vendors.iloc[int(example.row.removeprefix("rows.csv line ")) - 2]
        assert (cited["vendor"], cited["team"], example.expected) == (
            UNSAFE_NAME,
            "refund",
            "login",
        )
    assert len(rejected.examples) == 3
    assert "3 kept, then 1 rejected (the largest, of 10 in all)" in result.heatmap.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None}, "--source, or judge periods with --time"),
        ({"since": "2024-01"}, "need the column of times"),
        ({"time": "date", "since": "2025-01"}, "No rows lie in"),
        ({"output": "rows.csv"}, "among the inputs"),
        ({"output": "trust.docx"}, "Cannot write"),
        ({"heatmap": "map.gif"}, "Cannot write"),
    ],
)
def test_invalid_options_raise_before_writing(options, message, tmp_path):
    generate_rows(0, 20, vendor="a", date="2024-01-01").to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match=message):
        trust("rows.csv", **OPTIONS | {"source": "vendor"} | options)
    assert {file.name for file in tmp_path.iterdir()} == {"mlflow.db", "rows.csv"}


def test_experiment_ranks_methods_and_logs_curves():
    generate_rows(0, 2500, date="2024-01-01").to_parquet("pool.parquet")
    experiment = {"sources": 5, "rows": 200, "row_counts": 200, "percents": 80, "seeds": 1}
    experiment |= {"learner": "lda"}
    assert (
        multi_source(
            data=["pool.parquet"], corruptions="shifted", test_rows=500, **experiment, **OPTIONS
        )
        == 0
    )
    minority, majority = pd.read_csv("multi_source/errors.csv").to_dict("records")
    assert minority["filtered"] == minority["oracle"] < minority["merge"]
    assert majority["weighted"] == majority["oracle"] < 0.1 < majority["filtered"]
    (curve,) = mlflow.search_runs(
        search_all_experiments=True,
        filter_string="run_name = 'shifted by percent'",
        output_format="list",
    )
    history = mlflow.MlflowClient().get_metric_history(curve.info.run_id, "error_filtered")
    assert [(m.step, m.value) for m in history] == [
        (40, minority["filtered"]),
        (80, majority["filtered"]),
    ]


def test_verdict_column_and_summary_separate_unknown_from_trusted(vendors):
    result = trust(
        pd.concat([vendors, generate_rows(20, 2, vendor="tiny")]), source="vendor", **OPTIONS
    )
    table = pd.read_csv("trust.csv", index_col="source")
    assert table.columns[-1] == "verdict"
    assert table.verdict[["honest 1", f"'{UNSAFE_NAME}", "tiny"]].tolist() == [
        "trusted",
        "rejected",
        "unknown",
    ]
    assert table.trusted.equals(table.verdict != "rejected")
    assert table.reason["tiny"] == "too few rows can be checked"
    assert result.unknown == ["tiny"]
    assert "Trusted 9 of 11 sources; 1 rejected, 1 unknown." in str(result)


def test_database_url_is_a_destination_and_not_a_directory(vendors, tmp_path):
    result = trust(vendors, source="vendor", output="sqlite:///out.db?table=verdicts", **OPTIONS)
    table = pd.read_sql("verdicts", "sqlite:///out.db")
    assert table.source[table.verdict == "rejected"].tolist() == [UNSAFE_NAME]
    assert result.heatmap.read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.glob("sqlite*"))
