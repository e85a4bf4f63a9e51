"""`revoke`, source filtering, and deployments that contain replaced rows."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient

import tempreg
from tempreg.registry.records.state import Seal
from tests.lifecycle.support import (
    count_versions,
    format_month,
    generate_stream,
    get_alias_version,
    get_weight_digests,
    list_versions,
    mark_months,
    run_cli,
    shift_labels,
    update_model,
)

FRAME = generate_stream(10)
POISONED = shift_labels(FRAME, mark_months(FRAME, 5, 6))


def test_revoke_reports_affected_versions_and_exits_3_until_champion_is_replaced(registry, capsys):
    update_model(POISONED, until=4, size=4)
    update_model(POISONED, until=7, size=7, force=True, reason="unaware")
    update_model(POISONED, until=8, size=7, promote=False)
    command = "revoke m --periods 2023-05..2023-06 --reason spam"
    exit_code, output, _ = run_cli(capsys, command)
    assert exit_code == 3
    assert "Revoked 2 heads (versions 5, 6), used by 2 deployments" in output
    assert "version 2: champion from" in output
    assert "version 3: never the champion" in output
    assert "restart" in output
    expected_periods = [format_month(5), format_month(6)]
    revoked_heads = [head for head in list_versions("m_heads") if "revoked" in head.tags]
    assert [head.tags["period_end"] for head in revoked_heads] == expected_periods
    digests = get_weight_digests(version="challenger")
    assert [period for period, digest in digests.items() if not digest] == expected_periods

    counts_before = count_versions()
    assert run_cli(capsys, command)[0] == 3
    assert count_versions() == counts_before
    assert "since been revoked" in str(tempreg.promote("m", version=3, force=True, reason="try"))
    assert "no baseline" in str(tempreg.promote("m", max_changed=0))
    assert get_alias_version() == 4
    assert run_cli(capsys, command)[0] == 0
    with pytest.raises(tempreg.InputError, match="since been revoked"):
        tempreg.rollback("m", to=2)
    assert tempreg.rollback("m").champion == 1


def test_later_windows_exclude_revoked_rows(registry):
    update_model(POISONED, until=6, coverage=3, size=4)
    tempreg.revoke("m", [format_month(5), format_month(6)], reason="spam")
    assert "rows of 2023-04" in str(tempreg.promote("m"))  # Not scored on a revoked period.
    result = tempreg.update("m", POISONED, until=format_month(8))
    assert result.intake.excluded == 180
    update_model(FRAME[~mark_months(FRAME, 5, 6)], until=8, coverage=3, size=4, name="expected")
    assert get_weight_digests() == get_weight_digests("expected")


def test_amending_revoked_period_requires_cleaned_rows(registry):
    update_model(POISONED, until=5)
    tempreg.revoke("m", format_month(5), reason="spam")
    with pytest.raises(tempreg.InputError, match="with --replace"):
        tempreg.amend("m", FRAME, format_month(5))
    with pytest.raises(tempreg.InputError, match="very rows"):
        tempreg.amend("m", POISONED, format_month(5), replace=True)
    assert tempreg.amend("m", FRAME, format_month(5), replace=True).ok
    update_model(FRAME, until=5, name="clean")
    assert get_weight_digests() == get_weight_digests("clean")
    assert not tempreg.promote("m", version=1, force=True, reason="try").ok


@pytest.mark.parametrize("filter_periods", [False, True])
def test_provably_unchanged_predictions_match_clean_model(registry, filter_periods):
    update_model(POISONED, until=9, size=9, filter_periods=filter_periods)
    update_model(FRAME, until=9, size=9, filter_periods=filter_periods, name="clean")
    rows = generate_stream(1, row_count=3000, seed=3)
    audit = tempreg.revoke("m", "2023-05..2023-06", reason="spam", data=rows, output="o.csv").audit
    written = pd.read_csv("o.csv")
    clean_predictions = tempreg.load("clean").predict(rows)
    is_changed = written.prediction != clean_predictions.prediction
    assert audit.could_have_changed == written.could_have_changed.sum()
    assert audit.provably_unchanged > 2000
    assert is_changed.any()
    assert written.could_have_changed[is_changed].all()


def test_banned_source_is_excluded_from_past_and_future_heads(registry):
    update_model(FRAME, size=3, source="vendor")
    with pytest.raises(tempreg.InputError, match="Did you mean"):
        tempreg.revoke("m", source="v11", reason="typo")
    result = tempreg.revoke("m", source="V1", reason="bought labels")
    assert (len(result.heads), result.ok) == (3, False)
    result = tempreg.update("m", FRAME, until=format_month(7), size=6)
    assert not result.intake.differences
    update_model(FRAME[FRAME.vendor != "v1"], until=7, size=6, source="vendor", name="expected")
    assert get_weight_digests() == get_weight_digests("expected")


def test_head_records_dropped_sources_with_reasons(registry):
    frame = generate_stream(3, row_count=1000).assign(
        vendor=lambda rows: "v" + (rows.index % 5).astype(str)
    )
    result = update_model(
        shift_labels(frame, mark_months(frame, 2) & (frame.vendor == "v3")),
        3,
        size=3,
        source="vendor",
    )
    assert result.deployment.dropped_sources == {format_month(2): ("v3",)}
    slot = tempreg.load("m").manifest.slots[1]
    assert (slot.sources, slot.rows) == (("v0", "v1", "v2", "v4"), 800)
    assert tempreg.status("m").periods[1].dropped_sources.startswith("v3: ")


def test_stored_reference_set_overrides_poisoned_majority(registry):
    frame = generate_stream(3, row_count=1000).assign(
        vendor=lambda rows: "v" + (rows.index % 5).astype(str)
    )
    poisoned = shift_labels(frame, frame.vendor != "v0")
    update_model(
        poisoned, 2, size=1, source="vendor", reference=generate_stream(1, row_count=300, seed=4)
    )
    tempreg.update("m", poisoned, until=format_month(3))
    assert (tempreg.load("m").predict(frame).prediction == frame.kind).mean() > 0.85


def test_update_computes_distances_only_for_new_heads(registry, monkeypatch):
    from tempreg.discrepancy.pairwise import comparison

    update_model(FRAME)
    compute_distances = comparison.compute_window_distances
    missing_counts = []

    def record_missing_counts(windows, filter_options, runtime, cached_distances):
        missing_counts.append(pd.isna(cached_distances).sum(axis=1).tolist())
        return compute_distances(windows, filter_options, runtime, cached_distances)

    monkeypatch.setattr(comparison, "compute_window_distances", record_missing_counts)
    update_model(FRAME, until=7)
    assert missing_counts == [[1, 1, 1, 1, 5]]
    update_model(FRAME, until=7, name="expected")
    digests = [tempreg.load(name).manifest.distances_digest for name in ("m", "expected")]
    assert digests[0] == digests[1]


def read_registry():
    """Return every run and every version with its tags."""
    client = MlflowClient()
    runs = client.search_runs(
        [experiment.experiment_id for experiment in client.search_experiments()]
    )
    return len(runs), [
        (version.name, version.version, version.tags) for version in client.search_model_versions()
    ]


def test_revoking_source_in_period_keeps_all_other_rows(registry, capsys):
    update_model(FRAME, until=3, size=3, source="vendor", late_rows="arrival")
    command = "revoke m --source V1 --periods 2023-02 --reason spam"
    snapshot = read_registry()
    exit_code, output, _ = run_cli(capsys, f"{command} --dry-run")
    assert (exit_code, read_registry()) == (0, snapshot)
    assert "Would revoke the rows of V1 in 2023-02: 30 rows in 1 period." in output
    assert "The champion would be affected" in output
    assert run_cli(capsys, command)[0] == 3
    status = tempreg.status("m")
    assert (status.banned, status.unsafe_versions) == ({}, {1: ("revoked",)})

    backdated = generate_stream(2, row_count=9, seed=1)[9:]
    export = pd.concat([FRAME, backdated])
    assert tempreg.update("m", export, until=format_month(4), size=4).intake.counted_on_arrival == 6
    assert "33 rows stay out" in str(tempreg.amend("m", export, format_month(2), replace=True))
    assert [slot.rows for slot in tempreg.load("m").manifest.slots] == [90, 60, 90, 96]
    assert tempreg.revoke("m", format_month(2), source="v0", reason="spam").late_row_periods == (
        format_month(4),
    )


@pytest.mark.system
@pytest.mark.parametrize("source_groups", [None, ["v0", "v1", "v2"]])
def test_revoked_source_is_excluded_from_open_pruned_and_next_period(registry, source_groups):
    options = {"source": "vendor", "source_groups": source_groups, "id": "key"}
    update_model(FRAME, until=2, size=1, **options)
    tempreg.update("m", FRAME[:275], until=format_month(3))
    assert format_month(4) in tempreg.update("m", FRAME[:275], until=format_month(4)).intake.open
    tempreg.prune("m", 1)
    tempreg.revoke(
        "m", f"{format_month(2)},{format_month(4)}..{format_month(5)}", source="v1", reason="spam"
    )
    tempreg.update("m", FRAME, until=format_month(6), size=5, allow_partial=True)
    assert tempreg.rebuild("m", FRAME, learner="logistic", force=True, reason="test").ok
    expected_rows = FRAME[~(mark_months(FRAME, 2, 4, 5) & (FRAME.vendor == "v1"))]
    update_model(expected_rows, name="expected", learner="logistic", **options)
    assert get_weight_digests() == get_weight_digests("expected")


@pytest.mark.system
@pytest.mark.parametrize("source_groups", [None, ["v0", "v1", "v2"]])
def test_audit_covers_revoked_source_and_replaced_rows(registry, source_groups):
    poisoned = shift_labels(
        FRAME, (mark_months(FRAME, 2) & (FRAME.vendor == "v1")) | mark_months(FRAME, 4)
    )
    options = {"until": 7, "size": 7, "source": "vendor", "source_groups": source_groups}
    update_model(poisoned, **options)
    update_model(FRAME, name="clean", **options)
    tempreg.amend("m", FRAME, format_month(4), replace=True, promote=False)
    rows = generate_stream(1, row_count=3000, seed=3)
    audit_options = {"data": rows, "output": "o.csv", "dry_run": True}
    audit = tempreg.revoke("m", format_month(2), source="v1", reason="spam", **audit_options).audit
    written = pd.read_csv("o.csv")
    is_changed = written.prediction != tempreg.load("clean").predict(rows).prediction
    assert is_changed.any()
    assert written.could_have_changed[is_changed].all()
    assert audit.provably_unchanged > 2000


def test_revoke_checks_destination_first_and_writes_to_url(registry):
    update_model(FRAME, until=2, size=2)
    snapshot = read_registry()
    with pytest.raises(tempreg.InputError):
        tempreg.revoke("m", format_month(2), reason="spam", data=FRAME, output="audit.unknown")
    assert read_registry() == snapshot
    tempreg.revoke(
        "m", format_month(2), reason="spam", data=FRAME, output="sqlite:///a.db?table=audit"
    )
    with closing(sqlite3.connect("a.db")) as database:
        assert database.execute("SELECT count(*) FROM audit").fetchone() == (len(FRAME),)
    assert not list(Path().glob("sqlite*"))


@pytest.fixture
def poisoned_model(registry):
    """Version 1 is the champion, and all its rows of month 3 are poisoned."""
    update_model(
        shift_labels(FRAME, mark_months(FRAME, 3)), until=3, size=3, force=True, reason="unaware"
    )


def test_version_with_replaced_rows_requires_recorded_override(poisoned_model, capsys):
    snapshot = read_registry()
    plan = tempreg.amend("m", FRAME, format_month(3), replace=True, dry_run=True)
    assert (plan.unsafe_versions, read_registry()) == ((1,), snapshot)
    assert "90 rows would become 90 (90 added, 90 removed)" in str(plan)
    assert tempreg.amend("m", FRAME, format_month(3), replace=True, reason="backdoor").ok

    for command in ("rollback m", "rollback m --to 1", "publish m --version 1 --as live"):
        exit_code, _, error = run_cli(capsys, command)
        assert exit_code == 2
        assert "have since been replaced" in error
        assert "--force needs a --reason" in run_cli(capsys, f"{command} --force")[2]
    assert "have since been replaced" in str(tempreg.promote("m", version=1, alias="staging"))
    assert (get_alias_version(), list_versions("live")) == (2, [])

    assert tempreg.promote("m", version=1, alias="staging", force=True, reason="compare").ok
    assert tempreg.publish("m", as_name="live", version=1, force=True, reason="replay").new
    assert tempreg.rollback("m", force=True, reason="outage").champion == 1
    status = tempreg.status("m", everything=True)
    overrides = {event.event: event.reason for event in status.history if "since" in event.summary}
    expected = {"refuse": None, "promote": "compare", "publish": "replay", "rollback": "outage"}
    assert overrides == expected
    assert "Reason: backdoor" in str(status)
    assert "UNSAFE: it holds rows that have since been replaced" in str(status)


@pytest.mark.system
def test_manual_alias_change_is_no_override(poisoned_model):
    tempreg.amend("m", FRAME, format_month(3), replace=True)
    MlflowClient().set_registered_model_alias("m", "champion", "1")
    status = tempreg.status("m")
    assert status.champion.withdrawn == ("replaced",)
    assert "have since been replaced" in status.history[-1].summary
    with pytest.raises(tempreg.InputError, match="have since been replaced"):
        tempreg.publish("m", as_name="live")


@pytest.mark.system
@pytest.mark.parametrize("is_format_2", [False, True])
def test_only_versions_with_removed_rows_are_unsafe(registry, monkeypatch, is_format_2):
    late_rows = generate_stream(3, row_count=9, seed=1)[18:]
    with monkeypatch.context() as patch:
        if is_format_2:  # Its events have no `Seal.replaced`.
            patch.setattr(Seal, "replace", replace_seal_as_format_2)
        update_model(FRAME, until=3, size=3)
        tempreg.amend("m", late_rows, format_month(3))
        assert tempreg.status("m").unsafe_versions == {}
        tempreg.amend("m", pd.concat([FRAME, late_rows[1:]]), format_month(3), replace=True)
    assert tempreg.status("m").unsafe_versions == {2: ("replaced",)}
    result = tempreg.rollback("m")
    assert result.champion == 1
    assert "Skipped version 2" in str(result)


def replace_seal_as_format_2(seal, **changes):
    return seal.model_copy(update=changes | {"replaced": None})
