"""The gate on a registered model, staging and rollback."""

import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sqlalchemy.orm import Session

import tempreg
from tests.lifecycle.support import (
    count_versions,
    format_month,
    generate_stream,
    get_alias_version,
    mark_months,
    run_cli,
    run_cli_json,
    shift_labels,
    update_model,
)

FRAME = generate_stream(12)
POISONED = shift_labels(FRAME, mark_months(FRAME, 7, 8, 9, 10))


def test_refusal_exits_3_is_recorded_and_keeps_champion(registry, capsys):
    update_model(FRAME)
    FRAME.to_csv("s.csv", index=False)
    code, result = run_cli_json(
        capsys, "update m --data s.csv --until 2023-07 --min-accuracy 0.999"
    )
    assert (code, get_alias_version(), get_alias_version("challenger")) == (3, 1, 2)
    assert "below 99.9%" in result["gate"]["decision"]["objections"][0]
    status = tempreg.status("m")
    assert status.history[-1].event == "refuse"
    assert 0.8 < status.decision.figures.accuracy < 0.999

    before = count_versions()
    assert run_cli(capsys, "promote m")[0] == 3  # The policy is stored.
    assert count_versions() == before
    code, out, _ = run_cli(capsys, "promote m --force --reason agreed")
    assert (code, get_alias_version()) == (0, 2)
    assert "Forced version 2 to champion (agreed)" in out
    assert tempreg.status("m").decision.reason == "agreed"


def test_worse_challenger_is_refused_by_default(registry):
    update_model(POISONED)
    result = tempreg.update("m", POISONED, until=format_month(11))
    assert not result.ok
    assert "accuracy drops" in result.gate.decision.objections[0]
    assert "no better than always answering the biggest class" in str(result)
    assert get_alias_version() == 1


def test_in_sample_heads_count_only_for_changed_fraction(registry):
    update_model(POISONED, size=1)
    result = tempreg.update("m", POISONED, until=format_month(7), max_changed=0.5)
    metrics = result.gate.decision.figures
    assert metrics.accuracy is None
    assert metrics.changed > 0.9
    assert "newest head was not tested" in str(result)
    assert not result.ok
    assert "could not be measured" in str(tempreg.promote("m", max_changed=1, min_accuracy=0.1))


def test_validation_set_is_stored_and_scores_newest_head(registry):
    trusted = generate_stream(1, row_count=200, seed=9).drop(columns=["date", "vendor", "key"])
    update_model(
        POISONED,
        size=1,
        validation=pd.concat([trusted, FRAME[mark_months(FRAME, 7)].head(30)[trusted.columns]]),
    )
    result = tempreg.update("m", POISONED, until=format_month(7))
    decision = result.gate.decision
    assert (decision.scored_on, decision.figures.rows) == ("the validation set", 200)
    assert decision.figures.accuracy < 0.2 < 0.8 < decision.figures.champion_accuracy
    assert "30 validation rows are also training rows" in str(result)
    assert not result.ok


def test_thresholds_on_labels_radii_and_untrusted_periods(registry):
    frame = generate_stream(7, row_count=300)
    result = update_model(
        shift_labels(frame, mark_months(frame, 4)),
        until=7,
        size=7,
        min_recall=["ANT=0.5", "bee=1"],
        min_precision=["cat=0.5", "dog=0.1"],
        require=["earliness=1:0.5", "duration=3:0.1"],
        max_untrusted=0,
    )
    assert result.deployment.untrusted == (format_month(4),)
    assert [" ".join(line.split()[:3]) for line in result.gate.decision.objections] == [
        "recall of bee",
        "precision of dog",
        "robust fraction at",
        "the number of",
    ]


def test_staging_then_promotion_by_version(registry):
    update_model(FRAME)
    assert tempreg.update("m", FRAME, until=format_month(7), promote=False).gate is None
    assert tempreg.promote("m", alias="staging").ok
    tempreg.update("m", FRAME, until=format_month(8), promote=False)
    assert (get_alias_version(), get_alias_version("staging"), get_alias_version("challenger")) == (
        1,
        2,
        3,
    )
    assert tempreg.promote("m", version=2).ok
    assert get_alias_version() == 2
    with pytest.raises(tempreg.InputError, match="no version or alias '9'"):
        tempreg.promote("m", version=9)


def test_rerun_with_earlier_until_keeps_champion(registry):
    update_model(FRAME, size=3)
    update_model(FRAME, size=3, until=7)
    assert "the champion at 2023-07" in str(update_model(FRAME, size=3))
    assert get_alias_version() == 2


def test_rollback_blocks_promotion_until_released(registry, capsys):
    for until in (5, 6, 7):
        update_model(FRAME, size=3, until=until)
    code, out, _ = run_cli(capsys, "rollback m --reason complaints")
    assert (code, get_alias_version()) == (0, 2)
    assert "restart" in out
    result = tempreg.update("m", FRAME, until=format_month(8))
    assert (result.ok, result.trained, get_alias_version()) == (False, (format_month(8),), 2)
    assert "held (complaints)" in str(result)
    assert tempreg.rollback("m").champion == 1
    with pytest.raises(tempreg.InputError, match="no earlier champion"):
        tempreg.rollback("m")
    with pytest.raises(tempreg.InputError, match="never the champion"):
        tempreg.rollback("m", to=4)
    assert tempreg.rollback("m", release=True).hold is None
    assert tempreg.update("m", FRAME, until=format_month(8)).ok
    assert get_alias_version() == 4


@pytest.mark.parametrize(("size", "coverage"), [(1, 1), (3, 1), (1, 3), (3, 3)])
def test_poison_that_reverses_the_vote_is_never_promoted(registry, size, coverage):
    extra_rows = generate_stream(7, row_count=600, seed=5)
    rows = pd.concat([FRAME, extra_rows[mark_months(extra_rows, 7)]], ignore_index=True)
    rows = shift_labels(rows, mark_months(rows, 7, 8))
    update_model(rows, size=size, coverage=coverage)
    results = [tempreg.update("m", rows, until=format_month(n), allow_partial=True) for n in (7, 8)]
    assert "contradicts what the champion learned" in str(results[-1])
    assert (tempreg.load("m").predict(FRAME).prediction == FRAME.kind).mean() > 0.8


def test_drift_and_clean_rebuild_pass_at_size_1(registry):
    drifting = FRAME.assign(x1=FRAME.x1 + 1.5 * mark_months(FRAME, 7))
    update_model(drifting, size=1)
    assert tempreg.update("m", drifting, until=format_month(7)).ok
    assert tempreg.rebuild("m", learner="logistic").ok


def test_alias_is_set_despite_concurrent_creation(registry, monkeypatch):
    update_model(FRAME, size=2, promote=False)
    update_model(FRAME, size=2, until=7, promote=False)
    merge = Session.merge
    concurrent_versions = ["1"]

    def merge_with_conflict(session, row):
        merged = merge(session, row)
        if getattr(row, "alias", None) == "champion" and concurrent_versions:
            MlflowClient().set_registered_model_alias("m", "champion", concurrent_versions.pop())
        return merged

    monkeypatch.setattr(Session, "merge", merge_with_conflict)
    update_model(FRAME, size=2, until=7)
    assert (concurrent_versions, get_alias_version()) == ([], 2)


def test_alias_timeout_is_not_retried(registry, monkeypatch):
    update_model(FRAME, size=2)
    calls = []

    def raise_timeout(*arguments):
        calls.append(arguments)
        raise MlflowException("timed out")

    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", raise_timeout)
    with pytest.raises(tempreg.TempregError, match="timed out"):
        update_model(FRAME, size=2, until=7)
    assert len(calls) == 1


def test_status_lists_periods_and_events(registry, capsys):
    frame = generate_stream(7, row_count=300)
    update_model(
        shift_labels(frame, mark_months(frame, 4))[~mark_months(frame, 3)], until=7, size=6
    )
    code, out, _ = run_cli(capsys, "status m")
    rows = {
        line.split()[0]: line.split()[1:] for line in out.splitlines() if line.startswith("2023")
    }
    assert code == 0
    assert rows[format_month(2)] == ["300", "1", "trusted", "in", "champion"]
    assert rows[format_month(3)] == ["0", "-", "-", "no", "rows"]
    assert rows[format_month(4)][:4] == ["300", "2", "STANDS", "OUT"]
    staleness = pd.Timestamp.now("UTC").tz_localize(None).to_period("M") - pd.Period(
        format_month(8)
    )
    assert f"It is trained until 2023-07, {staleness.n} months behind" in out
    assert "Promoted version 1" in out


def test_reference_rows_used_in_training_are_not_scored(registry):
    trusted = generate_stream(1, row_count=200, seed=9).drop(columns=["date", "vendor", "key"])
    options = {"size": 2, "source": "vendor", "validation": trusted, "train_on_reference": True}
    with pytest.raises(tempreg.InputError, match="Give them with --reference"):
        update_model(FRAME, **options)
    assert update_model(FRAME, reference=trusted[:80], **options).gate.decision.figures.rows == 120
