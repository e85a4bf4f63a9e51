import json
import shlex
from html.parser import HTMLParser

import pandas as pd
import pytest
from mlflow import MlflowClient
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import average_precision_score

import tempreg
from tempreg.cli import main
from tempreg.encoders import Encoder
from tempreg.errors import InputError
from tempreg.evaluation.backtest.workflow import backtest
from tempreg.evaluation.tickets import generate_tickets
from tempreg.settings.evaluation import BacktestGrid
from tests.evaluation.backtest.streams import COLUMNS, generate_stream

pytestmark = pytest.mark.usefixtures("registry")

UNSAFE_LABELS = {
    "a": "<script>alert(1)</script>",
    "b": r"$\oops{$ {{ 7*7 }}",
    "c": '"><img src=x>\x1b[2J',
}


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_grid_is_written_reported_and_logged(tmp_path):
    frame = generate_stream(12)
    frame["label"] = frame.label.map(UNSAFE_LABELS)
    frame["served"] = frame.label.where(frame.index % 4 > 0, UNSAFE_LABELS["a"])
    options = COLUMNS | {"features": None, "features_except": "", "learner": "lda"}
    options["current_predictions"] = "served"
    result = backtest(frame, tmp_path / "out", coverage=[1, 2], size=[3, 5], **options)
    assert "--features-except served" in result.recommendation.command
    assert (result.start, result.until, result.rows) == ("6", "11", 720)
    assert result.biggest_class_accuracy == (frame.label[720:] == UNSAFE_LABELS["a"]).mean()

    results = pd.read_csv(tmp_path / "out/results.csv")
    assert list(results)[:6] == ["coverage", "size", "lag", "threat", "tau", "robust_fraction"]
    assert len(results) == 2 * 3 * (4 + 6)
    curve = results.query("coverage == 1 and size == 5 and threat == 'duration'").robust_fraction
    assert curve.tolist() == pytest.approx(result.settings[1].robust["duration"])
    assert curve.iloc[0] == pytest.approx(result.settings[1].accuracy)
    assert curve.iloc[2] > 0 == curve.iloc[3]

    page = ParsedPage(result.report)
    assert not page.tags & {"script", "img", "link"}
    assert all(link.startswith("#") for link in page.links)
    for text in [*UNSAFE_LABELS.values(), *result.decision, f"{result.pooled_accuracy:.1%}"]:
        assert text in page.text
    assert " ".join(str(result).split()).startswith(" ".join(result.decision))
    assert set(results.pooled_accuracy.round(9)) == {round(result.pooled.accuracy, 9)}
    assert results.current_accuracy[0] == pytest.approx((frame.served == frame.label)[720:].mean())

    client = MlflowClient()
    parent = client.get_run(result.run_id)
    query = f"tags.mlflow.parentRunId = '{result.run_id}'"
    children = {
        run.info.run_name: run for run in client.search_runs([parent.info.experiment_id], query)
    }
    assert len(children) == 4
    assert children["coverage 1, size 5, lag 0"].data.metrics["duration_2"] == pytest.approx(
        curve.iloc[2]
    )
    assert {file.path for file in client.list_artifacts(result.run_id)} == {
        "report.html",
        "results.csv",
    }


def test_recommended_command_deploys_selected_setting(tmp_path, capsys):
    data = tmp_path / "it's here.csv"
    generate_stream(14).rename(columns={"x": "x, in m"}).to_csv(data, index=False)
    options = "--features '\"x, in m\",y' --label label --time period --period index --no-balance"
    grid_options = (
        "--learner lda,logistic --size 3,7 --lag 0,1 --want earliness=4 --want duration=2 --json"
    )
    arguments = ["backtest", "--data", str(data), "--output", str(tmp_path)]
    assert main([*arguments, *shlex.split(f"{options} {grid_options}")]) == 0
    recommendation = json.loads(capsys.readouterr().out)["recommendation"]
    assert (recommendation["size"], recommendation["lag"], recommendation["threat"]) == (
        7,
        1,
        {"earliness": 4, "duration": 2},
    )

    assert main(shlex.split(recommendation["command"])[1:]) == 0
    deployment = MlflowClient().get_model_version_by_alias("my_model", "champion")
    assert (deployment.tags["period_start"], deployment.tags["period_end"]) == ("6", "12")


def test_deployed_detector_matches_backtest_metrics(tmp_path):
    frame = generate_stream(10, row_count=300).assign(vendor=lambda rows: rows.index % 7)
    frame["label"] = frame.label.map(UNSAFE_LABELS)
    frame.to_parquet(data := tmp_path / "rows.parquet")
    options = {
        "positive": UNSAFE_LABELS["c"],
        "source": "vendor",
        "group_counts": [1, 5],
        "learner": "lda",
    }
    result = backtest(data, tmp_path, size=3, start=8, baseline_span=1, **COLUMNS, **options)
    recommendation = result.recommendation
    assert (recommendation.source_groups, recommendation.threat) == (
        5,
        {"periods": 1, "sources": 1},
    )
    assert not ParsedPage(result.report).tags & {"script", "img", "link"}
    results = pd.read_csv(result.results).query("threat == 'sources'")
    assert results.tau.tolist() == list(range(6))
    assert results.certified_recall.iloc[0] == pytest.approx(result.settings[1].recall)

    assert main([*shlex.split(recommendation.command)[1:-1], "8"]) == 0
    last_period = frame.query("period == 9").reset_index()
    served = tempreg.load("my_model").predict(last_period)
    is_positive = last_period.label == UNSAFE_LABELS["c"]
    is_flagged = served.prediction == UNSAFE_LABELS["c"]
    is_certified = is_flagged & (served.certified_sources >= 1) & (served.certified_periods >= 1)
    assert recommendation.pr_auc == pytest.approx(
        average_precision_score(is_positive, served.score)
    )
    assert recommendation.recall == is_flagged[is_positive].mean()
    assert recommendation.false_positive_rate == is_flagged[~is_positive].mean()
    assert recommendation.certified_recall == is_certified[is_positive].mean() > 0


def test_custom_estimators_are_compared_and_one_test_period_recommends_nothing(tmp_path):
    forests = [RandomForestClassifier(2, max_depth=depth, random_state=0) for depth in (1, 4)]
    assert len(BacktestGrid.from_options({"learner": forests[0]}).learner) == 1
    result = backtest(generate_stream(4), tmp_path, size=3, start=3, learner=forests, **COLUMNS)
    shallow, deep = result.settings
    assert (shallow.learner, deep.learner) == (
        "RandomForestClassifier 1",
        "RandomForestClassifier 2",
    )
    assert shallow.accuracy < deep.accuracy
    assert result.recommendation is None
    assert "earlier --start" in result.decision[2]


def test_reference_rows_used_in_training_are_not_scored(tmp_path):
    frame = generate_stream(4)
    options = {"reference": frame[::4], "train_on_reference": True, "current_predictions": "label"}
    result = backtest(frame, tmp_path, size=1, learner="lda", **COLUMNS, **options)
    assert (result.rows, result.current.accuracy) == (180, 1)
    assert result.settings[0].accuracy > 0.75


def test_text_is_encoded_once_even_across_an_interruption(tmp_path, monkeypatch):
    encoded = []
    encode = Encoder.encode
    should_interrupt = True

    def record_encode(self, features):
        if features.texts is not None:
            if len(encoded) == 2 and should_interrupt:
                raise KeyboardInterrupt
            encoded.append(len(features))
        return encode(self, features)

    monkeypatch.setattr(Encoder, "encode", record_encode)
    monkeypatch.setenv("TEMPREG_CACHE", str(tmp_path / "cache"))
    tickets = generate_tickets(periods=5, rows_per_period=40)
    options = {"text": "text", "label": "team", "time": "date", "size": 3}
    with pytest.raises(KeyboardInterrupt):
        backtest(tickets, tmp_path, **options)
    should_interrupt = False
    result = backtest(tickets, tmp_path, **options)
    assert encoded == [40] * 5
    assert result.settings[0].accuracy > result.biggest_class_accuracy + 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 0}, r"Choose a period in 1\.\.3"),
        ({"start": 4}, r"Choose a period in 1\.\.3"),
        ({"start": "May"}, "no index period"),
        ({"since": 3}, "two finished periods, and has 1"),
        ({"start": 3, "want": "duration=1"}, "earlier --start"),
        ({"want": "speed=1"}, "earliness=N"),
        ({"size": [3, 0]}, "--size 0"),
        ({"size": range(1, 600)}, "limit is 500"),
        ({"size": 60_000}, "limit is 50,000"),
        ({"learner": ["lda", "magic"]}, "--learner magic"),
        ({"want": "sources=1"}, "needs --source"),
        ({"group_counts": [1, 3]}, "Name it with --source"),
        ({"threshold": 0.3}, "is for a detector"),
        ({"positive": "c", "threshold": 0.3, "false_positive_rate": 0.1}, "one of the two"),
        ({"positive": "d"}, "not among the labels"),
        ({"current_predictions": "x"}, "does not hold predictions"),
        ({"train_on_reference": True}, "Give them with --reference"),
        ({"train_on_reference": True, "reference": generate_stream(4)}, "none can be scored"),
        ({"sizes": 3}, "Did you mean 'size'"),
    ],
)
def test_invalid_options_raise_before_writing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        backtest(generate_stream(4), tmp_path / "out", **COLUMNS, **options)
    assert not (tmp_path / "out").exists()


def test_existing_file_as_output_raises_and_is_kept(tmp_path):
    (existing_file := tmp_path / "taken").write_text("mine")
    with pytest.raises(InputError, match="it is not a directory"):
        backtest(generate_stream(4), existing_file, **COLUMNS)
    assert existing_file.read_text() == "mine"
